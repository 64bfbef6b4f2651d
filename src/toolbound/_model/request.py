"""The request of each round. A message is encoded once, however often it is sent."""

import operator
from itertools import takewhile
from typing import Any

from toolbound._core.blocks import THINKING, as_blocks
from toolbound._core.state import State
from toolbound._core.text import to_json
from toolbound._core.values import Json
from toolbound.history._rules.cache import MAX_MARKERS

_MESSAGE = operator.itemgetter(0)
_MARKER = {"type": "ephemeral"}
# The SDK refuses to wait for more than this without a stream, since idle connections get dropped.
_MOST_TOKENS_UNSTREAMED = 21_333


class ModelRequest:
    """The request of a run, reused for every round. `prepare` updates it from the run's state.

    Attributes:
        needs_stream: It is streamed whatever the way to the endpoint is like.
    """

    def __init__(self, fixed: Json, state: State, *, cache: bool, stream: bool) -> None:
        self.needs_stream = stream or fixed["max_tokens"] > _MOST_TOKENS_UNSTREAMED
        self.stream = self.needs_stream
        self._fixed = dict(fixed)
        self._container = self._fixed.pop("container", None)
        if state.settings.system:
            self._fixed["system"] = state.settings.system
        self.markers_in_history = _markers(state.messages())
        theirs = _markers([self._fixed.get("tools"), state.settings.system]) + self.markers_in_history
        self._cache = cache and "cache_control" not in fixed and theirs < MAX_MARKERS
        self._head = b""
        self._encoded: list[tuple[Json, bytes]] = []
        self.varying: Json = {}
        self._messages: list[Json] = []

    def prepare(self, state: State, tool_choice: Json | None, messages: list[Json]) -> None:
        """Set up the next request. It keeps `messages` and may modify the list."""
        self._messages, self.varying = messages, {}
        if tool_choice and "tools" in self._fixed:
            self.varying["tool_choice"] = tool_choice
        if isinstance(self._container, dict) and self._container.get("skills") and state.replies.container:
            self.varying["container"] = self._container | {"id": state.replies.container}
        elif state.replies.container or self._container:
            self.varying["container"] = state.replies.container or self._container
        if "markers" in state.settings.adjustments:
            self._remove_markers()
        elif self._cache and not _markers(messages[-1]):
            self._add_marker(at_top="cache" not in state.settings.adjustments)

    def _add_marker(self, *, at_top: bool) -> None:
        last = self._messages[-1]
        if at_top:
            self.varying["cache_control"] = _MARKER
        elif (blocks := as_blocks(last["content"]))[-1]["type"] not in THINKING:
            self._messages[-1] = last | {"content": [*blocks[:-1], blocks[-1] | {"cache_control": _MARKER}]}

    def _remove_markers(self) -> None:
        """Remove all cache markers, including the application's, because the endpoint rejects them."""
        self._messages = unmarked(self._messages)
        if _markers([self._fixed, self._fixed.get("tools"), self._fixed.get("system")]):
            marked = {field: unmarked(self._fixed[field]) for field in ("tools", "system") if field in self._fixed}
            self._fixed, self._head = unmarked(self._fixed) | marked, b""

    @property
    def has_markers(self) -> bool:
        body = self.as_dict()
        return bool(_markers([body, body.get("tools"), body.get("system"), self._messages]))

    def as_dict(self) -> Json:
        return self._fixed | self._changing | {"messages": self._messages}

    @property
    def _changing(self) -> Json:
        return self.varying | {"stream": True} if self.stream else self.varying

    def as_bytes(self) -> bytes:
        encoded, messages = self._encoded, self._messages
        # Messages are replaced rather than edited, so one that is the same object has the same bytes.
        del encoded[sum(1 for _ in takewhile(bool, map(operator.is_, messages, map(_MESSAGE, encoded)))) :]
        # Each encoded message includes its comma, so that the join below copies a long history only once.
        for message in messages[len(encoded) :]:
            encoded.append((message, (b"," if encoded else b"") + to_json(message).encode()))
        self._head = self._head or to_json(self._fixed)[:-1].encode()
        varying = to_json(self._changing)[1:-1].encode()
        history = [raw for _, raw in encoded]
        return b"".join([self._head, b"," if varying else b"", varying, b',"messages":[', *history, b"]}"])


def unmarked(value: Any) -> Any:
    if not _markers(value):
        return value
    if isinstance(value, list):
        return list(map(unmarked, value))
    return {key: unmarked(item) if key == "content" else item for key, item in value.items() if key != "cache_control"}


def _markers(value: object) -> int:
    if isinstance(value, list):
        return sum(map(_markers, value))
    return bool(value.get("cache_control")) + _markers(value.get("content")) if isinstance(value, dict) else 0
