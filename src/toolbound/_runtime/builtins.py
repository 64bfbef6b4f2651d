"""Runs `search_tools` and `read_result`, which need their run, and says which loaded tools a request has."""

import json
import time
from dataclasses import replace

from toolbound._audit.masking import sensitive_fields
from toolbound._clock import Expired
from toolbound._core.blocks import as_blocks, blocks_in, is_thinking, without_thinking
from toolbound._core.entries import CallFinished, Retooled, Rewritten
from toolbound._core.errors import ToolError
from toolbound._core.loading import SEARCH_TOOL
from toolbound._core.state import State
from toolbound._core.text import to_json
from toolbound._core.transcript import as_parts
from toolbound._core.values import Json
from toolbound._model.client import Endpoint
from toolbound._runtime.execution import Execution
from toolbound._runtime.results import CallResult
from toolbound._runtime.wholes import find_whole
from toolbound._tools.guard import Cleared
from toolbound._tools.shown_secrets import secrets_in
from toolbound._tools.toolbox import Toolbox
from toolbound.history._models import is_foreign, judged_as, knows_references, restrictions
from toolbound.history._rules.references import referred_to

_OWN_HOST = "api.anthropic.com"
_NOT_KEPT = (
    "No result of a call with this id is kept here. Check the id, or call the tool again with a narrower request."
)
_NONE_FOUND = "No tool matches. Try other words, in the language of the tools' descriptions."


def loads_by_reference(endpoint: Endpoint, model: str) -> bool:
    """Other endpoints, and most proxies, drop deferred tools or do not know `tool_reference`."""
    return endpoint.host == _OWN_HOST and knows_references(model)


def retooling(state: State, toolbox: Toolbox, *, by_reference: bool) -> Retooled | None:
    """The entry that changes the tools of the next request, if they must change."""
    # The model's code must be answered with the tools that it began with.
    if not (toolbox.deferred or state.loaded.has_cut or state.offered) or state.replies.open_server_calls:
        return None
    found, messages = {*state.loaded.found, (state.started.tool_choice or {}).get("name")}, state.messages()
    # A reference keeps its tool loaded until a compaction drops it.
    found -= referred_to(messages) if by_reference else set()
    wanted = (*(name for name in toolbox.deferred if name in found), *[toolbox.reader] * state.loaded.has_cut)
    if set(wanted) == set(state.offered):
        return None
    return Retooled(wanted, voids_thinking=_binds(state) and any(map(is_thinking, blocks_in(messages))))


def _binds(state: State) -> bool:
    model = judged_as(state.settings.policy.model, state.settings.adjustments)
    return restrictions(model).binds is not False and not is_foreign(model)


def dereferencing(state: State, toolbox: Toolbox, *, by_reference: bool) -> Rewritten | None:
    """The entry that turns our searches' references into text, where they would be refused.

    Their tool may be hidden or gone by now, or the run may have gone to another model or endpoint.
    """
    if not state.loaded.found or SEARCH_TOOL in toolbox.tools:
        return None
    messages = state.messages()
    ours = {
        block["id"] for block in blocks_in(messages) if block["type"] == "tool_use" and block["name"] == SEARCH_TOOL
    }

    def mended(block: Json) -> Json:
        parts = as_blocks(block.get("content") or []) if block.get("tool_use_id") in ours else []
        names = [part["tool_name"] for part in parts if part["type"] == "tool_reference"]
        if not names or (by_reference and toolbox.deferred.keys() >= set(names)):
            return block
        return block | {"content": to_json({"loaded": [name for name in names if name in toolbox.tools]})}

    after = [m if isinstance(m["content"], str) else m | {"content": list(map(mended, m["content"]))} for m in messages]
    if after == messages:
        return None
    return Rewritten(how="references", messages=as_parts(without_thinking(after) if _binds(state) else after, messages))


async def run_builtin(execution: Execution, cleared: Cleared) -> CallResult:
    call_id, began = cleared.context.call_id, time.monotonic()
    work = _search if cleared.tool.name == SEARCH_TOOL else _read
    try:
        entry = await execution.clock.within(
            work(execution, call_id, cleared.arguments.sent), cleared.tool.rules.timeout
        )
    except ToolError as error:
        # It is the model's to mend, and no failure of the application's that could stop the run.
        return CallResult(CallFinished(call_id, "invalid", "invalid_input", str(error)))
    except Expired as expired:
        return CallResult(CallFinished(call_id, "failed", expired.reason, "It did not finish in time."))
    return CallResult(replace(entry, attempts=int(entry.outcome == "ok"), seconds=time.monotonic() - began))


async def _search(execution: Execution, call_id: str, given: Json) -> CallFinished:
    names = await execution.threads.run(execution.agent.toolbox.search, given["query"])
    if not names:
        return CallFinished(call_id, "ok", None, _NONE_FOUND)
    # A weak model needs telling.
    said = {"loaded": names, "next": "Now call the one that fits."}
    # The best comes last, so that it is the last to be unloaded.
    entry = CallFinished(call_id, "ok", None, to_json(said), loads=tuple(reversed(names)))
    if loads_by_reference(execution.client.endpoint, execution.state.settings.policy.model):
        return replace(entry, result=[{"type": "tool_reference", "tool_name": name} for name in names])
    return entry


async def _read(execution: Execution, call_id: str, given: Json) -> CallFinished:
    from toolbound._tools.querying import read

    state = execution.state
    if not (cut := await find_whole(state, given["call_id"], execution.agent.journal)):
        raise ToolError(_NOT_KEPT)

    def answer() -> CallFinished:
        whole, asked = json.loads(str(cut.whole)), {name: given.get(name) for name in ("sql", "find")}
        try:
            said = read(whole, is_complete=cut.is_complete, offset=given.get("offset") or 0, **asked)
            entry = CallFinished(call_id, "ok", None, said)
        except ToolError as error:
            entry = CallFinished(call_id, "invalid", "invalid_input", str(error))
        return replace(entry, secrets=secrets_in([entry.result, given], whole, sensitive_fields(state, "")))

    return await execution.threads.run(answer)
