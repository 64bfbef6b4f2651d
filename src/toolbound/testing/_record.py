"""Passes requests on to the real API, and keeps what was said."""

from os import PathLike
from pathlib import Path
from typing import Any

from toolbound._core.errors import DefinitionError
from toolbound._core.text import digest
from toolbound._core.values import Json
from toolbound._model.clients import is_async, make_client
from toolbound._model.errors import request_failure
from toolbound._model.reading import Reader
from toolbound.testing._recording import essence, without_secrets, write
from toolbound.testing._script import HttpError, Rejected, Reply, Request
from toolbound.testing._script_file import parse_reply
from toolbound.testing._server import FakeClaude

# A shorter key, such as the "x" that local servers accept, is not masked, because it would match ordinary text.
_SHORTEST_KEY = 8


def record(path: str | PathLike[str], *, client: Any = None) -> FakeClaude:
    """Make a `FakeClaude` that passes requests to the real API, and saves them with their replies when it closes.

    If a request was rejected or never answered, the file is left unchanged. Failures that were retried are not saved,
    and of the headers only the betas are. An exchange that `continues` another holds only what its request adds or
    changes. A streamed reply arrives only when it is complete. Bedrock and Vertex cannot be recorded.

    Args:
        path: The file to write, for `replay` to read.
        client: The `anthropic.Anthropic` to send requests through. By default one is made from the environment at once.
    """
    return RecordingProxy(Path(path), client)


class RecordingProxy(FakeClaude):
    # Set when the test fails, so that half a conversation does not overwrite a good recording.
    spoiled = False

    def __init__(self, path: Path, client: Any, port: int = 0) -> None:
        if client is not None and is_async(client):
            raise DefinitionError("`record` needs a sync client, whichever class of agent it serves.")
        # Fail on a bad path now, before the conversation is paid for.
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path = path.absolute()
        self._upstream = client or make_client(asynchronous=False)
        self._exchanges: list[Json] = []
        self._unanswered: dict[str, str] = {}
        super().__init__(then=self._forward, port=port)
        if client is None:
            self._clients.append(self._upstream)

    def __exit__(self, *exception: object) -> None:
        self.spoiled |= exception[0] is not None
        self.close()

    def close(self) -> None:
        super().close()
        self.rejections += [f"{self._path.name} was not recorded: {cause}" for cause in self._unanswered.values()]
        self._unanswered.clear()
        if self._exchanges and not self.rejections and not self.spoiled:
            write(self._path, self._cleaned(self._exchanges))

    def _cleaned(self, value: Any) -> Any:
        keys = (self._upstream.api_key, self._upstream.auth_token)
        return without_secrets(value, [key for key in keys if key and len(key) >= _SHORTEST_KEY])

    def _forward(self, request: Request) -> Reply | HttpError:
        asked = essence(request)
        try:
            message = self._ask(request)
        except Exception as error:
            return self._failed(asked, error)
        self._keep(asked, reply=message)
        # The agent gets the real signatures, since the real API will want them back.
        return parse_reply(message)

    def _keep(self, asked: Json, **answer: Json) -> None:
        self._unanswered.pop(digest(asked), None)
        self._exchanges.append({"request": asked, **answer})

    def _ask(self, request: Request) -> Json:
        import httpx2

        from toolbound._model.sdk import translating
        from toolbound._model.sdk_limit import limited

        options: Json = {"max_retries": 0}
        if betas := request.headers.get("anthropic-beta"):
            options |= {"headers": {"anthropic-beta": betas}, "qualifiers": {"beta": "true"}}
        with translating(), limited(self._upstream):
            response = self._upstream.post("/v1/messages", body=dict(request), cast_to=httpx2.Response, options=options)
        reader = Reader(None, wants_stream=response.headers.get("content-type", "").startswith("text/event-stream"))
        reader.begin(response.status_code, response.headers)
        reader.feed(response.content)
        return reader.message()

    def _failed(self, asked: Json, error: Exception) -> HttpError:
        found = request_failure(error, {})
        status, message = found.failure.status, self._cleaned(found.failure.message)
        if found.retry:
            # Do not record the failure. The agent will retry, and a replay should not have to wait for that.
            self._unanswered[digest(asked)] = message
            return HttpError(status if status and status >= 400 else 502, message, retry_after=found.wait)
        # Record errors about the request, because the loop adapts to some of them. Other errors are about the account.
        if status in (400, 404, 413, 422):
            self._keep(asked, error={"status": status, "message": message})
            return HttpError(status, message)
        raise Rejected(f"{self._path.name} was not recorded: {found.failure.type}: {message}")
