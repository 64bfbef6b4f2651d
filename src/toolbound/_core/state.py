"""The state of a run, built by applying its entries in order."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from decimal import Decimal
from itertools import islice
from typing import Any, NamedTuple, assert_never

from toolbound._core import money, wording
from toolbound._core.blocks import text_block
from toolbound._core.calls import Repeats
from toolbound._core.entries import (
    IMPORTED,
    Adjusted,
    Adjustment,
    Answered,
    Asked,
    BackedUp,
    CallFinished,
    ContextGiven,
    Decided,
    Deferred,
    Ended,
    Entry,
    FellBack,
    HandedOut,
    Held,
    Inherited,
    Inside,
    Instructed,
    Joined,
    LateResultsRead,
    MovedToEnd,
    Noted,
    Overtaken,
    Replied,
    Resumed,
    Retooled,
    Rewritten,
    Settled,
    Shown,
    Size,
    Started,
    Undone,
    WriteStarted,
    shown_as,
)
from toolbound._core.errors import IllegalEntry
from toolbound._core.loading import SEARCH_TOOL
from toolbound._core.order import objection
from toolbound._core.phase import Phase
from toolbound._core.replies import Replies, size_after_reply, size_after_rewrite
from toolbound._core.settings import RunSettings
from toolbound._core.sub_agents import Tree
from toolbound._core.transcript import Transcript
from toolbound._core.values import Call, Json, Usage

# In `State.crashes`, the key for a crash that came while no call was open.
NO_CALL = ""
_RUNNING = Ended("running")


class Position(NamedTuple):
    """A run's position in its conversation. Later runs have higher numbers, and `parent` is the run that it continues.

    `parent` may be missing if the run has a checkpoint, because such a run can be loaded alone. `began` is a Unix time.
    `secrets` are the conversation's `Secrets`, which the core only carries to whoever shows the run.
    """

    conversation: str
    number: int
    parent: "State | None" = None
    began: float = 0.0
    secrets: Any = None


class State(Tree):
    """The state of one run. Only applying an entry changes it, at a cost that does not grow with the length of the run.

    Attributes:
        noted: The model has been told what it needs to hear before its next reply.
        lacks_context: The user has written, and neither the application's context nor a reply has followed.
        crashes: How often a process died at the present step, by the id of the call that it was working on.
        rewrites: The rewrites of the history for the request that is still to be answered.
        was_compacted: The history was compacted in this run.
        postponed_at: The tokens of the history when its compaction was last put off, or 0.
        unread: Messages that wait for the open calls to have their results, since nothing may come in between.
        is_overtaken: The conversation has gone on without the run, which has not yet moved to its end.
        has_moved: The run has moved to the conversation's end since its last reply.
        shown: The writes in `inherited.shown`, and those in the late results that the run has read since.
        overtaken_calls: The fingerprints of the calls that were open when it was overtaken, its sub-agents' too.
        restored: The run, or an unanswered one before it, comes from a backup, so its record may lack writes.
    """

    def __init__(self, started: Started, position: Position, above: "State | None" = None, call_id: str = "") -> None:
        parent = position.parent
        super().__init__(above, call_id)
        self.started = started
        self.position = position
        self.entries: list[Entry] = [started]
        self.ended = _RUNNING
        self.settings: RunSettings = RunSettings(started, parent.settings if parent else None)
        self.transcript = Transcript(started.messages, started.footing.inserted)
        if started.untrusted:
            self.transcript.add_note(wording.OUTSIDE)
        self.replies = Replies(started.tool_choice, started.container, SEARCH_TOOL not in started.policy.tools)
        self.repeats = Repeats()
        self._inherit(started.footing)
        self.unread: list[Json] = []
        self._unread_joined = 0
        self.is_overtaken = self.has_moved = False
        self.overtaken_calls: dict[str, tuple[str, ...]] = {}
        self.rewrites: list[Rewritten] = []
        self._before_rewrites: list[tuple[Size, set[Adjustment], dict[str, Json], bool]] = []
        self.was_compacted = False
        self.postponed_at = 0
        self.noted = False
        self.lacks_context = True
        self.crashes: Counter[str] = Counter()
        self.restored = started.footing.restored or started.doubts.restored

    def _inherit(self, inherited: Inherited) -> None:
        self.inherited = inherited
        self.size = inherited.size
        self.shown = inherited.shown
        self.loaded = inherited.loaded

    @property
    def offered(self) -> tuple[str, ...]:
        return self.loaded.offered

    @property
    def id(self) -> str:
        return self.started.run_id

    @property
    def phase(self) -> Phase:
        if self.ended.status == "waiting" and not any(map(self.waits_for_someone, islice(self.calls.in_turn(), 1))):
            return Phase("decided")
        if self.started.is_queued and self.ended.status == "running":
            return Phase("queued")
        return Phase(self.ended.status, self.ended.reason)

    def waits_for_someone(self, call: Call) -> bool:
        if child := self.children.get(call.id):
            return child.phase.name == "waiting"
        return self.calls.is_held(call.id)

    # The run together with its sub-agents

    @property
    def pending(self) -> list[Call]:
        held = {call.id: [call] for call in self.calls.held} | {id: run.pending for id, run in self.children.items()}
        return [call for call_id in self.calls.asked for call in held.get(call_id, ())]

    @property
    def expires(self) -> float | None:
        return min(filter(None, (run.calls.expires for run in self.family)), default=None)

    @property
    def unsettled(self) -> list[Call]:
        return [call for run in self.family for call in run.calls.unsettled]

    @property
    def usage(self) -> Usage:
        return sum((child.usage for child in self.children.values()), self.replies.usage)

    @property
    def cost(self) -> Decimal | None:
        return money.total(run.replies.cost for run in self.family) if self.children else self.replies.cost

    # The run in its conversation

    def ancestry(self, *, from_checkpoint: bool = False) -> list["State"]:
        """This run's ancestors, oldest first, and then this run.

        With `from_checkpoint`, begin at the last run with a checkpoint.
        """
        ancestry = [self]
        while (parent := ancestry[-1].position.parent) and not (from_checkpoint and ancestry[-1].inherited.base):
            ancestry.append(parent)
        return ancestry[::-1]

    def messages(self) -> list[Json]:
        """The history that the model is sent, as a new list."""
        messages: list[Json] = []
        for state in self.ancestry(from_checkpoint=True):
            messages = state.transcript.following(messages)
        return messages

    def whole_transcript(self) -> list[Json]:
        """Every message of this run and its ancestors, including those since dropped from the history."""
        first, *rest = self.ancestry()
        is_copy = first.inherited.inserted and not first.inherited.base
        start = first.transcript.said if is_copy else [*first.transcript.opening([]), *first.transcript.own]
        return [*start, *(message for state in rest for message in state.transcript.said)]

    def preceded_by(self, earlier: "State") -> "State":
        """A copy of this run and its ancestors, with `earlier` as the parent of the oldest."""
        for state in self.ancestry():
            earlier = fold(state.entries, state.position._replace(parent=earlier))
        return earlier

    @property
    def has_unread_message(self) -> bool:
        """The user has written again, and the model has not seen it."""
        return self._unread_joined > 0

    @property
    def finished_writes(self) -> tuple[Shown, ...]:
        """Its writes that have a result, and those of the sub-agents that have reported back."""
        reported = (child for id, child in self.children.items() if self.calls[id].outcome != "pending")
        records = [self.calls, *(each.calls for child in reported for each in child.family)]
        finished = ((id, each) for calls in records for id, each in calls.writes.items() if id not in calls.open)
        return tuple((shown_as(self.position.number, id), each) for id, each in finished)

    @property
    def writes_seen(self) -> tuple[Shown, ...]:
        """The writes whose results its model has seen: its own, those in late results, and those that it imported."""
        imported = self.started.doubts.writes
        from_history = [(shown_as(self.position.number, IMPORTED), imported)] if imported else []
        return (*self.shown, *self.finished_writes, *from_history)

    def next_calls(self) -> Iterator[Call]:
        """The open calls that may run side by side: the leading reads, or else the first call alone."""
        for place, call in enumerate(self.calls.in_turn()):
            is_read = self.settings.facts(call).effect == "read"
            if is_read or not place:
                yield call
            if not is_read:
                return

    def replay(self) -> Iterator[tuple["State", Entry]]:
        """Each entry, with the state as it was before that entry."""
        state = State(self.started, self.position)
        yield state, self.started
        for entry in self.entries[1:]:
            yield state, entry
            state.apply(entry)

    def __reduce__(self) -> tuple[Any, ...]:
        # Left to itself, `pickle` or `deepcopy` would recurse once for each run of a long conversation.
        return _rebuild, ([(state.position._replace(parent=None), state.entries) for state in self.ancestry()],)

    def check(self, entry: Entry) -> None:
        """Refuse an entry that cannot follow."""
        if why := objection(self, entry):
            raise IllegalEntry(f"{type(entry).__name__} cannot follow in run {self.id}: {why}.")

    def apply(self, entry: Entry) -> None:
        self.check(entry)
        self.apply_checked(entry)

    def apply_checked(self, entry: Entry) -> None:
        """For a store, which has called `check` before it stored the entry."""
        self.entries.append(entry)
        match entry:
            case Replied():
                self._replied(entry)
            case CallFinished():
                self._call_finished(entry)
            case WriteStarted():
                self.calls.start(
                    entry, repeatable=self.settings.facts(self.calls[entry.call_id]).effect == "idempotent"
                )
            case HandedOut():
                self.calls.hand_out(entry)
            case Asked():
                self.calls.put_question(entry)
            case Answered():
                self.calls.answer(entry)
            case Settled():
                self.calls.settle(entry)
                self.loaded = self.loaded.adding(has_cut=bool(entry.cut))
            case Held():
                self.calls.hold(entry)
            case Deferred():
                self.calls.know(entry.call_id, entry.fingerprints)
            case Decided():
                self.calls.decide(entry)
            case Noted():
                self.noted = True
                self.transcript.add_note(entry.text)
            case ContextGiven():
                self.lacks_context = False
                if entry.text:
                    self.transcript.add_note(entry.text)
            case Adjusted():
                self._adjusted(entry)
            case Rewritten():
                self._rewritten(entry)
            case Retooled():
                self.loaded = replace(self.loaded, offered=entry.tools)
                if entry.voids_thinking:
                    self.transcript.drop_thinking()
            case Undone():
                self._undone(entry)
            case Resumed():
                self._resumed(entry)
            case Instructed():
                self.settings.instruct(entry)
            case FellBack():
                self.settings.fall_back(entry)
                self.size, self.noted = replace(self.size, window=None), False
            case Inside():
                self._inside(entry)
            case Joined():
                self.unread.append({"role": "user", "content": entry.content})
                self._unread_joined += 1
                self.lacks_context = True
            case LateResultsRead():
                self.transcript.own += entry.messages
                self.shown += entry.shown
                self.loaded = self.loaded.adding(has_cut=entry.has_cut)
            case Overtaken():
                self._overtaken(entry)
            case MovedToEnd():
                self._moved(entry)
            case BackedUp():
                self._backed_up()
            case Ended():
                self.ended, self.rewrites = entry, []
                self.crashes.clear()
            case Started():
                raise AssertionError("`check` refuses a second start.")
            case _:
                assert_never(entry)
        if self.unread:
            self._deliver_unread()

    def _inside(self, entry: Inside) -> None:
        call_id, inner, above = entry.call_id, entry.entry, self.owner_of(entry.call_id)
        # Each run in between keeps the entry too, so that it can be replayed alone.
        between = above
        while between is not self and between.above:
            between.entries.append(entry)
            between = between.above
        if isinstance(inner, Started):
            above.children[call_id] = State(inner, self.position._replace(parent=None), above, call_id)
            return
        run = above.children[call_id]
        run.apply(inner)
        # A reply is progress, so reset the crash count of each call above. Only crashes at the same step add up.
        while run.above and isinstance(inner, Replied):
            del run.above.crashes[run.call_id]
            run = run.above

    def _deliver_unread(self) -> None:
        # While a server call is open the API takes nothing but results.
        if self.calls.asked or (self.replies.open_server_calls and self.ended.is_resumable):
            return
        self._show_unread()
        # An answer that the model gave before it saw these messages is not final.
        if self.replies.verdict in ("answer", "paused"):
            self.replies.verdict = None

    def _show_unread(self) -> None:
        self.transcript.own += self.unread
        self.transcript.joined += self._unread_joined
        self.unread, self._unread_joined = [], 0

    def _overtaken(self, entry: Overtaken) -> None:
        self.is_overtaken = True
        self.overtaken_calls |= entry.waiting
        self.calls.late |= {id: prints for id, prints in entry.waiting.items() if id in self.calls.asked}
        if entry.results:
            self.transcript.own.append({"role": "user", "content": entry.results})
            self._note_edits([call for call in self.calls.of_last_reply if call.id not in entry.waiting])
        self._show_unread()

    def _moved(self, entry: MovedToEnd) -> None:
        self.transcript.begin(entry.messages, entry.footing.inserted)
        self._inherit(entry.footing)
        self.settings.move(entry)
        self.restored |= entry.footing.restored
        self.replies.container, self.replies.open_server_calls = entry.container, {}
        self.is_overtaken, self.has_moved, self.was_compacted, self.noted = False, True, False, False

    def _note_edits(self, calls: list[Call]) -> None:
        if notes := self.calls.edit_notes(calls):
            self.unread.insert(0, {"role": "user", "content": notes})

    def _show_results(self, finished: list[Call]) -> None:
        """Add a round's results to the transcript, with a note for each edited input.

        While a server call is open the API accepts only results, so the note goes inside the result if it can.
        """
        calls = self.calls
        if not (edited := [call for call in finished if call.asked is not None]):
            self.transcript.own.append(calls.results(finished))
            return
        carriers = filter(calls.can_carry_note, edited) if self.replies.open_server_calls else ()
        noted = {call.id: calls.with_edit_note(call) for call in carriers}
        self.transcript.own.append(calls.results([noted.get(call.id, call) for call in finished]))
        self._note_edits([call for call in finished if call.id not in noted])

    def _replied(self, reply: Replied) -> None:
        self.transcript.add_reply(reply.content)
        self.size, self.rewrites = size_after_reply(self.size, reply), []
        self.replies.add(reply)
        self.calls.ask(reply.content)
        if reply.objection:
            self.unread.insert(0, {"role": "user", "content": [text_block(reply.objection.note)]})
        self.lacks_context &= self.has_unread_message
        self.settings.note_hidden(reply)
        self.noted, self.has_moved, self.repeats.times = False, False, {}
        self.crashes.clear()

    def _call_finished(self, entry: CallFinished) -> None:
        calls, settings, name = self.calls, self.settings, self.calls[entry.call_id].name
        calls.finish(entry)
        if entry.cut or entry.loads or name in self.loaded.found:
            used = [name] * (name in self.loaded.found)
            self.loaded = self.loaded.adding([*used, *entry.loads], has_cut=bool(entry.cut))
        if entry.schema:
            settings.schemas = settings.schemas | {name: entry.schema}
        if calls.open:
            return
        finished = calls.of_last_reply
        # Late results reach the model through the inbox.
        if not calls.late:
            self._show_results(finished)
        calls.asked, calls.late = {}, {}
        if self.replies.verdict == "calls":
            # The model's code may poll, and the model does not see what it gets.
            seen = [call for call in finished if call.id not in self.replies.code_calls or call.id in calls.writes]
            self.repeats.count(seen, calls.writes, {call.name for call in finished if settings.facts(call).polling})

    def _adjusted(self, entry: Adjusted) -> None:
        self.settings.adjustments.add(entry.what)
        if entry.what == "thinking":
            self.transcript.drop_thinking()
            self.settings.adjustments.discard("unsigned")
        elif entry.what == "container":
            self.replies.container = None
        elif entry.what == "forcing":
            self.noted = False
        self.transcript.mark_sent()

    def _rewritten(self, entry: Rewritten) -> None:
        if entry.how == "postponed":
            self.postponed_at = entry.before
            self.replies.spend(entry)
            return
        self.postponed_at = 0 if entry.is_compaction else self.postponed_at
        settings, replies = self.settings, self.replies
        self._before_rewrites.append(
            (self.size, set(settings.adjustments), replies.open_server_calls, self.was_compacted)
        )
        self.transcript.rewrite(entry.messages)
        if entry.how == "with_thinking":
            settings.adjustments.add("unsigned")
        elif entry.how == "without_unsigned":
            settings.adjustments.discard("unsigned")
        self.size = size_after_rewrite(self.size, entry)
        self.rewrites.append(entry)
        self.was_compacted |= entry.is_compaction
        self.replies.spend(entry)
        if self.replies.open_server_calls:
            self.replies.keep_open_only(self.messages())

    def _undone(self, entry: Undone) -> None:
        for _ in range(entry.count):
            self.rewrites.pop()
            self.transcript.undo_rewrite()
            before = self._before_rewrites.pop()
            self.size, self.settings.adjustments, self.replies.open_server_calls, self.was_compacted = before

    def _resumed(self, entry: Resumed) -> None:
        if entry.policy.model != self.settings.policy.model:
            self.size = replace(self.size, window=None)
        if entry.crashed:
            suspects = islice(self.next_calls(), self.started.limits.parallel)
            self.crashes.update([call.id for call in suspects] or [NO_CALL])
        self.ended = _RUNNING
        self.settings.resume(entry)

    def _backed_up(self) -> None:
        self.restored = True
        # The original journal may have used these approvals, or got the missing ones, and made the writes. So ask
        # again.
        for run in self.family:
            calls = run.calls
            for call in calls.unanswered:
                decision, facts = calls.decisions.get(call.id), run.settings.facts(call)
                could_start = not call.question and (call.id not in calls.writes or call.id in calls.repeatable)
                if (decision.approved if decision else call.reason) and could_start and facts.is_write:
                    if why := (decision or calls.holds[call.id]).why:
                        why = replace(why, reasons=tuple(dict.fromkeys(("restored", *why.reasons))))
                    calls.hold(Held(call.id, "restored", (), until=calls.until.get(call.id), why=why))


def fold(entries: list[Entry], position: Position) -> State:
    """Build a state from its entries. Live, resumed and displayed runs all go through `State.apply`, so they agree."""
    if not entries or not isinstance(entries[0], Started):
        raise IllegalEntry("A run begins with its start.")
    state = State(entries[0], position)
    for entry in entries[1:]:
        state.apply(entry)
    return state


def _rebuild(ancestry: list[tuple[Position, list[Entry]]]) -> State | None:
    state = None
    for position, entries in ancestry:
        state = fold(entries, position._replace(parent=state))
    return state
