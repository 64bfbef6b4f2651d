"""Ranks tools for a query, by BM25 over their names, descriptions and parameters, and says what kinds there are.

SQLite's FTS5 would save only the formula. It splits neither `getOrder` nor Chinese, and cannot be used across a fork.
"""

import heapq
import math
import os
import re
import threading
import unicodedata
from collections import Counter, defaultdict, deque
from collections.abc import Container, Iterator, Sequence
from functools import cache, lru_cache
from itertools import chain
from typing import TYPE_CHECKING

from toolbound._core.values import Json
from toolbound._tools.schemas import children

if TYPE_CHECKING:
    import regex

# What a word counts for in a tool's name, in its description's first sentence, in the rest, and in its parameters.
_WEIGHTS = (3.0, 2.0, 0.7, 0.5)
# A word's first letters are a weaker term of their own, marked `*`. They join `repo` and `repository`, and the forms
# of a word in languages whose endings we do not know.
_START_LETTERS = 4
_START_WEIGHT = 0.4
# BM25's usual constants.
_SATURATION = 1.2
_LENGTH_MATTERS = 0.75
# Of a query, a description or a tool's parameters. It bounds the work, whatever a model or a server sends.
_MOST_CHARS = 8_000
_KINDS_CHARS = 1_500
_SAMPLE_BYTES = 48

# Scripts in which spaces do not part words from each other, or from their particles.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_ACCENTS = re.compile("[\u0300-\u036f]")
# Taken off in turn. What is left need not be a word, as long as all forms of a word come to the same.
_ENDINGS = [
    re.compile(ending)
    for ending in (r"(?<=..)s$", r"(?<=...)(?:ing|ed|ion|ment)$", r"(?<=...)[eisy]+$", r"(?<=..([a-z]))\1$")
]
_FILLERS = frozenset(
    re.findall(
        r"\w+",
        """a about an and any are as at be by can could do does for from has have how i if in into is it its
        my need of on or our please s should so that the their them there these this those to want was we what
        when which who will with would you your""",
    )
)
# They tell tools apart, but name no kind.
_COMMON_VERBS = frozenset(("get", "list", "set", "add", "remove", "create", "read", "update", "delete", "find"))


class Index:
    """It is built at the first search, so an agent that never searches pays nothing."""

    def __init__(self, definitions: Sequence[Json]) -> None:
        self._definitions = definitions
        self._built: _Scores | None = None
        # One for each process, since a fork may copy a lock while it is held.
        self._locks: dict[int, threading.Lock] = {}

    def search(self, query: str, among: Container[str], most: int = 5) -> list[str]:
        """The names of the best tools in `among`, best first. Any text is a query, and an exact name ranks first."""
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if self._built is None:
                self._built = _Scores(_named(self._definitions))
        return self._built.ranked(query[:_MOST_CHARS], among)[:most]


class _Scores:
    def __init__(self, tools: list[Json]) -> None:
        self._names: list[str] = [tool["name"] for tool in tools]
        # Catalogues repeat their words, and each is taken apart once.
        terms_of = cache(_terms)
        fields = [[Counter(chain(*map(terms_of, text.split()))) for text in _fields(tool)] for tool in tools]
        usual = [sum(terms.total() for terms in column) / len(tools) or 1 for column in zip(*fields, strict=True)]
        # For each term, how often each tool has it, weighted by the field and its length.
        self._counts: defaultdict[str, dict[str, float]] = defaultdict(dict)
        for name, own in zip(self._names, fields, strict=True):
            for terms, weight, length in zip(own, _WEIGHTS, usual, strict=True):
                share = weight / (1 - _LENGTH_MATTERS + _LENGTH_MATTERS * terms.total() / length)
                for term, count in terms.items():
                    counts = self._counts[term]
                    counts[name] = counts.get(name, 0) + count * share

    def ranked(self, query: str, among: Container[str]) -> list[str]:
        scores: defaultdict[str, float] = defaultdict(float)
        for term in dict.fromkeys(_terms(query)):
            counts = self._counts.get(term, {})
            rarity = math.log(1 + (len(self._names) - len(counts) + 0.5) / (len(counts) + 0.5))
            worth = rarity * _START_WEIGHT if term.endswith("*") else rarity
            for name, count in counts.items():
                scores[name] += worth * count / (_SATURATION + count)
        # In a sentence, `get_order` is surely a tool's name, and `order` is not.
        words = re.findall(r"[\w-]+", query, re.ASCII)
        named = {word for word in words if not re.fullmatch("[A-Z]?[a-z]+", word)} | {query.strip(" \n`'\"")}
        found = (name for name in self._names if (name in scores or name in named) and name in among)
        return sorted(found, key=lambda name: (name not in named, -scores[name], name))


def _named(definitions: Sequence[Json]) -> list[Json]:
    """A toolset has no name, and cannot be loaded by one."""
    return [each for each in definitions if isinstance(each.get("name"), str)]


def _description(tool: Json) -> str:
    return str(tool.get("description") or "")[:_MOST_CHARS]


def _summary_and_rest(tool: Json) -> tuple[str, str]:
    summary, *rest = re.split(r"\.\s|[。\n]", _description(tool).strip(), maxsplit=1)
    return summary, "".join(rest)


