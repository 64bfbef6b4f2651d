"""Entries record what happens in a run. Applying them in order rebuilds the run's state.

An entry holds what was decided and said, word for word, so that a later release rebuilds the same history.
"""

from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any, Literal, TypeAlias

from toolbound._core.charges import Charge
from toolbound._core.loading import Loaded
from toolbound._core.text import text_of
from toolbound._core.values import Caller, Content, Effect, Failure, Json, Limits, Outcome, Reason, Status, Usage

# Each names a feature to leave out of requests. The exception is "unsigned", which means that unsigned thinking is sent
# back.
Adjustment: TypeAlias = Literal["forcing", "thinking", "unsigned", "container", "cache", "markers"]
Rewrite: TypeAlias = (
    Literal["summarized", "trimmed", "clipped", "postponed"]
    | Literal["media", "shed", "spent", "container", "repaired", "references", "with_thinking", "without_unsigned"]
)
Flaw: TypeAlias = Literal["invalid_json", "duplicate_id", "hidden"]
Interruption: TypeAlias = Literal["deadline", "cancelled"]
# A write, by the number of its run and the id of its call.
WriteId: TypeAlias = tuple[int, str]
# A write that a model has seen, by its `shown_as` name and its fingerprints.
Shown: TypeAlias = tuple[str, tuple[str, ...]]
# A message, or a (start, stop) slice that points into the earlier history.
Part: TypeAlias = Json | tuple[int, int]

# In place of a call's id, for the writes that came with a run's history.
IMPORTED = ""


def shown_as(run: int, call_id: str, *, made: bool = False) -> str:
    """The name under which a write is recorded as shown. It includes the run, because two runs may use one call id.

    A write that was settled as `made` has a second name, since the model may have seen it only as unknown.
    """
    return f"{run} {call_id} made" if made else f"{run} {call_id}"


@dataclass(frozen=True, slots=True)
class ToolFacts:
    """What the core and an auditor need to know about a tool without having its code.

    `can_fail_partway` means that the tool may have changed something even when it reports an error. `external` is set
    for a tool whose results come from outside. It holds the most characters in a result, because the process that
    receives the result may not have the tool. `delegates` means that the tool is a sub-agent. Such a call is never a
    write itself: only the sub-agent's own calls can be. `can_view` means that its `command` "view" only reads.
    `is_assumed` means that it counts as a write only because its effect was not declared.
    """

    effect: Effect
    polling: bool = False
    untrusted: bool = False
    sensitive: tuple[str, ...] = ()
    retries: int = 0
    can_fail_partway: bool = False
    external: int | None = None
    delegates: bool = False
    can_view: bool = False
    is_assumed: bool = False

    def of(self, input: object) -> "ToolFacts":
        """The facts of one call."""
        is_view = self.can_view and isinstance(input, dict) and input.get("command") == "view"
        return replace(self, effect="read") if is_view else self

    @property
    def is_write(self) -> bool:
        return self.effect != "read" and not self.delegates


@dataclass(frozen=True, slots=True)
class Doubts:
    """A ledger as it travels: what a run with a history from elsewhere must doubt its writes for.

    Attributes:
        unknown: The tools with a call that ended unknown, and none approved since.
        untrusted: Whether the model has read content that an attacker could have written.
        writes: The fingerprints of the writes that the user will know of only after the next answer.
        elsewhere: Those of the writes that no answer here can tell of: they wait, or were made on another branch.
        tools: The tools behind those fingerprints, so that a repeat is known under a tool's new name too.
        restored: The history comes from a backup, and has had no answer since.
        cleared: The tools that have succeeded since the last unknown outcome, and so are not in doubt for a tool that
            they may have replaced.
    """

    unknown: tuple[str, ...] = ()
    untrusted: bool = False
    writes: tuple[str, ...] = ()
    elsewhere: tuple[str, ...] = ()
    tools: tuple[str, ...] = ()
    restored: bool = False
    cleared: tuple[str, ...] = ()

    def __or__(self, other: "Doubts") -> "Doubts":
        return Doubts(
            tuple(sorted({*self.unknown, *other.unknown})),
            self.untrusted or other.untrusted,
            tuple(sorted({*self.writes, *other.writes})),
            tuple(sorted({*self.elsewhere, *other.elsewhere})),
            tuple(sorted({*self.tools, *other.tools})),
            self.restored or other.restored,
            tuple(sorted({*self.cleared, *other.cleared})),
        )


