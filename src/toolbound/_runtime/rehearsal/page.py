"""A rehearsal as one HTML page, with old and new side by side. It is masked, needs no script, and loads nothing."""

from importlib.resources import files

from toolbound._audit.page import document, escaped
from toolbound._core import money
from toolbound._core.text import counted, printable_json, shorten
from toolbound._core.values import Json
from toolbound._runtime.rehearsal.comparing import Difference, arguments_in
from toolbound._runtime.rehearsal.report import Case, Judged, Rehearsal, headline, parts_of
from toolbound._runtime.rehearsal.turns import Recap

_TONES = {"changed": "bad", "unsure": "wary", "same": "good"}
# More would make a page that a browser opens slowly, and that nobody reads.
_MOST_OPEN, _LONGEST_TEXT = 20, 4000


def page(rehearsal: Rehearsal) -> str:
    cases = sorted(rehearsal.cases, key=lambda case: (list(_TONES).index(case.verdict), not case.differences))
    first, *rest = headline(rehearsal)
    stranded = "".join(f"<li>{escaped(line)}" for line in rehearsal.stranded)
    main = f"""
<h1>{escaped(first)}</h1>
<p class="facts">{"<br>".join(map(escaped, rest))}</p>
{stranded and f'<section class="stranded bad"><b>A deploy would strand</b><ul>{stranded}</ul></section>'}
{"".join(_case(case, number < _MOST_OPEN and case.verdict != "same") for number, case in enumerate(cases))}"""
    return document("Rehearsal", main, files(__package__).joinpath("page.css").read_text("utf-8"))


def _case(case: Case, is_open: bool) -> str:
    before, judged, get_view = parts_of(case)
    view = get_view()
    agreeing = f"{case.agreeing} of {len(judged)} tries agree" if judged[1:] else ""
    # A try that differs says more than one that agrees, so those come first.
    tries = sorted(enumerate(zip(judged, view["new"], strict=False), 1), key=lambda each: each[1][0].verdict == "same")
    new = "".join(
        _side(f"Try {number}" if judged[1:] else "Now", each.summary, side, each.differences, _doubt(each))
        for number, (each, side) in tries
    )
    # Free text differs every time. It is in the columns, and is listed only where nothing else differs.
    listed = [each for each in case.differences if each.kind != "reworded"] or case.differences[:1]
    lines = [*listed, *([f"could not be played: {case.error}"] if case.error else [])]
    return f"""
<details class="case"{" open" * is_open}><summary>
<span><span class="state {_TONES[case.verdict]}">{case.verdict}</span></span><code>{escaped(case.run_id)}</code>
<span>{escaped(shorten(view["prompt"], 200))}</span><span class="time">{agreeing}</span>
</summary>
<dl class="said"><dt>Prompt<dd>{escaped(shorten(view["prompt"], _LONGEST_TEXT))}</dd>
{"<dt>Found<dd>" * bool(lines)}{"<br>".join(map(escaped, lines))}</dl>
<div class="sides"><div>{_side("Then", before, view["old"], case.differences, "")}</div><div>{new}</div></div>
</details>"""


def _doubt(judged: Judged) -> str:
    if judged.verdict == "unsure" and judged.unrecorded:
        return f"No result is recorded for its read of {', '.join(sorted(set(judged.unrecorded)))}."
    return ""


def _side(title: str, recap: Recap, side: Json, differences: list[Difference], doubt: str) -> str:
    is_old = title == "Then"
    ending = "ended at a write" if not is_old and recap.reason == "cancelled" else recap.reason or recap.status
    facts = [ending, counted(recap.rounds, "round"), counted(recap.approvals, "approval"), money.for_people(recap.cost)]
    calls = "".join(_call(call, differences, is_old) for call in side["calls"])
    text = side["text"] and f"<blockquote>{escaped(shorten(side['text'], _LONGEST_TEXT))}</blockquote>"
    return f"<h2>{title} <small>{escaped(' · '.join(facts))}</small></h2>{calls}{text}<p>{escaped(doubt)}</p>"


def _call(call: Json, differences: list[Difference], is_old: bool) -> str:
    own = [d for d in differences if d.tool == call["name"] and (d.old if is_old else d.new) == call["input"]]
    marked = arguments_in(path for each in own if each.kind == "values" for path in each.fields)
    fields = "".join(
        f"<dt>{escaped(name)}<dd{' class=marked' * (name in marked)}>"
        f"{escaped(shorten(printable_json(value), _LONGEST_TEXT))}</dd>"
        for name, value in call["input"].items()
    )
    has_changed = any(each.kind not in ("masked", "reworded") for each in own)
    # A new write is only noted, so what ended it says nothing about the write.
    is_noted = has_changed and not is_old and call["outcome"] in ("pending", "not_run")
    outcome = "not made" if is_noted else call["reason"] or call["outcome"]
    result = call["result"] and not is_noted and f"<dt>result<dd class=result>{escaped(call['result'])}</dd>"
    return f"""<div class="asked {"bad" if has_changed else "model" if call["is_write"] else "plain"}">
<b>{escaped(call["name"])}</b> <small>{"write" if call["is_write"] else "read"} · {escaped(outcome)}</small>
<dl>{fields}{result or ""}</dl></div>"""
