"""One sandbox's process: confines itself further, then serves the host's requests."""

import asyncio  # noqa: F401  # loaded before the fork, as is what else most steps import
import ctypes
import json  # noqa: F401
import os
import random  # noqa: F401
import signal
import sys
import tempfile
import threading
import traceback
from typing import Any, NoReturn

from pinfold_kernel import failure, wire
from pinfold_kernel.kernel import Kernel
from pinfold_kernel.protocol import DONE, FAILED
from pinfold_kernel.stop import Stop

from . import confine, metadata
from .channel import Channel


class Host:
    """Made in the fork server, so that a child has nothing left to build."""

    def __init__(self) -> None:
        self._channel = Channel()
        self._kernel = Kernel(self._channel)
        self._channel.stopper = self._kernel.stopper
        self._earlier_threads: list[threading.Thread] = []

    def live(self, channel: int, stdout: int, stderr: int, ruleset: int | None = None) -> NoReturn:
        try:
            os.setsid()
            self._channel.open(channel, stdout, stderr)
            self._settle(ruleset)
            while True:
                self._channel.send(*self._serve(self._channel.next_request()))
        except EOFError:
            pass
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _settle(self, ruleset: int | None) -> None:
        """No request for the kernel is read until this has succeeded."""
        self._channel.send(DONE, 0, wire.dumps(os.getpid()))
        setup = wire.loads(self._channel.next_request())
        confine.apply(ruleset, setup["filters"])
        os.chdir(setup["workspace"])
        sys.path.append("")
        os.environ.update(HOME=setup["temp"], TMPDIR=setup["temp"], MPLCONFIGDIR=setup["temp"])
        tempfile.tempdir = None
        # Python reseeds `random` after a fork, and numpy does not.
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed()
        metadata.forward(self._channel)
        self._channel.send(DONE, 0, wire.dumps(True))

    def _serve(self, request: bytes) -> tuple[int, int, bytes]:
        signal.signal(signal.SIGINT, self._interrupt)
        self._earlier_threads = threading.enumerate()
        try:
            self._channel.serving = True
            kind, body = self._kernel.handle(request)
            self._channel.serving = False
        except Stop as stop:  # raised in the kernel's own code
            self._channel.serving = False
            self._kernel.stopper.reset()
            kind, body = FAILED, wire.dumps(tuple(failure.of_run(stop, "", 0)))
        self._channel.end_request()
        return kind, 0, body

    def _interrupt(self, *_: Any) -> None:
        if not self._channel.serving:
            return
        stopper, busy = self._kernel.stopper, self._channel.busy
        stopper.stopping = stopper.interrupted = True
        # The threads that the step started are as much a runaway as it is.
        for thread in threading.enumerate():
            if thread.ident and thread not in self._earlier_threads and thread.ident not in busy:
                ident, exit_class = ctypes.c_ulong(thread.ident), ctypes.py_object(SystemExit)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, exit_class)
        if threading.get_ident() not in busy:
            stopper.stop()
