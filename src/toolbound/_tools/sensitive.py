"""The secrets of a conversation: the fields that its tools declare sensitive, and the values that those have held.

A value is secret in the whole conversation, even in the turns before the call that showed it to be one. So a journal
searches each entry as it stores it, and keeps what it finds. Whoever shows a run then needs no other run.
"""

import threading
from collections.abc import Iterable, Iterator, Mapping
from itertools import takewhile
from typing import Any, NamedTuple

from toolbound._core.blocks import blocks_in
from toolbound._core.entries import (
    Answered,
    CallFinished,
    Decided,
    Entry,
    HandedOut,
    Held,
    Inside,
    LateResultsRead,
    MovedToEnd,
    Replied,
    Resumed,
    Settled,
    Started,
    ToolFacts,
)
from toolbound._core.state import State
from toolbound._core.values import Json
from toolbound._tools.known_secrets import KnownSecrets
from toolbound._tools.redaction import hidden_values
from toolbound._tools.secret_patterns import Span
from toolbound.history._repairs.doubts import edits_in

# A tool's name, and one of its sensitive fields.
Declared = tuple[str, str]


class Revealed(NamedTuple):
    """What a search has found. `searched` are the fields for which it went through the whole conversation."""

    values: frozenset[str] = frozenset()
    fields: frozenset[Declared] = frozenset()
    searched: frozenset[Declared] = frozenset()


