"""A note that says where a history repeats a sensitive value, after the call that held it was summarized away.

It gives places and never the values, which a tool may have written and which must not come to stand as the user's
words. A text is known by its length, so a place outlasts JSON, a repair and the loss of other messages.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import pairwise

from toolbound._core import wording
from toolbound._core.blocks import text_block
from toolbound._core.text import parse_container, text_of
from toolbound._core.values import Json
from toolbound.history._repairs.summaries import blocks_of

# These words must not change. The note is two blocks and a typed prompt is one, so nobody types a note that hides a
# call's input from its approver.
_OPENING = f"{wording.UNSHOWN} Displays mask these places."
_LIST = f"{wording.UNSHOWN} The places:"
# A text's length, which of the texts of that length it is, and a value's start and size. Values come in short pieces.
_PLACE = re.compile(r"\b(\d{1,9})\.(\d{1,9})\.(\d{1,9})\.(\d{1,2})\b")
_SHAPE = frozenset(("type", "id", "tool_use_id", "signature", "cache_control"))


def note_of_secrets(secrets: Collection[str], messages: list[Json]) -> list[Json]:
    """A note with a place for each of the secrets that the messages hold and do not yet point to, if any."""
    if not secrets or not (left := set(secrets) - noted_secrets(messages)):
        return []
    places: list[str] = []
    # The longest texts come first, since they are the least likely to share their length.
    for length, texts in sorted(_by_length(messages).items(), reverse=True):
        for number, text in enumerate(texts):
            found = sorted(secret for secret in left if secret in text)
            places += (f"{length}.{number}.{text.index(secret)}.{len(secret)}" for secret in found)
            left.difference_update(found)
    return [text_block(_OPENING), text_block(f"{_LIST} {', '.join(places)}.")] if places else []


def noted_secrets(messages: list[Json]) -> set[str]:
    said = ([text_of([block]) for block in blocks_of(message)] for message in messages if message.get("role") == "user")
    lists = (text for each in said for first, text in pairwise(each) if first == _OPENING and text.startswith(_LIST))
    places = [map(int, place) for text in lists for place in _PLACE.findall(text)]
    texts = _by_length(messages) if places else {}
    found = (text[at : at + size] for length, n, at, size in places for text in texts.get(length, [])[n : n + 1])
    # As everywhere, masking a shorter value would leave nothing to read.
    return {secret for secret in found if len(secret.encode(errors="replace")) >= 3}


def _by_length(messages: list[Json]) -> dict[int, list[str]]:
    texts = defaultdict(list)
    for text in (text for message in messages for text in _texts_in(message.get("content"))):
        if not text.startswith((_OPENING, _LIST)):
            texts[len(text)].append(text)
    return texts


def _texts_in(content: object) -> Iterator[str]:
    """In an order that does not depend on that of the keys, which a database may change."""
    left = [content]
    while left:
        value = left.pop()
        if isinstance(value, dict):
            left += (value[key] for key in sorted(value, key=str, reverse=True) if key not in _SHAPE)
        elif isinstance(value, list):
            left += reversed(value)
        elif value is not None:
            yield str(value)
            # JSON may spell a value otherwise.
            if isinstance(value, str) and "\\" in value:
                left.append(parse_container(value))
