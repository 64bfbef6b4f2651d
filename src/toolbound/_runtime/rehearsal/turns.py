"""One stored turn, as much of it as a rehearsal needs: how it began, and what came of it."""

from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cached_property
from typing import NamedTuple

from toolbound._audit.masking import Masker
from toolbound._core import wording
from toolbound._core.blocks import as_blocks, blocks_in
from toolbound._core.commit import commit_of
from toolbound._core.entries import CallFinished, ContextGiven, Doubts, Ended, Inherited, Joined, Replied, Settled
from toolbound._core.gate import DOUBTS
from toolbound._core.inbox import first_id
from toolbound._core.ledger import Ledger
from toolbound._core.loading import READERS, SEARCH_TOOL
from toolbound._core.state import State
from toolbound._core.transcript import Transcript
from toolbound._core.values import Call, Caller, Content, Json, Outcome
from toolbound._runtime.memory import MemoryStore
from toolbound._runtime.run import Run, continue_in_memory
from toolbound._tools.redaction import credentials_in
from toolbound.history._repairs.doubts import seen_in

# A call that ended for one of these had passed the guard, or would pass it now that no rate is used up.
_AT_THE_GATE = ("not_approved", "expired", "already_waiting", "rate_limited", "permission_denied")


@dataclass(frozen=True)
class Recorded:
    """A call that got as far as the gate.

    Attributes:
        input: What the model asked for. `edit` is what an approver made of it.
        defaults: Those of its tool's schema at the time.
        result: The whole of it, also if the model got only a part.
        outcome: It is "pending" if nobody ever decided on the call.
        masked: The arguments in which a case file hides a value that the run had.
    """

    name: str
    input: Json
    is_write: bool
    outcome: Outcome = "ok"
    reason: str | None = None
    result: Content = ""
    edit: Json | None = None
    defaults: Json = field(default_factory=dict)
    masked: tuple[str, ...] = ()

    @property
    def was_denied(self) -> bool:
        return self.reason == "not_approved"


class Recap(NamedTuple):
    """How a run went. `checks` are those that an answer of its failed."""

    status: str
    reason: str | None = None
    rounds: int = 0
    approvals: int = 0
    cost: Decimal | None = None
    checks: tuple[str, ...] = ()
    text: str = ""

    @classmethod
    def of(cls, state: State) -> "Recap":
        objections = (entry.objection for entry in state.entries if isinstance(entry, Replied) and entry.objection)
        checks = tuple(sorted({check for objection in objections for check in objection.checks}))
        approvals = sum(len({*run.calls.holds, *run.calls.decisions}) for run in state.family)
        rounds = sum(run.replies.rounds for run in state.family)
        return cls(
            state.phase.status, state.ended.reason, rounds, approvals, state.cost, checks, state.replies.last_text
        )


@dataclass(frozen=True, kw_only=True)
class StoredTurn:
    """A turn from a journal, or from a case file.

    Attributes:
        history: What the model was sent ahead of the prompt.
        context: The application's text that went with the prompt.
        is_screened: Its prompt and results have been through a screen.
        calls: Its own, with its sub-agents'. `earlier` are the reads of the turns before it.
        doubts: What it began with besides the `ledger`, which has the turns up to `parent` as they stood then.
        masker: It knows the conversation's secrets. A case file is masked already, and has none.
    """

    run_id: str
    prompt: Content
    history: list[Json] = field(default_factory=list)
    caller: Caller | None = None
    untrusted: bool = False
    system: Content | None = None
    context: str | None = None
    model: str = ""
    is_screened: bool = False
    calls: list[Recorded] = field(default_factory=list)
    earlier: list[Recorded] = field(default_factory=list)
    summary: Recap = Recap("answered")  # noqa: RUF009 (immutable)
    doubts: Doubts = field(default_factory=Doubts)
    ledger: Ledger = field(default_factory=Ledger)
    parent: State | None = None
    inherited: Inherited | None = None
    masker: Masker | None = None

    @cached_property
    def credentials(self) -> frozenset[str]:
        """A report or a case file is passed around, so these are masked even where nothing marks them as secret."""
        calls = [[call.input, call.edit, call.result] for call in (*self.earlier, *self.calls)]
        return frozenset(credentials_in([self.prompt, self.system, self.context, self.history, calls]))


