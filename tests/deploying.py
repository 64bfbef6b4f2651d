"""Agents that share a journal, and tools that a deploy changes, for tests of the service and the command line."""

import re
from contextlib import ExitStack
from typing import Annotated

from hosting import working
from pydantic import AfterValidator
from serving import CALLERS, Api, in_thread
from support import MODEL, make_client
from typer.testing import CliRunner

from toolbound import Agent, AsyncAgent, ToolboundError, tool
from toolbound.cli import app
from toolbound.service import create_app
from toolbound.testing import FakeClaude

CARD = "6222020200112233"
Rounded = Annotated[int, AfterValidator(lambda amount: -(-amount // 500) * 500)]


def paying(made, default="JPY"):
    """A write that rounds its amount up, has a default currency, and refuses more than 10,000."""

    @tool(approval=True, sensitive="card", authorize=lambda ctx, args: args["amount"] <= 10_000)
    def pay(amount: Rounded, card: str = CARD, currency: str = default) -> str:
        """Pay."""
        made.append((amount, currency))
        return "paid"

    return pay


def noting(name, made=None, **options):
    """A write without input, which adds its name to `made`."""
    notes = [] if made is None else made
    return tool(lambda: notes.append(name) or "done", name=name, description="Do it.", **options)


class Site(ExitStack):
    """One journal and one model, for any number of agents."""

    def __init__(self, journal):
        super().__init__()
        self.journal, self.fake = journal, self.enter_context(FakeClaude(then="Done."))

    def library(self, *tools, **options):
        client = make_client(self.fake.url, False)
        return self.enter_context(Agent(MODEL, tools, client=client, journal=self.journal, **options))

    def _served(self, tools, options):
        return AsyncAgent(MODEL, tools, client=self.fake.async_client(), journal=self.journal, **options)

    def serve(self, *tools, temporal=None, queue="unused", hide_calls=False, **options):
        """A function from a token to its client. With `temporal`, a worker is started too."""
        shared = {"queue": queue, "drain_seconds": 0}
        if temporal:
            self.enter_context(working(self._served(tools, options), temporal, **shared))
        agent = self._served(tools, options)
        service = create_app(agent, authenticate=CALLERS.get, temporal=temporal, hide_calls=hide_calls, **shared)
        url = self.enter_context(in_thread(service))
        return lambda token: self.enter_context(Api(url, token))

    def runs(self, *words):
        """What `toolbound runs` prints, or its error."""
        try:
            done = CliRunner().invoke(
                app, ["runs", *map(str, words), "--journal", self.journal], catch_exceptions=False
            )
        except ToolboundError as error:
            return f"error: {error}"
        return re.sub(" +", " ", done.stdout + done.stderr)
