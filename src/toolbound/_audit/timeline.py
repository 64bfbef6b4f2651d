"""A run's records as one masked JSON object, which the terminal, the page and the service all show."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from datetime import UTC, datetime

from toolbound._audit.changes import REWRITES, UNDONE
from toolbound._audit.endings import explain, explain_ending
from toolbound._audit.masking import Masker
from toolbound._audit.reasons import in_words
from toolbound._core import money
from toolbound._core.blocks import SERVER_CALLS, as_blocks
from toolbound._core.entries import (
    Adjusted,
    Answered,
    Asked,
    BackedUp,
    CallFinished,
    ContextGiven,
    Decided,
    Ended,
    Entry,
    FellBack,
    HandedOut,
    Held,
    Joined,
    LateResultsRead,
    MovedToEnd,
    Noted,
    Overtaken,
    Replied,
    Resumed,
    Rewritten,
    Settled,
    Started,
    Undone,
    Why,
)
from toolbound._core.state import State
from toolbound._core.steps import SETUP_ERROR
from toolbound._core.text import canonical, text_of, to_json
from toolbound._core.values import COUNTS, Call, Content, Json, Usage
from toolbound._journal.records import Record

_CALL_FIELDS = ("id", "name", "input", "outcome", "reason", "result", "attempts", "seconds")
_FOR_OPERATORS = ("draft", "objection", "context", "caps", "sources")


def moment(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")


def _counts(usage: Usage) -> Json:
    return {name: getattr(usage, name) for name in COUNTS}


def overview(state: State, masker: Masker) -> Json:
    """A masked summary of a run. Thinking is left out, because a signature can hold the organisation's id."""
    ended, calls = state.ended, [call_view(masker.call(state, call)) for call in state.calls.all.values()]
    pending = [masker.call(state, call) for call in state.pending]
    return {
        "id": state.id,
        "conversation": state.position.conversation,
        "agent": state.started.agent,
        "version": state.started.version,
        "untrusted": state.started.untrusted,
        "status": state.phase.status,
        "reason": ended.reason,
        "text": masker.text(state.replies.last_text) if ended.status == "answered" else None,
        "last_text": masker.text(state.replies.last_text),
        "rounds": state.replies.rounds,
        "usage": _counts(state.usage),
        "cost": money.for_json(state.cost),
        "calls": calls,
        "pending": [call_view(call) | behind_reasons(call) for call in pending],
        "error": masker.text(asdict(ended.error)) if ended.error else None,
    }


def call_view(call: Call) -> Json:
    """A masked call, without what is `behind_reasons`."""
    shown = {name: getattr(call, name) for name in _CALL_FIELDS}
    shown |= {"result": None if call.result is None else _as_text(call.result)}
    shown |= {"cut": True} if call.cut else {}
    shown |= {"reasons": list(call.reasons)} if call.reasons else {}
    shown |= {"question": call.question} if call.question else {}
    return shown | ({} if call.asked is None else {"asked": call.asked}) | besides_input(call)


def behind_reasons(call: Call) -> Json:
    """A masked call's `caps` and `sources`, if it has any. A cap may tell of other callers' runs."""
    return {name: list(found) for name, found in (("caps", call.caps), ("sources", call.sources)) if found}


def besides_input(call: Call) -> Json:
    """What an approver must see besides a masked call's input: `arguments` if they differ from it, and any `cause`."""
    differs = call.arguments is not None and canonical(call.arguments) != canonical(call.input)
    # A call that has been handed out no longer waits for the approval that the cause is about.
    has_cause = call.cause is not None and call.reason != "external"
    return ({"arguments": call.arguments} if differs else {}) | ({"cause": call.cause} if has_cause else {})


def _as_text(content: Content) -> str:
    blocks = [block for block in as_blocks(content) if block["type"] != "tool_result"]
    return "\n".join(block["text"] if block["type"] == "text" else f"[{block['type']}]" for block in blocks)


def timeline(state: State, records: Sequence[Record], masker: Masker) -> Json:
    return overview(state, masker) | {
        "model": state.settings.policy.model,
        "caller": state.settings.caller and state.settings.caller.id,
        "tenant": state.settings.caller and state.settings.caller.tenant,
        "after": state.started.after,
        "started": moment(records[0].at),
        "seconds": records[-1].worked,
        "prompt": masker.text(_as_text(state.transcript.prompt["content"])),
        "ending": masker.text(explain(state)),
        "steps": steps(state, records, masker),
    }


