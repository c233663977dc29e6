"""The cell that gives the supervisor an order, and prints its answer.

The host runs it with the globals `SOURCES` and `ORDER`. It keeps no state, so an interrupt or
a restart of the interpreter cannot corrupt any.
"""

import base64
import contextlib
import os
import socket
import subprocess
import sys
import time

_CHUNK = 1 << 18
# Jupyter drops a cell's messages beyond 1,000 a second, measured over three seconds.
_BURST = 500
_INTERVAL = 1 / 250


def _connect(sources: str) -> socket.socket:
    """Starts the supervisor, if none is listening."""
    path, connection = f"{sources}/socket", socket.socket(socket.AF_UNIX)
    if connection.connect_ex(path):
        with contextlib.suppress(FileNotFoundError):
            os.remove(path)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(path)
            listener.listen()
            subprocess.Popen(
                [sys.executable, "-E", "-m", "pinfold_e2b.supervisor"],
                cwd=sources,
                stdin=listener.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            connection.connect(path)
    return connection


def _print_numbered(connection: socket.socket) -> None:
    """While it waits for its allowance, small writes join into large ones."""
    allowed_at, number = 0.0, 0
    while data := connection.recv(_CHUNK):
        # IPython replaces the stream's own method by one that keeps all that is written.
        type(sys.stdout).write(sys.stdout, f"{number} {base64.b64encode(data).decode()}\n")
        sys.stdout.flush()
        now = time.monotonic()
        allowed_at, number = max(allowed_at, now - _BURST * _INTERVAL) + _INTERVAL, number + 1
        time.sleep(max(allowed_at - now, 0))


if __name__ == "__main__":
    with _connect(globals()["SOURCES"]) as _connection:
        _connection.sendall(globals()["ORDER"].encode() + b"\n")
        _print_numbered(_connection)
