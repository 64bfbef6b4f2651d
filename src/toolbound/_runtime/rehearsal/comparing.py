"""Judges a try by its writes and its ending, and not by the path that it took."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

from toolbound._core.text import printable_json, shorten
from toolbound._core.values import Json
from toolbound._runtime.rehearsal.matching import gap_between
from toolbound._runtime.rehearsal.trying import Try, Wanted
from toolbound._runtime.rehearsal.turns import Recap, Recorded, StoredTurn
from toolbound._tools.spec import Spec

Verdict: TypeAlias = Literal["same", "changed", "unsure"]
# A run that ended so says nothing of how its agent would have ended it.
_BY_CHANCE = ("api_error", "cancelled", "deadline")
_CUT_SHORT = "the stored run was cut short, and might have gone on to it"
_MASKED = "the case file masks it, so put in a made-up value"
_LONGEST_SHOWN = 300


@dataclass(frozen=True)
class Difference:
    """One way in which a try differs from the stored run. It prints as one line, and is masked.

    Attributes:
        kind: A write that is `"added"` or `"missing"`, or has other `"values"`; another `"ending"`; a `"check"` that
            fails now; `"masked"` values, which cannot be compared; or `"reworded"` free text in a write, which alone
            changes no verdict.
        tool: The write's tool, or `None`.
        old: The stored write's input, or how the stored run ended.
        new: The same for the try.
        fields: The paths of the values that differ.
        note: What an operator had made of the stored write, or what else bears on the difference.
    """

    kind: Literal["added", "missing", "values", "ending", "check", "masked", "reworded"]
    tool: str | None = None
    old: Any = None
    new: Any = None
    fields: tuple[str, ...] = ()
    note: str | None = None

    def __str__(self) -> str:
        if self.kind in ("ending", "check"):
            return f"ends as {self.new}, and was {self.old}" if self.kind == "ending" else f"fails the check {self.new}"
        if self.kind == "masked":
            return f"cannot compare {', '.join(self.fields)} of {self.tool} ({self.note})"
        old, new = (_brief(each, self.fields) for each in (self.old, self.new))
        said = {"added": f"adds {self.tool} {new}", "missing": f"lacks {self.tool} {old}"}
        verb = "rewords" if self.kind == "reworded" else "changes"
        return said.get(self.kind, f"{verb} {self.tool} {old} → {new}") + (f" ({self.note})" if self.note else "")


def arguments_in(paths: Iterable[str]) -> set[str]:
    """The arguments that these paths, such as `payee.iban` or `items[0]`, lead into."""
    return {path.split(".")[0].split("[")[0] for path in paths}


def _brief(given: Json | None, paths: tuple[str, ...]) -> str:
    names = arguments_in(paths)
    shown = {name: value for name, value in (given or {}).items() if name in names or not names}
    return shorten(printable_json(shown), _LONGEST_SHOWN)


def compare(turn: StoredTurn, tried: Try, now: Recap, tools: dict[str, Spec]) -> tuple[Verdict, list[Difference]]:
    """This may run validators, and so blocks."""
    found = [*_of_writes(turn, tried, tools), *_of_ending(turn.summary, now, tried)]
    if all(each.kind in ("reworded", "masked") for each in found):
        return "unsure" if any(each.kind == "masked" for each in found) else "same", found
    was_cut_short = turn.summary.reason in _BY_CHANCE or turn.summary.status == "running"
    is_complete = all(any(asked.recorded is each for asked in tried.writes) for each in turn.calls if each.is_write)
    if was_cut_short and is_complete and all(each.kind in ("added", "masked", "reworded") for each in found):
        return "unsure", [replace(each, note=_CUT_SHORT) if each.kind == "added" else each for each in found]
    return "unsure" if tried.unrecorded else "changed", found


def _of_writes(turn: StoredTurn, tried: Try, tools: dict[str, Spec]) -> Iterator[Difference]:
    taken = [asked.recorded for asked in tried.writes]
    # A tool that has since been declared a read makes no write that could be missing.
    writes = (each for each in turn.calls if each.is_write and _still_writes(tools.get(each.name), each))
    left = [each for each in writes if not any(each is other for other in taken)]
    for asked in tried.writes:
        if asked.recorded:
            yield from _of_match(asked, asked.recorded)
        elif others := [each for each in left if each.name == asked.name]:
            gaps = [(gap_between(tools.get(asked.name), each, each.input, asked.input), each) for each in others]
            gap, nearest = min(gaps, key=lambda pair: len(pair[0].values))
            left = [each for each in left if each is not nearest]
            note = "an operator had denied the old values" if nearest.was_denied else None
            yield Difference("values", asked.name, nearest.input, asked.input, gap.values, note)
        else:
            yield Difference("added", asked.name, None, asked.input)
    # After a new write, nobody knows what else the try would have asked for.
    if all(taken):
        for each in left:
            yield Difference(
                "missing", each.name, each.input, note="an operator had denied it" * each.was_denied or None
            )


def _still_writes(tool: Spec | None, recorded: Recorded) -> bool:
    return not tool or tool.facts.of(recorded.input).is_write


def _of_match(asked: Wanted, recorded: Recorded) -> Iterator[Difference]:
    if asked.as_edited:
        old = recorded.input
        fields = tuple(name for name in {**old, **asked.input} if old.get(name) != asked.input.get(name))
        yield Difference("values", asked.name, old, asked.input, fields, "an operator had edited it to just that")
    elif asked.gap.prose:
        yield Difference("reworded", asked.name, recorded.input, asked.input, asked.gap.prose)
    if hidden := tuple(name for name in recorded.masked if name in recorded.input or name in asked.input):
        yield Difference("masked", asked.name, recorded.input, asked.input, hidden, _MASKED)


def _of_ending(then: Recap, now: Recap, tried: Try) -> Iterator[Difference]:
    if checks := [check for check in now.checks if check not in then.checks]:
        yield Difference("check", new=", ".join(checks))
    has_ending = then.status in ("answered", "stopped") and then.reason not in _BY_CHANCE
    if tried.was_halted or (then.status, then.reason) == (now.status, now.reason):
        return
    if has_ending or now.status == "stopped":
        yield Difference("ending", None, then.reason or then.status, now.reason or now.status)


def masked(difference: Difference, mask: Callable[[Any], Any]) -> Difference:
    return replace(
        difference, old=mask(difference.old), new=mask(difference.new), fields=tuple(mask([*difference.fields]))
    )
