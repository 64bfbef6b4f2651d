"""The store's operations in the terms that users know: `Run`, `Conversation` and `Caller`."""

from collections.abc import AsyncIterator, Awaitable
from decimal import Decimal
from functools import cached_property
from typing import Generic, get_args

from toolbound._core import money
from toolbound._core.errors import DefinitionError
from toolbound._core.phase import phases_with
from toolbound._core.state import State
from toolbound._core.text import copied
from toolbound._core.values import Caller, Identity, Json, Status, Usage
from toolbound._journal.reading import Selection
from toolbound._runtime.decisions import Decisions
from toolbound._runtime.histories import as_user_saw, whole_transcript
from toolbound._runtime.memory import MemoryStore
from toolbound._runtime.run import OutputT, Run, state_of
from toolbound._runtime.runner import Runner
from toolbound._tools.notes import erase_notes, memories_in


class Conversation(Generic[OutputT]):
    """A snapshot of a stored conversation, as `agent.conversation` returns it.

    Attributes:
        id: The conversation's id.
        caller: The `Caller` who owns it, or `None`.
        runs: All its runs, on every branch, oldest first.
        usage: The tokens of all its runs.
        cost: The cost of all its runs in US dollars, or `None` if the cost of any run is not known.
    """

    def __init__(self, runs: list[Run[OutputT]], end: Run[OutputT]) -> None:
        self._end = end
        self.id: str = runs[-1].conversation
        self.caller: Caller | None = runs[-1].caller
        self.runs: list[Run[OutputT]] = runs
        self.usage: Usage = sum((run.usage for run in runs), Usage())
        self.cost: Decimal | None = money.total(run.cost for run in runs)

    @cached_property
    def messages(self) -> list[Json]:
        """The full transcript up to the latest run, never compacted. For another branch, use that run's `messages`.

        It is without the text that the checks held back, and without the application's context.
        """
        transcript = whole_transcript(state_of(self._end))
        return [copied(message) for message in as_user_saw(transcript, [state_of(run) for run in self.runs])]

    def __repr__(self) -> str:
        return f"<Conversation {self.id}, {len(self.runs)} runs>"


class StoredRuns:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    async def _runs(self, states: list[State]) -> list[Run]:
        memories = {name: MemoryStore(found) for name, found in (await self._runner.store.snapshots(states)).items()}
        output, store = self._runner.settings.output, self._runner.store
        return [Run(state, output, memory=memories[state.position.conversation], store=store) for state in states]

    async def get(self, run_id: str) -> Run:
        return await self.changed(self._runner.store.get(run_id))

    async def conversation(self, conversation: str) -> Conversation:
        stored = await self._runner.store.conversation(conversation)
        runs = await self._runs([run.state for run in stored])
        return Conversation(runs, end=runs[max(range(len(runs)), key=lambda n: stored[n].summary.position)])

    def selection(
        self, caller: Caller | str | None, status: Status | None, conversation: str | None, unsettled: bool
    ) -> Selection:
        if status is not None and status not in get_args(Status):
            raise DefinitionError(f"status must be one of {', '.join(get_args(Status))}, not {status!r}.")
        if not isinstance(conversation, str | None):
            raise DefinitionError("conversation must be an id, such as run.conversation.")
        whose = _identity_of(caller) or Identity()
        return Selection(
            phases=phases_with(status),
            caller=whose.id,
            tenant=whose.tenant,
            conversation=conversation,
            unsettled=bool(unsettled),
        )

    async def runs(self, selection: Selection) -> AsyncIterator[Run]:
        async for page in self._runner.store.pages(await self._runner.store.with_cut_off(selection)):
            for run in await self._runs([each.state for each in page]):
                yield run

    @property
    def decisions(self) -> Decisions:
        runner = self._runner
        return Decisions(
            runner.store, runner.settings.toolbox, agent=runner.settings.name, screen_for=runner.screen_for
        )

    async def changed(self, change: Awaitable[State]) -> Run:
        return (await self._runs([await change]))[0]

    async def cancel(self, run_id: str) -> Run:
        run = await self.changed(self._runner.store.cancel(run_id))
        # An external write that was handed out is now unknown.
        self._runner.notifier.wake(state_of(run))
        return run

    @property
    def keeps_notes(self) -> bool:
        return any(memories_in(self._runner.settings.toolbox.tools))

    async def forget(self, conversation: str | None, caller: Caller | str | None, force: bool) -> int:
        runner, whose, runs = self._runner, _identity_of(caller), 0
        # The runs go first: that may be refused, and afterwards none of them can save another note.
        if runner.settings.journal or conversation is not None or not (whose and self.keeps_notes):
            runs = await runner.store.forget(conversation=conversation, caller=whose, force=bool(force))
        if whose:
            await erase_notes(runner.settings.toolbox.tools, whose, runner.threads)
        return runs


def _identity_of(caller: Caller | str | None) -> Identity | None:
    """A bare id is the caller who has that id and no tenant."""
    if not isinstance(caller, Caller | str | None):
        raise DefinitionError(f"caller must be a Caller or a caller's id, not {type(caller).__name__}.")
    if caller is None:
        return None
    return Identity.of(caller) if isinstance(caller, Caller) else Identity(caller)
