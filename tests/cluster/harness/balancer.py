"""What a Kubernetes Service does, for replicas that are plain containers."""

import contextlib
import itertools
import socket
import socketserver
import threading

import httpx

from .client import Endpoint
from .shell import wait_until

PROBE_PERIOD = 0.5


@contextlib.contextmanager
def service(replicas):
    """Gives each new connection to the next ready replica, and leaves open ones where they are."""
    with _Balancer(replicas) as balancer:
        threading.Thread(target=balancer.serve_forever, args=[0.05]).start()
        prober = threading.Thread(target=balancer.probe)
        prober.start()
        try:
            yield balancer
        finally:
            balancer.closing.set()
            balancer.shutdown()
            prober.join()


class _Balancer(Endpoint, socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, replicas):
        socketserver.ThreadingTCPServer.__init__(self, ("127.0.0.1", 0), None)
        Endpoint.__init__(self, f"http://127.0.0.1:{self.server_address[1]}")
        self.closing = threading.Event()
        self._replicas = self._ready = replicas
        self._turns = itertools.count()

    def probe(self):
        while not self.closing.wait(PROBE_PERIOD):
            # On a busy machine all may miss one probe, which Kubernetes would forgive too.
            self._ready = [each for each in self._replicas if each.is_ready()] or self._ready

    def wait_for(self, replica):
        wait_until(f"{replica.service} gets connections", lambda: replica in self._ready)

    def finish_request(self, client, _address):
        ready = self._ready
        url = httpx.URL(ready[next(self._turns) % len(ready)].url)
        with socket.create_connection((url.host, url.port)) as replica:
            upstream = threading.Thread(target=_copy, args=[client, replica], daemon=True)
            upstream.start()
            _copy(replica, client)
            upstream.join()


def _copy(source, sink):
    with contextlib.suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        while data := source.recv(1 << 16):
            sink.sendall(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_WR)
