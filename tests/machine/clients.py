"""What clients ask of the agents. Each method states its intent for the ledger, and makes one call of the API.

`on` is the number of the process that gets the request.
"""

import json
import time
from dataclasses import replace

from machine.elsewhere import origin_of
from machine.facts import Intent
from machine.reader import prompt_named
from machine.stage import API_FAULTS, LIMITS

from toolbound import history


class Clients:
    def __init__(self, world):
        self._world, self._ledger = world, world.ledger
        # The `Run` of each run that has no journal, by its id.
        self._kept = {}

    def ask(self, on, script, *faults, rounds=None, names=None, is_untrusted=False, **place):
        """Start a run, in which the model follows `script`. `place` is `after`, or `conversation` and `if_busy`.

        The request meets the first fault. If its process dies, the client repeats it, and meets the next.
        """
        fields = {"rounds": rounds, "names": names, "is_untrusted": is_untrusted}
        if not place:
            return self._begin(on, script, faults, **fields)
        intent = Intent("start", self._new_id("run"), **fields, **place)
        if is_untrusted and intent.if_busy == "join":
            # An outsider's message never joins a run.
            intent.if_busy = "queue"
        parent = self._ledger.parent_for(intent)
        intent.journal = parent.conversation.journal
        if intent.conversation:
            place["conversation"] = parent.conversation.name
        return self._start(on, script, faults, intent, place)

    def ask_with_history(self, on, run_id, script, *faults, max_tokens=None, through_json, has_journal=True):
        """Start a conversation from the messages of a run, which are trimmed to `max_tokens`."""
        messages = self._given(on, run_id).messages
        if max_tokens is not None:
            messages = history.trim(messages, max_tokens=max_tokens)
        if through_json:
            messages = json.loads(json.dumps(messages))
        origin = origin_of(self._ledger.runs[run_id], "history=", is_copy=through_json)
        return self._begin(on, script, faults, {"history": messages}, origin=origin, journal=0 if has_journal else None)

    def ask_elsewhere(self, on, run_id, script, *faults, has_journal):
        """Pass a run that has ended as `after=` to an agent that has no journal, or one that does not know it."""
        given, run = self._given(on, run_id), self._ledger.runs[run_id]
        known_to = {each.journal for each in self._ledger.conversations.values() if each.name == given.conversation}
        journal = next((number for number in (0, 1) if has_journal and number not in known_to), None)
        place = {"journal": journal, "name": given.conversation, "conversation": self._new_id("chat")}
        intent = Intent("start", self._new_id("run"), origin=origin_of(run, "after="), **place)
        return self._start(on, script, faults, intent, {"after": given})

    def _new_id(self, kind):
        return f"{kind}_{len(self._world.scripts)}"

    def _given(self, on, run_id):
        return self._kept.get(run_id) or self.look(on, run_id).result

    def _begin(self, on, script, faults, options=(), **fields):
        intent = Intent("start", self._new_id("run"), self._new_id("chat"), **fields)
        intent.name = None if intent.journal is None else intent.conversation
        return self._start(on, script, faults, intent, {**dict(options), "conversation": intent.name})

    def _start(self, on, script, faults, intent, options):
        self._world.scripts[intent.run_id] = script
        if intent.rounds:
            options["limits"] = replace(LIMITS, rounds=intent.rounds, wrap_up=True)

        def call(process):
            prompt = prompt_named(intent.run_id, intent.names)
            return process.agent.run(prompt, run_id=intent.run_id, untrusted=intent.is_untrusted, **options)

        if intent.journal is not None:
            return self._persist(on, intent, call, faults)
        # Nothing of such a run outlives its process, so only the API fails it.
        last = self._persist(on, intent, call, [each for each in faults if each and each.action in API_FAULTS])
        self._kept[intent.run_id] = last.result
        return last

    def resume(self, on, run_id, *faults):
        return self._persist(on, self._on("resume", run_id), lambda process: process.agent.resume(run_id), faults)

    def decide(self, on, call, approved=True, fault=None, *, edit=None, remember=False):
        # An edit that only spells the input anew is not modelled.
        edit = None if self._world.asked[call.id].is_respelled and edit == call.order else edit

        def decide(process):
            if not approved:
                return process.agent.deny(call.run.id, call.id, by="ops")
            return process.agent.approve(
                call.run.id, call.id, by="ops", input=edit and {"order": edit}, remember=remember
            )

        intent = _about(call, "decide", approved, edit if approved else None)
        intent.remembers = approved and remember
        return self._world.perform(on, intent, decide, fault)

    def decide_all(self, on, run_id, says_yes=True, *, edit=None):
        """Give each of the run's calls what it waits for: a decision, or its result."""
        for call in [call for call in self._ledger.runs[run_id].all_calls if call.outcome == "pending"]:
            if call.is_out:
                self.respond(on, call, says_yes)
            elif call.held_for:
                self.decide(on, call, says_yes, edit=edit)

    def respond(self, on, call, is_ok=True, fault=None):
        def respond(process):
            return process.agent.respond(call.run.id, call.id, "Seen to.", by="browser", is_error=not is_ok)

        return self._world.perform(on, _about(call, "respond", is_ok), respond, fault)

    def settle(self, on, call, happened, fault=None):
        def settle(process):
            return process.agent.settle(call.run.id, call.id, happened=happened, by="ops")

        return self._world.perform(on, _about(call, "settle", happened), settle, fault)

    def look(self, on, run_id):
        return self._world.perform(on, self._on("look", run_id), lambda process: process.agent.get(run_id))

    def cancel(self, on, run_id, fault=None):
        self._ledger.cancelling(run_id)
        return self._world.perform(on, self._on("cancel", run_id), lambda process: process.agent.cancel(run_id), fault)

    def set_aside(self, on, run_id, fault=None):
        """What a service's worker does with a run for which it cannot get `deps`."""
        return self._world.perform(on, self._on("set_aside", run_id), lambda at: at.insides.set_aside(run_id), fault)

    def prune(self, on):
        return self._world.perform(on, Intent("erase", "prune"), lambda at: at.insides.prune(time.time() + 1))

    def forget(self, on, conversation):
        intent = Intent("erase", "forget", conversation.id, journal=conversation.journal)
        return self._world.perform(on, intent, lambda process: process.agent.forget(conversation=conversation.name))

    def _on(self, kind, run_id):
        return Intent(kind, run_id, journal=self._ledger.runs[run_id].conversation.journal)

    def _persist(self, on, intent, call, faults):
        for fault in faults or [None]:
            last = self._world.perform(on, replace(intent), call, fault)
            if last.process.is_alive:
                break
        return last


def _about(call, kind, says_yes, edit=None):
    return Intent(
        kind, call.run.id, journal=call.run.conversation.journal, call_id=call.id, says_yes=says_yes, edit=edit
    )
