"""Writes the variables that can be saved, and names those that cannot."""

import io
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from ..wire import TooLargeError
from . import library
from .format import SCALARS, Call, Scope, UnsaveableError
from .loading import begin, bind, bind_globals, bind_if_exported, finish
from .pickler import Pickler, Survey, describe

# Variables are bound in this order, so that the methods that loading calls find their globals.
_ORDER: tuple[Any, ...] = (
    ModuleType,
    tuple(SCALARS),
    (FunctionType, BuiltinFunctionType),
    type,
    object,
)


def dump(
    scope: Scope, names: list[str], *, keep_handles: bool, skip: bool, limit: int
) -> tuple[bytes | None, dict[str, str]]:
    """Returns the state, and why each variable that cannot be saved cannot.

    If there is any, the state is None unless `skip` is set. Raises `TooLargeError` as soon as
    the state passes `limit` bytes.
    """
    bindings = _bindings(scope, names)
    survey = Survey(scope, keep_handles)
    with survey.leaving_no_trace():
        try:
            return _write(bindings, names, survey, limit), {}
        except (TooLargeError, MemoryError):
            raise
        except Exception:
            reasons = _find_unsaveable(bindings, survey)
            if not reasons:
                raise
        rest = [name for name in names if name not in reasons]
        data = _write(bindings, rest, survey, limit) if skip else None
    return data, {name: reasons[name] for name in names if name in reasons}


class _Buffer(io.BytesIO):
    def __init__(self, limit: int) -> None:
        self._limit = limit

    def write(self, chunk: Any) -> int:
        if self.tell() + memoryview(chunk).nbytes > self._limit:
            raise TooLargeError(self._limit)
        if not memoryview(chunk).c_contiguous:  # an array in Fortran order
            chunk = chunk.raw()
        return super().write(chunk)


class _Discard:
    def write(self, _chunk: Any) -> None:
        pass


def _bindings(scope: Scope, names: list[str]) -> dict[str, list[Call]]:
    """The calls that load each variable, in the order in which to load them."""
    variables = {name: scope.namespace[name] for name in names}
    starred = library.star_imports(variables, scope.allows)

    def rank(name: str) -> int:
        return next(i for i, kind in enumerate(_ORDER) if issubclass(type(variables[name]), kind))

    def binding(name: str) -> Call:
        if name in starred:
            return Call(bind_if_exported, name, starred[name])
        if variables[name] is scope.namespace:
            return Call(bind_globals, name)
        return Call(bind, name, variables[name])

    return {name: [Call(begin, name), binding(name)] for name in sorted(variables, key=rank)}


def _write(bindings: dict[str, list[Call]], names: list[str], survey: Survey, limit: int) -> bytes:
    wanted = set(names)
    calls = [call for name in bindings if name in wanted for call in bindings[name]]
    buffer = _Buffer(limit)
    Pickler(buffer, survey).dump([*calls, Call(finish, names)])
    return buffer.getvalue()


def _find_unsaveable(bindings: dict[str, list[Call]], survey: Survey) -> dict[str, str]:
    reasons = {}
    # One pickler remembers what it has saved, so what variables share is walked once.
    pickler = Pickler(_Discard(), survey)
    for name, calls in bindings.items():
        try:
            pickler.dump(calls)
        except MemoryError:
            raise
        except Exception as error:
            reasons[name] = _explain(error, pickler.latest, survey.scope.namespace[name])
            pickler = Pickler(_Discard(), survey)  # it also remembers what it failed to finish
    return reasons


def _explain(error: Exception, culprit: Any, value: Any) -> str:
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    if isinstance(error, UnsaveableError):
        what = str(error)
    elif isinstance(error, TypeError) and "pickle" in str(error):
        what = describe(culprit)
    else:
        what = f"{describe(culprit)} that failed to pickle ({type(error).__name__}: {error})"
    return f"it {'is' if culprit is value else 'holds'} {what}"
