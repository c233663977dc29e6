"""Remembers the text behind the functions and classes that steps define."""

import io
import linecache
import sys
import weakref
from types import CodeType, ModuleType
from typing import Any


def publish(filename: str, source: str) -> None:
    """For tracebacks and `inspect`."""
    linecache.cache[filename] = (len(source), None, io.StringIO(source).readlines(), filename)


class Sources:
    def __init__(self) -> None:
        self.texts: dict[str, str] = {}
        # A loaded step is compiled one statement at a time, and so has several.
        self.codes: dict[str, list[CodeType]] = {}
        # For a class built on a third-party one: its step, and the globals as that step left
        # them. Data is replaced by None, so that nothing large is kept alive.
        self.origins: weakref.WeakKeyDictionary[type, tuple[str, dict[str, Any]]]
        self.origins = weakref.WeakKeyDictionary()

    def add(self, filename: str, source: str, code: CodeType) -> None:
        """Called before a step that defines code. `code` has the line numbers of `source`."""
        self.texts[filename] = source
        self.codes.setdefault(filename, []).append(code)
        publish(filename, source)

    def note_classes(self, filename: str, namespace: dict[str, Any]) -> None:
        """Called after such a step, whether or not it failed."""
        definitions = None
        for name in self.codes[filename][-1].co_names:
            value: Any = namespace.get(name)
            if _extends_third_party(value) and value not in self.origins:
                definitions = definitions or {
                    key: each if is_definition(each) else None
                    for key, each in namespace.copy().items()
                }
                self.origins[value] = filename, definitions


def is_definition(value: Any) -> bool:
    """Whether `value` is a module, a class, a function or a typing construct."""
    kind = type(value)
    return (
        issubclass(kind, type | ModuleType)
        or kind.__module__ in ("typing", "typing_extensions")
        or kind.__name__ in ("function", "builtin_function_or_method", "GenericAlias", "UnionType")
    )


def is_third_party(cls: type) -> bool:
    package = str(cls.__module__).partition(".")[0]
    return package != "__main__" and package not in sys.stdlib_module_names


def _extends_third_party(value: Any) -> bool:
    kind = type(value)
    return (
        issubclass(kind, type)
        and kind.__hash__ is not None
        and value.__module__ == "__main__"
        and any(map(is_third_party, value.__mro__ + kind.__mro__))
    )
