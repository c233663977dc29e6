"""What a notebook's cell does and a step does not."""

import builtins
import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from . import arrays, preview, wire
from .displays import is_figure, represent

_FORMATS = ("html", "markdown", "svg", "png", "jpeg", "pdf", "latex", "json", "javascript")


@contextlib.contextmanager
def cell(env: dict[str, str]) -> Iterator[None]:
    """Sets variables for one cell. Its figures, which it has shown by then, end with it."""
    before = {name: os.environ.get(name) for name in env}
    final_answer = vars(builtins).pop("final_answer", None)
    os.environ.update(env)
    try:
        yield
    finally:
        vars(builtins)["final_answer"] = final_answer
        for name, value in before.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})
        if pyplot := sys.modules.get("matplotlib.pyplot"):
            pyplot.close("all")


def shell(command: str, namespace: dict[str, Any]) -> None:
    """Runs a `!command`. As in IPython, `{name}` and `$name` stand for a variable's text."""
    import subprocess

    def expand(match: re.Match[str]) -> str:
        return str(namespace.get(match[1] or match[2], match[0]))

    subprocess.call(re.sub(r"(?<!\$)\{(\w+)\}|\$(\w+)", expand, command), shell=True)


def result(value: Any, limit: int) -> bytes:
    """A dict of the value in each format that it has, as far as they fit in `limit` bytes."""
    formats = {"text": preview.opaque(value).text}
    for name, render in _renderers(value):
        with contextlib.suppress(Exception):  # a broken method must not fail the cell
            if (data := render()) is not None:
                # Half, since the host counts more for a value than its bytes.
                limit -= len(wire.dumps(data, limit // 2))
                formats[name] = data
    return wire.dumps(formats)


def _renderers(value: Any) -> Iterator[tuple[str, Callable[[], Any]]]:
    # E2B shows a string without its quotes.
    yield "text", lambda: repr(value)[1:-1] if type(value) is str else repr(value)
    for name in _FORMATS:
        yield name, lambda name=name: represent(value, f"_repr_{name}_")  # type: ignore[misc]
    if isinstance(value, dict | list):
        yield "json", lambda: value
    elif is_figure(value):
        yield "png", lambda: arrays.render(value)
    elif type(value).__name__ == "DataFrame":
        yield "data", lambda: _columns(value)


def _columns(frame: Any) -> dict[str, list[Any]]:
    def plain(cell: Any) -> Any:
        if cell is None or isinstance(cell, bool | int | float | str):
            return None if cell != cell else cell
        return None if str(cell) in ("NaT", "<NA>") else str(cell)

    return {str(name): list(map(plain, column.tolist())) for name, column in frame.items()}
