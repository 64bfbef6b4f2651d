"""The routes that list runs and conversations, and give figures. Their docstrings are OpenAPI descriptions."""

from datetime import UTC, datetime
from typing import Annotated, Any

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field

from toolbound._core.phase import phases_with
from toolbound._core.values import Reason, Status
from toolbound._runtime import By, Selection
from toolbound.service._http import Who, as_json, new_router
from toolbound.service._listing import Lists
from toolbound.service._routes import Cursor, Limit, Name
from toolbound.service._runs import Runs

Time = Annotated[datetime | None, Query(description="ISO 8601. Without an offset it is UTC.")]


def _seconds(time: datetime | None) -> float | None:
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp() if time else None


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
    unsettled: int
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
        since: Time = None,
        until: Time = None,
        unsettled: Annotated[bool, Query(description="Only runs with a write of unknown outcome.")] = False,
        q: Annotated[Name, Query(description="Words in the prompt, or part of an id.")] = None,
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
            words=q,
        )
        return as_json(await lists.runs(wanted, limit, who, with_prompts=prompts))

    @router.get("/conversations", response_model=ConversationPage)
    async def list_conversations(
        who: Who, limit: Limit = 50, cursor: Cursor = None, caller: Name = None, tenant: Name = None
    ) -> Any:
        """List the conversations that you may see. The one with the newest run comes first."""
        return as_json(await lists.conversations(Selection(before=cursor, caller=caller, tenant=tenant), limit, who))

    @router.get("/stats", response_model=Stats)
    async def get_stats(who: Who, by: By = "day", since: Time = None, caller: Name = None, tenant: Name = None) -> Any:
        """The figures of `toolbound runs stats`, over the runs that you may see."""
        wanted = Selection(caller=caller, tenant=tenant, since=_seconds(since))
        return as_json({"by": by, "rows": await lists.stats(by, wanted, who)})

    return router
