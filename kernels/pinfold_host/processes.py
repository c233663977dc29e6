"""Limits on a kernel's process, where a container or a virtual machine is the real boundary."""

import os
import sys
from importlib import import_module
from typing import Any, NoReturn

_STARTS_A_PROCESS = ("execv", "execve", "fork", "forkpty", "posix_spawn", "posix_spawnp", "system")


def resident(pid: int) -> int | None:
    """Bytes of memory that no file backs, or `None` if the process has ended."""
    try:
        with open(f"/proc/{pid}/status", errors="replace") as status:
            fields = dict(line.partition(":")[::2] for line in status)
    except OSError:
        return None
    if fields["State"].split()[0] == "Z":
        return None
    return sum(int(fields.get(key, "0").split()[0]) for key in ("RssAnon", "RssShmem")) << 10


def refuse_new_ones() -> None:
    """So that code behaves as it does on the other backends."""
    import_module("subprocess").Popen.__init__ = _refuse
    vars(os).update(dict.fromkeys(_STARTS_A_PROCESS, _refuse))
    vars(sys.modules["_posixsubprocess"])["fork_exec"] = _refuse


def _refuse(*_args: Any, **_kwargs: Any) -> NoReturn:
    raise PermissionError(1, "this sandbox cannot start processes without `allow_subprocess`")
