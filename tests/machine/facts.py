"""What the ledger knows of conversations, runs and calls. It imports nothing of toolbound."""

from collections import Counter
from dataclasses import dataclass, field

READS, UNTRUSTED, EXTERNAL = ("lookup", "browse", "inspect"), ("browse", "inspect"), ("inspect", "ship", "send")
IDEMPOTENT, ALWAYS_ASKS, NEVER_ASKS = ("charge", "tip"), "wire", ("note", "tip")
# One tool trusts an order that has a source, and one can look its writes up.
TRUSTS, RECONCILES = "pay", "book"
# Only these orders are ever named in a text.
ORDER, OTHER_ORDER, PART_OF_ORDER = 77007, 88008, 7700
# A sub-agent that has all the other tools. Its call is neither a read nor a write, and its prompt is an order.
HELPER = "helper"
# A deploy may give two tools their other names, or change the default currency of `ALWAYS_ASKS`.
OTHER_NAME = {"refund": "repay", "email": "mail", "repay": "refund", "mail": "email"}
CURRENCIES = ("JPY", "USD")
# No tool takes this order.
INVALID = 0
# The seconds that a call may wait.
WAIT = 3600
# Whether the gate must find something, or only may.
SURE, MAYBE = "sure", "maybe"


@dataclass(frozen=True)
class Cap:
    limit: str
    is_of_amounts: bool = False
    is_per_order: bool = False
    seconds: int | None = None


CAPS = {
    "grant": (Cap("0.3", is_of_amounts=True, seconds=WAIT), Cap("2", is_per_order=True, seconds=WAIT)),
    "book": (Cap("1", is_per_order=True),),
    "send": (Cap("1", is_per_order=True),),
    "tip": (Cap("1", is_per_order=True, seconds=WAIT),),
}
# The amount of each order that "grant" is called with.
TENTHS = {1: 1, 2: 2, 3: -5}


@dataclass(frozen=True)
class Origin:
    """What a conversation begins with that continues a run of another journal, or of none. See `elsewhere.py`.

    Attributes:
        way: "history=" or "after=".
        calls: The copies of the calls that it must know of.
        may_doubt: The tool and the orders of every call over there, each of which can excuse an extra hold.
        named: The orders that the user named on the way.
        has_untrusted_prompt: As in `Conversation`. `may_be_untrusted` also counts the runs that it cannot know of.
        knows: As in `Run`, like `told`. `lacked`, `remembered` and `story` are as in `Conversation`.
    """

    way: str | None = None
    calls: list = field(default_factory=list)
    may_doubt: list = field(default_factory=list)
    named: set = field(default_factory=set)
    has_untrusted_prompt: bool = False
    may_be_untrusted: bool = False
    knows: set = field(default_factory=set)
    told: set = field(default_factory=set)
    lacked: set = field(default_factory=set)
    remembered: set = field(default_factory=set)
    story: list = field(default_factory=list)


@dataclass(eq=False)
class Intent:
    """What a client asks for.

    Attributes:
        kind: "start", "resume", "decide", "respond", "settle", "cancel", "set_aside", "erase" or "look".
        run_id: For a start, it also names the prompt, which another run may come to read.
        journal: The number of the journal that it goes to, or None for an agent that has none.
        agent: What stands for the agent object that gets it.
        name: As in `Conversation`, for a start that begins one.
        names: The order that its prompt names.
        rounds: The most replies of a new run, of which the last is a closing message.
        told: What the user had been told of when this prompt arrived, if it has a conversation to queue in.
        says_yes: The call is approved, its external result is no error, or its write has happened.
        edit: The order that is approved instead.
        began: The time of day at which it was asked for.
        follows: The run before the one that it has started.
        reply: The calls in the model's last reply to this operation, as (id, tool, order). `stop` is its stop reason.
    """

    kind: str
    run_id: str
    conversation: str | None = None
    if_busy: str = "queue"
    after: str | None = None
    journal: int | None = 0
    agent: object = None
    name: str | None = None
    names: int | None = None
    is_untrusted: bool = False
    origin: Origin = Origin()
    rounds: int | None = None
    told: set | None = None
    call_id: str | None = None
    says_yes: bool = False
    edit: int | None = None
    remembers: bool = False
    began: int = 0
    follows: "Run | None" = field(default=None, repr=False)
    reply: list | None = None
    stop: str | None = None
    met_outage: bool = False


