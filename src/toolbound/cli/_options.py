"""The options that several commands share, and the agent's settings that follow from them."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from toolbound import AsyncAgent
from toolbound._core.errors import DefinitionError, needing_extra
from toolbound._model.clients import from_environment, redirected
from toolbound._runtime import Settings, Store, open_store, readable, runner_of
from toolbound._tools.toolbox import Toolbox
from toolbound.cli._loading import load_agent, load_tools
from toolbound.cli._openapi import OpenapiFlags

DEFAULT_JOURNAL = "runs.db"
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}

ToolsOption = Annotated[
    list[Path] | None, typer.Option(metavar="FILE.py", help="A file of @tool functions. May be repeated.")
]
McpOption = Annotated[Path | None, typer.Option(metavar="FILE", help="MCP servers, in the usual mcpServers JSON.")]
AgentOption = Annotated[str | None, typer.Option(metavar="MODULE:NAME", help="An Agent or AsyncAgent of yours.")]
ModelOption = Annotated[str | None, typer.Option(help="The model. By default ANTHROPIC_MODEL.")]
BaseUrlOption = Annotated[
    str | None, typer.Option(metavar="URL", help="The base URL of the Messages API. By default ANTHROPIC_BASE_URL.")
]
MaxTokensOption = Annotated[int | None, typer.Option(min=1, help="The most tokens in one reply.")]
DepsOption = Annotated[
    str | None, typer.Option(metavar="MODULE:NAME", help="A function that takes a run's caller and returns its deps.")
]
VerifyOption = Annotated[bool, typer.Option("--verify", help="Verify the run and the numbers in its answer.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
JournalOption = Annotated[str, typer.Option(envvar="TOOLBOUND_JOURNAL", help="A SQLite file or a PostgreSQL URL.")]
AgentsJournalOption = Annotated[
    str | None, typer.Option(envvar="TOOLBOUND_JOURNAL", help="The journal. By default the agent's own, or runs.db.")
]
RunId = Annotated[str, typer.Argument(metavar="RUN", help="The run's id.")]


def existing_journal(where: str) -> Store:
    return open_store(where, create=False)


@contextmanager
def journal_to_look_at(where: str) -> Iterator[Store]:
    """Like `existing_journal`, but one of an older format is not migrated, since its release may still be using it."""
    unchanged = open_store(where, read_only=True)
    with readable(unchanged) as found:
        if found is not unchanged:
            yield found
            return
    # Overdue calls expire when they are looked at, which is a write.
    yield existing_journal(where)


def journal_of(agent: Settings | None, given: str | None) -> Store:
    return agent.journal if agent and agent.journal and not given else existing_journal(given or DEFAULT_JOURNAL)


def seconds_in(flag: str, given: str) -> int:
    if not (span := re.fullmatch(r"(\d{1,9})([smhd])", given)):
        raise DefinitionError(f"{flag} takes a time such as 30d, 12h, 90m or 45s, not {given}.")
    return int(span[1]) * _SECONDS[span[2]]


@contextmanager
def loaded_tools(
    tools: list[Path] | None, agent: str | None, mcp: Path | None, api: OpenapiFlags | None = None
) -> Iterator[tuple[Toolbox, Settings | None]]:
    """The tools, and the settings of the agent if they are an agent's. The MCP servers live as long as the block."""
    if agent and (tools or mcp or api):
        raise DefinitionError("Give --agent, or --tools, --mcp and --openapi, not both.")
    found = [tool for path in tools or () for tool in load_tools(path)] + (api.tools() if api else [])
    if agent:
        settings = runner_of(load_agent(agent)).settings
        yield settings.toolbox, settings
    elif mcp is None:
        yield Toolbox(found), None
    else:
        with needing_extra("mcp"):
            from toolbound.mcp._config import tools_from_config
        with tools_from_config(mcp) as served:
            yield Toolbox([*found, *served]), None


@contextmanager
def loaded_settings(
    tools: list[Path] | None,
    agent: str | None,
    mcp: Path | None,
    model: str | None,
    base_url: str | None,
    max_tokens: int | None,
    api: OpenapiFlags | None = None,
) -> Iterator[Settings]:
    with loaded_tools(tools, agent, mcp, api) as (toolbox, own):
        settings = own or runner_of(AsyncAgent(chosen_model(model))).settings
        yield replace(
            settings,
            toolbox=toolbox,
            model=model or settings.model,
            max_tokens=max_tokens or settings.max_tokens,
            client=chosen_client(settings, base_url),
            host=host_in(base_url) if base_url else None,
        )


def host_in(url: str) -> str:
    """The host and its port. The rest of a URL may hold a credential."""
    return re.split(r"[/?#]", url.partition("://")[2])[0].rpartition("@")[2].lower()


def chosen_model(given: str | None) -> str:
    if model := given or os.environ.get("ANTHROPIC_MODEL"):
        return model
    raise DefinitionError("No model is chosen. Pass --model claude-opus-5-5, or set ANTHROPIC_MODEL.")


def chosen_client(settings: Settings, base_url: str | None) -> object:
    if settings.client is not None and not base_url:
        return settings.client
    url = base_url or os.environ.get("ANTHROPIC_BASE_URL")
    if url and not url.startswith(("http://", "https://")):
        raise DefinitionError(f"The base URL must start with http:// or https://, and is {url}.")
    if settings.client is not None and base_url:
        return redirected(settings.client, base_url)
    return from_environment(base_url)
