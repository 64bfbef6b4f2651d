"""The options that select runs, which `runs list` and `rehearse` share."""

import time
from enum import StrEnum
from typing import Annotated

import typer

from toolbound._core.phase import phases_with
from toolbound._runtime import Selection
from toolbound.cli._options import seconds_in

Status = StrEnum("Status", ["answered", "stopped", "waiting", "running"])

StatusOption = Annotated[Status | None, typer.Option(help="Only runs with this status.")]
CallerOption = Annotated[str | None, typer.Option(metavar="ID", help="Only this caller's runs.")]
TenantOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="Only this tenant's runs. Needed if --caller has a tenant.")
]
ConversationOption = Annotated[str | None, typer.Option(metavar="ID", help="Only this conversation's runs.")]
AgentNameOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="Only the runs of the agent that was given this `name=`.")
]
VersionOption = Annotated[str | None, typer.Option(help="Only the runs that began with this `version=`.")]
UnsettledOption = Annotated[bool, typer.Option("--unsettled", help="Only runs with a write of unknown outcome.")]
SinceOption = Annotated[
    str | None, typer.Option(metavar="TIME", help="Only runs that started within this time, such as 7d or 12h.")
]


def selection(
    status: Status | None,
    caller: str | None,
    tenant: str | None,
    conversation: str | None,
    agent: str | None,
    version: str | None,
    unsettled: bool,
    since: str | None,
) -> Selection:
    return Selection(
        phases=tuple(phases_with(status)),
        caller=caller,
        tenant=tenant,
        conversation=conversation,
        agent=agent,
        version=version,
        unsettled=unsettled,
        since=None if since is None else time.time() - seconds_in("--since", since),
    )
