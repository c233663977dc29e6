"""Standard streams that send what is written to the host."""

import io
import sys
from typing import Any, NoReturn

from .protocol import STDERR, STDOUT, Transport

CHUNK = 1 << 20


class _Sink(io.BufferedIOBase):
    def __init__(self, transport: Transport, kind: int, fd: int, name: str) -> None:
        self._send = transport.send
        self._kind = kind
        self._fd = fd
        self.name = name

    def write(self, data: Any) -> int:
        if type(data) is not bytes:
            data = bytes(memoryview(data))
        size = len(data)
        if size <= CHUNK:
            self._send(self._kind, 0, data)
        else:
            for start in range(0, size, CHUNK):
                self._send(self._kind, 0, data[start : start + CHUNK])
        return size

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._fd

    def close(self) -> None:
        """Stays open: later steps print here too."""


class Streams:
    def __init__(self, transport: Transport) -> None:
        self._sinks = (
            _Sink(transport, STDOUT, 1, "<stdout>"),
            _Sink(transport, STDERR, 2, "<stderr>"),
        )
        self._open()

    def _open(self) -> None:
        self._stdin = io.TextIOWrapper(io.BytesIO(), "utf-8")
        self._stdout, self._stderr = (
            io.TextIOWrapper(sink, "utf-8", "backslashreplace", write_through=True)
            for sink in self._sinks
        )
        sys.__stdout__, sys.__stderr__ = self._stdout, self._stderr  # type: ignore[misc]
        self.restore()

    def restore(self) -> None:
        """Undoes whatever a step did to the streams."""
        if sys.stdout is not self._stdout or sys.stderr is not self._stderr:
            _flush_replacements()
        sys.stdin, sys.stdout, sys.stderr = self._stdin, self._stdout, self._stderr
        if self._stdout.buffer is None or self._stderr.buffer is None:  # detached
            self._open()
        elif self._stdout.encoding != "utf-8" or not self._stdout.write_through:
            self._stdout.reconfigure(
                encoding="utf-8", errors="backslashreplace", write_through=True
            )


def _flush_replacements() -> None:
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except Exception:  # a replacement can be anything at all
            continue


def no_input(prompt: object = "", /) -> NoReturn:
    raise EOFError("input() has nobody to ask in a sandbox; put the value in the code instead")
