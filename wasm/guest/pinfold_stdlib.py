"""Keeps the standard library and the time zones in the guest's memory.

Their files exist only while the guest is built. In memory, all sandboxes share one copy. It is
compressed, because resetting an instance takes time in proportion to the size of its memory.
"""

import importlib.machinery
import marshal
import os
import sys
import zlib
from collections.abc import Iterator
from types import CodeType, ModuleType

import tzdata

# Where componentize-py mounts it.
_STDLIB = "/python"
# Tools for people at a desktop, and CPython's own tests.
_LEFT_OUT = {"ensurepip", "idlelib", "pydoc_data", "site-packages", "test", "tkinter", "turtledemo"}

ZONES: dict[str, bytes] = {}
_MODULES: dict[str, tuple[str, bytes]] = {}


class EmbeddedImporter:
    @classmethod
    def find_spec(
        cls, name: str, _path: object = None, _target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in _MODULES:
            return None
        origin = _MODULES[name][0]
        is_package = origin.endswith("/__init__.py")
        spec = importlib.machinery.ModuleSpec(name, cls, origin=origin, is_package=is_package)  # type: ignore[arg-type]
        spec.has_location = True
        return spec

    @staticmethod
    def create_module(_spec: object) -> None:
        return None

    @classmethod
    def exec_module(cls, module: ModuleType) -> None:
        assert module.__spec__ is not None
        exec(cls.get_code(module.__spec__.name), vars(module))

    @staticmethod
    def get_code(name: str) -> CodeType:
        return marshal.loads(zlib.decompress(_MODULES[name][1]))  # type: ignore[no-any-return]


def embed() -> None:
    for path, content in _files(_STDLIB):
        if path.endswith(".py"):
            name = path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
            origin = f"{_STDLIB}/{path}"
            code = compile(content, origin, "exec", dont_inherit=True)
            _MODULES[name] = origin, zlib.compress(marshal.dumps(code), 1)
    sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), EmbeddedImporter)

    zones = _files(os.path.join(os.path.dirname(tzdata.__file__), "zoneinfo"))
    ZONES.update((key, content) for key, content in zones if content.startswith(b"TZif"))


def _files(root: str) -> Iterator[tuple[str, bytes]]:
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = set(subfolders) - _LEFT_OUT - {"__pycache__"}
        for name in names:
            path = os.path.join(folder, name)
            with open(path, "rb") as file:
                yield os.path.relpath(path, root), file.read()
