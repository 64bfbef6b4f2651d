"""A decision on a waiting call of a run that some process holds, as while another call of its reply is running.

It is the one entry that is appended without the lease. So it is as durable as any other, and every reader sees it.
The holder finds it in the place of its own next entry, applies it, and drops what it was about to do with that call.
"""

import time
from math import inf

from toolbound._core.entries import CallFinished, Entry
from toolbound._core.errors import RunConflict
from toolbound._journal import append, redactions
from toolbound._journal.append import Commits
from toolbound._journal.database import Execute, Stale
from toolbound._journal.leases import Leases, RunHeld
from toolbound._journal.reading import Stored


async def interject(leases: Leases, run: Stored, call_id: str, entry: Entry) -> None:
    """Store the entry and apply it to `run`. Raises `Stale` if the run has changed since it was read."""
    summary, state, records = run
    if summary.status != "running":
        raise Stale
    # The holder may be at work on any other call.
    if all(call.id != call_id for call in state.pending):
        raise RunHeld(f"Run {state.id} is held by a process that is still alive. Wait for it.")
    # The expiry itself is recorded once the run waits again, since it ends other calls too.
    if (state.calls_with(call_id).until.get(call_id) or inf) <= time.time():
        raise RunConflict(f"Call {call_id} has expired: it waited longer than Limits.wait.")
    # A result tells of something that has happened. Without it a cancelled run would record the write as unknown.
    is_result = isinstance(state.opened(entry)[1], CallFinished)
    commits = Commits(run)
    commits.add([entry])
    ((body, commit),), (found,) = commits.steps, commits.found

    def store(execute: Execute) -> None:
        leases.database.lock_conversation(execute, summary.conversation_number)
        query = f"SELECT must_stop FROM runs WHERE number = ?{leases.database.lock_row}"
        row = execute(query, [summary.number]).fetchone()
        (last,) = execute("SELECT max(seq) FROM entries WHERE run = ?", [summary.number]).fetchone()
        if not row or last != len(records) - 1:
            raise Stale
        if row[0] and not is_result:
            raise RunConflict(f"Run {state.id} is being cancelled, so call {call_id} will not run.")
        append.store(execute, summary.conversation_number, summary.number, len(records), body, commit, leases)
        redactions.add(execute, summary.conversation_number, found)
        execute("UPDATE runs SET updated = ? WHERE number = ?", [time.time(), summary.number])

    await leases.database.write(store)
