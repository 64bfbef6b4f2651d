"""The ways in which a request fails, and which of them are worth another attempt."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from email.message import Message
from typing import Any

from toolbound._core.errors import message_of
from toolbound._core.text import whole_characters
from toolbound._core.values import Failure
from toolbound._model.assembly import BrokenReply
from toolbound._model.error_bodies import abridged, error_text, is_throttling, says_too_long
from toolbound._model.failures import RequestFailure, retry_after

# A stream of 128,000 tokens, one to an event, has about a third of this.
MOST_REPLY_BYTES = 64 * 2**20
_FINAL_TYPES = (
    "invalid_request_error",
    "authentication_error",
    "billing_error",
    "permission_error",
    "not_found_error",
    "request_too_large",
)
# The API's codes, then those of OpenAI-style relays, Kimi and LiteLLM. They come as a 429, and no wait clears them.
_SPEND_LIMIT = re.compile(r"spend_limit_reached|insufficient_quota|exceeded_current_quota|budget_exceeded")
_SAYS_SPEND_LIMIT = re.compile(
    r"spend(ing)? limit|specified (workspace )?API usage limits|insufficient balance|余额不足", re.IGNORECASE
)


@dataclass
class ErrorReply(Exception):
    """The server has answered with an error. Inside a stream, its status is 200."""

    status: int
    headers: Mapping[str, str]
    body: object

    @classmethod
    def of(cls, status: int, headers: Mapping[str, str], raw: bytes) -> "ErrorReply":
        # Gateways in China may send their pages in GBK.
        label = Message()
        label["content-type"] = headers.get("content-type", "")
        try:
            text = raw.decode(label.get_content_charset("utf-8"), "replace").strip()
        except LookupError:
            text = raw.decode("utf-8", "replace").strip()
        try:
            return cls(status, headers, json.loads(text))
        except (ValueError, RecursionError):
            return cls(status, headers, text)

    def field(self, *path: str) -> Any:
        found = self.body
        for key in path:
            found = found.get(key) if isinstance(found, dict) else None
        return found

    @property
    def text(self) -> str:
        return error_text(self.body) or f"Error code: {self.status}" + (f" - {self.body}" if self.body else "")


class Disconnected(Exception):
    """No connection was made, or it was lost."""

    def __init__(self, message: str, *, timed_out: bool = False) -> None:
        super().__init__(message)
        self.kind = "timeout_error" if timed_out else "connection_error"


@dataclass
class ReplyTooLarge(Exception):
    """A response's body, once decompressed, has more than `MOST_REPLY_BYTES`."""

    status: int


@dataclass
class ClientFailed(Exception):
    """The client's own code has raised an error, and asks for another attempt."""

    error: Exception


def request_failure(error: Exception, headers: Mapping[str, str]) -> RequestFailure:
    """Classify an error from a request. `headers` are the response's, if one had begun."""
    request_id = headers.get("request-id")
    # The server may have acted already, as with its own tools.
    may_retry = headers.get("x-should-retry") != "false"
    if isinstance(error, ErrorReply):
        found = _status(error)
    elif isinstance(error, ReplyTooLarge):
        said = f"The response has more than {MOST_REPLY_BYTES // 2**20} MiB, which is the limit. Is the base URL right?"
        found = RequestFailure(Failure("reply_too_large", said, error.status, request_id), retry=False)
    elif isinstance(error, Disconnected):
        found = RequestFailure(Failure(error.kind, str(error), request_id=request_id), may_retry)
    elif isinstance(error, BrokenReply):
        found = RequestFailure(Failure("broken_reply", str(error), request_id=request_id), may_retry)
    else:
        cause = error.error if isinstance(error, ClientFailed) else error
        failure = Failure("client_error", f"{type(cause).__name__}: {message_of(cause)}", request_id=request_id)
        found = RequestFailure(failure, retry=isinstance(error, ClientFailed))
    message = abridged(whole_characters(found.failure.message))
    return replace(found, failure=replace(found.failure, message=message))


def _status(error: ErrorReply) -> RequestFailure:
    status, headers, text = error.status, error.headers, error.text
    kind = str(error.field("error", "type") or "http_error")
    failure = Failure(kind, text, status, headers.get("request-id") or error.field("request_id"))
    # A relay may report a validation error or a too-long prompt as a 500.
    is_refused = kind.lower() == "validationexception" or (says_too_long(text) and not is_throttling(failure))
    if is_refused and status == 200:
        # The error came inside a stream, after the 200 was sent. Treat it as a 400.
        failure = replace(failure, status=400)
    codes = f"{error.field('error', 'details', 'error_code')} {kind} {error.field('error', 'code')}"
    is_spent = _SPEND_LIMIT.search(codes) or _SAYS_SPEND_LIMIT.search(text)
    advice = headers.get("x-should-retry")
    if status in (400, 401) or is_refused or is_spent or advice == "false":
        retry = False
    elif status == 200:
        retry = kind not in _FINAL_TYPES
    else:
        retry = advice == "true" or status in (408, 409, 429) or status >= 500
    return RequestFailure(failure, retry, retry_after(headers))