def turn_of(run: Run) -> StoredTurn:
    """This may read the run's journal, and blocks."""
    state = continue_in_memory(run)[1]
    started, parent = state.started, _first_parent(state)
    opening = Transcript(started.messages, started.footing.inserted)
    joined = [block for entry in state.entries if isinstance(entry, Joined) for block in as_blocks(entry.content)]
    prompt = opening.prompt["content"]
    contexts = (entry.text for entry in state.entries if isinstance(entry, ContextGiven))
    # A run that waited while this one began is not among the ancestors. Only its messages are at hand.
    waiting = seen_in(started.footing.inserted).doubts(started.policy.tools, lambda name, given: ())
    before = [call for earlier in (parent.ancestry() if parent else ()) for call in _recorded(earlier, None)]
    return StoredTurn(
        run_id=state.id,
        prompt=[*as_blocks(prompt), *joined] if joined else prompt,
        history=opening.opening(parent.messages() if parent else []),
        caller=started.caller,
        untrusted=started.untrusted,
        system=state.settings.system,
        context=next((text.removeprefix(wording.CONTEXT).strip() for text in contexts), None),
        model=started.policy.model,
        is_screened=started.policy.has_screen,
        calls=_recorded(state, run),
        earlier=[call for call in before if not call.is_write and call.outcome == "ok"],
        summary=Recap.of(state),
        doubts=started.doubts | Doubts(waiting.unknown, waiting.untrusted),
        ledger=_ledger_before(parent, started.footing.inserted),
        parent=parent,
        inherited=started.footing,
        masker=Masker(state),
    )


def _first_parent(state: State) -> State | None:
    """The run that it began after. One that was overtaken has since moved behind the runs that passed it."""
    for run in state.ancestry()[:-1]:
        if run.started.after == state.id:
            return _first_parent_of_passer(run, state)
    return state.position.parent


def _first_parent_of_passer(passer: State, passed: State) -> State | None:
    """A run that passes a waiting one takes its parent, unless it has moved since too."""
    named = next((run for run in passer.ancestry() if run.id == passed.started.after), None)
    return named or (passer.position.parent if passed.started.after else None)


def _ledger_before(parent: State | None, inserted: list[Json]) -> Ledger:
    """The ledger when a turn began. A write that was settled only later was still unknown."""
    memory = MemoryStore()
    said = [*parent.whole_transcript(), *inserted] if parent else []
    known = {first_id(block) for block in blocks_in(said) if block["type"] == "tool_use"}
    for run in parent.ancestry() if parent else ():
        for before, stored in run.replay():
            commit = commit_of(before, stored)
            is_afterwards = isinstance(before.opened(stored)[1], Settled) and before.ended != Ended("running")
            if not (is_afterwards and commit.late and commit.late.call["id"] not in known):
                memory.store(before, commit)
    return memory.ledger


def _recorded(top: State, run: Run | None) -> list[Recorded]:
    """Without `run` to read their wholes from, the calls with a cut result are left out."""
    found = []
    unknown = {call_id: entry for each in top.family for call_id, entry in _unknown_to_the_model(each).items()}
    # A sub-agent is played anew. Its calls are listed only to give one that never started its decision again.
    unstarted = {call.name for owner, call in top.every_call() if _is_at_gate(call) and not owner.sub_agent_of(call.id)}
    for owner, now in top.every_call():
        then = unknown.get(now.id)
        call = replace(now, outcome=then.outcome, reason=then.reason, result=then.result, cut=False) if then else now
        if owner.sub_agent_of(call.id):
            found += [Recorded(call.name, call.input, is_write=False)] * (call.name in unstarted)
            continue
        facts, calls = owner.settings.known_facts(call), owner.calls
        has_waited = call.id in calls.holds or call.id in calls.handed_out
        has_passed = call.attempts or has_waited or _is_at_gate(call)
        is_ours = call.name not in owner.settings.known_tools and _is_computed(call, top)
        if not has_passed or is_ours or (call.cut and not run):
            continue
        schema = owner.settings.schemas.get(call.name)
        properties = (schema.schema.get("properties") or {}) if schema else {}
        found.append(
            Recorded(
                call.name,
                call.input if call.asked is None else call.asked,
                facts.is_write,
                "pending" if call.outcome == "not_run" else call.outcome,
                call.reason,
                (run.full_result(call.id) if run and call.cut else call.result) or "",
                None if call.asked is None else call.input,
                {key: part["default"] for key, part in properties.items() if type(part) is dict and "default" in part},
            )
        )
    return found


def _unknown_to_the_model(run: State) -> dict[str, CallFinished]:
    """The results of the writes that were still unknown when the model went on, however they were settled later."""
    unknown, seen = dict[str, CallFinished](), dict[str, CallFinished]()
    for entry in run.entries:
        if isinstance(entry, CallFinished) and entry.outcome == "unknown":
            unknown[entry.call_id] = entry
        elif isinstance(entry, Settled):
            unknown.pop(entry.call_id, None)
        elif isinstance(entry, Replied) or (isinstance(entry, Ended) and not entry.is_resumable):
            seen |= unknown
    return seen


def _is_at_gate(call: Call) -> bool:
    """Whether it waits there, or was stopped there."""
    was_stopped = call.outcome == "denied" and (call.reason in _AT_THE_GATE or call.reason in DOUBTS)
    return was_stopped or call.outcome == "pending"


def _is_computed(call: Call, top: State) -> bool:
    """A search is made anew among the candidate's tools, and so is a query of a result of the same turn."""
    return call.name == SEARCH_TOOL or (call.name in READERS and bool(top.find(str(call.input.get("call_id")))))
