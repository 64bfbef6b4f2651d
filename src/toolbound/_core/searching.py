"""The words by which a run is found, in a form that every database compares alike.

A run's row has the words of its prompt, so that a search need not read entries, which may hold pictures. They are not
masked, and only narrow a search down: whoever shows its results must match them against what the reader may see.
"""

import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from toolbound._core.entries import Started
from toolbound._core.text import printable, text_of, to_json
from toolbound._core.values import Identity

# In bytes. A run's row is rewritten several times, and every figure scans it, so a longer prompt stays out of it.
_LONGEST_INDEXED = 1000
_LARGE_FILES = 10_000


class Indexed(NamedTuple):
    """Columns of `runs`.

    Attributes:
        unindexed: 0, or the size of a prompt that a search must read, with its files.
        caption: For a short prompt with large files, what stands in for its entry in a list, which shows only text.
    """

    words: str
    unindexed: int = 0
    caption: str | None = None


def folded(text: str) -> str:
    """Without the differences that nobody means in a search: of case, of width, and of how an accent is encoded."""
    # Whether an i has a dot depends on the language of whoever changed its case.
    return unicodedata.normalize("NFKC", text).casefold().replace("i\u0307", "i").replace("\u0131", "i")


def words_in(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(folded(text).split()))


def has_all(words: Sequence[str], *texts: str) -> bool:
    """Whether each of the words is part of one of the texts."""
    whole = folded(" ".join(texts)) if words else ""
    return all(word in whole for word in words)


def indexed(started: Started, conversation: str) -> Indexed:
    last = started.messages[-1] if started.messages else None
    content = last.get("content") if isinstance(last, dict) else None
    prompt = text_of(content)
    # SQL can ignore the case of the other names, where they are.
    caller = Identity.of(started.caller).id or ""
    names = [name for name in (started.run_id, conversation, caller) if not name.isascii()]
    is_short = len(prompt) <= _LONGEST_INDEXED and len(prompt.encode(errors="replace")) <= _LONGEST_INDEXED
    words = printable(" ".join(words_in(" ".join([*names, prompt if is_short else ""]))))
    if not is_short:
        return Indexed(words, unindexed=_size(content))
    has_files = _size(content) > _LARGE_FILES
    return Indexed(words, caption=to_json({"messages": [{"content": prompt}]}) if has_files else None)


def _size(value: object) -> int:
    if isinstance(value, dict | list):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 0
