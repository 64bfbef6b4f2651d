"""What a run hands back."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Generic, TypeAlias, cast

from typing_extensions import TypeVar

from toolbound._audit.endings import advise, explain
from toolbound._audit.verify import Report, verify
from toolbound._core import wording
from toolbound._core.errors import NoAnswer
from toolbound._core.events import Progress
from toolbound._core.state import State
from toolbound._core.text import copied
from toolbound._core.values import Call, Failure, Json, Reason, Status, Usage
from toolbound._tools.output import Output, WrongOutput
from toolbound.history._reply import without_unfinished_server_calls

OutputT = TypeVar("OutputT", default=Any)


class Run(Generic[OutputT]):
    """A run as it stood when it was returned.

    Attributes:
        reason: Why a stopped run stopped.
        error: The cause, for a run that a failure stopped.
        last_text: Whatever the model last said, answer or not.
        rounds: How many replies the model gave.
        usage: The tokens of all rounds.
    """

    def __init__(self, state: State, output: Output | None = None) -> None:
        self._state, self._output = state, output
        self.id: str = state.started.run_id
        self.status: Status = state.ended.status
        self.reason: Reason | None = state.ended.reason
        self.error: Failure | None = state.ended.error
        self.last_text: str = state.last_text
        self.rounds: int = state.rounds
        self.usage: Usage = state.usage
        self.calls: list[Call] = list(state.calls.values())

    @property
    def text(self) -> str:
        """The final answer. Raises `NoAnswer` if there is none, so that a half-finished run cannot pass for one."""
        if self.status != "answered":
            raise NoAnswer(f"The run has no answer: {explain(self._state.ended)} {advise(self._state.ended)}")
        return self.last_text

    @cached_property
    def output(self) -> OutputT:
        """The answer as the agent's `output` type, or None if it has none. Raises `NoAnswer` as `text` does."""
        try:
            return cast(OutputT, self._output.parse(self._answer()) if self._output else None)
        except WrongOutput as wrong:
            raise NoAnswer(f"The stored answer does not fit this agent's output type:\n{wrong}") from None

    def _answer(self) -> list[Json]:
        return self._state.reply.content if self.text and self._state.reply else []

    @property
    def pending(self) -> list[Call]:
        """The calls that wait for approval."""
        return self._state.held

    @cached_property
    def messages(self) -> list[Json]:
        """The conversation as plain dicts. Whatever the status, the API takes it once a user turn is added."""
        return [copied(message) for message in self._history()]

    def verify(self) -> Report:
        """Hold the run to its promises, and the answer's figures against the tool results."""
        return verify(self._state, self._history())

    def _history(self) -> list[Json]:
        state = self._state
        messages = list(state.messages)
        if state.asked:
            messages.append(state.results([self._closed(state.calls[call_id]) for call_id in state.asked]))
        return without_unfinished_server_calls(messages) if state.open_server_calls else messages

    def _closed(self, call: Call) -> Call:
        if call.outcome != "pending":
            return call
        started = call.id in self._state.writes
        return replace(call, result=wording.unknown("The call has no result yet.") if started else "Not run.")

    def __repr__(self) -> str:
        ending = f"{self.status}: {self.reason}" if self.reason else self.status
        return f"<Run {self.id} {ending}, {self.rounds} rounds, {len(self.calls)} calls>"


@dataclass(frozen=True, slots=True)
class Finished:
    """The last event of a stream."""

    run: Run


Event: TypeAlias = Progress | Finished
