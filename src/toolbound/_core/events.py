"""What `agent.stream` yields while a run goes on. `Finished` stands beside `Run`."""

from dataclasses import dataclass

from toolbound._core.values import Call, Usage


@dataclass(frozen=True, slots=True)
class TextDelta:
    """More of the model's text."""

    text: str


@dataclass(frozen=True, slots=True)
class ThinkingDelta:
    """More of the model's thinking."""

    text: str


@dataclass(frozen=True, slots=True)
class ToolStarted:
    """A call has passed the guard, and its function starts."""

    call: Call


@dataclass(frozen=True, slots=True)
class ToolFinished:
    """A call has its outcome. Calls that were refused finish without having started."""

    call: Call


@dataclass(frozen=True, slots=True)
class RoundFinished:
    """A whole reply has arrived. `usage` is that reply's alone."""

    stop_reason: str | None
    usage: Usage


@dataclass(frozen=True, slots=True)
class Retrying:
    """The request is sent again: discard the text and thinking of this round."""

    cause: str


Progress = TextDelta | ThinkingDelta | ToolStarted | ToolFinished | RoundFinished | Retrying
