"""Plays one turn once. The model, the guard and the checks are real, and results and decisions come from the record."""

import copy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from toolbound._core.blocks import is_thinking, is_unsigned, without_thinking
from toolbound._core.commit import Snapshot, changed_tools
from toolbound._core.entries import CallFinished, Started
from toolbound._core.loading import READERS
from toolbound._core.state import State
from toolbound._core.values import Call, Json
from toolbound._runtime.execution import Execution
from toolbound._runtime.memory import MemoryRecorder, MemoryStore
from toolbound._runtime.memory_rates import MemoryRates
from toolbound._runtime.rehearsal.matching import Gap, gap_between
from toolbound._runtime.rehearsal.stand_ins import can_run
from toolbound._runtime.rehearsal.turns import Recorded, StoredTurn
from toolbound._runtime.results import CallResult, finish_call
from toolbound._runtime.run import Run
from toolbound._runtime.runner import Runner, run_tool
from toolbound._runtime.screening import Screen
from toolbound._runtime.settings import Settings
from toolbound._runtime.start import RunOptions, RunRequest
from toolbound._tools.context import Context
from toolbound._tools.executor import Returned
from toolbound._tools.guard import Cleared
from toolbound._tools.spec import Spec

_UNRECORDED = "This tool cannot be used right now, so it has no result for this input."
_NOT_MADE = "Not run: the rehearsal ends here."
# A live read that failed so has no result either.
_OUTAGES = ("timeout", "transient", "exception")


class Wanted(NamedTuple):
    """A write that the candidate asked for, and the recorded one that it is, if any. It may be that one `as_edited`."""

    name: str
    input: Json
    recorded: Recorded | None = None
    gap: Gap = Gap()
    as_edited: bool = False


@dataclass
class Try:
    """What a try has shown.

    Attributes:
        writes: By their calls' ids.
        unrecorded: The names of the reads that had no result.
        was_halted: It ended at a write that is new, or that nobody had decided on.
    """

    run: Run
    writes: list[Wanted]
    unrecorded: list[str]
    was_halted: bool


