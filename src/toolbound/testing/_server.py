"""A strict, scripted Messages API on a loopback port."""

import json
import socket
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from typing import Any, Self

from toolbound._core.text import text_of, whole_characters
from toolbound._core.values import Json
from toolbound._model.clients import make_client
from toolbound.history._check import scan
from toolbound.testing._script import HttpError, Rejected, Reply, Request, Step
from toolbound.testing._wire import encode, error_body, events, sse

# The first API version that refuses sampling parameters.
_STRICTER_VERSION = "2026-10-21"


class FakeClaude:
    """Answers each request with the next step of its script, as JSON or as a stream.

    A step is text, a block such as `call(…)`, a list of those, a `Reply`, an `HttpError`, or a function from
    the `Request` to one of these. A request that the real API is known to reject gets the API's own 400, and
    uses up no step. It listens from the moment it is made until `close`.

    Args:
        then: The step for every request after the script's end. Without it those get a 400.
        port: By default a free one.

    Attributes:
        url: The base URL for a client.
        requests: All that were received.
        rejections: The message of each 400 that was not scripted.
    """

    def __init__(self, *script: Step, then: Step | None = None, port: int = 0) -> None:
        self.requests: list[Request] = []
        self.rejections: list[str] = []
        self._script = deque(script)
        self._then = then
        self._numbers = count(1)
        self._paused_at: set[str] = set()
        self._clients: list[Any] = []
        self._log: Callable[[str], None] = lambda line: None
        self._closing = threading.Event()
        self._server = _Server(self, port)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), name="fake-claude", daemon=True).start()

    def add(self, *steps: Step) -> None:
        """Extend the script."""
        self._script.extend(steps)

    def client(self, **options: Any) -> Any:
        """An `anthropic.Anthropic` for this server, with a dummy key."""
        self._clients.append(client := make_client(asynchronous=False, **self._options(options)))
        return client

    def async_client(self, **options: Any) -> Any:
        """An `anthropic.AsyncAnthropic` for this server, with a dummy key."""
        return make_client(asynchronous=True, **self._options(options))

    def _options(self, options: Json) -> Json:
        return {"base_url": self.url, "api_key": "fake-key", "direct": True} | options

    def close(self) -> None:
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()
        for connection in list(self._server.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        for client in self._clients:
            client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _answer(self, request: Request) -> Reply | HttpError:
        self.requests.append(request)
        if problem := self._problem(request):
            return self._reject(problem)
        try:
            step = self._script.popleft()
        except IndexError:
            if self._then is None:
                return self._reject(f"FakeClaude's script has no step for request {len(self.requests)}.")
            step = self._then
        try:
            fixed = step(request) if callable(step) else step
            if isinstance(fixed, HttpError):
                return fixed
            reply = (
                fixed
                if isinstance(fixed, Reply)
                else Reply(*fixed)
                if isinstance(fixed, list | tuple)
                else Reply(fixed)
            )
            # A step that cannot be sent must not look like a dropped connection, which the client would retry.
            encode({"content": reply._content} | reply._fields)
        except Rejected as error:
            return self._reject(str(error))
        except Exception as error:
            return self._reject(f"FakeClaude's script raised {error!r}")
        return reply

    def _reject(self, message: str) -> HttpError:
        self.rejections.append(message)
        return HttpError(400, message)

    def _problem(self, request: Request) -> str | None:
        for field in ("model", "max_tokens"):
            if request.get(field) is None:
                return f"{field}: Field required"
        stricter = request.headers.get("anthropic-version", "") >= _STRICTER_VERSION
        for fault in scan(dict(request)):
            # The body does not show that a turn which ends in text was paused, but the server remembers.
            if fault.code == "prefill" and text_of(request["messages"][-1]["content"]).strip() in self._paused_at:
                continue
            if fault.severity == "error" or (stricter and fault.code == "version_dependent"):
                return fault.api_error()
        return None

    def _message(self, reply: Reply, request: Request, request_size: int) -> Json:
        content = [
            {"id": f"toolu_{next(self._numbers):04}"} | block if block.get("type") == "tool_use" else block
            for block in reply._content
        ]
        if reply._stop_reason in ("pause_turn", "compaction"):
            self._paused_at.add(whole_characters(text_of(content)).strip())
        usage = {"input_tokens": request_size // 4, "output_tokens": len(encode({"": content})) // 4}
        return {
            "id": f"msg_{next(self._numbers):04}",
            "type": "message",
            "role": "assistant",
            "model": request["model"],
            "content": content,
            "stop_reason": reply._stop_reason,
            "stop_sequence": None,
            "usage": usage,
        } | reply._fields


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, fake: FakeClaude, port: int) -> None:
        self.fake = fake
        self.connections: set[socket.socket] = set()
        super().__init__(("127.0.0.1", port), _Handler)


class _Handler(BaseHTTPRequestHandler):
    server: _Server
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
        self.server.fake._log(f"{self.requestline.rpartition(' ')[0]} {code} {self.summary}".strip())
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
        fake = self.server.fake
        self.request_id = f"req_{next(fake._numbers):04}"
        raw = self._body()
        if self.path.partition("?")[0] != "/v1/messages":
            return self._error(HttpError(404, "Not found"))
        try:
            request = Request(json.loads(raw), dict(self.headers))
        except (ValueError, TypeError, RecursionError) as error:
            return self._error(fake._reject(f"The request body is not valid JSON: {error}"))
        answer = fake._answer(request)
        if isinstance(answer, HttpError):
            return self._error(answer)
        if fake._closing.wait(answer._delay):
            raise ConnectionAbortedError
        message = fake._message(answer, request, len(raw))
        calls = [str(block.get("name")) for block in message["content"] if block.get("type") == "tool_use"]
        notes = ["(streamed)"] * bool(request.get("stream")) + ["(cut)"] * bool(answer._cut)
        self.summary = " ".join([str(message["stop_reason"]), *calls, *notes])
        return self._stream(message, answer._cut) if request.get("stream") else self._whole(message, answer._cut)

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
