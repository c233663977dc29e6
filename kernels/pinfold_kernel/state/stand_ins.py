"""Objects that stand for something outside the namespace: the host's values, and closed files."""

import io
from typing import Any

from .. import records
from .format import Load, Reduction, UnsaveableError, builder, filled
from .instances import fill_instance

FILES = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom)


def reduce_host_value(value: Any, keep_handles: bool) -> Reduction:
    """For an instance of a class that `records` defines or makes."""
    cls = type(value)
    if cls is records.Opaque:
        return build_opaque, (value.type_name, value.text)
    if cls is records.Handle:
        if not keep_handles:
            raise UnsaveableError(f"a handle to a `{value._type_name}` on the host")
        return build_handle, (value._id, value._type_name, value._methods)
    if issubclass(cls, tuple):
        return build_named_tuple, (cls.__name__, dict(zip(value._fields, value, strict=True)))
    origin = getattr(value, records.ORIGIN, None) if keep_handles else None
    start = build_record, (cls.__name__, tuple(cls.__dataclass_fields__), origin)
    return filled(start, fill_instance, (vars(value), None, None))


def reduce_file(file: Any) -> Reduction:
    if not file.closed:
        raise UnsaveableError("an open file")
    name, mode = getattr(file, "name", None), getattr(file, "mode", None)
    return build_closed_file, (type(file), name, mode, getattr(file, "encoding", None))


@builder("opaque")
def build_opaque(_: Load, type_name: str, text: str) -> records.Opaque:
    return records.Opaque(type_name, text)


@builder("handle")
def build_handle(_: Load, number: int, type_name: str, methods: tuple[str, ...]) -> records.Handle:
    return records.Handle(number, type_name, methods)


@builder("named_tuple")
def build_named_tuple(_: Load, name: str, fields: dict[str, Any]) -> tuple[Any, ...]:
    return records.make_named_tuple(name, fields)


@builder("record")
def build_record(_: Load, name: str, fields: tuple[str, ...], origin: int | None) -> records.Record:
    return records.make_record(name, dict.fromkeys(fields) | {records.ORIGIN: origin})


@builder("closed_file")
def build_closed_file(_: Load, cls: type, name: Any, mode: str | None, encoding: str | None) -> Any:
    # The file itself may not exist here, and must not be touched if it does.
    raw = io.BytesIO()
    vars(raw).update(name=name, mode=mode)
    file = cls(raw) if encoding is None else cls(raw, encoding)
    vars(file).update(mode=mode)
    file.close()
    return file
