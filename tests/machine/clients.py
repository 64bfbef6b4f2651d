"""What clients ask of the agents. Each method states its intent for the ledger, and makes one call of the API.

`on` is the number of the process that gets the request.
"""

import json
from dataclasses import replace

from machine.facts import Intent
from machine.reader import prompt_named

from toolbound import history


class Clients:
    def __init__(self, world):
        self._world, self._ledger = world, world.ledger

    def ask(self, on, script, *faults, messages=(), source=None, **place):
        """Start a run, in which the model follows `script`. `place` is `after`, or `conversation` and `if_busy`.

        `source` has what the intent says of where `messages` come from.

        The request meets the first fault. If its process dies, the client repeats it, and meets the next.
        """
        number = len(self._world.scripts)
        place = place or {"conversation": f"chat_{number}"}
        intent = Intent("start", f"run_{number}", **(source or {}), **place)
        self._world.scripts[intent.run_id] = script

        def call(process):
            return process.agent.run(prompt_named(intent.run_id), run_id=intent.run_id, history=messages, **place)

        return self._persist(on, intent, call, faults)

    def ask_with_history(self, on, run_id, script, *faults, max_tokens, through_json):
        """Start a conversation from the trimmed messages of a run."""
        whole = self.look(on, run_id).result.messages
        messages = history.trim(whole, max_tokens=max_tokens)
        if through_json:
            messages = json.loads(json.dumps(messages))
        transcript = self._ledger.history_of(run_id, messages if through_json else whole)
        origin = [*self._ledger.runs[run_id].conversation.story, f"A new conversation has the messages of {run_id}"]
        source = {"history": transcript, "unseen": self._ledger.unseen_in(run_id, transcript), "origin": origin}
        return self.ask(on, script, *faults, messages=messages, source=source)

    def resume(self, on, run_id, *faults):
        return self._persist(on, Intent("resume", run_id), lambda process: process.agent.resume(run_id), faults)

    def decide(self, on, call, approved=True, fault=None, *, edit=None):
        def decide(process):
            if not approved:
                return process.agent.deny(call.run.id, call.id, by="ops")
            return process.agent.approve(call.run.id, call.id, by="ops", input=edit and {"order": edit})

        return self._world.perform(on, _about(call, "decide", approved, edit if approved else None), decide, fault)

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
        return self._world.perform(on, Intent("look", run_id), lambda process: process.agent.get(run_id))

    def cancel(self, on, run_id, fault=None):
        self._ledger.cancelling(run_id)
        return self._world.perform(on, Intent("cancel", run_id), lambda process: process.agent.cancel(run_id), fault)

    def set_aside(self, on, run_id, fault=None):
        """What a service's worker does with a run for which it cannot get `deps`."""
        return self._world.perform(on, Intent("set_aside", run_id), lambda at: at.store.set_aside(run_id), fault)

    def _persist(self, on, intent, call, faults):
        for fault in faults or [None]:
            last = self._world.perform(on, replace(intent), call, fault)
            if last.process.is_alive:
                break
        return last


def _about(call, kind, says_yes, edit=None):
    return Intent(kind, call.run.id, call_id=call.id, says_yes=says_yes, edit=edit)
