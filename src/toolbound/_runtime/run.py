"""What a run hands back."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from typing import Any, Generic, TypeAlias, cast

from typing_extensions import TypeVar

from toolbound._audit.endings import advise, explain
from toolbound._audit.verify import Report, verify
from toolbound._core import wording
from toolbound._core.blocks import SERVER_CALLS, blocks_in
from toolbound._core.conversation import Conversation
from toolbound._core.entries import Doubts
from toolbound._core.errors import NoAnswer
from toolbound._core.events import Progress
from toolbound._core.state import State
from toolbound._core.sub_agents import while_unfinished
from toolbound._core.text import copied
from toolbound._core.values import Call, Caller, Failure, Json, Reason, Status, Usage
from toolbound._journal.database import blocking
from toolbound._journal.store import Store
from toolbound._runtime.memory import SharedConversation
from toolbound._tools.output import Output, WrongOutput
from toolbound.history._models import is_foreign, judged_as
from toolbound.history._repairs.doubts import note_of_lost, seen_in
from toolbound.history._repairs.reply import without_unfinished_server_calls

OutputT = TypeVar("OutputT", default=Any)


class Run(Generic[OutputT]):
    """The result of one prompt: how the run ended, what the model said, and which tools it called.

    It is a snapshot. To see later changes to a stored run, call `agent.get(run.id)`.

    Attributes:
        id: The run's id.
        conversation: The id of its conversation.
        caller: The `Caller` for whom it acts, or `None`.
        model: The model that it asked last, as the agent names it. After a fallback, this is the fallback model.
        status: `"answered"` or `"stopped"`. With a journal it can also be `"waiting"` or `"running"`.
        reason: Why a stopped run stopped: `max_rounds`, `deadline`, `budget`, `repeating`, `truncated`, `refused`,
            `empty`, `tool_required`, `tool_failed`, `api_error`, `protocol` or `cancelled`. Otherwise `None`.
        error: The `Failure` that stopped the run, or `None`.
        last_text: The last text that the model wrote, even if it is not an answer.
        rounds: The number of replies from the model.
        usage: The `Usage` of all rounds, summaries and sub-agents, with cache reads and cache writes. The tokens of an
            advisor model are left out.
        cost: The cost in US dollars as a `Decimal`, or `None` if a price is not known.
        calls: Each `Call` that the model asked for. The calls of sub-agents are in `children`.
    """

    def __init__(
        self,
        state: State,
        output: Output | None = None,
        parsed: Sequence[object] = (),
        shared: SharedConversation | None = None,
        store: Store | None = None,
    ) -> None:
        """`parsed` holds the answer as its type if the loop has that, so that validators do not run a second time.

        `store` has the runs from before a compaction, which were not read for this one.
        """
        self._store = store if store and state.line()[0].footing.base else None
        self._state, self._output, self._parsed, self._shared = state, output, parsed, shared or SharedConversation()
        self.id: str = state.id
        self.conversation: str = state.place.conversation
        self.caller: Caller | None = state.terms.caller
        self.model: str = state.terms.policy.model
        self.status: Status = state.ended.status
        self.reason: Reason | None = state.ended.reason
        self.error: Failure | None = state.ended.error
        self.last_text: str = state.replies.last_text
        self.rounds: int = state.replies.rounds
        self.usage: Usage = state.usage
        self.cost: Decimal | None = state.cost
        self.calls: list[Call] = list(state.calls.all.values())

    @property
    def text(self) -> str:
        """The text of the final reply. Unless the run is answered, this raises `NoAnswer` with the reason."""
        if self.status != "answered":
            raise NoAnswer(f"The run has no answer: {explain(self._state.ended)} {advise(self._state.ended)}")
        return self.last_text

    @cached_property
    def output(self) -> OutputT:
        """The answer as the agent's `output` type, or `None` if the agent has none. Raises `NoAnswer` like `text`."""
        if self._output is None:
            return cast(OutputT, None)
        reply = self._state.replies.last
        answer = reply.content if self.text and reply else []
        try:
            return cast(OutputT, self._parsed[0] if self._parsed else self._output.parse(answer))
        except WrongOutput as wrong:
            raise NoAnswer(f"The stored answer does not fit this agent's output type:\n{wrong}") from None

    @property
    def pending(self) -> list[Call]:
        """The calls that wait, including those of sub-agents.

        A call waits for its result if its `reason` is `"external"`, and otherwise for approval.
        """
        return self._state.pending

    @property
    def children(self) -> "dict[str, Run]":
        """The `Run` of each sub-agent, keyed by the id of the call that started it. They all have this run's id."""
        return {call_id: Run(child) for call_id, child in self._state.children.items()}

    @cached_property
    def messages(self) -> list[Json]:
        """The history to send next, as plain dicts. Add a user message and the API accepts it, whatever the status."""
        history = continuable_history(self._state)
        # The note goes last, because changing an earlier message would invalidate the thinking signatures after it.
        if note := self._note_of_unseen(history):
            history.append({"role": "user", "content": note})
        return [copied(message) for message in history]

    def _note_of_unseen(self, history: list[Json]) -> list[Json]:
        """A note that lists the doubts which `history` does not show, so that they survive its use as `history=`."""
        if _shows_all_calls(self._state):
            return []
        whole, tools = self._whole, self._state.terms.known_tools
        doubts = Conversation.leading_to(whole).doubts_after(whole.place.number)
        # A waiting run that was passed is not an ancestor, so its writes are only in the copy of its messages.
        in_transcript = seen_in(whole_transcript(whole)).doubts(tools).writes
        return note_of_lost(replace(doubts, writes=doubts.writes + in_transcript), seen_in(history).doubts(tools))

    @property
    def _whole(self) -> State:
        """The run with all the runs before it. The first use may read the journal."""
        if self._store:
            self._state, self._store = blocking(self._store.completed(self._state)), None
        return self._state

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_state": self._whole, "_store": None}

    def verify(self) -> Report:
        """Check the run's calls and writes, look for a source for each figure in the answer, and return a `Report`."""
        return verify(self._whole, whole_transcript(self._whole), continuable_history(self._state))

    def __repr__(self) -> str:
        ending = f"{self.status}: {self.reason}" if self.reason else self.status
        counts = (
            f"{n} {noun}{'' if n == 1 else 's'}" for n, noun in ((self.rounds, "round"), (len(self.calls), "call"))
        )
        return f"<Run {self.id} {ending}, {', '.join(counts)}>"


