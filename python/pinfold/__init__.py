"""Real CPython, really isolated, for the code that LLM agents write."""

from ._boundary import expose
from ._kernel.records import Opaque, Record
from ._native import __version__
from ._sandbox import AsyncSandbox, Sandbox
from ._types import CodeOutput, Display, InterpreterError, SandboxError, Settings

__all__ = [
    "AsyncSandbox",
    "CodeOutput",
    "Display",
    "InterpreterError",
    "Opaque",
    "Record",
    "Sandbox",
    "SandboxError",
    "Settings",
    "__version__",
    "expose",
]
