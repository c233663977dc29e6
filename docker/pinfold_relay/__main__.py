"""Starts the gateway, and carries connections to it over this process's stdin and stdout.

So the container needs no network and no port. It ends when stdin does, however the host went.
"""

import contextlib
import ctypes
import os
import queue
import select
import socket
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from . import services
from .gateway import PORT, RUN

OPEN_GATEWAY, OPEN_SERVICE, DATA, CLOSE, STDOUT, STDERR = range(6)
_HEADER = struct.Struct("<BII")  # kind, connection, size
_PIPE_CAPACITY = 1 << 16
_PR_SET_DUMPABLE = 4
_SEND_TIMEOUT = struct.pack("ll", 20, 0)
_WORKERS = 12
_MAX_KERNELS = 32

_jobs: queue.SimpleQueue[tuple[Callable[..., None], tuple[Any, ...]]] = queue.SimpleQueue()
_idle = threading.Semaphore(0)


class Relay:
    def __init__(self) -> None:
        self._writing = threading.Lock()
        self._connections: dict[int, socket.socket] = {}
        self._pipes = {
            _pipe(f"{name}{kernel}"): (kind, kernel)
            for kernel in range(_MAX_KERNELS)
            for kind, name in ((STDOUT, "stdout"), (STDERR, "stderr"))
        }
        self._printed = select.epoll()
        for pipe in self._pipes:
            self._printed.register(pipe, select.EPOLLIN)

    def read_host(self) -> None:
        read = sys.stdin.buffer.read
        while len(header := read(_HEADER.size)) == _HEADER.size:
            kind, number, size = _HEADER.unpack(header)
            data = read(size)
            if kind in (OPEN_GATEWAY, OPEN_SERVICE):
                opened = self._connections[number] = (
                    _gateway() if kind == OPEN_GATEWAY else _service()
                )
                # While this thread is stuck on one connection, it cannot see the host go.
                opened.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _SEND_TIMEOUT)
                _spawn(self._forward, number)
            elif connection := self._connections.get(number):
                with contextlib.suppress(OSError):
                    if kind == DATA:
                        connection.sendall(data)
                        continue
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
        os._exit(0)

    def forward_output(self) -> None:
        while True:
            self._printed.poll()
            self._send()

    def _forward(self, number: int) -> None:
        with self._connections[number] as connection, contextlib.suppress(OSError):
            while data := connection.recv(1 << 20):
                self._send(_HEADER.pack(DATA, number, len(data)), data)
        del self._connections[number]
        self._send(_HEADER.pack(CLOSE, number, 0))

    def _send(self, *pieces: bytes) -> None:
        """What was printed goes first, so that it arrives before the end of its step does."""
        with self._writing:
            for pipe, _ in self._printed.poll(0):
                with contextlib.suppress(BlockingIOError):
                    printed = os.read(pipe, _PIPE_CAPACITY)
                    pieces = (_HEADER.pack(*self._pipes[pipe], len(printed)), printed, *pieces)
            sys.stdout.buffer.write(b"".join(pieces))
            sys.stdout.buffer.flush()


def _pipe(name: str) -> int:
    os.mkfifo(path := f"{RUN}/{name}")
    # Open for writing too, so that it stays open from one kernel to the next.
    return os.open(path, os.O_RDWR | os.O_NONBLOCK)


def _gateway() -> socket.socket:
    while (connection := socket.socket()).connect_ex(("127.0.0.1", PORT)):  # still starting
        connection.close()
        time.sleep(0.005)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def _service() -> socket.socket:
    ours, theirs = socket.socketpair()
    _spawn(services.serve, theirs)
    return ours


def _spawn(target: Callable[..., None], *args: Any) -> None:
    _jobs.put((target, args))
    if not _idle.acquire(blocking=False):
        with contextlib.suppress(RuntimeError):  # at the limit, the job waits for a worker
            threading.Thread(target=_work, daemon=True).start()


def _work() -> None:
    while True:
        target, args = _jobs.get()
        target(*args)
        _idle.release()


def main() -> None:
    # The code runs as the same user. This keeps it from tracing us, or using our descriptors.
    ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0)
    command = [sys.executable, "-P", "-m", "pinfold_relay.gateway"]
    gateway = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=sys.stderr, cwd=RUN)
    relay = Relay()
    # Started now, because the code may use up the container's threads.
    for _ in range(_WORKERS):
        threading.Thread(target=_work, daemon=True).start()
        _idle.release()
    _spawn(relay.read_host)
    _spawn(relay.forward_output)
    # As the first process, this one also collects orphans.
    while os.wait()[0] != gateway.pid:
        pass
    os._exit(1)


main()
