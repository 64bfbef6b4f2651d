"""`toolbound runs resume`."""

import asyncio
import sys
from dataclasses import replace
from functools import partial

import typer

from toolbound._core.errors import DefinitionError
from toolbound._runtime import Runner, blocking
from toolbound.cli._loading import load_function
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
    BaseUrlOption,
    DepsOption,
    JsonOption,
    MaxTokensOption,
    McpOption,
    ModelOption,
    RunId,
    ToolsOption,
    VerifyOption,
    existing_journal,
    journal_of,
    loaded_settings,
)
from toolbound.cli._terminal import exit_status, reserved_stdout
from toolbound.cli._watching import Watcher


def resume(
    run_id: RunId,
    tools: ToolsOption = None,
    agent: AgentOption = None,
    mcp: McpOption = None,
    openapi: OpenapiOption = None,
    openapi_url: OpenapiUrlOption = None,
    openapi_allow: OpenapiAllowOption = None,
    openapi_header: OpenapiHeaderOption = None,
    openapi_auth: OpenapiAuthOption = None,
    journal: AgentsJournalOption = None,
    model: ModelOption = None,
    base_url: BaseUrlOption = None,
    max_tokens: MaxTokensOption = None,
    deps: DepsOption = None,
    verify: VerifyOption = False,
    as_json: JsonOption = False,
) -> None:
    """Resume a run that was waiting, lost its process, or stopped on an API failure.

    The exit codes are those of `toolbound run`.
    """
    api = OpenapiFlags(openapi, openapi_url, openapi_allow, openapi_header, openapi_auth)
    if not (tools or agent or mcp or api):
        raise DefinitionError("Resuming needs the run's tools. Give --tools FILE.py or --agent MODULE:NAME.")
    if not agent and not model:
        model = blocking(existing_journal(journal or DEFAULT_JOURNAL).get(run_id)).settings.policy.model
    with (
        reserved_stdout() as stdout,
        loaded_settings(tools, agent, mcp, model, base_url, max_tokens, api) as settings,
        asyncio.Runner() as loop,
    ):
        watcher = Watcher(stdout, sys.stderr, as_json=as_json, verify=verify, is_stored=True)
        runner = Runner(replace(settings, journal=journal_of(settings, journal)))
        state = blocking(runner.store.get(run_id))
        if (host := state.settings.policy.host) and not base_url and state.ended.is_resumable:
            raise DefinitionError(f"The run was sent to {host} with --base-url. Give --base-url again.")
        if state.started.has_deps and state.ended.is_resumable and not deps:
            raise DefinitionError("The run was started with deps, which its tools may need. Give --deps MODULE:NAME.")
        made = loop.run(runner.threads.call(load_function(deps), state.settings.caller)) if deps else None
        run = loop.run(watcher.watch(partial(runner.start_resuming, run_id, made, None, has_made_deps=bool(deps))))
    raise typer.Exit(exit_status(run.status))
