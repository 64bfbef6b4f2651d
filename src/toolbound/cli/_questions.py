"""What a run asks of the person at the terminal: approvals, answers to tools, and the results of external tools."""

import time
from functools import partial
from typing import Literal

from toolbound._audit.lines import REMEMBERED
from toolbound._audit.masking import for_approver, masked
from toolbound._audit.questions import require_same_question, times_asked
from toolbound._clock import Expired
from toolbound._core.errors import DefinitionError, RunConflict
from toolbound._core.text import printable_json
from toolbound._core.values import Call, Json
from toolbound._runtime import Decisions, Runner, Store
from toolbound._tools.context import Context
from toolbound._tools.toolbox import Toolbox
from toolbound._tools.validation import InvalidInput
from toolbound.cli._form import fill_in
from toolbound.cli._given import edited_input
from toolbound.cli._keyboard import Keyboard, interruptible, yes_or_no
from toolbound.cli._next_steps import before_deciding
from toolbound.cli._watching import Watcher, mark_of

_NO_RESULT = "Nobody gave a result."


class Questions:
    """Each question blocks the event loop, so that Ctrl-C reaches `input`.

    `can_wait` says that the journal outlasts this process, so that someone else may answer later.
    """

    def __init__(self, watcher: Watcher, keyboard: Keyboard, toolbox: Toolbox, *, can_wait: bool) -> None:
        self._watcher, self._keyboard, self._toolbox, self._can_wait = watcher, keyboard, toolbox, can_wait

    async def approve(self, context: Context, call: Call) -> bool | Json | Literal["remember"]:
        wait, asked = self._watcher.state.started.limits.wait, time.monotonic()
        with interruptible(self._watcher.task):
            self._show(call)
            decision = self._decision(call)
        # The loop's own timer cannot fire while the question blocks it.
        if wait and time.monotonic() - asked > wait:
            raise Expired("timeout")
        return decision

    def _decision(self, call: Call) -> bool | Json | Literal["remember"]:
        can_remember = "untrusted_content" in call.reasons
        if can_remember:
            self._watcher.say((f"  With r, it runs, and {REMEMBERED}.", "dim"))
        while (answer := self._keyboard.confirm("  Run it?", can_remember=can_remember)) == "edit":
            if (edit := self._edit(call)) is not None:
                return edit if edit != call.input else True
        return "remember" if answer == "remember" else answer == "yes"

    def _edit(self, call: Call) -> Json | None:
        while text := self._keyboard.line("  Run it with this whole input, as JSON (Enter goes back): "):
            try:
                edit = edited_input(text, call.input, for_approver(self._watcher.state, call).input)
                if tool := self._toolbox.tool_for(self._watcher.state, call.id):
                    tool.validate(edit)
                if edit or not call.input:
                    return edit
                # An approver that returns an empty dict denies the call.
                problem = "An empty input cannot be given here."
            except (DefinitionError, InvalidInput) as error:
                problem = str(error)
            self._complain(problem)
        return None

    async def give_results(self, runner: Runner) -> None:
        """Ask for each result or answer that a call waits for, and go on with the run until none is left to ask for."""
        watcher, asked = self._watcher, set[tuple[str, int]]()

        def wait_of(call: Call) -> tuple[str, int]:
            return call.id, times_asked(watcher.state, call.id)

        try:
            while calls := [c for c in watcher.state.pending if c.reason == "external" and wait_of(c) not in asked]:
                for call in calls:
                    asked.add(wait_of(call))
                    try:
                        await (self._answer if call.question else self._give_result)(runner.store, call)
                    except RunConflict as conflict:
                        # It has expired, or someone else was quicker.
                        watcher.say((f"  {conflict}", "yellow"))
                await watcher.follow(partial(runner.start_resuming, watcher.state.id, None, None))
        except KeyboardInterrupt:
            if not self._can_wait:
                await runner.store.cancel(watcher.state.id)
            watcher.ends_as(await runner.store.get(watcher.state.id))
            raise

    async def _give_result(self, store: Store, call: Call) -> None:
        with interruptible(self._watcher.task):
            self._show(call)
            self._watcher.say("  This tool's result comes from you.")
            result = self._keyboard.line(
                f"  Result (Enter {'leaves it waiting' if self._can_wait else 'gives none'}): "
            )
        if not result and self._can_wait:
            return
        run_id = self._watcher.state.id
        await Decisions(store).respond(run_id, call.id, result or _NO_RESULT, by="terminal", is_error=not result)

    async def _answer(self, store: Store, call: Call) -> None:
        state, say = self._watcher.state, self._watcher.say
        question, seen = masked(state, call).question, times_asked(state, call.id)
        assert question
        self._show(call)
        say("  ", (call.name, "bold"), " asks:")
        for line in question["message"].splitlines():
            say(f"  │ {line}")
        if question["url"]:
            say(f"  It asks you to visit this address. Check whose it is first: {question['url']}")
        while True:
            with interruptible(self._watcher.task):
                agrees = self._agrees(question)
                answer = fill_in(question["schema"] or {}, self._keyboard, say) if agrees else None
            if agrees is None and self._can_wait:
                return
            require_same_question(await store.get(state.id), call.id, seen)
            try:
                await Decisions(store).respond(state.id, call.id, answer, by="terminal", is_error=not agrees)
                return
            except DefinitionError as error:
                self._complain(str(error))

    def _agrees(self, question: Json) -> bool | None:
        """None if the person says nothing."""
        asking = "Answer it?" if question["schema"] else "Have you done it?" if question["url"] else "Do you agree?"
        choices = "y, n declines, Enter leaves it waiting" if self._can_wait else "y/N"
        while typed := self._keyboard.line(f"  {asking} [{choices}] "):
            if (said := yes_or_no(typed)) is not None:
                return said
        return None

    def _complain(self, problem: str) -> None:
        for line in problem.split("\n"):
            self._watcher.say((f"  {line}", "red"))

    def _show(self, call: Call) -> None:
        shown = printable_json(for_approver(self._watcher.state, call).input)
        self._watcher.say(mark_of(call), (call.name, "bold"), " ", shown)
        for line in before_deciding(self._watcher.state, call):
            self._watcher.say(line)
