"""Decides how each host object crosses into one sandbox: as data, as a pickle or as a handle."""

import contextlib
import dataclasses
import datetime as dt
import enum
import functools
import importlib.util
import os
import pickle
import sys
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from . import _models as models
from ._kernel import objects
from ._kernel.arrays import Parts
from ._kernel.preview import encodable, opaque
from ._kernel.records import ORIGIN, Handle, Opaque
from ._native import LIBRARIES

_PLAIN_ARGUMENTS = (str, int, float, bool, bytes, type(None))


@dataclasses.dataclass(frozen=True)
class Exposed:
    target: Any
    methods: tuple[str, ...]


def expose(target: Any, *methods: str) -> Exposed:
    """Marks an object to cross as a handle on which the sandbox can call these methods.

    Each call runs on the host, as a tool does, with whatever arguments the code gives.
    """
    for name in methods:
        if name.startswith("_") or not callable(getattr(target, name)):
            raise ValueError(f"{name!r} is not a public method")
    return Exposed(target, methods)


@dataclasses.dataclass(frozen=True)
class _Pickled:
    data: bytes
    fallback: Handle


class Boundary:
    def __init__(self) -> None:
        self.allow_pickle = False
        # Which of the `LIBRARIES` the sandbox lacks.
        self.absent_libraries: list[str] = []
        self._kept: list[Exposed] = []
        self._numbers: dict[tuple[int, tuple[str, ...]], int] = {}

    def copy_from(self, other: "Boundary") -> None:
        """For a fork, whose handles stand for the same objects."""
        self.absent_libraries = other.absent_libraries
        self._kept, self._numbers = other._kept.copy(), other._numbers.copy()

    def clear(self) -> None:
        self._kept.clear()
        self._numbers.clear()

    # Toward the sandbox. The native module has dealt with the built-in types.

    def split_result(self, value: Any) -> Parts:
        """A tool's result is never pickled: objects carry secrets that their `repr` hides."""
        if parts := self._split_data(value):
            return parts
        if isinstance(value, enum.Enum):
            return "plain", value.value
        if objects.plain_base(value):
            return "plain", objects.to_plain(value)
        if isinstance(value, dt.datetime):
            return "plain", dt.datetime.combine(value.date(), value.timetz())
        return "plain", self.handle(value)

    def split_variable(self, value: Any) -> Parts:
        if isinstance(value, _Pickled):
            return "pickled", value.data, value.fallback
        if parts := self._split_data(value):
            if (
                parts[0] == "plain"
                and type(parts[1]) is Handle
                and (library := objects.library_of(value))
            ):
                warnings.warn(
                    f"a {type(value).__name__} goes to the sandbox as a handle, which code cannot "
                    f"read: add {library!r} to its packages or authorized imports",
                    stacklevel=2,
                )
            return parts
        # Where its class is missing, a value is more useful as plain data than as a handle.
        stand_in = self.split_result(value)[1]
        with contextlib.suppress(Exception):
            return "pickled", pickle.dumps(value, 5), stand_in
        return "plain", stand_in

    def pickled(self, value: Any) -> _Pickled | Handle:
        """For a variable that contains itself, or is nested too deeply to go as data."""
        with contextlib.suppress(Exception):
            return _Pickled(pickle.dumps(value, 5), self.handle(value))
        return self.handle(value)

    def handle(self, value: Any) -> Handle:
        kept = value if isinstance(value, Exposed) else Exposed(value, ())
        number = self._numbers.setdefault((id(kept.target), kept.methods), len(self._kept))
        if number == len(self._kept):
            self._kept.append(kept)
        return Handle(number, type(kept.target).__name__, kept.methods)

    def _split_data(self, value: Any) -> Parts | None:
        kind = type(value)
        if kind is Exposed:
            return "plain", self.handle(value)
        if hasattr(kind, "get_secret_value"):
            return "plain", models.MASK
        if models.is_model(value):
            return "plain", models.as_records(value, self.handle)
        package = kind.__module__.partition(".")[0]
        if package in ("pydantic", "pydantic_core"):  # URLs and the like
            return "plain", str(value)
        if package == "smolagents" and hasattr(kind, "to_raw"):
            return "plain", objects.to_plain(value) if isinstance(value, str) else value.to_raw()
        library = objects.library_of(value)
        if library and library.replace("matplotlib", "PIL") in self.absent_libraries:
            return "plain", self._without_library(value)
        with contextlib.suppress(TypeError):  # a kind of array or column that is not data
            return objects.split(value)
        return None

    def _without_library(self, value: Any) -> Any:
        """A scalar of numpy's or pandas' as the nearest standard one. Anything else as a handle."""
        name = type(value).__name__
        if name in ("NAType", "NaTType"):
            return None
        if name in ("Timestamp", "Timedelta"):
            return (
                value.to_pydatetime(warn=False) if name == "Timestamp" else value.to_pytimedelta()
            )
        if name in ("datetime64", "timedelta64") and isinstance(value.item(), int):  # nanoseconds
            return value.astype(f"{name}[us]").item()
        if isinstance(value, sys.modules["numpy"].generic if "numpy" in sys.modules else ()):
            return float(value) if name == "longdouble" else value.item()
        return self.handle(value)

    @staticmethod
    def split_for_history(value: Any) -> Parts:
        return "plain", opaque(value).text

    @staticmethod
    def split_setting(value: Any) -> Parts:
        if isinstance(value, os.PathLike):
            return "plain", os.fspath(value)
        if isinstance(value, Mapping):
            return "plain", dict(value)
        if objects.plain_base(value):
            return "plain", objects.to_plain(value)
        if isinstance(value, Iterable):
            return "plain", list(value)
        raise TypeError(f"a setting cannot be a {type(value).__name__}")

    @staticmethod
    def describe(error: Exception) -> tuple[str, str, str, tuple[Any, ...]]:
        """A tool's exception: its name, its built-in base, its text and its plain arguments."""
        builtin = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
        try:
            message = encodable(str(error))
        except Exception:
            message = "<str() of the exception failed>"
        args = error.args
        if isinstance(error, OSError) and error.filename is not None:
            args = (*args, error.filename)
        # Only a built-in exception's arguments are known to say no more than its text does.
        if type(error) is not builtin or any(type(arg) not in _PLAIN_ARGUMENTS for arg in args):
            args = (message,)
        return type(error).__name__, builtin.__name__, message, args

    # Toward the host. All that these are given comes from the sandbox, and is hostile.

    def build(self, tag: str, *fields: Any) -> Any:
        if tag == "handle":
            if not 0 <= fields[0] < len(self._kept):
                raise ValueError("the handle does not belong to this sandbox")
            return self._kept[fields[0]].target
        if tag == "pickled":
            if not self.allow_pickle:
                raise ValueError("a pickle from the sandbox is refused without `allow_pickle`")
            return pickle.loads(fields[0])
        if tag == "record" and type(origin := fields[1].pop(ORIGIN, None)) is int:
            original = self.build("handle", origin)
            if models.is_unchanged(fields[1], original):
                return original
        return objects.build(tag, *fields)

    def call_method(self, target: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if not any(kept.target is target and name in kept.methods for kept in self._kept):
            raise AttributeError(f"the host has not exposed a method named {name!r}")
        return getattr(target, name)(*args, **kwargs)

    @staticmethod
    def host_lacks() -> list[str]:
        return [name for name in _uninstalled() if name not in sys.modules]

    @staticmethod
    def unbuildable(error: Exception) -> Opaque:
        return Opaque("object", f"<a value that the host could not build: {error!s:.500}>")


@functools.cache
def _uninstalled() -> list[str]:
    unknown = (name for name in LIBRARIES if name not in sys.modules)
    return [name for name in unknown if importlib.util.find_spec(name) is None]
