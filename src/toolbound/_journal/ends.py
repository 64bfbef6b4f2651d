"""The steps that put a run at the end of its conversation. A new run and a run that moves there share them."""

from functools import partial

from toolbound._core.decisions import overtaking
from toolbound._core.entries import MovedToEnd, Started
from toolbound._core.state import State
from toolbound._core.steps import superseding
from toolbound._journal import turns
from toolbound._journal.database import Execute
from toolbound._journal.leases import Lease, Leases
from toolbound._journal.reading import RunReader, Stored
from toolbound._journal.writing import Amendment, Stale

# Part of an UPDATE of the run's row. It takes the parent's number, `has_base`, and the conversation's number.
AT_THE_END = (
    "parent = ?, has_base = ?, position = (SELECT coalesce(max(position), 0) + 1 FROM runs WHERE conversation = ?)"
)


async def read(reader: RunReader, conversation: str) -> Stored | None:
    """The conversation's last run, if it has one."""
    return next(iter(await reader.load(partial(turns.end_of, conversation=conversation))), None)


def closing(end: Stored) -> Amendment:
    """The entries that close or pass the conversation's last run.

    Without them that run could be resumed in place, which would change the history of the run that follows it.
    """
    return Amendment.of(end, overtaking if end.state.ended.status == "waiting" else superseding)


def parent_from(end: Amendment | None) -> tuple[int | None, State | None]:
    """The number and state of the next run's parent. A waiting run can still change, so its own parent is used."""
    if end is None:
        return None, None
    summary, state, _ = end.run
    return (summary.parent, state.position.parent) if state.ended.status == "waiting" else (summary.number, state)


def take_turn(
    execute: Execute,
    leases: Leases,
    conversation: str,
    end: Amendment | None,
    lease: Lease | None,
    queued: int | None = None,
) -> None:
    """Leave the conversation's queue. Raises `Stale` if `end` is no longer its end, or if another run is ahead."""
    if next((run.number for run in turns.end_of(execute, conversation)), None) != (end and end.run.summary.number):
        raise Stale
    if not lease:
        if turns.is_busy(execute, leases, conversation, queued):
            raise Stale
    elif turns.count_ahead(execute, leases, lease, conversation):
        raise Stale
    else:
        execute("DELETE FROM queue WHERE ticket = ?", [lease.ticket])


def has_base(entry: Started | MovedToEnd) -> int:
    """The value of the `has_base` column, which tells a reader that it need not load the earlier runs."""
    return int(entry.footing.base is not None)
