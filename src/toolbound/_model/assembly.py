"""Builds a message from the events of a stream.

The SDK's own accumulator completes cut JSON and accepts a stream that ends early, and either could run a
call that the model never finished.
"""

from collections import defaultdict
from collections.abc import Callable

from toolbound._core.events import Progress, TextDelta, ThinkingDelta
from toolbound._core.text import parse_json, whole_characters
from toolbound._core.values import Json

Emit = Callable[[Progress], None]


class BrokenReply(Exception):
    """What arrived is not a whole message."""


class Assembly:
    def __init__(self, emit: Emit | None) -> None:
        self._emit = emit
        self._message: Json | None = None
        self._blocks: dict[int, Json] = {}
        self._open: set[int] = set()
        self._pieces: dict[tuple[int, str], list[str]] = defaultdict(list)
        self.finished = False

    def add(self, event: Json) -> None:
        try:
            if event["type"] == "content_block_delta":
                self._delta(event["index"], event["delta"])
            else:
                self._frame(event)
        except (KeyError, TypeError, AttributeError) as error:
            raise BrokenReply(f"The stream holds a malformed event ({error!r}).") from None

    def _delta(self, index: int, delta: Json) -> None:
        block, kind = self._blocks[index], delta["type"]
        if kind == "text_delta":
            self._add_text(index, "text", delta["text"])
        elif kind == "thinking_delta":
            self._add_text(index, "thinking", delta["thinking"])
        elif kind == "input_json_delta":
            self._pieces[index, "input"].append(delta["partial_json"] + "")
        elif kind == "signature_delta":
            block["signature"] = delta["signature"]
        elif kind == "citations_delta":
            block["citations"] = [*(block.get("citations") or ()), delta["citation"]]
        elif kind == "compaction_delta":
            block.update(delta, type=block["type"])

    def _add_text(self, index: int, field: str, text: str) -> None:
        shown = whole_characters(text)
        self._pieces[index, field].append(text)
        if self._emit and shown:
            self._emit(TextDelta(shown) if field == "text" else ThinkingDelta(shown))

    def _frame(self, event: Json) -> None:
        match event["type"]:
            case "message_start":
                if self._message is not None:
                    raise BrokenReply("The stream starts a second message.")
                self._message = {**event["message"]}
                self._blocks.update(enumerate(self._message.get("content") or ()))
            case "content_block_start":
                index, block = event["index"] + 0, {**event["content_block"]}
                if index in self._open:
                    raise BrokenReply("The stream starts a block twice.")
                self._blocks[index] = block
                self._open.add(index)
                for field in ("text", "thinking"):
                    if block.get("type") == field and block.get(field):
                        self._add_text(index, field, block[field])
            case "content_block_stop" if not event.get("incomplete"):
                self._open.discard(event["index"])
            case "message_delta" if self._message is not None:
                usage = {**(self._message.get("usage") or {}), **_given(event.get("usage") or {})}
                self._message.update(_given(event["delta"]), usage=usage)
            case "message_stop":
                self.finished = True

    def message(self) -> Json:
        if self._message is None or not self.finished:
            raise BrokenReply("The stream ended before `message_stop`.")
        for (index, field), pieces in self._pieces.items():
            text = "".join(pieces)
            # A call from code has its whole input at the start, and a call with no arguments sends only "".
            if field != "input":
                self._blocks[index][field] = text
            elif text.strip():
                self._blocks[index][field] = _input(text)
                self._open.discard(index)
        # A call that was never closed may have lost all of its input, so it is not taken as having none.
        for index in self._open:
            block = self._blocks[index]
            if block.get("type") == "tool_use" and not block.get("input"):
                block["input"] = "{"
        return self._message | {"content": [self._blocks[index] for index in sorted(self._blocks)]}


def _given(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value is not None}


def _input(text: str) -> object:
    """Input that does not parse stays text, which the guard refuses."""
    try:
        return parse_json(text)
    except ValueError:
        return text
