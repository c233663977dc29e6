"""Ends a step from any depth, even through code that swallows every exception."""

import sys
from types import FrameType
from typing import Any, NoReturn

STEP_FILE_PREFIX = "<step "


def is_step_frame(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(STEP_FILE_PREFIX)


class Stopper:
    """Remembers that the running step is over, and keeps unwinding it until it is."""

    def __init__(self) -> None:
        self.stopping = False
        # Whether the host is waiting for the step to end, and will not wait long.
        self.interrupted = False
        self._tracing = False

    def stop(self) -> NoReturn:
        self.stopping = True
        raise Stop(self)

    def unless_stopping(self, caught: Any = BaseException) -> Any:
        """The host wraps each catch-all `except` clause in this, so that a stop passes it."""
        return () if self.stopping else caught

    def reset(self) -> None:
        self.stopping = self.interrupted = False
        if self._tracing:
            self._tracing = False
            sys.settrace(None)

    def stop_at_next_line(self, frame: FrameType | None) -> None:
        # Tracing slows all code down, so it is kept for a stop that was swallowed.
        while frame is not None:
            if is_step_frame(frame):
                frame.f_trace = self._trace
                self._tracing = True
                sys.settrace(lambda *_: None)
            frame = frame.f_back

    def _trace(self, _frame: FrameType, event: str, _arg: Any) -> Any:
        if event == "line" and self.stopping and not isinstance(sys.exception(), Stop):
            self.stop()
        return self._trace


class Stop(SystemExit):
    """Unwinds a step. Being a `SystemExit`, it leaves event loops and threads quietly."""

    def __init__(self, stopper: Stopper) -> None:
        super().__init__()
        self._stopper = stopper

    def __del__(self) -> None:
        # Freed before the step has ended: something like `suppress(BaseException)` ate it.
        if self._stopper.stopping:
            self._stopper.stop_at_next_line(sys._getframe())
