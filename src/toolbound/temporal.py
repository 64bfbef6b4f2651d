"""Runs on several machines. Temporal dispatches, notices dead workers and retries; the journal is the record.

A workflow holds nothing but a run's id, and ends when the run ends or begins to wait. If a call that waits will
expire, the workflow stays, as its timer.

Temporal hands out work in order of arrival, so one caller's backlog in it would delay everybody. A run whose caller has
no room therefore has no workflow. It waits in the journal, and a worker takes it from there.
"""

import asyncio
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory, WorkflowAlreadyStartedError
from temporalio.worker import Worker as TemporalWorker

from toolbound import RunNotFound
from toolbound._core.values import Content, Identity
from toolbound._runtime import (
    BaseAgent,
    DepsFactory,
    NotOurs,
    RunHeld,
    RunOptions,
    SharedPlaces,
    Stored,
    Wake,
    Worker,
    Workload,
    log_dispatch,
    runner_of,
    sweep,
)

__all__ = ["work"]

DEFAULT_QUEUE = "toolbound"
_HEARTBEAT = timedelta(seconds=10)
_CALL_SECONDS = 2.0
_REMIND_SECONDS = 15
_MOST_REMEMBERED = 10_000
# How often a run is offered to the workers of a task queue, if each turns out to be another agent's.
_MOST_OFFERS = 20
_OFFER_DELAY = timedelta(milliseconds=100)


@workflow.defn(name="toolbound.run", sandboxed=False)
class _RunWorkflow:
    def __init__(self) -> None:
        self._woken = True

    @workflow.signal
    def wake(self) -> None:
        self._woken = True

    @workflow.run
    async def run(self, run_id: str) -> None:
        # A decision may arrive just as the run begins to wait.
        while self._woken:
            self._woken = False
            expires_in = await workflow.execute_activity(
                "toolbound.advance",
                run_id,
                # This timeout is only a formality: the run has its own deadline, and the heartbeat detects a dead
                # worker.
                start_to_close_timeout=timedelta(days=30),
                heartbeat_timeout=_HEARTBEAT,
                retry_policy=RetryPolicy(maximum_interval=timedelta(seconds=5)),
            )
            if expires_in:
                with suppress(TimeoutError):
                    await workflow.wait_condition(lambda: self._woken, timeout=expires_in)
                self._woken = True


class TemporalDispatcher:
    """`temporal` is an address, or a client that the application has connected in its own way."""

    def __init__(self, worker: Worker, temporal: str | Client, queue: str, most: int) -> None:
        self._runner, self._temporal, self._queue = worker.runner, temporal, queue
        self._has_deps = worker.has_deps
        self._most = most
        self._swept: dict[str, tuple[float, float]] = {}

    async def client(self) -> Client:
        if isinstance(self._temporal, str):
            self._temporal = await Client.connect(self._temporal)
        return self._temporal

    async def places(self) -> SharedPlaces:
        return SharedPlaces.dealt(self._most, await self._runner.store.count_due(self._runner.settings.name))

    async def submit(self, prompt: Content, options: RunOptions) -> tuple[Stored, bool]:
        run, is_new = await self._runner.submit(prompt, options, has_deps=self._has_deps)
        if is_new and run.state.phase.is_due:
            await self.wake(run.summary.id, run.summary.identity)
        return run, is_new

    async def wake(self, run_id: str, caller: Identity) -> None:
        """Start or signal the run's workflow.

        A failure is only logged, because the sweep finds the run in the journal.
        """
        try:
            await self._start(run_id, "wake")
        except Exception as error:
            log_dispatch("Temporal was not reached, and will be tried again", run_id, error)

    async def _start(self, run_id: str, signal: str | None = None) -> None:
        async with asyncio.timeout(_CALL_SECONDS):
            client, name = await self.client(), f"{self._queue}/{run_id}"
            with suppress(WorkflowAlreadyStartedError):
                await client.start_workflow(
                    _RunWorkflow.run, run_id, id=name, task_queue=self._queue, start_signal=signal
                )

    async def keep_sweeping(self, own: Workload | None = None) -> None:
        """Offer Temporal the runs that there is room for. A worker gives its `own` workload, which gets the others."""

        async def begin_round() -> Wake:
            if own:
                return partial(pass_on, own.places.copy())
            owned = await self._runner.store.count_due(self._runner.settings.name, only_owned=True)
            return partial(pass_on, SharedPlaces.dealt(self._most, owned))

        async def pass_on(places: SharedPlaces, run_id: str, caller: Identity) -> None:
            if places.has_room(caller):
                places.take(caller)
                if await self._offer(run_id):
                    return
            # This includes a run that was offered in vain: it went to a worker without room, or Temporal is behind.
            if own:
                own.start(run_id, caller)

        await sweep(self._runner, begin_round)

    async def _offer(self, run_id: str) -> bool:
        """Start the run's workflow, and signal it if the run has changed, in case it is asleep and missed a decision.

        Most runs that the sweep finds are only waiting for a busy worker. Calling Temporal for each of them at every
        sweep would slow the workers down further, and bloat the workflows' histories. So this returns False, and does
        nothing, if the run was offered a short while ago.
        """
        with suppress(RunNotFound):
            run = await self._runner.store.summary(run_id)
            updated, reminded = self._swept.get(run_id, (None, 0.0))
            if updated == run.updated and time.monotonic() - reminded < _REMIND_SECONDS:
                return False
            # A run with no recorded rounds has never waited, so its workflow is not asleep and needs no signal.
            await self._start(run_id, "wake" if updated != run.updated and run.rounds else None)
            self._swept[run_id] = run.updated, time.monotonic()
            if len(self._swept) > _MOST_REMEMBERED:
                del self._swept[next(iter(self._swept))]
        return True

    async def drain(self, seconds: float) -> None:
        """Nothing to do: the runs are in the workers' processes."""


