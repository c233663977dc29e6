"""One sandbox's process: confines itself further, then serves the host's requests."""

import asyncio  # noqa: F401  # loaded before the fork, as is what else most steps import
import json  # noqa: F401
import os
import random  # noqa: F401
import select
import socket
import sys
import tempfile
import traceback
from typing import NoReturn

from pinfold_host.channel import Channel
from pinfold_host.loop import Loop
from pinfold_kernel import wire
from pinfold_kernel.protocol import DONE

from . import confine, metadata


def live(
    loop: Loop, channel: int, stdout: int, stderr: int, ruleset: int | None = None
) -> NoReturn:
    try:
        os.setsid()
        loop.channel.open(_SocketStream(channel), stdout, stderr)
        _settle(loop.channel, ruleset)
        loop.run()
    except EOFError:
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _settle(channel: Channel, ruleset: int | None) -> None:
    """No request for the kernel is read until this has succeeded."""
    channel.send(DONE, 0, wire.dumps(os.getpid()))
    setup = wire.loads(channel.next_request())
    confine.apply(ruleset, setup["filters"])
    os.chdir(setup["workspace"])
    sys.path.append("")
    os.environ.update(HOME=setup["temp"], TMPDIR=setup["temp"], MPLCONFIGDIR=setup["temp"])
    tempfile.tempdir = None
    # Python reseeds `random` after a fork, and numpy does not.
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    metadata.forward(channel)
    channel.send(DONE, 0, wire.dumps(True))


class _SocketStream:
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
