"""Owns the kernel's process, and sees each request through for the cell that brings it.

An order is a line of JSON on a new connection, and its answer is all that is written back.
"""

import base64
import contextlib
import json
import os
import select
import socket
import struct
import time
from pathlib import Path

from pinfold_kernel.protocol import CALL, DONE, FAILED

from .child import Child

_DEATH = 128
_HEADER = struct.Struct("<BII")  # kind, call, size
_CHUNK = 1 << 20
# All in seconds.
_IDLE_INTERVAL = 0.1
_BUSY_INTERVAL = 0.02
_MAIL_INTERVAL = 0.001
_SIGNAL_INTERVAL = 0.2
_GRACE = 0.9
# The interpreter queues output without limit, so a flood has to wait here instead.
_PRINTED_BYTES_PER_SECOND = 8 << 20


class _Request:
    def __init__(self, child: Child, host: socket.socket, mail: Path, inline: bytes) -> None:
        """`mail` is how the names of its letters start."""
        self._child, self._host, self._mail = child, host, mail
        self._unsent, self._unread = memoryview(inline), bytearray()
        self._letters_read, self._letters_due = 0, 0 if inline else 1
        self._host_is_gone = False
        self._kill_at = self._signal_at = float("inf")

    def run(self) -> None:
        child = self._child
        while (death := child.death()) is None:
            watched: list[socket.socket | int] = [child.socket, *child.pipes]
            watched += [] if self._host_is_gone else [self._host]
            interval = _MAIL_INTERVAL if self._letters_due else _BUSY_INTERVAL
            unsent = [child.socket] if self._unsent else []
            readable, writable, _ = select.select(watched, unsent, [], interval)
            self._host_is_gone |= self._host in readable
            with contextlib.suppress(ConnectionError, BlockingIOError):
                if writable:
                    self._unsent = self._unsent[child.socket.send(self._unsent) :]
                if child.socket in readable:
                    self._unread += child.socket.recv(_CHUNK)
            # What was printed goes first, so that it arrives before the end of its step does.
            self._forward_printed()
            if self._forward_frames():
                return
            self._read_mail()
            self._stop_if_asked()
        self._forward_printed()
        self._tell(_HEADER.pack(_DEATH, 0, len(death)) + death)

    def _forward_printed(self) -> None:
        for pipe, kind in self._child.pipes.items():
            with contextlib.suppress(BlockingIOError):
                if printed := os.read(pipe, _CHUNK):
                    self._tell(_HEADER.pack(kind, 0, len(printed)) + printed)
                    time.sleep(len(printed) / _PRINTED_BYTES_PER_SECOND)

    def _forward_frames(self) -> bool:
        """Returns whether the request has ended."""
        while len(self._unread) >= _HEADER.size:
            kind, _, size = _HEADER.unpack_from(self._unread)
            if len(self._unread) < (end := _HEADER.size + size):
                break
            self._tell(self._unread[:end])
            del self._unread[:end]
            self._letters_due += kind == CALL
            if kind in (DONE, FAILED):
                return True
        return False

    def _read_mail(self) -> None:
        """An upload is not atomic, so a letter counts once it is as long as its header says."""
        letter = self._mail.with_suffix(f".{self._letters_read + 1}")
        if self._letters_due and not self._unsent:
            with contextlib.suppress(OSError, struct.error), letter.open("rb") as file:
                header = file.read(_HEADER.size)
                size = _HEADER.unpack(header)[2]
                is_whole = os.fstat(file.fileno()).st_size == _HEADER.size + size
                if is_whole and len(body := file.read()) == size:
                    self._unsent = memoryview(header + body)
                    self._letters_read += 1
                    self._letters_due -= 1
                    letter.unlink()

    def _stop_if_asked(self) -> None:
        now = time.monotonic()
        if self._kill_at == float("inf"):
            if self._host_is_gone or self._mail.with_suffix(".stop").exists():
                self._kill_at, self._signal_at = now + _GRACE, now
        elif now >= self._kill_at:
            self._child.kill(b"killed")
        # A signal that comes before the request has started is ignored, so it is repeated.
        if now >= self._signal_at:
            self._child.interrupt()
            self._signal_at = now + _SIGNAL_INTERVAL

    def _tell(self, data: bytes | bytearray) -> None:
        try:
            self._host.sendall(data)
        except OSError:
            self._host_is_gone = True


def main() -> None:
    listener = socket.socket(fileno=0)
    own = Path.cwd().parent
    workspace, temp, mail = own.parent / "workspace", own / "tmp", own / "mail"
    child: Child | None = None
    while True:
        while not select.select([listener], [], [], _IDLE_INTERVAL)[0]:
            if child:
                child.death()
        host = listener.accept()[0]
        with host, host.makefile("rb") as lines, contextlib.suppress(OSError, ValueError):
            order = json.loads(lines.readline())
            if order["do"] == "request" and child:
                _Request(child, host, mail / order["name"], base64.b64decode(order["inline"])).run()
                for letter in mail.iterdir():
                    letter.unlink()
            elif order["do"] == "start":
                for folder in (workspace, temp, mail):
                    _make_folder(folder, like=own)
                if child is None or child.death() is not None:
                    if child:
                        child.close()
                    limits = order["memory"], order["allow_subprocess"]
                    child = Child(str(workspace), str(temp), *limits)
                host.sendall(child.name)


def _make_folder(folder: Path, like: Path) -> None:
    """The interpreter may run as root, while uploads are made as the user."""
    folder.mkdir(exist_ok=True)
    with contextlib.suppress(OSError):
        os.chown(folder, like.stat().st_uid, like.stat().st_gid)


main()
