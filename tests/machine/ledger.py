"""The oracle. It keeps its own account, and judges each step against it. It imports nothing of toolbound.

What clients asked for, what the model said, what the tools did and who died is told to it at first hand. What the
journal says is judged in `claims.py`.
"""

from collections import Counter
from dataclasses import replace
from itertools import takewhile

from machine import pairing, reader
from machine.doubts import MAYBE, SURE
from machine.facts import EXTERNAL, READS, UNTRUSTED, Call, Conversation, Run

MOST_DEATHS = MOST_STARTS = 3


def _untold_in(run):
    """The writes that the user has not been told of, though the messages may hide them or show an answer after them.

    An answer tells nobody if its run is cut off before it ends.
    """
    if run.status == "answered":
        told, imported = run.knows | {call.id for call in run.all_calls}, []
    else:
        history = reversed(run.conversation.history)
        told, imported = run.told_here, [] if run.follows_answer else takewhile(bool, history)
    yield from (shown for shown in imported if shown.tool not in READS and shown.outcome in ("ok", "unknown", "out"))
    for call in run.conversation.calls:
        # A note that was made when a run was passed stays until the next answer, though the write may fail meanwhile.
        may_be_made = call.outcome in ("ok", "unknown", "pending") or call.was_passed
        if call.starts and may_be_made and call.id not in told:
            yield call.shown()


