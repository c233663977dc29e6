"""A guard judges each tool call before it runs, `final_answer` too."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ._records import CallRecord


@dataclass(frozen=True)
class Note:
    """The call runs, and the history notes the rule."""

    rule: str


@dataclass(frozen=True)
class Block:
    """The call does not run, and raises a `ToolBlockedError` with the reason."""

    rule: str
    reason: str


@dataclass(frozen=True)
class Stop:
    """The call does not run, and the step ends, whatever the code catches."""

    rule: str
    reason: str


Verdict = Note | Block | Stop | None
Guard = Callable[[CallRecord, Sequence[CallRecord]], Verdict | Awaitable[Verdict]]
"""Gets the call, with its exact arguments, and the calls so far. `None` allows the call."""


class Calls(list[CallRecord]):
    """One sandbox's calls. It is the same object each time, so a guard can key a cache by it."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__


def judge_with(guard: Guard) -> Callable[..., Any]:
    """The guard as `python/src/guard.rs` calls it, for one sandbox."""
    calls = Calls()

    def judge(step: int, tool: str, arguments: Any, first: int, news: list[Any]) -> Any:
        calls[first:] = [CallRecord(**each) for each in news]
        verdict = guard(CallRecord(step, tool, arguments), calls)
        return _await(verdict) if isinstance(verdict, Awaitable) else _encode(verdict)

    return judge


async def _await(verdict: Awaitable[Verdict]) -> tuple[str, str, str]:
    return _encode(await verdict)


def _encode(verdict: object) -> tuple[str, str, str]:
    if verdict is None:
        return "allow", "", ""
    if isinstance(verdict, Note):
        return "note", verdict.rule, ""
    if isinstance(verdict, Block | Stop):
        return "block" if isinstance(verdict, Block) else "stop", verdict.rule, verdict.reason
    raise TypeError(f"a guard returns None, Note, Block or Stop, not {verdict!r:.100}")


Note.__module__ = Block.__module__ = Stop.__module__ = "pinfold"
