"""`toolbound demo`."""

import asyncio
import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Annotated

import typer

from toolbound import AsyncAgent
from toolbound._runtime import Runner, runner_of
from toolbound.cli._options import BaseUrlOption, MaxTokensOption, ModelOption, chosen_client, chosen_model
from toolbound.cli._terminal import FAILED, say
from toolbound.cli._watching import Watcher

_SCENES = {
    "A lookup: the model asks, the tool answers, and a failure is reported as one": (
        "How many DEMO-001 and DEMO-404 are in stock?"
    ),
    "Reads run in parallel: bad input is refused, and a service that fails once is retried": (
        "北京、上海、广州和东京今天天气怎么样？"
    ),
    "A write is held back: more than 10 units need approval, and the demo's approver says no": (
        "Order 500 of DEMO-001."
    ),
    "A false claim is sent back: the model says 已下单 and has ordered nothing": "查一下 DEMO-001，有货就买一件。",
    "A model that repeats itself is told so, and then stopped": "Keep checking parcel PK-42 until it arrives.",
}


def demo(
    live: Annotated[bool, typer.Option("--live", help="Use the configured model, not the scripted one.")] = False,
    serve: Annotated[bool, typer.Option("--serve", help="Open the operators' console on a sample shop.")] = False,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port for --serve. By default a free one.")] = 0,
    model: ModelOption = None,
    base_url: BaseUrlOption = None,
    max_tokens: MaxTokensOption = None,
) -> None:
    """Watch the loop work, on sample data. Needs no key."""
    from toolbound.cli._demo_shop import sample_tools, stand_in
    from toolbound.testing import FakeClaude

    if (model or base_url or max_tokens) and not live:
        raise typer.BadParameter("--model, --base-url and --max-tokens go with --live.")
    if serve and live:
        raise typer.BadParameter("--serve uses the scripted model, and does not go with --live.")
    if port and not serve:
        raise typer.BadParameter("--port goes with --serve.")
    if serve:
        from toolbound.cli._demo_service import serve_demo

        serve_demo(port)
        return
    with ExitStack() as stack:
        name = chosen_model(model) if live else "stand-in"
        settings = runner_of(AsyncAgent(name, sample_tools(), approver=lambda ctx, call: False)).settings
        if live:
            client = chosen_client(settings, base_url)
            say(f"The model is {name}. The tools return sample data.")
        else:
            say("The model here is a scripted stand-in, whose answers are computed from the results it receives.")
            say("The loop, the guard and the HTTP are real. The tools return sample data. For a real model: --live.")
            client = stack.enter_context(FakeClaude(then=stand_in)).async_client()
        runner = Runner(replace(settings, client=client, max_tokens=max_tokens or settings.max_tokens))
        watcher = Watcher(sys.stdout, sys.stdout, verify=True)
        loop = stack.enter_context(asyncio.Runner())
        for number, (title, question) in enumerate(_SCENES.items(), 1):
            say()
            say((f"{number}. {title}", "bold"))
            say(("> ", "dim"), question)
            if loop.run(watcher.watch(partial(runner.start, question, {}))).reason == "api_error":
                raise typer.Exit(FAILED)
        if not live:
            from toolbound.cli._demo_rehearsal import rehearse

            say()
            say(
                (f"{len(_SCENES) + 1}. A rehearsal: a new prompt is tried on stored runs, and no write is made", "bold")
            )
            rehearse()