def steps(state: State, records: Sequence[Record], masker: Masker, since: int = 0) -> list[Json]:
    """The steps whose `seq` is above `since`, followed by the unfinished writes, which have no `seq`.

    `records` must be all the run's records, and `masker` must have learned the current state.
    """
    return list(_steps(state, records, masker, since))


def _steps(state: State, records: Sequence[Record], masker: Masker, since: int) -> Iterator[Json]:
    rounds: Counter[str] = Counter()
    models: dict[str, str] = {}
    edits: defaultdict[str, list[Json]] = defaultdict(list)
    for seq, record in enumerate(records):
        run, entry = state.opened(record.entry)
        rounds[run.call_id] += isinstance(entry, Replied)
        if isinstance(entry, Started | Resumed | FellBack):
            models[run.call_id] = entry.model if isinstance(entry, FellBack) else entry.policy.model
        if isinstance(entry, Decided) and entry.edit is not None:
            edits[entry.call_id].append(entry.edit)
        elif isinstance(entry, Held) and entry.voids_edit:
            edits[entry.call_id].pop()
        # A run that was submitted for a worker has `Resumed` as its second entry, which is not worth showing.
        is_news = seq > since and (seq > 1 or not isinstance(entry, Resumed))
        if is_news and (step := _step(run, entry, masker, edits)):
            step |= {"model": entry.model or models[run.call_id]} if isinstance(entry, Replied) else {}
            yield _placed(step, run, seq, record, rounds)
    # A write that has started and has no result yet is the first thing that an operator looks for.
    for run in state.family:
        for call in run.calls.cut_off:
            so_far = replace(call, reason="started", reasons=(), attempts=run.calls.starts[call.id], cause=None)
            step = {"kind": "call"} | call_view(masker.call(run, so_far))
            yield _placed(step, run, None, records[-1], rounds)


def _placed(step: Json, run: State, seq: int | None, record: Record, rounds: Counter[str]) -> Json:
    """Add a step's position and time. A sub-agent's step is wrapped as "inside", to set it apart from the run's own."""
    seconds = step.get("seconds", 0.0)
    start = max(record.worked - seconds, 0.0)
    where = {"seq": seq, "at": moment(record.at), "round": rounds[run.call_id], "start": start, "seconds": seconds}
    step = where | step
    for caller, call in run.callers:
        step = where | {
            "round": rounds[caller.call_id],
            "kind": "inside",
            "id": call.id,
            "name": call.name,
            "step": step,
        }
    return step


def _as_it_was(state: State, entry: CallFinished, masker: Masker) -> Json:
    """A call as it first ended. A later settlement is shown as a step of its own."""
    call = call_view(masker.call(state, state.calls[entry.call_id]))
    if call["reason"] == "settled":
        call |= {"outcome": entry.outcome, "reason": entry.reason, "result": masker.text(_as_text(entry.result))}
        call |= {"settled_later": True} if entry.outcome == "unknown" else {}
    return call | ({"by": entry.by} if entry.by else {})


def _as_held(state: State, entry: Held, masker: Masker, edits: list[Json]) -> Json:
    """A call as its approver was shown it at the time."""
    call = state.calls[entry.call_id]
    given = edits[-1] if edits else call.input if call.asked is None else call.asked
    arguments = entry.preview.values if entry.preview else None
    shown = masker.call(state, Call(call.id, call.name, given, arguments=arguments, cause=entry.cause))
    why = {"text": in_words(entry.reasons), "reasons": list(entry.reasons)} | _why(state, call, entry.why, masker)
    return {"id": call.id, "name": call.name, "input": shown.input} | why | besides_input(shown)


def _why(state: State, call: Call, why: Why | None, masker: Masker) -> Json:
    if why is None:
        return {}
    shown = masker.call(state, Call(call.id, call.name, {}, caps=why.caps, sources=why.sources))
    return {"reasons": list(why.reasons)} | behind_reasons(shown)


def _held_back(reply: Replied, masker: Masker) -> Json:
    shown: Json = {"draft": masker.text(text_of(reply.content))} if reply.withheld else {}
    if objection := reply.objection:
        shown |= {"sent_back": list(objection.checks), "objection": masker.text(objection.reason)}
    return shown


def for_user(step: Json) -> Json:
    """A step without what only operators may see: text that was held back, the app's context, caps and sources."""
    shown = {field: value for field, value in step.items() if field not in _FOR_OPERATORS}
    return shown | {"step": for_user(step["step"])} if step["kind"] == "inside" else shown


