"""Finds the numbers and identifiers in an answer, and asks whether anything that the model was given holds them."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from decimal import Decimal, localcontext
from typing import Any, NamedTuple

from toolbound._core.text import parse_container, to_json

_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {ord("−"): ord("-")}
_MOST_ROWS = 50
_SCALES = {"千": 3, "万": 4, "百万": 6, "千万": 7, "亿": 8, "万亿": 12, "k": 3, "K": 3, "M": 6, "B": 9}
_SCALES |= {"thousand": 3, "million": 6, "billion": 9, "%": -2, "percent": -2}
_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*\.?"

_NUMBERING = re.compile(
    r"(?:^[ \t>#*_-]*|(?<=[;:。]) ?(?<!\d:))(?:\(\d{1,3}\)|\d{1,3}(?:\.(?=[ \t*]+\S|[^\x00-\x7f])|\)))"
    r"|^[ \t>#*_-]*\d{1,3}、|\bStep \d+|第\d+步|\d\ufe0f?\u20e3",
    re.MULTILINE,
)
_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?:Z|[-+]\d\d:?\d\d)?)?")
_TIME_BEFORE = re.compile(rf"(?:\d[:/.-]|\d[点时]|\dT|\d(?:st|nd|rd|th), |{_MONTH} (?:\d+\w*, )?|\b(?:in|since|the) )$")
_TIME_AFTER = re.compile(rf"[:/-]\d|[年月日号点时]| ?[AaPp]\.?[Mm]\b|st\b|nd\b|rd\b|th\b| {_MONTH}")
_ROUGH_BEFORE = re.compile(
    r"(?:about|around|approx\w*\.?|roughly|nearly|almost|over|under|than|[~≈]|大概|超过|(?<![预合签条契解违节邀])约"
    r"|(?<![最附靠邻])近)[为有是]?\W{0,3}$",
    re.IGNORECASE,
)
_ENDING_BEFORE = re.compile(
    r"(?:end(?:ing|s)(?: in| with)?|last (?:\w+ )?digits|[*x.•…]{3}|尾号|[末后][四4]位)\W{0,4}[为是]?\W{0,2}$", re.I
)
_CLOCK = re.compile(r"(?<![\d:])([01]?\d|2[0-4]):([0-5]\d)(?::[0-5]\d)?(?![\d:])")
_ROUGH_AFTER = re.compile(r"[多余+]|.{0,2}左右")
_TOKEN = re.compile(
    # Letters that touch a number without making it an identifier: USD100, 3x4, 2026-01-02T10:00.
    r"(?:USD|RMB|CNY|EUR|GBP|JPY|HKD|(?<=\d)[xT])(?=\d)"
    r"|(?P<name>[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|[A-Za-z][A-Za-z0-9]*(?:[-_][A-Za-z0-9]+)*|\d+(?:\.\d+){2,}"
    r"|\d+-[A-Z]{2,}[\w-]*|0\d{2,}\b|(?!\d+[eE]\d{1,2}\b|\d+[xT]\d)\d+[A-Za-z]+\d\w*(?:-\w+)*)"
    # A dash after a number and its unit, as in 3天-5天, is a range.
    r"|(?P<sign>(?<![\w.%)-])(?<!\d[^\x00-\x7f])(?<!\d[^\x00-\x7f]{2})-[$¥€£]?|零下|负)?"
    r"(?P<number>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?(?:[eE][-+]?\d{1,2}\b)?|(?<![\w.\x80-\uffff])\.\d+)"
    r"(?P<scale> ?(?:万亿|百万|千万|[万亿%]|千(?![克米瓦卡])|(?:thousand|million|billion|percent)\b)|[kKMB]\b)?",
    re.ASCII,
)


class Figure(NamedTuple):
    """A number or an identifier. An identifier has no `value`. A number may have been rounded by up to `step`.

    `is_ending` means that it is given as the end of a longer one, as in "ending in 1239".
    """

    text: str
    value: Decimal | None = None
    step: Decimal = Decimal(0)
    scale: int = 0
    is_time: bool = False
    is_ending: bool = False


def figures(text: str, *, in_answer: bool = False) -> Iterator[Figure]:
    # After an ASCII digit, a full-width comma separates list items. It is not a thousands separator.
    text = re.sub(r"(?<=[0-9])，", ", ", text).translate(_FULL_WIDTH)
    text = re.sub(r"\bminus (?=\d)", "-", _NUMBERING.sub(" ", text) if in_answer else text)
    text = re.sub(r"\b(\d{1,9})万(\d)千", r"\1.\2万", text, flags=re.ASCII)
    for found in _TOKEN.finditer(text):
        before = text[max(found.start() - 20, 0) : found.start()] if in_answer else ""
        if found["name"] and any(map(str.isdigit, found["name"])):
            yield Figure(found["name"], is_ending=bool(_ENDING_BEFORE.search(before)))
        elif found["number"] and len(found["number"]) > 100:
            yield Figure(found["number"])
        elif found["number"]:
            yield _number(found, before)


def _number(found: re.Match[str], before: str) -> Figure:
    value = Decimal(("-" if found["sign"] else "") + found["number"].replace(",", ""))
    # 1,200 is exact unless the answer says "about" or similar, and 0 is always exact.
    rough = _ROUGH_BEFORE.search(before) or _ROUGH_AFTER.match(found.string, found.end())
    place = int((value.normalize() if rough else value).as_tuple().exponent)
    step = Decimal(5).scaleb(place - 1) if value else Decimal(0)
    is_time = bool(_TIME_BEFORE.search(before) or _TIME_AFTER.match(found.string, found.end()))
    scale = _SCALES.get((found["scale"] or "").strip(), 0)
    return Figure(found[0], value, step, scale, is_time, bool(_ENDING_BEFORE.search(before)))


def _is_long_number(part: str) -> bool:
    return 5 <= len(part) <= 100 and part.isdecimal() and not part.startswith("0")


def _numbers_in(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Decimal]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _numbers_in(item, (*path, key))
    elif isinstance(value, int | float) and not isinstance(value, bool):
        yield path, Decimal(str(value))


class Evidence:
    """The values and identifiers in some texts and JSON values."""

    def __init__(self, sources: Iterable[Any]) -> None:
        self._names: set[str] = set()
        self._values: list[Decimal] = []
        # Parts of timestamps are kept separately. Otherwise any `updated_at` would count as evidence for six small
        # numbers.
        self._times: set[int] = set()
        # The total of each field over a list of records, with its working.
        self.totals: dict[Decimal, str] = {}
        for source in sources:
            self._add(source)
        self._values.sort()

    def add_dates(self, given: Any) -> None:
        """The dates in a successful call's input say what its result is about."""
        for stamp in _TIMESTAMP.findall(to_json(given)):
            self._add_text(stamp)

    def _add(self, source: Any) -> None:
        # As text, the list [1,250] would read as one number.
        if isinstance(source, str) and (parsed := parse_container(source)) is not None:
            source = parsed
        if isinstance(source, list) and 1 < len(source) <= _MOST_ROWS:
            self._add_totals(source)
        if isinstance(source, dict | list):
            for item in [*source, *source.values()] if isinstance(source, dict) else source:
                self._add(item)
        elif isinstance(source, str):
            self._add_text(source)
        elif isinstance(source, int | float) and not isinstance(source, bool):
            self._values.append(Decimal(str(source)))

    def _add_totals(self, rows: list[Any]) -> None:
        fields = [dict(_numbers_in(row)) for row in rows]
        for path in set(fields[0]).intersection(*fields):
            column = [row[path] for row in fields]
            self.totals.setdefault(sum(column, Decimal(0)), " + ".join(f"{each:f}" for each in column))

    def _add_text(self, text: str) -> None:
        for stamp in _TIMESTAMP.findall(text):
            parts = [int(part) for part in re.findall(r"\d{1,4}", stamp)[:6]]
            self._times.update(parts, [(hour - 1) % 12 + 1 for hour in parts[3:4]])
        for hour, minute in _CLOCK.findall(text):
            self._times.update([int(hour), (int(hour) - 1) % 12 + 1, int(minute)])
        # A comma right after a word, with no space, suggests CSV. Its commas separate fields, not thousands.
        if re.search(r"^[^\s,]*[^\s\d,],[^\s,]", text, re.MULTILINE) and '"' not in text:
            text = text.replace(",", ", ")
        for figure in figures(_TIMESTAMP.sub(" ", text)):
            if figure.value is None:
                self._names.add(figure.text.lower())
                # "Certificate 7504069" is `certificate_7504069`. A short number could be there by chance.
                self._values += (Decimal(part) for part in re.split("[-_]", figure.text) if _is_long_number(part))
            else:
                self._values += {figure.value, figure.value.scaleb(figure.scale) if figure.scale else figure.value}

    def supports(self, figure: Figure) -> bool:
        if figure.is_ending and any(str(each).endswith(figure.text.lower()) for each in (*self._names, *self._values)):
            return True
        if figure.value is None:
            return figure.text.lower() in self._names
        if figure.is_time and figure.value in self._times:
            return True
        # "15%" may come from 15 as well as from 0.15.
        with localcontext(prec=300):
            scales = {figure.scale, max(figure.scale, 0)}
            return any(self._near(figure.value.scaleb(n), figure.step.scaleb(n)) for n in scales)

    def _near(self, value: Decimal, step: Decimal) -> bool:
        first = bisect_left(self._values, value - step)
        return first < len(self._values) and self._values[first] <= value + step
