"""pandas values, as numpy arrays and plain data.

Only pandas' public constructors are used, so the two sides need not have the same version.
"""

import datetime as dt
from collections.abc import Callable
from importlib import import_module
from typing import Any

from .arrays import Parts, refuse_lazy


def split(value: Any) -> Parts | None:
    pd = import_module("pandas")
    if isinstance(value, pd.DataFrame):
        columns = [_values(column) for _, column in value.items()]
        return "data_frame", value.columns, value.index, columns
    if isinstance(value, pd.Series):
        return "series", value.name, value.index, _values(value)
    if isinstance(value, pd.Index):
        parts = _split_index(pd, value)
    elif isinstance(value, pd.api.extensions.ExtensionArray):
        parts = _split_column(pd, value)
    elif not (parts := _split_scalar(pd, value)):
        return None
    return "pandas", parts[0], list(parts[1:])


def _values(column: Any) -> Any:
    """A numpy array for a numpy dtype, and otherwise one of pandas' own arrays."""
    is_numpy = isinstance(column.dtype, import_module("numpy").dtype)
    return column.to_numpy() if is_numpy else column.array


def _eager(pd: Any, index: Any) -> Any:
    return (
        pd.Index(index.to_numpy(), name=index.name) if isinstance(index, pd.RangeIndex) else index
    )


def _split_index(pd: Any, index: Any) -> Parts:
    if isinstance(index, pd.RangeIndex):
        return "range_index", index.start, index.stop, index.step, index.name
    if isinstance(index, pd.MultiIndex):
        codes = [import_module("numpy").asarray(level) for level in index.codes]
        return (
            "multi_index",
            [_eager(pd, level) for level in index.levels],
            codes,
            list(index.names),
        )
    regular = isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex)
    return "index", _values(index), index.name, index.freqstr if regular else None


def _split_column(pd: Any, column: Any) -> Parts:
    dtype = column.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        return "categorical", column.codes, _eager(pd, dtype.categories), bool(dtype.ordered)
    if isinstance(dtype, pd.DatetimeTZDtype):
        return "zoned", column.tz_convert(None).to_numpy(), _zone(dtype.tz)
    if isinstance(dtype, pd.PeriodDtype):
        return "periods", column.asi8, str(dtype)
    if isinstance(dtype, pd.IntervalDtype):
        return "intervals", column.left, column.right, column.closed
    if isinstance(dtype, pd.SparseDtype):
        return "sparse", column.to_dense(), dtype.fill_value
    if isinstance(dtype, pd.StringDtype):
        strings = column.to_numpy(object, na_value=None).tolist()
        return "strings", strings, dtype.na_value is not pd.NA
    if isinstance(
        column, pd.arrays.IntegerArray | pd.arrays.FloatingArray | pd.arrays.BooleanArray
    ):
        return "nullable", column.to_numpy(dtype.numpy_dtype, na_value=0), column.isna()
    if isinstance(dtype, pd.ArrowDtype):
        return "arrow", column.to_numpy(object, na_value=None).tolist(), str(dtype)
    if type(column).__module__.startswith("pandas."):
        return "plain_array", column.to_numpy()
    raise TypeError(f"a column of type `{dtype}` cannot cross; convert it with `.astype(object)`")


def _split_scalar(pd: Any, value: Any) -> Parts:
    if value is pd.NA or value is pd.NaT:
        return "missing", value is pd.NaT
    if isinstance(value, pd.Timestamp):
        return "timestamp", value.to_datetime64(), value.tz and _zone(value.tz)
    if isinstance(value, pd.Timedelta):
        return "timedelta", value.to_timedelta64()
    if isinstance(value, pd.Period):
        return "period", value.ordinal, value.freqstr
    if isinstance(value, pd.Interval):
        return "interval", value.left, value.right, value.closed
    return ()


def _zone(zone: Any) -> str | dt.timedelta:
    name = getattr(zone, "key", None) or getattr(zone, "zone", None)  # zoneinfo, pytz
    name = name or getattr(zone, "_filename", "").partition("zoneinfo/")[2]  # dateutil
    offset = zone.utcoffset(None)
    if not name and offset is None:
        raise TypeError(f"the time zone {zone!r} has no name; use `.tz_convert('UTC')`")
    return name or offset


