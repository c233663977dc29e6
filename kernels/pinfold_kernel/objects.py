"""Splits values into a tag and plain fields, and builds them again.

The Python package uses this module on the host too, where the fields come from hostile code.
`src/value/object.rs` lists the same tags, and checks the types of their fields first.
"""

import collections
import dataclasses
import datetime as dt
import enum
import pathlib
from collections.abc import Callable
from importlib import import_module
from typing import Any

from . import arrays, frames
from .arrays import Parts
from .records import Handle, Opaque, Record, make_named_tuple, make_record, origin_of

_PLAIN_TYPES = (str, bytes, int, float, list, tuple, dict, set, frozenset)
_DEFAULT_FACTORIES = {kind.__name__: kind for kind in (*_PLAIN_TYPES, bool, collections.Counter)}
_USER_CONTAINERS: dict[type, Any] = {
    dict: collections.UserDict,
    list: collections.UserList,
    str: collections.UserString,
}
_MAX_TERM_BITS = 1 << 18
_MICROSECOND = dt.timedelta(microseconds=1)


def split(value: Any) -> Parts | None:
    """Returns `(tag, *fields)`, or None if `value` is not data."""
    kind = type(value)
    if splitter := _SPLITTERS.get(kind) or _SPLITTERS_BY_NAME.get((kind.__module__, kind.__name__)):
        return splitter(value)
    if library := library_of(value):
        return _LIBRARY_SPLITTERS[library](value)
    if isinstance(value, Record):
        return "record", kind.__name__, {**vars(value), **origin_of(value)}
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return "named_tuple", kind.__name__, dict(zip(kind._fields, value, strict=True))
    if dataclasses.is_dataclass(kind):
        fields = dataclasses.fields(kind)
        return "record", kind.__name__, {field.name: getattr(value, field.name) for field in fields}
    return None


def library_of(value: Any) -> str | None:
    """Which of the supported third-party packages `value` comes from, if any."""
    packages = (kind.__module__.partition(".")[0] for kind in type(value).__mro__)
    return next((package for package in packages if package in _LIBRARY_SPLITTERS), None)


def plain_base(value: Any) -> type | None:
    """The built-in type that `value` is an instance of a subclass of, if any."""
    return next((base for base in _PLAIN_TYPES if isinstance(value, base)), None)


def to_plain(value: Any) -> Any:
    """A copy of a subclass's instance as its built-in base, whatever the subclass overrides."""
    base: Any = plain_base(value)
    return str.__str__(value) if base is str else base(value)


def build(tag: str, *fields: Any) -> Any:
    return _BUILDERS[tag](*fields)


def advice(value: Any) -> str:
    """Tells a model how to turn `value` into data."""
    if isinstance(value, enum.Enum):
        return "pass its `.value` or `.name`"
    if library_of(value) == "matplotlib":
        return "pass the figure (`ax.figure` or `plt.gcf()`), which comes out as an image"
    if type(value).__name__.endswith(("DType", "Dtype")):
        return "convert it with `str(...)`, or a series of them with `.astype(str)`"
    if base := plain_base(value):
        return f"convert it with `{base.__name__}(...)`"
    if callable(value):
        return "code cannot leave the sandbox, so call it here and pass the result"
    if hasattr(type(value), "__iter__"):
        return "convert it with `list(...)`"
    return "convert it to a str, a number, a list, a dict or a dataclass"


def _split_clock(tag: str, value: dt.time | dt.datetime) -> Parts:
    zone, offset = value.tzinfo, value.utcoffset()
    key = getattr(zone, "key", None) or getattr(zone, "zone", None)  # zoneinfo, pytz
    name = value.tzname()
    if offset is not None and name == dt.timezone(offset).tzname(None):
        name = None
    microseconds = None if offset is None else offset // _MICROSECOND
    return tag, value.replace(tzinfo=None).isoformat(), bool(value.fold), microseconds, name, key


def _build_clock(
    naive: Any, fold: bool, microseconds: int | None, name: str | None, key: str | None
) -> Any:
    naive = naive.replace(fold=int(fold))
    offset = None if microseconds is None else microseconds * _MICROSECOND
    if key is not None:
        # The two sides may have different zone data. The instant matters more than the name.
        try:
            zoned = naive.replace(tzinfo=import_module("zoneinfo").ZoneInfo(key))
            if offset is None or zoned.utcoffset() == offset:
                return zoned
        except (KeyError, ValueError, OSError):
            if offset is None:
                raise
    if offset is None:
        return naive
    return naive.replace(tzinfo=dt.timezone(offset) if name is None else dt.timezone(offset, name))


