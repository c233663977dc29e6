"""What the history keeps. Values are in their JSON form; one over 4 KiB is only described."""

import datetime as dt
import json
from dataclasses import dataclass, field
from typing import Any, Literal

from ._types import InterpreterError


@dataclass(frozen=True, slots=True)
class CallRecord:
    """One call of a tool."""

    step: int
    tool: str
    arguments: dict[str, Any]
    """Each by its parameter's name, or by its position where that is not known."""
    outcome: Literal["running", "returned", "raised", "abandoned", "blocked", "stopped"] = "running"
    result: Any = None
    """What it returned, the exception that it raised, or why it was refused."""
    rules: list[str] = field(default_factory=list)
    """The names of the rules that it broke."""
    duration: float = 0.0

    @property
    def ran(self) -> bool:
        return self.outcome not in ("blocked", "stopped")


@dataclass(frozen=True, slots=True)
class StepRecord:
    """One step."""

    number: int
    code: str
    outcome: Literal["ok", "final_answer", "error", "abandoned"]
    output: Any
    logs: str
    stderr: str
    displays: list[str]
    """The type of each."""
    error: InterpreterError | None
    tool_calls: list[CallRecord]
    started: dt.datetime
    duration: float


def read_step(text: str) -> StepRecord:
    step = json.loads(text)
    step["tool_calls"] = [CallRecord(**call) for call in step["tool_calls"]]
    step["started"] = dt.datetime.fromisoformat(step["started"])
    if error := step["error"]:
        del error["completed"]
        step["error"] = InterpreterError(**error, logs=step["logs"], stderr=step["stderr"])
    return StepRecord(**step)


CallRecord.__module__ = StepRecord.__module__ = "pinfold"
