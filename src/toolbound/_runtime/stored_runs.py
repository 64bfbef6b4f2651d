"""The store's operations in the terms that users know: `Run`, `Conversation` and `Caller`."""

from collections.abc import AsyncIterator, Awaitable
from typing import get_args

from toolbound._core.errors import DefinitionError
from toolbound._core.phase import phases_with
from toolbound._core.state import State
from toolbound._core.values import Caller, Identity, Status
from toolbound._journal.reading import Selection
from toolbound._runtime.conversation import Conversation
from toolbound._runtime.decisions import Decisions
from toolbound._runtime.run import Run
from toolbound._runtime.runner import Runner


class StoredRuns:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def _run(self, state: State) -> Run:
        return Run(state, self._runner.settings.output)

    async def get(self, run_id: str) -> Run:
        return self._run(await self._runner.store.get(run_id))

    async def conversation(self, conversation: str) -> Conversation:
        stored = await self._runner.store.conversation(conversation)
        runs = [self._run(run.state) for run in stored]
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
            phases=phases_with(status, served=False),
            caller=whose.id,
            tenant=whose.tenant,
            conversation=conversation,
            unsettled=bool(unsettled),
        )

    async def runs(self, selection: Selection) -> AsyncIterator[Run]:
        async for page in self._runner.store.pages(selection):
            for run in page:
                yield self._run(run.state)

    @property
    def decisions(self) -> Decisions:
        return Decisions(self._runner.store, self._runner.settings.toolbox)

    async def changed(self, change: Awaitable[State]) -> Run:
        return self._run(await change)

    async def cancel(self, run_id: str) -> Run:
        return self._run(await self._runner.store.cancel(run_id))

    async def forget(self, conversation: str | None, caller: Caller | str | None) -> int:
        return await self._runner.store.forget(conversation=conversation, caller=_identity_of(caller))


def _identity_of(caller: Caller | str | None) -> Identity | None:
    """A bare id is the caller who has that id and no tenant."""
    if not isinstance(caller, Caller | str | None):
        raise DefinitionError(f"caller must be a Caller or a caller's id, not {type(caller).__name__}.")
    if caller is None:
        return None
    return Identity.of(caller) if isinstance(caller, Caller) else Identity(caller)