def _shows_all_calls(state: State) -> bool:
    """Whether the history has every call that can make a later write doubtful, so that no earlier run need be read."""
    line = state.line()
    # Ask the tools too, because the run that called a sub-agent may come before a compaction, and not be loaded.
    has_sub_agents = any(facts.delegates for run in line for facts in run.terms.known_tools.values())
    has_unseen = any(run.has_unseen_calls or run.footing.unseen != Doubts() for run in line)
    # A compaction keeps a note of each doubt, except for the writes, which matter only until the next answer.
    lacks_writes = state.ended.status != "answered" and any(run.was_compacted or run.footing.base for run in line)
    return not (has_sub_agents or has_unseen or lacks_writes)


def state_of(run: Run) -> State:
    return run._state  # noqa: SLF001 (the way in for the rest of toolbound)


def shared_conversation_of(run: Run) -> SharedConversation:
    """The in-memory state to share with the runs that continue this one without a journal."""
    return run._shared.of(run._whole)  # noqa: SLF001 (likewise)


def continuable_history(state: State) -> list[Json]:
    """The run's history with its open calls closed, so that a user turn can follow."""
    return _closed_off(state, state.messages(), bool(state.replies.open_server_calls))


def whole_transcript(state: State) -> list[Json]:
    """Like `continuable_history`, with nothing compacted."""
    # Search the messages for open server calls, because a waiting run may have left one and is not among the ancestors.
    messages = state.whole_transcript()
    called = {block.get("id") for block in blocks_in(messages) if block["type"] in SERVER_CALLS}
    return _closed_off(state, messages, bool(called - {block.get("tool_use_id") for block in blocks_in(messages)}))


def _closed_off(state: State, messages: list[Json], has_open_server_calls: bool) -> list[Json]:
    calls = state.calls

    def closed(call: Call) -> Call:
        if call.outcome != "pending":
            return call
        if child := state.children.get(call.id):
            return replace(call, result=while_unfinished(child))
        return replace(
            call, result=wording.unknown("The call has no result yet.") if call.id in calls.writes else "Not run."
        )

    if calls.asked and not calls.late:
        results = calls.results([closed(call) for call in calls.of_last_reply])
        begun = (call for call in calls.of_last_reply if call.outcome != "pending" or call.id in calls.writes)
        messages.append(results | {"content": results["content"] + calls.edit_notes(begun)})
    messages += state.unread
    if not has_open_server_calls:
        return messages
    model = judged_as(state.terms.policy.model, state.terms.adjustments)
    # Which Claude model comes next is not known, so the strictest rules apply.
    return without_unfinished_server_calls(messages, model if is_foreign(model) else None)


@dataclass(frozen=True, slots=True)
class Finished:
    """The last event: the run has ended, or has begun to wait.

    Attributes:
        run: The `Run`.
    """

    run: Run


Event: TypeAlias = Progress | Finished
"""Any event of a run, as a stream or `on_event` receives it: one of the classes that describe an event."""
