"""The request of each round. A message is encoded once, however often it is sent."""

import operator
from collections.abc import Collection
from itertools import takewhile

from toolbound._core.state import State
from toolbound._core.text import to_json
from toolbound._core.values import Json
from toolbound._model.markers import (
    MARKER,
    Field,
    Spot,
    Variation,
    end_out_of_reach,
    lasts_an_hour,
    markers,
    shared_spots,
    unmarked,
    with_last_block_marked,
    with_markers,
)
from toolbound.history._rules.cache import MAX_MARKERS

_MESSAGE = operator.itemgetter(0)
_BYTES = operator.itemgetter(1)
# The SDK refuses to wait for more than this without a stream, since idle connections get dropped.
_MOST_TOKENS_UNSTREAMED = 21_333


class ModelRequest:
    """The request of a run, reused for every round. `prepare` updates it from the run's state.

    Attributes:
        needs_stream: It is streamed whatever the way to the endpoint is like.
        has_format: It asks for an answer in JSON.
    """

    def __init__(
        self, fixed: Json, state: State, *, cache: bool, stream: bool, after_gap: Collection[str] = ()
    ) -> None:
        """`after_gap` is as in `Variation`."""
        self.model: str = fixed["model"]
        self.needs_stream = stream or fixed["max_tokens"] > _MOST_TOKENS_UNSTREAMED
        self.stream = self.needs_stream
        self.has_format = "output_format" in fixed or "format" in (fixed.get("output_config") or {})
        self.tools: list[Json] = fixed.get("tools") or []
        self._given = dict(fixed)
        self._container = self._given.pop("container", None)
        if state.settings.system:
            self._given["system"] = state.settings.system
        self._marked_messages = list(filter(markers, state.messages()))
        self.markers_in_history = markers(self._marked_messages)
        theirs = markers([fixed, fixed.get("tools"), state.settings.system]) + self.markers_in_history
        self._slots = self._slots_for_head = max(MAX_MARKERS - theirs, 0) if cache else 0
        varies = Variation(state.offered, after_gap, state.started.asks_system)
        self._spots = shared_spots(self._given, varies) if self._slots else []
        self._marked: list[Spot] = []
        self._fixed = self._given
        self._head = b""
        self._middle: tuple[Json, bytes] = {}, b""
        self._encoded: list[tuple[Json, bytes]] = []
        self.varying: Json = {}
        self._messages: list[Json] = []

    def prepare(self, state: State, tool_choice: Json | None, messages: list[Json], *, is_last: bool = False) -> None:
        """Set up the next request. It keeps `messages` and may modify the list.

        With `is_last`, no other request shares these messages, so they are not worth caching.
        """
        self._messages, self.varying = messages, {}
        if tool_choice and "tools" in self._fixed:
            self.varying["tool_choice"] = tool_choice
        if isinstance(self._container, dict) and self._container.get("skills") and state.replies.container:
            self.varying["container"] = self._container | {"id": state.replies.container}
        elif state.replies.container or self._container:
            self.varying["container"] = state.replies.container or self._container
        self._slots_for_head = self._slots
        if "markers" in state.settings.adjustments:
            self._remove_markers()
        elif self._slots and not is_last:
            self._mark_messages(at_top="cache" not in state.settings.adjustments)

    def _mark_messages(self, *, at_top: bool) -> None:
        messages = self._messages
        if "cache_control" not in self._given and not markers(messages[-1]):
            self._slots_for_head -= 1
            if at_top:
                self.varying["cache_control"] = MARKER
            else:
                messages[-1] = with_last_block_marked(messages[-1])
        end = end_out_of_reach(messages) if self._slots_for_head else None
        if end is not None and not markers(messages[end]) and not lasts_an_hour([self._given, messages[end:]]):
            self._slots_for_head -= 1
            messages[end] = with_last_block_marked(messages[end])

    def mark_head(self, refused: Collection[Field]) -> None:
        """Give the markers that the messages have left over to the tools and the system prompt."""
        spots = [spot for spot in self._spots if spot.field not in refused][: self._slots_for_head]
        if spots != self._marked:
            self._marked, self._head = spots, b""
            self._fixed = with_markers(self._given, spots, self._marked_messages)

    @property
    def marked_fields(self) -> set[Field]:
        """The fields of the head that have markers of ours."""
        return {spot.field for spot in self._marked}

    def _remove_markers(self) -> None:
        """Remove all cache markers, including the application's, because the endpoint rejects them."""
        self._messages, self._spots, given = unmarked(self._messages), [], self._given
        if markers([given, given.get("tools"), given.get("system")]):
            marked = {field: unmarked(given[field]) for field in ("tools", "system") if field in given}
            self._fixed = self._given = unmarked(given) | marked
            self._head = b""

    @property
    def has_markers(self) -> bool:
        body = self.as_dict()
        return bool(markers([body, body.get("tools"), body.get("system"), self._messages]))

    def as_dict(self) -> Json:
        return self._fixed | self._changing | {"messages": self._messages}

    @property
    def _changing(self) -> Json:
        return self.varying | {"stream": True} if self.stream else self.varying

    def as_bytes(self) -> bytes:
        encoded, messages = self._encoded, self._messages
        # Messages are replaced rather than edited, so one that is the same object has the same bytes.
        del encoded[sum(takewhile(bool, map(operator.is_, messages, map(_MESSAGE, encoded)))) :]
        # Each encoded message includes its comma, so that the join below copies a long history only once.
        for message in messages[len(encoded) :]:
            encoded.append((message, (b"," if encoded else b"") + to_json(message).encode()))
        self._head = self._head or to_json(self._fixed)[:-1].encode()
        if (changing := self._changing) != self._middle[0]:
            self._middle = changing, b"," + to_json(changing)[1:-1].encode() if changing else b""
        return b"".join([self._head, self._middle[1], b',"messages":[', *map(_BYTES, encoded), b"]}"])
