"""The `authorized_imports` rules that only running code can decide.

They keep a model on the modules that it was told about. They are not the security boundary.
"""

import builtins
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn, TypeVar

from .stop import is_step_frame

_MARK = "_pinfold_refusal"
_Error = TypeVar("_Error", bound=Exception)


def is_refusal(error: BaseException) -> bool:
    return _MARK in vars(error)


def refusal(error: _Error) -> _Error:
    setattr(error, _MARK, True)
    return error


class Policy:
    def __init__(self, authorized: list[str], hidden_attributes: list[str]) -> None:
        self._authorized = authorized
        self._hidden_attributes = hidden_attributes
        self._guarded: dict[ModuleType, int] = {}

    def builtins(self) -> dict[str, Any]:
        """The builtins of steps. Libraries keep the real ones, and so are not gated."""
        refused = {name: _refused_builtin(name) for name in ("eval", "exec", "compile")}
        return vars(builtins) | refused | {"__import__": self._import, "getattr": self._getattr}

    def allows(self, name: str) -> bool:
        return any(
            rule in ("*", name)
            or rule.startswith(name + ".")
            or (rule.endswith(".*") and name.startswith(rule[:-1]))
            for rule in self._authorized
        )

    def _import(
        self, name: str, scope: Any = None, local: Any = None, names: Any = (), level: int = 0
    ) -> ModuleType:
        # C code imports through its caller's builtins, and passes a list where a statement
        # passes None or a tuple. That is how `datetime.strptime` gets `_strptime`.
        if type(names) is list or name == "__future__":
            return builtins.__import__(name, scope, local, names, level)
        if not self.allows(name):
            raise self._refuse_import(name)
        module = builtins.__import__(name, scope, local, names, level)
        if "*" not in self._authorized:
            self._guard(module, set())
        return module

    def _refuse_import(self, name: str) -> ImportError:
        listed = sorted(self._authorized)
        message = f"Import of {name} is not allowed. Authorized imports are: {listed}"
        return refusal(ImportError(message, name=name))

    def _guard(self, module: ModuleType, seen: set[ModuleType]) -> None:
        """Hides, from steps alone, the unlisted modules that `module` has as attributes."""
        if not isinstance(module, ModuleType) or module in seen:
            return
        seen.add(module)
        if self._guarded.get(module) == len(sys.modules):
            return
        self._guarded[module] = len(sys.modules)
        hidden = {}
        for name, member in list(vars(module).items()):
            if not issubclass(type(member), ModuleType):
                continue
            if self.allows(member.__name__) or self.allows(f"{module.__name__}.{name}"):
                self._guard(member, seen)
            elif not hasattr(type(module), name):
                hidden[name] = _HiddenModule(name, self._refuse_import)
        if hidden:
            module.__class__ = type("module", (type(module),), hidden)

    def _getattr(self, owner: Any, name: str, /, *default: Any) -> Any:
        if name in self._hidden_attributes:
            raise refusal(PermissionError(f"Forbidden access to dunder attribute: {name}"))
        found = getattr(owner, name, *default)
        if isinstance(found, ModuleType) and type(getattr(type(owner), name, 0)) is _HiddenModule:
            raise self._refuse_import(_public_name(found))
        return found


class _HiddenModule:
    """A module's attribute that libraries can read and steps cannot."""

    def __init__(self, name: str, refuse: Callable[[str], ImportError]) -> None:
        self._name = name
        self._refuse = refuse

    def __get__(self, module: ModuleType | None, _owner: type) -> Any:
        if module is None:
            return self
        if self._name not in vars(module):
            raise AttributeError(self._name)
        member = vars(module)[self._name]
        if isinstance(member, ModuleType) and is_step_frame(sys._getframe(1)):
            raise self._refuse(_public_name(member))
        return member

    def __set__(self, module: ModuleType, value: Any) -> None:
        vars(module)[self._name] = value

    def __delete__(self, module: ModuleType) -> None:
        del vars(module)[self._name]


def _public_name(module: ModuleType) -> str:
    return "os.path" if module.__name__ == "posixpath" else module.__name__


def _refused_builtin(name: str) -> Callable[..., NoReturn]:
    def refuse(*_args: Any, **_kwargs: Any) -> NoReturn:
        raise refusal(PermissionError(f"Forbidden access to function: {name}"))

    return refuse
