"""Modules and what they define, saved by name."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .format import Load, Reduction, UnsaveableError, builder

# Where users find what these modules define, when it is not the same name less its underscore.
_FRONTS = {
    "annotationlib": "typing",
    "builtins": "types",
    "genericpath": "os.path",
    "posix": "os",
    "posixpath": "os.path",
    **dict.fromkeys(("_blake2", "_md5", "_sha1", "_sha2", "_sha3"), "hashlib"),
}


class Names:
    """Finds the module and the name under which another Python is likeliest to have an object."""

    def __init__(self) -> None:
        self._exports: dict[str, dict[int, tuple[str, str]]] = {}

    def of_definition(self, value: Any) -> tuple[str, str] | None:
        """For a class or a function, which says where it was defined."""
        module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", "")
        if not isinstance(module, str) or module == "__main__" or is_kernel(module):
            return None
        homes = (home for home in _homes(module) if _find(home, name) is value)
        home = next(homes, None)
        if home is not None and _is_public(home):
            return home, name
        return self.exports(module).get(id(value)) or (None if home is None else (home, name))

    def exports(self, module: str) -> dict[int, tuple[str, str]]:
        """The public names of a module by the id of their values, for the likes of `os.environ`."""
        if module not in self._exports:
            self._exports[module] = {
                id(value): (home, name)
                for home in reversed(_homes(module))
                if home in sys.modules and _is_public(home)
                for name, value in reversed(vars(sys.modules[home]).copy().items())
                if _is_public(name)
            }
        return self._exports[module]


def is_kernel(module: str) -> bool:
    return module.startswith("pinfold_")


def reduce_module(module: ModuleType) -> Reduction:
    name = "os.path" if module.__name__ == "posixpath" else module.__name__
    importable = name == "__main__" or getattr(module, "__spec__", None) is not None
    if sys.modules.get(name) is not module or not importable or is_kernel(name):
        raise UnsaveableError(f"a module that cannot be imported (`{name}`)")
    # `import xml.dom` binds only `xml`.
    loaded = [each for each in list(sys.modules) if each.startswith(f"{name}.")]
    return build_module, (name, sorted(filter(_is_public, loaded)))


@builder("module")
def build_module(load: Load, name: str, submodules: list[str]) -> ModuleType:
    import_as_a_step = load.scope.builtins["__import__"]
    import_as_a_step(name)
    for submodule in filter(load.scope.allows, submodules):
        with contextlib.suppress(ImportError):  # this version may be laid out differently
            import_as_a_step(submodule)
    return sys.modules[name]


@builder("library")
def build_from_library(load: Load, module: str, name: str) -> Any:
    value = functools.reduce(getattr, name.split("."), importlib.import_module(module))
    if module != "builtins" and getattr(value, "__module__", None) != "builtins":
        load.homes[id(value)] = module
    return value


@builder("builtin")
def build_builtin(load: Load, name: str) -> Any:
    return load.scope.builtins[name]


@builder("tool")
def build_tool(load: Load, name: str) -> Any:
    return load.scope.proxy(name)


def star_imports(variables: dict[str, Any], allows: Callable[[str], bool]) -> dict[str, str]:
    """The variables that `from module import *` bound, each with its standard module."""
    found: dict[str, str] = {}
    for home, module in sys.modules.copy().items():
        standard = home.partition(".")[0] in sys.stdlib_module_names
        if standard and _is_public(home) and home not in _FRONTS and allows(home):
            members = getattr(module, "__dict__", {})
            names = members.get("__all__") or list(filter(_is_public, members))
            if len(names) > 1 and all(name in variables for name in names):
                same = (name for name in names if variables[name] is members.get(name, module))
                found |= dict.fromkeys(same, home)
    return found


def check_policy(load: Load, value: Any) -> None:
    """Refuses a library's object that no import which the policy allows would give."""
    home, allows = load.homes.get(id(value)), load.scope.allows
    if home is None or allows(home):
        return
    for name, module in sys.modules.copy().items():
        members = getattr(module, "__dict__", {}) if allows(name) and name != "__main__" else {}
        if any(each is value and _is_public(key) for key, each in members.items()):
            return
    raise ImportError(f"Import of {home} is not allowed", name=home)


def _homes(module: str) -> list[str]:
    """The modules that may expose what `module` defines, best first."""
    if module == "builtins":
        return [module, _FRONTS[module]]
    if module in _FRONTS:
        return [_FRONTS[module], module]
    if _is_public(module):
        return [module]
    parts = module.lstrip("_").split(".")
    parents = (".".join(parts[: count + 1]) for count in range(len(parts)))
    return [*filter(_is_public, parents), module]


def _find(module: str, name: str) -> Any:
    found = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return found


def _is_public(name: str) -> bool:
    return not name.startswith("_") and "._" not in name
