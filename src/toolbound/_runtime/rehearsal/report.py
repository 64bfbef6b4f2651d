"""What a rehearsal hands back, and how it prints."""

import pickle
import tempfile
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from math import comb
from statistics import fmean
from typing import Any, NamedTuple

from toolbound._core import money
from toolbound._core.text import counted, printable
from toolbound._core.values import Failure, Json
from toolbound._runtime.rehearsal.comparing import Difference, Verdict
from toolbound._runtime.rehearsal.turns import Recap
from toolbound._runtime.run import Run

_MOST_PRINTED, _MOST_REWORDED = 50, 3


class Shelf:
    """Keeps what is large out of memory, in a file that has no name and goes with this object."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (closed by the finalizer)
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def put(self, value: object) -> Callable[[], Any]:
        """Returns a function that gets a copy back."""
        data = pickle.dumps(value)
        with self._lock:
            start, size = self._file.seek(0, 2), self._file.write(data)

        def get() -> Any:
            with self._lock:
                self._file.seek(start)
                return pickle.loads(self._file.read(size))

        return get


class Judged(NamedTuple):
    """One try. `unrecorded` names the reads that had no result, and `error` is set if it could not be judged."""

    verdict: Verdict
    differences: list[Difference]
    summary: Recap
    unrecorded: tuple[str, ...] = ()
    error: Failure | None = None


class Case:
    """One stored run, and what the agent made of it.

    Attributes:
        run_id: The stored run's id.
        verdict: `"same"` if every try asked for the same writes and ended in the same way, and `"changed"` if one did
            not. `"unsure"` if one differed after a read without a recorded result, wrote a value that its case file
            masks, or could not be played.
        differences: Each distinct `Difference` of its tries.
        agreeing: How many tries were `"same"`.
        error: The `Failure` that kept a try from being judged, such as an outage of the API, or `None`.
    """

    def __init__(
        self,
        run_id: str,
        before: Recap,
        judged: list[Judged],
        runs: Callable[[], list[Run]],
        view: Callable[[], Json],
    ) -> None:
        self.run_id: str = run_id
        self._before, self._judged, self._runs, self._view = before, judged, runs, view
        verdicts = {each.verdict for each in judged}
        self.verdict: Verdict = "changed" if "changed" in verdicts else "unsure" if "unsure" in verdicts else "same"
        self.differences: list[Difference] = list({str(d): d for each in judged for d in each.differences}.values())
        self.agreeing: int = sum(each.verdict == "same" for each in judged)
        self.error: Failure | None = next((each.error for each in judged if each.error), None)

    @property
    def tries(self) -> list[Run]:
        """Each try as a `Run`, unmasked. One that was ended at a write has stopped as `cancelled`."""
        return self._runs()

    def __repr__(self) -> str:
        return f"<Case {self.run_id} {self.verdict}>"


def parts_of(case: Case) -> tuple[Recap, list[Judged], Callable[[], Json]]:
    """How the stored run went, each try, and a function that gives both sides' calls and texts, masked."""
    return case._before, case._judged, case._view  # noqa: SLF001 (the way in for the rest of toolbound)


@dataclass(repr=False)
class Rehearsal:
    """The result of `Agent.rehearse`. It prints as a masked report, and is true if it has cases and all are `"same"`.

    Attributes:
        cases: A `Case` for each run, in the order in which they were given.
        stranded: A line for each call of those runs that this agent could not finish or settle.
        stopped: Why the rehearsal ended before its last case, or `None`.
    """

    cases: list[Case] = field(default_factory=list)
    stranded: list[str] = field(default_factory=list)
    stopped: str | None = None

    def pass_rate(self, k: int = 1) -> float | None:
        """pass^k: the chance that `k` tries of a case are all `"same"`. It is `None` if no case has so many.

        Args:
            k: The number of tries.
        """
        tries = ((case.agreeing, sum(not each.error for each in parts_of(case)[1])) for case in self.cases)
        chances = [comb(agreeing, k) / comb(judged, k) for agreeing, judged in tries if judged >= k]
        return fmean(chances) if chances else None

    def __bool__(self) -> bool:
        return bool(self.cases) and not self.stopped and all(case.verdict == "same" for case in self.cases)

    def __repr__(self) -> str:
        # pytest shows this when `assert agent.rehearse(…)` fails.
        return "\n".join(map(printable, _lines(self)))


