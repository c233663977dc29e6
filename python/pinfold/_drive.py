"""Sees a native operation through, running its tools on the caller's thread or event loop."""

from __future__ import annotations

import contextlib
import contextvars
import threading
import time
from collections.abc import Awaitable
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import asyncio

    from ._native import Operation, PendingCall

T = TypeVar("T")

# How long a run of quick tool calls may keep the event loop to itself, in seconds.
_TIME_SLICE = 0.002


class BlockingDriver:
    def __init__(self) -> None:
        # One loop for all of a sandbox's async tools, whose clients are often bound to it.
        self._runner: asyncio.Runner | None = None

    def drive(self, operation: Operation[T]) -> T:
        try:
            while pending := operation.wait():
                self._serve(*pending)
        except BaseException:
            # Ctrl-C, most often. Waiting for the step to stop is what keeps its variables.
            try:
                operation.cancel()
                while operation.wait():
                    pass
            finally:
                operation.abandon()
            raise
        return operation.result()

    def close(self) -> None:
        if self._runner is not None:
            runner, self._runner = self._runner, None
            _outside_any_loop(runner.close)

    def _serve(self, call: PendingCall, awaitable: Awaitable[Any] | None) -> None:
        import asyncio

        if awaitable is None:
            # From one of the sandbox's threads, whose calls should overlap as they would there.
            context = contextvars.copy_context()
            threading.Thread(target=context.run, args=(_serve_alone, call), daemon=True).start()
            return
        runner = self._runner = self._runner or asyncio.Runner(loop_factory=asyncio.new_event_loop)
        context = contextvars.copy_context()
        _outside_any_loop(lambda: runner.run(_settle(call, awaitable), context=context))


def _serve_alone(call: PendingCall) -> None:
    import asyncio

    if (awaitable := call.invoke()) is not None:
        asyncio.run(_settle(call, awaitable))


def _outside_any_loop(work: Any) -> None:
    """In a notebook the caller's thread already runs a loop, and cannot run another."""
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    if asyncio._get_running_loop() is None:
        work()
    else:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(work).result()


async def _settle(call: PendingCall, awaitable: Awaitable[Any]) -> None:
    try:
        result = await awaitable
    except Exception as error:
        call.reject(error)
    else:
        call.resolve(result)


async def drive(operation: Operation[T]) -> T:
    try:
        await _serve_until_done(operation)
    except BaseException:
        try:
            operation.cancel()
            with contextlib.suppress(RuntimeError):  # the loop itself may be gone
                await _serve_until_done(operation)
        finally:
            operation.abandon()
        raise
    return operation.result()


async def _serve_until_done(operation: Operation[Any]) -> None:
    import asyncio

    loop = asyncio.get_running_loop()
    woken = asyncio.Event()
    tools: set[asyncio.Task[None]] = set()
    slice_end = time.monotonic() + _TIME_SLICE
    try:
        while True:
            woken.clear()
            call = operation.advance(lambda: loop.call_soon_threadsafe(woken.set))
            if call is None:
                if operation.done():
                    return
                await woken.wait()
                continue
            if (awaitable := call.invoke()) is not None:
                tools.add(task := loop.create_task(_settle(call, awaitable)))
                task.add_done_callback(tools.discard)
            # A tool that finishes at once then spares the step a trip to another thread.
            if awaitable is not None or time.monotonic() > slice_end:
                await asyncio.sleep(0)
                slice_end = time.monotonic() + _TIME_SLICE
    finally:
        for task in tools:
            task.cancel()
