"""What the API bills for one reply: one item for each pass that a model made over the history."""

import re
from functools import lru_cache
from typing import NamedTuple

from toolbound._core.blocks import is_programmatic
from toolbound._core.values import Json, is_count

_ANSWERING = ("message", "fallback_message")
# A refusal that comes before any output is not billed if it has one of these categories.
_FREE_REFUSALS = (None, "cyber", "cryptanalysis", "general_harms")
_AROUND_NAME = re.compile(r"^.*?(?=claude-)|(-latest|-\d{8}|-v\d+(:\d+)?|@\w+)+$")
_LONGEST_NAME = 300


class Tokens(NamedTuple):
    input: int
    output: int
    cache_read: int
    cache_write: int
    cache_write_1h: int

    @property
    def prompt(self) -> int:
        return sum(self) - self.output


class Item(NamedTuple):
    """One billed pass. `asked` is the model's name in the request, or None if the server chose this model."""

    model: str
    asked: str | None
    tokens: Tokens
    is_fast: bool


class Bill(NamedTuple):
    items: list[Item]
    searches: int
    is_batch: bool
    is_us_only: bool


class _Uncounted(Exception):
    pass


@lru_cache(maxsize=64)
def plain_name(model: str) -> str:
    """`claude-haiku-4-5` for `us.anthropic.claude-haiku-4-5-20251001-v1:0` and for `anthropic/claude-haiku-4.5`."""
    return _AROUND_NAME.sub("", model[:_LONGEST_NAME].lower()).replace(".", "-")


def read_bill(request: Json, reply: Json) -> Bill | None:
    """The bill for a reply, or None if its token counts are missing or impossible."""
    usage = _fields(reply.get("usage"))
    try:
        items = _items(request, reply, usage)
        searches = _count(_fields(usage.get("server_tool_use")), "web_search_requests")
    except _Uncounted:
        return None
    # A reply that holds only a compaction omits `inference_geo`, so fall back to the request's.
    place = usage.get("inference_geo") or request.get("inference_geo")
    return Bill(items, searches, usage.get("service_tier") == "batch", place == "us")


def _items(request: Json, reply: Json, usage: Json) -> list[Item]:
    asked: str = request["model"]
    answered = _model(reply) or asked
    passes, refusals = _objects(usage.get("iterations")), _handovers(reply)
    # Nearly every reply is one pass by the model that was asked.
    is_single = not (passes or refusals or _model(usage) or reply.get("stop_reason") == "refusal")
    if is_single and any(used := _tokens(usage)):
        return [Item(answered, asked, used, (usage.get("speed") or request.get("speed")) == "fast")]
    # The counts at the top add up the answering model's own passes, and leave out all the others.
    if not any(part.get("type") in _ANSWERING for part in passes):
        passes.append(usage | {"type": "message"})
    tokens = list(map(_tokens, passes))
    if not any(map(any, tokens)) and not _comes_from_code(reply):
        raise _Uncounted

    has_fallen_back = bool(refusals) or any(part.get("type") == "fallback_message" for part in passes)
    first = asked if refusals else answered
    if reply.get("stop_reason") == "refusal":
        refusals[plain_name(answered)] = _fields(reply.get("stop_details")).get("category")

    def model_of(part: Json) -> str:
        return _model(part) or (first if part.get("type") == "compaction" or part is not passes[-1] else answered)

    def is_free(part: Json) -> bool:
        name = plain_name(model_of(part))
        if name not in refusals or refusals[name] not in _FREE_REFUSALS or part.get("type") not in _ANSWERING:
            return False
        own = (other for other in passes if other.get("type") in _ANSWERING and plain_name(model_of(other)) == name)
        return not any(_tokens(other).output for other in own)

    def item(part: Json, used: Tokens) -> Item:
        model = model_of(part)
        if part.get("type") == "advisor_message":
            return Item(model, None, used, is_fast=False)
        is_asked = not has_fallen_back or plain_name(model) == plain_name(asked)
        # The speed in the reply is that of the model which answered.
        speed = (usage.get("speed") if model == answered else None) or (request.get("speed") if is_asked else None)
        return Item(model, asked if is_asked else None, used, speed == "fast")

    return [item(part, used) for part, used in zip(passes, tokens, strict=True) if not (refusals and is_free(part))]


def _comes_from_code(reply: Json) -> bool:
    """Whether the reply holds only calls from code that the model wrote earlier. The model did not run for it."""
    content = _objects(reply.get("content"))
    return bool(content) and all(map(is_programmatic, content))


def _handovers(reply: Json) -> dict[str, object]:
    """Maps each model that refused, and was replaced by another, to the category of its refusal."""
    return {
        plain_name(_model(_fields(block.get("from")))): _fields(block.get("trigger")).get("category")
        for block in _objects(reply.get("content"))
        if block.get("type") == "fallback"
    }


def _tokens(part: Json) -> Tokens:
    lifetimes = _fields(part.get("cache_creation"))
    for_an_hour = _count(lifetimes, "ephemeral_1h_input_tokens")
    # In a stream, the split by cache lifetime comes only in the first event. Later events update only the sum.
    briefly = max(
        _count(part, "cache_creation_input_tokens") - for_an_hour, _count(lifetimes, "ephemeral_5m_input_tokens")
    )
    given, said = _count(part, "input_tokens"), _count(part, "output_tokens")
    return Tokens(given, said, _count(part, "cache_read_input_tokens"), briefly, for_an_hour)


def _count(part: Json, name: str) -> int:
    count = part.get(name) or 0
    if not is_count(count):
        raise _Uncounted
    return count


def _model(part: Json) -> str:
    return model if isinstance(model := part.get("model"), str) else ""


def _fields(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def _objects(value: object) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
