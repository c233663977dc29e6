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
import stat
import time
from collections.abc import Callable
from importlib import import_module
from typing import BinaryIO

_WORKSPACE = "/workspace"
_CHUNK = 1 << 20
_WATCH_INTERVAL = 0.02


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


class Upload:
    """A request's data. It is read in pieces, since the container's memory is the code's."""

    def __init__(self, request: BinaryIO, size: int) -> None:
        self._request = request
        self._left = size

    def read(self, size: int = _CHUNK) -> bytes:
        size = min(size, self._left)
        if len(data := self._request.read(size)) < size:
            raise OSError(errno.EPIPE, "the host gave up")
        self._left -= size
        return data


def _inside(path: str) -> str:
    real = os.path.realpath(os.path.join(_WORKSPACE, path))
    if os.path.isabs(path) or os.path.commonpath([real, _WORKSPACE]) != _WORKSPACE:
        raise OSError(errno.EACCES, "outside the workspace")
    return real


def _open_regular(path: str, flags: int) -> int:
    """A pipe in the workspace would block for ever."""
    descriptor = os.open(_inside(path), flags | os.O_NONBLOCK | os.O_NOFOLLOW, 0o644)
    mode = os.fstat(descriptor).st_mode
    if not stat.S_ISREG(mode):
        os.close(descriptor)
        raise OSError(errno.EISDIR if stat.S_ISDIR(mode) else errno.EINVAL, "not a regular file")
    return descriptor


def _read(_: Upload, path: str, limit: int) -> BinaryIO:
    if os.stat(_inside(path)).st_size > limit:
        raise OSError(errno.EFBIG, "too large")
    return open(path, "rb", opener=_open_regular)


def _write(upload: Upload, path: str) -> None:
    os.makedirs(os.path.dirname(_inside(path)), exist_ok=True)
    with open(path, "wb", opener=_open_regular) as file:
        file.writelines(iter(upload.read, b""))


def _list(_: Upload, path: str) -> bytes:
    entries = os.scandir(os.fsencode(_inside(path)))
    return b"\0".join(sorted(e.name + b"/" * e.is_dir(follow_symlinks=False) for e in entries))


def _unpack(archive: Upload, folder: str) -> None:
    """The archive is the host's own, and its files are read-only."""
    import_module("shutil").rmtree(folder, ignore_errors=True)  # from an attempt that failed
    with import_module("tarfile").open(fileobj=archive, mode="r|") as tar:
        tar.extraction_filter = lambda member, _: member
        tar.extractall(folder)


def _watch(_: Upload, pid: int, memory: int) -> bytes:
    """Answers when the kernel has died, and kills it if it grows by more than `memory` bytes.

    The container's own limit is looser, since it also covers the gateway and the workspace.
    """
    baseline = None
    while True:
        try:
            with open(f"/proc/{pid}/status", errors="replace") as status:
                fields = dict(line.partition(":")[::2] for line in status)
            if fields["State"].split()[0] == "Z":
                with open(f"/proc/{pid}/stat", "rb") as facts:
                    return facts.read().split()[-1]
        except OSError:
            return b""
        resident = (
            sum(int(fields.get(key, "0").split()[0]) for key in ("RssAnon", "RssShmem")) << 10
        )
        baseline = baseline or resident
        if resident > baseline + memory:
            os.killpg(pid, signal.SIGKILL)
            return b"memory"
        time.sleep(_WATCH_INTERVAL)


def _kill(_: Upload, pid: int) -> None:
    os.killpg(pid, signal.SIGKILL)


_SERVICES: dict[str, Callable[..., bytes | BinaryIO | None]] = {
    "read": _read,
    "write": _write,
    "list": _list,
    "unpack": _unpack,
    "watch": _watch,
    "kill": _kill,
}