async def work(
    agent: BaseAgent[Any],
    temporal: str | Client,
    *,
    deps: DepsFactory | None = None,
    queue: str = DEFAULT_QUEUE,
    max_runs: int = 100,
    drain_seconds: float = 30,
) -> None:
    """Be a worker: do the runs that Temporal hands out, until this task is cancelled. It needs the `temporal` extra.

    Args:
        agent: An `Agent` or an `AsyncAgent` with the same journal as the service.
        temporal: Temporal's `HOST:PORT`, or a `temporalio` client.
        deps: A sync or async function that takes a run's caller and returns its `deps`.
        queue: The Temporal task queue. The service must use the same one.
        max_runs: The most runs that this worker does at the same time.
        drain_seconds: How long runs get to finish after the task is cancelled. The rest go back to Temporal.
    """
    runner = runner_of(agent)
    await runner.ready()
    worker = Worker(runner, deps)
    dispatcher = TemporalDispatcher(worker, temporal, queue, max_runs)
    activities = _Activities(worker, dispatcher, max_runs)
    polling = TemporalWorker(
        await dispatcher.client(),
        task_queue=queue,
        workflows=[_RunWorkflow],
        activities=[activities.advance],
        max_concurrent_activities=max_runs,
        graceful_shutdown_timeout=timedelta(seconds=drain_seconds),
        # A cached workflow sticks to this worker, and would be delayed if the worker died.
        max_cached_workflows=0,
    )
    async with AsyncExitStack() as shutdown:
        shutdown.push_async_callback(worker.finish_reporting)
        async with polling:
            try:
                await asyncio.gather(dispatcher.keep_sweeping(activities.workload), worker.keep_reconciling())
            finally:
                # Drain while the polling shuts down, so that the activities end with their runs.
                draining = asyncio.create_task(activities.workload.drain(drain_seconds))
                shutdown.push_async_callback(lambda: draining)


class _Activities:
    """An activity only watches the task that works on its run.

    Temporal cancels an activity whose heartbeats it has missed, even through a pause of its own. The journal's lease
    says who may work on a run, so the task goes on, and the next attempt finds it at work or done.
    """

    def __init__(self, worker: Worker, dispatcher: TemporalDispatcher, most: int) -> None:
        self._worker = worker
        self._dispatcher = dispatcher
        self.workload = Workload(most, self._work)

    @activity.defn(name="toolbound.advance")
    async def advance(self, run_id: str) -> float | None:
        """If the run then waits with a call that will expire, returns the seconds until that."""
        beating = asyncio.create_task(_keep_beating())
        try:
            with _logging_failure(run_id):
                run = await self._worker.runner.store.summary(run_id)
            if task := self.workload.start(run_id, run.identity):
                await asyncio.wait([task])
                if not task.cancelled():
                    return task.result()
            elif self.workload.is_open:
                # The run starts here in its turn. Waiting for that would let one caller take all the activities.
                return None
        except NotOurs:
            # Its own agent may share this task queue. If none of its workers takes the run, its sweep starts it anew.
            if activity.info().attempt >= _MOST_OFFERS:
                return None
            raise _for_another_worker("NotOurs") from None
        except RunNotFound:
            return None
        except Exception as error:
            # Temporal stores the error, and an exception's text may hold a secret, so send only its type.
            raise ApplicationError(type(error).__name__) from None
        finally:
            beating.cancel()
        raise _for_another_worker("ShuttingDown")

    async def _work(self, run_id: str, caller: Identity) -> float | None:
        with _logging_failure(run_id):
            return await self._worker.advance(run_id, self._dispatcher.wake)


def _for_another_worker(why: str) -> ApplicationError:
    return ApplicationError(why, next_retry_delay=_OFFER_DELAY, category=ApplicationErrorCategory.BENIGN)


@contextmanager
def _logging_failure(run_id: str) -> Iterator[None]:
    try:
        yield
    except RunNotFound as error:
        log_dispatch(
            "a run is not in this worker's journal: it was erased, or --journal or --queue is wrong", run_id, error
        )
        raise
    except Exception as error:
        if not isinstance(error, RunHeld):
            log_dispatch("a run could not be advanced, and will be tried again", run_id, error)
        raise


async def _keep_beating() -> None:
    while True:
        activity.heartbeat()
        await asyncio.sleep(1)
