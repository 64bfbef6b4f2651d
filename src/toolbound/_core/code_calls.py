"""The calls that the model's code makes, and their results. Each request holds them, but the model never reads them."""

from collections.abc import Collection, Iterator
from typing import Any

from toolbound._core.blocks import is_programmatic
from toolbound._core.values import Json


def code_calls_in(messages: list[Any]) -> set[str]:
    """The ids of the calls that code made. The messages need not be well formed."""
    calls = (block for message in messages for block in _blocks(message) if is_programmatic(block))
    return {call["id"] for call in calls if isinstance(call.get("id"), str)}


def is_for_code(block: Any, code_calls: Collection[str]) -> bool:
    """Whether a block is one of these calls, or the result of one."""
    if not isinstance(block, dict):
        return False
    return is_programmatic(block) or (
        block.get("type") == "tool_result" and str(block.get("tool_use_id")) in code_calls
    )


def as_read(messages: list[Any], code_calls: Collection[str]) -> list[Any]:
    """What the model reads of these messages. It is for counting and quoting, and not to be sent."""
    if not code_calls:
        return messages
    read = []
    for message in messages:
        if not any(is_for_code(block, code_calls) for block in _blocks(message)):
            read.append(message)
        elif rest := [block for block in message["content"] if not is_for_code(block, code_calls)]:
            read.append(message | {"content": rest})
    return read


def _blocks(message: Any) -> Iterator[Json]:
    content = message.get("content") if isinstance(message, dict) else None
    return (block for block in (content if isinstance(content, list) else ()) if isinstance(block, dict))
