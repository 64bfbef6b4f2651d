"""The checks that the loop runs by default. Each says what is wrong with an answer, or None."""

from collections.abc import Iterator

from toolbound._answers.claims import FalseClaim, false_claims
from toolbound._answers.freshness import stale_figures
from toolbound._answers.grounds import Grounds
from toolbound._core.text import parse_container, shorten

_MOST_NAMED = 3
_FATES = {"failed": "did not succeed", "waiting": "still waits", "ok": "was for another amount"}


def untrue(answer: str, grounds: Grounds) -> str | None:
    return "; ".join(map(_why_false, false_claims(_prose(answer), grounds)[:_MOST_NAMED])) or None


def _why_false(claim: FalseClaim) -> str:
    write = claim.write
    why = f"the call of `{write.name}` {_FATES[write.fate]}" if write else "no write or tool result bears that out"
    return f'the answer says "{shorten(claim.sentence, 120)}", but {why}'


def stale(answer: str, grounds: Grounds) -> str | None:
    if not (found := stale_figures(_prose(answer), grounds)[:_MOST_NAMED]):
        return None
    stated, tools = ", ".join(each.figure for each in found), ", ".join(sorted({f"`{each.tool}`" for each in found}))
    return f"the answer gives {stated} as current, but that is from an earlier result of {tools}, which has now failed"


def _prose(answer: str) -> str:
    """A typed answer's values, one a line. As JSON, its sentences would all be quotations."""
    return answer if (data := parse_container(answer)) is None else "\n".join(_lines(data))


def _lines(value: object, label: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _lines(item, key.replace("_", " "))
    elif isinstance(value, list):
        for item in value:
            yield from _lines(item, label)
    else:
        # A number needs its field to say what it is.
        yield value if isinstance(value, str) else f"{label} = {value}"


QUICK_CHECKS = {"claims": untrue, "freshness": stale}
