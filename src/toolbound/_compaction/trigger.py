"""Decides when a history is too long, from its size, the window and the endpoint's refusals."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from toolbound._compaction.estimate import estimate, estimate_read, fewest_tokens
from toolbound._compaction.plan import Pressure, end_of_last_reply
from toolbound._core.blocks import blocks_in, is_programmatic
from toolbound._core.code_calls import as_read, code_calls_in
from toolbound._core.entries import Size
from toolbound._core.replies import credible_size
from toolbound._core.state import State
from toolbound._core.values import Failure, Json
from toolbound._model.error_bodies import is_throttling, says_too_long
from toolbound.history._models import window_of
from toolbound.history._rules.walk import walk

# `reply` is the part of the window that is held back for `max_tokens`. `asked` includes it, and `given` does not.
_FIGURES = [
    re.compile(pattern.replace("N", r"\d[\d,]{0,11}"), re.IGNORECASE)
    for pattern in (
        r"too long: (?P<given>N) tokens > (?P<window>N)",
        r"context limit: (?P<given>N) \+ (?P<reply>N) > (?P<window>N)",
        r"\((?P<given>N) tokens\) exceeds the available context size \((?P<window>N) tokens",
        r"context length is (?P<window>N) tokens(.{0,60}?(requested|resulted in)\D{1,12}(?P<asked>N) tokens"
        r"(.{0,80}?(?<![\d,])(?P<reply>N) (in|for) the (completion|output))?)?",
        r"token limit: (?P<window>N)( \(requested: (?P<asked>N))?",
        r"input length should be \[1, ?(?P<window>N)\]",
    )
]
_BYTES = re.compile(r"length less than or equal to \d{7}|exceeds the maximum size", re.IGNORECASE)


class Refusal(NamedTuple):
    """`tokens` and `window` are about the input alone, and None where the refusal does not give them."""

    tokens: int | None = None
    window: int | None = None
    of_bytes: bool = False


def read_refusal(failure: Failure) -> Refusal | None:
    text = failure.message
    if is_throttling(failure):
        return None
    if _BYTES.search(text):
        return Refusal(of_bytes=True)
    # Bedrock uses these words for any field that is too long.
    if not says_too_long(text) or "must have length" in text.lower():
        if failure.type == "exceed_context_size_error":
            return Refusal()
        return Refusal(of_bytes=True) if failure.status == 413 else None
    for found in filter(None, (pattern.search(text) for pattern in _FIGURES)):
        said = {name: int(figure.replace(",", "")) for name, figure in found.groupdict().items() if figure}
        reply = said.get("reply", 0)
        tokens = said["asked"] - reply if "asked" in said else said.get("given")
        return Refusal(tokens, said["window"] - reply)
    return Refusal()


MOST_REFUSALS = 6
# Compaction starts between these shares of the window. It starts earlier when `max_tokens` is large.
_EARLIEST, _LATEST = 0.75, 0.9
# Past this share, old turns go even without a summary.
_FULLEST = 0.97
# No endpoint has a smaller window. This floor stops a rejected short request from causing a compaction at every turn.
_SMALLEST_WINDOW = 2_048


class Trigger:
    """Decides when one run must compact. `stated` is the window that the endpoint reported in other runs."""

    def __init__(self, fixed: Json, state: State, stated: int | None) -> None:
        self._fixed, self._state, self._stated = fixed, state, stated
        self._listed = window_of(fixed["model"])

    def head(self, messages: list[Json]) -> int:
        """The weight of the system prompt and the tools. A deferred tool has none until the messages refer to it."""
        tools = self._fixed.get("tools", [])
        if any(tool.get("defer_loading") for tool in tools):
            loaded = set(_referred_to(messages))
            tools = [tool for tool in tools if not tool.get("defer_loading") or tool.get("name") in loaded]
        return estimate([tools, self._state.settings.system or ""])

    def expected(self, messages: list[Json]) -> Pressure | None:
        size = self._size
        window = self._window(size)
        if not (limit := self._limit(window)) or size.is_just_compacted:
            return None
        # The server's own edits make the history smaller than it looks.
        if server_compacts(self._fixed) or (not size.tokens and "context_management" in self._fixed):
            return None
        # While the model's code runs, nothing is added to what the model reads.
        if self._state.replies.open_server_calls and any(map(is_programmatic, blocks_in(messages[-2:]))):
            return None
        # If the last compaction left the history near the limit, another one is of use only once it has grown.
        room = max(limit, size.floor + limit // 4) - size.tokens
        measured = end_of_last_reply(messages) if size.tokens else 0
        # Nearly always it fits even with what only the model's code reads, which then need not be picked out.
        if fewest_tokens(messages[measured:]) <= room or fewest_tokens(_read_from(measured, messages)) <= room:
            return None
        tokens = self._tokens(messages)
        pressure = Pressure(tokens, limit, window, refusals=0)
        # After a summary has failed, this run tries again once it has grown by half. The next run tries at once.
        failed_at = self._state.postponed_at
        return None if failed_at and tokens < 1.5 * failed_at and self.can_wait(pressure) else pressure

    def can_wait(self, pressure: Pressure) -> bool:
        """Whether the history may still fit as it is, with some room for a reply."""
        return not pressure.refusals and (pressure.window is None or pressure.tokens < _FULLEST * pressure.window)

    def refused(self, messages: list[Json], refusal: Refusal) -> Pressure | None:
        refusals = 1 + sum(rewrite.was_refused for rewrite in self._state.rewrites)
        tokens, window = refusal.tokens or self._tokens(messages), refusal.window
        if window is None:
            # The error gave no number, so we know only that this request was too large.
            window = min(filter(None, [max(tokens, _SMALLEST_WINDOW), self._window(self._size)]))
        if refusals > MOST_REFUSALS or window <= 0:
            return None
        return Pressure(max(tokens, window + 1), self._limit(window) or window, window, refusals)

    def lesson(self, refusal: Refusal, pressure: Pressure) -> int | None:
        """The window to remember after a rejection. If the error gave no number, trust the model table instead."""
        return None if refusal.window is None and self._listed else pressure.window

    @property
    def _size(self) -> Size:
        return credible_size(self._state.size)

    def _window(self, size: Size) -> int | None:
        """The smallest known window. A learned one is ignored if `Limits.context` is larger."""
        if not (size.window or self._stated):
            return self._listed
        wanted = self._state.started.limits.context or 0
        learned = [window for window in (size.window, self._stated) if window and window >= wanted]
        return min(filter(None, [*learned, self._listed]), default=None)

    def _limit(self, window: int | None) -> int | None:
        near = window and int(max(_EARLIEST * window, min(_LATEST * window, window - self._fixed["max_tokens"])))
        wanted = self._state.started.limits.context
        return min(near, wanted) if near and wanted else near or wanted

    def _tokens(self, messages: list[Json]) -> int:
        if self._size.tokens:
            return self._size.tokens + estimate(_read_from(end_of_last_reply(messages), messages))
        return self.head(messages) + estimate_read(messages, code_calls_in(messages))


def _read_from(start: int, messages: list[Json]) -> list[Json]:
    """What the model will read of the messages from `start` on."""
    return as_read(messages[start:], code_calls_in(messages[max(start - 1, 0) :]))


def _referred_to(messages: list[Json]) -> Iterator[str]:
    for _, block in walk(messages):
        match block:
            case {"type": "tool_reference", "tool_name": str(name)}:
                yield name
            case {"type": "tool_addition", "tool": {"type": "tool_reference", "name": str(name)}}:
                yield name


def server_edits(fixed: Json) -> list[Json]:
    match fixed.get("context_management"):
        case {"edits": list(edits)}:
            return [edit for edit in edits if isinstance(edit, dict)]
    return []


def compacts(edit: Json) -> bool:
    return str(edit.get("type")).startswith("compact_")


def server_compacts(fixed: Json) -> bool:
    return "context_management" in fixed and any(map(compacts, server_edits(fixed)))
