"""Chooses the cases of `toolbound rehearse`. Only their names are kept, and each is read when its turn comes."""

import heapq
import secrets
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from toolbound._core.errors import DefinitionError, JournalError, RunNotFound
from toolbound._core.text import digest
from toolbound._runtime import (
    Run,
    Runner,
    Selection,
    Settings,
    Store,
    StoredRuns,
    Unreachable,
    blocking,
    every_tool,
    read_case,
    state_of,
)

DEFAULT_LIMIT = 100


class Choice(NamedTuple):
    """The first `limit` cases, and of those a `sample`."""

    limit: int | None
    sample: int | None
    seed: int | None


@dataclass
class Cases:
    """The ids of runs, or the paths of case files.

    Attributes:
        among: How many there were to choose from.
        seed: Set if they are a sample.
        unreadable: Why each run that is damaged was left out.
        had_deps: One of the runs that were read so far was started with `deps`.
    """

    names: list[str]
    are_files: bool
    among: int
    seed: int | None = None
    unreadable: list[str] = field(default_factory=list)
    had_deps: bool = False

    async def read(self, runner: Runner) -> AsyncIterator[Run | str]:
        for name in self.names:
            if self.are_files:
                yield name
            elif run := await self._run(runner, name):
                self.had_deps |= state_of(run).started.has_deps
                yield run

    async def _run(self, runner: Runner, run_id: str) -> Run | None:
        try:
            # A service may have erased or resumed it since it was chosen.
            with suppress(RunNotFound):
                run = await StoredRuns(runner).get(run_id)
                return None if run.status == "running" else run
        except Unreachable:
            raise
        except JournalError as error:
            self.unreadable.append(f"{run_id}: {error}")
        return None


def cases_in_files(given: list[Path], agent: Settings, choice: Choice) -> Cases:
    for path in (each for each in given if not each.exists()):
        raise DefinitionError(f"There is no case file or folder {path}.")
    paths = (path for each in given for path in (sorted(each.rglob("*.json")) if each.is_dir() else [each]))
    cases = _chosen({path.resolve(): str(path) for path in paths}.values(), choice, are_files=True)
    # A mistake in the last file should not show only when the others are paid for.
    tools = every_tool(agent)
    for name in cases.names:
        read_case(name, tools)
    return cases


def cases_in_journal(store: Store, selection: Selection, agent: str | None, choice: Choice) -> Cases:
    """Agents may share a journal. By default, the cases are the runs of this name, or else those that have none."""
    if selection.agent is None and agent and blocking(store.summaries(1, Selection(agent=agent))):
        selection = replace(selection, agent=agent)
    if choice.limit is None and choice.sample is None:
        choice = choice._replace(limit=DEFAULT_LIMIT)
    runs = (run for run in store.every_summary(selection) if run.agent == selection.agent)
    # A run without a position was cancelled in the queue, and never began.
    return _chosen((run.id for run in runs if run.phase.status != "running" and run.position), choice, are_files=False)


def _chosen(names: Iterable[str], choice: Choice, *, are_files: bool) -> Cases:
    cases = Cases([], are_files, among=0)

    def counting() -> Iterator[str]:
        for name in names:
            cases.among += 1
            yield name

    each = counting()
    if choice.sample is None:
        cases.names = list(islice(each, choice.limit))
        for _ in each:
            pass
        return cases
    cases.seed = secrets.randbelow(10**6) if choice.seed is None else choice.seed
    # Ranked by a hash, a seed gives mostly the same sample also when the journal has grown meanwhile.
    cases.names = heapq.nsmallest(
        choice.sample, islice(each, choice.limit), lambda name: digest(f"{cases.seed} {name}")
    )
    return cases
