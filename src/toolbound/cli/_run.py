"""`toolbound run`."""

import asyncio
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from toolbound._core.errors import DefinitionError
from toolbound._core.money import as_dollars
from toolbound._core.values import Caller
from toolbound._runtime import Runner, RunOptions, Selection, Settings, Store, open_store, system_prompt
from toolbound.cli._keyboard import Keyboard, readable
from toolbound.cli._next_steps import next_steps
from toolbound.cli._openapi import (
    OpenapiAllowOption,
    OpenapiAuthOption,
    OpenapiFlags,
    OpenapiHeaderOption,
    OpenapiOption,
    OpenapiUrlOption,
)
from toolbound.cli._options import (
    DEFAULT_JOURNAL,
    AgentOption,
    BaseUrlOption,
    JsonOption,
    MaxTokensOption,
    McpOption,
    ModelOption,
    ToolsOption,
    VerifyOption,
    loaded_settings,
    seconds_in,
)
from toolbound.cli._questions import Questions
from toolbound.cli._terminal import WAITING, exit_status, reserved_stdout
from toolbound.cli._watching import Watcher

IfBusy = StrEnum("IfBusy", ["queue", "refuse", "join"])


def run(
    question: Annotated[str | None, typer.Argument(help="The question. Omit it to start a chat.")] = None,
    tools: ToolsOption = None,
    agent: AgentOption = None,
    mcp: McpOption = None,
    openapi: OpenapiOption = None,
    openapi_url: OpenapiUrlOption = None,
    openapi_allow: OpenapiAllowOption = None,
    openapi_header: OpenapiHeaderOption = None,
    openapi_auth: OpenapiAuthOption = None,
    model: ModelOption = None,
    base_url: BaseUrlOption = None,
    max_tokens: MaxTokensOption = None,
    system: Annotated[str | None, typer.Option(help="The system prompt.")] = None,
    max_rounds: Annotated[int | None, typer.Option(min=1, help="The most replies from the model.")] = None,
    max_cost: Annotated[
        float | None, typer.Option(metavar="DOLLARS", help="Stop a run once it has cost this much, such as 0.50.")
    ] = None,
    max_wait: Annotated[
        str | None, typer.Option(metavar="TIME", help="How long a call may wait for a person, such as 12h or 90m.")
    ] = None,
    read_only: Annotated[bool, typer.Option("--read-only", help="Refuse every tool that is not a read.")] = False,
    untrusted: Annotated[
        bool, typer.Option("--untrusted", help="The question holds outsiders' text, such as an email.")
    ] = False,
    caller: Annotated[str, typer.Option(metavar="ID", help="The user for whom the run acts.")] = "cli",
    tenant: Annotated[str | None, typer.Option(metavar="NAME", help="The caller's tenant, if they have one.")] = None,
    scope: Annotated[list[str] | None, typer.Option(help="Give the caller this scope. May be repeated.")] = None,
    journal: Annotated[
        str | None,
        typer.Option(envvar="TOOLBOUND_JOURNAL", help="Store the run here, so that it can wait for approval."),
    ] = None,
    conversation: Annotated[
        str | None,
        typer.Option(metavar="ID", help="Start or continue this conversation. Stored in runs.db by default."),
    ] = None,
    if_busy: Annotated[
        IfBusy | None, typer.Option(help="What to do while another run works in the conversation. By default, queue.")
    ] = None,
    verify: VerifyOption = False,
    as_json: JsonOption = False,
) -> None:
    """Ask a question, and run the tool calls that the model makes.

    The key comes from ANTHROPIC_API_KEY or ANTHROPIC_AUTH_TOKEN.
    At a terminal, answer `e` to edit a call that waits, or `r` to approve it like `runs approve --remember`.
    Exits with 0 if answered, 1 if stopped, 2 on misuse and 3 if waiting.
    """
    if if_busy and conversation is None:
        raise DefinitionError("--if-busy goes with --conversation.")
    # A chat reads its approvals from the same input as its questions, so an outsider's next line could say yes.
    if untrusted and question is None:
        raise DefinitionError("--untrusted goes with a question that is given as an argument.")
    wait = None if max_wait is None else seconds_in("--max-wait", max_wait)
    cost = None if max_cost is None else as_dollars("--max-cost", max_cost, zero=False)
    user = Caller(caller, scope or (), tenant)
    api = OpenapiFlags(openapi, openapi_url, openapi_allow, openapi_header, openapi_auth)
    with reserved_stdout() as stdout, loaded_settings(tools, agent, mcp, model, base_url, max_tokens, api) as settings:
        recorded = open_store(journal) if journal else settings.journal
        if conversation is not None:
            recorded = recorded or open_store(DEFAULT_JOURNAL)
        can_wait, keyboard = recorded is not None, Keyboard()
        watcher = Watcher(stdout, sys.stderr, as_json=as_json, verify=verify, is_stored=can_wait)
        questions = Questions(watcher, keyboard, settings.toolbox, can_wait=can_wait)
        is_attended = not can_wait or sys.stdin.isatty()
        # With a journal, a single question leaves its calls waiting, so anyone can decide later. A chat asks at the
        # terminal, because it has to go on.
        approves = not can_wait or (is_attended and question is None)
        limits = replace(settings.limits, cost=cost or settings.limits.cost)
        settings = replace(
            settings,
            system=system_prompt(system) or settings.system,
            limits=replace(limits, rounds=max_rounds or limits.rounds, wait=limits.wait if wait is None else wait),
            read_only=read_only or settings.read_only,
            approver=settings.approver or (questions.approve if approves else None),
            journal=recorded,
        )
        busy: Any = if_busy.value if if_busy else "queue"
        options: RunOptions = {"caller": user, "conversation": conversation, "if_busy": busy}
        options["untrusted"] = untrusted
        prompts = keyboard.questions() if question is None else [readable(question)]
        with _able_to_hand_out(settings) as settings:
            status = _converse(Runner(settings), prompts, options, watcher, questions if is_attended else None)
    raise typer.Exit(status)


