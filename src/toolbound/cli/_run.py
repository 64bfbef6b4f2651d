"""`toolbound run`."""

import asyncio
import os
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from toolbound._core.errors import DefinitionError
from toolbound._core.values import Caller
from toolbound._model.clients import make_client
from toolbound._runtime.agents import AsyncAgent
from toolbound._runtime.engine import Engine
from toolbound._runtime.opening import RunOptions
from toolbound._runtime.settings import Settings, system_prompt
from toolbound._runtime.streams import AsyncStream
from toolbound.cli._keyboard import readable
from toolbound.cli._loading import load_agent, load_tools
from toolbound.cli._terminal import FAILED, reserved_stdout
from toolbound.cli._watching import Watcher

ModelOption = Annotated[str | None, typer.Option(help="The model. By default ANTHROPIC_MODEL.")]
BaseUrlOption = Annotated[
    str | None, typer.Option(metavar="URL", help="Another Messages API. By default ANTHROPIC_BASE_URL.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def run(
    question: Annotated[str | None, typer.Argument(help="Without one, start a chat.")] = None,
    tools: Annotated[
        list[Path] | None, typer.Option(metavar="FILE.py", help="A file of @tool functions. May be repeated.")
    ] = None,
    agent: Annotated[str | None, typer.Option(metavar="MODULE:NAME", help="An Agent or AsyncAgent of yours.")] = None,
    model: ModelOption = None,
    base_url: BaseUrlOption = None,
    system: Annotated[str | None, typer.Option(help="The system prompt.")] = None,
    max_rounds: Annotated[int | None, typer.Option(min=1, help="The most replies from the model.")] = None,
    read_only: Annotated[bool, typer.Option("--read-only", help="Refuse every tool that is not a read.")] = False,
    scope: Annotated[list[str] | None, typer.Option(help="A scope that you hold. May be repeated.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Ask a question, and run the tool calls that the model makes.

    The key comes from ANTHROPIC_API_KEY. Exits with 0 if answered, 1 if stopped and 2 on misuse.
    """
    if tools and agent:
        raise DefinitionError("Give --tools or --agent, not both.")
    with reserved_stdout() as stdout, asyncio.Runner() as runner:
        if agent:
            settings = load_agent(agent)._engine.settings
        else:
            found = [tool for path in tools or () for tool in load_tools(path)]
            settings = AsyncAgent(chosen_model(model), found)._engine.settings
        watcher = Watcher(stdout, sys.stderr, as_json=as_json)
        settings = replace(
            settings,
            model=model or settings.model,
            client=chosen_client(settings, base_url),
            system=system_prompt(system) or settings.system,
            limits=replace(settings.limits, rounds=max_rounds or settings.limits.rounds),
            read_only=read_only or settings.read_only,
            approver=settings.approver or watcher.ask,
        )
        engine = Engine(settings)
        options: RunOptions = {"caller": Caller("cli", scope or ())}
        answered = True
        for prompt in watcher.keyboard.questions() if question is None else [readable(question)]:
            last = options["after"] = runner.run(watcher.watch(AsyncStream(partial(engine.start, prompt, options))))
            answered = last.status == "answered"
    raise typer.Exit(0 if answered else FAILED)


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
    if settings.client is not None:
        return settings.client.with_options(base_url=base_url)
    return make_client(asynchronous=True, base_url=base_url)
