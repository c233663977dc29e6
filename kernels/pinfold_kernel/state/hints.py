"""Annotations, and the typing constructs that pickle cannot carry to another Python."""

import importlib
import operator
import sys
import typing
from collections.abc import Callable
from typing import Any

from .format import Load, Reduction, builder

_LAZY = sys.version_info >= (3, 14)
# Members of `annotationlib.Format`.
_VALUE, _STRING = 1, 4
_VARIABLES = ("TypeVar", "ParamSpec", "TypeVarTuple")
_VARIABLE_OPTIONS = ("bound", "covariant", "contravariant", "infer_variance")
KINDS = frozenset(
    getattr(typing, name, None)
    for name in (*_VARIABLES, "ForwardRef", "NewType", "TypeAliasType", "ParamSpecArgs")
) | {typing.ParamSpecKwargs}


def annotations_of(owner: Any) -> dict[str, Any]:
    """Reads them without the caching that `__annotations__` does."""
    if isinstance(owner, type):
        members = vars(owner)
        known = members.get("__annotations__", members.get("__annotations_cache__"))
        annotate = members.get("__annotate__") or members.get("__annotate_func__")
        if isinstance(known, dict):
            return dict(known)
        if not callable(annotate):
            return {}
    elif (annotate := getattr(owner, "__annotate__", None)) is None:
        return dict(getattr(owner, "__annotations__", {}))
    return _evaluate(annotate)


def reduce_annotate(annotate: Any) -> Reduction:
    """For the function behind lazy annotations, which `update_wrapper` copies to objects."""
    return build_annotate, (_evaluate(annotate),)


@builder("annotate")
def build_annotate(_: Load, annotations: dict[str, Any]) -> Callable[[int], dict[str, Any]]:
    def __annotate__(format: int) -> dict[str, Any]:
        if format == _STRING:
            return dict(importlib.import_module("annotationlib").annotations_to_string(annotations))
        return dict(annotations)

    return __annotate__


@builder("annotations")
def set_annotations(load: Load, owner: Any, annotations: dict[str, Any]) -> None:
    assign: Any = type.__setattr__ if isinstance(owner, type) else setattr
    if annotations and _LAZY:  # `wraps` and `TypedDict` look only here
        assign(owner, "__annotate__", build_annotate(load, annotations))
    elif annotations:
        assign(owner, "__annotations__", annotations)


def reduce_hint(hint: Any) -> Reduction:
    kind = type(hint).__name__
    args: tuple[Any, ...]
    options: dict[str, Any] = {}
    if kind in ("ParamSpecArgs", "ParamSpecKwargs"):
        return operator.call, (
            operator.attrgetter(kind.removeprefix("ParamSpec").lower()),
            hint.__origin__,
        )
    if kind == "ForwardRef":
        args = (getattr(hint, "__resolved_str__", None) or hint.__forward_arg__,)
        options["module"] = hint.__forward_module__
    elif kind == "NewType":
        args = hint.__name__, hint.__supertype__
    elif kind == "TypeAliasType":
        args = hint.__name__, hint.__value__
        options["type_params"] = hint.__type_params__
    else:
        args = hint.__name__, *getattr(hint, "__constraints__", ())
        given = {name: getattr(hint, f"__{name}__", None) for name in _VARIABLE_OPTIONS}
        options = {name: value for name, value in given.items() if value}
        if hasattr(hint, "has_default") and hint.has_default():
            options["default"] = hint.__default__
    return build_hint, (kind, args, options)


@builder("hint")
def build_hint(_: Load, kind: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    # These take their `__module__` from the globals of their caller.
    given = {"make": getattr(typing, kind), "args": args, "options": options}
    return eval("make(*args, **options)", {"__name__": "__main__"}, given)


def _evaluate(annotate: Any) -> dict[str, Any]:
    try:
        return dict(annotate(_VALUE))
    except Exception:  # lazy annotations may use names that do not exist
        library = importlib.import_module("annotationlib")
        return dict(library.call_annotate_function(annotate, library.Format.STRING))
