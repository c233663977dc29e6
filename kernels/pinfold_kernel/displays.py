"""Rich output: `display(x)` and figures."""

import io
import sys
import weakref
from typing import Any

from . import preview, wire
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
        self._shown: weakref.WeakSet[Any] = weakref.WeakSet()

    def display(self, *values: Any) -> None:
        """Shows each value to the user: as an image or as HTML if it has one, and as text."""
        for value in values:
            text = preview.opaque(value).text
            body = wire.dumps((*_richest_format(value, text), text), _MAX_DISPLAY_BYTES)
            self._transport.send(DISPLAY, 0, body)
            if _is_figure(value):
                self._shown.add(value)
                value.stale = False

    def show_open_figures(self) -> None:
        """Displays those that are new or have changed. They stay open, as they do in CPython."""
        if helpers := sys.modules.get("matplotlib._pylab_helpers"):
            figures = (manager.canvas.figure for manager in helpers.Gcf.get_all_fig_managers())
            for figure in sorted(figures, key=lambda figure: figure.number):
                if (figure.axes or figure.texts) and (figure.stale or figure not in self._shown):
                    self.display(figure)


def _is_figure(value: Any) -> bool:
    module = sys.modules.get("matplotlib.figure")
    return module is not None and isinstance(value, module.Figure)


def _richest_format(value: Any, text: str) -> tuple[str, bytes]:
    if _is_figure(value):
        value.savefig(png := io.BytesIO(), format="png", bbox_inches="tight")
        return "image/png", png.getvalue()
    for mime, method in _RICH_FORMATS.items():
        data = getattr(value, method)() if hasattr(type(value), method) else None
        if isinstance(data, tuple):  # with metadata
            data = data[0]
        if isinstance(data, str):
            return mime, preview.encodable(data).encode()
        if isinstance(data, bytes):
            return mime, data
    return "text/plain", text.encode()
