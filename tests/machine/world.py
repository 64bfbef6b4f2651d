"""Several processes on each of two journals, the operations that clients make on them, and the faults that those meet.

Every operation is a task on one event loop, which runs until each of them has ended, is paused or is queued. A paused
operation keeps its run while others go ahead, and that is how things happen at once.
"""

import asyncio
import logging
import os
import tempfile
import time
import traceback
from collections import Counter
from typing import NamedTuple
from unittest import mock

from machine.claims import Claims
from machine.ledger import Ledger
from machine.process import Killed, Process
from machine.stage import LIMITS, make_client, operation, tools_of
from support import MODEL

from toolbound import AsyncAgent, DefinitionError, JournalError, RunConflict

PROCESSES = 3
# The list prices would be loaded in a thread, which the simulated loop does not wait for.
_PRICES = {MODEL: {"input": 1, "output": 1}}
_IN_MEMORY = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None


class Fault(NamedTuple):
    """What happens when an operation reaches a point, after it has passed that point `skip` times.

    | Action                                            | Points                                                      |
    |---------------------------------------------------|-------------------------------------------------------------|
    | "die"                                             | any                                                         |
    | "fail": the journal fails once                    | "before_commit", "after_commit"                             |
    | "fill": it fails for the rest of the operation    | "before_commit"                                             |
    | "overload": the API gives a 529                   | "request"                                                   |
    | "overflow": it finds the history too long         | "request"                                                   |
    | "refuse", "cut": the reply stops like that        | "request"                                                   |
    | "pause"                                           | "request", "authorize", "before_start", "…_effect",         |
    |                                                   | "reconcile"                                                 |
    """

    action: str
    point: str
    skip: int = 0


class Operation:
    """One call of the public API. `result` is what it returned, if it did."""

    def __init__(self, world, process, intent, fault):
        self.world, self.process, self.intent, self.fault = world, process, intent, fault
        self.task = self.pause = self.result = None
        self.journal_failed = self.is_cancelled = False

    def meet(self, point):
        """Carry out the fault if it is due, and return its action."""
        self.process.require_alive()
        fault = self.fault
        if fault is None or fault.point != point:
            return None
        if fault.skip:
            self.fault = fault._replace(skip=fault.skip - 1)
            return None
        self.fault = fault if fault.action == "fill" else None
        self.world.counts[f"{fault.action}: {point}"] += 1
        self.world.ledger.note(self.intent.run_id, f"meets the fault {fault.action} at {point}")
        if fault.action == "die":
            self.world.kill(self.process)
            raise Killed
        if fault.action in ("fail", "fill"):
            self.journal_failed = True
            raise JournalError("The disk is full.")
        return fault.action

    async def reach(self, point):
        if (action := self.meet(point)) == "pause":
            self.pause = self.world.loop.create_future()
            try:
                await self.pause
            finally:
                self.pause = None
            self.process.require_alive()
        return action

    async def perform(self, call):
        operation.set(self)
        ledger, intent = self.world.ledger, self.intent
        try:
            self.result = await call(self.process)
        except (Exception, asyncio.CancelledError) as error:
            ledger.let_go(intent, died=False)
            if not self._explains(error):
                ledger.require(False, intent.run_id, f"{intent} raised {traceback.format_exc()}")
        else:
            if self.result is not None and self.process.is_alive:
                ledger.returned(intent, self.result)

    def _explains(self, error):
        if not self.process.is_alive:
            return True
        if isinstance(error, RunConflict):
            self.world.counts[f"conflict: {self.intent.kind}"] += 1
            return self.world.ledger.conflicts(self.intent)
        if isinstance(error, DefinitionError):
            self.world.counts["approval refused, as the tool has gone"] += 1
            return self.world.ledger.approves_in_vain(self.intent)
        if isinstance(error, JournalError):
            return self.journal_failed
        return isinstance(error, asyncio.CancelledError) and self.is_cancelled


class _Loop(asyncio.SelectorEventLoop):
    """Its clock stands still until it is moved."""

    now = 0.0

    def time(self):
        return self.now

    def run_in_executor(self, executor, function, *args):
        """Work for a thread is done on the spot."""

        async def work():
            return function(*args)

        return self.create_task(work())

    def run_until_idle(self):
        def stop_if_idle():
            self.call_soon(stop_if_idle) if self._ready else self.stop()

        self.stop()
        self.run_forever()
        self.call_soon(stop_if_idle)
        self.run_forever()


