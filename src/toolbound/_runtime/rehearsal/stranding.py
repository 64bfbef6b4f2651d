"""Finds the calls that an agent could not finish or settle if it were deployed. No model is asked."""

import time
from collections.abc import Iterator

from toolbound._audit.masking import Masker
from toolbound._core.decisions import expiring
from toolbound._core.errors import JournalError, RunNotFound
from toolbound._core.state import State
from toolbound._journal.database import Unreachable, blocking
from toolbound._journal.reading import Selection
from toolbound._journal.store import Store
from toolbound._runtime.settings import Settings
from toolbound._tools.known_secrets import KnownSecrets
from toolbound._tools.redaction import hidden_values, mask
from toolbound._tools.validation import InvalidInput

_OPEN = (
    Selection(phases=["running", "decided", "waiting"]),
    Selection(phases=["stopped"], reason="api_error"),
    Selection(unsettled=True),
)


def stranded_in_journal(store: Store, agent: Settings, other_name: str | None = None) -> Iterator[str]:
    """Like `stranded_in`, for each of the agent's runs that can go on or has an unsettled write.

    The runs of `other_name` count as its own too.
    """
    names = {agent.name, other_name or agent.name}
    found = (run for selection in _OPEN for run in store.every_summary(selection))
    for run_id in dict.fromkeys(run.id for run in found if run.agent is None or run.agent in names):
        try:
            state = blocking(store.read_alone(run_id)).state
        except RunNotFound:
            continue
        except Unreachable:
            raise
        except JournalError as error:
            yield f"{run_id} cannot be read: {error}"
            continue
        # Not `Settings.owns`: the runs that an agent would no longer know for its own are the very ones at risk.
        if state.started.agent in names or not state.settings.policy.tools.keys().isdisjoint(agent.facts):
            # A read-only journal still has the calls that are overdue, and no deploy can strand those.
            for entry in expiring(state, time.time()):
                state.apply(entry)
            yield from stranded_in(state, agent)


def stranded_in(state: State, agent: Settings) -> Iterator[str]:
    """This may run validators, and so blocks."""
    for run, call in state.every_call():
        tool, about = agent.toolbox.tool_for(state, call.id), f"{state.id}: {call.name} ({call.id})"
        is_open = call.outcome == "pending" and state.ended.is_resumable
        has_started = call.id in run.calls.writes and call.id not in run.calls.handed_out
        if call.outcome == "unknown" or (is_open and has_started):
            if not tool:
                yield f"{about} is a write of unknown outcome, and its tool is gone"
        # A call that was handed out needs only its result, and not its tool.
        elif (
            is_open and call.name in run.settings.known_tools and (call.question or call.id not in run.calls.handed_out)
        ):
            if not tool:
                yield f"{about} waits, and its tool is gone"
                continue
            try:
                tool.validate(call.input)
            except InvalidInput as error:
                problems = "; ".join(f"{'.'.join(map(str, path)) or 'input'}: {what}" for path, what in error.problems)
                # The journal does not know of a field that only the candidate calls sensitive.
                problems = mask(problems, (), KnownSecrets(hidden_values(call.input, tool.facts.sensitive)))
                yield f"{about} waits, and its input no longer fits: {Masker(state).text(problems)}"
            except Exception as error:
                yield f"{about} waits, and a validator of its tool raises {type(error).__name__}"
