"""The Messages API's wire formats, as a server writes them."""

import json
from collections.abc import Iterator

from toolbound._core.blocks import SERVER_CALLS
from toolbound._core.values import Json
from toolbound.testing._script import HttpError

_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    409: "conflict_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}
_PIECE = 12


def encode(value: Json) -> bytes:
    # A lone surrogate becomes its JSON escape.
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")


def error_body(error: HttpError, request_id: str) -> Json:
    details = {"details": {"error_code": error.error_code}} if error.error_code else {}
    inner = {"type": _ERROR_TYPES.get(error.status, "api_error"), "message": error.message, **details}
    return {"type": "error", "error": inner, "request_id": request_id}


def sse(event: Json) -> bytes:
    return b"event: %s\ndata: %s\n\n" % (event["type"].encode(), encode(event))


def events(message: Json) -> Iterator[Json]:
    late = {
        key: message[key] for key in ("stop_reason", "stop_sequence", "stop_details", "container") if key in message
    }
    usage = message["usage"]
    start: Json = message | dict.fromkeys(late) | {"content": [], "usage": usage | {"output_tokens": 1}}
    yield {"type": "message_start", "message": start}
    yield {"type": "ping"}
    for index, block in enumerate(message["content"]):
        opening, deltas = _split(block)
        yield {"type": "content_block_start", "index": index, "content_block": opening}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": late, "usage": {"output_tokens": usage.get("output_tokens", 0)}}
    yield {"type": "message_stop"}


def _pieces(kind: str, field: str, text: str) -> list[Json]:
    return [{"type": kind, field: text[n : n + _PIECE]} for n in range(0, len(text), _PIECE)]


def _split(block: Json) -> tuple[Json, list[Json]]:
    match block:
        case {"type": "text", "text": str(text)}:
            citations = [{"type": "citations_delta", "citation": c} for c in block.get("citations") or ()]
            opening: Json = block | {"text": ""} | ({"citations": []} if citations else {})
            return opening, [*citations, *_pieces("text_delta", "text", text)]
        case {"type": "thinking", "thinking": str(text), "signature": signature}:
            deltas = [*_pieces("thinking_delta", "thinking", text), {"type": "signature_delta", "signature": signature}]
            return block | {"thinking": "", "signature": ""}, deltas
        # A call from code comes whole.
        case {"type": "tool_use", "caller": {"tool_id": _}}:
            return block, []
        case {"type": kind, "input": given} if kind == "tool_use" or kind in SERVER_CALLS:
            text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False) if given else ""
            first = {"type": "input_json_delta", "partial_json": ""}
            return block | {"input": {}}, [first, *_pieces("input_json_delta", "partial_json", text)]
    return block, []
