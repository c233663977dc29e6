"""Decides how each object is saved, or that it cannot be."""

import contextlib
import enum
import functools
import pickle
import sys
import weakref
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any, NoReturn

from .. import records
from . import classes, enums, foreign, functions, hints, instances, library, stand_ins
from .format import (
    BUILDERS,
    PROTOCOL,
    Call,
    Reduction,
    Scope,
    UnsaveableError,
    is_user_class,
    restore,
)
from .statements import Step

# Returns None to leave the object to pickle.
_Reducer = Callable[[Any], Reduction | None]
_DESCRIPTORS = (
    property,
    classmethod,
    staticmethod,
    functools.cached_property,
    functools.partialmethod,
)
_CALLABLES = (FunctionType, BuiltinFunctionType, MethodType, functions.CACHE_WRAPPER)
_PLAIN_WORDS = {
    "generator": "a generator",
    "async_generator": "a generator",
    "coroutine": "a coroutine",
    "lock": "a lock",
    "RLock": "a lock",
}


class Survey:
    """What is known about a namespace for as long as one save lasts."""

    def __init__(self, scope: Scope, keep_handles: bool) -> None:
        self.scope, self.keep_handles = scope, keep_handles
        self.names = library.Names()
        self.steps = {
            filename: Step(filename, text, scope.sources.codes[filename])
            for filename, text in scope.sources.texts.items()
        }
        # What is saved by name whatever its type, by id.
        self.fixed: dict[int, Reduction] = {
            id(value): (library.build_builtin, (name,))
            for name, value in scope.builtins.items()
            if type(value) in _CALLABLES
            and not (name.startswith("_pinfold") or functions.is_step_code(value))
        }
        for name in ("stdin", "stdout", "stderr"):
            self.fixed[id(getattr(sys, name))] = library.build_from_library, ("sys", name)
        self.fixed |= {id(build): (restore, (tag,)) for tag, build in BUILDERS.items()}
        # The classes that steps can still name, each with the class that it is nested in.
        self.classes: dict[int, tuple[type, type | None]] = {}
        self._find_classes(list(scope.namespace.values()), None)

    @contextlib.contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        """Pickle caches a list of slots in the class of each instance that it saves."""
        clean = [cls for cls, _ in self.classes.values() if "__slotnames__" not in vars(cls)]
        try:
            yield
        finally:
            for cls in clean:
                if "__slotnames__" in vars(cls):
                    type.__delattr__(cls, "__slotnames__")

    def _find_classes(self, values: list[Any], owner: type | None) -> None:
        for cls in values:
            if not (issubclass(type(cls), type) and is_user_class(cls)):
                continue
            nested = owner and cls.__qualname__ == f"{owner.__qualname__}.{cls.__name__}"
            known = id(cls) in self.classes
            if nested or not known:
                self.classes[id(cls)] = cls, owner if nested else None
            if not known:
                self._find_classes(list(vars(cls).values()), cls)
                # As in `class Point(namedtuple("Point", "x y"))`.
                self._find_classes(list(filter(classes.is_named_tuple, cls.__bases__)), None)


