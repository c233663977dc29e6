"""Takes over an IPython kernel from inside one cell, which never ends.

A cell for each step would cost five Jupyter messages and IPython's own processing. Here a step is
one message each way, on the stdin channel.
"""

import asyncio
import builtins
import getpass
import os
import sys
from typing import Any, NoReturn

from pinfold_host import processes
from pinfold_host.loop import Loop
from pinfold_kernel import wire
from pinfold_kernel.protocol import DONE
from pinfold_kernel.streams import no_input

from .stream import StdinStream

# What IPython's own threads go on using. The rest of its dependencies may be replaced by the
# user's versions, and libraries must not find IPython and think that they are in a notebook.
_STILL_NEEDED = ("ipykernel", "jupyter_client", "tornado", "traitlets", "zmq")


def serve(ipython: Any, stdout: str, stderr: str, *, allow_subprocess: bool) -> NoReturn:
    """`stdout` and `stderr` are pipes, which the gateway's rate limits and buffers do not touch."""
    stream = StdinStream(ipython.kernel)
    _leave_ipython(os.path.dirname(os.path.dirname(sys.modules["ipykernel"].__file__ or "")))
    if not allow_subprocess:
        processes.refuse_new_ones()
    os.chdir("/workspace")
    loop = Loop()
    loop.channel.open(stream, os.open(stdout, os.O_WRONLY), os.open(stderr, os.O_WRONLY))
    loop.channel.send(DONE, 0, wire.dumps(os.getpid()))
    loop.run()


def _leave_ipython(its_packages: str) -> None:
    # The cell runs inside IPython's event loop, where steps could not start their own.
    if task := asyncio.current_task():
        asyncio._leave_task(task.get_loop(), task)
    asyncio._set_running_loop(None)
    asyncio.set_event_loop(asyncio.new_event_loop())
    for name in ("get_ipython", "__IPYTHON__"):
        vars(builtins).pop(name, None)
    getpass.getpass = no_input  # type: ignore[assignment]
    for name, module in list(sys.modules.items()):
        origin = getattr(module, "__file__", None) or ""
        if origin.startswith(its_packages) and name.partition(".")[0] not in _STILL_NEEDED:
            del sys.modules[name]
    ours = ["", *os.environ.pop("PYTHONPATH", "").split(os.pathsep)]
    sys.path[:] = [path for path in sys.path if path not in ours] + [""]
    os.environ["MPLBACKEND"] = "module://pinfold_kernel.matplotlib_backend"
