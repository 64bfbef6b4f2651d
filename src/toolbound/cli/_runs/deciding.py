"""What a person says about a stored run: `toolbound runs approve`, `deny`, `respond`, `settle` and `cancel`."""

import asyncio
import getpass
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Annotated

import typer

from toolbound._audit.lines import REMEMBERED
from toolbound._audit.masking import Masker
from toolbound._audit.timeline import overview
from toolbound._core.decisions import require_external
from toolbound._core.errors import DefinitionError, RunConflict
from toolbound._core.state import State
from toolbound._core.values import Call
from toolbound._runtime import Decisions, Runner, Store, blocking
from toolbound.cli._given import edited_input, given_text, json_object
from toolbound.cli._next_steps import next_steps, open_ends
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
    AgentsJournalOption,
    JournalOption,
    JsonOption,
    McpOption,
    RunId,
    ToolsOption,
    existing_journal,
    journal_of,
    loaded_tools,
)
from toolbound.cli._terminal import print_json, reserved_stdout, say

CallId = Annotated[str | None, typer.Argument(metavar="CALL", help="The call's id. Optional if there is only one.")]
ByOption = Annotated[str | None, typer.Option(help="Who decides. By default your login name.")]


def approve(
    run_id: RunId,
    call_id: CallId = None,
    edit: Annotated[
        str | None,
        typer.Option("--input", metavar="JSON", help="Run it with this whole input instead. `-` is standard input."),
    ] = None,
    remember: Annotated[
        bool, typer.Option("--remember", help="Also let this tool run despite untrusted content in this conversation.")
    ] = False,
    tools: ToolsOption = None,
    agent: AgentOption = None,
    mcp: McpOption = None,
    openapi: OpenapiOption = None,
    openapi_url: OpenapiUrlOption = None,
    openapi_allow: OpenapiAllowOption = None,
    openapi_header: OpenapiHeaderOption = None,
    openapi_auth: OpenapiAuthOption = None,
    journal: AgentsJournalOption = None,
    by: ByOption = None,
    as_json: JsonOption = False,
) -> None:
    """Approve a waiting call. It runs when the run is resumed.

    Given the tools or the agent, a call that could not run is refused at once, and goes on waiting.
    In --input, a masked field that you leave as it is shown keeps its real value.
    """
    api = OpenapiFlags(openapi, openapi_url, openapi_allow, openapi_header, openapi_auth)
    # Read this before loading the user's code, which could read standard input too.
    text, has_code = None if edit is None else given_text("--input", edit), bool(tools or agent or mcp or api)
    with reserved_stdout() if has_code else nullcontext(), loaded_tools(tools, agent, mcp, api) as (toolbox, own):
        store = journal_of(own, journal)
        state = blocking(store.get(run_id))
        call_id, given = call_id or _only_approval(state), None
        # If the run has no such call, skip this. `approve` then raises an error that lists the waiting calls.
        if text is not None and (call := state.find(call_id)):
            if has_code and not toolbox.tool_for(state, call_id):
                raise DefinitionError(f"The input cannot be checked, since `{call.name}` is not among these tools.")
            given = edited_input(text, call.input, Masker(state).call(state, call).input)
        run = blocking(
            Decisions(store, toolbox, agent=own.name if own else None).approve(
                run_id, call_id, by=_who(by), input=given, remember=remember
            )
        )
    how = "" if run.calls_with(call_id).decisions[call_id].edit is None else " with your input"
    unchecked = " The input is checked when the run is resumed." if how and not has_code else ""
    granted = f" From now on, {REMEMBERED}." if remember else ""
    _report(run, f"Approved {_named(run, call_id)}{how}.{unchecked}{granted}", as_json)


