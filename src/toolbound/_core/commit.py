"""What one entry changes besides its run: ledger, inbox, caps and notices. A store keeps all of that, or none."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from toolbound._core.blocks import WEB_RESULTS, connector_tool
from toolbound._core.charges import Charge
from toolbound._core.decisions import prints_of_open
from toolbound._core.entries import (
    Asked,
    BackedUp,
    CallFinished,
    Cut,
    Decided,
    Deferred,
    Doubts,
    Entry,
    HandedOut,
    Held,
    Inherited,
    Joined,
    LateResultsRead,
    MovedToEnd,
    Overtaken,
    Policy,
    Replied,
    Resumed,
    Settled,
    Shown,
    Started,
    WriteStarted,
)
from toolbound._core.inbox import InboxItem, LateResult, late_result, shown_by
from toolbound._core.ledger import Ledger, Lookup, Row, import_
from toolbound._core.notices import NoticeChanges, notice_changes
from toolbound._core.state import State
from toolbound._core.values import Call, Json


@dataclass(slots=True)
class Commit:
    """One step of a run, ready to store.

    Attributes:
        removed: The ledger's rows that go. Then those of `adds` come.
        approves: A call that was approved by someone who was told of its tool's unknown writes.
        late: A late result for the inbox.
        read: The numbers of the inbox's items that the run takes. It fails if another run has taken one.
        charged: What it adds to caps. `given_back` is what it takes off them.
        cut: The id of a call whose result was cut, and its whole.
        can_be_got_again: It need not be flushed. If a power cut loses a reply or a read's result, we ask again.
    """

    entry: Entry
    removed: list[Row] = field(default_factory=list)
    added: list[Row] = field(default_factory=list)
    approves: Lookup | None = None
    late: LateResult | None = None
    read: tuple[int, ...] = ()
    charged: tuple[Charge, ...] = ()
    given_back: tuple[Charge, ...] = ()
    cut: tuple[str, Cut] | None = None
    notices: NoticeChanges = field(default_factory=dict)
    can_be_got_again: bool = False

    @property
    def is_shared(self) -> bool:
        """Whether it changes anything that the conversation's other runs read."""
        return bool(self.removed or self.added or self.approves or self.late or self.read)

    def adds(self, ledger_for: Callable[[Lookup], Ledger]) -> list[Row]:
        """The rows to add. `ledger_for` reads the ledger, in the transaction that stores them."""
        if not (call := self.approves):
            return self.added
        return [*self.added, *(Row("approved", call.tool, *write) for write in ledger_for(call).unknown_for(call))]


def commit_of(top: State, stored: Entry) -> Commit:
    """`top` is the top-level run before the entry."""
    state, entry = top.opened(stored)
    commit = Commit(stored, late=late_result(state, entry), notices=notice_changes(state, entry))
    number, calls = state.position.number, state.calls
    if isinstance(entry, CallFinished | Settled) and entry.cut:
        commit.cut = entry.call_id, entry.cut
    match entry:
        case Replied():
            if any(_is_untrusted(state, block) for block in entry.content):
                commit.added.append(Row("untrusted", run=number))
            commit.can_be_got_again = True
        case CallFinished():
            _finishing(commit, state, entry)
        case Started():
            commit.added += import_(entry.doubts, number, entry.policy)
            commit.added += _inheriting(number, entry.footing)
            commit.added += [Row("untrusted", run=number)] * entry.untrusted
        case MovedToEnd():
            # The run gets another history. Its answer can no longer tell the user what only the old one showed.
            commit.removed += _seeing(number, state.shown)
            commit.added += _inheriting(number, entry.footing)
        case Resumed() if not state.is_sub_agent:
            commit.added += (Row("changed", name) for name in changed_tools(state.settings.policy, entry.policy))
        case LateResultsRead():
            commit.added += _seeing(number, entry.shown)
            commit.read = entry.letters
        case Joined():
            commit.read = (entry.letter,)
        case BackedUp():
            # The original journal may have given these writes to a client since.
            out = (call.id for call in top.pending if call.id in top.calls_with(call.id).writes)
            commit.added += (Row("taken", "", number, call_id) for call_id in out)
        case Overtaken():
            commit.added += _waiting(state, entry)
        case Held() | Deferred():
            commit.added += _open(state, entry.call_id, entry.fingerprints)
        case Decided(approved=True):
            commit.added += _open(state, entry.call_id, calls.prints_of_edit(entry))
            # An approval clears an unknown outcome only if the approver was told about that outcome.
            if "earlier_unknown" in calls.reasons_shown(entry):
                commit.approves = Lookup(number, calls[entry.call_id].name, top.settings.policy)
            if entry.remember:
                commit.added.append(Row("waived", calls[entry.call_id].name, number, entry.call_id))
        case WriteStarted() | HandedOut() if entry.fingerprints:
            _starting(commit, state, entry)
        case Asked() if entry.call_id in calls.writes:
            write, prints = (number, entry.call_id), calls.writes[entry.call_id]
            commit.removed += (
                Row("writing", calls[entry.call_id].name, *write),
                *(Row("written", p, *write) for p in prints),
            )
            commit.added += _open(state, entry.call_id, prints)
            commit.given_back = calls.charges[entry.call_id]
        case Settled():
            _settling(commit, state, entry)
    return commit


