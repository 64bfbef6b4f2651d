"""Mends a request in rounds: scan, fix the most basic faults, and scan again."""

from collections.abc import Callable
from typing import Any, TypeVar

from toolbound._core.values import Json
from toolbound.history._findings import Fault, Repair
from toolbound.history._models import restrictions
from toolbound.history._repairs import pairing
from toolbound.history._repairs.citations import Links
from toolbound.history._repairs.draft import Draft
from toolbound.history._repairs.thinking import stale_thinking
from toolbound.history._rules.check import DIALECT, TOO_DEEP, findings, is_continued, scan
from toolbound.history._rules.declined import declined
from toolbound.history._values import plain

T = TypeVar("T")

# Each stage may assume that those before it found nothing. Faults of shape and content come first, as 0.
_PAIRING = 1
_STAGES = {
    **dict.fromkeys(("system_first", "system_unsupported", "system_misplaced"), 2),
    **dict.fromkeys(("server_call_unfinished", "server_result_orphan", "toolset_mismatch"), 3),
    **dict.fromkeys(("search_result_mixed", "tool_reference_mixed", "tool_reference_unknown"), 4),
    **dict.fromkeys(("compaction_doubled", "compaction_misplaced", "server_call_id"), 4),
    **dict.fromkeys(("citation_orphan", "citation_index", "citations_mixed"), 5),
    **dict.fromkeys(("thinking_last", "text_after_call"), 6),
    **dict.fromkeys(("prefill", "trailing_whitespace", "cache_too_many", "cache_ttl_order", "cache_conflict"), 7),
}
# Faults that are left alone in an assistant message. The loop mends one reply at a time, so what the reply points to
# may be outside it. The endpoint may also need its own ids and fields back unchanged.
_KEPT_IN_REPLY = (*DIALECT, "compaction_misplaced", "compaction_doubled")
# Each round removes one layer of faults. Only maliciously nested data has more layers than this.
_MAX_ROUNDS = 60


def repair(x: T, *, model: str | None = None) -> Repair[T]:
    """Make a history valid with as little change as possible, and return a `Repair`. No tool output is lost.

    A second repair changes nothing more. What has no place where it stands, such as a second result or a late system
    message, becomes labelled text. A document is sent as what its data really is, and citations follow their sources.

    Args:
        x: A request body or a list of messages. It is not modified.
        model: As for `check`. If no model is known, thinking that follows an edit is dropped, because the newer models
            would reject it.
    """
    try:
        if foreign := declined(x):
            return Repair(x, [], findings([foreign]))
        original = plain(x)
        faults = scan(original, model)
        if any(_stage(fault) is not None for fault in faults):
            repaired: Repair[T] = _repair(original, model, warnings=True)
            # If fixing the warnings costs thinking blocks, try fixing only the errors. The API may accept the rest.
            if _thinking_lost(repaired) and any(fault.severity == "warning" for fault in faults):
                return min(repaired, _repair(original, model, warnings=False), key=_thinking_lost)
            return repaired
        return Repair(original, [], findings(faults))
    except RecursionError:
        return Repair(x, [], findings([TOO_DEEP]))


def _thinking_lost(repaired: Repair[Any]) -> int:
    return sum(change.code == "stale_thinking" for change in repaired.changes)


def _repair(original: Any, model: str | None, *, warnings: bool) -> Repair[Any]:
    is_request = type(original) is dict
    before = original if is_request else {"messages": original}
    draft = Draft(plain(before))
    binds = restrictions(model or before.get("model")).binds is not False

    def value() -> Any:
        return draft.body if is_request else draft.body["messages"]

    for _ in range(_MAX_ROUNDS):
        faults = _mend(draft, lambda: scan(value(), model), warnings=warnings, whole=not is_continued(before))
        if not (stale := list(stale_thinking(before, draft.body, binds=binds))):
            break
        draft.mend(stale)
    return Repair(value(), draft.changes, findings(faults))


def _mend(draft: Draft, look: Callable[[], list[Fault]], *, warnings: bool, whole: bool) -> list[Fault]:
    """Fix what `look` finds until it finds nothing that can be fixed, and return what it found then.

    `whole` says that the draft holds the conversation from its start, which is where citations count from.
    """
    for _ in range(_MAX_ROUNDS):
        faults = look()
        stages = [_stage(fault) if warnings or fault.severity == "error" else None for fault in faults]
        if any(fault.path[2:] == ("role",) and fault.path[0] == "messages" for fault in faults):
            # Skip the order rules until every message has a role. Guessing a role could damage the messages around it.
            stages = [0 if stage == 0 else None for stage in stages]
        first = min((stage for stage in stages if stage is not None), default=None)
        if first is None:
            return faults
        links = Links(draft.body["messages"]) if whole and type(draft.body.get("messages")) is list else None
        if first == _PAIRING:
            pairing.mend_pairing(draft, continued=is_continued(draft.body), rename_reused=warnings)
        else:
            draft.mend(fault for fault, stage in zip(faults, stages, strict=True) if stage == first)
        if links:
            draft.mend(links.faults(draft.body["messages"]))
    return look()


def _stage(fault: Fault) -> int | None:
    if fault.fix:
        return _STAGES.get(fault.code, 0)
    return _PAIRING if fault.code in pairing.CODES else None


def mend_errors(messages: list[Json], *, ignore: tuple[str, ...] = ()) -> list[Json]:
    """For the loop's own use: mend in place only what the API is known to reject, and keep all thinking."""
    draft = Draft({"messages": messages})

    def is_wanted(fault: Fault) -> bool:
        if fault.code in _KEPT_IN_REPLY:
            return bool(draft.body["messages"][fault.path[1]]["role"] != "assistant")
        # That fix moves output out of the result, where the caller would not find it.
        return fault.code not in (*ignore, "tool_reference_mixed")

    _mend(draft, lambda: list(filter(is_wanted, scan(draft.body["messages"]))), warnings=False, whole=False)
    mended: list[Json] = draft.body["messages"]
    return mended
