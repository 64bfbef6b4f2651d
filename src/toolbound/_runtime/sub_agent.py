"""An agent as another's tool."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from toolbound._core.errors import DefinitionError
from toolbound._core.state import State
from toolbound._core.sub_agents import within
from toolbound._runtime.log import Log
from toolbound._runtime.quirks import ModelQuirks
from toolbound._runtime.settings import Settings
from toolbound._tools.spec import Spec

_PROMPT = "The whole task. The agent sees nothing of this conversation, so give it all that it needs to know."
_SCHEMA = {
    "type": "object",
    "properties": {"prompt": {"type": "string", "description": _PROMPT}},
    "required": ["prompt"],
    "additionalProperties": False,
}


def _called_directly(prompt: object) -> None:
    raise DefinitionError("A sub-agent works only inside a run. To ask it yourself, use its agent's `run`.")


class SubAgent(Spec):
    def __init__(self, agent: Settings, quirks: ModelQuirks, log: Log, options: Mapping[str, Any]) -> None:
        for option in options.keys() & {"external", "retries", "retry_on"}:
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
        )
