"""What can be done to a stored run without the agent's code: read it, decide on its calls, and cancel it."""

from collections.abc import Iterator

from toolbound._core.entries import CallFinished, Decided, Ended, Entry
from toolbound._core.errors import DefinitionError, RunConflict
from toolbound._core.state import State
from toolbound._core.steps import next_step
from toolbound._core.text import digest, printable, whole_characters
from toolbound._core.values import Failure
from toolbound._journal.base import Journal, RunHeld
from toolbound._journal.records import fold
from toolbound._runtime.run import Run


def get(journal: Journal, run_id: str) -> Run:
    return Run(fold(journal.read(run_id)))


def decide(journal: Journal, run_id: str, call_id: str, approved: bool, by: str, reason: str | None = None) -> Run:
    if not isinstance(by, str) or not by.strip():
        raise DefinitionError("by must say who decides.")

    def add(state: State) -> list[Entry]:
        if earlier := state.decisions.get(call_id):
            verb = "approved" if earlier.approved else "denied"
            raise RunConflict(f"Call {call_id} was {verb} already, by {printable(earlier.by)}.")
        if call_id not in (waiting := [call.id for call in state.held]):
            those = f"Waiting: {', '.join(waiting)}." if waiting else f"The run is {state.ended.status}."
            raise RunConflict(f"Call {printable(str(call_id))} of run {run_id} does not wait for approval. {those}")
        why = whole_characters(str(reason)) if reason else None
        state.apply(
            entry := Decided(call_id, digest(state.asked[call_id]["input"]), approved, whole_characters(by), why)
        )
        return [entry]

    return Run(journal.amend(run_id, add)[0])


def cancel(journal: Journal, run_id: str) -> Run:
    """A run that is held elsewhere is still running when this returns, and starts no write from then on."""
    while True:
        try:
            return close(journal, run_id)
        except RunHeld:
            if journal.request_cancel(run_id):
                return get(journal, run_id)


def close(journal: Journal, run_id: str) -> Run:
    """Make sure that a run which nobody holds is never resumed."""
    return Run(journal.amend(run_id, lambda state: list(_cancelling(state)))[0])


def set_aside(journal: Journal, run_id: str) -> None:
    """Stop a run that no worker can take up, in the one way that leaves it resumable."""

    def add(state: State) -> list[Entry]:
        if not state.is_due:
            return []
        state.apply(
            ended := Ended(
                "stopped", "api_error", Failure("worker_error", "It could not be taken up. The log says why.")
            )
        )
        return [ended]

    journal.amend(run_id, add)


def _cancelling(state: State) -> Iterator[Entry]:
    step = None
    while state.ended.is_resumable and not isinstance(step, Ended):
        step = next_step(state, "cancelled")
        assert isinstance(step, CallFinished | Ended)
        state.apply(step)
        yield step
