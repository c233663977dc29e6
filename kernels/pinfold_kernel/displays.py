"""Rich output: `display(x)` and figures."""

import sys
import weakref
from typing import Any

from . import arrays, preview, wire
from .protocol import DISPLAY, Transport

_RICH_FORMATS = {
    "image/png": "_repr_png_",
    "image/jpeg": "_repr_jpeg_",
    "image/svg+xml": "_repr_svg_",
    "text/html": "_repr_html_",
    "text/markdown": "_repr_markdown_",
}
_MAX_DISPLAY_BYTES = 16 << 20


class Displays:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._last_shown: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def display(self, *values: Any) -> None:
        """Shows each value to the user: as an image or as HTML if it has one, and as text."""
        for value in values:
            if is_figure(value):
                self._show_figure(value, even_unchanged=True)
            else:
                text = preview.opaque(value).text
                self._send(*_richest_format(value, text), text)

    def show_open_figures(self) -> None:
        """Displays those that are new or have changed. They stay open, as they do in CPython."""
        if helpers := sys.modules.get("matplotlib._pylab_helpers"):
            figures = (manager.canvas.figure for manager in helpers.Gcf.get_all_fig_managers())
            for figure in sorted(figures, key=lambda figure: figure.number):
                may_differ = figure.stale or figure not in self._last_shown
                if may_differ and (figure.axes or figure.texts):
                    try:
                        self._show_figure(figure, even_unchanged=False)
                    except Exception as error:  # the step's own outcome matters more
                        print(f"Figure {figure.number} could not be drawn: {error}")

    def _show_figure(self, figure: Any, *, even_unchanged: bool) -> None:
        if figure not in self._last_shown:
            # Saving a figure clears the flag that says it has changed.
            figure.canvas.mpl_connect("draw_event", _mark_stale)
            self._last_shown[figure] = 0
        try:
            png = arrays.render(figure)
        finally:
            # One that is too slow to draw, or cannot be, is not tried again at every step.
            figure.stale = False
        if even_unchanged or self._last_shown.get(figure) != hash(png):
            self._last_shown[figure] = hash(png)
            self._send("image/png", png, str(figure))

    def _send(self, mime: str, data: bytes, text: str) -> None:
        self._transport.send(DISPLAY, 0, wire.dumps((mime, data, text), _MAX_DISPLAY_BYTES))


def _mark_stale(event: Any) -> None:
    event.canvas.figure.stale = True


def is_figure(value: Any) -> bool:
    module = sys.modules.get("matplotlib.figure")
    return module is not None and isinstance(value, module.Figure)


def represent(value: Any, method: str) -> Any:
    """What one of IPython's `_repr_*_` methods gives, if the value has it."""
    data = getattr(value, method)() if hasattr(type(value), method) else None
    return data[0] if isinstance(data, tuple) else data  # a tuple has metadata too


def _richest_format(value: Any, text: str) -> tuple[str, bytes]:
    for mime, method in _RICH_FORMATS.items():
        data = represent(value, method)
        if isinstance(data, str):
            return mime, preview.encodable(data).encode()
        if isinstance(data, bytes):
            return mime, data
    return "text/plain", text.encode()
