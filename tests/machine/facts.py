"""What the ledger knows of conversations, runs and calls. It imports nothing of toolbound."""

from collections import Counter
from dataclasses import dataclass, field

READS, UNTRUSTED, EXTERNAL = ("lookup", "browse", "inspect"), ("browse", "inspect"), ("inspect", "ship")
IDEMPOTENT, ALWAYS_ASKS, NEVER_ASKS = "charge", "wire", "note"
# A sub-agent that has all the other tools. Its call is neither a read nor a write, and its prompt is an order.
HELPER = "helper"
# The seconds that a call may wait.
WAIT = 3600
# In a transcript, where the model answered.
ANSWER = None


@dataclass(eq=False)
class Intent:
    """What a client asks for.

    Attributes:
        kind: "start", "resume", "decide", "respond", "settle", "cancel", "set_aside" or "look".
        run_id: For a start, it also names the prompt, which another run may come to read.
        history: For a start from `history=`, the transcript behind those messages. `unseen` is as in `Conversation`.
        origin: The story of the conversation that the history comes from.
        says_yes: The call is approved, its external result is no error, or its write has happened.
        edit: The order that is approved instead.
        began: The time of day at which it was asked for.
        reply: The calls in the model's last reply to this operation, as (id, tool, order).
    """

    kind: str
    run_id: str
    conversation: str | None = None
    if_busy: str = "queue"
    after: str | None = None
    history: list = field(default_factory=list)
    unseen: list = field(default_factory=list)
    origin: list[str] = field(default_factory=list)
    call_id: str | None = None
    says_yes: bool = False
    edit: int | None = None
    began: int = 0
    reply: list | None = None
    met_outage: bool = False


@dataclass(frozen=True)
class Shown:
    """A call as the messages show it.

    Attributes:
        outcome: It is "waits", or "out" for a call that was handed out, if the conversation went on without it.
            A sub-agent that had got what it waited for is "due".
        late: Why it is shown again: for its "result", or for its "settlement".
        about: The id of a sub-agent's write, whose settlement is shown as the call that it worked for.
        dropped: It is beyond the sight of the agent that gets these messages as a history.
    """

    id: str
    tool: str
    order: int
    outcome: str
    late: str | None = None
    about: str | None = None
    dropped: bool = False


@dataclass(eq=False)
class Call:
    """One call that the model asked for.

    Attributes:
        order: What it runs with. `orders` has every one that it has had, through the edits.
        held_for: The reason that it was last held for.
        decision: True or False, once someone has decided on that.
        until: When it expires, if it still waits then.
        is_out: It was handed out.
        is_shown: The messages have a result for it, if only that it waits. Whatever follows is a late result.
        was_passed: It had been asked for when the conversation went on without its run.
        may_enter: Its start is on record, and its function has not been entered since.
        ended: How its function ended, unless that was lost with its run's owner.
        approved_past: Someone was told of its unknown outcome, and approved another call of its tool.
        told_as: What a run must know for the user to hear of it, if that is more than its id.
        is_edited: Its latest approval changed its input.
        known_twins: The writes that its approver was told that it repeats.
        edit_twins: The writes that an edit has made it repeat, which its approver could have known of.
        child: The run of the sub-agent that works for it.
    """

    id: str
    tool: str
    order: int
    run: "Run"
    orders: set[int]
    outcome: str = "pending"
    held_for: str | None = None
    decision: bool | None = None
    until: int = 0
    is_out: bool = False
    is_shown: bool = False
    was_passed: bool = False
    starts: int = 0
    may_enter: bool = False
    key: str | None = None
    effects: int = 0
    ended: str | None = None
    approved_past: bool = False
    told_as: Shown | None = None
    is_settled: bool = False
    is_edited: bool = False
    known_twins: set = field(default_factory=set)
    edit_twins: set = field(default_factory=set)
    child: "Run | None" = None

    def __str__(self):
        return f"{self.id} {self.tool}({self.order})"

    @property
    def is_write(self):
        return self.tool not in (*READS, HELPER)

    @property
    def is_plain_read(self):
        return self.tool in READS and self.tool not in EXTERNAL

    @property
    def family(self):
        return [self, *(self.child.calls if self.child else ())]

    @property
    def is_under_way(self):
        return self.outcome == "pending" and self.starts > 0

    @property
    def is_unknown(self):
        return self.outcome == "unknown" or (self.is_under_way and not self.is_out and self.run.top.owner is None)

    @property
    def awaits_decision(self):
        return self.outcome == "pending" and self.held_for is not None and self.decision is None

    @property
    def awaits_result(self):
        return self.outcome == "pending" and self.is_out

    @property
    def waits(self):
        if self.child:
            return self.child.status == "waiting" and self.child.must_wait
        return self.awaits_decision or self.awaits_result

    def is_overdue(self, now):
        return (self.awaits_decision or self.awaits_result) and self.until <= now

    def is_same_as(self, other):
        return (self.tool, self.order) == (other.tool, other.order)

    def shown(self, *, open_as=None, late=None):
        return Shown(self.id, self.tool, self.order, open_as if self.outcome == "pending" else self.outcome, late)


