"""Runs a program for one of sandboxd's clients, as a step whose output is the program's."""

import contextlib
import os
import select
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any

_CHUNK = 1 << 16
_PATIENCE = 0.05


def run(
    command: dict[str, Any],
    started: Callable[[int], None],
    next_input: Callable[[], bytes | None],
    next_signal: Callable[[], int],
) -> int:
    """Returns its exit status. The three functions are the host's tools, and the last two wait."""
    with subprocess.Popen(
        command["argv"],
        cwd=command["cwd"],
        env={"PATH": os.defpath, **os.environ, **command["env"]},
        stdin=subprocess.PIPE if command["stdin"] else subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        bufsize=0,
    ) as process:
        try:
            started(process.pid)
            _in_background(lambda: _signal(process, next_signal))
            if command["stdin"]:
                _in_background(lambda: _feed(process.stdin, next_input))
            _forward_output(process)
            return process.wait()
        finally:
            process.kill()


def _forward_output(process: subprocess.Popen[bytes]) -> None:
    """Until the pipes close, or go quiet after it has ended: its children may keep them open."""
    streams: dict[Any, Any] = {process.stdout: sys.stdout, process.stderr: sys.stderr}
    while streams:
        has_ended = process.poll() is not None
        readable = select.select(list(streams), [], [], _PATIENCE)[0]
        if has_ended and (not readable or process.returncode < 0):
            return
        for pipe in readable:
            if data := pipe.read(_CHUNK):
                streams[pipe].buffer.write(data)
            else:
                del streams[pipe]


def _feed(stdin: Any, next_input: Callable[[], bytes | None]) -> None:
    with stdin:
        while (data := next_input()) is not None:
            while data:
                data = data[stdin.write(data) :]


def _signal(process: subprocess.Popen[bytes], next_signal: Callable[[], int]) -> None:
    while True:
        process.send_signal(next_signal())


def _in_background(work: Callable[[], None]) -> None:
    def quietly() -> None:
        # It ends with an error when the step or the program does.
        with contextlib.suppress(RuntimeError, OSError, ValueError):
            work()

    threading.Thread(target=quietly, daemon=True).start()
