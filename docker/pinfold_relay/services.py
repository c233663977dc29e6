"""What the gateway has no call for: files, and watching a kernel.

A request is a line of JSON, then its data. An answer is a line with an `errno` and a size,
then its data.
"""

import contextlib
import errno
import json
import os
import signal
import socket
import time
from collections.abc import Callable
from typing import BinaryIO

from pinfold_host import processes

from . import files
from .files import Upload

_WATCH_INTERVAL = 0.02
# Bytes by which each kernel may go past its limit for now.
_loans: dict[int, int] = {}


def serve(connection: socket.socket) -> None:
    with connection, connection.makefile("rb") as request, contextlib.suppress(OSError, ValueError):
        name, size, *arguments = json.loads(request.readline())
        try:
            number, answer = 0, _SERVICES[name](Upload(request, size), *arguments) or b""
        except OSError as error:
            number, answer = error.errno or errno.EIO, b""
        except ValueError:  # a null in a path
            number, answer = errno.EINVAL, b""
        if isinstance(answer, bytes):
            connection.sendall(b"%d %d\n%b" % (number, len(answer), answer))
            return
        with answer:
            size = os.fstat(answer.fileno()).st_size
            connection.sendall(b"0 %d\n" % size)
            if size:
                connection.sendfile(answer, 0, size)


def _watch(_: Upload, pid: int, memory: int) -> bytes:
    """Answers when the kernel has died, and kills it if it grows by more than `memory` bytes.

    The container's own limit is looser, since it also covers the gateway and the workspace.
    """
    baseline = None
    while (resident := processes.resident(pid)) is not None:
        baseline = baseline or resident
        if resident > baseline + memory + _loans.get(pid, 0):
            os.killpg(pid, signal.SIGKILL)
            return b"memory"
        time.sleep(_WATCH_INTERVAL)
    return b"".join(_stat(pid)[-1:])  # its exit status


def _lend(_: Upload, pid: int, memory: int) -> None:
    _loans[pid] = memory


def _usage(_: Upload) -> bytes:
    """Bytes of memory and milliseconds of processor time, of all the container's processes."""
    pids = [int(name) for name in os.listdir("/proc") if name.isdigit()]
    memory = sum(processes.resident(pid) or 0 for pid in pids)
    ticks = sum(int(field) for pid in pids for field in _stat(pid)[11:15])
    return json.dumps([memory, ticks * 1000 // os.sysconf("SC_CLK_TCK")]).encode()


def _stat(pid: int) -> list[bytes]:
    """The fields that follow a process's name, or none if it has gone."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as facts:
            return facts.read().rpartition(b")")[2].split()
    except OSError:
        return []


def _kill(_: Upload, pid: int) -> None:
    os.killpg(pid, signal.SIGKILL)


_SERVICES: dict[str, Callable[..., bytes | BinaryIO | None]] = {
    "read": files.read,
    "write": files.write,
    "info": files.info,
    "list": files.list_folder,
    "make_folder": files.make_folder,
    "rename": files.rename,
    "remove": files.remove,
    "unpack": files.unpack,
    "watch": _watch,
    "lend": _lend,
    "usage": _usage,
    "kill": _kill,
}
