"""The host's dataclasses and Pydantic models: records in the sandbox, themselves on return."""

import dataclasses
import enum
from collections.abc import Callable, Mapping
from typing import Any

from ._kernel.records import ORIGIN, Handle, Record, make_record

MASK = "**********"


def is_model(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, Record) or kind.__module__ == Handle.__module__:
        return False
    return hasattr(kind, "__pydantic_fields_set__") or dataclasses.is_dataclass(kind)


def as_records(model: Any, handle: Callable[[Any], Handle]) -> Any:
    return _restore(_dump(model), model, handle)


def is_unchanged(fields: dict[str, Any], original: Any) -> bool:
    """Whether a record that has come back still says what the original does."""
    try:
        return is_model(original) and _same(fields, _dump(original))
    except Exception:  # comparing arrays, say, gives no plain answer
        return False


def _dump(model: Any) -> Any:
    if dataclasses.is_dataclass(model):
        return {field.name: getattr(model, field.name) for field in dataclasses.fields(model)}
    return model.model_dump()


def _restore(dumped: Any, original: Any, handle: Callable[[Any], Handle]) -> Any:
    """Gives a dump's nested models their attributes back."""
    if dumped is original:
        return dumped
    if getattr(original, "__pydantic_root_model__", False):
        return _restore(dumped, original.root, handle)
    if isinstance(dumped, dict) and is_model(original):
        fields = {
            name: _restore(v, getattr(original, name, None), handle) for name, v in dumped.items()
        }
        # Text that is kept out of a `repr` is usually a key or a password.
        for name in _hidden_fields(original):
            if isinstance(fields.get(name), str | bytes):
                fields[name] = handle(fields[name])
        return make_record(type(original).__name__, {**fields, ORIGIN: handle(original)._id})
    if isinstance(dumped, dict) and isinstance(original, Mapping):
        return {key: _restore(value, original.get(key), handle) for key, value in dumped.items()}
    if (
        type(dumped) in (list, tuple)
        and type(original) is type(dumped)
        and len(dumped) == len(original)
    ):
        return type(dumped)(_restore(*pair, handle) for pair in zip(dumped, original, strict=True))
    return dumped


def _hidden_fields(model: Any) -> list[str]:
    if dataclasses.is_dataclass(model):
        return [field.name for field in dataclasses.fields(model) if not field.repr]
    return [name for name, field in type(model).model_fields.items() if not field.repr]


def _same(received: Any, dumped: Any) -> bool:
    if received is dumped:
        return True
    if is_model(received) and isinstance(dumped, dict):
        received = _dump(received)
    if isinstance(received, dict) and isinstance(dumped, dict):
        return received.keys() == dumped.keys() and all(
            _same(received[k], dumped[k]) for k in dumped
        )
    if isinstance(received, list | tuple) and isinstance(dumped, list | tuple):
        return len(received) == len(dumped) and all(map(_same, received, dumped))
    if isinstance(dumped, enum.Enum):
        return bool(received == dumped.value)
    if type(dumped).__module__.startswith("pydantic") and isinstance(received, str):
        return received == (MASK if hasattr(dumped, "get_secret_value") else str(dumped))
    return bool(received == dumped)
