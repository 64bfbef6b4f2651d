"""All the rules, put together."""

from collections.abc import Iterator
from typing import Any

from toolbound._core.blocks import SERVER_CALLS
from toolbound._core.values import Json
from toolbound.history._findings import DROP, Fault, Finding, Fix, Path, put, quote
from toolbound.history._models import Restrictions, is_foreign, restrictions
from toolbound.history._rules.cache import cache_faults
from toolbound.history._rules.citations import citation_faults, mixture_faults
from toolbound.history._rules.compaction import compaction_faults, summary_request_faults
from toolbound.history._rules.content import Contents, read_blocks, read_messages
from toolbound.history._rules.declined import declined
from toolbound.history._rules.media import MEDIA, media_faults, media_limits
from toolbound.history._rules.pairing import pairing_faults
from toolbound.history._rules.references import REFERRING, reference_faults
from toolbound.history._rules.server_ids import server_id_faults
from toolbound.history._rules.settings import lacking, setting_faults
from toolbound.history._rules.turns import (
    SERVER_RESULTS,
    ending_faults,
    open_turn_faults,
    server_faults,
    system_faults,
    turn_end_faults,
)
from toolbound.history._values import as_text, is_sendable, plain, value_faults, wrong_type

MAX_MESSAGES = 100_000
_EMPTY_REPLIES: tuple[Json, ...] = ({"role": "assistant", "content": ""}, {"role": "assistant", "content": []})
# What a turn that stopped partway may look like.
_UNFINISHED = (
    "missing_result",
    "text_after_call",
    "thinking_last",
    "prefill",
    "trailing_whitespace",
    "blank_text",
    "empty_message",
)
# The API rejects these, but other endpoints may produce them in replies and then accept them back.
DIALECT = ("server_call_id", "misplaced_field", "citation_orphan", "citation_index")
TOO_DEEP = Fault("not_json", ("messages",), "The data is nested too deeply to be sent, or contains itself.")


def check(x: Any, *, model: str | None = None) -> list[Finding]:
    """Find what the API would reject in a history. It returns a list of `Finding` in data order, and never raises.

    Tool references are checked only in a body that lists all its tools, so not beside a toolset or an MCP server.

    Args:
        x: A request body or a list of messages, as dicts or SDK objects. A list is read as a stored transcript, so it
            may end with the assistant. A body is read as about to be sent.
        model: The model whose rules apply, in place of the body's own. It may be a dated, Bedrock or Vertex id. If
            neither names a model, only the rules common to all models apply.
    """
    try:
        faults = scan(x, model)
        # Copying costs more than checking, so SDK objects are converted only when there may be some.
        if any(fault.code in ("wrong_type", "not_json") for fault in faults):
            faults = scan(plain(x), model)
    except RecursionError:
        faults = [TOO_DEEP]
    return findings(faults)


def findings(faults: list[Fault]) -> list[Finding]:
    def position(fault: Fault) -> int:
        return fault.path[1] if fault.path[1:] and fault.path[0] == "messages" else -1  # type: ignore[return-value]

    return [fault.finding() for fault in sorted(faults, key=position)]


def is_continued(body: Json) -> bool:
    return isinstance(body.get("thread"), dict) and body["thread"].get("type") == "continue"


def scan(x: Any, model: str | None = None) -> list[Fault]:
    if fault := declined(x):
        return [fault]
    is_request = type(x) is dict
    body = x if is_request else {"messages": x}
    limits = restrictions(model or body.get("model"))
    messages = body.get("messages")
    if is_request and "messages" not in body:
        return [Fault("missing_field", ("messages",), "The request has no `messages`.")]
    if type(messages) is not list:
        return [wrong_type(("messages",), messages, "list")]

    head = _read_head(body, limits)
    contents = read_messages(messages)
    faults = [*head.faults, *contents.faults, *_order_faults(body, contents, limits, is_request)]
    if is_foreign(model or body.get("model")):
        faults = [fault for fault in faults if fault.code != "thinking_unsigned"]
    faults.extend(_link_faults(body, contents))
    if not 0 < len(messages) <= MAX_MESSAGES:
        code = "too_many_messages" if messages else "no_messages"
        faults.append(Fault(code, ("messages",), f"There are {len(messages):,} messages."))
    if contents.kinds & MEDIA:
        faults.extend(media_faults(body, media_limits(model or body.get("model"))))
    last: Path | None = None
    if contents.rows:
        last = ("messages", contents.rows[-1][0], "content", len(contents.rows[-1][2]) - 1)
    faults.extend(cache_faults(body, [*head.marked, *contents.marked], last))
    if isinstance(name := model or body.get("model"), str) and "claude" not in name.lower():
        faults = [fault._replace(doubtful=True) if fault.code in DIALECT else fault for fault in faults]
    return _without_resumed_turn(faults, messages) if _is_resumed(body) else faults


