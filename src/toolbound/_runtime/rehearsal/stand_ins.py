"""An agent as it is rehearsed. Its tools lack their functions, so that no mistake of ours could run a write."""

import copy
from dataclasses import replace
from typing import Any

from toolbound._core.errors import DefinitionError
from toolbound._core.values import Json
from toolbound._runtime.observers import Observer
from toolbound._runtime.settings import Settings
from toolbound._runtime.sub_agent import SubAgent
from toolbound._tools.spec import Spec


def _absent(*args: Any, **kwargs: Any) -> None:
    raise AssertionError("A rehearsal runs no such function.")


def stand_in(agent: Settings, *, live_reads: bool) -> Settings:
    _refuse_what_the_api_would_run(agent, live_reads)
    tools = {name: _tool(tool, live_reads) for name, tool in agent.toolbox.tools.items()}
    toolbox, params = agent.toolbox.with_tools(tools), _with_a_new_container(agent.params)
    return agent.with_changes(toolbox=toolbox, params=params, journal=None, on_event=None, notify=None)


def _refuse_what_the_api_would_run(agent: Settings, live_reads: bool) -> None:
    """These calls are made inside a request, where nothing of ours could stand in for them."""
    if agent.params.get("mcp_servers"):
        raise DefinitionError(
            "An agent with `mcp_servers` cannot be rehearsed: the API would really call them, writes and all. "
            "Rehearse it without them, or connect to them with toolbound.mcp."
        )
    if not live_reads and any(str(each.get("type")).startswith("web_fetch_") for each in agent.toolbox.definitions):
        raise DefinitionError(
            "The API's web_fetch would really visit the links in the stored runs. "
            "Allow that with live_reads, or rehearse the agent without that tool."
        )


def _with_a_new_container(params: Json) -> Json:
    """The model's code must not change the files of one that is in use."""
    given = params.get("container")
    kept = {key: value for key, value in given.items() if key != "id"} if isinstance(given, dict) else {}
    return {key: value for key, value in params.items() if key != "container"} | ({"container": kept} if kept else {})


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
    """The agent's tools and its sub-agents', by name. Of several with one name, a write is taken."""
    inner = (tool for each in agent.sub_agents for tool in every_tool(each).values())
    tools = sorted([*inner, *agent.toolbox.tools.values()], key=lambda tool: tool.facts.is_write)
    return {tool.name: tool for tool in tools}