def deny(
    run_id: RunId,
    call_id: CallId = None,
    tools: ToolsOption = None,
    agent: AgentOption = None,
    mcp: McpOption = None,
    openapi: OpenapiOption = None,
    openapi_url: OpenapiUrlOption = None,
    openapi_allow: OpenapiAllowOption = None,
    openapi_header: OpenapiHeaderOption = None,
    openapi_auth: OpenapiAuthOption = None,
    journal: AgentsJournalOption = None,
    by: ByOption = None,
    reason: Annotated[str | None, typer.Option(help="What to tell the model.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Deny a waiting call. The model is told when the run is resumed.

    Given the tools or the agent, a call whose tool is gone can be denied even after it was approved.
    """
    api = OpenapiFlags(openapi, openapi_url, openapi_allow, openapi_header, openapi_auth)
    has_code = bool(tools or agent or mcp or api)
    with reserved_stdout() if has_code else nullcontext(), loaded_tools(tools, agent, mcp, api) as (toolbox, own):
        store = journal_of(own, journal)
        state = blocking(store.get(run_id))
        stranded = [call for call in _approved(state) if has_code and not toolbox.tool_for(state, call.id)]
        call_id = call_id or (_only(stranded, "") if stranded else _only_approval(state))
        screen_for = Runner(own).screen_for if own else None
        decisions = Decisions(store, toolbox, agent=own.name if own else None, screen_for=screen_for)
        try:
            run = asyncio.run(decisions.deny(run_id, call_id, by=_who(by), reason=reason))
        except RunConflict as conflict:
            if has_code or state.find(call_id) not in _approved(state):
                raise
            raise RunConflict(f"{conflict} If its tool is gone, give --tools or --agent to deny it.") from None
    _report(run, f"Denied {_named(run, call_id)}.", as_json)


def respond(
    run_id: RunId,
    call_id: Annotated[str, typer.Argument(metavar="CALL")],
    result: Annotated[
        str | None,
        typer.Argument(metavar="RESULT", help="Text or JSON, or a JSON object for a question. `-` is standard input."),
    ] = None,
    error: Annotated[
        bool, typer.Option("--error", "--decline", help="The call failed, and RESULT says why. Or decline a question.")
    ] = False,
    agent: AgentOption = None,
    journal: AgentsJournalOption = None,
    by: ByOption = None,
    as_json: JsonOption = False,
) -> None:
    """Give a call of an external tool its result, or answer a tool's question. Then resume the run.

    Put `--` before a RESULT that starts with a dash.
    """
    said = None if result is None else given_text("RESULT", result)
    with _screening(agent, journal) as (store, decisions):
        question = require_external(blocking(store.get(run_id)), call_id).question
        if said is None and not (question and (error or not question["schema"])):
            raise DefinitionError("Give the answer as a JSON object, or --decline." if question else "Give RESULT.")
        # Such a question is answered by agreeing, and a RESULT of "no" must not count as that.
        if said is not None and question and not (error or question["schema"] or said.strip() == "{}"):
            raise DefinitionError("This question has no fields. Leave RESULT out to agree, or give --decline.")
        given = json_object("The answer", said) if said and question and not error else said
        run = asyncio.run(decisions.respond(run_id, call_id, given, by=_who(by), is_error=error))
    if question:
        done = "Declined the question of" if error else "Answered"
    else:
        done = f"Recorded the {'failure' if error else 'result'} of"
    _report(run, f"{done} {_named(run, call_id)}.", as_json)


def settle(
    run_id: RunId,
    call_id: CallId = None,
    happened: Annotated[bool, typer.Option("--happened", help="The write took effect.")] = False,
    not_happened: Annotated[bool, typer.Option("--not-happened", help="The write had no effect.")] = False,
    result: Annotated[str | None, typer.Option(help="What to tell the model. `-` is standard input.")] = None,
    agent: AgentOption = None,
    journal: AgentsJournalOption = None,
    by: ByOption = None,
    as_json: JsonOption = False,
) -> None:
    """Record whether a write with an unknown outcome took effect, after you have checked."""
    if happened == not_happened:
        raise DefinitionError("Give either --happened or --not-happened.")
    said = None if result is None else given_text("--result", result)
    with _screening(agent, journal) as (store, decisions):
        call_id = call_id or _only_write(store, run_id)
        run = asyncio.run(decisions.settle(run_id, call_id, happened=happened, by=_who(by), result=said))
    verdict = "it took effect" if happened else "it took no effect"
    _report(run, f"Settled {_named(run, call_id)}: {verdict}. The model is told with its next request.", as_json)


def cancel(run_id: RunId, journal: JournalOption = DEFAULT_JOURNAL, as_json: JsonOption = False) -> None:
    """Cancel a run that is waiting, or running in any process."""
    run = blocking(existing_journal(journal).cancel(run_id))
    if run.ended.status == "running":
        message = "Its process will stop it, and starts no more writes."
    elif run.ended.reason == "cancelled":
        message = "It is cancelled."
    else:
        message = f"It had ended already: {run.ended.reason or run.ended.status}."
    _report(run, message, as_json)


@contextmanager
def _screening(agent: str | None, journal: str | None) -> Iterator[tuple[Store, Decisions]]:
    """Decisions whose text goes through the agent's screen, if an agent is given."""
    with reserved_stdout() if agent else nullcontext(), loaded_tools(None, agent, None) as (toolbox, own):
        store = journal_of(own, journal)
        yield store, Decisions(store, toolbox, screen_for=Runner(own).screen_for if own else None)


def _only_approval(run: State) -> str:
    """The one call that waits for approval. Failing that, an external or expired call, so the error can explain."""
    approvals = [call for call in run.pending if call.reason != "external"]
    expired = [call for _, call in run.every_call() if call.reason == "expired"]
    return _only(approvals or run.pending[:1] or expired[-1:], "No call of that run waits.")


def _approved(run: State) -> list[Call]:
    return [call for each in run.family for call in each.calls.approved_to_start]


def _only_write(store: Store, run_id: str) -> str:
    """The one write to settle. Writes with no outcome yet count too, because their process may have died."""
    run = blocking(store.get(run_id))
    started = [call for each in run.family for call in each.calls.cut_off]
    return _only(run.unsettled + started, "That run has no write of unknown outcome.")


def _only(calls: list[Call], if_none: str) -> str:
    if len(calls) != 1:
        raise DefinitionError(f"Say which call: {', '.join(call.id for call in calls)}." if calls else if_none)
    return calls[0].id


def _who(by: str | None) -> str:
    try:
        return by or getpass.getuser()
    except (KeyError, OSError):
        raise DefinitionError("This user has no login name. Say who decides with --by NAME.") from None


def _named(run: State, call_id: str) -> str:
    return f"{run.call(call_id).name} ({call_id})"


def _report(run: State, message: str, as_json: bool) -> None:
    if as_json:
        print_json(overview(run, Masker(run)) | open_ends(run))
    else:
        for line in [message, *next_steps(run)]:
            say(line)
