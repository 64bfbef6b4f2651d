"""Erases callers. SQLite's rewrite pauses every tenant, so no tenant's operator may set it off at will."""

import asyncio
import time

from toolbound._core.values import Identity
from toolbound._runtime import Runner
from toolbound._tools.notes import erase_notes

# After a rewrite, the next waits this many times as long as it took.
_REST = 9


class Eraser:
    """Rewrites only if a run was deleted since the last time, and once for all the requests that waited."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._store = runner.store
        self._turn = asyncio.Lock()
        self._erased: int | None = None
        self._rests_until = 0.0

    async def erase(self, caller: Identity, *, force: bool) -> int:
        runs = await self._store.delete_caller(caller, force=force)
        # This also counts the conversations that the caller has deleted, and an earlier attempt that failed.
        deleted = await self._store.count_deleted()
        async with self._turn:
            if self._erased is None or self._erased < deleted:
                await asyncio.sleep(self._rests_until - time.monotonic())
                deleted = await self._store.count_deleted()
                began = time.monotonic()
                try:
                    await self._store.erase_traces()
                finally:
                    self._rests_until = time.monotonic() + _REST * (time.monotonic() - began)
                self._erased = deleted
        # Last, so that a storage that is down does not keep the deleted runs in the file.
        await erase_notes(self._runner.settings.toolbox.tools, caller, self._runner.threads)
        return runs
