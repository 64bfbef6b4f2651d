"""The replies of one run: how many there were, what the last one amounts to, and how large they say the history is."""

from collections import Counter
from dataclasses import replace
from decimal import Decimal
from typing import Literal, TypeAlias

from toolbound._core import money
from toolbound._core.blocks import SERVER_CALLS, blocks_in, calls_in, is_programmatic
from toolbound._core.entries import Replied, Rewritten, Size
from toolbound._core.loading import SEARCH_TOOL
from toolbound._core.text import text_of
from toolbound._core.values import Json, Usage, credible, is_count

# "cut" holds calls that were cut short, "missed" lacks a required call, and "markup" has a call written as text.
Verdict: TypeAlias = (
    Literal["answer", "calls", "paused"]
    | Literal["cut", "empty", "missed", "markup", "mistyped", "malformed", "truncated", "refused", "protocol"]
    | Literal["objected", "uncheckable"]
)


class Replies:
    """The replies of one run.

    Attributes:
        rounds: How many there were.
        sampled: How many of them the model wrote. The others only bring the next calls of code that it wrote earlier.
        calls_since_sampled: The ids of the calls in the model's own last reply, and in those that have followed it.
        code_calls: The ids of all the calls that code has made.
        strikes: How often each verdict was given since the last good reply, and objections in all.
        choice: The tool choice that still applies.
    """

    def __init__(self, choice: Json | None, container: str | None, searches: bool = False) -> None:
        """`searches` says that a call of `search_tools` is one of our own search."""
        self._searches = searches
        self.rounds = 0
        self.sampled = 0
        self.calls_since_sampled: list[str] = []
        self.code_calls: set[str] = set()
        self.usage = Usage()
        self.cost: Decimal | None = money.NOTHING
        self.last: Replied | None = None
        self.last_text = ""
        self.verdict: Verdict | None = None
        self.strikes: Counter[Verdict] = Counter()
        self.choice = choice
        self.container = container
        self.open_server_calls: dict[str, Json] = {}

    @property
    def forcing(self) -> bool:
        return self.choice is not None and self.choice["type"] in ("any", "tool")

    @property
    def is_code_calling(self) -> bool:
        """Whether the last reply has calls, and code made all of them."""
        calls = calls_in(self.last.content) if self.last else []
        return bool(calls) and all(map(is_programmatic, calls))

    @property
    def unforced_choice(self) -> Json:
        return {key: value for key, value in (self.choice or {}).items() if key != "name"} | {"type": "auto"}

    def spend(self, entry: Replied | Rewritten) -> None:
        self.usage += credible(entry.usage)
        self.cost = money.total([self.cost, entry.cost])

    def add(self, reply: Replied) -> None:
        self._count(reply)
        self.spend(reply)
        self.last = reply
        if not reply.call_as_text:
            self.last_text = reply.text_for_user or self.last_text
        self.container = reply.container or self.container
        for block in reply.content:
            if block["type"] in SERVER_CALLS:
                self.open_server_calls[block["id"]] = block
            elif isinstance(block.get("tool_use_id"), str):
                self.open_server_calls.pop(block["tool_use_id"], None)

        verdict = self._held_to_choice(_judge(reply), reply)
        if verdict == "answer" and reply.mistyped:
            verdict = "mistyped"
        if reply.objection:
            # The same words may have stood beside a call, where nothing checked them.
            self.last_text = ""
            verdict = "uncheckable" if reply.objection.is_final else "objected"
        if verdict == "calls":
            objected = self.strikes["objected"]
            self.strikes.clear()
            self.strikes["objected"] = objected
        self.strikes[verdict] += 1
        self.verdict = verdict

    def would_answer(self, reply: Replied) -> bool:
        """Whether a reply that is not yet recorded is an answer, unless a check objects."""
        if _judge(reply) != "answer" or reply.mistyped or reply.unchecked:
            return False
        return not self.forcing or any(block["type"] in SERVER_CALLS for block in reply.content)

    def keep_open_only(self, messages: list[Json]) -> None:
        """Forget the open server calls that are no longer in `messages`."""
        left = {block.get("id") for block in blocks_in(messages) if block["type"] in SERVER_CALLS}
        self.open_server_calls = {id: call for id, call in self.open_server_calls.items() if id in left}

    def _count(self, reply: Replied) -> None:
        self.rounds += 1
        calls = calls_in(reply.content)
        from_code = [call["id"] for call in calls if is_programmatic(call)]
        if not (self.open_server_calls and from_code and len(from_code) == len(reply.content)):
            self.sampled += 1
            self.calls_since_sampled = []
        self.calls_since_sampled += [call["id"] for call in calls]
        self.code_calls.update(from_code)

    def _held_to_choice(self, verdict: Verdict, reply: Replied) -> Verdict:
        """Check a reply against a forced tool choice. The choice stays forced until the required call is made."""
        if not (self.choice and self.forcing and verdict in ("calls", "answer", "paused")):
            return verdict
        called = [block.get("name") for block in reply.content if block["type"] in ("tool_use", *SERVER_CALLS)]
        # A search only leads to the call that is wanted.
        if self._searches and set(called) == {SEARCH_TOOL} and self.choice["type"] == "any":
            return verdict
        if called and self.choice.get("name", called[0]) in called:
            self.choice = self.unforced_choice
            return verdict
        return verdict if verdict == "paused" else "missed"


def _judge(reply: Replied) -> Verdict:
    has_calls = bool(calls_in(reply.content))
    match reply.stop_reason:
        # Some gateways send calls under `end_turn`.
        case "tool_use" | "end_turn" if has_calls:
            return "calls"
        case "tool_use" | "end_turn" | "stop_sequence" if reply.call_as_text:
            return "markup"
        case "end_turn" | "stop_sequence" if not has_calls:
            return "answer" if text_of(reply.content).strip() else "empty"
        case "pause_turn" | "compaction":
            return "paused"
        case "max_tokens" if has_calls:
            return "cut"
        case "max_tokens" | "model_context_window_exceeded" | "server_timeout":
            return "truncated"
        case "schema_enforcement_failed":
            return "malformed"
        case "refusal":
            return "refused"
    return "protocol"


# Each compaction raises a learned window by this factor. Otherwise we would never notice that the endpoint now accepts
# more.
_GROWTH = 1.1


def credible_size(size: Size) -> Size:
    """The size, without the figures that cannot be true. A run may inherit such figures from an earlier release."""
    if is_count(size.tokens) and is_count(size.floor) and (size.window is None or is_count(size.window)):
        return size
    tokens, floor, window = (count if is_count(count) else None for count in (size.tokens, size.floor, size.window))
    return Size(tokens or 0, floor or 0, window, size.is_just_compacted)


def size_after_reply(size: Size, reply: Replied) -> Size:
    size = credible_size(size)
    usage = credible(reply.usage)
    tokens = usage.total_tokens if reply.size is None else reply.size
    if usage is not reply.usage or not is_count(tokens):
        tokens = 0
    window = size.window
    if reply.stop_reason == "model_context_window_exceeded":
        window = tokens or window
    elif window and tokens - usage.output_tokens > window:
        window = None
    if not reply.content:
        return replace(size, window=window)
    return Size(tokens, tokens if size.is_just_compacted else size.floor, window)


def size_after_rewrite(size: Size, rewrite: Rewritten) -> Size:
    size = credible_size(size)
    window = int(size.window * _GROWTH) if size.window and rewrite.is_compaction else size.window
    return Size(0, size.floor, rewrite.window or window, size.is_just_compacted or rewrite.is_compaction)
