"""Loopback servers for testing a client's way to the API: an origin that keeps connections, TLS, and a proxy."""

import json
import selectors
import socket
import ssl
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import trustme
from wire import DONE


@dataclass
class Answer:
    """`then` is "close" to drop the connection unannounced, or "hang". With `length`, it promises that many bytes.

    `more` is a function that yields further bytes, for a body of no stated length.
    """

    status: int | None = 200
    kind: str = DONE[1]
    data: bytes = DONE[2]
    headers: dict = field(default_factory=dict)
    then: str = "keep"
    length: int | None = None
    more: object = None


class Hop(ThreadingHTTPServer):
    """Gives its answers in turn, and repeats the last. As a proxy it answers for the origin, or opens a tunnel."""

    def __init__(self, *answers, authority=None, name="127.0.0.1"):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answers, self.seen, self.peers = answers or [Answer()], [], []
        self.over, self.dropped = threading.Event(), threading.Semaphore(0)
        if authority:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            authority.issue_cert(name).configure_cert(context)
            self.socket = context.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if authority else 'http'}://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def shutdown_request(self, request):
        super().shutdown_request(request)
        self.dropped.release()

    def handle_error(self, request, address):
        """A client may hang up, or refuse the certificate."""

    def __exit__(self, *exception):
        self.over.set()
        self.shutdown()
        self.server_close()


def new_authority(folder):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    return authority, str(folder / "ca.pem")


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _note(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.server.seen.append({"method": self.command, "path": self.path, "headers": headers, "body": body})
        self.server.peers.append(self.client_address)

    def do_POST(self):
        answer = self.server.answers[min(len(self.server.seen), len(self.server.answers) - 1)]
        self._note()
        if answer.status:
            self.send_response(answer.status)
            end = {"connection": "close"} if answer.more else {"content-length": answer.length or len(answer.data)}
            for name, value in {"content-type": answer.kind, **end, **answer.headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(answer.data)
            for data in answer.more() if answer.more else ():
                self.wfile.write(data)
        if answer.then == "hang":
            self.server.over.wait()
        self.close_connection = answer.then != "keep" or bool(answer.more)

    do_GET = do_POST

    def do_CONNECT(self):
        self._note()
        self.close_connection = True
        self.send_response(self.server.answers[0].status)
        self.end_headers()
        if self.server.answers[0].status != 200:
            return
        port = int(self.path.rpartition(":")[2])
        with socket.create_connection(("127.0.0.1", port)) as origin, selectors.DefaultSelector() as ready:
            ready.register(origin, selectors.EVENT_READ, self.connection)
            ready.register(self.connection, selectors.EVENT_READ, origin)
            with suppress(OSError):
                while data := (end := ready.select()[0][0]).fileobj.recv(65536):
                    end.data.sendall(data)

    def log_message(self, *args):
        pass


def recorded(exchange):
    headers = {k: v for k, v in (exchange["response_headers"] or {}).items() if k in ("x-should-retry", "request-id")}
    if exchange["sse"]:
        return Answer(exchange["status"], "text/event-stream", exchange["sse"].encode(), headers)
    return Answer(exchange["status"], "application/json", json.dumps(exchange["response"]).encode(), headers)
