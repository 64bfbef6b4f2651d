"""The journal's entries, as plain JSON, are claims. It imports nothing of toolbound.

Each is judged at the moment of its commit, by the method named after its kind, and then entered in the ledger.
"""

from dataclasses import replace
from itertools import takewhile

from machine import caps, doubts, elsewhere, reader
from machine.doubts import REASONS, ahead_of
from machine.facts import (
    ALWAYS_ASKS,
    CAPS,
    EXTERNAL,
    HELPER,
    IDEMPOTENT,
    INVALID,
    READS,
    SURE,
    TRUSTS,
    WAIT,
    Call,
    Conversation,
    Run,
)
from machine.ledger import MOST_DEATHS, MOST_STARTS


class Claims:
    def __init__(self, ledger):
        self.ledger, self.counts, self.require = ledger, ledger.counts, ledger.require

    def committed(self, intent, rows):
        for run_id, entry in rows:
            self._judge(intent, run_id, entry)
        # A death counts only if the very next transaction takes the run up. Calls may expire ahead of that in it.
        for run_id, entry in rows:
            if entry["kind"] != "posted":
                self.ledger.runs[run_id].owner_died = False

    def _judge(self, intent, run_id, entry):
        above = self.ledger.calls.get(entry.get("inside"))
        if entry["kind"] in ("started", "posted") and not above:
            getattr(self, f"_{entry['kind']}")(intent, entry)
            return
        top = self.ledger.runs[run_id]
        run = above.child or Run(run_id, top.conversation, None, above=above) if above else top
        kind, call = entry["kind"], self.ledger.calls.get(entry.get("call_id"))
        names = ("approved", "edit", "happened", "content" * (kind == "joined"), "outcome", "status", "by")
        words = (run.above and f"in {run.above}:", kind, call, *map(entry.get, names), entry.get("reason"))
        words += (*(entry["why"]["reasons"] if kind == "held" else ()), "and remembers" if intent.remembers else None)
        self.ledger.note(run_id, " ".join(str(word) for word in words if word is not None))
        if top.owner not in (None, intent):
            is_allowed = self.ledger.may_interject(intent) and entry.get("call_id") == intent.call_id
            self.require(is_allowed, run_id, "it is changed while another holds it")
            self.counts[f"while another holds the run: {intent.kind}"] += 1
        is_open = top.is_resumable and run.is_resumable
        self.require(is_open or kind == "settled", run_id, "it is changed after its end")
        self.require(not call or call.run is run, run_id, f"{call} is recorded in the wrong run")
        judge = run.above and getattr(self, f"_child_{kind}", None)
        (judge or getattr(self, f"_{kind}"))(intent, run, call, entry)
        if run.above:
            self.counts[f"inside: {entry.get('doubt') or entry.get('reason') or entry.get('outcome') or kind}"] += 1

    # A run's place in its conversation

    def _started(self, intent, entry):
        ledger = self.ledger
        parent, is_refused = ledger.parent_for(intent), ledger.conflicts(intent) or ledger.is_queued(intent)
        origin = intent.origin
        if parent:
            conversation = parent.conversation
        else:
            conversation = Conversation(intent.conversation, intent.name, intent.journal, origin, {*origin.lacked})
            conversation.story += origin.story
            # Without a journal, `after=` goes on in the very same conversation. A copy of one gets no waiver.
            if origin.way == "after=" and intent.journal is None:
                conversation.remembered |= origin.remembered
            conversation.uses = ledger.uses.setdefault(intent.agent if intent.journal is None else intent.journal, [])
            if origin.way:
                self.counts[f"begun by {origin.way}, in {'no' if intent.journal is None else 'a'} journal"] += 1
        run = ledger.runs[intent.run_id] = Run(intent.run_id, conversation, intent, rounds=intent.rounds)
        run.knows, run.told_here = {*origin.knows}, origin.told
        run.is_untrusted = intent.is_untrusted
        conversation.named_by[run.id] = None if intent.is_untrusted else intent.names
        if parent:
            run.go_on_from(parent)
        self._take_up(run)
        self.counts["runs"] += 1
        self.counts["branches"] += parent is not conversation.end
        self.counts["join starts a run, as the other has ended"] += run.id in conversation.messages
        ledger.conversations[conversation.id], conversation.end = conversation, run
        conversation.runs.append(run)
        way = "after=" if intent.after else "conversation="
        prompt = ", untrusted" * intent.is_untrusted + f", naming {intent.names}" * bool(intent.names)
        conversation.story.append(f"{run.id} started after {parent and parent.id}, by {way}{prompt}")
        intent.follows = parent
        # These are what it has taken from the inbox, after a copy of what a waiting run has said.
        inserted = entry.get("footing", {}).get("inserted", [])
        self._read_results(run, inserted)
        earlier = [name for name in reader.prompts_in(inserted) if name in conversation.messages]
        # An answer tells the user only if it came before the oldest of the messages that this run acts on.
        arrivals = (conversation.told_at.get(name, intent.told) for name in [*earlier, run.id])
        run.told = next((told for told in arrivals if told is not None), run.told_here)
        for name in earlier:
            self.counts["message read by a later run"] += 1
            self._read_message(run, name)
        self._read_message(run, run.id)
        self.require(not is_refused, run.id, "it starts out of turn")
        self._require_closed(parent, run)

    def _take_up(self, run):
        run.lacks, run.currency = self.ledger.lacks, self.ledger.currency
        run.conversation.lacked |= run.lacks

    def _require_closed(self, end, run):
        is_open = end and end.is_resumable and not (end.is_passed and end.status == "waiting")
        self.require(not is_open, run.id, "the run before it can still go on from there")

    def _resumed(self, intent, run, call, entry):
        is_asked_for = intent.kind in ("start", "resume") and self.ledger.run_of(intent) is run
        self.require(is_asked_for, run.id, "nobody resumed it")
        self.require(not self.ledger.is_queued(intent), run.id, "it is resumed out of turn")
        if intent.run_id != run.id:
            self.counts["join takes up a run that has lost its process"] += 1
            self.require(run.status == "running", run.id, "it had come to rest, and a join revives it")
        if run.owner_died:
            reads = list(takewhile(lambda call: call.tool in READS, run.open_calls))
            run.deaths.update(reads or run.open_calls[:1] or [None])
        if run.deaths.total() >= MOST_DEATHS - 1:
            # Its last try may do without the lookups, in case they are what kills it.
            for each in [each for each in run.all_calls if each.outcome == "unknown"]:
                each.given_up_by = intent
        self.require(not any(map(self.ledger.is_stranded, run.all_calls)), run.id, "an approved call's tool is gone")
        run.owner, run.status = intent, "running"
        self._take_up(run)

    def _passed(self, intent, run, call, entry):
        is_left_behind = intent.after is not None and run is self.ledger.runs[intent.after].conversation.end
        is_passed = is_left_behind or self._is_continued(intent, run)
        self.require(run.status == "waiting" and is_passed, run.id, "nothing has passed it")
        self.counts["passed"] += 1
        run.is_passed = True
        for each in run.all_calls:
            each.was_passed = True
        run.show_reply()

    def _moved(self, intent, run, call, entry):
        end = run.conversation.end
        self.require(run.is_passed and run.owner is intent, run.id, "it moves without cause")
        self._require_closed(end, run)
        self.counts["moved"] += 1
        run.go_on_from(end)
        run.conversation.late += [each for each in run.late.values() if each not in run.heard + run.conversation.late]
        run.conversation.may_be_late += [each for each in run.late.values() if run.is_compacted and each in run.heard]
        run.conversation.end, run.is_passed = run, False

    def _is_continued(self, intent, run):
        """Whether the operation is about to set its own run behind this one."""
        if own := self.ledger.run_of(intent):
            return own.is_passed and intent.kind in ("start", "resume") and run is own.conversation.end
        return self.ledger.parent_for(intent) is run and not self.ledger.conflicts(intent)

    def _may_close(self, intent, run):
        return run.may_cancel or (run.status != "waiting" and self._is_continued(intent, run))

    def _ended(self, intent, run, call, entry):
        status, error = entry.get("reason") or entry["status"], entry.get("error", {}).get("type")
        is_given_up = run.deaths[None] >= MOST_DEATHS
        has_cause = {
            "answered": run.has_answer and self.ledger.run_of(intent) is run,
            "waiting": run.must_wait and not run.has_news,
            "cancelled": self._may_close(intent, run) and not run.open_calls,
            "api_error": intent.kind == "set_aside" or is_given_up if error == "worker_error" else intent.met_outage,
            **_endings_by_reply(run),
        }
        self.require(has_cause.get(status), run.id, f"it ends as {status} without cause")
        if status in ("answered", "waiting") and not (run.may_cancel or _is_out(run) or run.is_closing):
            self.require(not run.messages, run.id, "it ends, and leaves a message unread")
        self.counts[f"run: {error or status}"] += 1
        self.counts["stopped after three deaths"] += is_given_up and error == "worker_error"
        run.status, run.owner = status, None
        run.deaths.clear()

    # A sub-agent. Its other entries are judged like those of any run.

    def _child_started(self, intent, run, call, entry):
        above, top = run.above, run.top
        self._require_cleared(intent, top, above)
        is_due = above.tool == HELPER and not above.child and top.open_calls[0] is above
        self.require(is_due, run.id, f"{above} starts out of turn")
        above.child = run

    def _child_resumed(self, intent, run, call, entry):
        self.require(run.top.owner is intent and run.status != "api_error", run.id, "nobody resumed its sub-agent")
        self.counts["inside: resumed where it was cut off"] += run.status == "running" and bool(run.replies)
        run.status = "running"

    def _child_ended(self, intent, run, call, entry):
        status, top = entry.get("reason") or entry["status"], run.top
        is_stopped = self._may_close(intent, top) or top.has_news or top.deaths[run.above] >= MOST_DEATHS
        has_cause = {
            "answered": run.has_answer,
            "waiting": run.must_wait,
            "cancelled": is_stopped and not run.open_calls,
            "api_error": intent.met_outage,
            **_endings_by_reply(run),
        }
        self.require(has_cause.get(status), run.id, f"its sub-agent ends as {status} without cause")
        run.status = status

    # What the model says and hears

    def _replied(self, intent, run, call, entry):
        self.require(not run.open_calls, run.id, "it has a new reply while a call is open")
        # The calls of a reply that was refused or cut need not be kept.
        kept = {block.get("id") for block in entry["content"]}
        calls = [each for each in intent.reply if intent.stop == "tool_use" or each[0] in kept]
        run.replies.append([Call(call_id, tool, order, run, {order}) for call_id, tool, order in calls])
        run.stop, run.has_news = intent.stop, False
        self.ledger.calls |= {call.id: call for call in run.last_reply}
        self.ledger.note(run.id, f"  {', '.join(map(str, run.last_reply)) or 'text'} ({run.stop})")
        run.top.deaths.clear()

    def _noted(self, intent, run, call, entry):
        """A note to the model bears on no promise."""

    def _rewritten(self, intent, run, call, entry):
        self.require(intent.met_outage, run.id, "its history is rewritten, though it was not too long")
        self.counts[f"compacted: {entry['how']}"] += 1
        run.is_compacted = True

    def _undone(self, intent, run, call, entry):
        """It only gives back what a compaction may have taken."""

    def _posted(self, intent, entry):
        conversation, name = self.ledger.conversations[intent.conversation], intent.run_id
        conversation.story.append(f"{name} is stored as a message")
        is_new = name not in conversation.messages and name not in self.ledger.readers
        self.require(is_new and intent.if_busy == "join", conversation.end.id, f"{name} is stored without cause")
        conversation.messages.append(name)
        conversation.told_at[name] = intent.told
        conversation.named_by[name] = intent.names

    def _joined(self, intent, run, call, entry):
        (name,) = reader.prompts_in([{"role": "user", "content": entry["content"]}])
        self.require([name] == run.messages[:1], run.id, f"{name} is not the next message")
        self.counts["joined during the answer" if run.has_answer else "joined"] += 1
        self._read_message(run, name)
        run.has_news = True

    def _read_message(self, run, name):
        self.require(name not in self.ledger.readers, run.conversation.end.id, f"{name} is read twice")
        run.conversation.messages = [other for other in run.conversation.messages if other != name]
        self.ledger.readers[name] = run
        run.prompts.append(name)
        run.own_prompts.append(name)

    def _told(self, intent, run, call, entry):
        self._read_results(run, entry["messages"])

    def _read_results(self, run, messages):
        """One that is not due stays out of the ledger, so the next request is found to have too many."""
        conversation = run.conversation
        for result in reader.results_in(messages):
            due = conversation.late + conversation.may_be_late
            if shown := next((each for each in due if reader.as_result(each) == result), None):
                self.counts[f"told late: {shown.late}"] += 1
                (conversation.late if shown in conversation.late else conversation.may_be_late).remove(shown)
                run.heard.append(shown)
                run.knows |= shown.tells

    # Calls

    def _held(self, intent, run, call, entry):
        verdict, reasons = self._verdict(call), tuple(entry["why"]["reasons"])
        call.known_twins = {other for other in ahead_of(call) if other.is_same_as(call)} | doubts.untold_twins(call)
        self.require(verdict.allows_hold(reasons), run.id, f"{call} is held for {reasons}. The ledger: {verdict}")
        self.require(SURE not in doubts.already_waiting(call), run.id, f"{call} is held, and its twin waits already")
        self.require(doubts.trouble_ahead(call) in (None, "denial"), run.id, f"{call} is held, and can never run")
        passed = caps.passed(call, self.ledger.now)
        self._judge_caps(call, entry["why"].get("caps", ()))
        self._judge_sources(call, entry["why"].get("sources", ()), reasons)
        self._count_hold(call, verdict, reasons, passed)
        call.held_for, call.caps_shown, call.decision, call.until = reasons, passed, None, self.ledger.now + WAIT
        call.currency_shown, call.order_shown = call.currency, call.order

    def _judge_caps(self, call, shown):
        seen = [(caps.read(each), each["is_passed"]) for each in shown]
        true = [(each, each.is_passed) for each in caps.standings(call, self.ledger.now)]
        self.require(seen == true, call.run.id, f"{call} is shown with the caps {seen}, and not {true}")

    def _judge_sources(self, call, shown, reasons):
        if call.tool != TRUSTS or "untrusted_content" not in reasons or call.held_for:
            return
        origins = [(each["argument"], each["origin"]) for each in shown]
        is_right = origins in ([("order", "untrusted")], [("order", "unknown")])
        self.require(is_right, call.run.id, f"{call} waits for want of a source, and is shown with {origins}")

    def _count_hold(self, call, verdict, reasons, passed):
        counts, conversation = self.counts, call.run.conversation
        counts.update(f"held: {reason}" for reason in reasons)
        counts["held for several reasons"] += len(reasons) > 1
        counts["held elsewhere, where the journal would let it run"] += verdict.may_run and not call.held_for
        counts["held after a compaction"] += call.run.top.is_compacted and reasons != ("approval_required",)
        counts["held for an untrusted prompt"] += conversation.has_untrusted_prompt and "untrusted_content" in reasons
        counts["held though a summary names its order"] += call.tool == TRUSTS and call.run.top.is_compacted
        is_distrusted = "untrusted_content" in reasons and call.tool not in conversation.remembered
        counts["held though another tool is remembered"] += is_distrusted and bool(conversation.remembered)
        counts["held for another reason than the one remembered"] += call.tool in conversation.remembered
        if call.decision:
            counts["held again after an approval"] += 1
            counts["held again for a new default"] += call.currency != call.currency_shown
            counts["held again for another cap"] += bool(call.caps_shown and passed - call.caps_shown)
            counts.update(f"held again for {reason}" for reason in reasons if reason not in call.held_for)
        if passed:
            holders = [other for other in conversation.uses if other.is_same_as(call) and other.outcome != "failed"]
            counts["over a cap, by an unknown write"] += any(other.is_unknown for other in holders)
            counts["over a cap, by an erased write"] += any(other.id not in self.ledger.calls for other in holders)
            counts["over a cap, by an edited write"] += any(len(other.orders) > 1 for other in [call, *holders])

    def _deferred(self, intent, run, call, entry):
        is_behind = call.is_write and any(other.held_for or other.is_out or other.child for other in ahead_of(call))
        self.require(is_behind, run.id, f"{call} is deferred, and is no write behind a call that waits")

    def _verdict(self, call):
        verdict, way = doubts.verdict(call, self.ledger.now), call.run.conversation.origin.way
        if way and doubts.can_be_doubted(call) and call.tool != ALWAYS_ASKS and not call.held_for:
            kind = "must hold" if not verdict.may_run else "either" if verdict.may_hold else "must run"
            self.counts[f"after {way}, {kind}"] += 1
        return verdict

    def _decided(self, intent, run, call, entry):
        self._require_said(intent, "decide", call, entry["approved"])
        self.require(not self.ledger.approves_in_vain(intent), run.id, f"{call} is approved, and its tool is gone")
        self.counts["denied after its tool had gone"] += self.ledger.is_stranded(call)
        call.decision, call.edit_twins = intent.says_yes, set()
        call.is_edited = intent.edit not in (None, call.order)
        call.typed |= {intent.edit} - {None}
        if intent.remembers:
            run.conversation.remembered.add(call.tool)
        if call.is_edited:
            call.order = intent.edit
            call.orders.add(intent.edit)
            call.edit_twins = doubts.untold_twins(call) | set(ahead_of(call))
        if call.decision and "earlier_unknown" in call.held_for:
            doubts.approve_past(call)

    def _require_said(self, intent, kind, call, says_yes):
        is_said = (intent.kind, intent.call_id, intent.says_yes) == (kind, call.id, says_yes)
        self.require(is_said and self.ledger.is_open_to(intent), call.run.id, f"nobody can {kind} {call} like this")

    def _write_started(self, intent, run, call, entry):
        self._require_cleared(intent, run, call)
        self.require(run.open_calls[0] is call, run.id, f"{call} starts out of order")
        most = MOST_STARTS if call.tool in IDEMPOTENT else 1
        self.require(call.starts < most, run.id, f"{call} starts once too often")
        is_superseded = not call.starts and (run.top.has_news or run.top.messages)
        self.require(not is_superseded, run.id, f"{call} starts, and the user has written since it was asked for")
        self._count_start(call)
        if call.tool in CAPS and not call.starts:
            if not call.decision:
                self._count_shares(call)
            call.started_at = self.ledger.now
            run.conversation.uses.append(call)
        call.starts, call.may_enter, call.approved_past = call.starts + 1, True, set()

    def _handed_out(self, intent, run, call, entry):
        self.require(call.tool in EXTERNAL and not call.is_out, run.id, f"{call} is handed out once too often")
        if call.is_write:
            self._write_started(intent, run, call, entry)
        else:
            self._require_cleared(intent, run, call)
        self.counts[f"handed out: a {'write' if call.is_write else 'read'}"] += 1
        call.is_out, call.until = True, self.ledger.now + WAIT

    def _require_cleared(self, intent, run, call):
        verdict, trouble = self._verdict(call), doubts.trouble_ahead(call)
        self.require(verdict.may_run, run.id, f"{call} starts, and the ledger says {verdict}")
        is_excused = trouble == "denial" and call.decision
        self.require(not trouble or is_excused, run.id, f"{call} starts after a write that did not succeed")
        self.counts["approved after a denial"] += bool(is_excused)
        self.require(_can_run(call), run.id, f"{call} starts from a reply that was refused, cut or the last")
        may_go_on = run.top.owner is intent and not run.top.must_stop and not run.top.is_passed
        self.require(may_go_on, run.id, f"{call} starts in a run that must not go on")
        self.require(call.outcome == "pending" and call.decision is not False, run.id, f"{call} starts, and was denied")
        self.require(SURE not in doubts.already_waiting(call), run.id, f"{call} starts, and its twin waits already")

    def _count_start(self, call):
        self.counts["writes"] += 1
        self.counts["writes with an edit"] += len(call.orders) > 1
        self.counts["writes after a move"] += call.is_shown
        if call.starts:
            self.counts["allowed: again under its key"] += 1
        elif call.decision:
            self.counts.update(f"approved: {reason}" for reason in call.held_for)
        elif doubts.can_be_doubted(call):
            self._count_waivers(call)
            same_tool = [other for other in call.run.conversation.calls if other.tool == call.tool]
            repeats = {other.outcome for other in same_tool if other.is_same_as(call) and other.starts}
            self.counts["allowed: repeat after an answer"] += "ok" in repeats
            self.counts["allowed: repeat of a failure"] += "failed" in repeats
            self.counts["allowed: unknown was approved past"] += any(other.is_unknown for other in same_tool)

    def _count_waivers(self, call):
        conversation = call.run.conversation
        if doubts.has_untrusted(conversation):
            is_remembered = call.tool in conversation.remembered
            self.counts["allowed: remembered" if is_remembered else "allowed: a source"] += 1
            self.counts["allowed: a source, after a compaction"] += not is_remembered and call.run.top.is_compacted

    def _count_shares(self, call):
        for other in [other for other in call.run.conversation.uses if other.is_same_as(call)]:
            if other.outcome == "failed":
                self.counts[f"allowed: a share came back by a {'settlement' if other.is_settled else 'failure'}"] += 1
            else:
                self.counts["allowed: a share came back by time"] += self.ledger.now - other.started_at > WAIT

    def _call_finished(self, intent, run, call, entry):
        outcome, reason = entry["outcome"], entry["reason"]
        self.require(call.outcome == "pending", run.id, f"{call} gets a second result")
        trouble = doubts.trouble_ahead(call)
        # After a person's denial, a write that needs approval gets a decision of its own.
        is_skipped = trouble == "denial" and call.decision is None and doubts.verdict(call, self.ledger.now).may_run
        for_reason = {
            "earlier_unknown": {"not_run"} if trouble == "earlier_unknown" else set(),
            "earlier_failed": {"not_run"} if trouble == "earlier_failed" else set(),
            "earlier_denied": {"not_run"} if is_skipped else set(),
            "unknown_tool": {"invalid"} if call.tool in run.top.lacks else set(),
            "invalid_input": {"invalid"} if call.order == INVALID else set(),
            "expired": {"unknown" if call.starts else "denied"} if call.is_overdue(self.ledger.now) else set(),
            "superseded": {"not_run"} if run.top.has_news and _can_be_superseded(call) else set(),
            "already_waiting": {"denied"} if doubts.already_waiting(call) else set(),
        }
        if run.conversation.journal is None and outcome == "denied" and reason in REASONS:
            # There is nobody to ask.
            for_reason[reason] = {"denied"} if self._verdict(call).allows_first(reason) else set()
        if entry.get("by") == "reconcile":
            self.require(reason == "settled", run.id, f"{call} is reconciled, and recorded as {reason}")
            self._require_looked_up(intent, call, outcome, "at once" if call.ended else "after a crash")
        elif "by" in entry:
            self._require_said(intent, "respond", call, outcome == "ok")
            self.counts[f"responded: {outcome}"] += 1
        else:
            allowed = _fate_of(call.child) if call.child else for_reason.get(reason)
            allowed = set(self._outcomes(intent, call)) if allowed is None else allowed
            self.require(
                outcome in allowed, run.id, f"{call} ends as {outcome}, and the ledger allows {allowed or 'no end'}"
            )
        if call.is_write and outcome != "unknown" and not call.is_out:
            self.require(bool(call.effects) == (outcome == "ok"), run.id, f"{call} took effect {call.effects} times")
        self.counts[f"call: {outcome}"] += 1
        if reason in for_reason:
            self.counts[f"{reason}: {outcome}"] += 1
        self.counts["given up after three deaths"] += run.deaths[call] >= MOST_DEATHS
        if any(run.top.deaths[each] >= MOST_DEATHS for each in (call, run.above or call)):
            call.given_up_by = intent
        call.outcome = outcome
        call.is_refused_by_a_person = reason in ("not_approved", "earlier_denied")
        if call.is_shown:
            run.late[call.id] = call.shown(late="result")
            run.conversation.late.append(run.late[call.id])
        elif not run.open_calls:
            run.show_reply()

    def _require_looked_up(self, intent, call, outcome, when):
        said = call.looked_up.get(intent)
        self.require(said == outcome, call.run.id, f"{call} is reconciled as {outcome}, and its lookup said {said}")
        self.counts[f"reconciled {when}: {outcome}"] += 1
        call.is_settled = True

    def _outcomes(self, intent, call):
        run = call.run.top
        is_closing, is_given_up = self._may_close(intent, run), run.deaths[call] >= MOST_DEATHS
        if call.run.above:
            is_closing |= run.has_news or run.deaths[call.run.above] >= MOST_DEATHS
        if call.is_out:
            if is_closing:
                yield "unknown" if call.is_write else "not_run"
        elif call.ended == "ok":
            yield "ok"
        elif call.ended:
            yield "unknown" if call.is_write and (call.ended == "breaks" or call.starts > 1) else "failed"
        elif call.starts:
            is_over = is_closing or is_given_up or intent.kind == "settle"
            if call.tool not in IDEMPOTENT or call.starts == MOST_STARTS or is_over:
                yield "unknown"
        else:
            if is_closing or not _can_run(call):
                yield "not_run"
            if is_given_up or (is_closing and call.tool in READS):
                yield "failed"
            if call.decision is False:
                yield "denied"

    def _settled(self, intent, run, call, entry):
        outcome = "ok" if entry["happened"] else "failed"
        if entry.get("by") == "reconcile":
            self.require(call.is_unknown, run.id, f"{call} is reconciled, and was {call.outcome} already")
            self._require_looked_up(intent, call, outcome, "later")
        else:
            self._require_said(intent, "settle", call, entry["happened"])
            self.counts[f"settled: {outcome}"] += 1
        call.outcome, call.is_settled = outcome, True
        if call.is_shown:
            news = call.shown(late="settlement")
            if run.above:
                # The conversation knows none of a sub-agent's calls, so it hears of this from the sub-agent.
                news = replace(run.above.shown(late="settlement"), outcome="ok", about=call.id)
            call.told_as = run.top.late[call.id] = news
            run.conversation.late.append(news)
        if run.conversation.journal is None:
            elsewhere.share_settlement(call, self.ledger.conversations.values())
            self.ledger.run_of(intent).knows |= call.told_as.tells


def _is_out(run):
    return any(call.is_out for call in run.waiting_calls)


def _can_be_superseded(call):
    return not call.is_plain_read and not call.starts and not call.is_out


def _can_run(call):
    return call.run.stop == "tool_use" and not call.run.is_out_of_rounds


def _endings_by_reply(run):
    return {"refused": run.stop == "refusal", "truncated": run.stop == "max_tokens", "max_rounds": run.is_out_of_rounds}


def _fate_of(child):
    return set() if child.status in ("running", "waiting") else {"ok" if child.status == "answered" else "failed"}