@contextmanager
def _able_to_hand_out(settings: Settings) -> Iterator[Settings]:
    """Give the settings a temporary journal if they have none and a call may have to wait for a result or an answer."""
    if settings.journal or not any(tool.may_hand_out for tool in settings.toolbox.tools.values()):
        yield settings
        return
    with (
        tempfile.TemporaryDirectory(prefix="toolbound-") as folder,
        closing(open_store(Path(folder, DEFAULT_JOURNAL))) as store,
    ):
        yield replace(settings, journal=store)


def _converse(
    runner: Runner, prompts: Iterable[str], options: RunOptions, watcher: Watcher, questions: Questions | None
) -> int:
    """The exit status is that of the last run, unless one of them was left waiting."""
    conversation, status, mentioned = options["conversation"], 0, set[str]()
    with asyncio.Runner() as loop:
        for prompt in prompts:
            start = partial(runner.start, prompt, options)
            last = loop.run(watcher.watch(start, partial(questions.give_results, runner) if questions else None))
            status = WAITING if status == WAITING else exit_status(last.status)
            if conversation is not None:
                mentioned.add(last.id)
                loop.run(_mention_waiting(runner.store, conversation, mentioned, watcher))
            elif status == WAITING:
                # Only a named conversation can go on past a run that waits.
                break
            else:
                options["after"] = last
    return status


async def _mention_waiting(store: Store, conversation: str, mentioned: set[str], watcher: Watcher) -> None:
    async for page in store.pages(Selection(phases=["waiting", "decided"], conversation=conversation)):
        for state in (run.state for run in page if run.state.id not in mentioned):
            mentioned.add(state.id)
            waits = "still waits" if state.phase.status == "waiting" else "is ready to be resumed"
            watcher.say(("note: ", "bold"), f"an earlier run of this conversation {waits}.")
            for line in next_steps(state):
                watcher.say(line)