class Ledger:
    """`readers` has the run that has read each of the user's messages, by the message's name."""

    def __init__(self, counts: Counter):
        self.counts, self.now = counts, 0
        self.conversations: dict[str, Conversation] = {}
        self.runs: dict[str, Run] = {}
        self.calls: dict[str, Call] = {}
        self.readers: dict[str, Run] = {}
        # They are not raised, since the loop would take that for the failure of a tool or a request.
        self.violations: list[str] = []

    def require(self, holds, run_id, complaint):
        if not holds:
            story = self.readers[run_id].conversation.story if run_id in self.readers else []
            self.violations.append("\n  ".join([f"{run_id}: {complaint}. Its conversation so far:", *story]))

    def note(self, run_id, event):
        if run_id in self.readers:
            self.readers[run_id].conversation.story.append(f"{run_id} {event}")

    def run_of(self, intent):
        """A request that has joined a run is about that run from then on."""
        return self.readers.get(intent.run_id)

    # Clients

    def parent_for(self, intent):
        if intent.conversation in self.conversations:
            return self.conversations[intent.conversation].end
        return self.runs.get(intent.after)

    def is_queued(self, intent):
        """Whether it has reason to wait for another operation."""
        if not (run := self.run_of(intent)):
            return intent.conversation in self.conversations and self.conversations[intent.conversation].is_busy
        if run.id != intent.run_id:
            return run.owner is not None
        return intent.kind in ("start", "resume") and run.is_passed and run.conversation.is_busy

    def conflicts(self, intent):
        """Whether it calls for `RunConflict`."""
        if run := self.runs.get(intent.run_id):
            if intent.call_id and not self.is_open_to(intent):
                return True
            if run.owner and intent.kind not in ("cancel", "look"):
                return True
        if run or self.is_queued(intent):
            return self.is_queued(intent) and intent.if_busy == "refuse"
        return intent.after is not None and self.runs[intent.after].status in ("waiting", "running")

    def is_open_to(self, intent):
        """Whether the call can have what is said of it."""
        call = self.calls[intent.call_id]
        wanted = {"decide": call.awaits_decision, "respond": call.awaits_result, "settle": call.is_unknown}
        return wanted[intent.kind] and not call.is_overdue(self.now)

    def history_of(self, run_id, messages):
        """The transcript behind a run's messages, for an agent that can see only these of them."""
        kept = reader.results_in(messages)
        return [
            shown and replace(shown, dropped=reader.as_result(shown) not in kept)
            for shown in self.runs[run_id].transcript
        ]

    def unseen_in(self, run_id, transcript):
        """What a note in those messages may add to them. It must, for a sub-agent that has reported back there."""
        conversation = self.runs[run_id].conversation
        results = (shown for shown in transcript if shown and not shown.about)
        reported = {shown.id for shown in results if shown.outcome in ("ok", "failed")}
        unseen = [(shown, MAYBE) for shown, _ in conversation.unseen]
        if any(call.was_passed for call in conversation.calls):
            # Outside the journal, an approval may fail to clear the doubts that a passed run began with.
            unseen += [(shown, MAYBE) for shown in conversation.history if shown and shown.outcome == "unknown"]
        for call in conversation.calls:
            is_sure = call.run.above and call.run.above.id in reported and not call.approved_past
            # A move to another branch takes a result out of the messages, and leaves its doubt.
            is_late_read = call.was_passed and call.tool in UNTRUSTED
            if call.run.above or call.is_unknown or call.is_settled or is_late_read:
                unseen.append((call.shown(open_as="unknown" if call.starts else "not_run"), SURE if is_sure else MAYBE))
            # The messages of a run that has moved still say that this write waits.
            if call.run.id == run_id and call.is_shown and call.is_under_way and not call.is_out:
                unseen.append((call.shown(open_as="unknown"), SURE))
            if call.is_settled:
                unseen.append((replace(call.shown(), outcome="unknown"), MAYBE))
        return unseen + [(replace(shown, outcome="ok"), MAYBE) for shown in _untold_in(self.runs[run_id])]

    def cancelling(self, run_id):
        if run := self.readers.get(run_id):
            run.may_cancel = True
            self.note(run_id, "is asked to stop")

    def blocked(self, intent):
        """The operation has not ended, and nothing moves."""
        self.require(self.is_queued(intent), intent.run_id, f"{intent} is stuck")
        if intent.if_busy == "join" and not self.run_of(intent):
            conversation = self.conversations[intent.conversation]
            is_stored = intent.run_id in conversation.messages
            self.require(is_stored, conversation.end.id, f"{intent.run_id} waits, and its message is not stored")

    def let_go(self, intent, *, died):
        """The operation is over, one way or another."""
        if (run := self.run_of(intent)) and run.owner is intent:
            self.note(run.id, "loses its process" if died else "is handed back")
            run.owner, run.owner_died = None, died
            for call in run.at_work.open_calls:
                call.ended, call.may_enter = None, False

    def returned(self, intent, given):
        """The operation gave its client this `Run`."""
        run = self.run_of(intent)
        if not run or given.id != run.id:
            self.require(False, given.id, f"it is returned to {intent.run_id}, whose message it has not read")
            return
        self.require(given.conversation == run.conversation.id, run.id, "it is in the wrong conversation")
        if run.id != intent.run_id:
            # The next in the queue may have changed the run already.
            self.counts[f"join returns a run: {given.reason or given.status}"] += 1
            self.require(given.status != "running", run.id, f"it is returned to {intent.run_id} unfinished")
            return
        calls = [(c.id, c.outcome, reader.order_in(c.input)) for c in given.calls]
        seen = given.reason or given.status, calls, [c.id for c in given.pending]
        known = run.status, [(c.id, c.outcome, c.order) for c in run.calls], [c.id for c in run.waiting_calls]
        self.require(seen == known, run.id, f"its client is shown {seen}, and not {known}")
        is_overdue = run.status == "waiting" and any(call.is_overdue(intent.began) for call in run.all_calls)
        self.require(not is_overdue, run.id, "it was touched, and an overdue call still waits")
        if intent.kind == "cancel":
            run.must_stop = True
            self.require(run.owner or not run.is_resumable, run.id, "it was cancelled, and can still go on")
        elif intent.kind in ("start", "resume"):
            could_go_on = run.status == "running" or (run.status == "waiting" and not run.must_wait)
            self.require(not could_go_on, run.id, "it was returned with work left to do")

    # The model and the tools

    def requested(self, intent, messages):
        run = self.run_of(intent)
        conversation = run.conversation
        self.counts["requests"] += 1
        self.require(run.owner is intent, run.id, "a request is sent by someone who does not hold it")
        self.require(not run.is_passed, run.id, "it goes on where the conversation no longer is")
        self.require(run.deaths[None] < MOST_DEATHS, run.id, "a request that keeps killing is sent again")
        for objection in pairing.objections(messages):
            self.require(False, run.id, f"its request is invalid: {objection}")
        if (run := run.at_work).above:
            told, true = reader.results_in(messages), [reader.as_result(shown) for shown in run.heard if shown]
            self.require(told == true and run.status == "running", run.id, f"its sub-agent is told {told}, not {true}")
            return
        self.require(not conversation.late, run.id, f"the model is not told of {conversation.late}")
        self.require(not run.messages, run.id, f"the model is not told of {run.messages}")
        own = {call.id for call in conversation.calls}
        told = [result for result in reader.results_in(messages) if result[0] in own or not conversation.history]
        true = [reader.as_result(shown) for shown in run.heard if shown]
        self.require(told == true, run.id, f"the model is told {told}, and not {true}")
        read = [
            name for name in reader.prompts_in(messages) if self.readers.get(name, run).conversation is conversation
        ]
        self.require(read == run.prompts, run.id, f"the model reads the messages {read}, and not {run.prompts}")

    def entered(self, call_id, order, key):
        call = self.calls[call_id]
        run = call.run.top
        self.require(run.owner and call.outcome == "pending", run.id, f"{call} runs, and is not open")
        self.require(call.tool not in EXTERNAL, run.id, f"{call} runs here, and is external")
        self.require(order == call.order, run.id, f"{call} runs with the order {order}")
        self.require(run.deaths[call] < MOST_DEATHS, run.id, f"{call} keeps killing, and runs again")
        if call.is_write:
            self.require(call.may_enter, run.id, f"{call} runs without a start on record")
            self.require(call.key in (None, key), run.id, f"{call} runs again under another key")
            is_shared = any(other.key == key for other in run.conversation.calls if other is not call)
            self.require(not is_shared, run.id, f"{call} has the key of another call")
            call.may_enter, call.key = False, key

    def took_effect(self, call_id):
        self.calls[call_id].effects += 1

    def left(self, call_id, how):
        """`how` is "ok", "refuses" for a `ToolError`, or "breaks" for any other exception."""
        self.calls[call_id].ended = how
