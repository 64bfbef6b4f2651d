"""What the loop needs of the network: send one request, and get its reply or the reason why there is none."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from decimal import Decimal
from typing import NamedTuple, Protocol

from toolbound._core.values import Json
from toolbound._model.assembly import Emit
from toolbound._model.client import Client
from toolbound._model.cures import base_url_cure, max_tokens_cure
from toolbound._model.errors import Disconnected, request_failure
from toolbound._model.failures import RequestFailure
from toolbound._model.reading import Reader
from toolbound._model.request import ModelRequest
from toolbound._model.stalls import unless_stalled
from toolbound._threads import Threads


class Response(NamedTuple):
    message: Json
    request_id: str | None
    cost: Decimal | None = None


class Transport(Protocol):
    max_retries: int

    async def send(self, request: ModelRequest, emit: Emit | None) -> Response | RequestFailure:
        """One attempt. `emit` is given the text as it arrives, from any thread."""


class HttpTransport:
    """Sends requests through a client.

    `headers` is called for each request and `on_reply` for each reply. `scrub` masks secrets in errors.
    """

    def __init__(
        self,
        client: Client,
        headers: Callable[[], Mapping[str, str]],
        on_reply: Callable[[Json], None],
        threads: Threads,
        scrub: Callable[[str, list[str]], str],
    ) -> None:
        self._client, self._headers, self._threads, self._scrub = client, headers, threads, scrub
        self._on_reply = on_reply
        self.max_retries = client.endpoint.max_retries

    async def send(self, request: ModelRequest, emit: Emit | None) -> Response | RequestFailure:
        reader = Reader(emit, wants_stream=request.stream)
        try:
            await self._post(request, reader)
            message = reader.message()
            self._on_reply(message)
            return Response(message, reader.headers.get("request-id"))
        except Exception as error:
            problem = self._with_cure(request_failure(error, reader.headers), request)
        finally:
            reader.is_abandoned = True
        secrets = [secret for secret in self._client.secrets if len(secret) >= 8]
        failure = replace(problem.failure, message=self._scrub(problem.failure.message, secrets))
        renews_token = failure.status == 401 and self._client.endpoint.renews_token
        return replace(problem, failure=failure, renews_token=renews_token)

    async def _post(self, request: ModelRequest, reader: Reader) -> None:
        seconds = self._client.endpoint.stall_seconds
        posting = self._client.post(request, self._headers(), reader, self._threads)
        try:
            await (unless_stalled(posting, reader, seconds) if request.stream and seconds else posting)
        except Disconnected:
            if not reader.has_enough:
                raise

    def _with_cure(self, problem: RequestFailure, request: ModelRequest) -> RequestFailure:
        failure, base_path = problem.failure, self._client.endpoint.base_path
        if cure := max_tokens_cure(failure, request.as_dict()["max_tokens"]):
            problem = replace(problem, retry=False)
        elif base_path is not None:
            cure = base_url_cure(failure, base_path)
        if not cure:
            return problem
        return replace(problem, failure=replace(failure, message=f"{failure.message.rstrip('.')}. {cure}"))
