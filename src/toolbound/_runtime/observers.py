"""Whoever watches a run: the log, the tracer, the reader of a stream. None of them can change it."""

from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Literal

from toolbound._core.entries import CallFinished, Entry, FellBack, Replied, Rewritten
from toolbound._core.events import Compacted, Progress, Retrying, RoundFinished, ToolFinished
from toolbound._core.state import State
from toolbound._core.steps import Ask, Obstacle
from toolbound._core.values import Call

# A stretch of work: the whole run, one request, one call, or the writing of a summary.
Span = State | Ask | Call | Literal["summary"]
_NO_CONTEXT = nullcontext()


class Observer:
    """Each method does nothing until it is overridden."""

    def during(self, span: Span) -> AbstractContextManager[object] | None:
        """A context to be in for as long as the span lasts."""
        return None

    def recorded(self, state: State, entry: Entry, error: BaseException | None) -> None:
        """An entry has been applied. `error` is an exception behind it that the model was not told of."""

    def unrecorded(self, state: State, entry: Entry, error: Exception) -> None:
        """An entry could not be stored."""

    def happened(self, state: State, event: Progress) -> None:
        """Something has happened that has no entry of its own."""

    def obstructed(self, obstacle: Obstacle) -> None:
        """A request ended without a reply."""


class Observers(Observer):
    def __init__(self, *observers: Observer | None) -> None:
        self._observers = [observer for observer in observers if observer]

    def during(self, span: Span) -> AbstractContextManager[object]:
        contexts = [context for observer in self._observers if (context := observer.during(span))]
        if not contexts:
            return _NO_CONTEXT
        with ExitStack() as stack:
            for context in contexts:
                stack.enter_context(context)
            return stack.pop_all()

    def recorded(self, state: State, entry: Entry, error: BaseException | None) -> None:
        for observer in self._observers:
            observer.recorded(state, entry, error)

    def unrecorded(self, state: State, entry: Entry, error: Exception) -> None:
        for observer in self._observers:
            observer.unrecorded(state, entry, error)

    def happened(self, state: State, event: Progress) -> None:
        for observer in self._observers:
            observer.happened(state, event)

    def obstructed(self, obstacle: Obstacle) -> None:
        for observer in self._observers:
            observer.obstructed(obstacle)


def events_of(state: State, entry: Entry) -> list[Progress]:
    """What a stream says of an entry that has just been applied."""
    if isinstance(entry, CallFinished):
        return [ToolFinished(state.calls[entry.call_id])]
    if isinstance(entry, Rewritten) and entry.is_compaction:
        return [Compacted(entry.before, entry.after, entry.summary, entry.usage)]
    if isinstance(entry, FellBack):
        return [Retrying(f"{entry.cause.rstrip('.')}. Trying {entry.model} instead.")]
    if not isinstance(entry, Replied):
        return []
    events: list[Progress] = [RoundFinished(entry.stop_reason, entry.usage)]
    if entry.objection:
        # It comes first, so that a reader who keeps a round's text at its end has dropped this.
        events.insert(0, Retrying(f"The answer did not pass: {', '.join(entry.objection.checks)}."))
    elif state.replies.verdict == "malformed":
        events.append(Retrying("The reply broke a strict schema, and was thrown away."))
    elif state.replies.verdict == "markup":
        events.append(Retrying("The reply wrote a tool call as text."))
    elif state.replies.verdict == "mistyped":
        events.append(Retrying("The answer does not fit its type."))
    return events
