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
# The depth of a message's parts: in the body, its messages, a message, and its list. Small parts are not noted.
_PART_DEPTH, _SMALL_PART = 5, 256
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
        # Where the parts of the message in `file` are.
        self._parts: list[slice] = []
        self._part_at = 0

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
            if self._is_in_messages and mark in b"{}":
                self._note_brace(mark, at - start)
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

    def _note_brace(self, mark: bytes, unwritten: int) -> None:
        if mark == b"{" and self._depth == _PART_DEPTH:
            self._part_at = self._file.tell() + unwritten - 1
        elif mark == b"}" and self._depth == _PART_DEPTH - 1:
            end = self._file.tell() + unwritten
            if self._part_at + _SMALL_PART < end <= self._most:
                self._parts.append(slice(self._part_at, end))
            self._part_at = end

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
        self._parts.clear()

    def body(self, room: int = _MOST_KEPT) -> bytes:
        """The request with only the message that `messageId` names, or else the last, in `room` bytes if it can be."""
        at = self._messages_at or 0
        message = self._named() or self._last(room - len(self._around))
        return b"".join([self._around[:at], message, self._around[at:]])

    def _last(self, room: int) -> bytes:
        """To answer a call, the client sends the whole reply back. We have its tools' outputs, and stream them again.

        The largest go first, since a person's answer to a tool's question looks like an output too.
        """
        self._file.seek(0)
        message = self._file.read()
        excess, lighter = len(message) - room, {}
        for span in sorted(self._parts, key=lambda span: span.start - span.stop):
            if excess <= 0 or len(message) > self._most:
                break
            if len(part := message[span]) <= room and (light := _without_output(part)):
                lighter[span.start] = span.stop, light
                excess -= len(part) - len(light)
        pieces: list[bytes] = []
        done = 0
        for start, (stop, light) in sorted(lighter.items()):
            pieces += message[done:start], light
            done = stop
        return b"".join([*pieces, message[done:]])

    def _named(self) -> bytes:
        # The route reports JSON that is invalid.
        with suppress(ValueError, RecursionError, AttributeError):
            if (name := named_message(json.loads(self._around))) is not None:
                for message in (*reversed(self._answered), *reversed(self._others)):
                    if json.loads(message).get("id") == name:
                        return message
        return b""


def _without_output(part: bytes) -> bytes | None:
    """A call that the server ran, as it stood before its output came. None for any other part."""
    with suppress(ValueError, RecursionError):
        match json.loads(part) if b'"output-available"' in part else None:
            case {"providerExecuted": True, "state": "output-available", "output": _, **rest}:
                return json.dumps(rest | {"providerExecuted": True, "state": "input-available"}).encode()
    return None
