"""Reads a case file, which a person may have edited, as a turn that went as the file expects.

`case_format` has its fields, and `case_writing` makes one.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from toolbound._core.entries import Doubts, Inherited
from toolbound._core.errors import DefinitionError
from toolbound._core.ledger import Ledger, Row
from toolbound._core.loading import Loaded
from toolbound._core.text import printable
from toolbound._core.values import Caller, Json, Reason
from toolbound._runtime.rehearsal.matching import gap_between
from toolbound._runtime.rehearsal.turns import Recap, Recorded, StoredTurn
from toolbound._tools.redaction import MASK
from toolbound._tools.spec import Spec
from toolbound.history._files.syntax import Unreadable

if TYPE_CHECKING:
    from toolbound._runtime.rehearsal.case_format import CaseFile, RecordedCall


def read_case(path: str | os.PathLike[str], tools: Mapping[str, Spec] | None = None) -> StoredTurn:
    """`tools` are those of the agent that will play it, if it is known. This blocks."""
    from toolbound._runtime.rehearsal.case_format import parse_case

    try:
        case = parse_case(Path(path).read_bytes())
        if tools is not None:
            _require_writers(case, tools)
        return _turn(case)
    except OSError as error:
        why = f"{path} cannot be read as a case file: {str(error.strerror).lower()}."
    except Unreadable as error:
        place = f", line {error.place[0]}, column {error.place[1]}" if error.place else ""
        why = f"{path}{place}: {error}."
    raise DefinitionError(printable(why))


def _require_writers(case: "CaseFile", tools: Mapping[str, Spec]) -> None:
    """A tool that wrote at the time and is gone is a change of the agent, which the report shows. Others are slips."""
    from toolbound._runtime.rehearsal.case_format import hint

    wrote = {call.tool for call in case.recorded.calls if call.is_write}
    for number, write in enumerate(case.expect.writes):
        tool, place = tools.get(write.tool), f"expect.writes[{number}].tool"
        if write.tool in wrote:
            continue
        if not tool:
            raise Unreadable(f"{place}: the agent has no tool `{write.tool}`{hint(write.tool, tools)}")
        if not tool.facts.of(write.input).is_write:
            raise Unreadable(f"{place}: `{write.tool}` makes no write itself, and only writes are compared")


def _turn(case: "CaseFile") -> StoredTurn:
    then, guard, ending = case.recorded, case.guard, case.expect.ending
    status, reason = ("stopped", ending) if ending in get_args(Reason) else (ending, None)
    checks = tuple(case.expect.may_fail_checks)
    # As a doubt, untrusted content would also mean that the history has gaps, and `trust` would accept less.
    ledger = Ledger()
    ledger.add([Row("untrusted")] * guard.untrusted_content + [Row("waived", name) for name in guard.waived_for])
    try:
        caller = Caller(case.caller.id, case.caller.scopes, case.caller.tenant) if case.caller else None
    except DefinitionError as error:
        raise Unreadable(f"caller: {str(error).removesuffix('.')}") from None
    return StoredTurn(
        run_id=case.run,
        prompt=case.prompt,
        history=[dict(message) for message in case.history],
        caller=caller,
        untrusted=guard.untrusted_prompt,
        system=case.system,
        context=case.context,
        model=then.model,
        is_screened=then.is_screened,
        calls=_expected_calls(case),
        earlier=list(map(_recorded, then.earlier_reads)),
        summary=Recap(status, reason, then.rounds, then.approvals, then.cost, checks, then.text),
        doubts=Doubts(
            unknown=tuple(guard.unknown_writes),
            untrusted=guard.untrusted_history,
            writes=tuple(guard.untold_writes),
            tools=tuple(guard.writers),
            restored=guard.restored,
        ),
        ledger=ledger,
        inherited=Inherited(loaded=Loaded(tuple(case.loaded.found), case.loaded.has_cut, tuple(case.loaded.offered))),
    )


def _recorded(call: "RecordedCall") -> Recorded:
    return Recorded(
        call.tool, call.input, call.is_write, call.outcome, call.reason, call.result, call.edit, call.defaults
    )


def _expected_calls(case: "CaseFile") -> list[Recorded]:
    """The recorded reads, and the expected writes. A write keeps its result and decision only with its values."""
    calls = list(map(_recorded, case.recorded.calls))
    made, writes = [call for call in calls if call.is_write], list[Recorded]()
    # A try ends at a write that nobody decided on, and so could never show the new ending.
    must_go_on = case.expect.ending == "answered" != case.recorded.ending
    for write in case.expect.writes:
        fresh = Recorded(write.tool, write.input, is_write=True, result=write.result)
        same = [call for call in made if _fits(fresh, call, call.input)]
        edited = [call for call in made if call.edit is not None and _fits(fresh, call, call.edit)]
        found = min(same or edited, key=lambda call: call.input != write.input, default=None)
        made = [call for call in made if call is not found]
        masked = _masked_in(write.input, found) if found else ()
        if not found or "result" in write.model_fields_set or (must_go_on and found.outcome == "pending"):
            writes.append(replace(fresh, defaults=found.defaults, masked=masked) if found else fresh)
        else:
            writes.append(replace(found, input=write.input, edit=found.edit if same else None, masked=masked))
    return [*(call for call in calls if not call.is_write), *writes]


def _masked_in(expected: Json, call: Recorded) -> tuple[str, ...]:
    """The masks that the export has left. One that a person wrote over a plain value means that any value will do."""
    then = call.defaults | (call.edit or {}) | call.input
    given = call.defaults | expected
    return tuple(name for name in given if _has_mask(given[name]) and _has_mask(then.get(name)))


def _has_mask(value: object) -> bool:
    """A longer run of stars is the text's own, as in "card ****1234"."""
    return MASK in re.findall(r"\*+", str(value))


def _fits(expected: Recorded, call: Recorded, given: Json) -> bool:
    if expected.name != call.name:
        return False
    return not gap_between(None, expected, call.defaults | expected.input, call.defaults | given).values
