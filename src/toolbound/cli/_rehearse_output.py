"""What `toolbound rehearse` says before it spends, while it works, and in JSON."""

import asyncio
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict

from toolbound._core import money
from toolbound._core.text import counted
from toolbound._core.values import Json
from toolbound._model.clients import Clients
from toolbound._runtime import Case, Rehearsal, Rehearser, Settings, figures, parts_of
from toolbound.cli._rehearse_cases import Cases
from toolbound.cli._terminal import console


def plan(rehearser: Rehearser, cases: Cases) -> Iterator[str]:
    chosen, tries = len(cases.names), rehearser.tries
    which = ""
    if chosen < cases.among and cases.seed is not None:
        which = f" (a sample of {cases.among:,}, with --seed {cases.seed})"
    elif chosen < cases.among:
        which = f" (the {'first' if cases.are_files else 'newest'} of {cases.among:,}; --limit takes more)"
    yield f"Rehearsing {counted(chosen, 'case')}{which}, {tries:,} {'try' if tries == 1 else 'tries'} each."
    stored = "The case files'" if cases.are_files else "Their unmasked"
    places = dict.fromkeys(_destinations(rehearser.runner.settings, None))
    yield f"{stored} prompts, histories and results go to {', and '.join(places)}."
    reads = "Reads without a recorded result really run. No write runs." if rehearser.live_reads else "No tool runs."
    cost = rehearser.most_cost
    yield f"{reads} " + (f"No case begins once {money.for_people(cost)} is spent." if cost else "No --max-cost is set.")


def _destinations(agent: Settings, client: object) -> Iterator[str]:
    """A sub-agent may have a client of its own."""
    client = agent.client or client
    yield f"{' or '.join([agent.model, *agent.fallback])} at {asyncio.run(_host(client))}"
    for inner in agent.sub_agents:
        yield from _destinations(inner, client)


async def _host(client: object) -> str:
    """Without the rest of the URL, which can hold a credential. This sends nothing, but needs an event loop."""
    clients = Clients(client)
    endpoint = clients.get().endpoint
    await clients.close()
    return f"{endpoint.host}:{endpoint.port}"


@contextmanager
def progress_bar(total: int) -> Iterator[Callable[[Case], None]]:
    """Yields the function that is told of each case."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}", markup=False)
    verdicts = Counter[str]()
    bar = Progress(*columns, console=console(sys.stderr), transient=True, disable=not sys.stderr.isatty())
    task = bar.add_task("", total=total)

    def advance(case: Case) -> None:
        verdicts[case.verdict] += 1
        bar.update(task, advance=1, description=", ".join(f"{n:,} {verdict}" for verdict, n in verdicts.items()))

    with bar:
        yield advance


def as_json(report: Rehearsal, cases: Cases | None) -> Json:
    return {
        "totals": figures(report),
        "stopped": report.stopped,
        "seed": cases and cases.seed,
        "stranded": report.stranded,
        "cases": list(map(_case, report.cases)),
    }


def _case(case: Case) -> Json:
    judged = parts_of(case)[1]
    return {
        "run_id": case.run_id,
        "verdict": case.verdict,
        "tries": len(judged),
        "agreeing": case.agreeing,
        "differences": list(map(asdict, case.differences)),
        "unrecorded": sorted({name for each in judged for name in each.unrecorded}),
        "error": case.error and {"type": case.error.type, "message": case.error.message},
    }
