"""Notices that a conversation has lost its cache although it had not expired, and logs what changed."""

import time
from collections import OrderedDict
from itertools import takewhile
from typing import NamedTuple

from toolbound._core.entries import Adjusted, MovedToEnd, Replied, Retooled, Rewritten
from toolbound._core.state import State
from toolbound._core.text import shorten
from toolbound._core.values import Json
from toolbound._model.markers import unmarked
from toolbound._runtime import log

# The cache lasts five minutes. The rest is for the time that a request takes to arrive.
_SURELY_ALIVE_SECONDS = 270
_FEWEST_TOKENS = 256
_MOST_RUNS = 1_024
_SETTINGS = ("thinking", "output_config", "speed")
_NOTHING = "nothing, so the endpoint dropped it"
_NOT_KNOWN = "perhaps a tool's definition or thinking, since another agent or process sent the last request"


class Setup(NamedTuple):
    """The agent's part of what the cache depends on."""

    model: str
    tools: dict[str, Json]
    settings: Json

    @classmethod
    def of(cls, fixed: Json) -> "Setup":
        tools = {str(tool.get("name")): tool for tool in fixed.get("tools", ()) if not tool.get("defer_loading")}
        return cls(fixed["model"], tools, {field: fixed.get(field) for field in _SETTINGS})


class _Sent(NamedTuple):
    """A request that left something in the cache. It holds no text of the conversation, which may be erased.

    Attributes:
        setup: None if another agent or process sent it.
        logged: The changes that the conversation already has a record of.
    """

    at: float
    round: int
    cached: int
    model: str
    setup: Setup | None = None
    choice: Json | None = None
    loaded: tuple[str, ...] = ()
    logged: frozenset[str] = frozenset()


class CacheWatch:
    """Remembers the last request of an agent's recent runs."""

    def __init__(self) -> None:
        self._sent: OrderedDict[tuple[str, str], _Sent] = OrderedDict()

    def replied(self, state: State, setup: Setup, choice: Json | None, reply: Replied) -> None:
        """Look at a reply that is not yet recorded."""
        at, read = time.time() - reply.seconds, reply.usage.cache_read_input_tokens
        earlier = state if state.replies.last else state.position.parent
        before = earlier and self._last_of(earlier)
        logged = before.logged if before else frozenset()
        if earlier and before and before.cached - read >= _FEWEST_TOKENS and at - before.at < _SURELY_ALIVE_SECONDS:
            expected = _expected(state, before, choice)
            changes = _changes(state, earlier, before, setup)
            changed = ", ".join([*changes, *expected]) or (_NOTHING if before.setup else _NOT_KNOWN)
            # Some models drop the thinking of earlier turns, and so lose a little of the cache at each new prompt.
            if changed not in logged and (changes or expected or read < before.cached / 2):
                log.log_lost_cache(state, changed, before.cached - read, is_expected=bool(expected and not changes))
                logged |= {changed}
        if cached := _cached(reply):
            sent = _Sent(at, state.replies.rounds + 1, cached, setup.model, setup, choice, state.offered, logged)
            self._sent.pop((state.id, state.call_id), None)
            self._sent[state.id, state.call_id] = sent
            if len(self._sent) > _MOST_RUNS:
                self._sent.popitem(last=False)

    def _last_of(self, run: State) -> _Sent | None:
        if not (reply := run.replies.last):
            return None
        sent = self._sent.get((run.id, run.call_id))
        if sent and sent.round == run.replies.rounds:
            return sent
        # The run's start is the earliest that its last request can have been sent.
        cached = _cached(reply)
        return _Sent(run.position.began, run.replies.rounds, cached, run.settings.policy.model) if cached else None


def _cached(reply: Replied) -> int:
    # A reply has a `size` if its usage counts the same tokens several times.
    return (
        0 if reply.size is not None else reply.usage.cache_read_input_tokens + reply.usage.cache_creation_input_tokens
    )


def _expected(state: State, before: _Sent, choice: Json | None) -> list[str]:
    """The changes that the loop has made since the last reply, each for a good reason."""
    found = []
    for entry in takewhile(lambda entry: not isinstance(entry, Replied), reversed(state.entries)):
        if isinstance(entry, Retooled):
            found.append("tools were loaded")
        elif isinstance(entry, Rewritten) and entry.how != "postponed":
            found.append("the history was compacted" if entry.is_compaction else "the history was rewritten")
        elif isinstance(entry, MovedToEnd) or (isinstance(entry, Adjusted) and entry.what == "thinking"):
            found.append("the history was rewritten")
    if state.settings.given_up and before.model != state.settings.policy.model:
        found.append("a fallback model took over")
    if before.setup and (before.choice or {"type": "auto"}) != (choice or {"type": "auto"}):
        found.append("tool_choice")
    return sorted(set(found))


def _changes(state: State, earlier: State, before: _Sent, setup: Setup) -> list[str]:
    """The changes that the application has made."""
    changes = []
    if before.model != setup.model and not state.settings.given_up:
        changes.append("model")
    if before.setup:
        old, new = before.setup.tools, setup.tools
        names = {name for name in old.keys() | new.keys() if old.get(name) != new.get(name)}
        # What the loop has loaded or unloaded is not the application's change.
        names -= {*state.offered, *before.loaded}
    else:
        names = earlier.settings.policy.tools.keys() ^ state.settings.policy.tools.keys()
    if names:
        changes.append(f"tools ({shorten(', '.join(sorted(names)), 200)})")
    elif list(earlier.settings.policy.tools) != list(state.settings.policy.tools):
        changes.append("the order of the tools")
    if unmarked(earlier.settings.system) != unmarked(state.settings.system):
        changes.append("system")
    if before.setup and before.model == setup.model:
        changes += [field for field in _SETTINGS if before.setup.settings[field] != setup.settings[field]]
    return changes
