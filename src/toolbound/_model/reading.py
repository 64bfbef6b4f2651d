"""Reads one HTTP response into a message, whichever client has brought its bytes."""

import json
import time
from collections.abc import Mapping
from typing import Any

from toolbound._core.events import TextDelta
from toolbound._core.text import text_of, whole_characters
from toolbound._core.values import Json
from toolbound._model.assembly import Assembly, BrokenReply, Emit
from toolbound._model.error_bodies import error_text
from toolbound._model.errors import MOST_REPLY_BYTES, ErrorReply, ReplyTooLarge
from toolbound._model.sse import EventSplitter

# An event without a name is called "message" by the standard, and some gateways write that out.
_UNNAMED = (b"", b"message")
# Some gateways answer a request for a stream with a whole message, or with their own error.
_NOT_A_STREAM = ("application/json", "text/html")


class Reader:
    """Reads one response. A client calls `begin`, then `feed` for each chunk. `feed` and `message` may raise.

    Attributes:
        headers: The response's, once it has begun.
        progressed_at: When the response began or last made progress, by `time.monotonic`.
        is_streaming: The body is read as events, as it arrives.
        is_abandoned: Nobody waits for the reply any more. A thread cannot be cancelled, so it has to look here.
    """

    def __init__(self, emit: Emit | None, *, wants_stream: bool) -> None:
        self._emit, self._wants_stream = emit, wants_stream
        self._status = 0
        self._size = 0
        self.headers: Mapping[str, str] = {}
        self.progressed_at: float | None = None
        self._chunks: list[bytes] = []
        self._splitter, self._assembly = EventSplitter(), Assembly(emit)
        self.is_streaming = self.is_abandoned = False

    @property
    def has_enough(self) -> bool:
        """Whether we have all that we need, so that a lost connection no longer matters."""
        return self._assembly.finished or self._status >= 300

    def note_headers(self, headers: Mapping[str, str]) -> None:
        """For a client that may fail before it can call `begin`."""
        self.headers = headers

    def begin(self, status: int, headers: Mapping[str, str]) -> None:
        self._status = status
        self.headers = headers
        self.progressed_at = time.monotonic()
        is_mislabelled = headers.get("content-type", "").startswith(_NOT_A_STREAM)
        self.is_streaming = self._wants_stream and status < 300 and not is_mislabelled

    def feed(self, chunk: bytes) -> None:
        self._size += len(chunk)
        if self._size > MOST_REPLY_BYTES:
            raise ReplyTooLarge(self._status)
        # A gateway may ping long after it has lost the model, so a ping counts only where nothing else can be expected.
        if not self.is_streaming or self._assembly.may_work_unseen:
            self.progressed_at = time.monotonic()
        if self.is_streaming:
            self._add_events(chunk)
        else:
            self._chunks.append(chunk)

    def _add_events(self, chunk: bytes) -> None:
        for name, data in self._splitter.feed(chunk):
            if name == b"error":
                raise self._error(data)
            if name in _UNNAMED:
                self._add_unnamed(data)
            elif data and name != b"ping":
                self.add(_parsed(data, is_utf8=True))

    def add(self, event: Json) -> None:
        """Add a parsed event. A client calls this for a platform whose streams are not server-sent events."""
        self._assembly.add(event)
        if event["type"] != "ping":
            self.progressed_at = time.monotonic()

    def _add_unnamed(self, data: bytes) -> None:
        """Add an event that has no name. Data that is not an API event, such as `[DONE]`, is skipped.

        A JSON object that does not parse raises, because skipping it could drop part of a call's input.
        """
        event = _parsed(data, is_utf8=True) if data.lstrip().startswith(b"{") else {}
        if event.get("error") or event.get("type") == "error":
            raise self._error(data)
        if event.get("type"):
            self.add(event)

    def message(self) -> Json:
        body = b"".join(self._chunks)
        if self._status >= 300:
            raise self._error(body)
        if self._wants_stream and body.lstrip().startswith((b"event:", b"data:", b":")):
            self.is_streaming = True
            self._add_events(body)
        return self._assembly.message() if self.is_streaming else self._whole(body)

    def _whole(self, body: bytes) -> Json:
        message = _parsed(body)
        if not isinstance(message, dict) or not isinstance(message.get("content"), list):
            # Some endpoints send errors with status 200. Treat these like an error inside a stream.
            if not isinstance(message, str) and error_text(message):
                raise self._error(body)
            raise BrokenReply(f"The response is not a message: {body.decode(errors='replace')[:200]}")
        if self._emit and (text := text_of(message["content"])):
            self._emit(TextDelta(whole_characters(text)))
        return message

    def _error(self, body: bytes) -> ErrorReply:
        return ErrorReply.of(self._status, self.headers, body)


def _parsed(data: bytes, *, is_utf8: bool = False) -> Any:
    """Parse JSON. Pass `is_utf8` for events, so that `json` need not detect the encoding."""
    try:
        return json.loads(data.decode() if is_utf8 else data)
    except (ValueError, RecursionError) as error:
        raise BrokenReply(f"The response is not JSON ({error}). Is the base URL right?") from None
