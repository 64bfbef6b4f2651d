"""The API's content blocks, as far as the loop needs to tell them apart."""

from collections.abc import Callable, Iterable, Iterator

from toolbound._core.values import Content, Json

SERVER_CALLS = frozenset({"server_tool_use", "mcp_tool_use"})
WEB_RESULTS = frozenset({"web_search_tool_result", "web_fetch_tool_result"})
THINKING = frozenset({"thinking", "redacted_thinking"})


def text_block(text: str) -> Json:
    return {"type": "text", "text": text}


def as_blocks(content: Content) -> list[Json]:
    return [text_block(content)] if isinstance(content, str) else content


def blocks_in(messages: Iterable[Json]) -> Iterator[Json]:
    """The blocks of messages that are known to be well formed."""
    return (block for message in messages for block in as_blocks(message.get("content") or []))


def calls_in(content: list[Json]) -> list[Json]:
    """The calls of our own tools in a reply."""
    return [block for block in content if block["type"] == "tool_use"]


def connector_tool(server: object) -> str:
    """A name that stands for every tool of a server behind the API's MCP connector. No real tool can have it."""
    return f"MCP server {server}"


def result_block(call: Json, content: Content, *, is_error: bool) -> Json:
    """The `tool_result` that answers a `tool_use` block."""
    block = {"type": "tool_result", "tool_use_id": call["id"], "content": content}
    if is_error:
        block["is_error"] = True
    if call.get("toolset_name"):
        block["toolset_name"] = call["toolset_name"]
    return block


def is_programmatic(call: Json) -> bool:
    """Whether code that the model wrote made this call, and waits for its result."""
    caller = call.get("caller")
    return isinstance(caller, dict) and str(caller.get("type")).startswith("code_execution")


def is_thinking(block: object) -> bool:
    return type(block) is dict and block.get("type") in tuple(THINKING)


def is_unsigned(block: Json) -> bool:
    """Whether this is a thinking block with no signature.

    Some compatible endpoints send these, and Claude never does.
    """
    return block["type"] == "thinking" and isinstance(block.get("thinking"), str) and not block.get("signature")


def without_thinking(messages: list[Json], which: Callable[[Json], bool] = is_thinking) -> list[Json]:
    """The history with no thinking at all, which every Claude model takes. Untouched messages are shared."""
    kept = []
    for message in messages:
        content = message.get("content")
        if not isinstance(content, list) or not any(map(which, content)):
            kept.append(message)
        elif rest := [block for block in content if not which(block)]:
            kept.append(message | {"content": rest})
    return kept
