"""What a run hands back."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from functools import cached_property
from typing import Any, Generic, TypeAlias, cast

from typing_extensions import TypeVar

from toolbound._audit.endings import advise, explain
from toolbound._audit.verify import Report, verify
from toolbound._core import wording
from toolbound._core.commit import Handover
from toolbound._core.errors import NoAnswer, RunNotFound
from toolbound._core.events import Progress
from toolbound._core.state import State
from toolbound._core.text import copied, printable, text_of
from toolbound._core.values import Call, Caller, Content, Failure, Json, Reason, Status, Usage
from toolbound._journal.database import blocking
from toolbound._journal.store import Store
from toolbound._runtime.histories import continuable_history, summarised_secrets, whole_transcript, with_late_results
from toolbound._runtime.memory import MemoryStore
from toolbound._runtime.wholes import find_whole
from toolbound._tools.output import Output, WrongOutput
from toolbound.history._repairs.doubts import Seen, note_of_lost, with_carried
from toolbound.history._repairs.secret_places import note_of_secrets

OutputT = TypeVar("OutputT", default=Any)


class Run(Generic[OutputT]):
    """The result of one prompt: how the run ended, what the model said, and which tools it called.

    It is a snapshot. To see later changes to a stored run, call `agent.get(run.id)`.

    Attributes:
        id: The run's id.
        conversation: The id of its conversation.
        caller: The `Caller` for whom it acts, or `None`.
        agent: The `name` of the agent that started it, or `None`.
        version: That agent's `version`, or `None`.
        prompt: The user's message, as text or content blocks.
        started: When it began, as a `datetime` in UTC. A sub-agent's run has its parent's time.
        model: The model that it asked last, as the agent names it. After a fallback, this is the fallback model.
        status: `"answered"` or `"stopped"`. With a journal it can also be `"waiting"` for someone, or `"running"`:
            at work, queued, or ready to be resumed.
        reason: Why a stopped run stopped: `max_rounds`, `deadline`, `budget`, `repeating`, `truncated`, `refused`,
            `empty`, `tool_required`, `tool_failed`, `unverified`, `api_error`, `protocol` or `cancelled`. Otherwise
            `None`.
        error: The `Failure` that stopped the run, or `None`.
        last_text: The last text that the model wrote, even if it is not an answer. Text that `check` held back is
            left out.
        rounds: The number of replies from the model.
        usage: The `Usage` of all rounds, summaries and sub-agents, with cache reads and cache writes. The tokens of an
            advisor model are left out.
        cost: The cost in US dollars as a `Decimal`, or `None` if a price is not known. It counts cache reads and
            writes, long-prompt tiers, server-side compaction, advisors and fallbacks, refusals that the API bills, web
            searches ($0.01 each), fast mode (twice your own prices), `inference_geo="us"` and regional Bedrock or
            Vertex endpoints (1.1 times), and the batch tier (half).
        calls: Each `Call` that the model asked for. The calls of sub-agents are in `children`.
    """

    def __init__(
        self,
        state: State,
        output: Output | None = None,
        parsed: Sequence[object] = (),
        memory: MemoryStore | None = None,
        store: Store | None = None,
    ) -> None:
        """`parsed` holds the answer as its type if the loop has that, so that validators do not run a second time.

        `memory` has the conversation's ledger. `store` has the runs from before a compaction, which were not read.
        """
        self._store = self._journal = store
        self._state, self._output, self._parsed = state, output, parsed
        self._memory = memory or MemoryStore()
        self.id: str = state.id
        self.conversation: str = state.position.conversation
        self.caller: Caller | None = state.settings.caller
        self.agent: str | None = state.started.agent
        self.version: str | None = state.started.version
        self.prompt: Content = copied(_said_by_user(state.transcript.prompt["content"]))
        self.started: datetime = datetime.fromtimestamp(state.position.began, UTC)
        self.model: str = state.settings.policy.model
        self.status: Status = state.phase.status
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
            raise NoAnswer(f"The run has no answer: {explain(self._state)} {advise(self._state)}")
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
        return {id: Run(child, memory=self._memory, store=self._journal) for id, child in self._state.children.items()}

    def full_result(self, call_id: str) -> Content | None:
        """The whole result of a call of this run or its sub-agents, even if the model got only a part of it.

        It is text, which for data is JSON, or content blocks. With a journal, a cut result is read from there.

        Args:
            call_id: The call's id. One that the run does not have, or whose result was erased, raises `RunNotFound`.
        """
        if (call := self._state.find(call_id)) and not call.cut:
            return call.result
        if not (call and (cut := blocking(find_whole(self._state, call_id, self._journal)))):
            raise RunNotFound(f"Run {self.id} has no result of a call {printable(str(call_id))} here.")
        whole: Content = json.loads(str(cut.whole))
        return whole

    @cached_property
    def messages(self) -> list[Json]:
        """The history to send next, as plain dicts. Add a user message and the API accepts it, whatever the status.

        It may end with a note that carries the guard's doubts, so that they hold when you pass it as `history=`.
        """
        late, doubts, lasting = self._memory.handover(self._state)
        history = with_late_results(self._state, late)
        # The note goes last, because changing an earlier message would invalidate the thinking signatures after it.
        note = note_of_lost(lasting, history, wording.UNSHOWN)
        if note := note + note_of_secrets(summarised_secrets(self._state, history), history):
            history.append({"role": "user", "content": note})
        messages = [copied(message) for message in history]
        return messages if doubts == lasting else with_carried(messages, Seen(plain=doubts))

    @property
    def _whole(self) -> State:
        """The run with all the runs before it. The first use may read the journal."""
        if self._store:
            self._state, self._store = blocking(self._store.completed(self._state)), None
        return self._state

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_state": self._whole, "_store": None, "_journal": None}

    def verify(self) -> Report:
        """Check the run's calls and writes, look for a source for each figure in the answer, and return a `Report`.

        `claims` and `freshness` are the checks that every answer must pass by default. `writes` fails if a write's
        outcome is unknown, or one started in read-only mode. `calls` fails if a call ran without a declared tool or
        valid input, and `pairing` if one does not match up with its result. `grounding` never fails, and notes an
        answer that came without a call, or after one that never succeeded.

        `figures` looks in successful results, user messages, the system prompt and the context. It compares values, so
        "8:30 PM" is `20:30:00`. A bare `1,200` is exact, and `about 1,200` is not. An identifier must match in full, or
        by its end after "ending in" or "尾号". A sum, a difference or a multiple up to nine passes if its parts stand
        near it, and so does the total of one field over a list.
        """
        with self._memory.lock:
            number, has_begun = self._state.position.number, not self._state.started.is_queued
            unknown = self._memory.ledger.unknown_before(number) if has_begun else []
        return verify(self._whole, whole_transcript(self._whole), continuable_history(self._state), unknown)

    def __repr__(self) -> str:
        ending = f"{self.status}: {self.reason}" if self.reason else self.status
        counts = (
            f"{n} {noun}{'' if n == 1 else 's'}" for n, noun in ((self.rounds, "round"), (len(self.calls), "call"))
        )
        return f"<Run {self.id} {ending}, {', '.join(counts)}>"


def _said_by_user(content: Content) -> Content:
    """The repair of a history may have put results ahead of the prompt."""
    if isinstance(content, str) or len(said := [b for b in content if b["type"] != "tool_result"]) == len(content):
        return content
    return text_of(said) if [block["type"] for block in said] == ["text"] else said


def state_of(run: Run) -> State:
    return run._state  # noqa: SLF001 (the way in for the rest of toolbound)


def continue_in_memory(run: Run) -> tuple[MemoryStore, State]:
    """The store and the parent of a run that continues this one without a journal."""
    return run._memory, run._whole  # noqa: SLF001 (likewise)


def handover_of(run: Run) -> Handover:
    """What a run needs that continues this one in another store, as of now."""
    return run._memory.handover(run._state)  # noqa: SLF001 (likewise)


@dataclass(frozen=True, slots=True)
class Finished:
    """The last event: the run has ended, or has begun to wait.

    Attributes:
        run: The `Run`.
    """

    run: Run


Event: TypeAlias = Progress | Finished
"""Any event of a run, as a stream or `on_event` receives it: one of the classes that describe an event."""
