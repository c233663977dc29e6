"""Lets the code set the modes and times of its own files.

Landlock cannot tell those calls apart by path, so seccomp refuses them all. The host makes them
instead, inside the folders that the sandbox may write to.
"""

import functools
import os
import time
from typing import Any

from pinfold_host.channel import Channel
from pinfold_kernel import wire

# The kind of the frame that asks for this.
METADATA = 128


def forward(channel: Channel) -> None:
    def change(target: Any, dir_fd: int | None, follow: bool, *what: int | None) -> None:
        path = f"/proc/self/fd/{target}" if isinstance(target, int) else os.fsdecode(target)
        if dir_fd is not None:
            path = os.path.join(f"/proc/self/fd/{dir_fd}", path)
        if not follow and os.path.islink(path):
            return
        request = wire.dumps((os.path.realpath(path), *what), 1 << 16)
        if number := wire.loads(channel.ask(request, METADATA)):
            raise OSError(number, os.strerror(number), target)

    @functools.wraps(os.chmod)
    def chmod(path: Any, mode: int, *, dir_fd: Any = None, follow_symlinks: bool = True) -> None:
        change(path, dir_fd, follow_symlinks, int(mode), None, None)

    @functools.wraps(os.utime)
    def utime(
        path: Any,
        times: Any = None,
        *,
        ns: Any = None,
        dir_fd: Any = None,
        follow_symlinks: bool = True,
    ) -> None:
        ns = ns or [int(each * 1e9) for each in times or (time.time(),) * 2]
        change(path, dir_fd, follow_symlinks, None, *ns)

    os.chmod, os.fchmod, os.utime = chmod, chmod, utime  # type: ignore[assignment]
