"""Ranks tools for a query, by BM25 over their names, descriptions and parameters, and says what kinds there are.

SQLite's FTS5 would save only the formula: it splits neither `getOrder` nor Chinese, and a connection cannot cross a fork.
"""

import math
import os
import re
import threading
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

from toolbound._core.values import Json

if TYPE_CHECKING:
    import regex

# What a word counts for in a tool's name, in its description and in its parameters.
_WEIGHTS = (3.0, 1.0, 0.5)
# BM25's usual constants.
_SATURATION = 1.2
_LENGTH_MATTERS = 0.75
# Of a query or a field. It bounds the work, whatever a model or a server sends.
_MOST_CHARS = 4_000
_KINDS_CHARS = 1_500

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_ACCENTS = re.compile("[\u0300-\u036f]")
_ENDING = re.compile(r"(?<=...)(?:ies|ied|ing|ed|es|(?<![sui])s|e|y)$")
_FILLERS = frozenset(
    re.findall(
        r"\w+",
        """a about all an and any are as at be by can could do does for from has have how i if in into is it its me
        my need of on or our please s should so that the their them there these this those to us want was we what
        when which who will with would you your""",
    )
)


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
                self._built = _Scores(self._definitions)
        return [name for name in self._built.ranked(query[:_MOST_CHARS]) if name in among][:most]


class _Scores:
    def __init__(self, definitions: Sequence[Json]) -> None:
        tools = [each for each in definitions if isinstance(each.get("name"), str)]
        self._names: list[str] = [tool["name"] for tool in tools]
        terms_of = cache(_terms)
        fields = [
            [[term for chunk in text[:_MOST_CHARS].split() for term in terms_of(chunk)] for text in _fields(tool)]
            for tool in tools
        ]
        usual = [sum(map(len, column)) / len(tools) or 1 for column in zip(*fields, strict=True)]
        # For each term, how often each tool has it, weighted by the field and its length.
        self._counts: defaultdict[str, dict[str, float]] = defaultdict(dict)
        for name, own in zip(self._names, fields, strict=True):
            for terms, weight, length in zip(own, _WEIGHTS, usual, strict=True):
                share = weight / (1 - _LENGTH_MATTERS + _LENGTH_MATTERS * len(terms) / length)
                for term, count in Counter(terms).items():
                    counts = self._counts[term]
                    counts[name] = counts.get(name, 0) + count * share

    def ranked(self, query: str) -> list[str]:
        scores: defaultdict[str, float] = defaultdict(float)
        for term in dict.fromkeys(_terms(query)):
            counts = self._counts.get(term, {})
            rarity = math.log(1 + (len(self._names) - len(counts) + 0.5) / (len(counts) + 0.5))
            for name, count in counts.items():
                scores[name] += rarity * count / (_SATURATION + count)
        if query.strip() in self._names:
            scores[query.strip()] = math.inf
        return sorted(scores, key=lambda name: (-scores[name], name))


def _fields(tool: Json) -> tuple[str, str, str]:
    return tool["name"], str(tool.get("description") or ""), " ".join(_texts(tool.get("input_schema")))


def _texts(schema: Any) -> Iterator[str]:
    from toolbound._tools.schemas import nodes

    for node in nodes(schema):
        for keyword in ("properties", "enum"):
            if isinstance(node.get(keyword), dict | list):
                yield from (each for each in node[keyword] if isinstance(each, str))
        yield from (node[keyword] for keyword in ("description", "const") if isinstance(node.get(keyword), str))


@cache
def _word_pattern() -> "regex.Pattern[str]":
    import regex

    lower = rf"[[\p{{L}}\p{{M}}]--[\p{{Lu}}{_UNSPACED}]]"
    return regex.compile(rf"(?V1)([{_UNSPACED}]+)|(\p{{Lu}}+(?:s\b|(?!{lower}))|\p{{Lu}}?{lower}+|\d+)")


def _terms(text: str) -> list[str]:
    terms: list[str] = []
    for run, word in _word_pattern().findall(unicodedata.normalize("NFKC", text)):
        if run:
            terms += [*run, *(run[n : n + 2] for n in range(len(run) - 1))]
        elif (word := word.casefold()) not in _FILLERS:
            terms.append(_ENDING.sub("", _ACCENTS.sub("", unicodedata.normalize("NFD", word))))
    return terms


def kinds(definitions: Sequence[Json]) -> str:
    """The words that tell a model what it can search for."""
    names = (str(each.get("name", "")) for each in definitions)
    counts = Counter(word.casefold() for name in names for _, word in _word_pattern().findall(name) if word.isalpha())
    return ", ".join(word for word, _ in counts.most_common())[:_KINDS_CHARS].rpartition(",")[0]
