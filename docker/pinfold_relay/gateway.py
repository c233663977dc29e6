"""Runs the Jupyter Kernel Gateway, on the container's loopback."""

import os
import sys
from importlib import import_module
from typing import Any

PORT = 8888
# A small file system of its own, so that a full workspace cannot keep a kernel from starting.
RUN = "/run/pinfold"

_OPTIONS = [
    "--KernelGatewayApp.ip=127.0.0.1",
    f"--KernelGatewayApp.port={PORT}",
    "--KernelGatewayApp.port_retries=0",
    "--KernelManager.autorestart=False",
    "--log-level=ERROR",
]


def main() -> None:
    folders = ("IPYTHONDIR", "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR")
    os.environ.update(dict.fromkeys(folders, RUN))
    # The host reads only during a step, so it would miss pings.
    os.environ["KG_WS_PING_INTERVAL_SECS"] = "0"
    # An optional checker of URLs in schemas, which takes most of a second to import.
    sys.modules["rfc3987_syntax"] = None  # type: ignore[assignment]

    # The gateway leaves Nagle's algorithm on, which holds a reply back for 40 ms.
    server: Any = import_module("tornado.httpserver").HTTPServer
    handle_stream = server.handle_stream

    def without_delay(self: Any, stream: Any, address: Any) -> None:
        stream.set_nodelay(True)
        stream.set_nodelay = lambda _: None
        handle_stream(self, stream, address)

    server.handle_stream = without_delay
    import_module("kernel_gateway").launch_instance(_OPTIONS)


if __name__ == "__main__":
    main()
