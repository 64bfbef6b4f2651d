"""The oracle. It keeps its own account, and judges each step against it. It imports nothing of toolbound.

What clients asked for, what the model said, what the tools did and who died is told to it at first hand. What the
journal says is judged in `claims.py`.
"""

from collections import Counter

from machine import pairing, reader
from machine.facts import CURRENCIES, EXTERNAL, OTHER_NAME, RECONCILES, Call, Conversation, Run

MOST_DEATHS = MOST_STARTS = 3


class Ledger:
    """`readers` has the run that has read each of the user's messages, by the message's name.

    `lacks` are the names that no tool has since the last deploy, and `currency` is the default since then. `uses` has
    each `Conversation.uses`, by the journal or the agent that counts them.
    """

    def __init__(self, counts: Counter):
        self.counts, self.now = counts, 0
        self.lacks, self.currency = frozenset(["repay", "mail"]), CURRENCIES[0]
        self.conversations: dict[str, Conversation] = {}
        self.runs: dict[str, Run] = {}
        self.calls: dict[str, Call] = {}
        self.readers: dict[str, Run] = {}
        self.uses: dict[object, list[Call]] = {}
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

    def deployed(self, *, renames):
        if renames:
            self.lacks = frozenset(OTHER_NAME[name] for name in self.lacks)
        else:
            self.currency = CURRENCIES[self.currency == CURRENCIES[0]]

    # Clients

    def arrived(self, intent):
        intent.began = self.now
        if intent.conversation in self.conversations:
            intent.told = self.conversations[intent.conversation].end.told_after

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
        if intent.kind == "erase":
            return intent.conversation is not None and self.conversations[intent.conversation].has_open_write
        if run := self.runs.get(intent.run_id):
            if intent.kind == "resume" and any(map(self.is_stranded, run.all_calls)):
                return True
            if intent.call_id and not self.is_open_to(intent):
                return True
            if run.owner and intent.kind not in ("cancel", "look") and not self.may_interject(intent):
                return True
            # A `cancel` that died or failed may have been stored all the same.
            if run.owner and intent.kind == "decide" and run.may_cancel:
                return True
        if run or self.is_queued(intent):
            return self.is_queued(intent) and intent.if_busy == "refuse"
        return intent.after is not None and self.runs[intent.after].status in ("waiting", "running")

    def may_interject(self, intent):
        """Whether it may change a run that another holds: only to give a call what it waits for."""
        if intent.kind not in ("decide", "respond"):
            return False
        call = self.calls[intent.call_id]
        return call.awaits_result or (call.awaits_decision and not call.run.top.must_stop)

    def is_open_to(self, intent):
        """Whether the call can have what is said of it."""
        call = self.calls[intent.call_id]
        can_decide = call.awaits_decision or (self.is_stranded(call) and not intent.says_yes)
        wanted = {"decide": can_decide, "respond": call.awaits_result, "settle": call.is_unknown}
        return wanted[intent.kind] and not call.is_overdue(self.now)

    def is_stranded(self, call):
        return call.is_approved_to_start and call.tool in self.lacks

    def approves_in_vain(self, intent):
        """Whether it calls for `DefinitionError`."""
        return intent.kind == "decide" and intent.says_yes and self.calls[intent.call_id].tool in self.lacks

    def erased(self, intent, count):
        """`forget` of a conversation, or `prune` of all that have ended, says that it has deleted so many runs."""
        if intent.conversation:
            asked = [self.conversations[intent.conversation]]
        else:
            here = (each for each in self.conversations.values() if each.journal == intent.journal)
            asked = [each for each in here if all(run.status not in ("running", "waiting") for run in each.runs)]
        gone = [each for each in asked if not each.has_open_write]
        due = sum(len(each.runs) for each in gone)
        self.require(count == due, intent.run_id, f"it deletes {count} runs, and not {due}")
        self.counts[f"{intent.run_id}: deleted"] += len(gone)
        self.counts[f"{intent.run_id}: kept for an open write"] += len(asked) - len(gone)
        self.conversations = {id: each for id, each in self.conversations.items() if each not in gone}
        self.runs = {id: run for id, run in self.runs.items() if run.conversation not in gone}
        self.calls = {id: call for id, call in self.calls.items() if call.run.conversation not in gone}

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
                call.ended, call.may_enter, call.is_running = None, False, False

    def returned(self, intent, given):
        """The operation gave its client this `Run`."""
        if intent.kind == "erase":
            self.erased(intent, given)
            return
        run = self.run_of(intent)
        if not run or given.id != run.id:
            self.require(False, given.id, f"it is returned to {intent.run_id}, whose message it has not read")
            return
        self.require(run.conversation.name in (None, given.conversation), run.id, "it is in the wrong conversation")
        if run.id != intent.run_id:
            # The next in the queue may have changed the run already.
            self.counts[f"join returns a run: {given.reason or given.status}"] += 1
            is_decided = any(call.decision is not None or call.is_out for call in run.all_calls)
            self.require(
                given.status != "running" or is_decided, run.id, f"it is returned to {intent.run_id} unfinished"
            )
            return
        calls = [(c.id, c.outcome, reader.order_in(c.input)) for c in given.calls]
        seen = given.reason or given.status, calls, [c.id for c in given.pending]
        known = run.shown_status, [(c.id, c.outcome, c.order) for c in run.calls], [c.id for c in run.waiting_calls]
        self.require(seen == known, run.id, f"its client is shown {seen}, and not {known}")
        self.counts["decided, and shown as running"] += run.status != run.shown_status
        for shown, call in zip(given.pending, run.waiting_calls, strict=False):
            values = {"order": call.order, "currency": call.currency_shown}
            self.require(call.is_out or shown.arguments == values, run.id, f"{call} is shown as {shown.arguments}")
            reasons = ("external",) if call.is_out else call.held_for
            is_right = (shown.reasons, shown.reason) == (reasons, reasons[0])
            self.require(is_right, run.id, f"{call} is shown to wait for {shown.reasons}, and not {reasons}")
        has_reasons = any(call.reasons for call in given.calls if call.outcome != "pending")
        self.require(not has_reasons, run.id, "a call that has ended is shown with reasons to wait")
        is_overdue = run.status == "waiting" and any(call.is_overdue(intent.began) for call in run.all_calls)
        self.require(not is_overdue, run.id, "it was touched, and an overdue call still waits")
        if intent.kind == "cancel":
            run.must_stop = True
            self.require(run.owner or not run.is_resumable, run.id, "it was cancelled, and can still go on")
        elif intent.kind in ("start", "resume"):
            self.require(run.shown_status != "running", run.id, "it was returned with work left to do")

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
        self._require_reconciled(intent, run)
        run = run.at_work
        own = {call.id for call in conversation.calls}
        told = [result for result in reader.results_in(messages) if result[0] in own or not conversation.origin.way]
        true = [reader.as_result(shown) for shown in run.heard]
        self.require(_is_left_of(told, true, run), run.id, f"the model is told {told}, and not {true}")
        if run.above:
            self.require(run.status == "running", run.id, "its sub-agent has ended, and sends a request")
            return
        self.require(not conversation.late, run.id, f"the model is not told of {conversation.late}")
        conversation.may_be_late = []
        self.require(not run.messages or run.is_closing, run.id, f"the model is not told of {run.messages}")
        read = [
            name for name in reader.prompts_in(messages) if self.readers.get(name, run).conversation is conversation
        ]
        self.require(_is_left_of(read, run.prompts, run), run.id, f"the model reads {read}, and not {run.prompts}")

    def _require_reconciled(self, intent, run):
        """Before the model hears that a write of this run or the one before is unknown, its destination is asked."""
        for call in [*run.all_calls, *(intent.follows.all_calls if intent.follows else ())]:
            # It may be the lookup that keeps killing.
            if call.tool == RECONCILES and call.outcome == "unknown" and call.given_up_by is not intent:
                said = call.looked_up.get(intent, "nothing, as nobody asked")
                self.require(said is None, run.id, f"{call} stays unknown, and the destination said {said}")
                self.counts["unknown, as the destination is silent"] += 1

    def looked_up(self, call_id, order, key):
        """`reconcile` is asked. An answer that came while the write could still be made might be wrong."""
        call = self.calls[call_id]
        self.note(call.run.id, f"looks up {call}")
        self.require(not (call.is_running or call.may_enter), call.run.id, f"{call} is looked up while it is made")
        is_in_doubt = call.outcome == "unknown" or (call.is_under_way and call.ended in (None, "breaks"))
        self.require(is_in_doubt or call.is_settled, call.run.id, f"{call} is looked up, and was never in doubt")
        self.require(order == call.order and call.key in (None, key), call.run.id, f"{call} is looked up as another")

    def entered(self, call_id, order, currency, key):
        call = self.calls[call_id]
        run = call.run.top
        self.require(run.owner and call.outcome == "pending", run.id, f"{call} runs, and is not open")
        self.require(call.tool not in EXTERNAL, run.id, f"{call} runs here, and is external")
        self.require(order == call.order, run.id, f"{call} runs with the order {order}")
        self.require(call.currency_shown in (None, currency), run.id, f"{call} runs in {currency}, which nobody saw")
        self.require(run.deaths[call] < MOST_DEATHS, run.id, f"{call} keeps killing, and runs again")
        if call.is_write:
            self.require(call.may_enter, run.id, f"{call} runs without a start on record")
            self.require(call.key in (None, key), run.id, f"{call} runs again under another key")
            is_shared = any(other.key == key for other in run.conversation.calls if other is not call)
            self.require(not is_shared, run.id, f"{call} has the key of another call")
            call.may_enter, call.is_running, call.key = False, True, key

    def took_effect(self, call_id):
        self.calls[call_id].effects += 1

    def left(self, call_id, how, found):
        """`how` is "ok", "refuses" for a `ToolError`, or "breaks" for any other exception."""
        call = self.calls[call_id]
        call.ended, call.is_running = how, False
        if found and how == "ok":
            self.counts["orders found"] += 1
            call.found, call.found_at = found, self.counts["orders found"]
            self.note(call.run.id, f"{call} finds {found}")


def _is_left_of(sent, whole, run):
    """Whether `sent` is the `whole`, or after a compaction a part of it, in order."""
    rest = iter(whole)
    return all(each in rest for each in sent) if run.is_compacted else sent == whole
