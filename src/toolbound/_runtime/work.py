"""Everything that the loop needs in order to work on a run."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from toolbound._clock import Clock
from toolbound._core.entries import CallFinished, Entry
from toolbound._core.gate import Candidate
from toolbound._core.recorder import Recorder
from toolbound._core.state import State
from toolbound._model.client import Client
from toolbound._model.transport import Transport
from toolbound._runtime.late_writes import LateWrites
from toolbound._runtime.observers import Observers
from toolbound._runtime.quirks import ModelQuirks
from toolbound._runtime.scribe import Scribe
from toolbound._runtime.settings import Settings
from toolbound._runtime.streams import EventQueue
from toolbound._threads import Threads
from toolbound._tools.guard import Cleared


@dataclass(frozen=True)
class Shared:
    """What a run has in common with its sub-agents.

    Attributes:
        delegate: Runs the sub-agent of a call. Returns None if the sub-agent waits, or is suspended.
        call_ids: The call ids in use. Decisions name a call by its id alone, so no id may be used twice.
        one_question: Held while the approver is asked.
    """

    recorder: Recorder
    scribe: Scribe
    deps: object
    threads: Threads
    late_writes: LateWrites
    delegate: Callable[["Work", Cleared], Awaitable[CallFinished | None]]
    call_ids: set[str] = field(default_factory=set)
    one_question: asyncio.Lock = field(default_factory=asyncio.Lock)


@dataclass(frozen=True)
class Work:
    """One run, or one sub-agent's. `events` is given if someone reads it as a stream."""

    state: State
    agent: Settings
    quirks: ModelQuirks
    client: Client
    transport: Transport
    clock: Clock
    observers: Observers
    events: EventQueue | None
    shared: Shared

    async def record(
        self, entry: Entry, error: BaseException | None = None, candidate: Candidate | None = None
    ) -> bool:
        return await self.shared.scribe.record(self.state, self.observers, entry, error, candidate)
