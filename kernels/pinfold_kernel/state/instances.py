"""Instances that pickle would get wrong on its own.

To load one, it calls the class's `__new__`, `__init__`, `__setitem__`, `__getattr__` or
`__hash__`, which expect other arguments or a finished object. These builders go around them.
"""

import copyreg
from types import FunctionType
from typing import Any

from .format import (
    PROTOCOL,
    SCALARS,
    Load,
    Reduction,
    UnsaveableError,
    builder,
    filled,
    is_user_class,
)
from .functions import is_step_code

_PICKLE_HOOKS = ("__reduce__", "__reduce_ex__", "__getnewargs__", "__getnewargs_ex__")
_CALLED_ON_LOAD = ("__new__", "__getattr__", "__getattribute__", "__setattr__", "__hash__")
_NEW_OBJECT = vars(copyreg)["__newobj__"]


def needs_care(cls: Any) -> bool:
    if cls in copyreg.dispatch_table:
        return False
    if issubclass(cls, BaseException):
        return True
    if not is_user_class(cls):
        return _overrides(cls, "__getattr__") and not has_own_pickling(cls)
    return any(_overrides(cls, name) for name in _PICKLE_HOOKS + _CALLED_ON_LOAD)


def has_own_pickling(cls: type) -> bool:
    hooks = (*_PICKLE_HOOKS, "__getstate__", "__setstate__")
    return any(_overrides(cls, name) for name in hooks)


def reduce_instance(value: Any) -> Reduction:
    cls: Any = type(value)
    reduction = cls.__reduce_ex__(value, PROTOCOL)
    if isinstance(reduction, str):
        raise UnsaveableError(f"a `{cls.__qualname__}` object that can only be pickled by name")
    parts: list[Any] = [*reduction, None, None, None, None]
    build, args, state, items, pairs, setter = parts[:6]
    chosen = any(is_step_code(getattr(cls, name, None)) for name in _PICKLE_HOOKS)
    if chosen or setter or (build is not cls and build is not _NEW_OBJECT):
        return tuple(reduction)
    if build is _NEW_OBJECT:
        args = (tuple(tuple.__iter__(value)),) if _is_bare_tuple(cls) else args[1:]
    elif type(state) is not tuple and any(map(_has_user_slots, cls.__mro__)):
        raise UnsaveableError(f"a `{cls.__qualname__}` object whose base class ignores `__slots__`")
    elif state is None and is_user_class(cls):  # `Counter` forgets a subclass's attributes
        state = getattr(value, "__dict__", None) or None
    items = items and list(_inherited(cls, "__iter__")(value))
    pairs = pairs and list(_inherited(cls, "items")(value))
    # In a cycle, an object can be put in a set before it is filled.
    early = {}
    if type(cls.__hash__) is FunctionType and not hasattr(cls, "__setstate__"):
        early = {k: v for part in _parts(state) for k, v in part.items() if _is_plain(v)}
    start = build_instance, (cls, args, build is cls, early)
    return filled(start, fill_instance, (state, items, pairs))


@builder("instance")
def build_instance(
    _: Load, cls: type, args: tuple[Any, ...], initialize: bool, early: dict[str, Any]
) -> Any:
    value = _inherited(cls, "__new__")(cls, *args)
    if initialize and (init := _inherited(cls, "__init__")) is not object.__init__:
        init(value, *args)
    for name, attribute in early.items():
        object.__setattr__(value, name, attribute)
    return value


@builder("fill_instance")
def fill_instance(_: Load, value: Any, contents: tuple[Any, Any, Any]) -> None:
    cls, (state, items, pairs) = type(value), contents
    if items:
        _inherited(cls, "clear")(value)  # in a cycle, pickle may fill an object twice
        _inherited(cls, "extend")(value, items)
    if pairs:
        set_item = _inherited(cls, "__setitem__")
        for key, item in pairs:
            set_item(value, key, item)
    if state is not None:
        _set_state(value, state)


def _set_state(value: Any, state: Any) -> None:
    own = getattr(type(value), "__setstate__", None)
    if own is BaseException.__setstate__:  # which would go through `__setattr__`
        state = None, state
    elif own is not None:
        own(value, state)
        return
    members, slots = state if type(state) is tuple else (state, {})
    if members is not None:
        object.__setattr__(value, "__dict__", members)
    for name, attribute in slots.items():
        object.__setattr__(value, name, attribute)


def _overrides(cls: type, name: str) -> bool:
    # Not `getattr`, which would also find the methods of a metaclass.
    return any(vars(base).get(name) is not None for base in cls.__mro__[:-1])


def _inherited(cls: Any, name: str) -> Any:
    """The method of the library class that laid down how `cls` is pickled."""
    builtin_only = issubclass(cls, BaseException) and type(cls.__reduce__) is not FunctionType
    for base in cls.__mro__:
        passed_over = base.__module__ != "builtins" if builtin_only else is_user_class(base)
        if name in vars(base) and not passed_over:
            return getattr(base, name)
    raise AttributeError(name)


def _is_bare_tuple(cls: type) -> bool:
    return _inherited(cls, "__new__") is tuple.__new__


def _has_user_slots(cls: type) -> bool:
    return is_user_class(cls) and bool(vars(cls).get("__slots__"))


def _parts(state: Any) -> list[dict[str, Any]]:
    """The `__dict__` and the slots in a default state."""
    return [part for part in (state if type(state) is tuple else [state]) if type(part) is dict]


def _is_plain(value: Any) -> bool:
    return type(value) in SCALARS or (type(value) is tuple and all(map(_is_plain, value)))
