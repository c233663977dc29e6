"""Applies the Landlock rules and the seccomp filters that the host has built."""

import ctypes
import os
import signal

_PR_SET_PDEATHSIG = 1
_PR_SET_SECCOMP = 22
_PR_SET_CHILD_SUBREAPER = 36
_SECCOMP_MODE_FILTER = 2
_SYS_LANDLOCK_RESTRICT_SELF = 446  # on every architecture
_INSTRUCTION_SIZE = 8

_libc = ctypes.CDLL(None, use_errno=True)


class _Program(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_char_p))


def apply(ruleset: int | None, filters: list[bytes]) -> None:
    _call("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL)
    # Orphans then stay below this process, where the host counts their memory.
    _call("prctl", _PR_SET_CHILD_SUBREAPER, 1)
    if ruleset is not None:
        _call("syscall", _SYS_LANDLOCK_RESTRICT_SELF, ruleset, 0)
        os.close(ruleset)
    for instructions in filters:
        program = _Program(len(instructions) // _INSTRUCTION_SIZE, instructions)
        _call("prctl", _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, ctypes.addressof(program))


def _call(function: str, *arguments: int) -> None:
    words = (*arguments, 0, 0, 0)[:5]
    if getattr(_libc, function)(*map(ctypes.c_ulong, words)) != 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{function}{arguments}: {os.strerror(number)}")
