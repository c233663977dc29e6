"""Turns values into frame bodies and back.

The format is the data-only part of pickle protocol 5, because CPython reads and writes that in
C. It names no class and no function. The host parses it as data, in `src/value/decode.rs`.
"""

import contextlib
import copyreg
import gc
import io
import pickle
import sys
from typing import Any

from . import arrays, objects

# The lowest of the extension codes that pickle leaves for private use.
_BUILD_EXTENSION = 240

# What the host counts for each value, besides its text or bytes.
VALUE_OVERHEAD = 32
CONTAINERS = (list, tuple, set, frozenset, dict)
_ITEM_SIZES: dict[type, int] = {str: 1, bytes: 1, bytearray: 1}
_ITEM_SIZES.update(dict.fromkeys(CONTAINERS, VALUE_OVERHEAD))
_PEEK_LEVELS = 4
_PEEK_ITEMS = 100
# After a larger value, a pickler holds too much memory to be kept.
_MAX_REUSED_BYTES = 1024

loads = pickle.loads


class TooLargeError(ValueError):
    def __init__(self, limit: int) -> None:
        super().__init__(f"the value is larger than the limit of {limit / 2**20:g} MiB")


class _HostUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "__main__":
            raise ImportError("the host's `__main__` is not the sandbox's")
        return super().find_class(module, name)


def build(tag: str, *fields: Any) -> Any:
    """The one callable in the format."""
    if tag == "pickled":
        data, fallback = fields
        try:
            return _HostUnpickler(io.BytesIO(data)).load()
        except Exception:  # its class is missing or different here
            return fallback
    return objects.build(tag, *fields)


copyreg.add_extension(__name__, "build", _BUILD_EXTENSION)


class _Body:
    __slots__ = ("chunks", "limit", "size")
    limit: int
    size: int

    def __init__(self) -> None:
        self.chunks: list[Any] = []

    def write(self, chunk: Any) -> None:
        self.size += len(chunk) if type(chunk) is bytes else memoryview(chunk).nbytes
        if self.size > self.limit:
            raise TooLargeError(self.limit)
        self.chunks.append(chunk)


class _Pickler(pickle.Pickler):
    __slots__ = ("body", "object_size", "spent")
    allow_pickle = False
    object_size: int
    spent: int

    def __init__(self) -> None:
        self.body = _Body()
        super().__init__(self.body, 5)

    def reducer_override(self, value: Any) -> Any:
        """Called for all but the built-in data types, which never leave C."""
        if value is build:
            return NotImplemented
        self.spent += self.object_size
        size = arrays.size_hint(value) if objects.library_of(value) else 0
        if self.spent + size > self.body.limit:
            raise TooLargeError(self.body.limit)
        if parts := objects.split(value):
            return build, parts
        if objects.plain_base(value) and not getattr(value, "__dict__", None):
            return build, ("plain", objects.to_plain(value))
        if self.allow_pickle:
            with contextlib.suppress(Exception):
                return build, ("pickled", pickle.dumps(value, 5), None)
        raise TypeError(
            f"a value of type `{type(value).__name__}` cannot leave the sandbox; "
            f"{objects.advice(value)}"
        )


# Making one takes longer than a small value does.
_idle_picklers: list[_Pickler] = []


def allow_pickle(allowed: bool) -> None:
    """Whether to send other objects as pickles, for a host that has chosen to load them."""
    _Pickler.allow_pickle = allowed


def refuse_long_text(value: Any, limit: int) -> None:
    """Looks near the top of a container, since pickle copies a string before it can be refused."""
    items = [value]
    for _ in range(_PEEK_LEVELS):
        containers = [
            item for item in items if type(item) in CONTAINERS and len(item) <= _PEEK_ITEMS
        ]
        if not (items := gc.get_referents(*containers[:_PEEK_ITEMS])[: 10 * _PEEK_ITEMS]):
            return
        if sum([len(item) for item in items if type(item) is str]) > limit:
            raise TooLargeError(limit)


def dumps(value: Any, limit: int = sys.maxsize, object_size: int = 0) -> bytes:
    kind = type(value)
    # The commonest values, for which starting a pickler would be most of the work.
    if kind is int and -(2**31) <= value < 2**31:
        return b"J" + int.to_bytes(value, 4, "little", signed=True) + b"."
    if kind is str and len(value) < 256 and value.isascii():
        return b"\x8c" + len(value).to_bytes() + str.encode(value) + b"."
    if kind in _ITEM_SIZES and len(value) * _ITEM_SIZES[kind] > limit:
        raise TooLargeError(limit)
    return dump_within(value, limit, object_size)


def dump_within(value: Any, limit: int, object_size: int = 0) -> bytes:
    try:
        pickler = _idle_picklers.pop()
    except IndexError:
        pickler = _Pickler()
    body = pickler.body
    body.limit = limit
    body.size = pickler.spent = 0
    pickler.object_size = object_size
    try:
        pickler.dump(value)
    except RecursionError:
        raise ValueError("the value is nested too deeply, or contains itself") from None
    data = b"".join(body.chunks)
    if body.size <= _MAX_REUSED_BYTES:
        body.chunks.clear()
        pickler.clear_memo()
        _idle_picklers.append(pickler)
    return data
