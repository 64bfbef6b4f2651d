"""The routes that list runs and conversations, and give figures. Their docstrings are OpenAPI descriptions."""

from contextlib import suppress
from datetime import UTC, datetime, tzinfo
from typing import Annotated, Any
from zoneinfo import ZoneInfo

from fastapi import APIRouter, HTTPException, Query
from pydantic import BaseModel, Field

from toolbound._core.phase import phases_with
from toolbound._core.searching import words_in
from toolbound._core.values import Outcome, Reason, Status
from toolbound._runtime import By, Selection
from toolbound.service._http import Who, as_json, new_router
from toolbound.service._listing import Lists
from toolbound.service._routes import Cursor, Limit, Name
from toolbound.service._runs import Runs

Time = Annotated[datetime | None, Query(description="ISO 8601. Without an offset it is UTC.")]


def _seconds(time: datetime | None) -> float | None:
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp() if time else None


def _zone(name: str | None) -> tzinfo:
    if name is None or name == "UTC":
        return UTC
    with suppress(ValueError, LookupError, OSError, ImportError, TypeError):
        if zone := datetime.strptime(name, "%z").tzinfo if name[0] in "+-" else ZoneInfo(name):
            return zone
    raise HTTPException(422, "`tz` is not a time zone that this machine knows. Give an offset, such as +08:00.")


class RunSummary(BaseModel):
    id: str
    conversation: str
    status: Status
    reason: Reason | None
    caller: str | None
    tenant: str | None
    agent: str | None
    version: str | None
    created: str
    updated: str
    queued: bool
    cancelling: bool
    unsettled: int
    cost: Annotated[str | None, Field(description="US dollars as a decimal. Null if not known, and while it runs.")]
    prompt: str | None = None


class RunPage(BaseModel):
    runs: list[RunSummary]
    next: Annotated[int | None, Field(description="Pass it as `cursor` for the next page.")]


class ConversationSummary(BaseModel):
    id: str
    caller: str | None
    tenant: str | None
    last_run: RunSummary


class ConversationPage(BaseModel):
    conversations: list[ConversationSummary]
    next: int | None


class Stats(BaseModel):
    by: str
    rows: list[dict[str, Any]]
    oldest_notice: Annotated[
        str | None, Field(description="For operators: when the oldest undelivered notice arose, whatever the period.")
    ]


def listing_routes(runs: Runs) -> APIRouter:
    router, lists = new_router("/v1"), Lists(runs.store, runs.reading)

    @router.get("/runs", response_model=RunPage)
    async def list_runs(
        who: Who,
        limit: Limit = 50,
        status: Status | None = None,
        cursor: Cursor = None,
        reason: Reason | None = None,
        caller: Name = None,
        tenant: Name = None,
        conversation: Name = None,
        tool: Name = None,
        outcome: Annotated[Outcome | None, Query(description="Of any call, or with `tool`, of that tool's.")] = None,
        since: Time = None,
        until: Time = None,
        unsettled: Annotated[bool, Query(description="Only runs with a write of unknown outcome.")] = False,
        q: Annotated[Name, Query(description="Words, each of which is part of the prompt or of an id.")] = None,
        caller_has: Annotated[Name, Query(description="Part of the caller's id.")] = None,
        prompts: Annotated[bool, Query(description="Add the start of each run's prompt.")] = False,
    ) -> Any:
        """List the runs that you may see, newest first."""
        wanted = Selection(
            phases=phases_with(status),
            before=cursor,
            reason=reason,
            caller=caller,
            tenant=tenant,
            conversation=conversation,
            tool=tool,
            since=_seconds(since),
            until=_seconds(until),
            unsettled=unsettled,
            outcome=outcome,
            words=words_in(q or ""),
            caller_words=words_in(caller_has or ""),
        )
        return as_json(await lists.runs(wanted, limit, who, with_prompts=prompts))

    @router.get("/conversations", response_model=ConversationPage)
    async def list_conversations(
        who: Who, limit: Limit = 50, cursor: Cursor = None, caller: Name = None, tenant: Name = None
    ) -> Any:
        """List the conversations that you may see. The one with the newest run comes first."""
        return as_json(await lists.conversations(Selection(before=cursor, caller=caller, tenant=tenant), limit, who))

    @router.get("/stats", response_model=Stats)
    async def get_stats(
        who: Who,
        by: By = "day",
        since: Time = None,
        until: Time = None,
        caller: Name = None,
        tenant: Name = None,
        tz: Annotated[Name, Query(description="The days' time zone, such as `Asia/Shanghai` or `+08:00`.")] = None,
    ) -> Any:
        """The figures of `toolbound runs stats`, over the runs that you may see."""
        wanted = Selection(caller=caller, tenant=tenant, since=_seconds(since), until=_seconds(until))
        return as_json(await lists.stats(by, wanted, _zone(tz), who))

    return router
