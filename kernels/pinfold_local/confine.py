"""Applies the Landlock rules and the seccomp filters that the host has built."""

import ctypes
import os
import signal
import struct

_PR_SET_PDEATHSIG = 1
_PR_SET_SECCOMP = 22
_PR_SET_CHILD_SUBREAPER = 36
_SECCOMP_MODE_FILTER = 2
_SYS_LANDLOCK_RESTRICT_SELF = 446  # on every architecture
_SYS_LANDLOCK_ADD_RULE = 445
_RULE_PATH = 1
_READ_FILE = 1 << 2
_INSTRUCTION_SIZE = 8
# Numeric libraries look here for the thread pools that are loaded, and for their memory use.
_ABOUT_ITSELF = ("maps", "stat", "statm", "status")

_libc = ctypes.CDLL(None, use_errno=True)


class _Program(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_char_p))


def apply(ruleset: int | None, filters: list[bytes]) -> None:
    _call("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL)
    # Orphans then stay below this process, where the host counts their memory.
    _call("prctl", _PR_SET_CHILD_SUBREAPER, 1)
    if ruleset is not None:
        # The host could not name these before the process existed.
        for name in _ABOUT_ITSELF:
            descriptor = os.open(f"/proc/self/{name}", os.O_PATH)
            rule = ctypes.create_string_buffer(struct.pack("=Qi", _READ_FILE, descriptor))
            _call("syscall", _SYS_LANDLOCK_ADD_RULE, ruleset, _RULE_PATH, ctypes.addressof(rule))
            os.close(descriptor)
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
