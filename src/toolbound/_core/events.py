"""The events that `agent.stream` yields. `Finished` is defined next to `Run`."""

from dataclasses import dataclass

from toolbound._core.values import Call, Usage


@dataclass(frozen=True, slots=True)
class TextDelta:
    """The model has written more text.

    Attributes:
        text: The new piece of text.
    """

    text: str


@dataclass(frozen=True, slots=True)
class ThinkingDelta:
    """The model has written more thinking.

    Attributes:
        text: The new piece of thinking.
    """

    text: str


@dataclass(frozen=True, slots=True)
class ToolStarted:
    """A call has passed the guard, and its function is starting.

    Attributes:
        call: The `Call`.
    """

    call: Call


@dataclass(frozen=True, slots=True)
class ToolProgress:
    """A running tool has called `ctx.progress`.

    Attributes:
        call: The `Call`.
        text: What the tool reported, cut to 2,000 characters.
    """

    call: Call
    text: str


@dataclass(frozen=True, slots=True)
class ToolFinished:
    """A call has its outcome. A refused call has this event too, without a `ToolStarted`.

    Attributes:
        call: The `Call`, with its outcome and result.
    """

    call: Call


@dataclass(frozen=True, slots=True)
class RoundFinished:
    """A whole reply has arrived from the model.

    Attributes:
        stop_reason: The API's `stop_reason` for this reply.
        usage: The tokens of this reply alone.
    """

    stop_reason: str | None
    usage: Usage


@dataclass(frozen=True, slots=True)
class Retrying:
    """The reply is withdrawn, and usually asked for again. Discard this round's text and thinking.

    Attributes:
        cause: Why the last attempt failed.
    """

    cause: str


@dataclass(frozen=True, slots=True)
class Compacted:
    """The history was shortened to fit the context window. `Conversation.messages` still has all of it.

    Attributes:
        before: The estimated tokens in the request before it was shortened.
        after: The estimated tokens afterwards.
        summary: The text that replaces the dropped messages, or `None` if they were dropped or cut without one.
        usage: The tokens spent on writing the summary.
    """

    before: int
    after: int
    summary: str | None
    usage: Usage


Progress = TextDelta | ThinkingDelta | ToolStarted | ToolProgress | ToolFinished | RoundFinished | Retrying | Compacted
