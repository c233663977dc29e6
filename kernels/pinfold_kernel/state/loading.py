"""Reads a state into a namespace."""

import functools
import io
import pickle
from collections.abc import Callable
from typing import Any

from . import library
from .format import BUILDERS, ENTRY_POINT, Load, LoadError, Scope, builder


def load(scope: Scope, pieces: list[bytes]) -> None:
    """Empties `pieces`. After a `LoadError`, the namespace may hold part of the state."""
    progress = Load(scope)
    try:
        _Unpickler(io.BufferedReader(_Pieces(pieces)), progress).load()
    except MemoryError:
        raise
    except Exception as error:
        what = "the state" if progress.variable is None else f"`{progress.variable}`"
        why = error if isinstance(error, LoadError) else f"{type(error).__name__}: {error}"
        raise LoadError(f"cannot load {what}: {why}") from error


class _Pieces(io.RawIOBase):
    """Frees each piece once it is read, so that its memory can hold what it describes."""

    def __init__(self, pieces: list[bytes]) -> None:
        self._pieces, self._current = pieces, io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (size := self._current.readinto(buffer)) and self._pieces:
            self._current = io.BytesIO(self._pieces.pop(0))
        return size


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: io.BufferedIOBase, progress: Load) -> None:
        super().__init__(stream)
        self._progress = progress

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ENTRY_POINT:
            return functools.partial(_find_builder, self._progress)
        return library.build_from_library(self._progress, module, name)


def _find_builder(progress: Load, tag: str) -> Callable[..., Any]:
    if tag not in BUILDERS:
        raise LoadError(f"it was saved by a later release of Pinfold, as a `{tag}`")
    return functools.partial(BUILDERS[tag], progress)


@builder("begin")
def begin(progress: Load, name: str) -> None:
    progress.variable = name


@builder("bind")
def bind(progress: Load, name: str, value: Any) -> None:
    library.check_policy(progress, value)
    progress.scope.namespace[name] = value


@builder("bind_globals")
def bind_globals(progress: Load, name: str) -> None:
    bind(progress, name, progress.scope.namespace)


@builder("bind_if_exported")
def bind_if_exported(progress: Load, name: str, home: str) -> None:
    """For a name from `import *`, which gives different names in each version."""
    module = library.build_module(progress, home, [])
    if hasattr(module, name):
        bind(progress, name, getattr(module, name))


@builder("finish")
def finish(progress: Load, names: list[str]) -> None:
    for cls, name, member in progress.postponed:
        type.__setattr__(cls, name, member)
    namespace = progress.scope.namespace
    for name in names:  # back into the order in which steps made them
        if name in namespace:
            namespace[name] = namespace.pop(name)
