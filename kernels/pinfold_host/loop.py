"""Answers requests for ever, and turns SIGINT into the end of the running one."""

import ctypes
import signal
import threading
from typing import Any, NoReturn

from pinfold_kernel import failure, wire
from pinfold_kernel.kernel import Kernel
from pinfold_kernel.protocol import FAILED
from pinfold_kernel.stop import Stop

from .channel import Channel


class Loop:
    def __init__(self) -> None:
        self.channel = Channel()
        self._kernel = Kernel(self.channel)
        self.channel.stopper = self._kernel.stopper
        self._earlier_threads: list[threading.Thread] = []

    def run(self) -> NoReturn:
        """Raises `EOFError` when the host has gone."""
        while True:
            self.channel.send(*self._serve(self.channel.next_request()))

    def _serve(self, request: bytes) -> tuple[int, int, bytes]:
        signal.signal(signal.SIGINT, self._interrupt)
        self._earlier_threads = threading.enumerate()
        try:
            self.channel.serving = True
            kind, body = self._kernel.handle(request)
            self.channel.serving = False
        except Stop as stop:  # raised in the kernel's own code
            self.channel.serving = False
            self._kernel.stopper.reset()
            kind, body = FAILED, wire.dumps(tuple(failure.of_run(stop, "", 0)))
        self.channel.end_request()
        return kind, 0, body

    def _interrupt(self, *_: Any) -> None:
        if not self.channel.serving:
            return
        stopper, busy = self._kernel.stopper, self.channel.busy
        stopper.stopping = stopper.interrupted = True
        # The threads that the step started are as much a runaway as it is.
        for thread in threading.enumerate():
            if thread.ident and thread not in self._earlier_threads and thread.ident not in busy:
                ident, exit_class = ctypes.c_ulong(thread.ident), ctypes.py_object(SystemExit)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, exit_class)
        if threading.get_ident() not in busy:
            stopper.stop()
