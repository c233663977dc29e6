"""Finds the names by which rules and the history refer to a tool's positional arguments."""

import inspect
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def parameters_of(tool: Callable[..., Any]) -> list[str]:
    # `inspect.signature` takes about as long as a sandbox does to start.
    if type(tool) is FunctionType and not vars(tool):
        return list(tool.__code__.co_varnames[: tool.__code__.co_argcount])
    # A smolagents tool passes its arguments on to `forward`.
    inputs = getattr(tool, "inputs", None)
    declared = list(inputs) if isinstance(inputs, Mapping) else []
    try:
        signature = inspect.signature(getattr(tool, "forward", tool) if declared else tool)
    except (TypeError, ValueError):
        return declared
    names = [name for name, each in signature.parameters.items() if each.kind in _POSITIONAL]
    return [name for name in names if name in declared] or declared or names
