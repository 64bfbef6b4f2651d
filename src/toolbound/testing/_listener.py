"""The HTTP side of a FakeClaude: reads requests, and sends answers whole, streamed or broken off."""

import json
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from toolbound._core.values import Json
from toolbound.testing._script import HttpError, Reply, Request
from toolbound.testing._wire import encode, error_body, events, sse


@dataclass(frozen=True, kw_only=True)
class Backend:
    """What decides the answers."""

    answer: Callable[[Request], Reply | HttpError]
    reject: Callable[[str], HttpError]
    message: Callable[[Reply, Request], Json]
    new_id: Callable[[str], str]
    log: Callable[[str], None]


class Listener(ThreadingHTTPServer):
    """Serves a loopback port from the moment it is made until `close`."""

    request_queue_size = 1024

    def __init__(self, backend: Backend, port: int) -> None:
        self.backend = backend
        self.connections: set[socket.socket] = set()
        self.closing = threading.Event()
        super().__init__(("127.0.0.1", port), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.02,), name="fake-claude", daemon=True).start()

    def close(self) -> None:
        self.closing.set()
        self.shutdown()
        self.server_close()
        for connection in list(self.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class _Handler(BaseHTTPRequestHandler):
    server: Listener
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    summary = ""

    def handle(self) -> None:
        self.server.connections.add(self.connection)
        # A client that is cancelled hangs up in the middle of a response.
        with suppress(ConnectionError):
            super().handle()
        self.server.connections.discard(self.connection)

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        self.server.backend.log(f"{self.requestline.rpartition(' ')[0]} {code} {self.summary}".strip())
        self.summary = ""

    def _body(self) -> bytes:
        if self.headers.get("transfer-encoding", "").lower() != "chunked":
            return self._read(int(self.headers.get("content-length", 0)))
        # The HTTP clients of several languages send JSON without a length.
        chunks = []
        while size := int(self.rfile.readline().partition(b";")[0] or b"0", 16):
            chunks.append(self._read(size + 2)[:-2])
        while self.rfile.readline().strip():
            pass
        return b"".join(chunks)

    def _read(self, size: int) -> bytes:
        if len(raw := self.rfile.read(size)) < size:
            raise ConnectionResetError
        return raw

    def do_POST(self) -> None:
        backend = self.server.backend
        self.request_id = backend.new_id("req")
        raw = self._body()
        if self.path.partition("?")[0] != "/v1/messages":
            return self._error(HttpError(404, "Not found"))
        try:
            request = Request(json.loads(raw), dict(self.headers))
        except (ValueError, TypeError, RecursionError) as error:
            return self._error(backend.reject(f"The request body is not valid JSON: {error}"))
        answer = backend.answer(request)
        if isinstance(answer, HttpError):
            return self._error(answer)
        if self.server.closing.wait(answer.delay):
            raise ConnectionAbortedError
        message = backend.message(answer, request)
        calls = [str(block.get("name")) for block in message["content"] if block.get("type") == "tool_use"]
        notes = ["(streamed)"] * bool(request.get("stream")) + ["(cut)"] * bool(answer.cut)
        self.summary = " ".join([str(message["stop_reason"]), *calls, *notes])
        return self._stream(message, answer.cut) if request.get("stream") else self._whole(message, answer.cut)

    def _head(self, status: int, headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in {"request-id": self.request_id, "content-type": "application/json", **headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def _error(self, error: HttpError) -> None:
        self.summary = error.message
        body = encode(error_body(error, self.request_id))
        wait = {} if error.retry_after is None else {"retry-after": f"{error.retry_after:g}"}
        self._head(error.status, {"content-length": str(len(body)), **wait, **error.headers})
        self.wfile.write(body)

    def _whole(self, message: Json, cut: str | None) -> None:
        if cut == "error":
            return self._error(HttpError(529, "Overloaded"))
        body = encode(message)
        sent = body[: len(body) // 2] if cut else body
        self._head(200, {"content-length": str(len(body if cut == "drop" else sent))})
        self.wfile.write(sent)
        self.close_connection |= cut == "drop"
        return None

    def _stream(self, message: Json, cut: str | None) -> None:
        chunks = [sse(event) for event in events(message)]
        if cut:
            del chunks[-4:]
        if cut == "error":
            chunks.append(sse(error_body(HttpError(529, "Overloaded"), self.request_id)))
        self._head(200, {"content-type": "text/event-stream", "transfer-encoding": "chunked"})
        for chunk in chunks if cut == "drop" else [*chunks, b""]:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        self.close_connection |= cut == "drop"