def figures(rehearsal: Rehearsal) -> Json:
    """The totals of a report. Rounds, approvals and cost are of the cases with a try that was played to its end."""
    cases = [parts_of(case) for case in rehearsal.cases]
    whole = [(before, [j.summary for j in judged if _is_whole(j)]) for before, judged, _ in cases]
    whole = [(before, after) for before, after in whole if after]
    most = max((len(judged) for _, judged, _ in cases), default=0)

    def cost(summaries: list[Recap]) -> Decimal | None:
        total = money.total(each.cost for each in summaries)
        return total and money.ARITHMETIC.divide(total, len(summaries))

    def totals(groups: list[list[Recap]]) -> Json:
        counts = {
            name: sum(fmean(getattr(s, name) for s in each) for each in groups) for name in ("rounds", "approvals")
        }
        return {name: round(count, 1) for name, count in counts.items()} | {
            "cost": money.for_json(money.total(map(cost, groups)))
        }

    verdicts = Counter(case.verdict for case in rehearsal.cases)
    return {
        "cases": len(cases),
        **{verdict: verdicts[verdict] for verdict in ("same", "changed", "unsure")},
        "failed": sum(bool(case.error) for case in rehearsal.cases),
        "tries": most,
        "pass": {str(k): rehearsal.pass_rate(k) for k in range(1, most + 1)},
        "compared": len(whole),
        "before": totals([[before] for before, _ in whole]),
        "after": totals([after for _, after in whole]),
        "spent": money.for_json(money.total(each.summary.cost for _, judged, _ in cases for each in judged)),
    }


def _is_whole(judged: Judged) -> bool:
    return not judged.error and judged.summary.reason != "cancelled"


def headline(rehearsal: Rehearsal) -> Iterator[str]:
    found = figures(rehearsal)
    failed = f", of which {found['failed']} could not be played" if found["failed"] else ""
    verdicts = f"{found['same']} same, {found['changed']} changed, {found['unsure']} unsure{failed}"
    yield f"{counted(found['cases'], 'case')}: {verdicts}"
    if rehearsal.stopped:
        yield f"It ended early: {rehearsal.stopped}"
    if found["tries"] > 1:
        rates = ", ".join(f"pass^{k} {rate:.2f}" for k, rate in found["pass"].items() if rate is not None)
        yield f"{found['tries']} tries each: {rates}. Rehearse the unchanged agent to see how much of that is noise."
    if found["compared"]:
        before, after = found["before"], found["after"]
        costs = " → ".join(money.for_people(each["cost"]).removeprefix("cost ") for each in (before, after))
        counts = ", ".join(f"{name} {before[name]:g} → {after[name]:g}" for name in ("rounds", "approvals"))
        yield f"In the {counted(found['compared'], 'case')} played to the end: {counts}, cost {costs}"


def _lines(rehearsal: Rehearsal) -> Iterator[str]:
    yield from headline(rehearsal)
    for verdict in ("changed", "unsure", "same"):
        cases = [
            case for case in rehearsal.cases if case.verdict == verdict and (verdict != "same" or case.differences)
        ]
        most = _MOST_REWORDED if verdict == "same" else _MOST_PRINTED
        for case in cases[:most]:
            yield from ("", *_case_lines(case))
        if cases[most:]:
            yield f"… and {len(cases) - most:,} more {'with other wording' if verdict == 'same' else verdict}"
    if rehearsal.stranded:
        yield from ("", "A deploy would strand:", *(f"  {line}" for line in rehearsal.stranded))


def _case_lines(case: Case) -> Iterator[str]:
    judged = parts_of(case)[1]
    agreeing = f" ({case.agreeing} of {len(judged)} tries agree)" if judged[1:] else ""
    yield f"{case.verdict} {case.run_id}{agreeing}"
    yield from (f"  {each}" for each in case.differences if each.kind != "reworded")
    yield from [f"  {each}" for each in case.differences if each.kind == "reworded"][:1]
    if names := sorted({name for each in judged if each.verdict == "unsure" for name in each.unrecorded}):
        yield f"  after a read with no recorded result: {', '.join(names)}"
    if case.error:
        yield f"  could not be played: {case.error}"