class Understudy:
    _recorder: MemoryRecorder

    def __init__(self, runner: Runner, agent: Settings, turn: StoredTurn) -> None:
        """`agent` is the stand-in for the runner's."""
        self._runner, self._turn = runner, turn
        self._agent = agent.with_changes(approver=self._decide)
        if agent.context and turn.context is not None:
            # It is a fact of its day, such as the date.
            self._agent = self._agent.with_changes(context=lambda ctx: turn.context)
        self._unused = list(turn.calls)
        self._matched: dict[str, Wanted] = {}
        self._writes: list[str] = []
        self._unrecorded: list[str] = []
        self._was_halted = False

    async def play(self, deps: object) -> Try:
        turn, agent, runner = self._turn, self._agent, self._runner
        history = without_thinking(turn.history, lambda block: is_thinking(block) and not self._stays(block))
        options: RunOptions = {"run_id": turn.run_id, "caller": turn.caller, "untrusted": turn.untrusted}
        options["history"] = history
        if agent.system is None:
            options["system"] = turn.system
        request = RunRequest(agent, turn.prompt, options, runner.quirks, has_deps=deps is not None)
        if agent.screens and not turn.is_screened:
            await request.screened_by(
                Screen(agent.screens, runner.threads, Context(caller=turn.caller, deps=deps))
            ).admit()
        conversation, started = await runner.threads.run(request.opening, None, [])
        memory = MemoryStore(Snapshot(await runner.threads.run(copy.deepcopy, turn.ledger), []))
        recorder = MemoryRecorder(memory, lambda *_: (conversation, self._as_then(started)), turn.parent, MemoryRates())
        self._recorder = recorder
        run = await runner.play(recorder, agent, deps, self._run_tool)
        await self._match_skipped(recorder.state)
        return Try(run, [self._matched[call_id] for call_id in self._writes], self._unrecorded, self._was_halted)

    async def _match_skipped(self, state: State) -> None:
        """A write that waited, and was then skipped behind one that failed, is not missing if it is skipped again."""
        for run, call in state.every_call():
            is_skipped = call.outcome == "not_run" and str(call.reason).startswith("earlier_")
            if is_skipped and call.id not in self._matched and run.settings.facts(call).is_write:
                found = await self._match(call.id, call.name, call.input)
                if not (found.recorded and found.recorded.outcome == "pending"):
                    self._writes.remove(call.id)

    def _stays(self, thinking: Json) -> bool:
        """A signature may cover the prompt and the tools, and only its own model can read the rest."""
        return is_unsigned(thinking) and self._turn.model == self._agent.model

    def _as_then(self, started: Started) -> Started:
        turn = self._turn
        if turn.inherited is None:
            return replace(started, doubts=started.doubts | turn.doubts)
        changed = changed_tools(turn.parent.settings.policy, started.policy) if turn.parent else ()
        inherited = replace(turn.inherited, size=replace(turn.inherited.size, window=None), changed_tools=changed)
        return replace(started, doubts=turn.doubts, footing=inherited)

    async def _decide(self, context: Context, call: Call) -> Any:
        """Let every call through the gate, as it was edited. A denial comes as the call's recorded result."""
        asked = await self._match(call.id, call.name, call.input)
        edit = asked.recorded and not asked.as_edited and asked.recorded.edit
        return edit if edit and call.asked is None and not call.cause else True

    async def _match(self, call_id: str, name: str, given: Json) -> Wanted:
        if call_id not in self._matched:
            tool = self._agent.toolbox.tool_for(self._recorder.state, call_id)
            is_write = bool(tool and tool.facts.of(given).is_write)
            found = await self._runner.threads.run(self._find, tool, name, given, is_write)
            self._matched[call_id] = found
            self._unused = [each for each in self._unused if each is not found.recorded]
            self._writes += [call_id] * is_write
        return self._matched[call_id]

    def _find(self, tool: Spec | None, name: str, given: Json, is_write: bool) -> Wanted:
        """A recorded call answers one call. A read may also take the latest result that the same read has had."""
        turn = self._turn
        if tool and tool.facts.delegates:
            # Its prompt is worded anew each time, so it is known by its place.
            return Wanted(name, given, next((each for each in self._unused if each.name == name), None))
        used = [] if is_write else [each for each in reversed([*turn.earlier, *turn.calls]) if not each.is_write]
        nearest = Wanted(name, given)
        for recorded in (each for each in (*self._unused, *used) if each.name == name):
            for old in [recorded.input] if recorded.edit is None else [recorded.input, recorded.edit]:
                gap = gap_between(tool, recorded, old, given)
                found = Wanted(name, given, recorded, gap, as_edited=old is recorded.edit)
                if gap == Gap():
                    return found
                # To a read, other words are another question.
                if is_write and not gap.values and not nearest.recorded:
                    nearest = found
        return nearest

    async def _run_tool(self, execution: Execution, cleared: Cleared) -> CallResult | None:
        state, tool, call_id = execution.state, cleared.tool, cleared.context.call_id
        given, is_ours = state.calls.inputs[call_id], tool.name not in execution.agent.toolbox.tools
        # The whole of an earlier turn's result is not at hand, so a query of it is a read like any other.
        is_of_earlier = tool.name in READERS and not state.top.find(str(given.get("call_id")))
        if is_ours and not is_of_earlier:
            return await run_tool(execution, cleared)
        recorded = (await self._match(call_id, tool.name, given)).recorded
        if tool.facts.delegates and not (recorded and recorded.outcome in ("denied", "pending")):
            return await run_tool(execution, cleared)
        if recorded and recorded.outcome != "pending":
            return await self._replay(execution, cleared, recorded)
        if not tool.facts.is_write and not recorded:
            if can_run(tool) and not is_ours:
                live = await run_tool(execution, cleared)
                if live and live.entry.reason in _OUTAGES:
                    self._unrecorded.append(tool.name)
                return live
            self._unrecorded.append(tool.name)
            return CallResult(CallFinished(call_id, "not_run", "unrecorded", _UNRECORDED))
        # The writes that would wait beside this one are asked for too.
        for call in state.calls.unanswered:
            if state.settings.facts(call).is_write:
                await self._match(call.id, call.name, call.input)
        self._was_halted = True
        execution.clock.cancel()
        return CallResult(CallFinished(call_id, "not_run", "rehearsal", _NOT_MADE))

    async def _replay(self, execution: Execution, cleared: Cleared, recorded: Recorded) -> CallResult:
        state, call_id, outcome = execution.state, cleared.context.call_id, recorded.outcome
        if outcome != "ok":
            attempts = int(outcome != "denied" or recorded.reason == "permission_denied")
            return CallResult(CallFinished(call_id, outcome, recorded.reason, recorded.result, attempts))
        returned = Returned("ok", None, copy.deepcopy(recorded.result), is_output=True, attempts=1)
        screen = None if self._turn.is_screened else execution.screen_for(cleared.context)
        return CallResult(await finish_call(state, call_id, returned, cleared.tool.rules.max_result_chars, screen))
