"""Runs the function of a call that has passed the gate, and follows up a write whose outcome is unknown."""

import asyncio
import time
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace

from toolbound._clock import Clock
from toolbound._core.entries import Asked, WriteStarted
from toolbound._core.text import copied
from toolbound._runtime.execution import Execution
from toolbound._runtime.results import CallResult, from_late_write, from_tool
from toolbound._tools.context import Answer, allow_questions, can_ask
from toolbound._tools.executor import Returned, execute
from toolbound._tools.guard import Cleared
from toolbound.history._values import plain

_MOST_QUESTIONS = 10


async def run_function(execution: Execution, cleared: Cleared) -> CallResult | None:
    """If the call is a write, its start is on record. Returns None if it waits for the answer to a question."""
    state, call_id = execution.state, cleared.context.call_id
    screen, late = execution.screen_for(cleared.context), list[Returned]()
    questions = state.calls.questions.get(call_id, [])
    if execution.recorder.is_durable:
        given = state.calls.answers.get(call_id)
        answer = Answer(copied(questions[-1].resume), copied(given.content), given.is_declined) if given else None
        allow_questions(cleared.context, answer)

    def settle(returned: Returned) -> None:
        late.append(returned)
        from_late_write(state, cleared, screen, execution.late_writes.arrive, returned)

    returned = await execute(
        cleared,
        execution.clock,
        execution.threads,
        earlier=max(state.calls.starts[call_id] - 1, 0),
        start_again=lambda: execution.record(WriteStarted(call_id, cleared.candidate.fingerprints)),
        settle=settle,
    )
    may_ask = can_ask(cleared.context) and len(questions) < _MOST_QUESTIONS and not execution.clock.interruption
    if (asking := returned.question) and returned.outcome == "failed" and may_ask:
        wait = state.started.limits.wait
        until = wait and time.time() + wait
        await execution.record(Asked(call_id, plain(asking.question), plain(asking.resume), until, asking.has_begun))
        return None
    if returned.going_on and cleared.tool.rules.reconcile:
        await _reconcile_afterwards(execution, cleared, returned.going_on, late)
    result = await from_tool(state, cleared, returned, screen)
    if returned.outcome != "unknown" or returned.going_on or late:
        return result
    return result._replace(entry=await execution.reconciler.result(state, result.entry, cleared.arguments))


async def _reconcile_afterwards(
    execution: Execution, cleared: Cleared, ends: tuple[Future[None], ...], late: list[Returned]
) -> None:
    """Look the write up once nothing of ours is making it, unless it has given a `late` result by then."""
    loop, call_id = asyncio.get_running_loop(), cleared.context.call_id
    left = {await execution.recorder.still_making(call_id, end) for end in ends}

    async def look_up() -> None:
        # The run's own clock may have run out.
        reconciler = replace(execution.reconciler, clock=Clock())
        if found := await reconciler.look_up(execution.state, call_id, cleared.tool, cleared.arguments):
            execution.late_writes.arrive(found)

    def ended(end: Future[None]) -> None:
        left.discard(end)
        if not left and not late:
            execution.background.add(task := asyncio.create_task(look_up(), name="toolbound reconcile"))
            task.add_done_callback(execution.background.discard)

    def from_thread(end: Future[None]) -> None:
        # If the event loop has closed, the next run or the service asks.
        with suppress(RuntimeError):
            loop.call_soon_threadsafe(ended, end)

    for end in list(left):
        end.add_done_callback(from_thread)
