"""However often a task is cancelled while it takes a lease, the lease does not stay held."""

import asyncio
import threading
from contextlib import closing

import anyio
import pytest
from support import MODEL

from toolbound import AsyncAgent


@pytest.mark.parametrize("how", ["once", "twice", "anyio"])
@pytest.mark.parametrize("when", ["queued", "under way"])
def test_a_lease_is_given_back(journal, when, how):
    store = AsyncAgent(MODEL, [], journal=journal)._runner.store
    leases, database = store._leases, store.database
    begun, go = threading.Event(), threading.Event()

    def block():
        begun.set()
        go.wait()

    def take(execute, lease):
        block()
        leases.enlist(execute, lease)

    async def work(scope):
        with scope:
            async with leases.lend() as lease:
                await leases.acquire(take, lease)

    async def main():
        ahead = [asyncio.create_task(database.run(block)) for _ in range(database.threads * (when == "queued"))]
        task = asyncio.create_task(work(scope := anyio.CancelScope()))
        await asyncio.to_thread(begun.wait)
        for _ in range(1 if how == "once" else 2):
            scope.cancel() if how == "anyio" else task.cancel()
            for _ in range(5):
                await asyncio.sleep(0)
        go.set()
        await asyncio.wait([task, *ahead])
        assert scope.cancelled_caught if how == "anyio" else task.cancelled()

    # Closing waits for the database's threads.
    with closing(store):
        asyncio.run(main())
    assert not leases._held
