"""What the dispatchers must get right that no request can show."""

import asyncio
from pathlib import Path

import pytest
from manual_clock import settle
from shopping import Desk
from support import MODEL
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer

from toolbound import AsyncAgent, Limits, RunConflict
from toolbound._core.values import Identity
from toolbound._runtime import LocalDispatcher, SharedPlaces, Worker, runner_of
from toolbound.service._slots import RunSlots
from toolbound.temporal import _RunWorkflow
from toolbound.testing import FakeClaude, call

HISTORIES = Path(__file__).parent / "workflows"


@pytest.mark.parametrize("name", ["9e0faf0-once", "9e0faf0-woken-again", "timer"])
def test_a_workflow_that_an_earlier_release_started_replays(name):
    history = WorkflowHistory.from_json(name, (HISTORIES / f"{name}.json").read_text())
    replayed = asyncio.run(Replayer(workflows=[_RunWorkflow]).replay_workflow(history))
    assert replayed.replay_failure is None


@pytest.mark.slow
def test_no_timer_starts_a_run_after_the_drain(journal):
    async def main(fake):
        async with AsyncAgent(MODEL, Desk().tools, client=fake.async_client(), journal=journal) as agent:
            run = await agent.run("Refund.", limits=Limits(wait=1))
            dispatcher = LocalDispatcher(Worker(runner_of(agent), None), 1)
            await dispatcher.wake(run.id, Identity())
            await dispatcher.drain(60)
            before = len(fake.requests)
            # The event loop goes on, as that of an application in which the service is mounted may.
            await asyncio.sleep(1.5)
            assert ((await dispatcher.places()).taken, len(fake.requests)) == (0, before)

    with FakeClaude(call("refund", order=7), then="Done.") as fake:
        asyncio.run(main(fake))


def test_a_wake_up_for_a_run_with_nothing_to_do_asks_for_no_deps(journal):
    async def main(fake):
        async with AsyncAgent(MODEL, Desk().tools, client=fake.async_client(), journal=journal) as agent:
            run, asked = await agent.run("Refund.", limits=Limits(wait=3600)), []
            worker = Worker(runner_of(agent), asked.append)
            assert 3000 < await worker.advance(run.id, None) <= 3600
            await agent.cancel(run.id)
            assert (await worker.advance(run.id, None), asked) == (None, [])

    with FakeClaude(call("refund", order=7)) as fake:
        asyncio.run(main(fake))


@pytest.mark.parametrize("reading_takes", [0, 1, 5])
@pytest.mark.parametrize("apart", [0, 1, 2, 3, 7])
@pytest.mark.parametrize("failing", [0, 4])
def test_a_burst_fills_the_places_exactly_however_its_steps_interleave(reading_takes, apart, failing):
    """The times are in turns of the event loop. The first requests may fail after they have got a place."""
    running = []

    async def turns(count):
        for _ in range(count):
            await asyncio.sleep(0)

    async def load():
        seen = SharedPlaces.dealt(3, {Identity(): len(running)})
        await turns(reading_takes)
        return seen

    async def request(places, number):
        await turns(number * apart)
        async with places.reserve(Identity()) as has_place:
            await turns(3)
            if has_place and number >= failing:
                running.append(number)
                await settle()
        return has_place

    async def main():
        places = RunSlots(load)
        return await asyncio.gather(*(request(places, number) for number in range(12)))

    admitted = asyncio.run(main())
    assert len(running) == sum(admitted[failing:]) == 3


@pytest.mark.parametrize("why", ["draining", "deps"])
def test_an_accepted_run_that_cannot_start_yet_keeps_its_turn_and_can_be_cancelled(journal, why):
    async def main(fake):
        async with AsyncAgent(MODEL, client=fake.async_client(), journal=journal) as agent:
            never = asyncio.Event()
            dispatcher = LocalDispatcher(
                Worker(runner_of(agent), (lambda _: never.wait()) if why == "deps" else None), 1
            )
            dispatcher._workload.is_open = why != "draining"
            run, _ = await dispatcher.submit("Go.", {"conversation": "c"})
            with pytest.raises(RunConflict, match="is busy"):
                await agent.run("Me too.", conversation="c", if_busy="refuse")
            assert ((await agent.cancel(run.summary.id)).reason, fake.requests) == ("cancelled", [])
            await dispatcher.drain(0)

    with FakeClaude() as fake:
        asyncio.run(main(fake))
