"""The state machine: what is done next, and which faults it meets. The ledger does all the judging.

To add an operation, give `Clients` a method for it, call that from a rule here, and teach `Claims` its entries.
"""

from collections import Counter
from functools import partial

from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test
from machine import business, helpers, people, upkeep
from machine.clients import Clients
from machine.stage import Ask
from machine.stories import STORIES
from machine.strategies import (
    approved,
    back,
    brief_fault,
    edit,
    fault,
    faults,
    if_busy,
    on,
    prompts,
    scripts,
    sizes,
    stretches,
)
from machine.world import PROCESSES, World


def _pick(items, back):
    return items[-1 - back % len(items)]


class Machine(RuleBasedStateMachine):
    def __init__(self, counts):
        super().__init__()
        self.counts, self.world = counts, World(counts)
        self.ledger, self.clients = self.world.ledger, Clients(self.world)

    def runs(self, *statuses):
        stored = (run for run in self.ledger.runs.values() if run.conversation.journal is not None)
        return [run for run in stored if not statuses or run.status in statuses]

    def unfinished(self):
        return self.runs("running", "waiting", "api_error")

    def waiting_calls(self):
        return [call for run in self.unfinished() for call in run.waiting_calls]

    def unknown_writes(self):
        return [call for run in self.runs() for call in run.all_calls if call.is_unknown]

    @initialize(script=scripts, has_helper=st.sampled_from([True, True, False]))
    def first_run(self, script, has_helper):
        # Without sub-agents the messages more often show every doubt, and then they are trusted to.
        self.world.has_helper = has_helper
        self.clients.ask(0, script)

    @rule(on=on, script=scripts, faults=faults)
    def begin(self, on, script, faults):
        self.clients.ask(on, script, *faults)

    @rule(on=on, back=back, script=scripts, faults=faults, if_busy=if_busy, prompt=prompts)
    def go_on(self, on, back, script, faults, if_busy, prompt):
        conversation = _pick(self.runs(), back).conversation.id
        self.clients.ask(on, script, *faults, conversation=conversation, if_busy=if_busy, **prompt)

    @rule(on=on, back=back, script=scripts, faults=faults)
    def go_on_after(self, on, back, script, faults):
        self.clients.ask(on, script, *faults, after=_pick(self.runs(), back).id)

    @precondition(lambda self: self.runs("answered", "cancelled"))
    @rule(on=on, back=back, script=scripts, faults=faults)
    def branch(self, on, back, script, faults):
        self.clients.ask(on, script, *faults, after=_pick(self.runs("answered", "cancelled"), back).id)

    @rule(on=on, back=back, script=scripts, faults=faults, data=st.data())
    def go_away(self, on, back, script, faults, data):
        people.go_away(self.clients, on, data.draw, _pick([*self.ledger.runs.values()], back), script, *faults)

    @rule(on=on, back=back, size=sizes, json=st.booleans())
    def repeat_every_write(self, on, back, size, json):
        """A wrong doubt shows only when its write is asked for again, which chance alone would seldom do."""
        run = _pick(self.runs(), back)
        writes = {Ask(call.tool, order) for call in run.conversation.calls if call.is_write for order in call.orders}
        for write in sorted(writes):
            self.clients.ask_with_history(on, run.id, [[write]], max_tokens=size, through_json=json)
        end = run.conversation.end
        # Each gets a branch of its own if it can, so that the answer to one does not tell the user of the others.
        place = {"conversation": run.conversation.id} if end.is_resumable else {"after": end.id}
        for write in sorted(writes):
            self.clients.ask(on, [[write]], **place)

    @rule(on=on, back=back, faults=faults)
    def resume(self, on, back, faults):
        self.clients.resume(on, _pick(self.unfinished() or self.runs(), back).id, *faults)

    @precondition(waiting_calls)
    @rule(on=on, back=back, approved=approved, edit=edit, fault=brief_fault, remember=st.booleans())
    def decide_or_respond(self, on, back, approved, edit, fault, remember):
        call = _pick(self.waiting_calls(), back)
        if call.is_out:
            self.clients.respond(on, call, approved, fault)
        else:
            self.clients.decide(on, call, approved, fault, edit=edit, remember=remember)

    @precondition(waiting_calls)
    @rule(on=on, back=back, approved=approved, edit=edit, faults=faults)
    def decide_all_and_resume(self, on, back, approved, edit, faults):
        run = _pick(self.waiting_calls(), back).run
        self.clients.decide_all(on, run.id, approved, edit=edit)
        self.clients.resume(on, run.id, *faults)

    @precondition(unknown_writes)
    @rule(on=on, back=back, happened=st.booleans(), fault=brief_fault)
    def settle(self, on, back, happened, fault):
        self.clients.settle(on, _pick(self.unknown_writes(), back), happened, fault)

    @precondition(waiting_calls)
    @rule(seconds=stretches)
    def let_time_pass(self, seconds):
        self.world.skip(seconds)

    @rule(on=on, back=back, fault=brief_fault)
    def cancel(self, on, back, fault):
        self.clients.cancel(on, _pick(self.unfinished() or self.runs(), back).id, fault)

    @rule(on=on, back=back, fault=brief_fault)
    def set_aside(self, on, back, fault):
        self.clients.set_aside(on, _pick(self.unfinished() or self.runs(), back).id, fault)

    @rule(on=on, back=back, chore=st.sampled_from(["rename", "change a default", "prune", "forget"]))
    def keep_up(self, on, back, chore):
        conversation = _pick(self.runs(), back).conversation
        if chore == "prune":
            self.clients.prune(on)
        elif chore != "forget":
            self.world.deploy(renames=chore == "rename")
        # What becomes of an operation whose conversation is erased under it is not modelled.
        elif conversation.has_open_write or not conversation.is_busy:
            self.clients.forget(on, conversation)
        if not self.runs():
            self.clients.ask(on, [])

    @precondition(lambda self: self.world.paused)
    @rule(back=back, fault=st.none() | fault)
    def proceed(self, back, fault):
        self.world.proceed(_pick(self.world.paused, back), fault)

    @precondition(lambda self: self.world.operations)
    @rule(back=back)
    def kill(self, back):
        self.world.kill(_pick(self.world.operations, back).process)
        self.world.settle()

    @precondition(lambda self: self.world.cancellable)
    @rule(back=back)
    def cancel_task(self, back):
        self.world.cancel_task(_pick(self.world.cancellable, back))

    @precondition(lambda self: self.world.paused)
    @rule(on=on, back=back, script=scripts, faults=faults)
    def join(self, on, back, script, faults):
        conversation = self.ledger.run_of(_pick(self.world.paused, back).intent).conversation.id
        self.clients.ask(on, script, *faults, conversation=conversation, if_busy="join")

    @rule(on=on, story=st.sampled_from(people.STORIES), data=st.data())
    def play_with_people(self, on, story, data):
        story(self.world, self.clients, on, data.draw)

    @precondition(lambda self: self.world.has_helper)
    @rule(on=on, story=st.sampled_from(helpers.STORIES), data=st.data())
    def play_with_a_helper(self, on, story, data):
        story(self.world, self.clients, on, data.draw)

    @rule(on=on, story=st.sampled_from(upkeep.STORIES), data=st.data())
    def play_through_upkeep(self, on, story, data):
        story(self.world, self.clients, on, data.draw)

    @rule(on=on, story=st.sampled_from(business.STORIES), data=st.data())
    def play_by_the_rules(self, on, story, data):
        story(self.world, self.clients, on, data.draw)

    @rule(on=on, story=st.sampled_from(STORIES), data=st.data())
    def play(self, on, story, data):
        story(self.world, self.clients, on, data.draw)

    def teardown(self):
        try:
            if not self.ledger.violations:
                self._answer_every_conversation()
        finally:
            self.world.close()

    def _answer_every_conversation(self):
        """No conversation is stuck: whatever has happened in it, its next message is answered."""
        for each in self.world.operations:
            each.fault = None
        while self.world.paused:
            self.world.proceed(self.world.paused[0])
        for number, conversation in enumerate(dict.fromkeys(run.conversation for run in self.runs())):
            last = self.clients.ask(number % PROCESSES, [], conversation=conversation.id).result
            assert last and last.status == "answered", "\n".join(["It is stuck:", *conversation.story])
            self.counts["conversations answered at the end"] += 1


# A failure tells its conversation, so none is shrunk.
_SETTINGS = settings(
    # Past ten, Hypothesis turns to slight variations of its earlier examples. A new seed finds more.
    max_examples=10,
    stateful_step_count=50,
    phases=[Phase.generate],
    database=None,
    derandomize=False,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


def explore(number):
    """Run the machine from a seed, and count what happened."""
    counts = Counter()
    run_state_machine_as_test(seed(number)(partial(Machine, counts)), settings=_SETTINGS)
    return counts


def play_alone(number, story):
    """Play one story in new worlds, which reaches its rare turns much sooner than the whole machine does."""
    counts = Counter()

    @seed(number)
    @_SETTINGS
    @given(st.data())
    def play(data):
        machine = Machine(counts)
        try:
            story(machine.world, machine.clients, 0, data.draw)
        finally:
            machine.teardown()

    play()
    return counts