@dataclass(frozen=True, slots=True)
class Size:
    """Counts of tokens, with the system prompt and the tools.

    Attributes:
        tokens: The history up to the end of its last reply, or 0 if that is not known.
        floor: The first such count after the last compaction.
        window: The context window, if the endpoint has revealed it by rejecting a request.
        is_just_compacted: No reply has come since the last compaction.
    """

    tokens: int = 0
    floor: int = 0
    window: int | None = None
    is_just_compacted: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Policy:
    """The agent's settings that the core needs for its decisions.

    `inner_writes` are its sub-agents' write tools. `has_screen` means that no result may be stored unscreened.
    `notifies` means that the agent has a `notify`. `host` is the one that `--base-url` named, with its port.
    """

    model: str
    tools: dict[str, ToolFacts]
    read_only: bool
    stop_on_failure: bool
    inner_writes: tuple[str, ...] = ()
    has_screen: bool = False
    notifies: bool = False
    host: str | None = None

    @property
    def writes(self) -> set[str]:
        """The names of all the tools that write, at any depth."""
        own = (name for name, facts in self.tools.items() if facts.is_write)
        return {*own, *self.inner_writes}


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """Marks a run that can be loaded without the runs before it.

    `secrets` are the values of sensitive fields that a summary copied from the calls that it replaced.
    """

    secrets: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Inherited:
    """What a run inherits from the last run of its conversation, besides the history.

    Attributes:
        base: Set if the run can be loaded without its ancestors. It holds what the run needs from them.
        inserted: What was said between the parent and this run: by a run that still waits, and in the inbox. A
            pointer counts these as if they followed the parent's history.
        shown: The finished writes of that waiting run, and those in the late results.
        restored: The conversation's last run comes from a backup, and had not answered.
        changed_tools: The write tools that only one of the two runs has. One may be another under a new name.
    """

    size: Size = Size()
    base: Checkpoint | None = None
    inserted: list[Json] = field(default_factory=list)
    shown: tuple[Shown, ...] = ()
    restored: bool = False
    changed_tools: tuple[str, ...] = ()
    loaded: Loaded = field(default_factory=Loaded)


@dataclass(frozen=True, slots=True, kw_only=True)
class Started:
    """A run begins.

    Attributes:
        messages: The history, which ends with the prompt. What is stored elsewhere is only pointed to.
        request: A digest by which a repeat of the same request is known.
        after: The id of the run that this one continues.
        inherited_sensitive: The fields to mask in the earlier runs' calls, whose tools may be gone.
        own: The `model` and the `params` that the run was given in place of its agent's. `system` is None if it was
            given a function.
        asks_system: A function is still to give the system prompt. `system` is then that of the run before.
        agent: The agent's name. `version` goes with it.
        is_queued: This entry is a placeholder for a queued request, and is replaced when its turn comes.
        untrusted: The prompt holds text by outsiders.
    """

    run_id: str
    messages: list[Part]
    limits: Limits
    policy: Policy
    system: Content | None = None
    tool_choice: Json | None = None
    caller: Caller | None = None
    doubts: Doubts = Doubts()
    container: str | None = None
    adjustments: tuple[Adjustment, ...] = ()
    request: str = ""
    after: str | None = None
    has_deps: bool = False
    inherited_sensitive: tuple[str, ...] = ()
    footing: Inherited = field(default_factory=Inherited)
    own: Json = field(default_factory=dict)
    asks_system: bool = False
    is_queued: bool = False
    agent: str | None = None
    version: str | None = None
    untrusted: bool = False


