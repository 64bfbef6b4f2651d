"""Turns an MCP result into what a tool returns."""

import base64
from typing import TYPE_CHECKING, Any

from toolbound._core.blocks import text_block
from toolbound._core.errors import PartialFailure
from toolbound._core.text import parse_json, to_json
from toolbound._core.values import Json
from toolbound._tools.jsonable import jsonable
from toolbound.history._rules.images import image_type

if TYPE_CHECKING:
    from mcp.types import CallToolResult

Content = str | list[Json]


def convert(result: "CallToolResult") -> Content:
    parts = [part.model_dump(mode="json", by_alias=True, exclude_unset=True) for part in result.content]
    blocks = [_block(part) for part in parts]
    if result.structured_content is not None and not _repeats(result.structured_content, parts):
        blocks.append(text_block(to_json(jsonable(result.structured_content))))
    blocks = [block for block in blocks if block["type"] != "text" or block["text"].strip()]
    texts = [block["text"] for block in blocks if block["type"] == "text"]
    if result.is_error:
        # Servers report any exception this way, even one raised after the work was done.
        raise PartialFailure("\n".join(texts) or "The tool failed, and its server gave no reason.")
    # Return text as a plain string, so that its rows are found, and JSON is cut in a way that keeps it valid.
    return "\n".join(texts) if len(texts) == len(blocks) else blocks


def _block(part: Json) -> Json:
    match part:
        case {"text": str(text)}:
            return text_block(text)
        case {"resource": {"text": str(text), "uri": uri}}:
            return text_block(f"[Resource {uri}]\n{text}")
        case {"resource": {"blob": str(data), "uri": uri} as resource}:
            return _binary(data, f"resource {uri} ({resource.get('mimeType') or 'binary'})")
        case {"data": str(data)}:
            return _binary(data, f"{part.get('type', 'data')} ({part.get('mimeType')})")
        case {"uri": uri}:
            about = ", ".join(str(part[key]) for key in ("name", "mimeType", "description") if part.get(key))
            return text_block(f"[Link to {uri}: {about}]")
    return text_block(f"[Content of type {part.get('type')} cannot be shown.]")


def _binary(encoded: str, what: str) -> Json:
    """A block for binary data. The type comes from the bytes, since a wrong label makes the API reject the request."""
    try:
        data = base64.b64decode(encoded)
    except ValueError:
        data = b""
    if media_type := image_type(data) or (data.startswith(b"%PDF-") and "application/pdf"):
        source = {"type": "base64", "media_type": media_type, "data": base64.b64encode(data).decode()}
        return {"type": "document" if media_type == "application/pdf" else "image", "source": source}
    return text_block(f"[The {what} cannot be shown.]")


def _repeats(structured: Any, parts: list[Json]) -> bool:
    """Whether the structured result repeats the content. Most servers send both, and may wrap a value in one field."""
    texts = [part["text"] for part in parts if "text" in part]
    values = [_parsed(text) for text in texts]
    forms = [*texts, *values, *([texts, values, parts] if parts else [])]
    inner = list(structured.values()) if isinstance(structured, dict) else []
    return structured in forms or (len(inner) == 1 and inner[0] in forms)


def _parsed(text: str) -> Any:
    try:
        return parse_json(text)
    except ValueError:
        return text
