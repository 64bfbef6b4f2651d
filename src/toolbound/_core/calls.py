"""Tracks the calls of one run, from the model's request to their results."""

from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from toolbound._core import wording
from toolbound._core.blocks import as_blocks, is_programmatic, result_block, text_block
from toolbound._core.charges import Charge
from toolbound._core.entries import (
    Answered,
    Asked,
    CallFinished,
    Cut,
    Decided,
    HandedOut,
    Held,
    Preview,
    Settled,
    Why,
    WriteStarted,
)
from toolbound._core.fingerprints import fingerprint_as_sent
from toolbound._core.text import canonical, copied, to_json
from toolbound._core.values import Call, Json


def waiting_for(call: Call, why: Why) -> Call:
    caps, sources = tuple(map(copied, why.caps)), tuple(map(copied, why.sources))
    return replace(call, reason=why.reasons[0], reasons=why.reasons, caps=caps, sources=sources)


class Calls:
    """The calls of one run. Every dict here is keyed by call id.

    Attributes:
        asked: The `tool_use` blocks of the last reply, until all of them have results.
        places: The place of each of them in the reply.
        open: Those of them that have no result yet.
        not_ok: Those of them that have finished, and were not ok.
        inputs: What each call runs with. Those in `all` are copies, which the application may get hold of.
        edits: Every input that an approver has given a call.
        writes: The fingerprints of each write that was started or handed out.
        known: Every fingerprint that a write has had while it waited to start.
        starts: How often each write was started.
        charges: What each write has charged to its tool's caps.
        repeatable: The writes whose tools were idempotent when they started.
        handed_out: The calls whose results come from outside.
        begun: The fingerprints and charges of the writes that are open at their destination, and wait at a question.
        partial: The writes that failed, and may have taken effect all the same.
        shown: What the approver of each call was shown, and the input that it was made from.
        times_held: How often each call was held for approval. A call that was approved may be held again.
        until: When each call that waits expires.
        late: The fingerprints of the last reply's calls that were open when the conversation went on without them.
    """

    def __init__(self) -> None:
        self.all: dict[str, Call] = {}
        self.asked: dict[str, Json] = {}
        # Not a plain dict: after many removals, a plain dict is slow to find its first key.
        self.open: OrderedDict[str, None] = OrderedDict()
        self.places: dict[str, int] = {}
        self.not_ok: list[str] = []
        self.inputs: dict[str, Json] = {}
        self.edits: dict[str, list[Json]] = {}
        self.decisions: dict[str, Decided] = {}
        self.writes: dict[str, tuple[str, ...]] = {}
        self.known: dict[str, tuple[str, ...]] = {}
        self.starts: Counter[str] = Counter()
        self.charges: dict[str, tuple[Charge, ...]] = {}
        self.repeatable: set[str] = set()
        self.handed_out: set[str] = set()
        self.begun: dict[str, tuple[tuple[str, ...], tuple[Charge, ...]]] = {}
        self.partial: set[str] = set()
        self.questions: dict[str, list[Asked]] = {}
        self.answers: dict[str, Answered] = {}
        self.cuts: dict[str, Cut] = {}
        self.shown: dict[str, tuple[Preview, Json]] = {}
        self.times_held: Counter[str] = Counter()
        self.until: dict[str, float | None] = {}
        self.late: dict[str, tuple[str, ...]] = {}
        self.out_of_quota: set[str] = set()
        self.holds: dict[str, Held] = {}
        self._failures: list[str] = []
        self._before_edit: dict[str, Json] = {}

    def __getitem__(self, call_id: str) -> Call:
        return self.all[call_id]

    @property
    def of_last_reply(self) -> list[Call]:
        return [self.all[call_id] for call_id in self.asked]

    @property
    def unanswered(self) -> list[Call]:
        return list(self.in_turn())

    def in_turn(self) -> Iterator[Call]:
        """Yield the open calls lazily, so that one step of a long reply need not look at them all."""
        return (self.all[call_id] for call_id in self.open)

    @property
    def held(self) -> list[Call]:
        """The calls that wait for someone: for a decision, or for an external result."""
        return [self.all[call_id] for call_id in self.open if self.is_held(call_id)]

    def is_held(self, call_id: str) -> bool:
        is_undecided = call_id in self.handed_out or call_id not in self.decisions
        return call_id in self.open and is_undecided and bool(self.all[call_id].reason)

    @property
    def approved_to_start(self) -> list[Call]:
        decided = (call for call in self.unanswered if call.id in self.decisions and self.is_approved(call.id))
        return [call for call in decided if call.id not in self.writes and call.id not in self.handed_out]

    @property
    def cut_off(self) -> list[Call]:
        """The writes that have started and have no result. If nobody holds the run, their process has died."""
        return [call for call in self.unanswered if call.id in self.writes and call.id not in self.handed_out]

    @property
    def expires(self) -> float | None:
        return min(filter(None, (self.until.get(call.id) for call in self.held)), default=None)

    @property
    def failed(self) -> Call | None:
        """The first call that ran and did not succeed. A write that was later settled as made does not count."""
        return next((self.all[call_id] for call_id in self._failures if self.all[call_id].outcome != "ok"), None)

    @property
    def unsettled(self) -> list[Call]:
        return [self.all[call_id] for call_id in self.writes if self.all[call_id].outcome == "unknown"]

    def is_approved(self, call_id: str) -> bool:
        """Whether the call was approved, or never needed approval."""
        decision = self.decisions.get(call_id)
        return decision.approved if decision else self.all[call_id].reason is None

    def is_in_history(self, call_id: str) -> bool:
        """Whether the history already has a result for the call. If so, a later outcome must go through the inbox."""
        return call_id not in self.asked or bool(self.late)

    def is_contradicted_by(self, entry: Settled) -> bool:
        call = self.all.get(entry.call_id)
        return call is not None and call.reason == "settled" and (call.outcome == "ok") != entry.happened

    def know(self, call_id: str, prints: Iterable[str]) -> None:
        self.known[call_id] = tuple(dict.fromkeys([*self.known.get(call_id, ()), *prints]))

    def prints(self, call_id: str) -> tuple[str, ...]:
        """A call's fingerprints, as far as the guard has worked them out."""
        return self.writes.get(call_id) or self.known.get(call_id, ())

    def prints_of_edit(self, entry: Decided) -> tuple[str, ...]:
        is_write = entry.edit is not None and self.known.get(entry.call_id)
        return (fingerprint_as_sent(self.all[entry.call_id].name, entry.edit),) if is_write else ()

    def ask(self, content: list[Json]) -> None:
        self.places, self.not_ok = {}, []
        for block in content:
            if block["type"] == "tool_use":
                self.open[block["id"]], self.places[block["id"]] = None, len(self.asked)
                self.asked[block["id"]], self.inputs[block["id"]] = block, block["input"]
                self.all[block["id"]] = Call(block["id"], block["name"], copied(block["input"]))

    def preview_of(self, call_id: str) -> Preview | None:
        return self.shown[call_id][0] if call_id in self.shown else None

    def hold(self, entry: Held) -> None:
        call_id = entry.call_id
        if entry.voids_edit:
            self._set_input(call_id, self._before_edit[call_id])
        self._show(call_id, entry.preview)
        self.all[call_id] = replace(waiting_for(self.all[call_id], entry.why or Why((entry.doubt,))), cause=entry.cause)
        self.holds[call_id], self.until[call_id] = entry, entry.until
        self.know(call_id, entry.fingerprints)
        self.times_held[call_id] += 1
        self.decisions.pop(call_id, None)

    def decide(self, entry: Decided) -> None:
        call_id, held = entry.call_id, None if entry.doubt else self.holds.get(entry.call_id)
        self.decisions[call_id] = (
            replace(entry, doubt=held.doubt, repeats=held.repeats, why=held.why) if held else entry
        )
        if entry.preview:
            self._show(call_id, entry.preview)
        if entry.edit is not None:
            self.edits.setdefault(call_id, []).append(entry.edit)
            self.know(call_id, self.prints_of_edit(entry))
            self._before_edit[call_id] = self.inputs[call_id]
            self._set_input(call_id, entry.edit)

    def _show(self, call_id: str, preview: Preview | None) -> None:
        """An entry of an older format has no preview, and then the input is all that is known."""
        if preview:
            self.shown[call_id] = preview, self.inputs[call_id]
        values = preview.values if preview else self.inputs[call_id]
        self.all[call_id] = replace(self.all[call_id], arguments=copied(values))

    def _set_input(self, call_id: str, given: Json) -> None:
        self.inputs[call_id], asked = given, self.asked[call_id]["input"]
        was_asked = None if given is asked else copied(asked)
        self.all[call_id] = replace(self.all[call_id], input=copied(given), asked=was_asked, arguments=None)

    def reasons_shown(self, decision: Decided) -> tuple[str, ...]:
        """The reasons for approval that were shown to the person who decided."""
        if decision.why:
            return decision.why.reasons
        return (decision.doubt,) if decision.doubt else self.all[decision.call_id].reasons

    def start(self, entry: WriteStarted | HandedOut, *, repeatable: bool) -> None:
        self.writes[entry.call_id] = entry.fingerprints
        self.begun.pop(entry.call_id, None)
        self.starts[entry.call_id] += 1
        self.charges.setdefault(entry.call_id, entry.charges)
        if repeatable:
            self.repeatable.add(entry.call_id)

    def hand_out(self, entry: HandedOut) -> None:
        self.all[entry.call_id] = waiting_for(self.all[entry.call_id], Why(("external",)))
        self._show(entry.call_id, entry.preview)
        self.handed_out.add(entry.call_id)
        self.until[entry.call_id] = entry.until
        if entry.fingerprints:
            self.start(entry, repeatable=False)

    def put_question(self, entry: Asked) -> None:
        call_id = entry.call_id
        if entry.has_begun and call_id in self.writes:
            self.begun[call_id] = self.writes[call_id], self.charges[call_id]
        self.know(call_id, self.writes.pop(call_id, ()))
        del self.starts[call_id]
        self.charges.pop(call_id, None)
        self.repeatable.discard(call_id)
        self.questions.setdefault(call_id, []).append(entry)
        self.handed_out.add(call_id)
        self.until[call_id] = entry.until
        call = waiting_for(self.all[call_id], Why(("external",)))
        self.all[call_id] = replace(call, question=copied(entry.question), cause=None)

    def answer(self, entry: Answered) -> None:
        self.answers[entry.call_id] = entry
        self.handed_out.discard(entry.call_id)
        self.all[entry.call_id] = replace(self.all[entry.call_id], reason=None, reasons=(), question=None)

    def finish(self, entry: CallFinished) -> None:
        was = self.all[entry.call_id]
        # All that it had for an approver goes, except the arguments.
        call = self.all[was.id] = Call(
            was.id,
            was.name,
            was.input,
            outcome=entry.outcome,
            reason=entry.reason,
            result=entry.result,
            attempts=entry.attempts,
            seconds=entry.seconds,
            asked=was.asked,
            arguments=was.arguments,
            cut=was.cut,
        )
        self._note_cut(entry)
        del self.open[call.id]
        if (begun := self.begun.pop(call.id, None)) and call.outcome == "unknown":
            self.writes[call.id], self.charges[call.id] = begun
        # One skipped write can stand for those that follow it, which keeps the list short.
        follows_skipped = call.outcome == "not_run" and self.not_ok and self.all[self.not_ok[-1]].reason == call.reason
        if call.outcome != "ok" and not (follows_skipped and str(call.reason).startswith("earlier_")):
            self.not_ok.append(call.id)
        if entry.partial:
            self.partial.add(call.id)
        if call.reason == "quota_exceeded":
            self.out_of_quota.add(call.name)
        if call.attempts and call.outcome != "ok":
            self._failures.append(call.id)

    def settle(self, entry: Settled) -> None:
        call = self.all[entry.call_id]
        self.all[call.id] = replace(
            call, outcome="ok" if entry.happened else "failed", reason="settled", result=entry.result
        )
        self._note_cut(entry)

    def _note_cut(self, entry: CallFinished | Settled) -> None:
        if entry.cut:
            self.cuts[entry.call_id] = entry.cut
        if entry.cut or self.cuts.pop(entry.call_id, None):
            self.all[entry.call_id] = replace(self.all[entry.call_id], cut=bool(entry.cut))

    def results(self, calls: list[Call]) -> Json:
        """The user message that answers the last reply."""
        blocks = [result_block(self.asked[c.id], c.result or "", is_error=c.outcome != "ok") for c in calls]
        return {"role": "user", "content": blocks}

    def edit_note(self, call: Call) -> Json:
        return text_block(wording.EDITED.format(id=call.id, input=to_json(self.inputs[call.id])))

    def edit_notes(self, calls: Iterable[Call]) -> list[Json]:
        return [self.edit_note(call) for call in calls if call.asked is not None]

    def can_carry_note(self, call: Call) -> bool:
        """Whether a note can be added to this call's result.

        The model never sees a result that goes to its own code, and search results must not be mixed with text.
        """
        kinds = {block["type"] for block in as_blocks(call.result or "")}
        return not is_programmatic(self.asked[call.id]) and "search_result" not in kinds

    def with_edit_note(self, call: Call) -> Call:
        return replace(call, result=[*as_blocks(call.result or []), self.edit_note(call)])


class Repeats:
    """Detects a model that repeats the same call and gets the same result.

    `times` holds, for each repeated tool of the last round, how often that result was seen.
    """

    def __init__(self) -> None:
        self.times: dict[str, int] = {}
        self._seen: dict[tuple[str, ...], int] = {}

    def count(self, calls: list[Call], writes: Collection[str], polling: Collection[str]) -> None:
        # Identical calls in one reply count once, because the model had not yet seen the first result.
        fresh: dict[tuple[str, ...], str] = {}
        for call in calls:
            if call.id in writes and call.outcome == "ok":
                self._seen.clear()
                fresh.clear()
            elif call.name not in polling:
                # Ignore the message for an exception, because its log reference differs each time.
                result = None if call.reason == "exception" else call.result
                said = result if isinstance(result, str) else canonical(result)
                fresh[call.name, canonical(call.input), call.outcome, said] = call.name
        for key, name in fresh.items():
            times = self._seen[key] = self._seen.get(key, 0) + 1
            if times > 1:
                self.times[name] = max(times, self.times.get(name, 0))