@dataclass(frozen=True, slots=True)
class Instructed:
    """The system prompt function has returned. None means the same prompt as in the previous run."""

    system: Content | None = None


@dataclass(frozen=True, slots=True)
class FellBack:
    """A request has failed for good, and the run goes on with another model."""

    model: str
    cause: str
    adjustments: tuple[Adjustment, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Resumed:
    """A process takes up the run, with an agent that may have changed since.

    `crashed` says that the run's last owner died while it held the run.
    """

    policy: Policy
    caller: Caller | None = None
    adjustments: tuple[Adjustment, ...] = ()
    crashed: bool = False


@dataclass(frozen=True, slots=True)
class Overtaken:
    """The conversation goes on while this run waits.

    Attributes:
        waiting: The fingerprints of each open call, a sub-agent's too, by its id.
        results: What the history says of the last reply's calls meanwhile: a result for each, and notes of edits.
    """

    waiting: dict[str, tuple[str, ...]]
    results: list[Json]


@dataclass(frozen=True, slots=True, kw_only=True)
class MovedToEnd:
    """A waiting run resumes at the end of its conversation, because other runs went on without it.

    `messages` is the history at that end. `system` is the system prompt of the newest run if it differs from this
    run's, and is empty if the newest run has no system prompt.
    """

    messages: list[Part]
    footing: Inherited
    container: str | None = None
    system: Content | None = None


@dataclass(frozen=True, slots=True)
class Joined:
    """The run has read another message from the user, which was waiting in the inbox."""

    letter: int
    content: Content


@dataclass(frozen=True, slots=True)
class LateResultsRead:
    """The run has taken late results from the inbox. `shown` is as in `Inherited`."""

    letters: tuple[int, ...]
    messages: list[Json]
    shown: tuple[Shown, ...] = ()
    has_cut: bool = False


@dataclass(frozen=True, slots=True)
class BackedUp:
    """This journal is a backup. In the original, the run may have gone on and made writes."""


@dataclass(frozen=True, slots=True)
class Objection:
    """Why an answer did not pass. `note` is what the model is told, and `is_final` means that a check itself failed."""

    checks: tuple[str, ...]
    reason: str
    note: str
    is_final: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Replied:
    """A whole reply arrived.

    Attributes:
        content: What joins the history. It is empty if nothing does.
        flaws: The calls that name a hidden tool, or had to be mended in a way that makes them unsafe to run, by id.
        detail: Why the model refused, if it did.
        mistyped: What is wrong with its text as a typed answer, if one is wanted.
        unchecked: The deadline or cancellation that interrupted its checks, if any.
        objection: What its checks found, if it was meant as the answer.
        withheld: Its text is not for the user, since it has not passed the checks.
        call_as_text: Its text is a tool call in markup, which the endpoint failed to read as one.
        unsigned: Thinking without a signature, which is left out of the history unless the endpoint asks for it.
        size: The tokens of the request and the reply, where `usage` counts some of them more than once.
        cost: In US dollars, at the prices of the time, if those were known.
    """

    stop_reason: str | None
    content: list[Json]
    usage: Usage
    flaws: dict[str, Flaw] = field(default_factory=dict)
    container: str | None = None
    detail: str | None = None
    mistyped: str | None = None
    unchecked: Interruption | None = None
    objection: Objection | None = None
    withheld: bool = False
    call_as_text: bool = False
    unsigned: list[Json] = field(default_factory=list)
    size: int | None = None
    cost: Decimal | None = None
    model: str | None = None
    request_id: str | None = None
    attempts: int = 1
    seconds: float = 0.0

    @property
    def text_for_user(self) -> str:
        return "" if self.withheld else text_of(self.content)


@dataclass(frozen=True, slots=True)
class ContextGiven:
    """The application's context goes with the user's latest message. `text` is empty if there was none."""

    text: str


@dataclass(frozen=True, slots=True)
class Noted:
    """The loop told the model something, in a user turn."""

    text: str


@dataclass(frozen=True, slots=True)
class Adjusted:
    """The API rejected one feature of the request, and the run continues without it.

    `lasting` means that the model always rejects it, so later runs can leave it out from the start.
    """

    what: Adjustment
    lasting: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Rewritten:
    """The history was too long, too heavy or invalid, and `messages` is sent in its place. The transcript is unchanged.

    A "postponed" compaction changes nothing, and records what its failed summary cost.

    Attributes:
        before: An estimate of a compacted request's tokens. `after` is another, of what is left.
        usage: What it took to write a summary. `cost` and `model` go with it, and are as in `Replied`.
        was_refused: The endpoint had refused the request as too long.
        window: The context window that the refusal implies. `stated` means that the refusal gave the number.
    """

    how: Rewrite
    messages: list[Part]
    before: int = 0
    after: int = 0
    usage: Usage = field(default_factory=Usage)
    cost: Decimal | None = Decimal(0)
    model: str | None = None
    seconds: float = 0.0
    was_refused: bool = False
    window: int | None = None
    stated: bool = False

    @property
    def is_compaction(self) -> bool:
        return self.how in ("summarized", "trimmed", "clipped")

    @property
    def summary(self) -> str | None:
        if self.how != "summarized" or not isinstance(lead := self.messages[0], dict):
            return None
        return str(lead["content"][0]["text"]).partition("\n\n")[2]


@dataclass(frozen=True, slots=True)
class Retooled:
    """Requests now have these loaded tools. With `voids_thinking`, signatures covered the tools as they were."""

    tools: tuple[str, ...]
    voids_thinking: bool = False


@dataclass(frozen=True, slots=True)
class Undone:
    """The last `count` rewrites are undone, because the API still rejected the request."""

    count: int


@dataclass(frozen=True, slots=True)
class Preview:
    """What a call's function would get, with defaults filled in and validators applied. `schema` is a digest."""

    values: Json
    schema: str


@dataclass(frozen=True, slots=True)
class Why:
    """Why a call waits, as in `Call`. `passed` has the subjects of the caps that it would pass."""

    reasons: tuple[str, ...]
    caps: tuple[Json, ...] = ()
    sources: tuple[Json, ...] = ()
    passed: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Held:
    """A call waits for a decision. Any approval given before this entry no longer counts.

    Attributes:
        doubt: The first reason. `why` has them all, except in the formats that showed only one.
        repeats: The earlier writes that the call repeats. An approval covers only those, or with None, any.
        until: The Unix time at which the call expires.
        preview: What the approver is shown. An approval covers only these values.
        cause: Why an approval was of no use.
        voids_edit: That approval's edit is taken back too.
    """

    call_id: str
    doubt: str
    repeats: tuple[WriteId, ...] | None = None
    fingerprints: tuple[str, ...] = ()
    until: float | None = None
    preview: Preview | None = None
    cause: str | None = None
    voids_edit: bool = False
    why: Why | None = None

    @property
    def reasons(self) -> tuple[str, ...]:
        return self.why.reasons if self.why else (self.doubt,)


@dataclass(frozen=True, slots=True)
class Deferred:
    """A write needs no approval, and waits behind a call that does. Its fingerprints let a twin be known meanwhile."""

    call_id: str
    fingerprints: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Decided:
    """Someone approved or denied a call. `input` is the digest of the input that they saw.

    `doubt`, `repeats`, `preview` and `why` are as in `Held`, for an approver who was asked about a call that was never
    held. `edit` is the input that they approved instead. `remember` waives untrusted content for its tool.
    """

    call_id: str
    input: str
    approved: bool
    by: str
    reason: str | None = None
    doubt: str | None = None
    repeats: tuple[WriteId, ...] | None = None
    edit: Json | None = None
    preview: Preview | None = None
    why: Why | None = None
    remember: bool = False


@dataclass(frozen=True, slots=True)
class WriteStarted:
    """A write is about to run. Two calls count as the same write if they share one of their `fingerprints`.

    Its first start has its `charges` to the caps of its tool.
    """

    call_id: str
    fingerprints: tuple[str, ...]
    charges: tuple[Charge, ...] = ()


@dataclass(frozen=True, slots=True)
class HandedOut:
    """A call of an external tool has passed the gate, and waits for its result. A read has no `fingerprints`."""

    call_id: str
    fingerprints: tuple[str, ...]
    until: float | None = None
    preview: Preview | None = None
    charges: tuple[Charge, ...] = ()


@dataclass(frozen=True, slots=True)
class Asked:
    """A call's tool has a question. A write counts as not started, and the call as handed out.

    `resume` is the tool's own, and is never shown. With `has_begun`, a write that is given up is of unknown outcome.
    """

    call_id: str
    question: Json
    resume: Any = None
    until: float | None = None
    has_begun: bool = False


@dataclass(frozen=True, slots=True)
class Answered:
    """Someone has answered a call's question, or declined to. The call then goes through the gate and runs again."""

    call_id: str
    by: str
    content: Json | None = None
    is_declined: bool = False


@dataclass(frozen=True, slots=True)
class InputSchema:
    """What a tool's input is validated against. `typed` says that it was made from a signature."""

    schema: Json
    typed: bool


@dataclass(frozen=True, slots=True)
class Cut:
    """The model was given only a part of a result.

    Attributes:
        is_complete: All of the result is kept.
        whole: What is kept, as JSON. A journal stores it apart from the entry, and does not load it with the run.
    """

    is_complete: bool = True
    whole: str | None = field(default=None, compare=False, repr=False, metadata={"is_apart": True})


@dataclass(frozen=True, slots=True)
class CallFinished:
    """A call has its result.

    Attributes:
        schema: The tool's input schema. It is stored with the tool's first call, and again if it changes.
        partial: The write failed, and may have taken effect all the same.
        by: Who gave the result of an external call, or settled the write before it was recorded as unknown.
        secrets: The values in `result` that stand in sensitive fields of the whole from which it was taken.
        loads: The tools that it has found.
    """

    call_id: str
    outcome: Outcome
    reason: str | None
    result: Content
    attempts: int = 0
    seconds: float = 0.0
    schema: InputSchema | None = None
    partial: bool = False
    by: str | None = None
    cut: Cut | None = None
    secrets: tuple[str, ...] = ()
    loads: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Settled:
    """The outcome of an unknown write is now known. This entry may come after the run's end.

    `corrects` means that the tool itself finished later, and its result contradicts what a person had settled.
    """

    call_id: str
    happened: bool
    by: str
    result: Content
    corrects: bool = False
    cut: Cut | None = None
    secrets: tuple[str, ...] = ()

    @classmethod
    def by_result(cls, result: CallFinished, by: str) -> "Settled":
        return cls(result.call_id, result.outcome == "ok", by, result.result, cut=result.cut, secrets=result.secrets)


@dataclass(frozen=True, slots=True)
class Ended:
    """The run has answered, stopped, or begun to wait."""

    status: Status
    reason: Reason | None = None
    error: Failure | None = None

    @property
    def is_resumable(self) -> bool:
        return self.status in ("running", "waiting") or self.reason == "api_error"


@dataclass(frozen=True, slots=True)
class Inside:
    """Wraps an entry of the sub-agent that works for `call_id`, at any depth. `entry` is never an `Inside`.

    A sub-agent's entries are stored with the top-level run, so they share its lease and count as one run at the gate.
    """

    call_id: str
    entry: "Entry"


Entry: TypeAlias = (
    (Started | Instructed | Resumed | Overtaken | MovedToEnd | BackedUp | Inside | Ended)
    | (Replied | Noted | ContextGiven | Adjusted | FellBack | Rewritten | Retooled | Undone | Joined | LateResultsRead)
    | (Held | Deferred | Decided | WriteStarted | HandedOut | Asked | Answered | CallFinished | Settled)
)
