"""The host's access to the code's files. Each path stays inside its `root`."""

import errno
import json
import os
import stat
from importlib import import_module
from typing import Any, BinaryIO

_CHUNK = 1 << 20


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


def read(_: Upload, root: str, path: str, limit: int) -> BinaryIO:
    if os.stat(real := _inside(root, path)).st_size > limit:
        raise OSError(errno.EFBIG, "too large")
    return open(real, "rb", opener=_open_regular)


def write(upload: Upload, root: str, path: str) -> None:
    os.makedirs(os.path.dirname(real := _inside(root, path)), exist_ok=True)
    with open(real, "wb", opener=_open_regular) as file:
        file.writelines(iter(upload.read, b""))


def info(_: Upload, root: str, path: str) -> bytes:
    return json.dumps(_describe(_entry(root, path))).encode()


def list_folder(_: Upload, root: str, path: str) -> bytes:
    return json.dumps([_describe(each.path) for each in os.scandir(_inside(root, path))]).encode()


def make_folder(_: Upload, root: str, path: str) -> None:
    os.makedirs(_inside(root, path), exist_ok=True)


def rename(_: Upload, root: str, path: str, destination: str) -> None:
    os.lstat(source := _entry(root, path))
    os.makedirs(os.path.dirname(destination := _entry(root, destination)), exist_ok=True)
    os.rename(source, destination)


def remove(_: Upload, root: str, path: str) -> None:
    if (entry := _entry(root, path)) == root:
        raise OSError(errno.EACCES, "the root stays")
    is_folder = stat.S_ISDIR(os.lstat(entry).st_mode)
    (import_module("shutil").rmtree if is_folder else os.remove)(entry)


def unpack(archive: Upload, folder: str) -> None:
    """The archive is the host's own, and its files are read-only."""
    import_module("shutil").rmtree(folder, ignore_errors=True)  # from an attempt that failed
    with import_module("tarfile").open(fileobj=archive, mode="r|") as tar:
        tar.extraction_filter = lambda member, _: member
        tar.extractall(folder)


def _inside(root: str, path: str) -> str:
    real = os.path.realpath(os.path.join(root, path))
    if os.path.isabs(path) or os.path.commonpath([real, root]) != root:
        raise OSError(errno.EACCES, "outside the workspace")
    return real


def _entry(root: str, path: str) -> str:
    """As `_inside`, but a link at the end of the path is not followed."""
    folder, name = os.path.split(path)
    if name in ("", ".", ".."):
        return _inside(root, path)
    return os.path.join(_inside(root, folder), name)


def _open_regular(path: str, flags: int) -> int:
    """A pipe in the workspace would block for ever."""
    descriptor = os.open(path, flags | os.O_NONBLOCK | os.O_NOFOLLOW, 0o644)
    mode = os.fstat(descriptor).st_mode
    if not stat.S_ISREG(mode):
        os.close(descriptor)
        raise OSError(errno.EISDIR if stat.S_ISDIR(mode) else errno.EINVAL, "not a regular file")
    return descriptor


def _describe(path: str) -> dict[str, Any]:
    facts = os.lstat(path)
    return {
        "name": _text(os.path.basename(path)),
        "mode": facts.st_mode,
        "size": facts.st_size,
        "modified_ns": min(max(facts.st_mtime_ns, 0), 2**63),
        "target": _text(os.readlink(path)) if stat.S_ISLNK(facts.st_mode) else None,
    }


def _text(name: str) -> str:
    return os.fsencode(name).decode(errors="replace")
