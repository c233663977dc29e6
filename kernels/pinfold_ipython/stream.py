"""A stream of bytes, carried as the buffers of messages on Jupyter's stdin channel."""

import select
import threading
from importlib import import_module
from typing import Any

# Below the gateway's limit of 10 MiB for a message.
_CHUNK = 4 << 20
# ZeroMQ signals an edge, which another thread's send can consume. Seconds between second looks.
_RECHECK = 0.25


class StdinStream:
    def __init__(self, kernel: Any) -> None:
        self._zmq = import_module("zmq")
        self._session, self._socket = kernel.session, kernel.stdin_socket
        # Wait when the gateway is behind, where the default is to drop the message.
        self._socket.setsockopt(self._zmq.ROUTER_MANDATORY, 1)
        # Sending without a copy starts a thread, and the code may have left none.
        self._session.copy_threshold = 2 * _CHUNK
        self._signal = self._socket.getsockopt(self._zmq.FD)
        self._lock = threading.Lock()
        self._unread = bytearray()
        self._host: Any = None
        # The host speaks first, which tells us its address.
        self._receive()

    def write(self, data: bytes) -> None:
        view = memoryview(data)
        for start in range(0, len(view), _CHUNK):
            chunk = [view[start : start + _CHUNK]]
            with self._lock:
                self._session.send(
                    self._socket, "input_request", {}, ident=self._host, buffers=chunk
                )

    def wait(self, timeout: float) -> bool:
        return bool(self._unread) or self._has_message(timeout)

    def read(self, size: int) -> bytes:
        while len(self._unread) < size:
            self._receive()
        data = bytes(memoryview(self._unread)[:size])
        del self._unread[:size]
        return data

    def _receive(self) -> None:
        while not self._has_message(_RECHECK):
            pass
        with self._lock:
            self._host, message = self._session.recv(self._socket, 0, content=False)
        for buffer in message["buffers"]:
            self._unread += buffer

    def _has_message(self, timeout: float) -> bool:
        if not self._is_readable():
            select.select([self._signal], [], [], timeout)
        return self._is_readable()

    def _is_readable(self) -> bool:
        with self._lock:
            return bool(self._socket.getsockopt(self._zmq.EVENTS) & self._zmq.POLLIN)
