"""Works out what a run inherits from the end of its conversation, when it starts or moves there."""

from dataclasses import replace
from typing import NamedTuple

from toolbound._audit.masking import Masker
from toolbound._core.conversation import IMPORTED, doubts_left_by
from toolbound._core.entries import Checkpoint, Doubts, Inherited, Shown, shown_as
from toolbound._core.inbox import InboxItem, as_messages, settled_by, shown_by, unseen_behind
from toolbound._core.state import State
from toolbound._core.text import text_of
from toolbound._core.values import Json
from toolbound._runtime.histories import continuable_history, conversation_up_to, has_unseen, hides_untold_write


class Ground(NamedTuple):
    """`history` is the run's starting history. `stored` is the messages that it can point to instead of copying."""

    history: list[Json]
    stored: list[Json]
    footing: Inherited


def inherit_from(end: State, letters: list[InboxItem], model: str, *, is_elsewhere: bool = False) -> Ground:
    """What a run inherits from `end`, the last run of its conversation.

    A waiting run can still change, so it cannot be a parent, and its messages are copied instead. `is_elsewhere` means
    that `end` is not stored in the same place as the new run.
    """
    read, history = as_messages(letters, ends_turn=True), continuable_history(end)
    is_waiting = end.is_overtaken and end.ended.is_resumable
    copied, shown, settled = (_said_in(end), _writes_of(end), end.settled) if is_waiting else ([], (), ())
    # After a compaction the history is short. Storing a copy is cheap, and later turns need not load the earlier runs.
    follows_base = (
        end.ancestry(from_checkpoint=True)[0].inherited.base if is_elsewhere else is_waiting and end.inherited.base
    )
    is_base = end.was_compacted or bool(follows_base)
    footing = Inherited(
        size=replace(end.size, window=end.size.window if end.settings.policy.model == model else None),
        base=_base_after(end, history) if is_base else None,
        inserted=[] if is_elsewhere else copied + read,
        shown=shown + shown_by(letters),
        settled=() if is_elsewhere else settled + settled_by(letters),
        restored=end.restored and end.ended.status != "answered" and not is_elsewhere,
        unseen=(_unseen_in(end, history) if is_waiting else Doubts()) | unseen_behind(letters),
    )
    parent = None if is_elsewhere else end.position.parent if is_waiting else end
    stored = [] if is_base else [*(parent.messages() if parent else []), *footing.inserted]
    return Ground(history + read, stored, footing)


def _base_after(end: State, history: list[Json]) -> Checkpoint:
    return Checkpoint(tuple(Masker(end).secrets_within(text_of(history[0]["content"]))), has_unseen(end))


def _said_in(run: State) -> list[Json]:
    is_first = run.position.parent is None and run.inherited.base is None
    return run.whole_transcript() if is_first else run.transcript.said


def _unseen_in(run: State, history: list[Json]) -> Doubts:
    """The doubts that a copy of a waiting run's messages may not show."""
    if not (run.has_unseen_calls or hides_untold_write(run, history)):
        return run.unseen
    # Only the earlier runs can say whether the user has been told of a write since.
    untold = conversation_up_to(run).doubts_after(run.position.number).writes
    return replace(doubts_left_by(run), writes=untold)


def _writes_of(run: State) -> tuple[Shown, ...]:
    """The writes whose results a run's model has seen.

    They are its own, its finished sub-agents', those in letters, and those in the `history=` that it began with.
    """
    imported = [(shown_as(run.position.number, IMPORTED), prints)] if (prints := run.started.doubts.writes) else []
    return (*run.shown, *run.finished_writes, *imported)
