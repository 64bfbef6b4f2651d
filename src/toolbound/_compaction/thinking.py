"""Endpoints differ on thinking: some reject what an edit has made stale, and some want it ahead of every reply."""

from toolbound._core.blocks import blocks_in, is_thinking, is_unsigned, without_thinking
from toolbound._core.entries import Replied
from toolbound._core.state import State
from toolbound._core.text import canonical
from toolbound._core.values import Json

# For a reply whose own thinking is lost, or that the endpoint did not write.
_PLACEHOLDER = [{"type": "thinking", "thinking": "…"}]


def without_void_signatures(before: list[Json], after: list[Json]) -> list[Json]:
    """Drop signed thinking from the first changed message on, because a signature covers everything before it."""
    changed = (n for n, (old, new) in enumerate(zip(before, after, strict=False)) if old != new)
    intact = next(changed, len(after))
    return after[:intact] + without_thinking(
        after[intact:], lambda block: is_thinking(block) and not is_unsigned(block)
    )


def without_unsigned(messages: list[Json]) -> list[Json]:
    return without_thinking(messages, is_unsigned)


def has_set_aside(state: State) -> bool:
    return any(reply.unsigned for reply in _replies(state))


def with_thinking(state: State, messages: list[Json]) -> list[Json]:
    """The history with thinking ahead of each reply: the reply's own, where the record has it."""
    own = {
        canonical([block for block in reply.content if not is_thinking(block)]): thinking
        for reply in _replies(state)
        if (thinking := [*reply.unsigned, *filter(is_thinking, reply.content)])
    }

    def restored(message: Json) -> Json:
        blocks = list(blocks_in([message]))
        if message["role"] != "assistant" or any(map(is_thinking, blocks)):
            return message
        return message | {"content": [*own.get(canonical(blocks), _PLACEHOLDER), *blocks]}

    return list(map(restored, messages))


def _replies(state: State) -> list[Replied]:
    return [entry for run in state.ancestry() for entry in run.entries if isinstance(entry, Replied)]
