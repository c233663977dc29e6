"""What saving and loading have in common."""

from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NoReturn, TypeVar

from ..sources import Sources

PROTOCOL = 5
ENTRY_POINT = ("pinfold_kernel.state", "restore")
SCALARS = frozenset({type(None), bool, int, float, str, bytes})

# What `__reduce__` returns.
Reduction = tuple[Any, ...]
# A dict that a builder needs whole. In a cycle, pickle would hand over a real one half filled.
Pairs = tuple[tuple[str, Any], ...]

_Builder = TypeVar("_Builder", bound=Callable[..., Any])
BUILDERS: dict[str, Callable[..., Any]] = {}


@dataclass
class Scope:
    """The namespace to save or to load into, and what surrounds it."""

    namespace: dict[str, Any]
    sources: Sources
    proxy: Callable[[str], Callable[..., Any]]
    allows: Callable[[str], bool]
    workspace: str

    @property
    def builtins(self) -> dict[str, Any]:
        found: ModuleType | dict[str, Any] = self.namespace["__builtins__"]
        return vars(found) if isinstance(found, ModuleType) else found


@dataclass
class Load:
    """A load in progress. Every builder gets it before its stored arguments."""

    scope: Scope
    variable: str | None = None
    # The module in which each library object was found, by the object's id.
    homes: dict[int, str] = field(default_factory=dict)
    # Class members to set last.
    postponed: list[tuple[type, str, Any]] = field(default_factory=list)


class LoadError(Exception):
    """The state cannot be loaded here."""


class UnsaveableError(Exception):
    """Its message describes the object at hand, to follow "it is" or "it holds"."""


class Call:
    """Loads as the result of a builder, which runs once however often this is pickled."""

    def __init__(self, build: Callable[..., Any], *args: Any) -> None:
        self.build, self.args = build, args

    def __reduce__(self) -> Reduction:
        return self.build, self.args


def builder(tag: str) -> Callable[[_Builder], _Builder]:
    def register(function: _Builder) -> _Builder:
        BUILDERS[tag] = function
        return function

    return register


def restore(tag: str) -> NoReturn:
    """Stands for the entry point while saving. A load supplies its own."""
    raise LoadError("only a sandbox can load a saved state")


restore.__module__ = ENTRY_POINT[0]


def filled(reduction: Reduction, fill: Callable[..., Any], state: Any) -> Reduction:
    """Calls `fill(object, state)` once the object exists, so `state` may refer back to it."""
    return *reduction, state, None, None, fill


def is_user_class(cls: type) -> bool:
    return cls.__module__ == "__main__"