class World:
    def __init__(self, counts: Counter):
        self.has_helper = True
        self.counts, self.ledger, self.loop = counts, Ledger(counts), _Loop()
        self.scripts, self.asked = {}, {}
        self._claims, real_time = Claims(self.ledger), time.time
        self._time_of_day = mock.patch("time.time", lambda: real_time() + self.ledger.now)
        self._time_of_day.start()
        self.operations: list[Operation] = []
        self._folder = tempfile.TemporaryDirectory(prefix="toolbound-machine-", dir=_IN_MEMORY)
        self._client, self._commits = make_client(), 0
        self._processes: dict[tuple, Process] = {}
        self._log_was_off = logging.root.manager.disable
        logging.disable()

    def close(self):
        for process in self._processes.values():
            process.kill()
        for each in self.operations:
            self._wake(each)
        self.loop.now += 1
        self.loop.run_until_idle()
        for process in self._processes.values():
            process.close()
        self.loop.close()
        self._folder.cleanup()
        self._time_of_day.stop()
        logging.disable(self._log_was_off)

    def _process(self, number, journal):
        if (number, journal) not in self._processes:
            path = None if journal is None else f"{self._folder.name}/{journal}.db"
            tools = tools_of(self.ledger.lacks, self.ledger.currency, can_wait=bool(path), has_helper=self.has_helper)
            agent = AsyncAgent(MODEL, tools, client=self._client, journal=path, limits=LIMITS, prices=_PRICES)
            self._processes[number, journal] = Process(agent, self)
        return self._processes[number, journal]

    # What the rules can do

    def perform(self, number, intent, call, fault=None):
        """Have a process do `call(process)`, as far as that goes for now."""
        self.ledger.arrived(intent)
        new = Operation(self, self._process(number, intent.journal), intent, fault)
        intent.agent = new.process
        new.task = self.loop.create_task(new.perform(call))
        self.operations.append(new)
        self.settle()
        self.counts["queued"] += not (new.task.done() or new.pause)
        return new

    def skip(self, seconds):
        """Move the time of day on. No operation notices, since the loop has a clock of its own."""
        self.ledger.now += seconds
        self._tell_all(f"{seconds} s go by")

    def deploy(self, *, renames):
        """Replace every process by one with renamed tools, or else with another default."""
        for process in self._processes.values():
            self.kill(process) if any(each.process is process for each in self.operations) else process.kill()
        self.settle()
        self.ledger.deployed(renames=renames)
        self._tell_all(f"A deploy: the agent lacks {sorted(self.ledger.lacks)}, and pays in {self.ledger.currency}")

    def _tell_all(self, event):
        for conversation in self.ledger.conversations.values():
            conversation.story.append(event)

    @property
    def paused(self):
        return [each for each in self.operations if each.pause]

    @property
    def cancellable(self):
        """A task that is cancelled twice no longer waits for its run, which would then work unwatched."""
        return [each for each in self.operations if not each.is_cancelled]

    def proceed(self, paused, fault=None):
        paused.fault = fault
        self._wake(paused)
        self.settle()

    def cancel_task(self, unfinished):
        unfinished.is_cancelled = True
        self.ledger.cancelling(unfinished.intent.run_id)
        self.counts["tasks cancelled"] += 1
        unfinished.task.cancel()
        self.settle()

    def kill(self, process):
        self.counts["crashes"] += 1
        process.kill()
        for each in self.operations:
            if each.process is process:
                self.ledger.let_go(each.intent, died=True)
                self._wake(each)

    def _wake(self, paused):
        if paused.pause and not paused.pause.done():
            paused.pause.set_result(None)

    def settle(self):
        """Go on until nothing moves, and raise whatever the ledger has found."""
        self._run()
        # A queued request looks for its turn twice a second.
        while queued := [each for each in self.operations if not each.pause]:
            self.loop.now += 1
            before = len(self.operations), self._commits
            self._run()
            if before == (len(self.operations), self._commits):
                break
        for each in queued:
            self.ledger.blocked(each.intent)
        for key in [key for key, process in self._processes.items() if not process.is_alive]:
            self._processes.pop(key).close()
        if self.ledger.violations:
            raise AssertionError(self.ledger.violations[0])

    def _run(self):
        self.loop.run_until_idle()
        for ended in [each for each in self.operations if each.task.done()]:
            self.operations.remove(ended)
            ended.task.result()
            if ended.journal_failed and ended.process.is_alive:
                # The pulse releases the leases that the journal would not take back.
                ended.process.insides.pulse()

    # What a process tells its watcher. The pulse belongs to no operation.

    def before_commit(self):
        if at_work := operation.get():
            at_work.meet("before_commit")

    def committed(self, rows):
        self._commits += bool(rows)
        if at_work := operation.get():
            self._claims.committed(at_work.intent, rows)
            at_work.meet("after_commit")

    async def before_start(self):
        await operation.get().reach("before_start")
