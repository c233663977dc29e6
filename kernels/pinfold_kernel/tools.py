"""Functions that stand for the host's tools."""

import builtins
import contextlib
from collections.abc import Callable
from typing import Any, cast

from . import wire
from .policy import refusal
from .protocol import RAISE, REFUSE, RETURN, Transport
from .stop import Stopper


def proxy(
    name: str, doc: str | None, transport: Transport, stopper: Stopper, limit: Callable[[], int]
) -> Callable[..., Any]:
    def tool(*args: Any, **kwargs: Any) -> Any:
        if not stopper.stopping:
            reply = transport.ask(wire.dump_within((name, args, kwargs), limit()))
            verdict, value = wire.loads(reply)
            if verdict == RETURN:
                return value
            if verdict == RAISE:
                raise _exception(*value)
            if verdict == REFUSE:
                raise refusal(_exception("ToolBlockedError", "PermissionError", value, (value,)))
        return stopper.stop()

    tool.__name__ = tool.__qualname__ = name
    tool.__doc__ = doc
    vars(tool)["_pinfold_tool"] = name
    return tool


def _exception(name: str, base_name: str, message: str, args: tuple[Any, ...]) -> Exception:
    """The tool's exception: the same built-in type, or a namesake that derives from it."""
    base = getattr(builtins, base_name, None)
    if not (isinstance(base, type) and issubclass(base, Exception)):
        base = Exception
    error: Exception
    if name == base.__name__:
        with contextlib.suppress(TypeError):
            error = base(*args)
            if str(error) == message:
                return error
    if issubclass(base, ExceptionGroup):
        base = Exception
    namesake: Any = type(name, (base,), {"__str__": lambda _: message})
    error = cast(Exception, namesake.__new__(namesake))
    error.args = args
    return error
