"""Real CPython, really isolated, for the code that LLM agents write."""

from ._boundary import expose
from ._guard import Block, Guard, Note, Stop
from ._kernel.records import Opaque, Record
from ._native import History, __version__
from ._records import CallRecord, StepRecord
from ._sandbox import AsyncSandbox, Sandbox
from ._types import CodeOutput, Display, InterpreterError, SandboxError, Settings

__all__ = [
    "AsyncSandbox",
    "Block",
    "CallRecord",
    "CodeOutput",
    "Display",
    "Guard",
    "History",
    "InterpreterError",
    "Note",
    "Opaque",
    "Record",
    "Sandbox",
    "SandboxError",
    "Settings",
    "StepRecord",
    "Stop",
    "__version__",
    "expose",
]
