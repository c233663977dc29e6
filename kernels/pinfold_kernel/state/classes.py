"""Classes that steps defined: made empty, then given their members as they are now.

So neither the body of a class nor a step's metaclass or `__init_subclass__` runs again.
"""

import abc
import collections
import enum
import types
import typing
from collections.abc import Callable
from typing import Any

from . import data_classes, enums, hints
from .format import Call, Load, Pairs, Reduction, builder, filled, is_user_class
from .functions import is_step_code

# Members that Python derives from the rest, each version in its own way.
_DERIVED = frozenset(
    "__annotate__ __annotate_func__ __annotations__ __annotations_cache__ __classdictcell__ "
    "__firstlineno__ __static_attributes__ __slotnames__ __slots__ _abc_impl _is_protocol "
    "_is_runtime_protocol __protocol_attrs__ __callable_proto_members_only__ "
    "__non_callable_proto_members__".split()
)
_SLOT_DESCRIPTORS = (types.MemberDescriptorType, types.GetSetDescriptorType)
_NAMED_TUPLE_METHODS = frozenset(
    "__new__ __repr__ __getnewargs__ __replace__ __class_getitem__ _make _replace _asdict".split()
)
METACLASSES = (type, abc.ABCMeta, enum.EnumType, type(typing.Protocol))


def reduce_class(cls: Any) -> Reduction:
    members = own_members(cls)
    steps: list[Call] = []
    generic = getattr(cls, "__parameters__", ()) if typing.Generic in cls.__bases__ else ()
    if typing.is_typeddict(cls):
        creation = Call(build_typed_dict, cls.__name__, generic)
    elif is_named_tuple(cls):
        defaults = cls.__new__.__defaults__
        creation = Call(build_named_tuple, cls.__name__, cls._fields, defaults, bool(generic))
        members = {
            name: value
            for name, value in members.items()
            if is_step_code(value) or not (name in cls._fields or name in _NAMED_TUPLE_METHODS)
        }
    else:
        early = ("__slots__", "__orig_bases__")
        body = tuple((name, vars(cls)[name]) for name in early if name in vars(cls))
        header = type(cls), cls.__name__, cls.__bases__, body
        creation = Call(build_class, *header)
        if isinstance(cls, enum.EnumType):
            creation = Call(build_enum, *header, *enums.split(cls, members))
            steps += enums.member_attributes(cls)
    if "__dataclass_fields__" in members:
        steps.insert(0, data_classes.split(cls, members))
    members["__qualname__"] = cls.__qualname__
    last = [Call(hints.set_annotations, cls, hints.annotations_of(cls))]
    if isinstance(cls, abc.ABCMeta):
        registered = [ref() for ref in abc._get_dump(cls)[0]]  # type: ignore[attr-defined]
        checkable = vars(cls).get("_is_runtime_protocol", False)
        last.append(Call(finish_abstract_class, cls, registered, checkable))
    return assemble(cls, creation, members, steps, last)


def assemble(
    cls: type, creation: Call, members: dict[str, Any], first: list[Call], last: list[Call]
) -> Reduction:
    # Methods go before data, which may hold instances that need them.
    methods = {name: value for name, value in members.items() if hasattr(type(value), "__get__")}
    data = {name: value for name, value in members.items() if name not in methods}
    order = [name for name in vars(cls) if name in members and not name.startswith("__")]
    steps = [*first, Call(set_members, cls, methods), Call(set_members, cls, data), *last]
    steps.append(Call(order_members, cls, order))
    # A base may refer to this class. If so, pickling the arguments alone makes the class, and
    # `creation` is by then a mere reference to it.
    return filled((take_last, (creation.args, creation)), take_last, steps)


def own_members(cls: type) -> dict[str, Any]:
    """The members that making an empty class with the same bases would not bring back."""
    return {
        name: value
        for name, value in vars(cls).items()
        if name not in _DERIVED
        and not (type(value) in _SLOT_DESCRIPTORS and value.__objclass__ is cls)
        and not (name in ("__init__", "__subclasshook__") and _is_protocol_hook(value))
    }


def is_named_tuple(cls: type) -> bool:
    return tuple in cls.__bases__ and {"_fields", "_field_defaults"} <= vars(cls).keys()


def library_metaclass(metaclass: type) -> Any:
    return next(each for each in metaclass.__mro__ if not is_user_class(each))


@builder("last")
def take_last(_: Load, *values: Any) -> Any:
    return values[-1]


@builder("class")
def build_class(_: Load, metaclass: type, name: str, bases: tuple[type, ...], body: Pairs) -> Any:
    members = dict(body, __module__="__main__")
    return library_metaclass(metaclass).__new__(metaclass, name, bases, members)


@builder("enum")
def build_enum(_: Load, metaclass: type, name: str, bases: tuple[type, ...], *parts: Any) -> Any:
    return enums.create(metaclass, name, bases, *parts)


@builder("named_tuple_class")
def build_named_tuple(
    _: Load, name: str, fields: tuple[str, ...], defaults: tuple[Any, ...] | None, generic: bool
) -> Any:
    make: Callable[..., Any] = collections.namedtuple
    cls = make(name, fields, rename=True)
    cls.__new__.__defaults__ = defaults
    if generic:
        cls.__bases__ = tuple, typing.Generic
        cls.__class_getitem__ = vars(typing.Generic)["__class_getitem__"]
    return cls


@builder("typed_dict")
def build_typed_dict(_: Load, name: str, parameters: tuple[Any, ...]) -> type:
    generic: Any = typing.Generic
    return types.new_class(name, (typing.TypedDict, *([generic[parameters]] if parameters else [])))


@builder("members")
def set_members(load: Load, cls: type, members: dict[str, Any]) -> None:
    for name, value in members.items():
        if name.endswith("init_subclass__"):  # it has already seen the saved subclasses
            load.postponed.append((cls, name, value))
        else:
            type.__setattr__(cls, name, value)


@builder("order_members")
def order_members(_: Load, cls: type, names: list[str]) -> None:
    for name in names:
        if name in vars(cls):
            value = vars(cls)[name]
            type.__delattr__(cls, name)
            type.__setattr__(cls, name, value)


@builder("abstract_class")
def finish_abstract_class(_: Load, cls: Any, registered: list[type], checkable: bool) -> None:
    # This is where a protocol lists its members.
    initialize: Callable[..., None] = library_metaclass(type(cls)).__init__
    initialize(cls, cls.__name__, cls.__bases__, {})
    if checkable:
        typing.runtime_checkable(cls)
    for subclass in registered:
        abc.ABCMeta.register(cls, subclass)


def _is_protocol_hook(member: Any) -> bool:
    return getattr(member, "__module__", None) == "typing"
