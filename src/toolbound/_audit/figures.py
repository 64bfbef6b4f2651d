"""Finds the numbers and identifiers in an answer, and asks whether anything that the model was given holds them."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from decimal import Decimal, localcontext
from typing import Any, NamedTuple

from toolbound._core.text import parse_container

_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {ord("−"): ord("-")}
_SCALES = {"千": 3, "万": 4, "百万": 6, "千万": 7, "亿": 8, "万亿": 12, "k": 3, "K": 3, "M": 6, "B": 9}
_SCALES |= {"thousand": 3, "million": 6, "billion": 9, "%": -2, "percent": -2}
_LIST_NUMBER = re.compile(r"^[ \t>#*_-]*(?:\(\d{1,3}\)|\d{1,3}(?:\.(?=[ \t*]+\S|[^\x00-\x7f])|[)、]))", re.MULTILINE)
_ROUGHLY = re.compile(r"(?:about|around|approx\w*\.?|roughly|nearly|almost|[约近~≈]|大概)\W{0,3}$", re.IGNORECASE)
_TOKEN = re.compile(
    # What joins a number without making a name of it: USD100, 3x4, 2026-01-02T10:00.
    r"(?:USD|RMB|CNY|EUR|GBP|JPY|HKD|(?<=\d)[xT])(?=\d)"
    r"|(?P<name>[A-Za-z]\w*(?:-\w+)*|\d+(?:\.\d+){2,}|(?!\d+[eE]\d{1,2}\b|\d+[xT]\d)\d+[A-Za-z]+\d\w*(?:-\w+)*"
    r"|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})"
    r"|(?P<sign>(?<![\w.%)-])-[$¥€£]?|零下|负)?"
    r"(?P<number>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?(?:[eE][-+]?\d{1,2}\b)?|(?<![\w.\x80-\uffff])\.\d+)"
    r"(?P<scale> ?(?:万亿|百万|千万|[万亿%]|千(?![克米瓦卡])|(?:thousand|million|billion|percent)\b)|[kKMB]\b)?",
    re.ASCII,
)


class Figure(NamedTuple):
    """An identifier has no `value`. A value is `step` or less away from what it was rounded from."""

    text: str
    value: Decimal | None = None
    step: Decimal = Decimal(0)
    scale: int = 0


def figures(text: str, *, in_answer: bool = False) -> Iterator[Figure]:
    # Between ASCII digits a full-width comma parts a list, and marks no thousands.
    text = re.sub(r"(?<=[0-9])，", ", ", text).translate(_FULL_WIDTH)
    text = re.sub(r"\bminus (?=\d)", "-", _LIST_NUMBER.sub("", text) if in_answer else text)
    for found in _TOKEN.finditer(text):
        if found["name"] and any(map(str.isdigit, found["name"])):
            yield Figure(found["name"])
        elif found["number"] and len(found["number"]) > 100:
            yield Figure(found["number"])
        elif found["number"]:
            value = Decimal(("-" if found["sign"] else "") + found["number"].replace(",", ""))
            # The zeros of 1,200 are exact unless the answer says that they are not.
            before = text[max(found.start() - 20, 0) : found.start()] if in_answer else ""
            rough = _ROUGHLY.search(before) or "左右" in text[found.end() : found.end() + 4]
            place = int((value.normalize() if rough and value else value).as_tuple().exponent)
            yield Figure(found[0], value, Decimal(5).scaleb(place - 1), _SCALES.get((found["scale"] or "").strip(), 0))


class Evidence:
    """The values and identifiers in some texts and JSON values."""

    def __init__(self, sources: Iterable[Any]) -> None:
        self._names: set[str] = set()
        self._values: list[Decimal] = []
        for source in sources:
            self._add(source)
        self._values.sort()

    def _add(self, source: Any) -> None:
        if isinstance(source, dict):
            for key, item in source.items():
                self._add(key)
                self._add(item)
        elif isinstance(source, list):
            for item in source:
                self._add(item)
        elif isinstance(source, str):
            # As text, the list [1,250] would read as one number.
            if (parsed := parse_container(source)) is not None:
                return self._add(parsed)
            for figure in figures(source):
                if figure.value is None:
                    self._names.add(figure.text.lower())
                else:
                    self._values += {figure.value, figure.value.scaleb(figure.scale) if figure.scale else figure.value}
        elif isinstance(source, int | float) and not isinstance(source, bool):
            self._values.append(Decimal(str(source)))
        return None

    def supports(self, figure: Figure) -> bool:
        if figure.value is None:
            return figure.text.lower() in self._names
        # "15%" may come from 15 or from 0.15, and "1.2万" from 12,345 or from a column that counts in 万.
        with localcontext(prec=300):
            return any(self._near(figure.value.scaleb(n), figure.step.scaleb(n)) for n in {0, figure.scale})

    def _near(self, value: Decimal, step: Decimal) -> bool:
        first = bisect_left(self._values, value - step)
        return first < len(self._values) and self._values[first] <= value + step
