"""The checks that the loop runs by default. Each says what is wrong with an answer, or None."""

from toolbound._answers.claims import FalseClaim, false_claims
from toolbound._answers.freshness import stale_figures
from toolbound._answers.record import Record
from toolbound._core.text import shorten

_MOST_NAMED = 3
_FATES = {"failed": "did not succeed", "waiting": "still waits"}


def untrue(answer: str, record: Record) -> str | None:
    return "; ".join(map(_why_false, false_claims(answer, record)[:_MOST_NAMED])) or None


def _why_false(claim: FalseClaim) -> str:
    write = claim.write
    why = f"the call of `{write.name}` {_FATES[write.fate]}" if write else "no write or tool result bears that out"
    return f'the answer says "{shorten(claim.sentence, 120)}", but {why}'


def stale(answer: str, record: Record) -> str | None:
    if not (found := stale_figures(answer, record)[:_MOST_NAMED]):
        return None
    stated, tools = ", ".join(each.figure for each in found), ", ".join(sorted({f"`{each.tool}`" for each in found}))
    return f"the answer gives {stated} as current, but that is from an earlier result of {tools}, which has now failed"