class Pickler(pickle.Pickler):
    def __init__(self, file: Any, survey: Survey) -> None:
        super().__init__(file, PROTOCOL)
        # After a failure, the object at fault.
        self.latest: Any = None
        self._survey = survey
        self._reducers: dict[int, tuple[type, _Reducer]] = {}
        self._classes: dict[int, Reduction] = {}

    def dump(self, value: Any, /) -> None:
        try:
            super().dump(value)
        finally:
            # They refer to this pickler, which would keep all that it wrote until a collection.
            self._reducers.clear()

    def reducer_override(self, value: Any) -> Any:
        """Called for all but the built-in data types, which never leave C."""
        self.latest, cls = value, type(value)
        if id(cls) not in self._reducers:
            self._reducers[id(cls)] = cls, self._choose_reducer(cls)
        reduce = self._reducers[id(cls)][1]
        return self._survey.fixed.get(id(value)) or reduce(value) or NotImplemented

    def _choose_reducer(self, cls: type) -> _Reducer:
        if cls is Call:
            return _leave_to_pickle
        if issubclass(cls, type):
            return self._reduce_class
        if issubclass(cls, ModuleType):
            return library.reduce_module
        if cls in _CALLABLES:
            return self._reduce_callable
        if cls in _DESCRIPTORS:
            return functions.reduce_descriptor
        if cls is CellType:
            return functions.reduce_cell
        if cls in stand_ins.FILES:
            return stand_ins.reduce_file
        if is_user_class(cls):
            self._require_name(cls, "an instance of a class")
            if issubclass(cls, enum.Enum):
                return enums.reduce_member
            return instances.reduce_instance if instances.needs_care(cls) else _leave_to_pickle
        if cls.__module__ == records.__name__ or issubclass(cls, records.Record):
            return lambda value: stand_ins.reduce_host_value(value, self._survey.keep_handles)
        exports, reduce = self._survey.names.exports(cls.__module__), _library_reducer(cls)
        return lambda value: _by_name(exports.get(id(value))) or reduce(value)

    def _reduce_callable(self, value: Any) -> Reduction | None:
        if value is restore:
            return None
        if type(value) is FunctionType and value.__name__ == "__annotate__":
            return hints.reduce_annotate(value)
        if functions.is_step_function(value):
            return self._reduce_step_function(value)
        names = self._survey.names
        if type(value) in (MethodType, BuiltinFunctionType):
            owner = value.__self__
            if owner is not None and not isinstance(owner, ModuleType):
                # `random.randint` must stay a method of the generator that `random.seed` seeds.
                exported = _by_name(names.exports(type(owner).__module__).get(id(value)))
                is_python = type(value) is MethodType
                return exported or (functions.reduce_method(value) if is_python else None)
        elif "_pinfold_tool" in vars(value) and "__wrapped__" not in vars(value):
            return library.build_tool, (value._pinfold_tool,)
        if reduction := _by_name(names.of_definition(value)) or functions.reduce_wrapper(value):
            return reduction
        if value.__module__ is None and type(value) is BuiltinFunctionType:
            return None
        name = getattr(value, "__qualname__", "?")
        raise UnsaveableError(f"a function that was made by a library or by `exec` (`{name}`)")

    def _reduce_step_function(self, function: FunctionType) -> Reduction:
        step = self._survey.steps.get(function.__code__.co_filename)
        code = step.locate(function.__code__) if step else None
        if code is None or function.__globals__ is not self._survey.scope.namespace:
            raise UnsaveableError(f"a function whose source is unknown (`{function.__qualname__}`)")
        return functions.reduce_function(function, code)

    def _reduce_class(self, cls: type) -> Reduction | None:
        if is_user_class(cls):
            # A cycle can lead here twice, and must meet the same calls for them to run once.
            if id(cls) not in self._classes:
                self._classes[id(cls)] = self._reduce_user_class(cls)
            return self._classes[id(cls)]
        name = self._survey.names.of_definition(cls)
        if name is None:
            raise UnsaveableError(f"a class that cannot be imported (`{cls.__qualname__}`)")
        return _by_name(name)

    def _reduce_user_class(self, cls: type) -> Reduction:
        self._require_name(cls, "a class")
        _, owner = self._survey.classes[id(cls)]
        if owner is not None and foreign.is_foreign(owner):
            return getattr, (owner, cls.__name__)
        if not foreign.is_foreign(cls):
            return classes.reduce_class(cls)
        if cls not in self._survey.scope.sources.origins:
            foreign.refuse(cls, "that cannot be made again")
        filename, definitions = self._survey.scope.sources.origins[cls]
        return foreign.reduce_class(cls, self._survey.steps[filename], definitions)

    def _require_name(self, cls: type, what: str) -> None:
        if id(cls) not in self._survey.classes:
            local = "<locals>" in cls.__qualname__
            why = "is local to a function" if local else "has since been redefined or deleted"
            raise UnsaveableError(f"{what} that {why} (`{cls.__qualname__}`)")


def describe(value: Any) -> str:
    cls = type(value)
    module = str(cls.__module__).lstrip("_")
    name = cls.__qualname__ if module in ("builtins", "main__") else f"{module}.{cls.__qualname__}"
    return _PLAIN_WORDS.get(name.removeprefix("thread."), f"an object of type `{name}`")


def _library_reducer(cls: type) -> _Reducer:
    if cls in hints.KINDS:
        return hints.reduce_hint
    if (cls.__module__, cls.__name__) == ("tempfile", "_TemporaryFileWrapper"):
        return lambda wrapper: stand_ins.reduce_file(wrapper.file)
    # What cleans up after itself owns something that a copy would not.
    if cls is weakref.finalize or (hasattr(cls, "__del__") and not instances.has_own_pickling(cls)):
        return _refuse
    if cls.__module__ == "itertools" or library.is_kernel(cls.__module__):
        return _refuse  # Python 3.14, or a later Pinfold, could not load it
    return instances.reduce_instance if instances.needs_care(cls) else _reduce_library_object


def _reduce_library_object(value: Any) -> Reduction | None:
    # A decorator's result may ask to be pickled by the name of the function that it wraps.
    if callable(value) and getattr(value, "__module__", None) == "__main__":
        with contextlib.suppress(TypeError):
            if isinstance(value.__reduce_ex__(PROTOCOL), str):
                _refuse(value)
    return None


def _by_name(name: tuple[str, str] | None) -> Reduction | None:
    return name and (library.build_from_library, name)


def _leave_to_pickle(_: Any) -> None:
    return None


def _refuse(value: Any) -> NoReturn:
    raise UnsaveableError(describe(value))
