"""Works out what a compaction drops, keeps and cuts short."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from toolbound._compaction.estimate import clip, estimate, estimate_read
from toolbound._compaction.summary_message import is_summary_message
from toolbound._core import wording
from toolbound._core.blocks import SERVER_CALLS, as_blocks, blocks_in
from toolbound._core.code_calls import as_read, code_calls_in
from toolbound._core.text import text_of
from toolbound._core.values import Json

# The share of the room that the kept messages may take: normally, and when more is needed to keep a whole turn.
_KEPT, _KEPT_AT_MOST = 0.3, 0.5


class Boundary(NamedTuple):
    """A way to shorten a history: drop the messages before index `resume`, except `prompts` and `late`.

    Attributes:
        prompts: The current prompt, and the messages that have joined it.
        late: The late results that the model has not seen.
    """

    resume: int
    prompts: tuple[int, ...]
    late: tuple[int, ...] = ()

    @property
    def spared(self) -> list[int]:
        return sorted({n for n in (*self.prompts, *self.late) if n < self.resume})

    def kept(self, messages: list[Json]) -> list[Json]:
        return [*(messages[n] for n in self.spared), *messages[self.resume :]]

    def dropped(self, messages: list[Json]) -> list[Json]:
        spared = set(self.spared)
        return [message for n, message in enumerate(messages[: self.resume]) if n not in spared]


def cuts_in(messages: list[Json], joined: int) -> list[Boundary]:
    """The possible cuts, smallest first: before each prompt, and then before each reply to the current prompt.

    `joined` is how many user messages have joined the current prompt. No cut separates a call from its result. The last
    cut keeps only the current prompt and its last round.
    """
    prompts, replies = [], []
    open_calls: set[str] = set()
    for n, message in enumerate(messages):
        blocks = list(blocks_in([message]))
        if not open_calls and _is_reply(messages, n) and n and messages[n - 1]["role"] != "assistant":
            replies.append(n)
        elif not open_calls and message["role"] == "user" and not all(map(_is_note, blocks)):
            prompts.append(n)
        for block in blocks:
            if block["type"] in ("tool_use", *SERVER_CALLS):
                open_calls.add(block["id"])
            elif isinstance(block.get("tool_use_id"), str):
                open_calls.discard(block["tool_use_id"])
    earlier, current = prompts[: -1 - joined], tuple(prompts[-1 - joined :]) or (0,)
    rounds, late = [n for n in replies if n > current[0]], tuple(_unseen_late_results(messages))
    return [Boundary(n, current, late) for n in [*earlier, current[0], *rounds[1:]]]


def end_of_last_reply(messages: list[Json]) -> int:
    """The index of the first message that the model has not seen."""
    end = len(messages)
    while end and not _is_reply(messages, end - 1):
        end -= 1
    return end


def _is_reply(messages: list[Json], n: int) -> bool:
    """Whether the model wrote message `n`. The loop also writes assistant messages, around a late result."""
    if messages[n]["role"] != "assistant" or _is_late(messages[n], "id"):
        return False
    return not (n and text_of(messages[n]["content"]) == wording.LATE_READ and _is_late(messages[n - 1], "tool_use_id"))


def _is_late(message: Json, field: str) -> bool:
    return any(str(block.get(field)).startswith(wording.LATE_ID) for block in as_blocks(message.get("content") or []))


def _unseen_late_results(messages: list[Json]) -> Iterator[int]:
    """The indexes of the unseen late results, and of the note and the call before each."""
    for n in range(end_of_last_reply(messages), len(messages)):
        if messages[n]["role"] == "assistant" or _is_late(messages[n], "tool_use_id"):
            yield n
        if n and _is_late(messages[n], "id") and all(map(_is_note, blocks_in([messages[n - 1]]))):
            yield n - 1


def _is_note(block: Json) -> bool:
    return text_of([block]).startswith((wording.NOTE, wording.TOOL_OUTPUT))


def choose(messages: list[Json], cuts: list[Boundary], room: float) -> Boundary:
    """The cut that leaves room to grow, so that the next compaction is far off."""
    code_calls = code_calls_in(messages)
    ahead = [0, *accumulate(estimate_read([message], code_calls) for message in messages)]

    def kept(cut: Boundary) -> int:
        return sum(ahead[n + 1] - ahead[n] for n in cut.spared) + ahead[-1] - ahead[cut.resume]

    earlier = [cut for cut in cuts if cut.resume < cut.prompts[0]]
    current = cuts[len(earlier) :]
    options = [
        *((cut, _KEPT) for cut in earlier),
        *((cut, _KEPT_AT_MOST) for cut in [*earlier[-1:], *current[:1]]),
        *((cut, _KEPT) for cut in current),
    ]
    return next((cut for cut, share in options if kept(cut) <= share * room), cuts[-1])


# The most tokens per unit of weight, which is one per byte. If an endpoint counts more, the rest is not in our text.
_DENSEST = 4.0
_LONGEST_SUMMARY = 4_000
_INSTRUCTION = 200
# The shares of the room to aim for after a rejection. The smaller ones also cut recent content, not only old turns.
_SQUEEZES = (1.0, 0.6, 0.3)
# Fill at most this share of the room, because token estimates can be that far off.
_FULL = 0.7


@dataclass(frozen=True)
class Pressure:
    """Why a compaction is wanted. The counts are tokens of a whole request.

    Attributes:
        tokens: The size of the request.
        limit: What it should stay under.
        refusals: How often the endpoint has rejected this step's request. It is 0 if we are compacting in advance.
    """

    tokens: int
    limit: int
    window: int | None
    refusals: int


@dataclass(frozen=True)
class Plan:
    """A plan for a compaction. `scale` is tokens per unit of weight. `room`, `piece` and `longest_summary` are weights.

    Attributes:
        to_cover: What the summary must cover: the dropped messages, and the prompt if they include replies to it.
        as_sent: A start of the history that holds all of that and should fit one request, if there is one.
        piece: How much to summarize at a time otherwise.
    """

    dropped: list[Json]
    kept: list[Json]
    to_cover: list[Json]
    as_sent: list[Json] | None
    summary_tokens: int
    longest_summary: float
    piece: float
    room: float
    scale: float


def make_plan(messages: list[Json], head: int, pressure: Pressure, joined: int) -> Plan | None:
    """Plan a compaction, or return None if it would gain too little.

    `head` is the weight of the system prompt and the tools. `joined` is as for `cuts_in`.
    """
    planner = _Planner(messages, head, pressure, cuts_in(messages, joined))
    if planner.prompt_can_never_fit():
        return None
    squeezes = {0: _SQUEEZES[:1], 1: _SQUEEZES}.get(pressure.refusals, _SQUEEZES[1:])
    return next(filter(None, map(planner.plan, squeezes)), None)


class _Planner:
    def __init__(self, messages: list[Json], head: int, pressure: Pressure, cuts: list[Boundary]) -> None:
        self._messages, self._head, self._pressure, self._cuts = messages, head, pressure, cuts
        self._code_calls = code_calls_in(messages)
        self._prompt, self._total = cuts[-1].prompts[-1], max(self._weight(messages), 1)
        self._has_summary = self._prompt > 0 and is_summary_message(messages[0])
        self._head_tokens = head * min(pressure.tokens / (head + self._total), _DENSEST)
        self._scale = (pressure.tokens - self._head_tokens) / self._total
        # Give the messages at least half the limit. Otherwise large tool definitions would force a compaction at every
        # turn.
        self._room = max(pressure.limit - self._head_tokens, pressure.limit / 2) / self._scale
        if pressure.refusals:
            self._room = min(self._room, 0.9 * self._total)

    def _weight(self, messages: list[Json]) -> int:
        return estimate_read(messages, self._code_calls)

    def prompt_can_never_fit(self) -> bool:
        """Whether the prompt alone exceeds the window. If so we keep the history, since the next prompt may fit."""
        alone = (self._head + estimate(self._messages[self._prompt])) * min(self._scale, _DENSEST)
        return self._pressure.window is not None and alone > 1.1 * self._pressure.window

    def plan(self, squeeze: float) -> Plan | None:
        room, is_squeezed, was_refused = self._room * squeeze, squeeze < 1, self._pressure.refusals > 0
        if self._total <= room:
            return None
        # Cut text only if its length explains the token count, or if dropping turns was not enough.
        text_room = room if is_squeezed else room * max(self._scale / (_DENSEST if was_refused else 2), 1)
        messages = _without_giants(self._messages, self._prompt, text_room)
        cut = choose(messages, self._cuts, room)
        only_drops_summary = self._has_summary and len(cut.dropped(messages)) == 1
        if self._weight(messages) <= _FULL * room or (only_drops_summary and not is_squeezed):
            cut = Boundary(0, ())
        kept = _with_shorter_results(cut.kept(messages), text_room * (_FULL if was_refused else 1), self._code_calls)
        if is_squeezed and self._weight(kept) > 0.8 * self._total and len(kept) > 1:
            # The kept messages are still too large and cannot be cut, like a server tool's result. Summarize them too.
            cut = Boundary(len(messages), (self._prompt,))
            kept = cut.kept(messages)
        new_summary = min(estimate(messages[0]), room / 3) if self._has_summary and cut.resume else 0
        least_gain = self._total / 20 if is_squeezed else 0 if was_refused else room / 10
        if self._total - self._weight(kept) - new_summary <= least_gain:
            return None
        return self._with_summary(messages, cut, kept, room, shortest=50 if is_squeezed else 500)

    def _with_summary(self, messages: list[Json], cut: Boundary, kept: list[Json], room: float, shortest: int) -> Plan:
        scale, window = self._scale, self._pressure.window or 2 * self._pressure.tokens
        tokens = int(min(room * scale / 6, _LONGEST_SUMMARY))
        free = window - self._head_tokens - tokens - _INSTRUCTION
        # Prefer the longer prefix. The last request sent it, so it is sure to be in the prompt cache.
        starts = [messages[:end] for end in (self._cuts[-1].resume, cut.resume) if cut.resume <= end < len(messages)]
        return Plan(
            dropped=cut.dropped(messages),
            kept=kept,
            to_cover=as_read(messages[: cut.resume], self._code_calls),
            as_sent=next((start for start in starts if self._weight(start) * scale <= free), None),
            summary_tokens=tokens,
            longest_summary=max(2 * tokens / min(scale, _DENSEST), shortest),
            piece=max(_FULL * (free - tokens) / min(scale, _DENSEST), 200),
            room=room,
            scale=scale,
        )


def _without_giants(messages: list[Json], prompt: int, room: float) -> list[Json]:
    """Cut earlier user messages that are larger than the room and got no reply, so they do not push out the rest."""
    unanswered = [n for n in range(prompt) if messages[n]["role"] == messages[n + 1]["role"] == "user"]
    return clip(
        messages,
        [n for n in unanswered if estimate(messages[n]) > room and not is_summary_message(messages[n])],
        room / 10,
    )


def _with_shorter_results(kept: list[Json], room: float, code_calls: set[str]) -> list[Json]:
    if (weight := estimate_read(kept, code_calls)) <= room:
        return kept
    results = [n for n, message in enumerate(kept) if any(b["type"] == "tool_result" for b in blocks_in([message]))]
    others = weight - estimate_read([kept[n] for n in results], code_calls)
    return clip(kept, results, max(_FULL * room - others, room / 10), code_calls)
