"""The steps of a FakeClaude's script."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, TypeAlias

from toolbound._core.blocks import as_blocks, text_block
from toolbound._core.values import Json


class _MarkedText(list[Json]):
    """A text that was sent as one block, to carry a cache marker. A test may treat it as the list or as the text."""

    def __eq__(self, other: object) -> bool:
        return other == (self[0]["text"] if isinstance(other, str) else list(self))

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __contains__(self, part: object) -> bool:
        return part in (self[0]["text"] if isinstance(part, str) else list(self))

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(self[0]["text"])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self[0]["text"], name)


class Request(dict[str, Any]):
    """A request that a `FakeClaude` received. It is a dict that holds the request's body.

    A long system prompt is sent as one block with a cache marker. `request["system"]` still compares equal to its text,
    and has its methods.

    Attributes:
        headers: The HTTP headers, with lower-case names.
    """

    def __init__(self, body: Json, headers: Mapping[str, str]) -> None:
        super().__init__(body)
        self.headers = {name.lower(): value for name, value in headers.items()}

    def __getitem__(self, field: str) -> Any:
        match value := super().__getitem__(field):
            case [{"type": "text", "text": str(), "cache_control": _}] if field == "system":
                return _MarkedText(value)
        return value

    def get(self, field: str, default: Any = None, /) -> Any:
        """Like `dict.get`."""
        return self[field] if field in self else default  # noqa: SIM401 (this is `get`)

    @property
    def results(self) -> list[Json]:
        """The `tool_result` blocks that follow the model's last message."""
        results: list[Json] = []
        for message in reversed(self["messages"]):
            if message["role"] == "assistant":
                break
            results[:0] = [block for block in as_blocks(message.get("content") or []) if block["type"] == "tool_result"]
        return results


def call(name: str, /, **input: Any) -> Json:
    """Make a `tool_use` block, so that a scripted reply calls a tool.

    The block gets a new id each time it is sent, unless you add an `id` to it.

    Args:
        name: The tool's name.
        **input: The call's input.
    """
    return {"type": "tool_use", "name": name, "input": input}


class Reply:
    """A scripted reply, for when you need to set more than its content.

    Args:
        *content: Text and content blocks. A call whose `input` is a string is streamed unchanged, even if invalid.
        stop_reason: If left out, it is `tool_use` when there is a call, and `end_turn` otherwise.
        delay: The seconds to wait before the response starts.
        cut: Break off just before the last block ends. `"drop"` drops the connection, `"end"` ends the response as if
            it were complete, and `"error"` sends an `overloaded_error`.
        **fields: More fields of the message, such as `usage` or `container`.
    """

    def __init__(
        self,
        *content: str | Json,
        stop_reason: str | None = "",
        delay: float = 0,
        cut: Literal["drop", "end", "error"] | None = None,
        **fields: Any,
    ) -> None:
        self.content = [text_block(block) if isinstance(block, str) else block for block in content]
        has_calls = any(block.get("type") == "tool_use" for block in self.content)
        self.stop_reason = stop_reason if stop_reason != "" else "tool_use" if has_calls else "end_turn"
        self.delay, self.cut, self.fields = delay, cut, fields


@dataclass(frozen=True)
class HttpError:
    """A scripted error response, in the API's form.

    Attributes:
        status: The HTTP status. The error's `type` follows from it.
        message: The error's message.
        retry_after: The seconds to send in the `retry-after` header.
        error_code: The `error_code` to send in the error's details.
        headers: More response headers.
    """

    status: int
    message: str = "A scripted error."
    _: KW_ONLY
    retry_after: float | None = None
    error_code: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)


class Rejected(Exception):
    """A step refuses its request. The message becomes a 400 and one of the `rejections`."""


Fixed: TypeAlias = str | Json | list[str | Json] | Reply | HttpError
Step: TypeAlias = Fixed | Callable[[Request], Fixed]
