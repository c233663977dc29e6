"""Short text for a value, in bounded time however large or tangled the value is."""

from collections.abc import Iterator
from typing import Any

from .records import Opaque

PREVIEW_CHARS = 2000
_MAX_DEPTH = 20
_BRACKETS: dict[type, str] = {list: "[]", tuple: "()", set: "{}", dict: "{}"}


def opaque(value: Any, chars: int = PREVIEW_CHARS) -> Opaque:
    name = type(value).__name__
    try:
        text = _text(value, chars)
    except Exception as error:  # a broken `__str__` must not fail the step
        text = f"<{name}: str() raised {type(error).__name__}>"
    if len(text) > chars:
        text = text[:chars] + "..."
    return Opaque(encodable(name), encodable(text))


def encodable(text: str) -> str:
    """Spells out lone surrogates."""
    return text.encode("utf-8", "backslashreplace").decode()


def _text(value: Any, chars: int) -> str:
    if type(value) is str:
        return value[: chars + 1]
    if type(value) not in (*_BRACKETS, bytes, bytearray):
        return str(value)
    text = ""
    for piece in _pieces(value, ()):
        text += piece
        if len(text) > chars:
            break
    return text


def _pieces(value: Any, parents: tuple[int, ...]) -> Iterator[str]:
    kind = type(value)
    if kind not in _BRACKETS or not value:
        yield repr(value[:PREVIEW_CHARS] if kind in (str, bytes, bytearray) else value)
        return
    yield _BRACKETS[kind][0]
    if id(value) in parents or len(parents) == _MAX_DEPTH:
        yield "..."
    else:
        parents += (id(value),)
        for index, item in enumerate(value):
            yield ", " if index else ""
            yield from _pieces(item, parents)
            if kind is dict:
                yield ": "
                yield from _pieces(value[item], parents)
        yield "," if kind is tuple and len(value) == 1 else ""
    yield _BRACKETS[kind][1]
