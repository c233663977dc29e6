"""The kernel's transport: frames on a stream, and printed output on two pipes.

Subprocesses and C code write to the same pipes, so all output keeps its order.
"""

import contextlib
import itertools
import os
import struct
import threading
from collections.abc import Iterator
from typing import Protocol

from pinfold_kernel.protocol import CALL, REQUEST, STDERR, STDOUT
from pinfold_kernel.stop import Stopper

_HEADER = struct.Struct("<BII")  # kind, call, size
_NEXT_REQUEST = -1
# How often a thread that waits for a tool looks whether it should go on waiting, in seconds.
_PATIENCE = 0.05


class Stream(Protocol):
    def write(self, data: bytes) -> None: ...

    def wait(self, timeout: float) -> bool:
        """Whether there is something to read, within so many seconds."""

    def read(self, size: int) -> bytes:
        """Exactly so many bytes, or `EOFError`."""


class Channel:
    """Any thread may call a tool. Whichever is waiting reads the stream on behalf of all."""

    stopper: Stopper

    def __init__(self) -> None:
        self.serving = False
        # The threads that an interrupt must not raise in: half a frame would be lost.
        self.busy: set[int] = set()
        self._pipes = {STDOUT: 1, STDERR: 2}
        self._sending = threading.Lock()
        self._arrived = threading.Condition(threading.Lock())
        self._mail: dict[int, bytes] = {}
        self._reading = False
        self._calls = itertools.count(1)
        self._requests_ended = 0

    def open(self, stream: Stream, stdout: int, stderr: int) -> None:
        os.dup2(stdout, 1)
        os.dup2(stderr, 2)
        for descriptor in (stdout, stderr):
            os.set_inheritable(descriptor, False)
        self._pipes = {STDOUT: stdout, STDERR: stderr}
        self._stream = stream
        self._process = os.getpid()
        self._main = threading.get_ident()

    def send(self, kind: int, call: int, body: bytes, /) -> None:
        if pipe := self._pipes.get(kind):
            while (written := os.write(pipe, body)) < len(body):
                body = body[written:]
        elif os.getpid() == self._process:
            with self._uninterrupted():
                self._write(kind, call, body)

    def ask(self, body: bytes, kind: int = CALL, /) -> bytes:
        if os.getpid() != self._process:
            raise RuntimeError("a subprocess cannot call the host")
        call = 0 if threading.get_ident() == self._main else next(self._calls)
        request = self._requests_ended
        with self._uninterrupted():
            if self.serving:
                self._write(kind, call, body)
            while self.serving and request == self._requests_ended and not self.stopper.interrupted:
                if (reply := self._collect(call, _PATIENCE)) is not None:
                    return reply
        raise RuntimeError("the step is over, and tools can be called only while one runs")

    def next_request(self) -> bytes:
        while (request := self._collect(_NEXT_REQUEST, None)) is None:
            pass
        # Replies to calls that were given up.
        self._mail.clear()
        return request

    def end_request(self) -> None:
        if os.getpid() != self._process:  # a fork that ran to the end of the step
            os._exit(0)
        self._requests_ended += 1

    @contextlib.contextmanager
    def _uninterrupted(self) -> Iterator[None]:
        self.busy.add(thread := threading.get_ident())
        try:
            yield
        finally:
            self.busy.discard(thread)
        if self.stopper.interrupted:
            self.stopper.stop()

    def _write(self, kind: int, call: int, body: bytes) -> None:
        header = _HEADER.pack(kind, call, len(body))
        with self._sending:
            if len(body) < 1 << 16:
                self._stream.write(header + body)
            else:
                self._stream.write(header)
                self._stream.write(body)

    def _collect(self, key: int, timeout: float | None) -> bytes | None:
        """Waits for one frame to arrive, and then returns the one for `key` if it has."""
        with self._arrived:
            if key not in self._mail and self._reading:
                self._arrived.wait(timeout)
                return self._mail.pop(key, None)
            if key in self._mail:
                return self._mail.pop(key)
            self._reading = True
        try:
            if timeout is None or self._stream.wait(timeout):
                kind, call, size = _HEADER.unpack(self._stream.read(_HEADER.size))
                self._mail[_NEXT_REQUEST if kind == REQUEST else call] = self._stream.read(size)
        finally:
            with self._arrived:
                self._reading = False
                self._arrived.notify_all()
        return self._mail.pop(key, None)