def _fields(tool: Json) -> tuple[str, str, str, str]:
    """The outer parameters come first, so that it is the innermost that a huge schema loses."""
    parameters = ""
    waiting = deque([tool.get("input_schema")])
    while waiting and len(parameters) < _MOST_CHARS:
        if isinstance(node := waiting.popleft(), dict):
            # No one description or long list of values may crowd out the other parameters.
            parameters += " " + " ".join(_texts(node))[: _MOST_CHARS // 4]
            waiting += children(node)
    return tool["name"], *_summary_and_rest(tool), parameters


def _texts(node: Json) -> Iterator[str]:
    texts = [node.get("title"), node.get("description"), node.get("const")]
    for keyword in ("properties", "enum"):
        if isinstance(node.get(keyword), dict | list):
            texts += node[keyword]
    return (text for text in texts if isinstance(text, str))


@cache
def _patterns() -> tuple["regex.Pattern[str]", "regex.Pattern[str]"]:
    """One finds unspaced text and words. The other finds the parts of a word such as `getHTTPStatus2`."""
    import regex

    small = r"[^\p{Lu}\d]"
    return (
        regex.compile(rf"(?V1)([{_UNSPACED}]+)|([[\p{{L}}\p{{M}}\d]--[{_UNSPACED}]]+)"),
        regex.compile(rf"\p{{Lu}}+s?(?!{small})|\p{{Lu}}?{small}+|\d+"),
    )


def _terms(text: str) -> list[str]:
    words, parts = _patterns()
    terms: list[str] = []
    for unspaced, word in words.findall(unicodedata.normalize("NFKC", text)):
        # With no dictionary, any character and any pair of them may be a word.
        terms += [*unspaced, *(unspaced[n : n + 2] for n in range(len(unspaced) - 1))]
        # The whole counts too, so that `github` finds `GitHub`.
        for part in dict.fromkeys(map(str.casefold, [word, *parts.findall(word)])):
            if part and part not in _FILLERS:
                stem = _stem(part)
                terms += [stem, f"{stem[:_START_LETTERS]}*"] if len(stem) >= _START_LETTERS else [stem]
    return terms


@lru_cache(maxsize=4096)
def _stem(word: str) -> str:
    # No word is longer, and the endings take quadratic time.
    stem = _ACCENTS.sub("", unicodedata.normalize("NFD", word[:40]))
    for ending in _ENDINGS:
        stem = ending.sub("", stem)
    return stem


def kinds(definitions: Sequence[Json]) -> str:
    """What a model can search for: the words of the tools' names, the most telling first.

    Where descriptions use other words than names, as in another language, a word comes with the start of one.
    """
    tools = sorted(_named(definitions), key=lambda tool: (len(_description(tool)), tool["name"]))
    samples = [_sample(tool) for tool in tools]
    words = [_topics(tool["name"]) for tool in tools]
    usage = Counter(chain(*words))
    holders: defaultdict[str, list[int]] = defaultdict(list)
    spellings: dict[str, str] = {}
    for n, own in enumerate(words):
        # Names such as `api_0412` say nothing.
        is_opaque = all(usage[stem] > max(10, len(tools) / 2) for stem in own)
        for stem, word in (own | _topics(samples[n]) if is_opaque else own).items():
            holders[stem].append(n)
            spellings.setdefault(stem, word)

    text = ""
    for stem in _by_coverage(holders):
        entry, shortest = spellings[stem], holders[stem][0]
        sample = samples[shortest]
        is_foreign = sample and words[shortest].keys().isdisjoint(_terms(_description(tools[shortest])[:200]))
        if is_foreign and stem in words[shortest] and f"({sample})" not in text:
            entry += f" ({sample})"
        if len(text) + len(entry) > min(_KINDS_CHARS, 200 + 20 * len(tools)):
            break
        text += f"{entry}, "
    return text.removesuffix(", ")


def _sample(tool: Json) -> str:
    """The start of a description. It is measured in bytes, since a Chinese character says as much as three letters."""
    summary, _ = _summary_and_rest(tool)
    whole = "".join(filter(str.isprintable, summary[:200]))
    start = whole.encode()[:_SAMPLE_BYTES].decode(errors="ignore")
    return (start if start == whole else re.sub(r" \S{0,12}$", "", start)).strip(" .,，")


def _topics(text: str) -> dict[str, str]:
    """The words that may name a kind, by their stems."""
    words, parts = _patterns()
    found = (part.lower() for unspaced, word in words.findall(text) for part in parts.findall(word) or [unspaced])
    telling = (word for word in found if word not in _FILLERS and word not in _COMMON_VERBS)
    return {_stem(word): word for word in telling if len(word) > 1 and not word.isdigit()}


def _by_coverage(holders: dict[str, list[int]]) -> Iterator[str]:
    """Next comes the word that stands for the most tools not yet spoken for, so a large family hides no small one."""
    covered: Counter[int] = Counter()
    heap = sorted((-float(len(tools)), word) for word, tools in holders.items())
    while heap:
        hoped, word = heapq.heappop(heap)
        worth = math.fsum(0.1 ** covered[n] for n in holders[word])
        if worth < -hoped:
            heapq.heappush(heap, (-worth, word))
        else:
            covered.update(holders[word])
            yield word
