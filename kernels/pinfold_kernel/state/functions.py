"""Functions that steps defined, and the standard wrappers around them."""

import contextlib
import functools
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from ..stop import STEP_FILE_PREFIX
from . import hints
from .format import Call, Load, Pairs, Reduction, UnsaveableError, builder, filled

CACHE_WRAPPER: Any = type(functools.cache(len))
_LABELS = ("__name__", "__qualname__", "__module__", "__doc__")
_SIGNATURE = ("__defaults__", "__kwdefaults__", "__type_params__")
# All the functions that one of these decorators returns have the same code.
_CONTEXT_DECORATORS = {
    decorator(len).__code__: decorator  # type: ignore[arg-type]
    for decorator in (contextlib.contextmanager, contextlib.asynccontextmanager)
}


def is_step_function(value: Any) -> bool:
    return type(value) is FunctionType and value.__code__.co_filename.startswith(STEP_FILE_PREFIX)


def is_step_code(member: Any) -> bool:
    """Whether a class member is a step's function, or a wrapper around one."""
    if type(member) is property:
        member = member.fget
    while type(member) in (FunctionType, classmethod, staticmethod, CACHE_WRAPPER):
        if is_step_function(member):
            return True
        member = getattr(member, "__wrapped__", None)
    return False


def reduce_function(function: FunctionType, code: Call) -> Reduction:
    cells = tuple(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    captured = [
        value
        for name, cell in cells
        for value in _contents(cell)
        if name != "__class__" and type(value) not in hints.KINDS
    ]
    if captured and not _decorates(function, set()):
        raise UnsaveableError(f"a closure (`{function.__code__.co_qualname}`)")
    return _with_attributes((build_function, (code, cells)), function, _SIGNATURE)


def reduce_wrapper(wrapper: Any) -> Reduction | None:
    """For what `lru_cache` and `contextmanager` return. A cache starts empty again."""
    if type(wrapper) is CACHE_WRAPPER:
        decorator = Call(build_call, functools.lru_cache, (), wrapper.cache_parameters())
        return _with_attributes((build_call, (decorator, (wrapper.__wrapped__,), {})), wrapper)
    if type(wrapper) is FunctionType and wrapper.__code__ in _CONTEXT_DECORATORS:
        wrapped = vars(wrapper)["__wrapped__"]
        return _with_attributes((_CONTEXT_DECORATORS[wrapper.__code__], (wrapped,)), wrapper)
    return None


def reduce_method(method: MethodType) -> Reduction:
    function, owner = method.__func__, method.__self__
    name = getattr(function, "__name__", "")
    # By name, the owner could give a different function, or none while it is being loaded.
    if is_step_code(function) or getattr(owner, name, None) != method:
        return MethodType, (function, owner)
    return getattr, (owner, name)


def reduce_descriptor(descriptor: Any) -> Reduction:
    kind = type(descriptor)
    if kind is property:
        return kind, (descriptor.fget, descriptor.fset, descriptor.fdel, descriptor.__doc__)
    if kind is functools.cached_property:
        return kind, (descriptor.func,), {"attrname": descriptor.attrname}
    if kind is functools.partialmethod:
        return build_call, (kind, (descriptor.func, *descriptor.args), descriptor.keywords)
    own = {key: value for key, value in vars(descriptor).items() if not key.startswith("__")}
    return kind, (descriptor.__func__,), own or None


def reduce_cell(cell: CellType) -> Reduction:
    return filled((build_cell, ()), fill_cell, _contents(cell))


@builder("function")
def build_function(load: Load, code: CodeType, cells: Pairs) -> FunctionType:
    closure = tuple(dict(cells)[name] for name in code.co_freevars)
    return FunctionType(code, load.scope.namespace, closure=closure)


@builder("fill_function")
def fill_function(load: Load, function: Any, state: tuple[dict[str, Any], ...]) -> None:
    attributes, members, annotations = state
    for name, value in attributes.items():
        setattr(function, name, value)
    vars(function).update(members)
    hints.set_annotations(load, function, annotations)


@builder("call")
def build_call(
    _: Load, function: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    return function(*args, **options)


@builder("cell")
def build_cell(_: Load) -> CellType:
    return CellType()


@builder("fill_cell")
def fill_cell(_: Load, cell: CellType, contents: list[Any]) -> None:
    for value in contents:
        cell.cell_contents = value


def _with_attributes(start: Reduction, function: Any, more: tuple[str, ...] = ()) -> Reduction:
    attributes = {name: getattr(function, name, None) for name in _LABELS + more}
    attributes = {name: value for name, value in attributes.items() if value not in (None, ())}
    remade = {*_LABELS, "__annotate__", "__annotations__", "__type_params__"}
    if type(function) is CACHE_WRAPPER:
        remade.add("cache_parameters")
    members = {name: value for name, value in vars(function).items() if name not in remade}
    return filled(start, fill_function, (attributes, members, hints.annotations_of(function)))


def _contents(cell: CellType) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:
        return []


def _decorates(function: FunctionType, seen: set[int]) -> bool:
    """Whether a closure wraps a top-level `def` or a method, perhaps through other wrappers."""
    seen.add(id(function))
    for cell in function.__closure__ or ():
        for inner in filter(is_step_code, _contents(cell)):
            if not is_step_function(inner) or "<" not in inner.__code__.co_qualname:
                return True
            if id(inner) not in seen and _decorates(inner, seen):
                return True
    return False
