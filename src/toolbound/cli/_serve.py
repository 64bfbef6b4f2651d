"""`toolbound serve` and `toolbound worker`."""

import asyncio
import gc
import ipaddress
import logging
import os
import secrets
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from toolbound import AsyncAgent
from toolbound._core.errors import DefinitionError, needing_extra
from toolbound._core.values import Caller, Json
from toolbound._runtime import BaseAgent, open_store, runner_of, with_settings
from toolbound.cli._loading import load_agent, load_function
from toolbound.cli._openapi import (
    OpenapiAllowOption,
    OpenapiAuthOption,
    OpenapiFlags,
    OpenapiHeaderOption,
    OpenapiOption,
    OpenapiUrlOption,
)
from toolbound.cli._options import DEFAULT_JOURNAL, DepsOption, chosen_model
from toolbound.cli._terminal import say
from toolbound.cli._tokens import authenticator, read_tokens

Target = Annotated[str, typer.Argument(metavar="MODULE:NAME", help="An Agent or AsyncAgent of yours.")]
JournalOption = Annotated[
    str | None, typer.Option(envvar="TOOLBOUND_JOURNAL", help="The journal. By default the agent's own, or runs.db.")
]
QueueOption = Annotated[str, typer.Option(help="Temporal's task queue. Give each agent its own.")]
RunsOption = Annotated[int, typer.Option(min=1, help="How many runs may be in progress at once.")]
WebhookOption = Annotated[
    str | None,
    typer.Option(
        metavar="URL", envvar="TOOLBOUND_WEBHOOK", help="Post notices there, signed with TOOLBOUND_WEBHOOK_SECRET."
    ),
]
ConsoleOption = Annotated[
    str | None, typer.Option(metavar="URL", help="Where people reach the console, for the links in notices.")
]
DrainOption = Annotated[float, typer.Option(min=0, help="Seconds that runs get to finish after SIGTERM.")]


def serve(
    target: Annotated[
        str | None, typer.Argument(metavar="MODULE:NAME", help="An Agent or AsyncAgent of yours.")
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on. 0 picks a free one.")] = 8000,
    tokens: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A JSON file of tokens and callers. By default a token is made.")
    ] = None,
    journal: JournalOption = None,
    deps: DepsOption = None,
    temporal: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Send runs to workers through Temporal.")
    ] = None,
    queue: QueueOption = "toolbound",
    max_runs: RunsOption = 100,
    rate: Annotated[str, typer.Option(help="How many runs one caller may start.")] = "600/minute",
    drain_seconds: DrainOption = 30,
    max_body_bytes: Annotated[
        int | None,
        typer.Option(
            min=1, help="The largest request. By default 32 MiB, of which 1 MiB may be other than pictures and PDFs."
        ),
    ] = None,
    hide_calls: Annotated[
        bool, typer.Option("--hide-calls", help="Only approvers see tool inputs and results.")
    ] = False,
    webhook: WebhookOption = None,
    console_url: ConsoleOption = None,
    openapi: OpenapiOption = None,
    openapi_url: OpenapiUrlOption = None,
    openapi_allow: OpenapiAllowOption = None,
    openapi_header: OpenapiHeaderOption = None,
    openapi_auth: OpenapiAuthOption = None,
    model: Annotated[str | None, typer.Option(help="The model, with --openapi. By default ANTHROPIC_MODEL.")] = None,
) -> None:
    """Serve an agent over HTTP: your own, or one with the tools of --openapi."""
    with needing_extra("service"):
        from toolbound.service import create_app
    api = OpenapiFlags(openapi, openapi_url, openapi_allow, openapi_header, openapi_auth)
    if bool(target) == bool(api) or (target and model):
        raise DefinitionError("Give either your agent, as MODULE:NAME, or --openapi and --model.")
    if api and temporal:
        raise DefinitionError("Workers need the tools too, so --temporal goes with an agent of yours.")
    agent = load_agent(target) if target else AsyncAgent(chosen_model(model), api.tools())
    listener = listen(host, port)
    # Nobody can follow a link to every interface.
    own_url = None if ipaddress.ip_address(listener.getsockname()[0]).is_unspecified else _address(host, listener)
    _prepare(agent, journal, webhook, console_url or runner_of(agent).settings.console_url or own_url)
    token = secrets.token_urlsafe(32)
    callers = read_tokens(tokens) if tokens else {token: Caller("operator", ["runs:approve", "runs:confirm"])}
    with needing_extra("temporal"):
        app = create_app(
            agent,
            authenticate=authenticator(callers),
            deps=load_function(deps) if deps else None,
            temporal=temporal,
            queue=queue,
            max_runs=max_runs,
            rate=rate,
            drain_seconds=drain_seconds,
            max_body_bytes=max_body_bytes,
            hide_calls=hide_calls,
        )

    def announce(url: str) -> None:
        say(f"Serving {target or openapi} at {url}")
        if not tokens:
            say(f"Token: {token}")

    run_server(app, agent, host, listener, announce, needs_client=temporal is None)


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except OSError as error:
        raise DefinitionError(f"Cannot listen on {host}:{port}: {error.strerror}. Check --host and --port.") from None
    # Connections inherit this option. Without it, every response waits 40 ms for the client to acknowledge its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _address(host: str, listener: socket.socket) -> str:
    return f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"