def _split_default_dict(value: collections.defaultdict[Any, Any]) -> Parts:
    factory = value.default_factory
    name = next((name for name, kind in _DEFAULT_FACTORIES.items() if kind is factory), None)
    return "default_dict", dict(value), name


def _modest(terms: tuple[int, ...]) -> tuple[int, ...]:
    """Dividing these takes quadratic time, in one call that nothing can interrupt."""
    if any(term.bit_length() > _MAX_TERM_BITS for term in terms):
        raise ValueError(f"a fraction or a range has a term of more than {_MAX_TERM_BITS} bits")
    return terms


def _build_path(text: str, flavor: str) -> pathlib.PurePath:
    flavors = {"posix": pathlib.PurePosixPath, "windows": pathlib.PureWindowsPath}
    return flavors.get(flavor, pathlib.Path)(text)


_SPLITTERS: dict[type, Callable[[Any], Parts]] = {
    complex: lambda v: ("complex", v.real, v.imag),
    range: lambda v: ("range", v.start, v.stop, v.step),
    dt.date: lambda v: ("date", v.isoformat()),
    dt.time: lambda v: _split_clock("time", v),
    dt.datetime: lambda v: _split_clock("datetime", v),
    dt.timedelta: lambda v: ("timedelta", v.days, v.seconds, v.microseconds),
    pathlib.PurePosixPath: lambda v: ("path", str(v), "posix"),
    pathlib.PureWindowsPath: lambda v: ("path", str(v), "windows"),
    type(pathlib.Path()): lambda v: ("path", str(v), "native"),
    collections.deque: lambda v: ("deque", list(v), v.maxlen),
    collections.OrderedDict: lambda v: ("ordered_dict", dict(v)),
    collections.Counter: lambda v: ("counter", dict(v)),
    collections.defaultdict: _split_default_dict,
    collections.ChainMap: lambda v: ("chain_map", v.maps),
    **dict.fromkeys(_USER_CONTAINERS.values(), lambda v: ("user_container", v.data)),
    Handle: lambda v: ("handle", v._id, v._type_name, list(v._methods)),
    Opaque: lambda v: ("opaque", v.type_name, v.text),
}

# Found by name, so that their modules load only when they are used.
_SPLITTERS_BY_NAME: dict[tuple[str, str], Callable[[Any], Parts]] = {
    ("decimal", "Decimal"): lambda v: ("decimal", str(v)),
    ("fractions", "Fraction"): lambda v: ("fraction", v.numerator, v.denominator),
    ("uuid", "UUID"): lambda v: ("uuid", v.bytes),
}

_LIBRARY_SPLITTERS: dict[str, Callable[[Any], Parts | None]] = {
    "numpy": arrays.split_numpy,
    "pandas": frames.split,
    "PIL": arrays.split_image,
    "matplotlib": arrays.split_figure,
}

_BUILDERS: dict[str, Callable[..., Any]] = {
    "complex": complex,
    "range": lambda *terms: range(*_modest(terms)),
    "date": dt.date.fromisoformat,
    "time": lambda text, *zone: _build_clock(dt.time.fromisoformat(text), *zone),
    "datetime": lambda text, *zone: _build_clock(dt.datetime.fromisoformat(text), *zone),
    "timedelta": dt.timedelta,
    "decimal": lambda text: import_module("decimal").Decimal(text),
    "fraction": lambda *terms: import_module("fractions").Fraction(*_modest(terms)),
    "uuid": lambda raw: import_module("uuid").UUID(bytes=raw),
    "path": _build_path,
    "deque": collections.deque,
    "ordered_dict": collections.OrderedDict,
    "counter": collections.Counter,
    "default_dict": lambda items, name: collections.defaultdict(
        _DEFAULT_FACTORIES.get(name), items
    ),
    "chain_map": lambda maps: collections.ChainMap(*maps),
    "user_container": lambda data: _USER_CONTAINERS[type(data)](data),
    "named_tuple": make_named_tuple,
    "record": make_record,
    "array": arrays.build_array,
    "scalar": lambda array: array[()],
    "masked_array": arrays.build_masked_array,
    "image": arrays.build_image,
    "data_frame": frames.build_data_frame,
    "series": frames.build_series,
    "pandas": frames.build_part,
    "handle": lambda number, type_name, methods: Handle(number, type_name, tuple(methods)),
    "opaque": Opaque,
}
