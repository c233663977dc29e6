"""Temporal logic on tool calls: `Sandbox(guard=EnforcerGuard(agentltl.Enforcer(...)))`."""

import copy
import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any

from ._guard import Block, Note, Stop, Verdict
from ._records import CallRecord

__all__ = ["EnforcerGuard"]


@dataclasses.dataclass
class _Run:
    enforcer: Any
    calls_seen: int = 0


class EnforcerGuard:
    """Judges calls with the constraints and settings of an `agentltl.Enforcer`.

    That enforcer itself is not changed. Each sandbox gets a copy, which is brought up to date from
    the sandbox's own record of calls. So its state survives a rollback, and travels with a fork or
    a save. A step counts as one generation, and `ask` blocks: there is nobody to ask.
    """

    def __init__(self, enforcer: Any) -> None:
        self._template = enforcer
        self._runs: weakref.WeakKeyDictionary[Any, _Run] = weakref.WeakKeyDictionary()

    def __call__(self, call: CallRecord, earlier: Sequence[CallRecord]) -> Verdict:
        if (run := self._runs.get(earlier)) is None:
            run = self._runs[earlier] = self._replay(earlier)
        enforcer, start = run.enforcer, len(run.enforcer.trace)
        # A call that is still running is in the trace for now, and for good once it has a result.
        is_settled = True
        for each in earlier[run.calls_seen :]:
            is_settled &= each.outcome != "running"
            _record(enforcer, each)
            if is_settled:
                run.calls_seen, start = run.calls_seen + 1, len(enforcer.trace)
        try:
            return _verdict(_check(enforcer, call))
        finally:
            if not is_settled:
                del enforcer.trace[start:]
                enforcer.set_constraints(enforcer.constraints)  # which clears its cache

    def _replay(self, earlier: Sequence[CallRecord]) -> _Run:
        """For a fork or a loaded sandbox. Judging each call again restores its attempts."""
        run = _Run(copy.copy(self._template))
        run.enforcer.reset()
        names = {constraint.name for constraint in run.enforcer.constraints}
        for each in earlier:
            if each.ran or names.intersection(each.rules):
                _check(run.enforcer, each)
            _record(run.enforcer, each)
        run.calls_seen = len(earlier)
        return run


def _record(enforcer: Any, call: CallRecord) -> None:
    if call.ran:
        status = 1 if call.outcome == "raised" else None
        enforcer.record_completed(call.tool, call.arguments, result=call.result, status=status)


def _check(enforcer: Any, call: CallRecord) -> Any:
    decision = enforcer.check(call.tool, call.arguments, call.step, generation=call.step)
    if decision.allowed and call.tool == "final_answer":
        ending = enforcer.check_termination()
        return decision if ending.allowed else ending
    return decision


def _verdict(decision: Any) -> Verdict:
    if decision.allowed:
        broken = decision.override or next((note.constraint_name for note in decision.notes), None)
        return Note(broken) if broken else None
    refusal = Stop if decision.action == "stop" else Block
    return refusal(decision.constraint_name, decision.feedback)
