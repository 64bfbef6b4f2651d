"""A strict, scripted Messages API on a loopback port."""

from collections import deque
from collections.abc import Callable
from itertools import count
from typing import Any, Self

from toolbound._core.text import text_of, whole_characters
from toolbound._core.values import Json
from toolbound._model.clients import make_client
from toolbound.history._rules.check import DIALECT, scan
from toolbound.history._rules.content import is_ordinary
from toolbound.testing._listener import Backend, Listener
from toolbound.testing._meter import Meter
from toolbound.testing._script import HttpError, Rejected, Reply, Request, Step
from toolbound.testing._wire import encode

# The first API version that refuses sampling parameters.
_STRICTER_VERSION = "2026-10-21"


class FakeClaude:
    """A local HTTP server that stands in for the API, and answers each request with the next step of a script.

    It can answer as JSON or as a stream. A request that the real API is known to reject gets the API's own 400, and
    uses up no step. The server listens on loopback from the moment you create it, until `close` or the end of `with`.

    It counts a token for every four bytes, and bills cache writes and reads by the API's rules.

    Args:
        *script: The steps. A step is text, a block such as `call(…)`, a list of those, a `Reply` or an `HttpError`. It
            can also be a function that takes the `Request` and returns one of these.
        then: The step for every request after the script ends. Without it, those requests get a 400.
        port: The port to listen on. 0 picks a free one.

    Attributes:
        url: The base URL for a client.
        requests: Every `Request` that was received.
        rejections: The message of each 400 that was not scripted.
    """

    def __init__(self, *script: Step, then: Step | None = None, port: int = 0) -> None:
        self.requests: list[Request] = []
        self.rejections: list[str] = []
        self._script = deque(script)
        self._then = then
        self._numbers = count(1)
        self._meter = Meter()
        self._unusual: list[Json] = []
        self._paused_at: set[str] = set()
        self._clients: list[Any] = []
        backend = Backend(
            answer=self._answer, reject=self._reject, message=self._message, new_id=self._new_id, log=self._log
        )
        self._listener = Listener(backend, port)
        self.url = self._listener.url

    def add(self, *steps: Step) -> None:
        """Add steps to the end of the script.

        Args:
            *steps: The steps to add.
        """
        self._script.extend(steps)

    def client(self, **options: Any) -> Any:
        """Make an `anthropic.Anthropic` for this server, with a dummy key.

        Args:
            **options: More arguments for the client, such as `max_retries`.
        """
        self._clients.append(client := make_client(asynchronous=False, **self._options(options)))
        return client

    def async_client(self, **options: Any) -> Any:
        """Like `FakeClaude.client`, but makes an `anthropic.AsyncAnthropic`."""
        return make_client(asynchronous=True, **self._options(options))

    def _options(self, options: Json) -> Json:
        return {"base_url": self.url, "api_key": "fake-key", "direct": True} | options

    def close(self) -> None:
        """Stop the server, and close the sync clients that it made."""
        self._listener.close()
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
            encode({"content": reply.content} | reply.fields)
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
            if fault.code in DIALECT and self._wrote(request, fault.path):
                continue
            if fault.severity == "error" or (stricter and fault.code == "version_dependent"):
                return fault.api_error()
        return None

    def _wrote(self, request: Request, path: tuple[Any, ...]) -> bool:
        """Whether this server sent the block. If so it is accepted, even with ids or citations unlike the API's."""
        return path[0] == "messages" and request["messages"][path[1]]["content"][path[3]] in self._unusual

    def _message(self, reply: Reply, request: Request) -> Json:
        content = [
            {"id": self._new_id("toolu")} | block if block.get("type") == "tool_use" else block
            for block in reply.content
        ]
        self._unusual += [block for block in content if not is_ordinary(block)]
        if reply.stop_reason in ("pause_turn", "compaction"):
            self._paused_at.add(whole_characters(text_of(content)).strip())
        usage = self._meter.input_usage(dict(request), reply.delay) | {"output_tokens": len(encode({"": content})) // 4}
        return {
            "id": self._new_id("msg"),
            "type": "message",
            "role": "assistant",
            "model": request["model"],
            "content": content,
            "stop_reason": reply.stop_reason,
            "stop_sequence": None,
            "usage": usage,
        } | reply.fields

    def _new_id(self, prefix: str) -> str:
        return f"{prefix}_{next(self._numbers):04}"

    def _log(self, line: str) -> None:
        pass


class LoggingClaude(FakeClaude):
    """Gives `log` a line for each response."""

    def __init__(self, *script: Step, then: Step | None, port: int, log: Callable[[str], None]) -> None:
        self._write = log
        super().__init__(*script, then=then, port=port)

    def _log(self, line: str) -> None:
        self._write(line)