def _spent(entry: Rewritten) -> Json:
    return {"seconds": entry.seconds, "usage": _counts(entry.usage), "cost": money.for_json(entry.cost)}


def _step(state: State, entry: Entry, masker: Masker, edits: defaultdict[str, list[Json]]) -> Json | None:
    """`edits` has each call's edits up to this entry, without those that were taken back."""
    match entry:
        case Started() if state.is_sub_agent:
            prompt = masker.text(_as_text(state.transcript.prompt["content"]))
            return {"kind": "prompt", "model": entry.policy.model, "text": prompt}
        case FellBack():
            return {"kind": "fallback", "model": entry.model, "text": masker.text(entry.cause)}
        case Replied():
            return {
                "kind": "round",
                "stop_reason": entry.stop_reason,
                "seconds": entry.seconds,
                "attempts": entry.attempts,
                "usage": _counts(entry.usage),
                "cost": money.for_json(entry.cost),
                "request_id": entry.request_id,
                "text": masker.text(entry.text_for_user),
                "server_calls": [block.get("name") for block in entry.content if block["type"] in SERVER_CALLS],
            } | _held_back(entry, masker)
        case ContextGiven(text) if text:
            return {"kind": "context", "text": "", "context": masker.text(text.partition("\n")[2])}
        case CallFinished():
            return {"kind": "call"} | _as_it_was(state, entry, masker)
        case HandedOut():
            call = state.calls[entry.call_id]
            why, given = "it is handed out, and waits for its result", masker.input(state, call, call.input)
            return {
                "kind": "held",
                "id": call.id,
                "name": call.name,
                "input": given,
                "text": why,
                "reasons": ["external"],
            }
        case Asked():
            call = state.calls[entry.call_id]
            call = masker.call(state, Call(call.id, call.name, call.input, question=entry.question))
            return {
                "kind": "question",
                "id": call.id,
                "name": call.name,
                "input": call.input,
                "question": call.question,
            }
        case Answered():
            call = state.calls[entry.call_id]
            result = to_json(masker.part(state, call, entry.content)) if entry.content else None
            said = {"by": entry.by, "declined": entry.is_declined, "result": result}
            return {"kind": "answer", "id": call.id, "name": call.name} | said
        case Settled():
            said = {"happened": entry.happened, "by": entry.by, "result": masker.text(_as_text(entry.result))}
            return {"kind": "settled", "id": entry.call_id, "name": state.calls[entry.call_id].name} | said
        case Joined():
            return {"kind": "joined", "text": masker.text(_as_text(entry.content))}
        case LateResultsRead():
            return {"kind": "note", "text": "the model was given the outcome of an earlier call"}
        case Overtaken():
            return {"kind": "note", "text": "the conversation went on while this run waited"}
        case MovedToEnd():
            return {"kind": "note", "text": "the run went on at the end of its conversation"}
        case Held():
            return {"kind": "held"} | _as_held(state, entry, masker, edits[entry.call_id])
        case Decided():
            call = state.calls[entry.call_id]
            decision = {"approved": entry.approved, "by": entry.by, "text": masker.text(entry.reason)}
            decision |= {} if entry.edit is None else {"input": masker.input(state, call, entry.edit)}
            decision |= {"remember": True} if entry.remember else {}
            return (
                {"kind": "decision", "id": call.id, "name": call.name} | decision | _why(state, call, entry.why, masker)
            )
        case Noted():
            return {"kind": "note", "text": masker.text(entry.text)}
        case Adjusted():
            return {"kind": "adjusted", "text": f"the API rejected the request's {entry.what}, and the run went on"}
        case Rewritten(is_compaction=True):
            said = {"text": REWRITES[entry.how], "summary": masker.text(entry.summary)}
            return {"kind": "compacted", "before": entry.before, "after": entry.after} | _spent(entry) | said
        case Rewritten(how="postponed"):
            return {"kind": "postponed", "text": REWRITES[entry.how]} | _spent(entry)
        case Rewritten():
            return {"kind": "adjusted", "text": REWRITES[entry.how]}
        case Undone():
            return {"kind": "adjusted", "text": UNDONE}
        case Resumed():
            return {"kind": "resumed", "text": f"with {entry.policy.model}"}
        case BackedUp():
            return {"kind": "backup", "text": "this journal was copied here, so later writes need approval"}
        case Ended():
            why = explain_ending(state, entry)
            failure = {"error": {"type": SETUP_ERROR}} if entry.error and entry.error.type == SETUP_ERROR else {}
            return {"kind": "ended", "status": entry.status, "text": masker.text(why)} | failure
    return None
