"""A stream of bytes on a socket."""

import os
import select
import socket


class SocketStream:
    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._socket = socket.socket(fileno=descriptor)
        self._readable = select.poll()
        self._readable.register(descriptor, select.POLLIN)

    def write(self, data: bytes) -> None:
        self._socket.sendall(data)

    def wait(self, timeout: float) -> bool:
        return bool(self._readable.poll(timeout * 1000))

    def read(self, size: int) -> bytes:
        data = self._socket.recv(size, socket.MSG_WAITALL) if size else b""
        while len(data) < size:  # a signal came
            if not (more := self._socket.recv(size - len(data), socket.MSG_WAITALL)):
                raise EOFError
            data += more
        return data
