"""The fork server: imports the configured packages once, and forks a copy for each sandbox.

It is confined before it starts. It never sees a sandbox's code, variables or settings.
"""

import contextlib
import gc
import importlib
import os
import signal
import socket
import sys
from typing import NoReturn

from pinfold_host.loop import Loop
from pinfold_kernel import packages

from . import child

# A command is one byte and a process id. FORK carries the child's descriptors.
FORK = b"f"
REAP = b"r"
_COMMAND_SIZE = 5
_MAX_DESCRIPTORS = 4

# What is used of a package, where that is more than its top level.
_SUBMODULES = {"matplotlib": ["matplotlib.pyplot"], "PIL": ["PIL.Image"]}


def main(package_folder: str = "", *distributions: str) -> None:
    control = socket.socket(fileno=os.dup(0))
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    if package_folder:
        packages.add_folder(package_folder)
        _preload(package_folder, distributions)
    # Made here, so that a child has nothing left to build.
    loop = Loop()
    gc.freeze()

    children: set[int] = set()

    def leave(*_: object) -> NoReturn:
        for pid in children:
            with contextlib.suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
        os._exit(0)

    # The OS sends this when the host dies.
    signal.signal(signal.SIGTERM, leave)
    control.send(b"!")
    while True:
        command, descriptors, *_ = socket.recv_fds(control, _COMMAND_SIZE, _MAX_DESCRIPTORS)
        if command.startswith(FORK):
            if pid := _fork(control, loop, descriptors):
                children.add(pid)
        elif command.startswith(REAP):
            # Not before the host says so: until then, its id must not go to another process.
            children.discard(pid := int.from_bytes(command[1:], "little"))
            os.waitpid(pid, 0)
        else:
            leave()


def _fork(control: socket.socket, loop: Loop, descriptors: list[int]) -> int | None:
    try:
        if pid := os.fork():
            return pid
    except OSError:  # the host sees its channel close
        return None
    else:
        control.close()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        child.live(loop, *descriptors)
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def _preload(folder: str, distributions: tuple[str, ...]) -> None:
    metadata = importlib.import_module("importlib.metadata")
    for name in distributions:
        for distribution in metadata.distributions(name=name, path=[folder]):
            paths = (str(file) for file in distribution.files or ())
            tops = {path.removesuffix("/__init__.py").removesuffix(".py") for path in paths}
            for top in sorted(filter(str.isidentifier, tops - {"test", "tests", "pylab"})):
                for module in _SUBMODULES.get(top, [top]):
                    # The step that imports it will get the same error, and can report it.
                    with contextlib.suppress(Exception):
                        importlib.import_module(module)


if __name__ == "__main__":
    main(*sys.argv[1:])
