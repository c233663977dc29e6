"""The frames that a kernel exchanges with its host. `src/protocol.rs` is the other side."""

from typing import Protocol

# Host to kernel.
REQUEST = 0
REPLY = 1

# Kernel to host. Every request is answered by one DONE or one FAILED.
STDOUT = 2
STDERR = 3
DISPLAY = 4
CALL = 5
DONE = 6
FAILED = 7

# How the host answers a CALL.
RETURN = 0
RAISE = 1
STOP = 2
REFUSE = 3

# Globals and builtins that the host's rewriting of a step refers to.
OUTPUT = "_pinfold_output"
CANDIDATE = "_pinfold_candidate"
FINAL_ANSWER = "_pinfold_final_answer"
UNLESS_STOPPING = "_pinfold_unless_stopping"

# The tool that calls a method of an object on the host, if the host has exposed it.
CALL_METHOD = "_pinfold_call_method"


class Transport(Protocol):
    """All that differs between the places where a kernel runs."""

    def send(self, kind: int, call: int, body: bytes, /) -> None:
        """Sends one frame. `call` is zero, except on a CALL from a secondary thread."""

    def ask(self, body: bytes, /) -> bytes:
        """Sends a CALL and waits for the body of its REPLY."""
