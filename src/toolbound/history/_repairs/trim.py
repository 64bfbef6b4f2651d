"""Fits a history to a token budget."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from toolbound._core.blocks import SERVER_CALLS, is_programmatic, without_thinking
from toolbound._core.code_calls import as_read, code_calls_in
from toolbound._core.errors import DefinitionError
from toolbound._core.text import text_of
from toolbound._core.values import Json, require_number
from toolbound._core.wording import DROPPED, NOTE, TOOL_OUTPUT
from toolbound.history._models import restrictions
from toolbound.history._repairs.doubts import carried_by, carrying, note_of_calls, note_of_lost, seen_in, with_carried
from toolbound.history._repairs.orphans import without_orphans
from toolbound.history._repairs.secret_places import note_of_secrets, noted_secrets
from toolbound.history._repairs.summaries import blocks_of, joined, parted, without_summarised
from toolbound.history._rules.pairing import id_of
from toolbound.history._values import plain

# The most that the API charges for one image, which it scales down first.
_IMAGE_TOKENS = 5_000
_TOKENS_PER_VALUE = 4


def estimate_tokens(messages: Iterable[Any]) -> int:
    """Estimate the tokens in some messages, without asking the API. The estimate errs on the high side.

    It counts a token for every two bytes of UTF-8, which is 1.5 for a Chinese character. Every value adds 4, and an
    image counts as 5,000. A document that is given by URL or file id counts as an image. The calls that the model's
    code made and their results count as nothing, since the model does not read them.

    Args:
        messages: The messages, as dicts or SDK objects.
    """
    return _estimate_read(plain(list(messages)))


def _estimate_read(messages: list[Json]) -> int:
    return _estimate(as_read(messages, code_calls_in(messages)))


def _estimate(value: Any) -> int:
    if isinstance(value, dict):
        match value:
            case {"type": "image", "source": dict()} | {"type": "document", "source": {"type": "url" | "file"}}:
                return _IMAGE_TOKENS
        return sum(_half_bytes(key) + _estimate(item) for key, item in value.items())
    if isinstance(value, list):
        return sum(map(_estimate, value))
    return _TOKENS_PER_VALUE + _half_bytes(value)


def _half_bytes(value: object) -> int:
    return len(str(value).encode(errors="replace")) // 2


def trim(
    messages: Iterable[Any],
    *,
    max_tokens: int,
    count: Callable[[list[Json]], int] | None = None,
    model: str | None = None,
) -> list[Json]:
    """Drop the oldest turns until the rest fits, and return the new list. A turn runs from one prompt to the next.

    If the newest turn alone is too long, its oldest rounds of calls are dropped too. Its prompt and its last round
    always stay, even if they exceed `max_tokens`. So does a summary of earlier turns.

    A note at the start names the tools of the dropped calls, and keeps any other reason to doubt a later write.
    Citations of the dropped part are removed, and the others are renumbered.

    Args:
        messages: The history. It is not modified.
        max_tokens: The most tokens to keep.
        count: A function that returns the tokens in a list of messages, in place of `estimate_tokens`. It is called
            about log2(turns) times, always with a valid history.
        model: The model that will read the result. Thinking is kept after a cut only if this model is known to accept
            thinking whose earlier messages have changed.
    """
    require_number("max_tokens", max_tokens, zero=True)
    messages = list(messages)
    history: list[Json] = plain(messages)
    if not all(isinstance(message, dict) for message in history):
        raise DefinitionError("trim takes a list of messages. For a request body, pass its `messages`.")
    count, dropped = count or _estimate_read, carried_by(messages)
    head, tail = parted(still_read := without_summarised(history))
    cuts = [*([_Cut(0, 0, 0)] if still_read != history else []), *_cuts(tail, summarised=bool(head))]
    if not cuts or count(history) <= max_tokens:
        return with_carried(history, dropped)

    before, secrets = seen_in(history, dropped), noted_secrets(history)

    def rest(cut: _Cut) -> list[Json]:
        kept = [*tail[cut.prompt : cut.gap], *tail[cut.resume :]]
        if cut.prompt and any(map(_is_result, blocks := blocks_of(kept[0]))):
            kept[0] = kept[0] | {"content": [block for block in blocks if not _is_result(block)]}
        left = [*head, *kept]
        note = note_of_lost(before.plain, left, DROPPED) + note_of_calls(before, left) + note_of_secrets(secrets, left)
        kept = without_orphans(history, joined(head, note, kept))
        return kept if restrictions(model).binds is False else without_thinking(kept)

    least = bisect_left(cuts, True, hi=len(cuts) - 1, key=lambda cut: count(rest(cut)) <= max_tokens)
    return carrying(rest(cuts[least]), before, dropped)


class _Cut(NamedTuple):
    """Keeps the messages from `prompt` up to `gap`, and those from `resume` on."""

    prompt: int
    gap: int
    resume: int


def _is_result(block: Json) -> bool:
    return "tool_use_id" in block


def _has_prompt(message: Json) -> bool:
    blocks = blocks_of(message)
    return not blocks or not all(_is_result(b) or text_of([b]).startswith((NOTE, TOOL_OUTPUT)) for b in blocks)


def _cuts(messages: list[Json], *, summarised: bool) -> list[_Cut]:
    """The cuts that separate no call from its result, smallest first.

    After a summary there may be no prompt, because the summary replaced it.
    """
    prompts: list[int] = []
    replies: list[int] = []
    called_at: dict[str, int] = {}
    last_call = 0
    previous: object = None
    for i, message in enumerate(messages):
        role, blocks = message.get("role"), blocks_of(message)
        if role == "assistant" and previous != "assistant":
            replies.append(i)
        for block in blocks:
            if block.get("type") in ("tool_use", *SERVER_CALLS):
                called_at[id_of(block, "id")] = last_call = i
            if (needed := _call_needed_by(block)) is not None:
                for places in (prompts, replies):
                    while places and places[-1] > called_at.get(needed, i):
                        places.pop()
        # A prompt may share its message with the results of the turn before. The loop's own notes do not count as
        # prompts.
        if role == "user" and _has_prompt(message) and previous != "prompt":
            prompts.append(i)
            role = "prompt"
        previous = "prompt" if previous == "prompt" and role == "user" else role
    cuts = [_Cut(prompt, prompt + 1, prompt + 1) for prompt in prompts if prompt]
    newest = prompts[-1] if prompts else 0
    if (prompts or summarised) and (rounds := [reply for reply in replies if newest <= reply <= last_call]):
        cuts += [_Cut(newest, rounds[0], reply) for reply in rounds[1:]]
    return cuts


def _call_needed_by(block: Json) -> str | None:
    """A result needs its call, and a call that code made needs the server call that runs the code."""
    if _is_result(block):
        return id_of(block, "tool_use_id")
    return id_of(block["caller"], "tool_id") if is_programmatic(block) else None
