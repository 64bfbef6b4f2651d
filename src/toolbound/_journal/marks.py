"""A conversation's marks in their table. Whoever changes them holds the lock on the conversation's row."""

from collections.abc import Callable, Iterable

from toolbound._core.conversation import Change, Conversation, Link, Mark, marks_bearing_on
from toolbound._core.gate import Candidate
from toolbound._journal.database import Execute

_WHERE = "WHERE conversation = ? AND kind = ? AND subject = ?"
_OWN = f"{_WHERE} AND run = ? AND call_id = ?"
# Whether a run, given by its number and its owner, is held by a live process.
IsHeld = Callable[[Execute, int, str | None], bool]


def apply(execute: Execute, conversation: int, run: int, changes: Iterable[Change], is_held: IsHeld) -> None:
    for action, mark, call_id in changes:
        own = [conversation, *mark, run, call_id]
        if action == "add":
            execute("INSERT INTO marks VALUES (?, ?, ?, ?, ?) ON CONFLICT DO NOTHING", own)
        elif action == "remove":
            execute(f"DELETE FROM marks {_OWN}", own)
        elif action == "lose":
            execute(f"UPDATE marks SET kind = 'unknown' {_OWN}", own)
        else:
            execute(f"DELETE FROM marks {_WHERE}", [conversation, "unknown", mark.subject])
            query = f"SELECT number, owner FROM runs WHERE number IN (SELECT run FROM marks {_WHERE})"
            for writer, owner in execute(query, [conversation, *mark]).fetchall():
                if not is_held(execute, writer, owner):
                    execute(f"DELETE FROM marks {_WHERE} AND run = ?", [conversation, *mark, writer])


def read(execute: Execute, conversation: int, candidate: Candidate, is_held: IsHeld) -> Conversation:
    """As much of the conversation as the gate needs for one write."""
    found = Conversation()
    wanted = marks_bearing_on(candidate.tool, candidate.identity)
    query = " UNION ALL ".join([f"SELECT kind, subject, run, call_id FROM marks {_WHERE}"] * len(wanted))
    for kind, subject, run, call_id in execute(query, [x for mark in wanted for x in (conversation, *mark)]).fetchall():
        found.marks.setdefault(Mark(kind, subject), set()).add((run, call_id))
    placed = ("writing", "written", "shown")
    if marking := [run for mark, left in found.marks.items() if mark.kind in placed for run, _ in left]:
        # Read only the runs from the oldest that made or saw such a write. Compare positions, because a run that waited
        # may have moved to the end.
        query = (
            "SELECT number, parent, status, owner FROM runs WHERE conversation = ? AND position >= "
            "(SELECT min(position) FROM runs WHERE conversation = ? AND number >= ?)"
        )
        for number, parent, status, owner in execute(query, [conversation, conversation, min(marking)]).fetchall():
            found.runs[number] = Link(parent, status == "answered", not is_held(execute, number, owner))
    return found
