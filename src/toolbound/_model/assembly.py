"""Builds a message from the events of a stream.

The SDK's own accumulator completes cut JSON and accepts a stream that ends early, and either could run a
call that the model never finished.
"""

from collections import defaultdict
from collections.abc import Callable

from toolbound._core.blocks import SERVER_CALLS
from toolbound._core.events import Progress, Retrying, TextDelta, ThinkingDelta
from toolbound._core.text import parse_json, whole_characters
from toolbound._core.values import Json

Emit = Callable[[Progress], None]
_BELONGS_TO = {
    "text_delta": "text",
    "citations_delta": "text",
    "thinking_delta": "thinking",
    "signature_delta": "thinking",
    "input_json_delta": "call",
}


class BrokenReply(Exception):
    """What arrived is not a whole message."""


class _Block:
    def __init__(self, fields: Json, *, is_open: bool) -> None:
        self.fields, self.is_open = fields, is_open
        self.pieces: dict[str, list[str]] = defaultdict(list)

    @property
    def is_call(self) -> bool:
        return str(self.fields.get("type")).endswith("tool_use")

    @property
    def shown(self) -> list[Progress]:
        """What a stream's reader has been given of it."""
        said = {field: whole_characters("".join(self.pieces.get(field, ()))) for field in ("text", "thinking")}
        return [_progress(field, text) for field, text in said.items() if text]

    def whole(self) -> Json:
        block, is_cut = dict(self.fields), self.is_open
        for field, pieces in self.pieces.items():
            text = "".join(pieces)
            # A call from code has its whole input at the start, and a call with no arguments sends only "".
            if field != "input":
                block[field] = text
            elif text.strip():
                block[field], is_cut = _input(text), False
        # An unclosed call may have lost all its input. Give it invalid JSON, so that it does not run with no arguments.
        if is_cut and block.get("type") == "tool_use" and not block.get("input"):
            block["input"] = "{"
        return block


class Assembly:
    """Collects a stream's events. It copes with endpoints that reuse a block index, or omit a block's stop event."""

    def __init__(self, emit: Emit | None) -> None:
        self._emit = emit
        self._message: Json | None = None
        # The key is (reuses so far, index), so blocks sort by index, and a reused index starts a later group.
        self._blocks: dict[tuple[int, int], _Block] = {}
        self._reuses = 0
        self._started: set[int] = set()
        self._latest: dict[int, _Block] = {}
        self._latest_of_kind: dict[tuple[int, str], _Block] = {}
        self._newest: _Block | None = None
        self.finished = False

    @property
    def may_work_unseen(self) -> bool:
        """Whether the API may rightly send only pings now.

        It does so during hidden thinking, a tool of its own or a compaction, and while it holds back a call's input.
        """
        block = self._newest
        if block is None or self.finished:
            return False
        kind = str(block.fields.get("type"))
        is_unseen = kind != "text" and not any(block.pieces.get("thinking", ()))
        return kind in SERVER_CALLS or (block.is_open and is_unseen)

    def add(self, event: Json) -> None:
        try:
            if event["type"] == "content_block_delta":
                self._delta(event["index"], event["delta"])
            else:
                self._frame(event)
        except (KeyError, TypeError, AttributeError) as error:
            raise BrokenReply(f"The stream holds a malformed event ({error!r}).") from None

    def _delta(self, index: int, delta: Json) -> None:
        kind = delta["type"]
        block = self._latest_of_kind.get((index, _BELONGS_TO.get(kind, ""))) or self._latest[index]
        if kind == "text_delta":
            self._add_text(block, "text", delta["text"])
        elif kind == "thinking_delta":
            self._add_text(block, "thinking", delta["thinking"])
        elif kind == "input_json_delta":
            block.pieces["input"].append(delta["partial_json"] + "")
        elif kind == "signature_delta":
            block.fields["signature"] = delta["signature"]
        elif kind == "citations_delta":
            block.fields["citations"] = [*(block.fields.get("citations") or ()), delta["citation"]]
        elif kind == "compaction_delta":
            block.fields.update(delta, type=block.fields["type"])

    def _add_text(self, block: _Block, field: str, text: str) -> None:
        shown = whole_characters(text)
        block.pieces[field].append(text)
        if self._emit and shown:
            self._emit(_progress(field, shown))

    def _start(self, index: int, fields: Json) -> None:
        block = self._newest = _Block(fields, is_open=True)
        kind = "call" if block.is_call else str(fields.get("type"))
        earlier = self._latest_of_kind.get((index, kind))
        if block.is_call and earlier and earlier.is_open:
            has_input = earlier.fields.get("input") or any(earlier.pieces.get("input", ()))
            # The input that follows could be that of either call, or a part of it.
            if not has_input or earlier.fields.get("id") == fields.get("id"):
                raise BrokenReply("The stream starts a block twice.")
        self._reuses += index in self._started
        self._started.add(index)
        self._blocks[self._reuses, index] = self._latest[index] = self._latest_of_kind[index, kind] = block
        if kind in ("text", "thinking") and fields.get(kind):
            self._add_text(block, kind, fields[kind])
        # The first event names the original model. Use the one that took over, as a reply that is not streamed does.
        if kind == "fallback" and self._message and isinstance(to := fields.get("to"), dict) and to.get("model"):
            self._message["model"] = to["model"]

    def _withdraw(self, block: _Block) -> None:
        """Drop a block that the API has left out of the message, and take back what was shown of it."""
        self._blocks = {place: other for place, other in self._blocks.items() if other is not block}
        if self._emit and block.shown:
            self._emit(Retrying("The API withdrew a block that it had not finished."))
            for place in sorted(self._blocks):
                for event in self._blocks[place].shown:
                    self._emit(event)

    def _frame(self, event: Json) -> None:
        match event["type"]:
            case "message_start":
                if self._message is not None:
                    raise BrokenReply("The stream starts a second message.")
                self._message = {**event["message"]}
                for index, fields in enumerate(self._message.get("content") or ()):
                    self._blocks[0, index] = self._latest[index] = _Block({**fields}, is_open=False)
            case "content_block_start":
                self._start(event["index"] + 0, {**event["content_block"]})
            case "content_block_stop" if event["index"] in self._latest:
                block = self._latest[event["index"]]
                block.is_open = False
                if event.get("incomplete"):
                    self._withdraw(block)
            case "message_delta" if self._message is not None:
                usage = {**(self._message.get("usage") or {}), **_given(event.get("usage") or {})}
                self._message.update(_given(event["delta"]), usage=usage)
            case "message_stop":
                self.finished = True

    def message(self) -> Json:
        if self._message is None or not self.finished:
            raise BrokenReply("The stream ended before `message_stop`.")
        return self._message | {"content": [self._blocks[place].whole() for place in sorted(self._blocks)]}


def _progress(field: str, text: str) -> Progress:
    return TextDelta(text) if field == "text" else ThinkingDelta(text)


def _given(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value is not None}


def _input(text: str) -> object:
    """Parse a call's input. Invalid JSON is left as text, which the guard refuses."""
    try:
        return parse_json(text)
    except ValueError:
        return text