def changed_tools(before: Policy, after: Policy) -> tuple[str, ...]:
    is_same = before.tools == after.tools and before.inner_writes == after.inner_writes
    return () if is_same else tuple(sorted(before.writes ^ after.writes))


def _inheriting(run: int, inherited: Inherited) -> list[Row]:
    return [*_seeing(run, inherited.shown), *(Row("changed", name) for name in inherited.changed_tools)]


def _seeing(run: int, shown: Iterable[Shown]) -> Iterator[Row]:
    return (Row("shown", each, run, name) for name, prints in shown for each in prints)


def _waiting(state: State, entry: Overtaken) -> Iterator[Row]:
    for call_id, prints in entry.waiting.items():
        yield Row("tool", state.call(call_id).name)
        yield from (Row("waiting", each, state.position.number, call_id) for each in prints)
    yield from _reading(state, state.calls.of_last_reply)


def _open(state: State, call_id: str, prints: tuple[str, ...]) -> list[Row]:
    rows = [Row("open", each, state.position.number, call_id) for each in prints]
    return [*rows, Row("tool", state.calls[call_id].name)] if rows else []


def _starting(commit: Commit, state: State, entry: WriteStarted | HandedOut) -> None:
    write, tool = (state.position.number, entry.call_id), state.calls[entry.call_id].name
    # It is normal that no process holds the run of an external call, so that must not look like a crash.
    commit.added += Row("writing" if isinstance(entry, WriteStarted) else "out", tool, *write), Row("tool", tool)
    commit.added += (Row("written", each, *write) for each in entry.fingerprints)
    commit.removed += (Row("open", each, *write) for each in state.calls.known.get(entry.call_id, ()))
    commit.charged = entry.charges
    if entry.call_id in state.calls.writes:
        commit.removed.append(Row("approved", tool, *write))


def _finishing(commit: Commit, state: State, entry: CallFinished) -> None:
    calls, call = state.calls, state.calls[entry.call_id]
    write = state.position.number, call.id
    for each in state.top.overtaken_calls.get(call.id, ()):
        commit.removed.append(Row("waiting", each, *write))
    for each in calls.known.get(call.id, ()):
        commit.removed.append(Row("open", each, *write))
    commit.can_be_got_again = call.id not in calls.writes and call.id not in calls.begun
    if call.id in calls.begun and entry.outcome == "unknown":
        prints, commit.charged = calls.begun[call.id]
        commit.added += Row("unknown", call.name, *write), *(Row("written", each, *write) for each in prints)
    if call.id in calls.writes:
        commit.removed.append(Row("out" if call.id in calls.handed_out else "writing", call.name, *write))
        if entry.outcome == "unknown":
            commit.added.append(Row("unknown", call.name, *write))
        elif entry.outcome != "ok" and not entry.partial:
            commit.removed += (Row("written", each, *write) for each in calls.writes[call.id])
            commit.given_back = calls.charges[call.id]
    is_untrusted = bool(entry.attempts) and state.settings.is_untrusted_result(call, entry.result)
    # The model reads a round's results only after the last call has finished.
    if len(calls.open) == 1 or call.id in calls.late:
        if is_untrusted or _reading(state, calls.of_last_reply):
            commit.added.append(Row("untrusted", run=state.position.number))
            commit.removed.append(Row("unread", run=state.position.number))
    elif is_untrusted:
        commit.added.append(Row("unread", run=state.position.number))


