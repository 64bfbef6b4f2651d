"""Prints timelines at the terminal."""

from toolbound._audit.lines import duration, headline, line, status_tone
from toolbound._core.text import shorten
from toolbound._core.values import Json
from toolbound.cli._terminal import STYLES, say


def print_timelines(views: list[Json], next_steps: list[list[str]]) -> None:
    for view, steps in zip(views, next_steps, strict=True):
        if view is not views[0]:
            say()
        _print_timeline(view)
        for text in ["", *steps] if steps else ():
            say(text)


def _print_timeline(view: Json) -> None:
    say((view["id"], "bold"), "  ", (view["status"], STYLES[status_tone(view["status"])]))
    for facts in headline(view):
        say((facts, "dim"))
    say(("prompt  ", "dim"), shorten(view["prompt"], 300))
    say()
    for step in view["steps"]:
        title, state, tone, facts, details = line(step)
        title = f"  {title}" if "id" in step else title
        took = duration(step["seconds"]) if step["seconds"] else ""
        say(
            (f"{step['start']:>7.2f}  ", "dim"),
            (f"{title:<20} ", "bold"),
            (f"{state:<10}", STYLES[tone]),
            f"{took:>8}  {facts}",
        )
        for label, text in details:
            # Never shorten what someone was asked, or what they said. An approver or an auditor must see all of it.
            is_whole = step["kind"] in ("held", "decision", "question", "answer")
            say((f"{label:>19}  ", "dim"), text if is_whole else shorten(text, 200))
    if any("***" in str([call["input"], call.get("arguments")]) for call in view["pending"]):
        say()
        say(("Part of a waiting call is masked. Read it with --reveal before you act on it.", "yellow"))
