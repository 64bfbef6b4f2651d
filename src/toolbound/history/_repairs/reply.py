"""Prepares a reply for storage. A reply that the API would accept in a later request is left unchanged."""

from collections.abc import Collection, Mapping
from typing import Any

from toolbound._core.blocks import SERVER_CALLS, THINKING, is_programmatic, is_unsigned, result_block
from toolbound._core.entries import Flaw
from toolbound._core.text import text_of
from toolbound._core.values import Json
from toolbound.history._repairs.pairing import Ids
from toolbound.history._repairs.repair import mend_errors, repair
from toolbound.history._rules.check import scan
from toolbound.history._rules.content import is_ordinary, parse_input
from toolbound.history._rules.pairing import id_of, is_legal_id
from toolbound.history._values import as_text, is_sendable, value_faults

_GOES_ON = ("tool_use", "end_turn", "pause_turn", "compaction")
_VOID_AFTER_REFUSAL = THINKING | {"tool_use", "connector_text"}


def mend_reply(
    message: Json, used_ids: set[str], open_server_calls: Mapping[str, Json]
) -> tuple[list[Json], dict[str, Flaw]]:
    """The content to store, unsigned thinking included, and the calls in it that cannot be trusted."""
    stop_reason = message.get("stop_reason")
    if stop_reason == "schema_enforcement_failed":
        return [], {}
    if stop_reason in ("tool_use", "end_turn") and _is_sound(message["content"], used_ids):
        return message["content"], {}
    content = [
        block
        for block in message["content"]
        if type(block) is dict and type(block.get("type")) is str and block["type"] != "tool_result"
    ]
    content = [block for block in _without_refused_work(content) if not _is_void_thinking(block)]
    if stop_reason not in _GOES_ON:
        content = _without_open_server_calls(content)
    content, flaws = _mend_calls(content, used_ids)
    content = _mend_content(content, open_server_calls.values()) if content else []
    # A paused turn is sent as the last message, where the API takes no trailing whitespace.
    while stop_reason in ("pause_turn", "compaction") and (text := text_of(content[-1:])) != text.rstrip():
        content[-1:] = [content[-1] | {"text": text.rstrip()}] if text.strip() else []
        content = _mend_content(content, open_server_calls.values()) if content else []
    # A `fallback` block is not shown to the model, so by itself it would make an empty turn.
    return ([] if all(block["type"] == "fallback" for block in content) else content), flaws


def _is_sound(content: list[Any], used_ids: set[str]) -> bool:
    """Whether the reply is ordinary text and then ordinary calls with new ids, as nearly every reply is."""
    ids: set[str] = set()
    for block in content:
        if not is_ordinary(block):
            return False
        if block["type"] == "tool_use":
            if block["id"] in ids or block["id"] in used_ids or not is_legal_id(block["id"]):
                return False
            ids.add(block["id"])
        elif ids or block["type"] != "text":
            return False
    return True


def _is_void_thinking(block: Json) -> bool:
    seal = block.get("signature" if block["type"] == "thinking" else "data")
    return block["type"] in THINKING and not (seal and type(seal) is str) and not is_unsigned(block)


def _without_refused_work(content: list[Json]) -> list[Json]:
    """Drop the calls and thinking before the last `fallback` block, which came from a model that then refused.

    The next model makes its own calls, so running these too could make a write twice. The text stays, because the next
    model may have continued from the middle of it.
    """
    last = max((n for n, block in enumerate(content) if block["type"] == "fallback"), default=0)
    if not last:
        return content
    refused, served = content[:last], content[last:]
    # A result after the `fallback` block answers the refused model's call, unless the next model has a call with that
    # id.
    answered = {id_of(block, "tool_use_id") for block in served}
    answered -= {id_of(block, "id") for block in served if block["type"] in SERVER_CALLS}
    answered |= {id_of(block, "tool_use_id") for block in refused}
    kept = [
        block
        for block in refused
        if block["type"] not in _VOID_AFTER_REFUSAL
        and (block["type"] not in SERVER_CALLS or id_of(block, "id") in answered)
    ]
    return kept + served


