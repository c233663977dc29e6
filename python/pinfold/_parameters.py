"""Finds the names by which rules and the history refer to a tool's arguments."""

import inspect
from collections.abc import Callable, Mapping
from inspect import Parameter
from types import FunctionType
from typing import Any

_VARIADIC = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_MARKS: dict[Any, str] = {Parameter.VAR_POSITIONAL: "*", Parameter.VAR_KEYWORD: "**"}


def signature_of(tool: Callable[..., Any]) -> tuple[list[str], bool]:
    """Its parameters as `Tool::with_parameters` takes them, and whether it is smolagents' own."""
    # `inspect.signature` takes about as long as a sandbox does to start.
    if type(tool) is FunctionType and not vars(tool):
        code = tool.__code__
        if not (code.co_kwonlyargcount or code.co_flags & _VARIADIC):
            return list(code.co_varnames[: code.co_argcount]), False
    inputs = getattr(tool, "inputs", None)
    if not (isinstance(inputs, Mapping) and hasattr(tool, "forward")):
        # A decorator may add or drop arguments, so what it wraps says nothing sure about a call.
        return _names(tool, follow_wrapped=False), False
    return [name for name in _names(tool.forward) if name in inputs] or list(inputs), True


def _names(function: Callable[..., Any], *, follow_wrapped: bool = True) -> list[str]:
    try:
        signature = inspect.signature(function, follow_wrapped=follow_wrapped)
    except (TypeError, ValueError):
        return []
    names: list[str] = []
    for name, each in signature.parameters.items():
        if each.kind is Parameter.KEYWORD_ONLY and "*" not in names:
            names.append("*")
        names.append(_MARKS.get(each.kind, name))
    return names
