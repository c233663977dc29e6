"""What a sandbox takes and gives back. The native module builds these by position."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any, Literal, TypedDict

State = Literal["kept", "rolled_back", "lost"]
ErrorKind = Literal["syntax", "exception", "policy", "timeout", "memory", "crashed"]
OutputCallback = Callable[[Literal["stdout", "stderr", "display"], Any], object]


class Settings(TypedDict, total=False):
    """A sandbox's settings. `docs/configuration.md` gives their meanings and defaults."""

    backend: str
    timeout: float | None
    wall_timeout: float | None
    max_tool_calls: int
    memory_mb: int
    max_log_chars: int
    max_output_mb: int
    max_source_mb: int
    max_value_mb: int
    workspace_mb: int
    authorized_imports: Sequence[str] | None
    dialect: Literal["python", "smolagents"]
    packages: Sequence[str]
    mounts: Sequence[str | PathLike[str] | Mapping[str, Any]]
    env: Mapping[str, str]
    network: bool
    allow_subprocess: bool
    allow_unconfined: bool
    allow_pickle: bool
    local: Mapping[str, Any]
    docker: Mapping[str, Any]
    e2b: Mapping[str, Any]
    sandboxd: Mapping[str, Any]
    rules: Sequence[Mapping[str, Any]]
    history_mb: int
    warm: int


@dataclass(frozen=True, slots=True)
class Display:
    """A figure or other rich output. Its content comes from the sandbox, and is untrusted."""

    mime: str
    data: bytes
    text: str

    def __repr__(self) -> str:
        return f"<Display {self.mime}, {len(self.data)} bytes>"


@dataclass(slots=True)
class CodeOutput:
    """The result of a step that did not fail."""

    output: Any
    """The final answer, or else the value of the step's trailing expression."""
    logs: str
    is_final_answer: bool
    stderr: str
    displays: list[Display]
    duration: float
    """Seconds, tools included."""
    state: State
    """`kept`, unless the step ran away after its final answer and had to be abandoned."""


class InterpreterError(ValueError):
    """The code failed. Its text is written for the model, and the sandbox takes the next step."""

    def __init__(
        self,
        message: str,
        kind: ErrorKind = "exception",
        state: State = "kept",
        type_name: str = "",
        traceback: str = "",
        logs: str = "",
        stderr: str = "",
        displays: Sequence[Display] = (),
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.state = state
        self.type_name = type_name
        self.traceback = traceback
        self.logs = logs
        self.stderr = stderr
        self.displays = list(displays)


class SandboxError(RuntimeError):
    """The machinery failed, or a setting is wrong. Its text says what to try."""


for _public in (CodeOutput, Display, InterpreterError, SandboxError):
    _public.__module__ = "pinfold"