def _without_open_server_calls(content: list[Json]) -> list[Json]:
    """Drop the unfinished server calls of a reply that was cut off. The server would run them on the next request."""
    unfinished = {id_of(block, "id") for block in content if block["type"] in SERVER_CALLS}
    unfinished -= {id_of(block, "tool_use_id") for block in content}
    return [
        block
        for block in content
        if not (block["type"] in SERVER_CALLS and id_of(block, "id") in unfinished)
        and not (is_programmatic(block) and id_of(block["caller"], "tool_id") in unfinished)
    ]


def _mend_calls(content: list[Json], used_ids: set[str]) -> tuple[list[Json], dict[str, Flaw]]:
    """Fix the ids and inputs of calls. Ids must be unique, because approvals and idempotency keys depend on them."""
    mended = []
    flaws: dict[str, Flaw] = {}
    seen: dict[str, list[Json]] = {}
    ids: Ids | None = None
    for block in content:
        if block["type"] in SERVER_CALLS and type(block.get("id")) is not str:
            continue
        if block["type"] != "tool_use":
            mended.append(block)
            continue
        old = id_of(block, "id")
        twins = seen.setdefault(old, [])
        if block in twins:
            continue
        call = block
        if twins or old in used_ids or old != block.get("id") or not is_legal_id(old):
            ids = ids or Ids(used_ids | {id_of(other, "id") for other in content})
            call = call | {"id": ids.fresh(old)}
        if twins and old:
            flaws[call["id"]] = "duplicate_id"
        twins.append(block)
        arguments = parse_input(block.get("input"))
        if arguments is None or _has_non_numbers(arguments):
            arguments = {"INVALID_JSON": as_text(block["input"])}
            flaws[call["id"]] = "invalid_json"
        mended.append(call | {"input": arguments})
    return mended, flaws


def _has_non_numbers(arguments: Json) -> bool:
    return not is_sendable(arguments) and any(f.code == "not_json" for f in value_faults(arguments, ("input",)))


def _mend_content(content: list[Json], open_server_calls: Collection[Json]) -> list[Json]:
    """Repair a reply, by wrapping it in the smallest valid conversation and repairing that."""
    # Ordinary text needs no repair, and nor do ordinary blocks that end with a call.
    if all(map(is_ordinary, content)) and (
        content[-1]["type"] == "tool_use" or all(b["type"] == "text" for b in content)
    ):
        return content
    reply: Json = {"role": "assistant", "content": content}
    messages: list[Any] = [{"role": "user", "content": "."}]
    if open_server_calls:
        messages.append({"role": "assistant", "content": list(open_server_calls)})
    messages.append(reply)
    if results := [result_block(block, ".", is_error=False) for block in content if block["type"] == "tool_use"]:
        messages.append({"role": "user", "content": results})
    if any(fault.severity == "error" for fault in scan(messages)):
        # Leave foreign blocks alone, because converting one could turn it into a call.
        mend_errors(messages, ignore=("foreign_format", "thinking_unsigned"))
    mended: list[Json] = reply["content"]
    return mended


def without_unfinished_server_calls(messages: list[Json], model: str | None = None) -> list[Json]:
    """The history without its unfinished server calls, so that a user turn can follow it."""
    return repair([*messages, {"role": "user", "content": "."}], model=model).value[:-1]


def mend_result(blocks: list[Json]) -> list[Json]:
    """The blocks that a tool returned, mended in place. Raises `ValueError` if the API would still refuse."""
    call = {"type": "tool_use", "id": "call", "name": "tool", "input": {}}
    result = result_block(call, blocks, is_error=False)
    messages = mend_errors([{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}])
    for fault in scan(messages):
        if fault.severity == "error":
            raise ValueError(fault.finding().message)
    mended: list[Json] = result["content"]
    return mended
