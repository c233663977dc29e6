"""The members of an enum, made again without the `__new__` and `__init__` that a step gave it."""

import enum
from typing import Any

from .format import Call, Load, Pairs, Reduction, UnsaveableError, builder, is_user_class
from .functions import is_step_code

_MEMBER_INTERNALS = ("_value_", "_name_", "_sort_order_", "_inverted_", "__objclass__")


def split(cls: Any, members: dict[str, Any]) -> tuple[Pairs, str | None]:
    """Returns the last arguments of `create`, and removes from `members` what it will make."""
    for name, value in list(members.items()):
        reserved = name[:1] == name[-1:] == "_" and name[:2] != "__"
        machinery = reserved or name in ("__new__", "__reduce_ex__")
        if name in (*cls.__members__, "_new_member_") or (machinery and not is_step_code(value)):
            del members[name]
    base = _data_type(cls)
    if base is not object and not hasattr(base, "__getnewargs__"):
        raise UnsaveableError(f"an enum of `{base.__name__}` objects (`{cls.__qualname__}`)")
    constants = tuple(
        (name, (member._value_, () if base is object else base.__getnewargs__(member)))
        for name, member in cls.__members__.items()
    )
    return constants, cls._boundary_.name if issubclass(cls, enum.Flag) else None


def member_attributes(cls: Any) -> list[Call]:
    own = {
        name: {key: value for key, value in vars(member).items() if key not in _MEMBER_INTERNALS}
        for name, member in cls.__members__.items()
    }
    return [Call(fill_members, cls, own)] if any(own.values()) else []


def reduce_member(member: Any) -> Reduction:
    cls = type(member)
    if cls.__members__.get(member._name_) is member:
        return build_member, (cls, member._name_)
    return cls, (member._value_,)  # a combination of flags


def create(
    metaclass: Any,
    name: str,
    bases: tuple[type, ...],
    body: Pairs,
    constants: Pairs,
    boundary: str | None,
) -> Any:
    remaining = (constant for _, constant in constants)

    def new_member(cls: type, *_: Any) -> Any:
        value, args = next(remaining)
        member = _data_type(cls).__new__(cls, *args)
        member._value_ = value
        return member

    members: Any = enum.EnumType.__prepare__(name, bases)
    members.update(body, __module__="__main__", __new__=new_member, __init__=lambda *_: None)
    members.update((key, enum.member(value)) for key, (value, _) in constants)
    options: Any = {"boundary": enum.FlagBoundary[boundary]} if boundary else {}
    cls = enum.EnumType.__new__(metaclass, name, bases, members, **options)
    type.__delattr__(cls, "__init__")
    type.__delattr__(cls, "__new_member__")
    return cls


@builder("enum_member")
def build_member(_: Load, cls: Any, name: str) -> Any:
    return cls.__members__[name]


@builder("fill_enum_members")
def fill_members(_: Load, cls: Any, attributes: dict[str, dict[str, Any]]) -> None:
    for name, own in attributes.items():
        vars(cls.__members__[name]).update(own)


def _data_type(cls: type) -> Any:
    """The library class whose `__new__` allocates a member."""
    bases = (base for base in cls.__mro__ if not is_user_class(base) and "__new__" in vars(base))
    return next(base for base in bases if not issubclass(base, enum.Enum))