@dataclass(eq=False)
class Run:
    """One run, or a sub-agent's. That has its own status, replies and messages, and the rest is read from its `top`.

    Attributes:
        status: As `run.status`, or `run.reason` if it has stopped.
        owner: The operation that is at work on it, in a process that is alive.
        replies: The calls of each reply. An answer has none.
        heard: The results and answers in its messages, since the conversation began.
        late: The last late result of each of its own calls.
        prompts: The names of the user's messages among what it has heard.
        knows: The ids of the calls whose outcome an answer of this run would tell the user, besides its own.
        told: The ids of those that the user had been told of when they asked for this run, and `ANSWER` if any
            run had answered.
        told_here: The same, for the place that it has moved to since.
        has_news: It has taken a joined message, and the model has not replied since.
        is_passed: The conversation has gone on without it.
        deaths: How often it was taken up after a death, by the call that was next, or by None.
        may_cancel: Someone has tried to cancel it.
        must_stop: `cancel` has returned.
        above: The call that a sub-agent works for.
    """

    id: str
    conversation: "Conversation"
    owner: Intent | None
    status: str = "running"
    replies: list[list[Call]] = field(default_factory=list)
    heard: list = field(default_factory=list)
    late: dict[str, Shown] = field(default_factory=dict)
    prompts: list[str] = field(default_factory=list)
    knows: set[str] = field(default_factory=set)
    told: set[str] = field(default_factory=set)
    told_here: set[str] = field(default_factory=set)
    has_news: bool = False
    is_passed: bool = False
    owner_died: bool = False
    deaths: Counter = field(default_factory=Counter)
    may_cancel: bool = False
    must_stop: bool = False
    above: Call | None = None

    @property
    def top(self):
        return self.above.run if self.above else self

    @property
    def at_work(self):
        """The run whose model is asked next."""
        return next((call.child for call in self.open_calls if call.child), self)

    @property
    def all_calls(self):
        return [each for call in self.calls for each in call.family]

    @property
    def waiting_calls(self):
        return [call for call in self.all_calls if call.awaits_decision or call.awaits_result]

    @property
    def calls(self):
        return [call for reply in self.replies for call in reply]

    @property
    def last_reply(self):
        return self.replies[-1] if self.replies else []

    @property
    def open_calls(self):
        return [call for call in self.last_reply if call.outcome == "pending"]

    @property
    def messages(self):
        """The joined messages that it has to read."""
        return self.conversation.messages if self is self.conversation.end else []

    @property
    def has_answer(self):
        return self.replies[-1:] == [[]] and not self.has_news

    @property
    def is_resumable(self):
        return self.status in ("running", "waiting", "api_error")

    @property
    def must_wait(self):
        return bool(self.open_calls) and self.open_calls[0].waits

    @property
    def transcript(self):
        """What `run.messages` shows."""
        rest = [call for call in self.last_reply if not call.is_shown]
        closed = [call.shown(open_as="unknown" if call.starts else "not_run") for call in rest]
        return [*self.conversation.history, *self.heard, *closed]

    @property
    def follows_answer(self):
        """Whether the user had been told of the history that the conversation began with."""
        return ANSWER in self.told

    def go_on_from(self, end):
        self.heard, self.prompts = list(end.heard), list(end.prompts)
        # What a sub-agent has done counts only once it has reported back.
        finished = (call for call in end.calls if call.outcome != "pending")
        self.knows = end.knows | {each.id for call in finished for each in call.family}
        self.told_here = self.knows | {ANSWER} if end.status == "answered" else end.told_here

    def show_reply(self):
        """The model gets the results of a reply together."""
        for call in self.last_reply:
            if not call.is_shown:
                so_far = "out" if call.is_out else "denied" if call.decision is False else "waits"
                self.heard.append(call.shown(open_as="due" if call.child and not call.waits else so_far))
                call.is_shown = True


@dataclass(eq=False)
class Conversation:
    """One conversation.

    Attributes:
        history: The transcript that it began with.
        unseen: The calls behind that which its messages may only note, each with whether it is sure to count.
        end: The run that started or moved last.
        messages: The names of the joined messages that are stored, and that no run has read.
        late: The late results that no run has read.
        story: All that happened in it, for a failure to show.
    """

    id: str
    history: list
    unseen: list
    runs: list[Run] = field(default_factory=list)
    end: Run | None = None
    messages: list[str] = field(default_factory=list)
    late: list[Shown] = field(default_factory=list)
    tools_approved_past: set[str] = field(default_factory=set)
    story: list[str] = field(default_factory=list)

    @property
    def calls(self):
        return [call for run in self.runs for call in run.all_calls]

    @property
    def is_busy(self):
        return any(run.owner for run in self.runs)
