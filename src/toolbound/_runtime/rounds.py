"""A run's rounds: each gets a reply from the model, or from a fallback, and records it."""

from dataclasses import replace
from functools import partial
from itertools import dropwhile

from toolbound._clock import Expired
from toolbound._compaction.fitter import FitSettings, Fitter, Outcome
from toolbound._core.blocks import calls_in
from toolbound._core.entries import FellBack, Flaw, Replied
from toolbound._core.events import Progress, Retrying, TextDelta, ThinkingDelta
from toolbound._core.steps import Ask, Obstacle
from toolbound._core.values import Failure
from toolbound._model.fallback import is_outage
from toolbound._model.keep_alive import KeepAliveTransport
from toolbound._model.refused_markers import MarkerTransport
from toolbound._model.request import ModelRequest
from toolbound._model.retry import Model
from toolbound._runtime import log
from toolbound._runtime.builtins import dereferencing, loads_by_reference, retooling
from toolbound._runtime.caller_settings import give_context
from toolbound._runtime.checking import checked, holds_text_back
from toolbound._runtime.execution import Execution
from toolbound._runtime.lost_cache import Setup
from toolbound._runtime.settings import Settings
from toolbound._runtime.streams import EventQueue
from toolbound._tools.output import WrongOutput
from toolbound._tools.toolbox import Toolbox


class Rounds:
    """Runs the rounds of one run. `outputs` holds the typed answer, once there is one."""

    def __init__(self, execution: Execution) -> None:
        self.outputs: list[object] = []
        self._execution, self._state = execution, execution.state
        transport = MarkerTransport(
            KeepAliveTransport(execution.transport, execution.quirks.route),
            execution.quirks.refused_markers,
            partial(log.log_refused_markers, execution.state),
        )
        self._model = Model(
            transport, execution.state, execution.clock, partial(_retrying, execution), execution.call_ids
        )
        self._use(execution.agent)

    def _use(self, agent: Settings) -> None:
        execution, self._agent = self._execution, agent
        self._by_reference = loads_by_reference(execution.client.endpoint, agent.model)
        self._has_looked_at_references = False
        tools = agent.toolbox.offered(self._state.offered, by_reference=self._by_reference)
        fixed = agent.fixed | {"tools": tools} if tools else agent.fixed
        fitting = FitSettings(fixed, agent.compaction, agent.cache, execution.quirks.window(agent.model))
        self._request = ModelRequest(
            fixed,
            execution.state,
            cache=agent.cache,
            stream=execution.events is not None,
            after_gap=_after_gap(agent.toolbox),
        )
        self._setup = Setup.of(fixed)
        summarizing = partial(execution.observers.during, "summary")
        self._fitter = Fitter(
            fitting, self._model, execution.recorder, execution.state, execution.clock, execution.threads, summarizing
        )

    @property
    def thinks_manually(self) -> bool:
        return (self._agent.thinking or {}).get("type") == "enabled"

    async def ask(self, step: Ask) -> Obstacle | None:
        """Record a reply, or a change to the request that the next step then sends."""
        try:
            obstacle = await self._ask(step)
        except Expired as expired:
            return expired.interruption
        if not isinstance(obstacle, Failure):
            return obstacle
        if undone := self._fitter.undoing(obstacle):
            await self._execution.record(undone)
        return await self._fall_back(obstacle)

    async def _ask(self, step: Ask) -> Obstacle | None:
        if failure := await give_context(self._execution):
            return failure
        if not self._has_looked_at_references:
            self._has_looked_at_references = True
            if rewritten := dereferencing(self._state, self._agent.toolbox, by_reference=self._by_reference):
                await self._execution.record(rewritten)
        if retooled := retooling(self._state, self._agent.toolbox, by_reference=self._by_reference):
            await self._execution.record(retooled)
            self._use(self._agent)
        messages, events = self._state.messages(), self._execution.events
        hear = None if not events else partial(_without_text, events) if holds_text_back(self._agent) else events.put
        if outcome := await self._fitter.ahead_of(messages):
            return await self._record_or_return(outcome)
        self._request.prepare(self._state, step.tool_choice, messages)
        with self._execution.observers.during(step):
            reply = await self._model.ask(self._request, hear)
            if isinstance(reply, Replied):
                choice = self._request.varying.get("tool_choice")
                self._execution.quirks.cache_watch.replied(self._state, self._setup, choice, reply)
            obstacle = await self._record_or_return(reply)
        if not isinstance(obstacle, Failure):
            return obstacle
        # The settings were written for the first model. If a fallback rejects one, adapt the request instead of
        # failing.
        if self._state.settings.given_up and (cured := self._agent.cured_of(obstacle)):
            _retrying(self._execution, str(obstacle))
            self._use(cured)
            return None
        return await self._record_or_return(await self._fitter.after(obstacle))

    async def _fall_back(self, failure: Failure) -> Failure | None:
        execution, tried = self._execution, {*self._state.settings.given_up, self._agent.model}
        if not is_outage(failure) or not (model := next((m for m in execution.agent.fallback if m not in tried), None)):
            return failure
        agent = execution.agent.falling_back_to(model)
        await execution.record(FellBack(model, str(failure), execution.quirks.adjustments(agent)))
        self._use(agent)
        return None

    async def _record_or_return(self, outcome: Replied | Outcome) -> Obstacle | None:
        if isinstance(outcome, Failure | str):
            self._execution.observers.obstructed(outcome)
            return outcome
        if isinstance(outcome, Replied):
            outcome = await self._with_typing(self._with_hidden_calls(outcome))
            outcome = await checked(self._execution, self._agent, outcome, self.outputs)
            if (events := self._execution.events) and holds_text_back(self._agent) and outcome.text_for_user:
                events.put(TextDelta(outcome.text_for_user))
        await self._execution.record(outcome)
        return None

    def _with_hidden_calls(self, reply: Replied) -> Replied:
        if not (names := self._agent.toolbox.hidden):
            return reply
        hidden: dict[str, Flaw] = {call["id"]: "hidden" for call in calls_in(reply.content) if call["name"] in names}
        return replace(reply, flaws=reply.flaws | hidden) if hidden else reply

    async def _with_typing(self, reply: Replied) -> Replied:
        """Parse a possible answer as the output type, and record in the reply why that failed, if it did."""
        execution, output = self._execution, self._agent.output
        if output is None or calls_in(reply.content):
            return reply
        try:
            # The type's validators are the application's code, and may block.
            self.outputs = [await execution.clock.within(execution.threads.call(output.parse, reply.content))]
        except Expired as expired:
            return replace(reply, unchecked=expired.interruption)
        except WrongOutput as wrong:
            return replace(reply, mistyped=str(wrong))
        except Exception as error:
            log.log_validator_failure(self._state, error)
            return replace(reply, mistyped="- answer: it could not be checked")
        return reply


def _after_gap(toolbox: Toolbox) -> set[str]:
    """The tools from the first that some callers do not see. `facts` has every tool in order, hidden or not."""
    tools = toolbox.tools
    return set(dropwhile(lambda name: name in tools and not tools[name].rules.visible, toolbox.facts))


def _without_text(events: EventQueue, event: Progress) -> None:
    if not isinstance(event, TextDelta | ThinkingDelta):
        events.put(event)


def _retrying(execution: Execution, cause: str) -> None:
    # Not a method: `Model` keeps this callback, and a reference cycle would keep a finished run until a collection.
    execution.observers.happened(execution.state, Retrying(cause))
