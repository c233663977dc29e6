"""Turns values into frame bodies and back.

The format is the data-only part of pickle protocol 5, because CPython reads and writes that in
C. It names no class and no function. The host parses it as data, in `src/value/decode.rs`.
"""

import copyreg
import pickle
from typing import Any

from . import objects
from .records import Handle

# The lowest of the extension codes that pickle leaves for private use.
_BUILD_EXTENSION = 240

# What the host counts for each value, besides its text or bytes.
VALUE_OVERHEAD = 32
_ITEM_SIZES = {str: 1, bytes: 1, bytearray: 1} | dict.fromkeys(
    (list, tuple, set, frozenset, dict), VALUE_OVERHEAD
)

loads = pickle.loads


class TooLargeError(ValueError):
    def __init__(self, limit: int) -> None:
        super().__init__(f"the value is larger than the limit of {limit / 2**20:g} MiB")


def build(tag: str, *fields: Any) -> Any:
    """The one callable in the format. `pickled` is sent by the host, and never to it."""
    if tag == "pickled":
        data, handle, type_name = fields
        try:
            return pickle.loads(data)
        except Exception:  # its class is missing or different here
            return Handle(handle, type_name)
    return fields[0] if tag == "plain" else objects.build(tag, *fields)


copyreg.add_extension(__name__, "build", _BUILD_EXTENSION)


class _Body:
    __slots__ = ("chunks", "limit", "size")

    def __init__(self, limit: int) -> None:
        self.chunks: list[Any] = []
        self.limit = limit
        self.size = 0

    def write(self, chunk: Any) -> None:
        self.size += len(chunk) if type(chunk) is bytes else memoryview(chunk).nbytes
        if self.size > self.limit:
            raise TooLargeError(self.limit)
        self.chunks.append(chunk)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Called for all but the built-in data types, which never leave C."""
        if value is build:
            return NotImplemented
        if parts := objects.split(value):
            return build, parts
        if objects.plain_base(value) and not getattr(value, "__dict__", None):
            return build, ("plain", objects.to_plain(value))
        raise TypeError(
            f"a value of type `{type(value).__name__}` cannot leave the sandbox; "
            f"{objects.advice(value)}"
        )


def dumps(value: Any, limit: int) -> bytes:
    kind = type(value)
    if kind in _ITEM_SIZES and len(value) * _ITEM_SIZES[kind] > limit:
        raise TooLargeError(limit)
    body = _Body(limit)
    try:
        _Pickler(body, 5).dump(value)
    except RecursionError:
        raise ValueError("the value is nested too deeply, or contains itself") from None
    return b"".join(body.chunks)
