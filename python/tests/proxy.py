"""Stands between a client and a daemon on loopback, and injects faults."""

import contextlib
import http.client
import socket
import socketserver
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


class HttpProxy:
    """`fault(exchange)` sees each request, and returns true if it has dealt with it."""

    def __init__(self, upstream):
        self.requests, self.fault = [], lambda _exchange: False
        proxy = self

        class Exchange(BaseHTTPRequestHandler):
            disable_nagle_algorithm = True

            def serve(self):
                self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                proxy.requests.append(self)
                with contextlib.suppress(ConnectionError):
                    if not proxy.fault(self):
                        self.forward()

            do_GET = do_POST = do_DELETE = serve

            def ask_upstream(self):
                connection = http.client.HTTPConnection(urlsplit(upstream).netloc)
                connection.request(
                    self.command, self.path, self.body, {**self.headers, "Connection": "close"}
                )
                return connection.getresponse()

            def forward(self, edit=lambda lines: lines):
                """`edit` maps the reply's lines to those that the client gets."""
                with self.ask_upstream() as reply:
                    self.answer(reply.status, b"")
                    for line in edit(reply):
                        self.wfile.write(line)
                return True

            def answer(self, status, body, **headers):
                self.send_response(status)
                for name, value in headers.items():
                    self.send_header(name.replace("_", "-"), value)
                self.end_headers()
                self.wfile.write(body)
                return True

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Exchange)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()


class Wire:
    """Passes bytes on, until it is cut."""

    def __init__(self, upstream):
        self._sockets = sockets = []

        class Handler(socketserver.BaseRequestHandler):
            def handle(self):
                other = socket.create_connection(("127.0.0.1", urlsplit(upstream).port))
                sockets.extend([self.request, other])
                threading.Thread(target=_copy, args=(other, self.request), daemon=True).start()
                _copy(self.request, other)

        self._server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler)
        self._server.daemon_threads = True
        self.url = f"http://127.0.0.1:{self._server.server_address[1]}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def cut(self):
        while self._sockets:
            with contextlib.suppress(OSError):
                self._sockets.pop().shutdown(socket.SHUT_RDWR)


def _copy(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)
