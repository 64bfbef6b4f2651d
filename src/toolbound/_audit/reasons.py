"""The words for why a call waits: its reasons, what its caps have used, and where its values came from."""

import re
from collections.abc import Iterable, Iterator

from toolbound._core.gate import DOUBTS
from toolbound._core.values import Json

_WAITS = DOUBTS | {"external": "its result comes from outside"}
_ORIGINS = {
    "user": "the user's own words",
    "result": "a result of {tool}",
    "approver": "an approver's edit",
    "default": "its default",
    "untrusted": "only an untrusted result of {tool}",
    "unknown": "no trusted source",
}


def in_words(reasons: Iterable[str]) -> str:
    return "; ".join(_WAITS.get(reason, reason) for reason in reasons)


def caps_and_sources(shown: Json) -> Iterator[tuple[str, str]]:
    """Labelled lines about the `caps` and `sources` of a waiting call or a step."""
    for cap in shown.get("caps", ()):
        yield "OVER CAP" if cap["is_passed"] else "within cap", _cap(cap)
        if uses := [f"{run['id'] or 'an erased run'} ({_grouped(run['amount'])})" for run in cap["runs"]]:
            yield "last used by", ", ".join(uses)
    for source in shown.get("sources", ()):
        is_prompt = source["origin"] == "untrusted" and source["tool"] is None
        origin = "only an untrusted prompt" if is_prompt else _ORIGINS[source["origin"]].format(tool=source["tool"])
        yield "source", f"{source['argument']}: {origin}"


def _cap(cap: Json) -> str:
    amount, used, limit = (_grouped(cap[name]) for name in ("amount", "used", "limit"))
    counts = {None: "calls", "function": "a computed amount"}.get(cap["of"], cap["of"])
    each = {None: "caller", "function": "computed key"}.get(cap["per"], cap["per"])
    period = f"in the last {cap['window']}" if cap["window"] else "ever"
    return f"this call adds {amount} to {used} used, and the limit is {limit} ({counts} for each {each}, {period})"


def _grouped(number: str) -> str:
    """With commas between the thousands. A masked number stays as it is."""
    return re.sub(r"^\d+", lambda whole: re.sub(r"\B(?=(\d{3})+$)", ",", whole[0]), number)
