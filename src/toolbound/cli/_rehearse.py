"""`toolbound rehearse`."""

import asyncio
import sys
import traceback
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import Annotated, TextIO

import typer

from toolbound._core.errors import DefinitionError, ToolboundError
from toolbound._core.money import as_dollars
from toolbound._core.text import counted
from toolbound._core.values import Caller
from toolbound._runtime import (
    Case,
    Rehearsal,
    Rehearser,
    Runner,
    Selection,
    Settings,
    only_reading,
    parts_of,
    readable,
    rehearsal_page,
    runner_of,
    stranded_in_journal,
    with_settings,
)
from toolbound.cli import _rehearse_output as output
from toolbound.cli._files import require_room_for_page, write_file
from toolbound.cli._keyboard import Keyboard, yes_or_no
from toolbound.cli._loading import load_agent, load_function
from toolbound.cli._options import AgentsJournalOption, BaseUrlOption, DepsOption, JsonOption, chosen_client, journal_of
from toolbound.cli._rehearse_cases import DEFAULT_LIMIT, Cases, Choice, cases_in_files, cases_in_journal
from toolbound.cli._runs import filters
from toolbound.cli._terminal import FAILED, INCOMPLETE, INTERRUPTED, print_json, reserved_stdout, say

_INTERRUPTED = "it was interrupted."
_NO_DEPS = "runs were started with deps, which are not stored. If the guard or a check uses them, give --deps."
_NO_RUNS = "No ended or waiting run matches. For the runs of an agent with another name, give --agent NAME."


