"""The journal's entries, as plain JSON, are claims. It imports nothing of toolbound.

Each is judged at the moment of its commit, by the method named after its kind, and then entered in the ledger.
"""

from dataclasses import replace
from itertools import takewhile

from machine import doubts, reader
from machine.doubts import SURE
from machine.facts import ANSWER, EXTERNAL, HELPER, IDEMPOTENT, READS, WAIT, Call, Conversation, Run
from machine.ledger import MOST_DEATHS, MOST_STARTS

# The outcome of a call, by the status of its sub-agent.
_FATES = {"answered": "ok", "cancelled": "failed", "api_error": "failed"}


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
        names = ("doubt", "approved", "edit", "happened", "content" * (kind == "joined"), "outcome", "status")
        words = (run.above and f"in {run.above}:", kind, call, *map(entry.get, names), entry.get("reason"))
        self.ledger.note(run_id, " ".join(str(word) for word in words if word is not None))
        self.require(top.owner in (None, intent), run_id, "it is changed while another holds it")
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
        conversation = (
            parent.conversation if parent else Conversation(intent.conversation, intent.history, intent.unseen)
        )
        conversation.story += [*intent.origin, *(f"history: {shown or 'an answer'}" for shown in intent.history)]
        run = ledger.runs[intent.run_id] = Run(intent.run_id, conversation, intent)
        if parent:
            run.go_on_from(parent)
        run.told = run.told_here
        self.counts["runs"] += 1
        self.counts["branches"] += parent is not conversation.end
        self.counts["join starts a run, as the other has ended"] += run.id in conversation.messages
        ledger.conversations[conversation.id], conversation.end = conversation, run
        conversation.runs.append(run)
        way = "after=" if intent.after else "conversation="
        conversation.story.append(f"{run.id} started after {parent and parent.id}, by {way}")
        # These are what it has taken from the inbox, after a copy of what a waiting run has said.
        inserted = entry.get("footing", {}).get("inserted", [])
        self._read_results(run, inserted)
        for name in reader.prompts_in(inserted):
            if name in conversation.messages:
                self.counts["message read by a later run"] += 1
                self._read_message(run, name)
        self._read_message(run, run.id)
        self.require(not is_refused, run.id, "it starts out of turn")
        self._require_closed(parent, run)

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
        run.owner, run.status = intent, "running"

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
        }
        self.require(has_cause.get(status), run.id, f"it ends as {status} without cause")
        if status in ("answered", "waiting") and not (run.may_cancel or _is_out(run)):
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
        self.require(is_due and not _follows_unknown(above), run.id, f"{above} starts out of turn")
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
        }
        self.require(has_cause.get(status), run.id, f"its sub-agent ends as {status} without cause")
        run.status = status

    # What the model says and hears

    def _replied(self, intent, run, call, entry):
        self.require(not run.open_calls, run.id, "it has a new reply while a call is open")
        run.replies.append([Call(call_id, tool, order, run, {order}) for call_id, tool, order in intent.reply])
        run.has_news = False
        run.heard += [ANSWER] * run.has_answer
        self.ledger.calls |= {call.id: call for call in run.last_reply}
        self.ledger.note(run.id, f"  {', '.join(map(str, run.last_reply)) or 'an answer'}")
        run.top.deaths.clear()

    def _noted(self, intent, run, call, entry):
        """A note to the model bears on no promise."""

    def _posted(self, intent, entry):
        conversation, name = self.ledger.conversations[intent.conversation], intent.run_id
        conversation.story.append(f"{name} is stored as a message")
        is_new = name not in conversation.messages and name not in self.ledger.readers
        self.require(is_new and intent.if_busy == "join", conversation.end.id, f"{name} is stored without cause")
        conversation.messages.append(name)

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

    def _told(self, intent, run, call, entry):
        self._read_results(run, entry["messages"])

    def _read_results(self, run, messages):
        """One that is not due stays out of the ledger, so the next request is found to have too many."""
        for result in reader.results_in(messages):
            if not (shown := next((each for each in run.conversation.late if reader.as_result(each) == result), None)):
                continue
            self.counts[f"told late: {shown.late}"] += 1
            run.conversation.late.remove(shown)
            run.heard.append(shown)
            reported = self.ledger.calls[shown.id].family if shown.late == "result" else []
            run.knows |= {shown.id, shown, *(call.id for call in reported)}

    # Calls

    def _held(self, intent, run, call, entry):
        allowed = doubts.verdicts(call)
        # Whoever decides sees all of a reply's calls at once, so the twin of a write that waits is a repeat already.
        twins = {other for other in _ahead_of(call) if other.is_same_as(call)}
        call.known_twins = twins | doubts.untold_twins(call)
        if doubts.can_be_doubted(call) and twins:
            allowed.add("repeated_write")
        reason = entry["doubt"]
        self.require(reason in allowed, run.id, f"{call} is held as {reason}, and the ledger says {_say(allowed)}")
        self.require(SURE not in doubts.already_waiting(call), run.id, f"{call} is held, and its twin waits already")
        self.counts[f"held: {reason}"] += 1
        self.counts["held again after an approval"] += call.decision is True
        call.held_for, call.decision, call.until = reason, None, self.ledger.now + WAIT

    def _decided(self, intent, run, call, entry):
        self._require_said(intent, "decide", call, entry["approved"])
        call.decision, call.edit_twins = intent.says_yes, set()
        call.is_edited = intent.edit not in (None, call.order)
        if call.is_edited:
            call.order = intent.edit
            call.orders.add(intent.edit)
            call.edit_twins = doubts.untold_twins(call) | set(_ahead_of(call))
        if call.decision and call.held_for == "earlier_unknown":
            doubts.approve_past(call)

    def _require_said(self, intent, kind, call, says_yes):
        is_said = (intent.kind, intent.call_id, intent.says_yes) == (kind, call.id, says_yes)
        self.require(is_said and self.ledger.is_open_to(intent), call.run.id, f"nobody can {kind} {call} like this")

    def _write_started(self, intent, run, call, entry):
        self._require_cleared(intent, run, call)
        self.require(run.open_calls[0] is call, run.id, f"{call} starts out of order")
        self.require(not _follows_unknown(call), run.id, f"{call} starts after an unknown write of its reply")
        most = MOST_STARTS if call.tool == IDEMPOTENT else 1
        self.require(call.starts < most, run.id, f"{call} starts once too often")
        is_superseded = not call.starts and (run.top.has_news or run.top.messages)
        self.require(not is_superseded, run.id, f"{call} starts, and the user has written since it was asked for")
        self._count_start(call)
        call.starts, call.may_enter, call.approved_past = call.starts + 1, True, False

    def _handed_out(self, intent, run, call, entry):
        self.require(call.tool in EXTERNAL and not call.is_out, run.id, f"{call} is handed out once too often")
        if call.is_write:
            self._write_started(intent, run, call, entry)
        else:
            self._require_cleared(intent, run, call)
        self.counts[f"handed out: a {'write' if call.is_write else 'read'}"] += 1
        call.is_out, call.until = True, self.ledger.now + WAIT

    def _require_cleared(self, intent, run, call):
        allowed = doubts.verdicts(call)
        self.require(None in allowed, run.id, f"{call} starts, and the ledger says {_say(allowed)}")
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
            self.counts[f"approved: {call.held_for}"] += 1
        elif doubts.can_be_doubted(call):
            same_tool = [other for other in call.run.conversation.calls if other.tool == call.tool]
            repeats = {other.outcome for other in same_tool if other.is_same_as(call) and other.starts}
            self.counts["allowed: repeat after an answer"] += "ok" in repeats
            self.counts["allowed: repeat of a failure"] += "failed" in repeats
            self.counts["allowed: unknown was approved past"] += any(other.is_unknown for other in same_tool)

    def _call_finished(self, intent, run, call, entry):
        outcome, reason = entry["outcome"], entry["reason"]
        self.require(call.outcome == "pending", run.id, f"{call} gets a second result")
        for_reason = {
            "expired": {"unknown" if call.starts else "denied"} if call.is_overdue(self.ledger.now) else set(),
            "superseded": {"not_run"} if run.top.has_news and _can_be_superseded(call) else set(),
            "already_waiting": {"denied"} if doubts.already_waiting(call) else set(),
        }
        if "by" in entry:
            self._require_said(intent, "respond", call, outcome == "ok")
            self.counts[f"responded: {outcome}"] += 1
        else:
            allowed = {_FATES.get(call.child.status)} if call.child else for_reason.get(reason)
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
        call.outcome = outcome
        if call.is_shown:
            run.late[call.id] = call.shown(late="result")
            run.conversation.late.append(run.late[call.id])
        elif not run.open_calls:
            run.show_reply()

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
            if call.tool != IDEMPOTENT or call.starts == MOST_STARTS or is_over:
                yield "unknown"
        else:
            if is_closing or (call.tool not in READS and _follows_unknown(call)):
                yield "not_run"
            if is_given_up or (is_closing and call.tool in READS):
                yield "failed"
            if call.decision is False:
                yield "denied"

    def _settled(self, intent, run, call, entry):
        self._require_said(intent, "settle", call, entry["happened"])
        call.outcome, call.is_settled = "ok" if intent.says_yes else "failed", True
        self.counts[f"settled: {call.outcome}"] += 1
        if call.is_shown:
            news = call.shown(late="settlement")
            if run.above:
                # The conversation knows none of a sub-agent's calls, so it hears of this from the sub-agent.
                news = replace(run.above.shown(late="settlement"), outcome="ok", about=call.id)
            call.told_as = run.top.late[call.id] = news
            run.conversation.late.append(news)


def _ahead_of(call):
    return takewhile(lambda other: other is not call, call.run.open_calls)


def _is_out(run):
    return any(call.is_out for call in run.waiting_calls)


def _can_be_superseded(call):
    return not call.is_plain_read and not call.starts and not call.is_out


def _follows_unknown(call):
    finished = [other for other in call.run.last_reply if other.outcome != "pending"]
    return any(each.outcome == "unknown" for other in finished for each in other.family)


def _say(verdicts):
    return " or ".join(sorted(f"hold it as {verdict}" if verdict else "let it run" for verdict in verdicts))