def _is_resumed(body: Json) -> bool:
    return isinstance(body.get("resumption"), dict) and bool(body["resumption"].get("token"))


def _without_resumed_turn(faults: list[Fault], messages: list[Any]) -> list[Fault]:
    """Drop the "unfinished" faults of a resumed turn, which must be sent back exactly as it stopped."""
    start = len(messages)
    while start and type(messages[start - 1]) is dict and messages[start - 1].get("role") == "assistant":
        start -= 1
    resumed = {("messages", i) for i in range(start, len(messages))}
    return [fault for fault in faults if fault.code not in _UNFINISHED or fault.path[:2] not in resumed]


def _read_head(body: Json, limits: Restrictions) -> Contents:
    """Everything ahead of the messages."""
    head = Contents([], list(setting_faults(body, limits)), set(), [])
    system, tools = body.get("system"), body.get("tools")
    for n, tool in enumerate(tools) if type(tools) is list else ():
        if type(tool) is dict and tool.get("cache_control") is not None:
            head.marked.append((("tools", n), tool))
    settings = body | {"messages": None}
    if type(system) is list:
        read_blocks(system, ("system",), "system", head)
        settings["system"] = None
    elif type(system) is str and system.isspace():
        fix = put(("system",), DROP, "Removed the blank system prompt.")
        head.faults.append(Fault("blank_text", ("system",), "The system prompt holds only whitespace.", fix))
    elif system is not None and type(system) is not str:
        head.faults.append(
            wrong_type(("system",), system, "list", [system] if type(system) is dict else as_text(system))
        )
    if not is_sendable(settings):
        head.faults.extend(value_faults(settings, ()))
    return head


def _order_faults(body: Json, contents: Contents, limits: Restrictions, is_request: bool) -> Iterator[Fault]:
    messages, rows, continued = body["messages"], contents.rows, is_continued(body)
    if not rows:
        return
    yield from pairing_faults(messages, rows, continued=continued)
    yield from turn_end_faults(messages, rows)
    pending: dict[str, Fix] = {}
    if contents.kinds & (SERVER_CALLS | SERVER_RESULTS):
        yield from server_faults(rows, pending, continued=continued)
    if "system" in contents.kinds:
        yield from system_faults(body, rows, limits, is_request=is_request, continued=continued)
    # These rules do not apply to a request for a summary. The API ignores an empty assistant message at the end.
    if not body.get("compaction") and all(message in _EMPTY_REPLIES for message in messages[rows[-1][0] + 1 :]):
        yield from ending_faults(body, rows, limits, is_request=is_request, paused=bool(pending))
    if is_request and (pending or body.get("thinking")):
        yield from open_turn_faults(body, rows, server_call_open=bool(pending))
    if "citations" in limits.lacks:
        for i, _, blocks in rows:
            cited = (j for j, block in enumerate(blocks) if block.get("citations") == {"enabled": True})
            yield from (lacking(("messages", i, "content", j, "citations"), "citations") for j in cited)
    if is_request and "tool_result" in contents.kinds and not continued:
        yield from _running_faults(body, contents)


def _link_faults(body: Json, contents: Contents) -> Iterator[Fault]:
    """The rules that tie a block to a distant one. Each runs only if there is a block of its kind."""
    kinds, continued = contents.kinds, is_continued(body)
    if "server_tool_use" in kinds:
        yield from server_id_faults(contents.rows)
    if "compaction" in kinds:
        yield from compaction_faults(body, contents.rows, continued=continued)
    if body.get("compaction"):
        yield from summary_request_faults(body)
    if "citations" in kinds and kinds & {"document", "search_result"}:
        yield from mixture_faults(body["messages"])
    if "citations" in kinds and not continued:
        yield from citation_faults(body["messages"])
    if kinds & REFERRING and not continued:
        yield from reference_faults(body)


def _running_faults(body: Json, contents: Contents) -> Iterator[Fault]:
    tools = body["tools"] if type(body.get("tools")) is list else []
    if any(type(tool) is dict and str(tool.get("type")).startswith("wait_") for tool in tools):
        return
    for i, _, blocks in contents.rows:
        for j, block in enumerate(blocks):
            if block.get("status") == "running" and block["type"] == "tool_result":
                cause = f"Call {quote(block.get('tool_use_id'))} is left running, and no `wait` tool is declared."
                yield Fault("result_status", ("messages", i, "content", j, "status"), cause)