def run_server(
    app: Any,
    agent: BaseAgent[Any],
    host: str,
    listener: socket.socket,
    announce: Callable[[str], None],
    *,
    needs_client: bool = True,
) -> None:
    """Serve until a signal comes. `announce` is given the address once the agent is ready."""
    with needing_extra("service"):
        import uvicorn

    async def main() -> None:
        await runner_of(agent).ready(needs_client=needs_client)
        # What has been loaded lives as long as the process, so no collection need look through it again.
        gc.freeze()
        announce(_address(host, listener))
        # Streams are cut soon, since their clients can resume them. The runs are drained after that.
        config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=2)
        await uvicorn.Server(config).serve([listener])
        await runner_of(agent).close()

    # uvicorn raises the signal again after shutting down. Ignore it, so that a clean shutdown exits with success.
    signal.signal(signal.SIGTERM, lambda *_: None)
    asyncio.run(main())


def worker(
    target: Target,
    temporal: Annotated[str, typer.Option(metavar="HOST:PORT", help="Temporal's address.")],
    journal: JournalOption = None,
    deps: DepsOption = None,
    queue: QueueOption = "toolbound",
    max_runs: RunsOption = 100,
    drain_seconds: DrainOption = 30,
    webhook: WebhookOption = None,
    console_url: ConsoleOption = None,
) -> None:
    """Start a worker that executes runs from a Temporal queue."""
    with needing_extra("temporal"):
        from temporalio.client import Client

        from toolbound.temporal import work
    agent = load_agent(target)
    _prepare(agent, journal, webhook, console_url or runner_of(agent).settings.console_url)
    factory = load_function(deps) if deps else None

    async def main() -> None:
        await runner_of(agent).ready()
        try:
            client = await Client.connect(temporal)
        except (RuntimeError, ValueError):
            raise DefinitionError(f"Temporal does not answer at {temporal}. Start it, or correct --temporal.") from None
        working = asyncio.create_task(
            work(agent, client, deps=factory, queue=queue, max_runs=max_runs, drain_seconds=drain_seconds)
        )
        # Not every event loop has `add_signal_handler`. Those of Windows do not.
        signal.signal(
            signal.SIGTERM, lambda *_: working.done() or working.get_loop().call_soon_threadsafe(working.cancel)
        )
        say(f"Working on queue {queue} at {temporal}")
        with suppress(asyncio.CancelledError):
            await working
        await runner_of(agent).close()

    asyncio.run(main())


def _prepare(agent: BaseAgent[Any], journal: str | None, webhook: str | None, console_url: str | None) -> None:
    own = runner_of(agent).settings
    store = open_store(journal or DEFAULT_JOURNAL) if journal or not own.journal else own.journal
    notify = _webhook(webhook, own.notify) if webhook else own.notify
    with_settings(agent, replace(own, journal=store, notify=notify, console_url=console_url))
    # This does nothing if the agent's module has set up logging.
    logging.basicConfig(stream=sys.stderr, format="%(asctime)s %(levelname)s %(message)s")
    if not logging.getLogger("toolbound").level:
        logging.getLogger("toolbound").setLevel(logging.INFO)


def _webhook(url: str, own: object) -> Callable[[Json], object]:
    from toolbound.notify import Webhook

    if own is not None:
        raise DefinitionError("The agent has a notify of its own. Leave out --webhook, or post from that function.")
    # It is no option, since any user of the machine can read a command line.
    if not (secret := os.environ.get("TOOLBOUND_WEBHOOK_SECRET")):
        raise DefinitionError(
            "--webhook needs a secret to sign with: export TOOLBOUND_WEBHOOK_SECRET=whsec_$(openssl rand -base64 32)"
        )
    return Webhook(url, secret)