def _settling(commit: Commit, state: State, entry: Settled) -> None:
    call = state.calls[entry.call_id]
    write, prints = (state.position.number, call.id), state.calls.writes[call.id]
    commit.removed.append(Row("unknown", call.name, *write))
    (commit.added if entry.happened else commit.removed).extend(Row("written", each, *write) for each in prints)
    if not entry.happened:
        commit.given_back = state.calls.charges[call.id]
    elif entry.corrects:
        commit.charged = state.calls.charges[call.id]
    if entry.happened and state.calls.is_in_history(call.id):
        commit.added += (Row("settled", each, *write) for each in prints)
    commit.added += _reading(state, [replace(call, result=entry.result)])


def _reading(state: State, calls: Iterable[Call]) -> list[Row]:
    is_untrusted = any(map(state.settings.has_untrusted_result, calls))
    return [Row("untrusted", run=state.position.number)] if is_untrusted else []


def _is_untrusted(state: State, block: Json) -> bool:
    if block["type"] == "mcp_tool_use":
        return state.settings.is_untrusted(connector_tool(block.get("server_name")))
    return block["type"] in WEB_RESULTS


class Snapshot(NamedTuple):
    """What a run's conversation holds besides its runs: the ledger, and the late results that nobody has read."""

    ledger: Ledger
    late: list[InboxItem]


class Handover(NamedTuple):
    """What a run needs, besides the history, that goes on from another in a different store.

    Attributes:
        late: The late results that it reads first.
        doubts: The ledger's export.
        lasting: The part of `doubts` that belongs in the run's messages for good. That leaves out what later turns have
            done, and the calls that are held for a reason that nothing lifts, which would be held anywhere.
    """

    late: list[InboxItem]
    doubts: Doubts
    lasting: Doubts


def hand_over(state: State, snapshot: Snapshot) -> Handover:
    """In this store, the next run would first close or overtake this one. What that would add is included."""
    number, is_waiting = state.position.number, state.ended.status == "waiting"
    earlier = snapshot.ledger.before_sequel(number)
    late = [] if earlier or state.is_sub_agent else snapshot.late
    shown = (*shown_by(late), *(state.writes_seen if is_waiting else ()))
    out = (call for run, call in state.every_call() if call.outcome == "pending" and call.id in run.calls.writes)
    closing = Doubts(
        unknown=() if is_waiting else tuple(sorted({call.name for call in out})),
        untrusted=any(_reading(run, run.calls.of_last_reply) for run in state.family),
        restored=state.top.restored and state.top.ended.status != "answered",
    )
    open_calls = ((run, call) for run, call in state.every_call() if is_waiting and call.outcome == "pending")
    to_come = [call for run, call in open_calls if run.settings.facts(call).is_write]

    def export(ledger: Ledger, calls: list[Call]) -> Doubts:
        prints = tuple(each for call in calls for each in prints_of_open(state, call))
        own = Doubts(elsewhere=prints, tools=tuple(call.name for call in calls))
        return ledger.export(number, is_waiting=is_waiting, shown=shown) | closing | own

    unheld = [call for call in to_come if call.reason != "approval_required"]
    return Handover(late, export(snapshot.ledger, to_come), export(earlier or snapshot.ledger, unheld))