def rehearse(
    target: Annotated[str, typer.Argument(metavar="MODULE:NAME", help="The changed Agent or AsyncAgent.")],
    files: Annotated[
        list[Path] | None, typer.Argument(help="Case files, or folders of them, in place of the journal's runs.")
    ] = None,
    journal: AgentsJournalOption = None,
    status: filters.StatusOption = None,
    caller: filters.CallerOption = None,
    tenant: filters.TenantOption = None,
    conversation: filters.ConversationOption = None,
    agent: filters.AgentNameOption = None,
    version: filters.VersionOption = None,
    unsettled: filters.UnsettledOption = False,
    since: filters.SinceOption = None,
    limit: Annotated[
        int | None,
        typer.Option(min=1, max=10**9, help=f"Only the newest so many runs. Without --sample, {DEFAULT_LIMIT}."),
    ] = None,
    sample: Annotated[int | None, typer.Option(min=1, help="Take so many cases at random.")] = None,
    seed: Annotated[int | None, typer.Option(help="Take the same sample again.")] = None,
    tries: Annotated[int, typer.Option(min=1, max=1000, help="How often to play each case.")] = 1,
    at_once: Annotated[int, typer.Option(min=1, max=1000, help="How many cases to play at the same time.")] = 4,
    max_cost: Annotated[
        float | None, typer.Option(metavar="DOLLARS", help="Begin no more cases once this much is spent.")
    ] = None,
    live_reads: Annotated[bool, typer.Option("--live-reads", help="Really run a read that has no result.")] = False,
    deps: DepsOption = None,
    model: Annotated[str | None, typer.Option(help="The model. By default the agent's.")] = None,
    base_url: BaseUrlOption = None,
    stranded: Annotated[
        bool, typer.Option("--stranded", help="Only say what a deploy would strand. This needs no key.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before spending.")] = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a self-contained HTML page to FILE.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Play stored runs to a changed agent, and compare its writes. No write runs, and the journal is only read.

    By default it takes the runs with the agent's name, or if there are none, those without a name.
    After a rename, give --agent OLD.

    Exits with 0 if all is the same, 1 if a case changed or a call would be stranded, 2 on misuse,
    and 4 if it could not tell.
    """
    selection = filters.selection(status, caller, tenant, conversation, agent, version, unsettled, since)
    if files and (stranded or selection != Selection()):
        raise DefinitionError("--stranded and the filters of runs are for a journal, and do not go with case files.")
    if seed is not None and sample is None:
        raise DefinitionError("--seed goes with --sample.")
    cost = None if max_cost is None else as_dollars("--max-cost", max_cost, zero=False)
    if html:
        require_room_for_page(html)
    with reserved_stdout() as stdout, only_reading(), ExitStack() as stack:
        settings = _candidate(stack, target, journal, needs_journal=bool(journal) or not files)
        at_risk = list(stranded_in_journal(settings.journal, settings, agent)) if settings.journal else []
        report, cases, choice = Rehearsal(), None, Choice(limit, sample, seed)
        if files:
            cases = cases_in_files(files, settings, choice)
        elif settings.journal and not stranded:
            cases = cases_in_journal(settings.journal, selection, settings.name, choice)
        if cases and cases.names:
            runner = _runner(settings, model, base_url, cost)
            rehearser = Rehearser(runner, _deps_for(runner, deps), tries, live_reads, at_once, cost, report=report)
            _announce(rehearser, cases, asks=sys.stdin.isatty() and not yes)
            _play(rehearser, cases)
            if cases.had_deps and not deps and not report:
                say(("note: ", "bold"), _NO_DEPS, file=sys.stderr)
        elif cases:
            say("There is no *.json file in there." if files else _NO_RUNS, file=sys.stderr)
        # The rehearser has looked only at its cases.
        report.stranded = at_risk
        _print(report, cases, stdout, as_json=as_json)
    if html:
        write_file(html, rehearsal_page(report).encode(), private=True)
        say(f"Wrote {html}.", file=sys.stderr)
    raise typer.Exit(_exit_status(report, only_stranded=stranded))


def _candidate(stack: ExitStack, target: str, journal: str | None, *, needs_journal: bool) -> Settings:
    try:
        agent = load_agent(target)
    except SystemExit as error:
        # CI would take its status for the rehearsal's.
        raise DefinitionError(f"{target} cannot be loaded: importing it calls sys.exit({error.code!r}).") from None
    settings = runner_of(agent).settings
    if not needs_journal:
        return settings.with_changes(journal=None)
    settings = settings.with_changes(journal=stack.enter_context(readable(journal_of(settings, journal))))
    # A function of the application's that asks its agent for a run gets the journal that is rehearsed.
    with_settings(agent, settings)
    return settings


def _runner(settings: Settings, model: str | None, base_url: str | None, cost: Decimal | None) -> Runner:
    settings = replace(settings, model=model or settings.model)
    if cost:
        settings.require_prices(replace(settings.limits, cost=cost))
    return Runner(settings.with_changes(client=chosen_client(settings, base_url)))


def _deps_for(runner: Runner, target: str | None) -> Callable[[Caller | None], Awaitable[object]]:
    function = load_function(target) if target else None

    async def deps_for(caller: Caller | None) -> object:
        try:
            return await runner.threads.call(function, caller) if function else None
        except Exception as error:
            # Its message stays out of the report, which nothing could mask it for.
            say(f"{target} raised {type(error).__name__}: {error}", file=sys.stderr)
            raise DefinitionError(f"the function of --deps raised {type(error).__name__}.") from None

    return deps_for


def _announce(rehearser: Rehearser, cases: Cases, *, asks: bool) -> None:
    for line in output.plan(rehearser, cases):
        say(line, file=sys.stderr)
    if asks and not yes_or_no(Keyboard().line("Go on? [y/N] ")):
        say("Nothing was sent.", file=sys.stderr)
        raise typer.Exit(INCOMPLETE)


def _play(rehearser: Rehearser, cases: Cases) -> None:
    """However it ends, the report has the cases that are done."""
    report, runner = rehearser.report, rehearser.runner

    def on_case(case: Case) -> None:
        advance(case)
        if rehearser.most_cost and any(each.summary.cost is None and not each.error for each in parts_of(case)[1]):
            report.stopped = "a reply's cost is not known, so the limit on cost cannot be kept."

    async def play() -> None:
        try:
            await rehearser.rehearse(cases.read(runner))
        finally:
            await runner.close()

    rehearser.on_case = on_case
    try:
        with output.progress_bar(len(cases.names)) as advance:
            asyncio.run(play())
    except KeyboardInterrupt:
        report.stopped = _INTERRUPTED
    except ToolboundError as error:
        report.stopped = str(error)
    except Exception as error:
        # Python would exit with 1, which here says that a case has changed.
        for line in traceback.format_exc().splitlines():
            say(line, file=sys.stderr)
        report.stopped = f"it failed with {type(error).__name__}."
    if cases.unreadable and not report.stopped:
        report.stopped = f"{counted(len(cases.unreadable), 'run')} could not be read, such as {cases.unreadable[0]}"


def _print(report: Rehearsal, cases: Cases | None, stdout: TextIO, *, as_json: bool) -> None:
    if as_json:
        print_json(output.as_json(report, cases), file=stdout)
        return
    nothing = ["A deploy would strand nothing."]
    for line in repr(report).split("\n") if cases else report.stranded or nothing:
        say(line, file=stdout)


def _exit_status(report: Rehearsal, *, only_stranded: bool) -> int:
    if report.stopped == _INTERRUPTED:
        return INTERRUPTED
    if report.stranded or any(case.verdict == "changed" for case in report.cases):
        return FAILED
    return 0 if report or only_stranded else INCOMPLETE
