"""A timeline as HTML, with a waterfall of model and tool time. It needs no script, and loads nothing."""

import html
from importlib.resources import files

from toolbound._audit.lines import duration, headline, line, status_tone
from toolbound._core.text import printable, shorten
from toolbound._core.values import Json


def escaped(value: object) -> str:
    return html.escape(printable(str(value), keep="\n\t"))


def style() -> str:
    return files(__package__).joinpath("page.css").read_text("utf-8")


def page(title: str, views: list[Json]) -> str:
    return document(title, "".join(map(fragment, views)))


def document(title: str, main: str, more_style: str = "") -> str:
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escaped(title)} · toolbound</title>
<style>{style()}{more_style}</style>
<main>{main}</main>
</html>
"""


def fragment(view: Json) -> str:
    facts = "<br>".join(map(escaped, headline(view)))
    closing = ("Answer", view["text"]) if view["text"] else ("No answer", view["ending"])
    return f"""
<h1>{escaped(view["id"])} <span class="state {status_tone(view["status"])}">{escaped(view["status"])}</span></h1>
<p class="facts">{facts}</p>
<dl class="said"><dt>Prompt<dd>{escaped(view["prompt"])}</dd><dt>{closing[0]}<dd>{escaped(closing[1])}</dd></dl>
<div class="steps">{"".join(_row(step, view["seconds"] or 1) for step in view["steps"])}</div>
"""


def _row(step: Json, total: float) -> str:
    title, state, tone, facts, details = line(step)
    place = f"left:{step['start'] / total:.2%};width:{step['seconds'] / total:.2%}"
    glance = shorten(" → ".join(text for _, text in details), 200)
    more = "".join(f"<dt>{label}<dd>{escaped(text)}</dd>" for label, text in (("about", facts), *details))
    return f"""
<details class="{step["kind"]}"><summary>
<span class="title">{escaped(title)}</span><span><span class="state {tone}">{escaped(state)}</span></span>
<span class="track"><i class="{tone}" style="{place}"></i></span>
<span class="time">{duration(step["seconds"]) if step["seconds"] else ""}</span>
<span class="glance">{escaped(facts)}<code>{escaped(glance)}</code></span>
</summary><dl>{more}</dl></details>"""
