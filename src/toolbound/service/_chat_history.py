"""Passes over the earlier messages of a chat's request as it arrives. `useChat` sends them all, with their pictures.

This only finds where each message ends, and leaves parsing to `json`. A streaming parser would build every picture as
a string.
"""

import json
import re
from collections import deque
from contextlib import suppress
from typing import IO

from fastapi import HTTPException

from toolbound.service._chat_request import named_message

_IN_STRING = re.compile(rb'[^"\\]*(?:\\.[^"\\]*)*', re.DOTALL)
_MARK, _MARK_OR_COMMA = re.compile(rb'["\[\]{}]'), re.compile(rb'["\[\]{},]')
_MESSAGES_BEGIN = re.compile(rb'"messages"\s*:\s*\[\Z')
# For what is around the messages, and again for the earlier messages that `messageId` may turn out to name.
_MOST_KEPT = 2**20
# What it costs to keep a message besides its bytes.
_OVERHEAD = 50
# Each quote and bracket takes a turn of a loop. This many are in some 100 MB of tools' results.
_MOST_MARKS = 5_000_000
# No real message is this short. A body of little but commas would hold up the event loop for seconds at a time.
_SHORT_BYTES, _MOST_SHORT = 32, 1000
SEND_LESS = (
    " Only one message of a chat is read: leave out the others with the transport's `prepareSendMessagesRequest`."
)
_TOO_MANY = f"The request has too many parts.{SEND_LESS}"


class ChatTrimmer:
    """Keeps the last message in `file`, up to just over `most` bytes of it."""

    def __init__(self, file: IO[bytes], most: int) -> None:
        self._file, self._most = file, most
        self._around = bytearray()
        self._messages_at: int | None = None
        self._is_in_messages = self._is_in_string = self._is_escaped = False
        self._depth = self._marks = self._short = self._kept = 0
        self._answered: deque[bytes] = deque()
        self._others: deque[bytes] = deque()

    def write(self, data: bytes) -> None:
        start, at = 0, int(self._is_escaped)
        self._is_escaped = False
        while at < len(data):
            if self._is_in_string:
                at = self._past_string(data, at)
                continue
            is_between = self._is_in_messages and self._depth == 2
            if not (found := (_MARK_OR_COMMA if is_between else _MARK).search(data, at)):
                break
            mark, at = found[0], found.end()
            self._marks += 1
            self._is_in_string = mark == b'"'
            self._depth += (mark in b"[{") - (mark in b"]}")
            if mark == b",":
                self._keep(data[start : at - 1])
                self._set_aside()
                start = at
            elif is_between and self._depth == 1:
                self._keep(data[start : at - 1])
                self._is_in_messages, start = False, at - 1
            elif mark == b"[" and self._depth == 2 and self._messages_at is None:
                self._keep(data[start:at])
                start = at
                if _MESSAGES_BEGIN.search(self._around[-100:]):
                    self._is_in_messages, self._messages_at = True, len(self._around)
        self._keep(data[start:])
        if self._marks > _MOST_MARKS or len(self._around) > _MOST_KEPT:
            raise HTTPException(413, _TOO_MANY)

    def _past_string(self, data: bytes, at: int) -> int:
        # In the middle of a picture, this is far quicker than the pattern.
        if at == 0 and b'"' not in data and b"\\" not in data:
            return len(data)
        found = _IN_STRING.match(data, at)
        assert found
        end = data[found.end() : found.end() + 1]
        self._is_in_string, self._is_escaped = end != b'"', end == b"\\"
        return found.end() + 1

    def _keep(self, data: bytes) -> None:
        if not self._is_in_messages:
            self._around += data
        elif self._file.tell() <= self._most:
            self._file.write(data)

    def _set_aside(self) -> None:
        """A message has turned out not to be the last. The SDK sends `messageId` only after all of them."""
        self._short += self._file.tell() < _SHORT_BYTES
        if self._short > _MOST_SHORT:
            raise HTTPException(413, _TOO_MANY)
        is_small = self._file.tell() < _MOST_KEPT
        self._file.seek(0)
        if is_small:
            message = self._file.read()
            (self._answered if b'"approval-responded"' in message else self._others).append(message)
            self._kept += len(message) + _OVERHEAD
        while self._kept > _MOST_KEPT:
            self._kept -= len((self._others or self._answered).popleft()) + _OVERHEAD
        self._file.seek(0)
        self._file.truncate()

    def body(self) -> bytes:
        """The request with only the message that `messageId` names, or else the last."""
        self._file.seek(0)
        at = self._messages_at or 0
        return b"".join([self._around[:at], self._named() or self._file.read(), self._around[at:]])

    def _named(self) -> bytes:
        # The route reports JSON that is invalid.
        with suppress(ValueError, RecursionError, AttributeError):
            if (name := named_message(json.loads(self._around))) is not None:
                for message in (*reversed(self._answered), *reversed(self._others)):
                    if json.loads(message).get("id") == name:
                        return message
        return b""