def build_data_frame(names: Any, index: Any, columns: list[Any]) -> Any:
    pd = import_module("pandas")
    series = {place: _series(pd, column) for place, column in enumerate(columns)}
    if any(len(column) != len(index) for column in columns):
        raise ValueError("a frame's columns and its index differ in length")
    frame = pd.DataFrame(series, index=pd.RangeIndex(len(index)), copy=False)
    frame.columns, frame.index = _index(pd, names), _index(pd, index)
    return frame


def build_series(name: Any, index: Any, values: Any) -> Any:
    pd = import_module("pandas")
    series = _series(pd, values)
    series.name, series.index = name, _index(pd, index)
    return series


def build_part(kind: str, fields: list[Any]) -> Any:
    refuse_lazy(fields)
    return _BUILDERS[kind](import_module("pandas"), *fields)


def _index(pd: Any, index: Any) -> Any:
    if not isinstance(index, pd.Index):
        raise ValueError("expected an index")
    return index


def _series(pd: Any, values: Any) -> Any:
    refuse_lazy(values)
    # With the dtype given, pandas infers nothing from the values.
    return pd.Series(values, dtype=values.dtype, copy=False)


def _build_index(pd: Any, values: Any, name: Any, frequency: str | None) -> Any:
    index = pd.Index(values, dtype=values.dtype, name=name, tupleize_cols=False)
    if frequency is None:
        return index
    try:
        return type(index)(index, freq=frequency)
    except ValueError:  # this version spells it differently, or it has no spelling
        return index if "<" in frequency else type(index)(index, freq="infer")


def _build_strings(pd: Any, strings: list[str | None], missing_is_nan: bool) -> Any:
    if not missing_is_nan:
        return pd.array(strings, dtype="string")
    nan = import_module("numpy").nan
    try:
        return pd.array(strings, dtype=pd.StringDtype(na_value=nan))
    except TypeError:  # before pandas 2.3, such a column is made of objects
        return import_module("numpy").array([nan if s is None else s for s in strings], object)


def _build_nullable(pd: Any, data: Any, missing: Any) -> Any:
    kinds = {"b": pd.arrays.BooleanArray, "f": pd.arrays.FloatingArray}
    return kinds.get(data.dtype.kind, pd.arrays.IntegerArray)(data, missing)


def _build_arrow(pd: Any, items: list[Any], dtype: str) -> Any:
    # By name, pandas takes this one for its own string type.
    if dtype == "string[pyarrow]":
        return pd.array(items, dtype=pd.ArrowDtype(import_module("pyarrow").string()))
    return pd.array(items, dtype=pd.ArrowDtype.construct_from_string(dtype))


def _build_zone(zone: str | dt.timedelta) -> Any:
    if isinstance(zone, dt.timedelta):
        return dt.timezone(zone)
    # pandas would take "dateutil/..." for a path. `ZoneInfo` accepts only real names.
    return import_module("zoneinfo").ZoneInfo(zone).key


def _in_zone(utc: Any, zone: str | dt.timedelta | None) -> Any:
    return utc if zone is None else utc.tz_localize("UTC").tz_convert(_build_zone(zone))


_BUILDERS: dict[str, Callable[..., Any]] = {
    "range_index": lambda pd, start, stop, step, name: pd.RangeIndex(start, stop, step, name=name),
    "multi_index": lambda pd, levels, codes, names: pd.MultiIndex(levels, codes, names=names),
    "index": _build_index,
    "categorical": lambda pd, codes, categories, ordered: pd.Categorical.from_codes(
        codes, categories, ordered
    ),
    "zoned": lambda pd, utc, zone: _in_zone(pd.array(utc), zone),
    "periods": lambda pd, ordinals, dtype: pd.arrays.PeriodArray(
        ordinals, dtype=pd.PeriodDtype(dtype)
    ),
    "intervals": lambda pd, *parts: pd.arrays.IntervalArray.from_arrays(*parts),
    "sparse": lambda pd, dense, fill: pd.arrays.SparseArray(dense, fill_value=fill),
    "strings": _build_strings,
    "nullable": _build_nullable,
    "arrow": _build_arrow,
    "plain_array": lambda pd, values: pd.array(values, dtype=values.dtype),
    "missing": lambda pd, is_time: pd.NaT if is_time else pd.NA,
    "timestamp": lambda pd, utc, zone: _in_zone(pd.Timestamp(utc), zone),
    "timedelta": lambda pd, value: pd.Timedelta(value),
    "period": lambda pd, ordinal, frequency: pd.Period(ordinal=ordinal, freq=frequency),
    "interval": lambda pd, *parts: pd.Interval(*parts),
}
