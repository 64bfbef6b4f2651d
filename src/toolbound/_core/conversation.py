"""A conversation as the gate sees it: a tree of runs, and the marks that they have left.

A mark is a fact that makes a later write doubtful, in whichever run or branch that comes. Entries add and remove
marks. A journal keeps them in a table and reads only those that bear on one write; without a journal, the runs of a
conversation share one `Conversation`.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import dropwhile
from typing import Literal, NamedTuple, TypeAlias

from toolbound._core.blocks import WEB_RESULTS, connector_tool
from toolbound._core.entries import (
    CallFinished,
    Decided,
    Doubts,
    Ended,
    Entry,
    HandedOut,
    LateResultsRead,
    MovedToEnd,
    Overtaken,
    Replied,
    Settled,
    Shown,
    Started,
    WriteId,
    WriteStarted,
    shown_as,
)
from toolbound._core.state import State
from toolbound._core.values import Call, Json

# What a mark says, and what its subject is:
#   "writing"    a write has started and has no result yet      the tool's name
#   "unknown"    a write ended unknown                          the tool's name
#   "written"    a write was made, or may have been             one of its fingerprints
#   "untrusted"  the model has read untrusted content           nothing
#   "waiting"    a call waits, and the conversation went on     one of its fingerprints
#   "shown"      a run has seen a waiting run's finished write  one of its fingerprints
#   "settled"    a write that was shown as unknown was made     one of its fingerprints
Kind: TypeAlias = Literal["writing", "unknown", "written", "untrusted", "waiting", "shown", "settled"]

_BY_FINGERPRINT: tuple[Kind, ...] = ("written", "waiting", "shown", "settled")

# These take the place of a call's id in a mark that a run has inherited. An imported mark comes from the messages that
# the run was given, and journals store its id. An unseen mark comes from a run that the conversation has passed.
IMPORTED, _UNSEEN = "", "unseen"


class Mark(NamedTuple):
    kind: Kind
    subject: str = ""


class Change(NamedTuple):
    """A change to a mark.

    "add" and "remove" apply to the mark of one call. "lose" turns that call's "writing" mark into "unknown", if it is
    still there. "approve" removes all of a tool's "unknown" marks, and the "writing" marks of abandoned runs.
    """

    action: Literal["add", "remove", "lose", "approve"]
    mark: Mark
    call_id: str = ""


class Link(NamedTuple):
    """A run in the tree. An `abandoned` run has no process that could still record the result of its write."""

    parent: int | None
    answered: bool = False
    abandoned: bool = False


def changes_from(state: State, entry: Entry) -> Iterator[Change]:
    """The changes that an entry makes to the marks. `state` is the state before the entry."""
    state, entry = state.opened(entry)
    calls = state.calls
    match entry:
        case Started(doubts=doubts):
            yield from (Change("add", mark, IMPORTED) for mark in _marks_for(doubts))
            yield from _changes_from_seeing(entry.footing.shown)
        case MovedToEnd():
            # The run gets another history. Its answer can no longer tell the user what only the old one showed.
            yield from (change._replace(action="remove") for change in _changes_from_seeing(state.shown))
            yield from _changes_from_seeing(entry.footing.shown)
        case LateResultsRead():
            yield from _changes_from_seeing(entry.shown)
        case Overtaken():
            for call_id, fingerprints in entry.waiting.items():
                yield from (Change("add", Mark("waiting", fingerprint), call_id) for fingerprint in fingerprints)
            yield from _changes_from_reading(state, calls.of_last_reply)
        case HandedOut(call_id, fingerprints):
            # An external call gets no "writing" mark. It is normal that no process holds its run, so that must not look
            # like a crash.
            yield from (Change("add", Mark("written", fingerprint), call_id) for fingerprint in fingerprints)
        case Settled(call_id):
            yield Change("remove", Mark("unknown", calls[call_id].name), call_id)
            for each in calls.writes[call_id]:
                yield Change("add" if entry.happened else "remove", Mark("written", each), call_id)
                if entry.happened and calls.is_in_history(call_id):
                    yield Change("add", Mark("settled", each), call_id)
            yield from _changes_from_reading(state, [calls[call_id]])
        case Replied() if any(_brings_untrusted(state, block) for block in entry.content):
            yield Change("add", Mark("untrusted"))
        case WriteStarted(call_id, fingerprints):
            yield Change("add", Mark("writing", calls[call_id].name), call_id)
            yield from (Change("add", Mark("written", fingerprint), call_id) for fingerprint in fingerprints)
        case CallFinished():
            yield from _changes_from_result(state, entry)
        # An approval clears an unknown outcome only if the approver was told about that outcome.
        case Decided(approved=True) if calls.doubt_shown(entry) == "earlier_unknown":
            yield Change("approve", Mark("writing", calls[entry.call_id].name))


def _marks_for(doubts: Doubts) -> Iterator[Mark]:
    yield from (Mark("unknown", name) for name in doubts.unknown)
    yield from (Mark("written", fingerprint) for fingerprint in doubts.writes)
    if doubts.untrusted:
        yield Mark("untrusted")


def _changes_from_seeing(shown: Iterable[Shown]) -> Iterator[Change]:
    return (Change("add", Mark("shown", each), name) for name, prints in shown for each in prints)


def _changes_from_reading(state: State, calls: Iterable[Call | CallFinished]) -> Iterator[Change]:
    ran = (state.calls[call.id if isinstance(call, Call) else call.call_id] for call in calls if call.attempts)
    if any(state.settings.is_untrusted(call.name) for call in ran):
        yield Change("add", Mark("untrusted"))


def _brings_untrusted(state: State, block: Json) -> bool:
    if block["type"] == "mcp_tool_use":
        return state.settings.is_untrusted(connector_tool(block.get("server_name")))
    return block["type"] in WEB_RESULTS


def _changes_from_result(state: State, entry: CallFinished) -> Iterator[Change]:
    calls, call_id = state.calls, entry.call_id
    yield from (Change("remove", Mark("waiting", each), call_id) for each in state.top.overtaken_calls.get(call_id, ()))
    if call_id in calls.writes:
        name, is_unknown = calls[call_id].name, entry.outcome == "unknown"
        if call_id not in calls.handed_out:
            yield Change("lose" if is_unknown else "remove", Mark("writing", name), call_id)
        elif is_unknown:
            yield Change("add", Mark("unknown", name), call_id)
        if entry.outcome not in ("ok", "unknown") and not entry.partial:
            yield from (Change("remove", Mark("written", each), call_id) for each in calls.writes[call_id])
    # The model reads a round's results only after the last call has finished.
    if len(calls.open) == 1 or call_id in calls.late:
        yield from _changes_from_reading(state, [entry if call.id == call_id else call for call in calls.of_last_reply])


def marks_bearing_on(tool: str, fingerprints: Iterable[str]) -> list[Mark]:
    """The marks that `Conversation.doubt` needs in order to judge this write."""
    repeats = (Mark(kind, fingerprint) for fingerprint in fingerprints for kind in _BY_FINGERPRINT)
    return [Mark("unknown", tool), Mark("writing", tool), Mark("untrusted"), *repeats]


@dataclass
class Conversation:
    """The runs and marks of one conversation.

    `runs` is keyed by run number. `marks` maps each mark to the (run number, call id) pairs that set it.
    """

    runs: dict[int, Link] = field(default_factory=dict)
    marks: dict[Mark, set[WriteId]] = field(default_factory=dict)

    @classmethod
    def leading_to(cls, last: State) -> "Conversation":
        """Build the conversation from `last` and its ancestors, without the other branches."""
        return cls.of(last.ancestry())

    @classmethod
    def of(cls, runs: Iterable[State]) -> "Conversation":
        conversation = cls()
        for run in runs:
            for state, entry in run.replay():
                # A move replaces the history, and with it what the run had inherited.
                if isinstance(entry, Started | MovedToEnd) and entry.footing is run.inherited:
                    conversation.inherit(run.position.number, run.inherited.unseen)
                elif isinstance(entry, LateResultsRead):
                    conversation.inherit(run.position.number, entry.unseen)
                conversation.apply(state, entry)
            conversation.runs[run.position.number] = conversation.runs[run.position.number]._replace(abandoned=True)
        return conversation

    def inherit(self, run: int, doubts: Doubts) -> None:
        """Give a run the doubts of a passed run, which is not among `runs`."""
        for mark in _marks_for(doubts):
            origins = [write for tool, write in doubts.origins if mark == Mark("unknown", tool)]
            self.marks.setdefault(mark, set()).update(origins or [(run, _UNSEEN)])

    def apply(self, state: State, entry: Entry) -> None:
        """Update the runs and marks for one entry. `state` is the run's state before the entry."""
        _, number, parent = state.position
        if isinstance(entry, Started | Ended):
            answered = isinstance(entry, Ended) and entry.status == "answered"
            self.runs[number] = Link(parent.position.number if parent else None, answered)
        # The "unknown" mark may come from a copy of a run that was made before the write was settled.
        footing = (
            entry.footing
            if isinstance(entry, Started | MovedToEnd)
            else entry
            if isinstance(entry, LateResultsRead)
            else None
        )
        for mark, left in self.marks.items() if footing and footing.settled else ():
            left.difference_update(footing.settled if footing and mark.kind == "unknown" else ())
        for action, mark, call_id in changes_from(state, entry):
            left, unknown = self.marks.setdefault(mark, set()), Mark("unknown", mark.subject)
            if action == "add":
                left.add((number, call_id))
            elif action == "approve":
                self.marks.pop(unknown, None)
                left -= {write for write in left if self.runs[write[0]].abandoned}
            elif (number, call_id) in left:
                left.remove((number, call_id))
                if action == "lose":
                    self.marks.setdefault(unknown, set()).add((number, call_id))

    def bearing_on(self, tool: str, fingerprints: Iterable[str]) -> "Conversation":
        """A copy of the parts that `doubt` needs for this write."""
        marks = {mark: set(left) for mark in marks_bearing_on(tool, fingerprints) if (left := self.marks.get(mark))}
        return Conversation(dict(self.runs) if marks else {}, marks)

    def doubt(self, run: int, tool: str, fingerprints: Collection[str]) -> str | None:
        """The most serious reason to doubt a write by this run, or None."""
        if self._is_unknown(tool):
            return "earlier_unknown"
        if self.repeated_by(run, fingerprints):
            return "repeated_write"
        return "untrusted_content" if self.marks.get(Mark("untrusted")) else None

    def repeated_by(self, run: int, fingerprints: Collection[str]) -> set[WriteId]:
        """The writes with one of these fingerprints that the user has not been told of on this run's branch."""
        if not any(self.marks.get(Mark("written", each)) for each in fingerprints):
            return set()
        return self._untold(fingerprints, self._told_in(run), asking=run)

    def _untold(self, fingerprints: Collection[str], told: set[int], asking: int | None = None) -> set[WriteId]:
        """The writes with one of these fingerprints that none of the `told` runs has made or was shown.

        The run that is `asking` may never repeat its own writes, even if a later turn has told the user of them.
        """

        def writes_marked(kind: Kind) -> set[WriteId]:
            return {write for each in fingerprints for write in self.marks.get(Mark(kind, each), ())}

        writes, shown = writes_marked("written"), {name for by, name in writes_marked("shown") if by in told}
        shown_made = {write for write in writes if shown_as(*write, made=True) in shown}
        heard_of = shown_made | {write for write in writes if shown_as(*write) in shown}
        untold = {(by, id) for by, id in writes if by not in told and (by == asking or (by, id) not in heard_of)}
        # These were settled as made, but the user last heard of them as unknown.
        return untold | ((writes_marked("settled") & writes) - shown_made)

    def is_waiting(self, fingerprints: Iterable[str], but_in: int | None = None) -> bool:
        return any(self._runs_behind(Mark("waiting", each)) - {but_in} for each in fingerprints)

    def doubts_after(self, run: int) -> Doubts:
        """The doubts to pass on to a run that continues this one but is stored somewhere else."""
        told = self._told_in(run)
        tools = {mark.subject for mark in self.marks if mark.kind in ("unknown", "writing")}
        untold = (mark.subject for mark in self.marks if mark.kind == "written" and self._untold([mark.subject], told))
        untrusted = bool(self.marks.get(Mark("untrusted")))
        return Doubts(tuple(sorted(filter(self._is_unknown, tools))), untrusted, tuple(sorted(untold)))

    def _runs_behind(self, mark: Mark) -> set[int]:
        return {run for run, _ in self.marks.get(mark, ())}

    def _is_unknown(self, tool: str) -> bool:
        cut_off = (self.runs[run].abandoned for run in self._runs_behind(Mark("writing", tool)))
        return bool(self.marks.get(Mark("unknown", tool))) or any(cut_off)

    def _told_in(self, run: int) -> set[int]:
        """The runs whose writes the user was told of: the last answered run on this branch, and its ancestors."""
        return set(dropwhile(lambda number: not self.runs[number].answered, self.line_of(run)))

    def line_of(self, run: int) -> Iterator[int]:
        """The number of the run, then those of its parent, its grandparent, and so on."""
        number: int | None = run
        while number is not None and (link := self.runs.get(number)):
            yield number
            number = link.parent


def doubts_left_by(run: State) -> Doubts:
    """The doubts that one run and its sub-agents leave, for a run of the same journal that does not descend from it."""
    conversation = Conversation.of([run])
    doubts = conversation.doubts_after(run.position.number)
    marks = (Mark(kind, tool) for tool in doubts.unknown for kind in ("unknown", "writing"))
    origins = ((mark.subject, write) for mark in marks for write in conversation.marks.get(mark, ()))
    return replace(doubts, origins=tuple(sorted(origins)))
