"""Gives each sandbox its own random numbers, although all start from one image.

Seeding is a large part of the time that a sandbox takes to start. So `random`, and the modules
that use it, stay loaded but out of sight until the code imports one of them.
"""

import importlib.machinery
import random
import sys
from types import ModuleType

_hidden: dict[str, ModuleType] = {}


class _SeedOnImport:
    @classmethod
    def find_spec(
        cls, name: str, _path: object = None, _target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        return importlib.machinery.ModuleSpec(name, cls) if name in _hidden else None  # type: ignore[arg-type]

    @staticmethod
    def create_module(_spec: object) -> None:
        return None

    @staticmethod
    def exec_module(_placeholder: ModuleType) -> None:
        """An import returns whatever it finds in `sys.modules` after this."""
        random.seed()
        sys.modules.update(_hidden)
        _hidden.clear()


def hide_until_imported() -> None:
    for name, module in list(sys.modules.items()):
        if module is random or any(member is random for member in vars(module).values()):
            _hidden[name] = sys.modules.pop(name)
    sys.meta_path.insert(0, _SeedOnImport)
