"""The HTTP statuses that one call got. `mcp` reports a 401 and a 500 in the same words."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from httpx2 import Request, Response

_SESSION_IS_GONE = re.compile(
    r"session[ _-]?id|(unknown|invalid|expired|no valid|no such) (mcp )?session"
    r"|session (is |has |was )?(not found|expired|invalid|terminated)|server not initialized",
    re.IGNORECASE,
)


@dataclass
class Status:
    """The HTTP status of one call. `code` is 0 until a response comes, and is reliable only if `requests` is 1."""

    method: str
    requests: int = 0
    code: int = 0
    had_session: bool = False
    retry_after: str = ""
    # The body of a 400 or 404 within a session.
    words: str = ""

    @property
    def only_code(self) -> int:
        """The status code if the call took one request, or else 0.

        A later request's status says nothing of the first.
        """
        return self.code if self.requests == 1 else 0

    @property
    def may_mean_expiry(self) -> bool:
        """The protocol asks for a 404, and many servers send a 400. Both have other causes too."""
        return self.only_code in (400, 404) and self.had_session

    @property
    def blames_session(self) -> bool:
        # An internal error comes from the tool's own code, which may have sessions of another kind.
        return bool(_SESSION_IS_GONE.search(self.words)) and not re.search(r'"code":\s*-32603', self.words)

    def is_like(self, other: "Status") -> bool:
        """Whether two responses are the same, ignoring numbers such as the request's id or the time."""
        return (self.code, re.sub(r"\d+", "", self.words)) == (other.code, re.sub(r"\d+", "", other.words))


# `mcp` sends each message in its sender's context, so parallel calls never see each other's status.
_watched: ContextVar[Status] = ContextVar("toolbound_mcp_status")


@contextmanager
def watching(method: str) -> Iterator[Status]:
    token = _watched.set(status := Status(method))
    try:
        yield status
    finally:
        _watched.reset(token)


async def on_request(request: "Request") -> None:
    if status := await _watcher(request):
        # `auth` sends a request again after the server has turned its token away, and then only the last one counts.
        status.requests += status.code not in (401, 403)
        status.code = 0


async def on_response(response: "Response") -> None:
    if not (status := await _watcher(response.request)):
        return
    # These two ask for the same request at another address.
    if response.status_code in (307, 308):
        status.requests -= 1
        return
    status.code = response.status_code
    status.had_session = "mcp-session-id" in response.request.headers
    status.retry_after = response.headers.get("retry-after", "")
    if status.may_mean_expiry:
        status.words = (await response.aread()).decode(errors="replace")


async def _watcher(request: "Request") -> Status | None:
    """The status that tracks this request, if any. A call also sends other requests, as when it resumes a stream."""
    status = _watched.get(None)
    is_message = request.method == "POST" and request.headers.get("content-type") == "application/json"
    if status and is_message and json.loads(await request.aread()).get("method") == status.method:
        return status
    return None
