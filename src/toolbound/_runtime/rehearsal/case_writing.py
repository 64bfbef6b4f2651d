"""Writes a stored turn as a masked case file."""

from toolbound._core.blocks import without_thinking
from toolbound._core.entries import Inherited
from toolbound._core.errors import RunConflict
from toolbound._core.text import printable_json
from toolbound._core.values import Json
from toolbound._runtime.rehearsal.case_masking import CaseMasker
from toolbound._runtime.rehearsal.turns import Recorded, StoredTurn, turn_of
from toolbound._runtime.run import Run, continue_in_memory


def case_text(run: Run) -> str:
    """This may read the run's journal, and blocks."""
    from toolbound._runtime.rehearsal.case_format import CaseFile

    state = continue_in_memory(run)[1]
    if state.started.is_queued:
        raise RunConflict(f"Run {state.id} has not started, so there is nothing to export yet.")
    turn = turn_of(run)
    masker, then, caller = CaseMasker(state, turn), turn.summary, turn.caller
    calls, ending = [_call(each, masker) for each in turn.calls], then.reason or then.status
    writes = [{"tool": each["tool"], "input": each["input"]} for each in calls if each["is_write"]]
    loaded = (turn.inherited or Inherited()).loaded
    fields: Json = {
        "format": 1,
        "run": masker.value(turn.run_id),
        "expect": {"writes": writes, "ending": ending, "may_fail_checks": then.checks},
        "prompt": masker.content(turn.prompt),
        "context": masker.value(turn.context),
        "guard": _guard(turn, masker) | {"untrusted_history": state.ancestry()[0].started.doubts.untrusted},
        "recorded": {
            "model": turn.model,
            "ending": ending,
            "text": masker.value(then.text),
            "rounds": then.rounds,
            "approvals": then.approvals,
            "cost": then.cost,
            "is_screened": turn.is_screened,
            "calls": calls,
            "earlier_reads": [_call(each, masker) for each in turn.earlier],
        },
        "system": masker.content(turn.system),
        "loaded": {"found": loaded.found, "offered": loaded.offered, "has_cut": loaded.has_cut},
        "history": masker.content(without_thinking(turn.history)),
    }
    if caller:
        name, tenant, *scopes = masker.value([caller.id, caller.tenant, *sorted(caller.scopes)])
        fields["caller"] = {"id": name, "tenant": tenant, "scopes": scopes}
    written = CaseFile.model_validate(fields).model_dump(exclude_defaults=True)
    if then.cost is not None:
        written["recorded"]["cost"] = f"{then.cost:f}"
    return f"{printable_json(written, 2)}\n"


def _call(call: Recorded, masker: CaseMasker) -> Json:
    return {
        "tool": call.name,
        "input": masker.value(call.input),
        "is_write": call.is_write,
        "edit": masker.value(call.edit),
        "outcome": call.outcome,
        "reason": call.reason,
        "result": masker.content(call.result),
        "defaults": masker.value(call.defaults),
    }


def _guard(turn: StoredTurn, masker: CaseMasker) -> Json:
    inherited, doubts = turn.inherited or Inherited(), turn.doubts
    if turn.parent:
        doubts |= turn.ledger.export(turn.parent.position.number, shown=inherited.shown)
    return {
        "untrusted_prompt": turn.untrusted,
        "untrusted_content": doubts.untrusted,
        "waived_for": sorted(turn.ledger.rows.get("waived", ())),
        "unknown_writes": doubts.unknown,
        "untold_writes": masker.fingerprints({*doubts.writes, *doubts.elsewhere}, doubts.tools),
        "writers": doubts.tools,
        "restored": doubts.restored or inherited.restored,
    }
