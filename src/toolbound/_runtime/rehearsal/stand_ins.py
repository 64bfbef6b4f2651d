"""An agent as it is rehearsed. Its tools lack their functions, so that no mistake of ours could run a write."""

import copy
from dataclasses import replace
from typing import Any

from toolbound._runtime.observers import Observer
from toolbound._runtime.settings import Settings
from toolbound._runtime.sub_agent import SubAgent
from toolbound._tools.spec import Spec


def _absent(*args: Any, **kwargs: Any) -> None:
    raise AssertionError("A rehearsal runs no such function.")


def stand_in(agent: Settings, *, live_reads: bool) -> Settings:
    tools = {name: _tool(tool, live_reads) for name, tool in agent.toolbox.tools.items()}
    return agent.with_changes(toolbox=agent.toolbox.with_tools(tools), journal=None, on_event=None)


def _tool(tool: Spec, live_reads: bool) -> Spec:
    stand = copy.copy(tool)
    stand.rules = replace(tool.rules, external=False, reconcile=None)
    stand.facts, stand.rate = replace(tool.facts, external=None), None
    is_live = live_reads and not tool.rules.external and (tool.facts.effect == "read" or tool.facts.can_view)
    if isinstance(stand, SubAgent):
        stand.agent, stand.log = stand_in(stand.agent, live_reads=live_reads), Observer()
        stand.inner = stand.agent.toolbox.tools
    elif not is_live:
        stand.function, stand.prepare = _absent, None
    return stand


def can_run(tool: Spec) -> bool:
    return tool.function is not _absent and tool.facts.effect == "read"


def every_tool(agent: Settings) -> dict[str, Spec]:
    """The agent's tools and its sub-agents', by name."""
    inner = {name: tool for each in agent.sub_agents for name, tool in every_tool(each).items()}
    return inner | agent.toolbox.tools
