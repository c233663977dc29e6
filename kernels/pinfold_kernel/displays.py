"""Rich output: `display(x)` and figures."""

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

    def display(self, *values: Any) -> None:
        """Shows each value to the user: as an image or as HTML if it has one, and as text."""
        for value in values:
            text = preview.opaque(value).text
            body = wire.dumps((*_richest_format(value, text), text), _MAX_DISPLAY_BYTES)
            self._transport.send(DISPLAY, 0, body)


def _richest_format(value: Any, text: str) -> tuple[str, bytes]:
    for mime, method in _RICH_FORMATS.items():
        data = getattr(value, method)() if hasattr(type(value), method) else None
        if isinstance(data, tuple):  # with metadata
            data = data[0]
        if isinstance(data, str):
            return mime, preview.encodable(data).encode()
        if isinstance(data, bytes):
            return mime, data
    return "text/plain", text.encode()
