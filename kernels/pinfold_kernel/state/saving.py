"""Writes the variables that can be saved, and names those that cannot."""

import io
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from ..wire import TooLargeError
from . import folders, library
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

    If there is any, the state is None unless `skip` is set. The largest variables count as such
    if the state would pass `limit` bytes, or does not fit in memory.
    """
    bindings, survey = _bindings(scope, names), Survey(scope, keep_handles)
    data, reasons = None, dict[str, str]()
    with survey.leaving_no_trace():
        while data is None and (skip or not reasons):
            rest = {name: calls for name, calls in bindings.items() if name not in reasons}
            try:
                data = _write(rest, [name for name in names if name in rest], survey, limit)
            except Exception as error:
                error.__traceback__ = None  # which holds all that was written
                sizes, found = _inspect(rest, survey, limit)
                if not found and sizes and isinstance(error, TooLargeError | MemoryError):
                    found = {max(sizes, key=sizes.__getitem__): _explain(error, None, None)}
                if not found:
                    raise
                reasons |= found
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


class _Counter:
    def __init__(self, limit: int) -> None:
        self.size, self._limit = 0, limit

    def write(self, chunk: Any) -> None:
        self.size += memoryview(chunk).nbytes
        if self.size > self._limit:
            raise TooLargeError(self._limit)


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
    calls = [call for each in bindings.values() for call in each]
    buffer = _Buffer(limit)
    Pickler(buffer, survey).dump(
        [folders.capture(survey.scope.workspace), *calls, Call(finish, names)]
    )
    return buffer.getvalue()


def _inspect(
    bindings: dict[str, list[Call]], survey: Survey, limit: int
) -> tuple[dict[str, int], dict[str, str]]:
    """The size of each variable that can be saved, and the reason for each that cannot."""
    sizes, reasons, counter = {}, {}, _Counter(limit)
    # One pickler remembers what it has saved, so what variables share is walked once.
    pickler = Pickler(counter, survey)
    for name, calls in bindings.items():
        counter.size = 0
        try:
            pickler.dump(calls)
            sizes[name] = counter.size
        except Exception as error:
            reasons[name] = _explain(error, pickler.latest, survey.scope.namespace[name])
            pickler = Pickler(counter, survey)  # it also remembers what it failed to finish
    return sizes, reasons


def _explain(error: Exception, culprit: Any, value: Any) -> str:
    if isinstance(error, TooLargeError):
        return "with it, the variables are larger than `max_value_mb`"
    if isinstance(error, MemoryError):
        return "saving it takes more memory than `memory_mb` leaves"
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    if isinstance(error, UnsaveableError):
        what = str(error)
    elif isinstance(error, TypeError) and "pickle" in str(error):
        what = describe(culprit)
    else:
        what = f"{describe(culprit)} that failed to pickle ({type(error).__name__}: {error})"
    return f"it {'is' if culprit is value else 'holds'} {what}"