class SharedSecrets(KnownSecrets):
    """`KnownSecrets` for several threads."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        super().__init__()

    def add(self, secrets: Iterable[str]) -> None:
        with self.lock:
            super().add(secrets)

    def spans(self, text: str) -> Iterator[Span]:
        with self.lock:
            return iter(list(super().spans(text)))

    def within(self, text: str, since: int = 0) -> set[str]:
        with self.lock:
            return super().within(text, since)


class Secrets:
    """It only grows. The runs of a conversation share it, across threads, as their `position.secrets`.

    `is_stored` says that a journal searches every entry. Otherwise an entry is searched only when it must be shown.
    """

    def __init__(self, *, is_stored: bool = False) -> None:
        self.is_stored = is_stored
        self._values: list[str] = []
        self._fields: set[Declared] = set()
        self._searched: set[Declared] = set()
        # What was read from the journal. The rest may come from a step that then failed to be stored.
        self._kept: set[str | Declared] = set()
        # Without a journal: how many entries of each run have been searched.
        self._progress: dict[int, int] = {}
        # The matcher is made at its first use, and has this many of the values.
        self._matcher: list[SharedSecrets] = []
        self._matched = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_matcher": [], "_matched": 0}

    @property
    def known(self) -> KnownSecrets:
        """A matcher for all the values so far."""
        if not self._matcher:
            # If two threads come here at once, both go on with the first.
            self._matcher.append(SharedSecrets())
        matcher = self._matcher[0]
        if self._matched < len(self._values):
            with matcher.lock:
                matcher.add(news := self._values[self._matched :])
                self._matched += len(news)
        return matcher

    @property
    def is_empty(self) -> bool:
        return not self._values

    def add(self, found: Revealed) -> None:
        self._values.extend(found.values)
        self._fields.update(found.fields)

    def fields_of(self, run: State | None, tool: str) -> set[str]:
        """The fields to mask in a call of this tool. An unknown name gets them all, since it may be a misspelling."""
        declared = self._fields.copy()
        if run and (facts := run.settings.known_tools.get(tool)):
            return {*facts.sensitive, *(field for name, field in declared if name == tool)}
        inherited = run.started.inherited_sensitive if run else ()
        return {*inherited, *(field for _, field in declared)}

    # With a journal

    def keep(self, found: Revealed) -> None:
        """Add what was read from the journal."""
        self.add(found)
        self._kept.update(found.values, found.fields)
        self._searched.update(found.searched)

    def search(self, top: State, stored: Entry) -> Revealed:
        """Learn from an entry that is about to be applied to a run. Returns what the journal must store with it."""
        run, entry = top.opened(stored)
        fields = _declared_by(stored)
        self._fields.update(fields)
        values = set(self._values_in(run, entry))
        if isinstance(entry, Resumed) and fields - _declared(run.settings.known_tools):
            values.update(self._values_of(_line_of(top)))
        return self._unless_kept(Revealed(frozenset(values), fields))

    def needs_whole_search(self, started: Started) -> bool:
        """Whether a field has been declared since the conversation's earlier entries were searched."""
        return not self._searched.issuperset(self._fields | _declared_by(started))

    def search_whole(self, runs: list[State]) -> Revealed:
        """Like `search`, for all the entries of a conversation's runs."""
        self._fields.update(*(_declared_by(entry) for run in runs for entry in run.entries))
        fields = frozenset(self._fields)
        return self._unless_kept(Revealed(frozenset(self._values_of(runs)), fields, fields))

    def _unless_kept(self, found: Revealed) -> Revealed:
        self.add(news := Revealed(found.values - self._kept, found.fields - self._kept, found.searched))
        return news

    # Without a journal

    def apart(self) -> "Secrets":
        """The secrets of a run in memory that continues one with these. A journal's own must stay as they are."""
        if not self.is_stored:
            return self
        copy = Secrets()
        copy.add(Revealed(frozenset(self._values), frozenset(self._fields)))
        return copy

    def catch_up(self, top: State) -> None:
        """Search the entries that are new since the last time, in a run and in those before it."""
        if self.is_stored:
            return
        runs = list(takewhile(self._unsearched, _line_of(top)))
        fields = {field for run in runs for entry in self._unsearched(run) for field in _declared_by(entry)}
        if fields - self._fields:
            self._fields.update(fields)
            self._progress, runs = {}, list(_line_of(top))
        for run in runs:
            done = self._progress.get(run.position.number, 0)
            entries = run.entries[done:]
            self._values.extend({value for entry in entries for value in self._values_in(*run.opened(entry))})
            self._progress[run.position.number] = done + len(entries)

    def _unsearched(self, run: State) -> list[Entry]:
        return run.entries[self._progress.get(run.position.number, 0) :]

    # Searching

    def _values_of(self, runs: Iterable[State]) -> Iterator[str]:
        return (value for run in runs for entry in run.entries for value in self._values_in(*run.opened(entry)))

    def _values_in(self, run: State, entry: Entry) -> Iterable[str]:
        match entry:
            case Started() | MovedToEnd():
                spelt_out = [part for part in entry.messages if isinstance(part, dict)]
                carried = entry.footing.base.secrets if entry.footing.base else ()
                return [*carried, *self._values_in_history(run, [*entry.footing.inserted, *spelt_out])]
            case LateResultsRead():
                return self._values_in_history(run, entry.messages)
            case Replied():
                return self._values_in_history(run, [{"content": entry.content}])
            case Held() | HandedOut():
                shown = [entry.preview and entry.preview.values]
            case Decided():
                shown = [entry.preview and entry.preview.values, entry.edit]
            case Answered():
                shown = [entry.content]
            case CallFinished() | Settled():
                fields = self.fields_of(run, run.calls[entry.call_id].name)
                return {*entry.secrets, *hidden_values(entry.result, fields)}
            case _:
                return ()
        return hidden_values(shown, self.fields_of(run, run.calls[entry.call_id].name))

    def _values_in_history(self, run: State, messages: list[Json]) -> Iterator[str]:
        tools: dict[str, str] = {}
        for block in blocks_in(messages):
            if block["type"] == "tool_use":
                tools[block["id"]] = block["name"]
                yield from hidden_values(block["input"], self.fields_of(run, block["name"]))
            elif block["type"] == "tool_result":
                yield from hidden_values(block.get("content"), self.fields_of(run, tools.get(block["tool_use_id"], "")))
        for call_id, edit in edits_in(messages).items():
            yield from hidden_values(edit, self.fields_of(run, tools.get(call_id, "")))


def secrets_of(state: State) -> Secrets:
    """The secrets of a run's conversation, up to date. The run may be a sub-agent's."""
    secrets: Secrets = state.top.position.secrets or Secrets()
    secrets.catch_up(state.top)
    return secrets


def _line_of(run: State | None) -> Iterator[State]:
    """The run and those before it, newest first."""
    while run:
        yield run.top
        run = run.top.position.parent


def _declared_by(stored: Entry) -> frozenset[Declared]:
    entry = stored.entry if isinstance(stored, Inside) else stored
    return _declared(entry.policy.tools) if isinstance(entry, Started | Resumed) else frozenset()


def _declared(tools: Mapping[str, ToolFacts]) -> frozenset[Declared]:
    return frozenset((name, field) for name, facts in tools.items() for field in facts.sensitive)
