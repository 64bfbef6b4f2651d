"""The routes of the API. Their docstrings are its OpenAPI descriptions."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Annotated, Any

from fastapi import APIRouter, Header, HTTPException, Query
from fastapi.responses import HTMLResponse, StreamingResponse

from toolbound._core.values import Identity
from toolbound._runtime import Selection
from toolbound.service import _models as models
from toolbound.service._events import Streams
from toolbound.service._http import KEEP_ALIVE, Who, as_json, as_stream, new_router
from toolbound.service._runs import Runs

Limit = Annotated[int, Query(ge=1, le=200)]
Cursor = Annotated[int | None, Query(ge=0, lt=2**63, description="The `next` of the page before.")]
Name = Annotated[str | None, Query(min_length=1, max_length=255)]


def run_routes(runs: Runs, streams: Streams) -> APIRouter:
    router, reading = new_router("/v1/runs"), runs.reading

    @router.post("", status_code=202, response_model=models.RunView, responses={200: {"model": models.RunView}})
    async def start_run(
        new: models.NewRun,
        who: Who,
        idempotency_key: Annotated[str | None, Header(min_length=1, max_length=255)] = None,
    ) -> Any:
        """Start a run. A repeat under the same `Idempotency-Key` gets the same run, with 200."""
        run, is_new = await runs.start(new, who, idempotency_key)
        return as_json(run, 202 if is_new else 200)

    @router.get("/{run_id}", response_model=models.SingleRun)
    async def get_run(run_id: str, who: Who) -> Any:
        return as_json(await reading.run(run_id, who))

    @router.get(
        "/{run_id}/events", response_class=StreamingResponse, responses={200: {"content": {"text/event-stream": {}}}}
    )
    async def follow_run(run_id: str, who: Who, last_event_id: Annotated[int, Header(ge=0)] = 0) -> StreamingResponse:
        """The run's events, until it ends or waits. The last is `run`, which holds the whole run."""
        run = runs.worker.at_work.get(run_id)
        if not (run and who.sees(run.identity)):
            run = await reading.find(run_id, who)
        streams.require_room(who)

        async def chunks() -> AsyncIterator[str]:
            async with aclosing(streams.follow(run, who, last_event_id)) as following:
                async for events in following:
                    yield "".join(event.as_sse() for event in events) or KEEP_ALIVE

        return as_stream(chunks())

    @router.get("/{run_id}/steps", response_model=models.Steps)
    async def get_steps(run_id: str, who: Who) -> Any:
        """The run's timeline so far."""
        return as_json(await reading.steps(run_id, who))

    @router.get("/{run_id}/timeline", response_class=HTMLResponse, include_in_schema=False)
    async def show_run(run_id: str, who: Who) -> str:
        return await reading.timeline(run_id, who)

    @router.post("/{run_id}/approvals", response_model=models.RunView)
    async def decide_on_call(run_id: str, decision: models.Decision, who: Who) -> Any:
        """Approve, edit or deny a waiting call, and resume the run."""
        return as_json(await runs.decide(run_id, decision, who))

    @router.post("/{run_id}/results", response_model=models.RunView)
    async def give_result(run_id: str, result: models.Result, who: Who) -> Any:
        """Give a call of an external tool its result, or answer or decline a call's `question`, and resume the run.

        Only an approver may give a result, unless the tool has `external="caller"`.
        """
        return as_json(await runs.respond(run_id, result, who))

    @router.post("/{run_id}/settlements", response_model=models.RunView)
    async def settle_write(run_id: str, settlement: models.Settlement, who: Who) -> Any:
        """Say what became of a write whose outcome is unknown. For approvers."""
        return as_json(await runs.settle(run_id, settlement, who))

    @router.post("/{run_id}/resume", response_model=models.RunView)
    async def resume_run(run_id: str, who: Who) -> Any:
        """Go on with a run that has stopped as `api_error`."""
        return as_json(await runs.resume(run_id, who))

    @router.post("/{run_id}/cancel", response_model=models.RunView)
    async def cancel_run(run_id: str, who: Who) -> Any:
        """Cancel the run. One that is running starts no more writes, and stops a moment later."""
        return as_json(await runs.cancel(run_id, who))

    return router


def conversation_routes(runs: Runs) -> APIRouter:
    router, reading = new_router("/v1/conversations"), runs.reading

    @router.get("/{conversation:path}", response_model=models.TranscriptPage)
    async def get_conversation(
        conversation: str,
        who: Who,
        limit: Limit = 20,
        cursor: Cursor = None,
        after: Annotated[int | None, Query(ge=0, lt=2**62, description="The `later` of the page before.")] = None,
        around: Annotated[Name, Query(description="The id of a run, to get it with its neighbours.")] = None,
        caller: Name = None,
        tenant: Name = None,
    ) -> Any:
        """The last runs of a conversation, or those `around` one, oldest first, with their messages."""
        if [cursor, after, around].count(None) < 2:
            raise HTTPException(422, "Give only one of `cursor`, `after` and `around`.")
        whose = Selection(before=cursor, after=after, caller=caller, tenant=tenant)
        return as_json(await reading.transcript(conversation, limit, who, whose, around))

    @router.delete("/{conversation:path}", status_code=204)
    async def delete_conversation(conversation: str, who: Who) -> None:
        """Erase a conversation of yours, with its waiting and queued runs. 409 while a write in it has no outcome."""
        await runs.forget(conversation, who)

    return router


def other_routes(runs: Runs) -> APIRouter:
    router = new_router("/v1")

    @router.get("/me", response_model=models.Me)
    async def who_am_i(who: Who) -> Any:
        return as_json({"id": who.caller.id, "tenant": who.caller.tenant, "scopes": sorted(who.caller.scopes)})

    @router.delete("/callers/{caller:path}", response_model=models.Erased)
    async def erase_caller(
        caller: str,
        who: Who,
        tenant: Annotated[Name, Query(description="The caller's tenant. By default it is yours.")] = None,
        force: Annotated[bool, Query(description="Erase the record of a write without an outcome too.")] = False,
    ) -> Any:
        """Erase all the conversations of a caller. For approvers. 409 while a write in one has no outcome."""
        return as_json({"runs": await runs.erase(Identity(caller, tenant or who.caller.tenant), who, force=force)})

    return router
