"""The methods that `dataclass` generates, which have no source: the loader generates its own."""

import dataclasses
import inspect
from types import FunctionType
from typing import Any, ClassVar

from .format import Call, Load, builder
from .functions import is_step_code

_OPTIONS = "init repr eq order unsafe_hash frozen match_args kw_only".split()
_FIELD_OPTIONS = "default default_factory init repr hash compare kw_only".split()
_METHODS = (
    "__init__ __repr__ __eq__ __lt__ __le__ __gt__ __ge__ __hash__ __setattr__ __delattr__ "
    "__getstate__ __setstate__ __replace__"
).split()
_KINDS = {"_FIELD": "field", "_FIELD_INITVAR": "init_var", "_FIELD_CLASSVAR": "class_var"}
_MARKERS = {"init_var": dataclasses.InitVar, "class_var": ClassVar}

# A field's kind, its type, and the arguments of `dataclasses.field`.
_Field = tuple[str, Any, dict[str, Any]]


def split(cls: Any, members: dict[str, Any]) -> Call:
    """Returns the call that makes `cls` a dataclass, and removes from `members` what it adds."""
    fields = members.pop("__dataclass_fields__")
    parameters = members.pop("__dataclass_params__")
    options = {name: getattr(parameters, name) for name in _OPTIONS if hasattr(parameters, name)}
    options["slots"] = "__slots__" in vars(cls)
    methods = {name: members.pop(name) for name in _METHODS if _is_generated(members.get(name))}
    post_init = "__init__" in methods and "__post_init__" in methods["__init__"].__code__.co_names
    described = {name: _describe(field) for name, field in fields.items()}
    return Call(make_dataclass, cls, options, described, list(methods), post_init)


@builder("dataclass")
def make_dataclass(
    _: Load,
    cls: type,
    options: dict[str, bool],
    fields: dict[str, _Field],
    methods: list[str],
    post_init: bool,
) -> None:
    # A stand-in with no bases is decorated, because those of `cls` may still be empty.
    body = {name: dataclasses.field(**given) for name, (_, _, given) in fields.items()}
    body["__annotations__"] = {
        name: _MARKERS.get(kind, hint) for name, (kind, hint, _) in fields.items()
    }
    body |= {"__module__": "__main__", "__doc__": cls.__name__}
    if post_init:
        body["__post_init__"] = None
    stand_in = type(cls.__name__, (), body)
    decorated: Any = dataclasses.dataclass(**options)(stand_in)
    for name, (_kind, hint, _given) in fields.items():
        decorated.__dataclass_fields__[name].type = hint
    for name in (*methods, "__replace__", "__dataclass_fields__", "__dataclass_params__"):
        if (member := vars(decorated).get(name)) is not None:
            type.__setattr__(cls, name, member)
            # A frozen class's `__setattr__` knows its class.
            for cell in getattr(member, "__closure__", None) or ():
                if cell.cell_contents is stand_in or cell.cell_contents is decorated:
                    cell.cell_contents = cls


def _describe(field: Any) -> _Field:
    kind = _KINDS[field._field_type.name]
    if kind == "class_var":  # its value is an ordinary member
        return kind, field.type, {}
    options = {name: getattr(field, name) for name in _FIELD_OPTIONS}
    given = {name: value for name, value in options.items() if value is not dataclasses.MISSING}
    return kind, field.type, given | {"metadata": dict(field.metadata)}


def _is_generated(member: Any) -> bool:
    if type(member) is not FunctionType or is_step_code(member):
        return False
    code = inspect.unwrap(member).__code__
    return code.co_qualname.startswith("__create_fn__") or member.__module__ == "dataclasses"
