"""The kernel's process, as its supervisor sees it."""

import contextlib
import ctypes
import os
import signal
import socket
import sys
from typing import NoReturn

from pinfold_host import processes
from pinfold_host.loop import Loop
from pinfold_host.socket_stream import SocketStream
from pinfold_kernel.protocol import STDERR, STDOUT

_PR_SET_PDEATHSIG = 1
_MAX_DESCRIPTOR = 1024


class Child:
    def __init__(self, workspace: str, temp: str, memory: int, allow_subprocess: bool) -> None:
        self.name = os.urandom(8).hex().encode()
        self.socket, theirs = socket.socketpair()
        stdout, stderr = os.pipe(), os.pipe()
        self.pipes = {stdout[0]: STDOUT, stderr[0]: STDERR}
        self._pid = os.fork()
        if not self._pid:
            _live(theirs.detach(), stdout[1], stderr[1], workspace, temp, allow_subprocess)
        theirs.close()
        for ours, written in (stdout, stderr):
            os.close(written)
            os.set_blocking(ours, False)
        # It speaks once it is ready, and can be interrupted from then on.
        self.socket.recv(1)
        self.socket.setblocking(False)
        self._memory_limit = (processes.resident(self._pid) or 0) + memory
        self._death: bytes | None = None

    def death(self) -> bytes | None:
        """Why it has died, if it has. It is killed here if it has outgrown its memory."""
        if self._death is None:
            if (resident := processes.resident(self._pid)) is None:
                self.kill(None)
            elif resident > self._memory_limit:
                self.kill(b"memory")
        return self._death

    def interrupt(self) -> None:
        with contextlib.suppress(OSError):
            os.killpg(self._pid, signal.SIGINT)

    def kill(self, cause: bytes | None) -> None:
        if self._death is None:
            with contextlib.suppress(OSError):
                os.killpg(self._pid, signal.SIGKILL)
            status = os.waitpid(self._pid, 0)[1]
            self._death = b"%d" % status if cause is None else cause

    def close(self) -> None:
        self.socket.close()
        for pipe in self.pipes:
            os.close(pipe)


def _live(
    channel: int, stdout: int, stderr: int, workspace: str, temp: str, allow_subprocess: bool
) -> NoReturn:
    try:
        os.setsid()
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        # Or the supervisor's connections would stay open for as long as this process lives.
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for descriptor in set(range(3, _MAX_DESCRIPTOR)) - {channel, stdout, stderr}:
            with contextlib.suppress(OSError):
                os.close(descriptor)
        os.chdir(workspace)
        sys.path[:] = [*sys.path[1:], ""]
        os.environ.update(TMPDIR=temp, MPLBACKEND="module://pinfold_kernel.matplotlib_backend")
        if not allow_subprocess:
            processes.refuse_new_ones()
        loop, stream = Loop(), SocketStream(channel)
        loop.channel.open(stream, stdout, stderr)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        stream.write(b"!")
        loop.run()
    finally:
        os._exit(1)