@dataclass(frozen=True)
class Shown:
    """A call as the messages show it.

    Attributes:
        outcome: It is "waits", or "out" for a call that was handed out, if the conversation went on without it.
            A sub-agent that had got what it waited for is "due".
        late: Why it is shown again: for its "result", or for its "settlement".
        about: The id of a sub-agent's write, whose settlement is shown as the call that it worked for.
        reports: The ids of the calls that a sub-agent made for it, in a late result.
    """

    id: str
    tool: str
    order: int
    outcome: str
    late: str | None = None
    about: str | None = None
    reports: tuple = ()

    @property
    def tells(self):
        """What a run knows once it has read this late."""
        return {self.id, self, *self.reports}


@dataclass(eq=False)
class Call:
    """One call that the model asked for.

    Attributes:
        order: What it runs with. `orders` has every one that it has had, through the edits.
        typed: The orders that its approvers have typed.
        held_for: The reasons that it was last held for. `caps_shown` has the numbers of the caps that it passed then.
        decision: True or False, once someone has decided on that.
        until: When it expires, if it still waits then.
        is_out: It was handed out.
        is_shown: The messages have a result for it, if only that it waits. Whatever follows is a late result.
        was_passed: It had been asked for when the conversation went on without its run.
        was_open: It had no result in the journal that this conversation came from, though it may count as unknown.
        given_up_by: The operation that need not look it up, after so many deaths that the lookup may be the cause.
        may_enter: Its start is on record, and its function has not been entered since.
        is_running: Its function has been entered and not left, in a process that is alive.
        ended: How its function ended, unless that was lost with its run's owner.
        found: The order that its function's result names. `found_at` puts the results in order.
        looked_up: What the destination last told each operation that asked about it: "ok", "failed" or None.
        approved_past: The tools of the calls that someone approved, who was told of its unknown outcome.
        currency_shown: The currency that its approver was shown.
        is_refused_by_a_person: A person denied it, or denied a write ahead of it and so kept it from running.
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
    typed: set[int] = field(default_factory=set)
    held_for: tuple[str, ...] = ()
    caps_shown: set[int] = field(default_factory=set)
    order_shown: int | None = None
    decision: bool | None = None
    until: int = 0
    is_out: bool = False
    is_shown: bool = False
    was_passed: bool = False
    was_open: bool = False
    is_settled: bool = False
    given_up_by: Intent | None = None
    starts: int = 0
    started_at: int | None = None
    may_enter: bool = False
    is_running: bool = False
    key: str | None = None
    effects: int = 0
    ended: str | None = None
    found: int | None = None
    found_at: int = 0
    looked_up: dict = field(default_factory=dict)
    approved_past: set[str] = field(default_factory=set)
    currency_shown: str | None = None
    is_refused_by_a_person: bool = False
    told_as: Shown | None = None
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
    def is_read(self):
        return self.tool in READS

    @property
    def currency(self):
        """What its function gets now."""
        return self.run.top.currency if self.tool == ALWAYS_ASKS else CURRENCIES[0]

    @property
    def is_approved_to_start(self):
        return self.outcome == "pending" and self.decision is True and not self.starts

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
        return self.outcome == "pending" and bool(self.held_for) and self.decision is None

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
        outcome = open_as if self.outcome == "pending" else self.outcome
        reports = tuple(call.id for call in self.family[1:] if late == "result")
        return Shown(self.id, self.tool, self.order, outcome, late, reports=reports)


@dataclass(eq=False)
class Run:
    """One run, or a sub-agent's. That has its own status, replies and messages, and the rest is read from its `top`.

    Attributes:
        status: As `run.status`, or `run.reason` if it has stopped.
        owner: The operation that is at work on it, in a process that is alive.
        replies: The calls of each reply. An answer has none.
        stop: The stop reason of the last one. `rounds` is as in `Intent`.
        parent: The last run before it that can no longer change.
        lacks: The tools that the agent lacked which took it up last. `currency` is that agent's default.
        heard: The results in its messages, since the conversation began.
        is_compacted: Some of those may be gone from its history.
        late: The last late result of each of its own calls.
        prompts: The names of the user's messages among what it has heard. It read `own_prompts` itself.
        knows: The ids of the calls whose outcome an answer of this run would tell the user, besides its own.
        told: The ids of those that the user had been told of when this run's prompt arrived.
        told_here: The same, had the prompt arrived as the run took its present place.
        is_untrusted: Its prompt is an outsider's.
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
    stop: str | None = None
    rounds: int | None = None
    parent: "Run | None" = None
    lacks: frozenset = frozenset()
    currency: str | None = None
    heard: list = field(default_factory=list)
    is_compacted: bool = False
    late: dict[str, Shown] = field(default_factory=dict)
    prompts: list[str] = field(default_factory=list)
    own_prompts: list[str] = field(default_factory=list)
    knows: set[str] = field(default_factory=set)
    told: set[str] = field(default_factory=set)
    told_here: set[str] = field(default_factory=set)
    is_untrusted: bool = False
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
        return self.stop == "end_turn" and not self.has_news and not self.is_out_of_rounds

    @property
    def is_out_of_rounds(self):
        return len(self.replies) == self.rounds

    @property
    def is_closing(self):
        """Its model can call no more tools, so it leaves a joined message to the next run."""
        return self.rounds is not None and len(self.replies) + 1 >= self.rounds

    @property
    def shown_status(self):
        return "running" if self.status == "waiting" and not self.must_wait else self.status

    @property
    def is_resumable(self):
        return self.status in ("running", "waiting", "api_error")

    @property
    def must_wait(self):
        return bool(self.open_calls) and self.open_calls[0].waits

    @property
    def told_after(self):
        """What a user has been told of who sends a prompt now."""
        return self.knows_after() if self.status == "answered" else self.told_here

    def knows_after(self, *, is_closed=False):
        # What a sub-agent has done counts only once it has reported back.
        finished = (call for call in self.calls if call.outcome != "pending" or is_closed)
        return self.knows | {each.id for call in finished for each in call.family}

    def descends_from(self, run):
        return self.parent is not None and (self.parent is run or self.parent.descends_from(run))

    def go_on_from(self, end):
        self.parent = end.parent if end.status == "waiting" else end
        self.heard, self.prompts, self.is_compacted = list(end.heard), list(end.prompts), end.is_compacted
        self.knows, self.told_here = end.knows_after(), end.told_after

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
        id: It is unique among all journals.
        name: Its id in its `journal`. A run that is continued in another journal takes that along.
        lacked: The tools that any of its runs was without.
        uses: The capped writes that have started in its journal, or without one, by its agent. It is a shared list.
        named_by: The order that each of the user's own messages names, by the message's name.
        remembered: The tools for which an approver has waived untrusted content.
        end: The run that started or moved last.
        messages: The names of the joined messages that are stored, and that no run has read.
        told_at: What the user had been told of when each of those arrived.
        late: The late results that no run has read.
        may_be_late: Those that may be shown again, since a compaction may have dropped them.
        story: All that happened in it, for a failure to show.
    """

    id: str
    name: str | None
    journal: int | None
    origin: Origin
    lacked: set[str] = field(default_factory=set)
    uses: list[Call] = field(default_factory=list)
    named_by: dict[str, int] = field(default_factory=dict)
    remembered: set[str] = field(default_factory=set)
    runs: list[Run] = field(default_factory=list)
    end: Run | None = None
    messages: list[str] = field(default_factory=list)
    late: list[Shown] = field(default_factory=list)
    may_be_late: list[Shown] = field(default_factory=list)
    told_at: dict[str, set] = field(default_factory=dict)
    story: list[str] = field(default_factory=list)

    @property
    def calls(self):
        return [call for run in self.runs for call in run.all_calls]

    @property
    def known_calls(self):
        return self.origin.calls + self.calls

    @property
    def has_untrusted_prompt(self):
        return self.origin.has_untrusted_prompt or any(run.is_untrusted for run in self.runs)

    @property
    def is_busy(self):
        return any(run.owner for run in self.runs)

    @property
    def has_open_write(self):
        return any(call.is_under_way or call.is_unknown for call in self.calls)


# The run of each call that a conversation has from its origin. Nothing more happens to those.
ELSEWHERE = Run("elsewhere", None, Intent("start", "elsewhere"))
