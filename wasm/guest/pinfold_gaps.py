"""Closes the gaps that WASI leaves in the standard library, or names a backend without them."""

import asyncio
import concurrent.futures
import errno
import io
import multiprocessing
import os
import socket
import subprocess
import sys
import threading
import time
import urllib.request
import zoneinfo
from collections.abc import Callable
from typing import Any, NoReturn

from pinfold_stdlib import ZONES

_NATIVE = 'use backend="local" or backend="docker"'
# Their locks need /dev/shm, which the local backend does not grant.
_POOLS = 'use backend="docker" with allow_subprocess'
_NATIVE_MODULES = frozenset(
    """_bz2 _ctypes _curses _lzma _multiprocessing _posixshmem _posixsubprocess _ssl _tkinter
    _zstd fcntl grp mmap pwd readline resource syslog termios tkinter""".split()
)


def close() -> None:
    asyncio.events.new_event_loop = asyncio.new_event_loop = _EventLoop
    asyncio.events._get_event_loop_policy()._loop_factory = _EventLoop  # type: ignore[attr-defined]
    concurrent.futures.ThreadPoolExecutor.submit = _submit_inline  # type: ignore[method-assign]

    # libc would keep any `..` in the name of the working directory.
    chdir = os.chdir
    os.chdir = lambda path: chdir(path and os.path.realpath(path))  # type: ignore[arg-type, type-var]

    zoneinfo.reset_tzpath([])
    zoneinfo._common.load_tzdata = _load_zone  # type: ignore[assignment]
    zoneinfo.available_timezones = lambda: set(ZONES)

    sys.meta_path.append(_NativeModules)
    threading.Thread.start = _refusing(  # type: ignore[method-assign]
        RuntimeError,
        "the wasm backend has no threads; call the function directly, use a "
        f"concurrent.futures.ThreadPoolExecutor, or {_NATIVE}",
    )
    no_processes = _refusing(
        OSError,
        errno.ENOTSUP,
        f"the wasm backend has no processes; {_NATIVE} with allow_subprocess",
    )
    subprocess.Popen.__init__ = os.system = no_processes  # type: ignore[method-assign]
    no_pools = _refusing(OSError, errno.ENOTSUP, f"the wasm backend has no processes; {_POOLS}")
    multiprocessing.process.BaseProcess.start = no_pools  # type: ignore[method-assign]
    multiprocessing.Pool = multiprocessing.context.BaseContext.Pool = no_pools  # type: ignore[method-assign]
    concurrent.futures.ProcessPoolExecutor = no_pools  # type: ignore[misc, assignment]
    _EventLoop._make_subprocess_transport = os.pipe = no_processes  # type: ignore[attr-defined]
    no_network = _refusing(
        OSError, errno.ENOTSUP, f"the wasm backend has no network; {_NATIVE} with network"
    )
    # Without `ssl`, `urllib` would only say that it does not know the scheme.
    urllib.request.UnknownHandler.https_open = no_network  # type: ignore[attr-defined]
    socket.socket.__init__ = socket.getaddrinfo = socket.gethostbyname = no_network  # type: ignore[method-assign]


def _refusing(error: type[Exception], *args: Any) -> Callable[..., NoReturn]:
    def refuse(*_args: Any, **_kwargs: Any) -> NoReturn:
        raise error(*args)

    return refuse


class _NativeModules:
    @staticmethod
    def find_spec(name: str, _path: object = None, _target: object = None) -> None:
        if name in _NATIVE_MODULES:
            advice = _POOLS if name in ("_multiprocessing", "_posixshmem") else _NATIVE
            message = f"No module named {name!r} on the wasm backend; {advice}"
            raise ModuleNotFoundError(message, name=name)


class _EventLoop(asyncio.BaseEventLoop):
    """The stock loop needs a socket pair. With no I/O to wait for, sleeping is enough."""

    def __init__(self) -> None:
        super().__init__()
        self._selector = self

    def select(self, timeout: float | None) -> list[Any]:
        if timeout is None:
            raise RuntimeError("every task is waiting, and nothing is left to wake one")
        if timeout > 0:
            time.sleep(timeout)
        return []

    def _process_events(self, _events: list[Any]) -> None:
        pass

    def _write_to_self(self) -> None:
        pass

    async def shutdown_default_executor(self, timeout: float | None = None) -> None:
        """Its work ran inline, so there is nothing to wait for."""


def _submit_inline(
    pool: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> concurrent.futures.Future[Any]:
    if pool._shutdown:
        raise RuntimeError("cannot schedule new futures after shutdown")
    if not hasattr(pool, "_initialized"):
        pool._initialized = True
        pool._create_worker_context().initialize()
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()
    try:
        future.set_result(function(*args, **kwargs))
    except Exception as error:
        future.set_exception(error)
    return future


def _load_zone(key: str) -> io.BytesIO:
    if key not in ZONES:
        raise zoneinfo.ZoneInfoNotFoundError(f"No time zone found with key {key}")
    return io.BytesIO(ZONES[key])
