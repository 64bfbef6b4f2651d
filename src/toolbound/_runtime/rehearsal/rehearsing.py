"""Rehearses many turns, a few at a time, and keeps only a summary of each in memory."""

import asyncio
import os
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable
from dataclasses import dataclass, field, replace
from decimal import Decimal
from itertools import count
from typing import Any, TypeAlias

from toolbound._audit.masking import Masker, sensitive_fields
from toolbound._core import money
from toolbound._core.errors import DefinitionError, RunNotFound, ToolboundError
from toolbound._core.text import shorten, text_of
from toolbound._core.values import Caller, Failure, Json, require_number
from toolbound._runtime.rehearsal.comparing import compare, masked
from toolbound._runtime.rehearsal.report import Case, Judged, Rehearsal, Shelf
from toolbound._runtime.rehearsal.stand_ins import every_tool, stand_in
from toolbound._runtime.rehearsal.stranding import stranded_in
from toolbound._runtime.rehearsal.trying import Try, Understudy
from toolbound._runtime.rehearsal.turns import Recap, StoredTurn, turn_of
from toolbound._runtime.run import Run, state_of
from toolbound._runtime.runner import Runner
from toolbound._tools.redaction import MASK, hidden_values
from toolbound._tools.sensitive import Revealed, Secrets

Source: TypeAlias = Run | str | os.PathLike[str]
Sources: TypeAlias = Source | Iterable[Source] | AsyncIterable[Source]
# After so many cases in a row that the API has failed, the rest would fail too.
_MOST_FAILURES = 5
_LONGEST_RESULT = 2000
_OUT_OF_TIME = Failure("timeout", "The try ran out of time. The API is slow, or Limits.seconds is too low.")


@dataclass
class Rehearser:
    """`report` grows as cases are done, so that it is of use after an interruption too.

    Attributes:
        deps_for: Gives the `deps` for a turn's caller.
        most_cost: No case begins once so much is spent.
    """

    runner: Runner
    deps_for: Callable[[Caller | None], Awaitable[object]]
    tries: int = 1
    live_reads: bool = False
    at_once: int = 1
    most_cost: Decimal | None = None
    on_case: Callable[[Case], object] = lambda case: None
    report: Rehearsal = field(default_factory=Rehearsal)

    def __post_init__(self) -> None:
        require_number("tries", self.tries)
        self._agent = stand_in(self.runner.settings, live_reads=bool(self.live_reads))
        self._tools, self._shelf = every_tool(self._agent), Shelf()
        self._places: dict[int, int] = {}
        self._spent, self._failures = money.NOTHING, 0

    async def rehearse(self, sources: Sources) -> Rehearsal:
        each, numbers, taking = self._each(sources), count(), asyncio.Lock()

        async def work() -> None:
            while True:
                async with taking:
                    if (source := await anext(each, None)) is None or self._must_stop():
                        return
                    number = next(numbers)
                self._add(number, await self._case(source))

        workers = [asyncio.create_task(work()) for _ in range(self.at_once)]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
            await asyncio.gather(*workers, return_exceptions=True)
            self.report.cases.sort(key=lambda case: self._places[id(case)])
        return self.report

    async def _each(self, sources: Sources) -> AsyncIterator[Source]:
        if isinstance(sources, AsyncIterable):
            async for source in sources:
                yield source
            return
        one_by_one = iter([sources] if isinstance(sources, Run | str | os.PathLike) else sources)
        # The next one may be read from a journal.
        while (source := await self.runner.threads.run(next, one_by_one, None)) is not None:
            yield source

    def _must_stop(self) -> bool:
        if self._failures >= _MOST_FAILURES:
            self.report.stopped = f"the API failed in {_MOST_FAILURES} cases in a row."
        elif self.most_cost is not None and self._spent >= self.most_cost:
            self.report.stopped = f"it has spent {money.for_people(self._spent)}, and so reached its limit."
        return bool(self.report.stopped)

    def _add(self, number: int, case: Case) -> None:
        self._failures = self._failures + 1 if case.error and case.error.type != "not_played" else 0
        self._places[id(case)] = number
        self.report.cases.append(case)
        self.on_case(case)

    async def _case(self, source: Source) -> Case:
        threads = self.runner.threads
        try:
            turn = await threads.run(self._read, source)
        except RunNotFound as error:
            if not isinstance(source, Run):
                raise
            # It has been erased since it was listed.
            return self._shelved(StoredTurn(run_id=source.id, prompt=""), [], [_not_played(str(error))])
        deps, tries, judged = await self.deps_for(turn.caller), list[Try](), list[Judged]()
        for _ in range(self.tries):
            try:
                tries.append(await Understudy(self.runner, self._agent, turn).play(deps))
            except ToolboundError as error:
                judged.append(_not_played(_mask(turn, None)(str(error))))
                break
            judged.append(await threads.run(self._judged, turn, tries[-1]))
            self._spent = money.ARITHMETIC.add(self._spent, judged[-1].summary.cost or 0)
            if judged[-1].error:
                break
        return await threads.run(self._shelved, turn, tries, judged)

    def _read(self, source: Source) -> StoredTurn:
        if isinstance(source, str | os.PathLike):
            from toolbound._runtime.rehearsal.case_files import read_case

            return read_case(source, self._tools)
        if not isinstance(source, Run) or state_of(source).is_sub_agent:
            raise DefinitionError(f"rehearse takes stored runs and the paths of case files, not {source!r}.")
        self.report.stranded += stranded_in(state_of(source), self.runner.settings)
        return turn_of(source)

    def _judged(self, turn: StoredTurn, tried: Try) -> Judged:
        state, mask = state_of(tried.run), _mask(turn, tried)
        summary = Recap.of(state)
        # A sub-agent's outage reaches its parent only as a failed call.
        failed = (run.ended.error for run in state.family if run.ended.reason == "api_error")
        if error := next(failed, None):
            return Judged("unsure", [], summary._replace(text=""), error=replace(error, message=mask(error.message)))
        verdict, found = compare(turn, tried, summary, self._tools)
        # An API that hangs gives no error, and only uses up the time.
        if verdict != "same" and any(run.ended.reason == "deadline" for run in state.family):
            return Judged("unsure", [], summary._replace(text=""), error=_OUT_OF_TIME)
        return Judged(verdict, [masked(each, mask) for each in found], summary._replace(text=""), (*tried.unrecorded,))

    def _shelved(self, turn: StoredTurn, tries: list[Try], judged: list[Judged]) -> Case:
        # An answer's type may be one that cannot be pickled, so it is parsed again when it is asked for.
        get, output = self._shelf.put([state_of(each.run) for each in tries]), self._agent.output
        view = self._shelf.put(_view(turn, tries))
        return Case(turn.run_id, turn.summary._replace(text=""), judged, lambda: [Run(s, output) for s in get()], view)


