"""Classes that a third-party metaclass or `__init_subclass__` had a hand in, such as Pydantic's.

Only that library knows how to make one, so its `class` statement is run again. That is allowed
only if the statement reads no data and calls nothing whose result could differ.
"""

import ast
import builtins
import dis
import enum
import functools
import typing
from collections.abc import Iterator
from types import CodeType
from typing import Any, NoReturn

from ..sources import is_definition, is_third_party
from . import classes
from .format import Call, Load, Pairs, Reduction, UnsaveableError, builder, is_user_class
from .functions import is_step_code
from .statements import Step, compile_quietly

_PURE_MODULES = frozenset(
    "abc annotated_types collections dataclasses decimal functools typing typing_extensions".split()
)
_PURE_BUILTINS = frozenset(
    "bool classmethod dict float frozenset int list property set staticmethod str tuple".split()
)
_PURE_METHODS = frozenset({"getter", "setter", "deleter"})


def is_foreign(cls: type) -> bool:
    if typing.is_typeddict(cls):
        return False
    hooked = any(is_third_party(base) and "__init_subclass__" in vars(base) for base in cls.__mro__)
    return hooked or classes.library_metaclass(type(cls)) not in classes.METACLASSES


def refuse(cls: type, reason: str) -> NoReturn:
    raise UnsaveableError(f"a class made by a library (`{cls.__qualname__}`) {reason}")


def reduce_class(cls: type, step: Step, definitions: dict[str, Any]) -> Reduction:
    if is_user_class(type(cls)):
        refuse(cls, "with a metaclass from a step")
    packages = {_package(base) for base in cls.__mro__ + type(cls).__mro__ if is_third_party(base)}
    if any(is_user_class(base) and base.__name__ == cls.__name__ for base in cls.__bases__):
        refuse(cls, "whose base has since been redefined")
    statement, later = _find_statement(cls, step.statements)
    # `definitions` is from the end of the step, so it is no witness for these.
    rebound = _bound_names(later)
    visible = vars(builtins) | definitions
    visible.pop(cls.__name__, None)
    inputs = {}
    for node, called in _reads(statement):
        root, *path = ast.unparse(node).split(".")
        if root in visible:
            value = functools.reduce(lambda at, name: getattr(at, name, None), path, visible[root])
            repeatable = _is_pure(value, packages) if called else _is_constant(value)
            if root in definitions:
                inputs[root] = definitions[root]
        else:  # a name from the body of the class, or a forward reference
            repeatable = not called or not _PURE_METHODS.isdisjoint(path[-1:])
        if not repeatable or root in rebound:
            refuse(cls, f"whose definition depends on `{ast.unparse(node)}`")
    compiled = step.excerpt(statement.lineno)
    creation = Call(build_foreign_class, compiled, cls.__name__, tuple(inputs.items()))
    # These may have changed since the statement ran.
    members = {
        name: value
        for name, value in classes.own_members(cls).items()
        if is_step_code(value) or not _is_remade(cls, name, value, packages)
    }
    return classes.assemble(cls, creation, members, [], [])


@builder("foreign_class")
def build_foreign_class(load: Load, statement: CodeType, name: str, inputs: Pairs) -> Any:
    namespace, sources = load.scope.namespace, load.scope.sources
    before = namespace.copy()
    try:
        namespace.update(inputs)
        exec(statement, namespace)
        sources.note_classes(statement.co_filename, namespace)
        return namespace[name]
    finally:
        for key in (name, *dict(inputs)):
            namespace.pop(key, None)
        namespace.update(before)


def _find_statement(cls: type, body: list[ast.stmt]) -> tuple[ast.ClassDef, list[ast.stmt]]:
    """The statement that defined `cls`, and those after it."""
    for index, statement in enumerate(body):
        if isinstance(statement, ast.ClassDef) and statement.name == cls.__qualname__:
            if statement.name not in _bound_names(body[:index] + body[index + 1 :]):
                return statement, body[index + 1 :]
            refuse(cls, "whose name is bound twice in one step")
    refuse(cls, "that no top-level `class` statement defines")


def _bound_names(body: list[ast.stmt]) -> set[str]:
    instructions = dis.get_instructions(compile_quietly(ast.Module(body, []), "<step>"))
    binding = ("STORE_NAME", "STORE_GLOBAL", "DELETE_NAME", "DELETE_GLOBAL")
    return {each.argval for each in instructions if each.opname in binding}


def _reads(node: ast.AST, called: bool = False) -> Iterator[tuple[ast.AST, bool]]:
    """Each dotted name that running `node` reads, and each thing that it calls."""
    root = node
    while isinstance(root, ast.Attribute):
        root = root.value
    if isinstance(root, ast.Name):
        if root is not node or isinstance(root.ctx, ast.Load):
            yield node, called
        return
    # Calling the result of a call, as `@validator("x")` does, is as safe as that call.
    if called and not isinstance(node, ast.Call):
        yield node, called
    deferred = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda)
    for field, value in ast.iter_fields(node):
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, ast.AST) and not (deferred and field == "body"):
                yield from _reads(child, field in ("func", "decorator_list"))


def _is_constant(value: Any) -> bool:
    return is_definition(value) or isinstance(value, enum.Enum)


def _is_pure(function: Any, packages: set[str]) -> bool:
    if _package(function) == "builtins":
        return getattr(function, "__name__", None) in _PURE_BUILTINS
    return _package(function) in packages | _PURE_MODULES


def _is_remade(cls: type, name: str, member: Any, packages: set[str]) -> bool:
    """Whether a member is the library's own, or a class that the statement defines."""
    nested = isinstance(member, type) and member.__qualname__ == f"{cls.__qualname__}.{name}"
    return nested or name.startswith("__") or _package(member) in packages


def _package(value: Any) -> str:
    return str(getattr(value, "__module__", type(value).__module__)).partition(".")[0]
