"""An agent as another's tool, and its run inside the other's."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from toolbound._clock import Clock
from toolbound._core import wording
from toolbound._core.entries import CallFinished
from toolbound._core.errors import DefinitionError, PermissionDenied
from toolbound._core.events import Progress, ToolProgress, ToolStarted
from toolbound._core.reports import outcome_of, report_of
from toolbound._core.state import State
from toolbound._core.sub_agents import starting, within
from toolbound._core.text import text_of
from toolbound._model.clients import as_client
from toolbound._runtime.execution import Execution, connect
from toolbound._runtime.loop import drive
from toolbound._runtime.observers import Observer, Observers
from toolbound._runtime.quirks import ModelQuirks
from toolbound._runtime.results import CallResult, finish_call
from toolbound._runtime.screening import Screen
from toolbound._runtime.settings import Settings
from toolbound._runtime.start import RunOptions, RunRequest, resuming
from toolbound._tools.executor import Returned
from toolbound._tools.guard import Cleared
from toolbound._tools.output import Output, WrongOutput
from toolbound._tools.spec import Spec, SubAgentOptions, ToolOptions
from toolbound.history._findings import InvalidHistory

_PROMPT = "The whole task. The agent sees nothing of this conversation, so give it all that it needs to know."
_REFUSED = "the sub-agent did not accept this prompt"
_SCHEMA = {
    "type": "object",
    "properties": {"prompt": {"type": "string", "description": _PROMPT}},
    "required": ["prompt"],
    "additionalProperties": False,
}


def _called_directly(prompt: object) -> None:
    raise DefinitionError("A sub-agent works only inside a run. To ask it yourself, use its agent's `run`.")


class SubAgent(Spec):
    def __init__(self, agent: Settings, quirks: ModelQuirks, log: Observer, options: Mapping[str, Any]) -> None:
        for option in options.keys() & ToolOptions.__optional_keys__ - SubAgentOptions.__optional_keys__ - {
            "name",
            "description",
        }:
            raise DefinitionError(f"Tool `{options['name']}`: a sub-agent has no `{option}`. Give it to its tools.")
        self.quirks, self.log, self.inner = quirks, log, agent.toolbox.tools
        only_reads = agent.read_only or all(facts.effect == "read" for facts in agent.toolbox.facts.values())
        effect = "read" if agent.read_only else options.get("effect") or ("read" if only_reads else "write")
        super().__init__(
            _called_directly, {"name": options["name"], "input_schema": _SCHEMA}, {**options, "effect": effect}
        )
        self.facts = replace(self.facts, delegates=True)
        seconds = min(agent.limits.seconds, options.get("timeout", agent.limits.seconds))
        self.agent = agent.with_changes(limits=replace(agent.limits, seconds=seconds))

    def settings_under(self, above: Settings, state: State) -> Settings:
        """The sub-agent's settings inside a parent run. They allow no more than the parent's do."""
        own = self.agent
        return own.with_changes(
            limits=within(own.limits, state.started.limits),
            read_only=self.facts.effect == "read" or state.settings.policy.read_only,
            client=own.client or above.client,
            prices=own.prices.ahead_of(above.prices),
            approver=above.approver,
            journal=above.journal,
            screens=own.screens + above.screens,
        )


async def run_sub_agent(above: Execution, cleared: Cleared) -> CallResult | None:
    """Start the sub-agent of a call, or go on with it where it was left. Returns None if it waits or is suspended."""
    tool, state, call_id = cleared.tool, above.state, cleared.context.call_id
    assert isinstance(tool, SubAgent)
    agent, began = tool.settings_under(above.agent, state), time.monotonic()
    if not (child := state.sub_agent_of(call_id)):
        options: RunOptions = {"caller": state.settings.caller, "run_id": state.id}
        try:
            new = RunRequest(agent, cleared.arguments.sent["prompt"], options, tool.quirks, has_deps=False)
            # The agents above have screened all that their models wrote this prompt from.
            if tool.agent.screens:
                await new.screened_by(Screen(tool.agent.screens, above.threads, cleared.context)).admit()
            await above.record(starting(call_id, new.opening(None, [])[1]))
        except (PermissionDenied, DefinitionError) as error:
            return CallResult(CallFinished(call_id, "denied", "permission_denied", wording.denied(_REFUSED)), error)
        except InvalidHistory as error:
            return CallResult(CallFinished(call_id, "invalid", "invalid_input", str(error)))
        child = state.children[call_id]
    elif child.ended.status != "stopped" and (entry := resuming(agent, state.settings.caller, tool.quirks, child)):
        await above.record(child.wrapped(entry))
    if child.ended.status == "running":
        await drive(_execution_below(above, child, agent, tool))
    if child.ended.status in ("running", "waiting"):
        return None
    words = Returned("ok", None, _last_words(child, agent.output), is_output=True)
    answer = await finish_call(state, call_id, words, tool.rules.max_result_chars, above.screen_for(cleared.context))
    result = replace(outcome_of(child, text_of(answer.result)), seconds=time.monotonic() - began)
    return CallResult(replace(result, cut=answer.cut, secrets=answer.secrets) if result.outcome == "ok" else result)


def _execution_below(above: Execution, child: State, agent: Settings, tool: SubAgent) -> Execution:
    clock = Clock(above.clock)
    clock.start(child.started.limits.seconds, 0.0)
    client = above.client if agent.client is above.agent.client else as_client(agent.client)
    transport, tracing = connect(child, agent, client, above.threads)
    relay = _Relay(partial(above.observers.happened, above.state), above.state, child.call_id)
    observers = Observers(tracing, tool.quirks, tool.log, relay, above.hooks.add(agent.on_event, child))
    return replace(
        above,
        state=child,
        agent=agent,
        quirks=tool.quirks,
        client=client,
        transport=transport,
        clock=clock,
        observers=observers,
        events=None,
    )


def _last_words(child: State, output: Output | None) -> str:
    if output and (reply := child.replies.last):
        # Fall back to plain text: a closing message need not fit the output type, and the type may have changed.
        with suppress(WrongOutput):
            return output.as_json(reply.content)
    return report_of(child)


class _Relay(Observer):
    """Reports a sub-agent's tool calls to the parent run's observers, as progress of the parent's call."""

    def __init__(self, tell: Callable[[Progress], None], above: State, call_id: str) -> None:
        self._tell, self._call = tell, above.calls[call_id]

    def happened(self, state: State, event: Progress) -> None:
        if isinstance(event, ToolStarted):
            self._tell(ToolProgress(self._call, event.call.name))
        elif isinstance(event, ToolProgress):
            self._tell(ToolProgress(self._call, f"{event.call.name}: {event.text}"))
