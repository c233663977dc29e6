"""Stand-ins for objects whose class lives on the other side of the boundary."""

import builtins
import collections
import dataclasses
import functools
from typing import Any

from .protocol import CALL_METHOD

# The field by which the host knows a record of its own again. It is not one of the record's.
ORIGIN = "_pinfold_origin"


class Record:
    """A dataclass or a Pydantic model from the other side: its name and fields, no methods."""

    __slots__ = ("__dict__", ORIGIN)

    def __eq__(self, other: Any) -> bool:
        if type(other).__name__ != type(self).__name__:
            return NotImplemented
        missing = object()
        return all(getattr(other, name, missing) == value for name, value in vars(self).items())

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({fields})"

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __reduce__(self) -> tuple[Any, ...]:
        return make_record, (type(self).__name__, vars(self))

    def model_dump(self) -> dict[str, Any]:
        return dataclasses.asdict(self)  # type: ignore[call-overload, no-any-return]


def make_record(name: str, fields: dict[str, Any]) -> Record:
    fields = dict(fields)
    origin = fields.pop(ORIGIN, None)
    record = _record_class(name, tuple(fields))()
    setattr(record, ORIGIN, origin)
    vars(record).update(fields)
    return record


def origin_of(record: Record) -> dict[str, int]:
    origin = getattr(record, ORIGIN, None)
    return {} if origin is None else {ORIGIN: origin}


@functools.lru_cache(maxsize=256)
def _record_class(name: str, fields: tuple[str, ...]) -> type[Record]:
    if any(field.startswith("__") for field in fields):
        raise ValueError(f"a field of {name} has a reserved name")
    members = {"__annotations__": dict.fromkeys(fields, Any), "__doc__": Record.__doc__}
    # With these off, `dataclass` generates no source code from the names.
    return dataclasses.dataclass(init=False, repr=False, eq=False)(type(name, (Record,), members))


def make_named_tuple(name: str, fields: dict[str, Any]) -> tuple[Any, ...]:
    return _named_tuple_class(name, tuple(fields))._make(fields.values())  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=256)
def _named_tuple_class(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name, fields, rename=True)


@dataclasses.dataclass(frozen=True)
class Opaque:
    """A step's output that was not copied out of the sandbox."""

    type_name: str
    text: str

    def __str__(self) -> str:
        return self.text


@dataclasses.dataclass(frozen=True, repr=False)
class Handle:
    """An object that stays on the host. Passed to a tool, it is that object again."""

    _id: int
    _type_name: str
    _methods: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"<handle to a host {self._type_name}>"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in self._methods:
            return functools.partial(getattr(builtins, CALL_METHOD), self, name)
        raise AttributeError(
            f"cannot use `.{name}`: this {self._type_name} lives outside the sandbox, "
            "so it can only be passed to a tool or to final_answer"
        )
