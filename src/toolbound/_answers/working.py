"""Finds how an answer may have worked a figure out: as a sum, a difference or a small multiple of others.

Given enough numbers, almost any figure can be made. So it uses only those that the answers themselves have stated, and
the longer the working, the nearer to the figure its parts must stand.
"""

from collections.abc import Iterable, Iterator
from decimal import Decimal
from itertools import combinations

from toolbound._answers.figures import Evidence, Figure, figures
from toolbound._answers.sentences import has

_MOST_TIMES, _MOST_TERMS = 9, 12
# How many of the figures nearest to it may go into a working of two parts, and of three.
_FOR_PAIRS, _FOR_TRIPLES = 8, 3


_RECKONS = (
    r"[+=×＋＝]|\b(?:total|together|in all|plus|minus|remaining|difference|each|per)\b|共|合计|总|加上|减去|[剩差]|每"
)


class Reckoner:
    """Goes through a conversation's answers in order."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._stated: list[Decimal] = []
        self._worked: dict[Decimal, str] = {}

    def read(self, answer: str) -> list[tuple[Figure, str | None]]:
        """Each figure with its working, which is empty if the evidence holds it, and None if nothing supports it."""
        found = list(figures(answer, in_answer=True))
        workings: list[str | None] = ["" if self._evidence.supports(each) else None for each in found]
        is_reckoning = has(_RECKONS, answer)
        # A total may come before its parts, and one result may go into the next.
        for _ in range(2):
            for place, figure in enumerate(found):
                if workings[place] is None and _is_amount(figure) and (is_reckoning or not _is_small(figure)):
                    before, after = (
                        _amounts(found, workings, range(place - 1, -1, -1)),
                        _amounts(found, workings, range(place + 1, len(found))),
                    )
                    workings[place] = self._working(figure, before, after)
        self._stated = [*_amounts(found, workings, range(len(found) - 1, -1, -1)), *self._stated][:200]
        return list(zip(found, workings, strict=True))

    def _working(self, figure: Figure, before: list[Decimal], after: list[Decimal]) -> str | None:
        assert figure.value is not None
        wanted = figure.value.scaleb(figure.scale)
        if known := self._worked.get(wanted) or self._evidence.totals.get(wanted):
            return known
        near = list(dict.fromkeys([*before[:_FOR_PAIRS], *after[:_FOR_TRIPLES], *self._stated]))[:_FOR_PAIRS]
        rows = (before, after, self._stated)
        # Only a figure with decimals can have been rounded.
        slack = figure.step if wanted != wanted.to_integral_value() else 0
        for value, working in _workings(near, rows):
            if abs(value - abs(wanted)) <= slack:
                self._worked[wanted] = working
                return working
        return None


def _is_amount(figure: Figure) -> bool:
    return figure.value is not None and not figure.is_time and not figure.is_ending and figure.scale >= 0


def _is_small(figure: Figure) -> bool:
    """Any few numbers can make a single digit, so that counts as worked out only if the answer does sums."""
    return len(figure.text) == 1


def _amounts(found: list[Figure], workings: list[str | None], places: Iterable[int]) -> list[Decimal]:
    supported = (found[place] for place in places if workings[place] is not None and _is_amount(found[place]))
    return [abs(each.value.scaleb(each.scale)) for each, _ in zip(supported, range(200), strict=False) if each.value]


def _workings(near: list[Decimal], rows: Iterable[list[Decimal]]) -> Iterator[tuple[Decimal, str]]:
    counts = sorted({2, *(int(each) for each in near if 2 <= each <= _MOST_TIMES and each == int(each))})
    for one, other in combinations(near, 2):
        yield one + other, f"{one:f} + {other:f}"
        yield abs(one - other), f"{max(one, other):f} - {min(one, other):f}"
    for one in near:
        yield from ((times * one, f"{times} × {one:f}") for times in counts if times == 2 or times != one)
    for row in rows:
        for count in range(3, min(len(row), _MOST_TERMS) + 1):
            yield sum(row[:count], Decimal(0)), " + ".join(f"{each:f}" for each in row[:count])
    for three in combinations(near[:_FOR_TRIPLES], 3):
        yield sum(three, Decimal(0)), " + ".join(f"{each:f}" for each in three)
    for one, other in combinations(near[:_FOR_TRIPLES], 2):
        yield from ((times * (one + other), f"{times} × ({one:f} + {other:f})") for times in counts)