def _not_played(why: str) -> Judged:
    return Judged("unsure", [], Recap("stopped", cost=money.NOTHING), error=Failure("not_played", why))


def _mask(turn: StoredTurn, tried: Try | None) -> Callable[[Any], Any]:
    """The stored conversation knows secrets that came later, and the try those of fields that are newly sensitive."""
    maskers, secrets = [turn.masker] if turn.masker else [], Secrets()
    secrets.add(Revealed(turn.credentials))
    if tried:
        state = state_of(tried.run)
        # The try may not repeat the stored call in which such a field held a value.
        for call in (*turn.earlier, *turn.calls):
            held = hidden_values([call.input, call.edit, call.result], sensitive_fields(state, call.name))
            secrets.add(Revealed(frozenset(held)))
        maskers.append(Masker(state))
    maskers.append(Masker(secrets=secrets))

    def mask(value: Any) -> Any:
        for masker in maskers:
            value = masker.text(value)
        return value

    return mask


def _view(turn: StoredTurn, tries: list[Try]) -> Json:
    """The prompt, and the calls and the last text of the stored run and of each try."""
    maskers = [_mask(turn, each) for each in tries] or [_mask(turn, None)]

    def mask(value: Any) -> Any:
        for each in maskers:
            value = each(value)
        return value

    def masked_input(given: Json) -> Any:
        # Fields cannot be told apart in input that did not parse.
        return {"INVALID_JSON": MASK} if "INVALID_JSON" in given else mask(given)

    def side(calls: Iterable[tuple[Any, Json, bool]], text: str) -> Json:
        shown = (
            {"name": call.name, "input": masked_input(given), "is_write": is_write, "outcome": call.outcome}
            | {"reason": call.reason, "result": shorten(mask(text_of(call.result)), _LONGEST_RESULT)}
            for call, given, is_write in calls
        )
        return {"calls": list(shown), "text": mask(text)}

    def of_try(tried: Try) -> Json:
        calls = state_of(tried.run).every_call()
        asked = ((call, call.asked or call.input, run.settings.known_facts(call).is_write) for run, call in calls)
        return side(asked, tried.run.last_text)

    old = side(((call, call.input, call.is_write) for call in turn.calls), turn.summary.text)
    return {"prompt": mask(text_of(turn.prompt)), "old": old, "new": list(map(of_try, tries))}
