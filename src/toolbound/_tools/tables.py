"""Finds the rows in a result's text: JSON, one JSON value after another, or CSV."""

import csv
import io
import json
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import chain, islice
from typing import Any

from toolbound._tools.jsonable import is_rest

# A dict with more keys is an index, whose entries are rows. A smaller one is a record.
MOST_FIELDS = 100
_MOST_COLUMNS = 1000
_MOST_CELLS = 20_000_000
# A tool may write a few words before and after its data.
_MOST_WORDS = 1000
_SPACE = re.compile(r"\s*")
_NUMBER = re.compile(r"[-+$€£¥￥]*\d[\d,.]*")
_EUROPEAN = re.compile(r"-?(?:\d{1,3}(?:\.\d{3})+|\d+)(?:,\d+)?")
_END_OF_KEPT = re.compile(r"\n\[cut: [\w, ]+\]\Z")


@dataclass
class Table:
    """`items` are records if there are `keys`, and otherwise lists of cells. `path` says where they are in the JSON."""

    columns: list[str]
    items: list[Any]
    keys: list[str] | None = None
    path: list[str | int] = field(default_factory=list)

    def rows(self) -> Iterator[list[Any]]:
        if self.keys is not None:
            return ([item.get(key) for key in self.keys] for item in self.items)
        return (item + [None] * (len(self.columns) - len(item)) for item in self.items)


@dataclass
class Parsed:
    """What a text holds. `data` is its JSON, if any, and `before` and `after` are the words around that."""

    table: Table | None = None
    data: Any = None
    before: str = ""
    after: str = ""


def parse(text: str) -> Parsed:
    if end := _END_OF_KEPT.search(text, max(len(text) - 50, 0)):
        text = text[: end.start()]
    text = text.removeprefix("\ufeff")
    for line in islice(re.finditer(r"(?m)^\s*([\[{])", text[:_MOST_WORDS]), 3):
        values, end_at = _json_values(text, line.start(1))
        before, after = text[: line.start()].strip(), text[end_at:].strip()
        # More JSON after the words would be rows that a query silently leaves out.
        if values and len(after) <= _MOST_WORDS and not re.search(r'(?m)^\s*(\{|\[["\d\[{])', after):
            data = values[0] if len(values) == 1 else values
            return Parsed(_json_table(data), data, before, after)
        if line[1] == "{":
            break
    # MCP's resources begin with a line of ours.
    title = re.match(r"\[Resource .*\]\n", text)
    return Parsed(_csv_table(text[title.end() :] if title else text))


def parse_data(text: str) -> Any:
    """The list or object in a text, if it is JSON that can be written again. Otherwise None."""
    values, end = _json_values(text, len(text) - len(text.lstrip()))
    return values[0] if len(values) == 1 and end == len(text) else None


def _fraction(number: str) -> float | str:
    """A number that a float would change stays text."""
    if not math.isfinite(value := float(number)):
        raise ValueError(f"{number} is not JSON")
    return value if len(number) <= 15 or Decimal(repr(value)) == Decimal(number) else number


# The parser calls our functions as it goes. Without those calls, every other thread would wait until it is done.
_decode = json.JSONDecoder(
    object_hook=lambda fields: fields,
    parse_int=lambda number: int(number),
    parse_float=_fraction,
    parse_constant=_fraction,
).raw_decode


def _json_values(text: str, at: int) -> tuple[list[Any], int]:
    """The lists and objects that follow one another from `at`, and where they end."""
    values = []
    with suppress(ValueError, RecursionError, ArithmeticError):
        while text.startswith(("[", "{"), at):
            value, end = _decode(text, at)
            values.append(value)
            at = space.end() if (space := _SPACE.match(text, end)) else end
    return values, at


def _json_table(data: Any) -> Table | None:
    """Go down through envelopes to the part that holds the most. Rows that are a small part of the whole are none."""
    path: list[str | int] = []
    holder, least = None, _weight(data) / 5
    while isinstance(data, dict | list) and data:
        parts = data if isinstance(data, dict) else dict(enumerate(data[:2]))
        if len(parts) > MOST_FIELDS or (isinstance(data, list) and len(data) > 1):
            table = _rows_table(data, holder)
            table.path = path
            return table if table.items and _weight(data) >= least else None
        if isinstance(data, dict) and (joined := _of_groups(data)):
            joined.path = path
            return joined
        key = max(parts, key=lambda key: _weight(parts[key]))
        holder, data = data, parts[key]
        path.append(key)
    return None


def _of_groups(data: dict[str, Any]) -> Table | None:
    """Several large lists of records, such as one for each region, as one table that says which each row is from."""
    lists = {key: items for key, items in data.items() if isinstance(items, list) and items and type(items[0]) is dict}
    if not lists:
        return None
    largest = max(lists.values(), key=_weight)
    groups = {
        key: items
        for key, items in lists.items()
        if items[0].keys() == largest[0].keys() or _weight(items) > _weight(largest) / 10
    }
    if len(groups) < 2 or sum(map(_weight, groups.values())) < _weight(data) / 2:
        return None
    return _records(
        [{"from_list": key} | row for key, items in groups.items() for row in items if isinstance(row, dict)]
    )


def _weight(value: Any, depth: int = 0) -> float:
    """About how long a value's JSON is, from a sample of each long list."""
    if not isinstance(value, dict | list) or not value or depth > 20:
        return len(value) + 3 if isinstance(value, str) else 5
    items = list(value.values()) if isinstance(value, dict) else value
    sample = items[:: len(items) // MOST_FIELDS + 1]
    keys = 8 * len(items) if isinstance(value, dict) else 0
    return keys + sum(_weight(item, depth + 1) for item in sample) * len(items) / len(sample)


def _rows_table(data: Any, holder: Any) -> Table:
    if isinstance(data, dict):
        data = {key: item for key, item in data.items() if key != "[cut]"}
        if all(isinstance(item, dict) and "key" not in item for item in data.values()):
            return _records([{"key": key} | item for key, item in data.items()])
        return Table(["key", "value"], [[key, item] for key, item in data.items()])
    items = data[:-1] if is_rest(data[-1]) else data
    if all(isinstance(item, list) for item in items):
        if any(items) and all(isinstance(cell, dict) or is_rest(cell) for page in items for cell in page):
            return _records([row for page in items for row in page if isinstance(row, dict)])
        return _lists(*_headed(items, holder))
    if any(isinstance(item, dict) for item in items):
        return _records([item if isinstance(item, dict) else {"value": item} for item in items])
    return _single(items)


def _single(items: list[Any]) -> Table:
    return Table(["value"], [[item] for item in items])


def _is_too_wide(columns: int, rows: int) -> bool:
    return not 0 < columns <= _MOST_COLUMNS or columns * rows > _MOST_CELLS


def _records(items: list[Any]) -> Table:
    keys = list(dict.fromkeys(key for item in items for key in item))
    return _single(items) if _is_too_wide(len(keys), len(items)) else Table(_names(keys), items, keys)


def _lists(header: list[str], items: list[Any]) -> Table:
    width = max(map(len, chain([header], items)))
    if _is_too_wide(width, len(items)):
        return _single(items)
    return Table(_names(header + [""] * (width - len(header))), items)


def _headed(items: list[Any], holder: Any) -> tuple[list[str], list[Any]]:
    """The names for lists of cells, from beside them or from the first of them, and the rest."""
    for key in ("columns", "headers", "header", "fields") if isinstance(holder, dict) else ():
        if isinstance(names := holder.get(key), list) and len(names) == len(items[0]):
            return [str(name.get("name", "") if isinstance(name, dict) else name) for name in names], items
    is_words = all(isinstance(cell, str) and cell and not is_number(cell) for cell in items[0])
    below = list(zip(*items[1:20], strict=False))
    return (items[0], items[1:]) if is_words and any(all(map(is_number, cells)) for cells in below) else ([], items)


def is_number(cell: Any) -> bool:
    return type(cell) in (int, float) or (isinstance(cell, str) and bool(_NUMBER.fullmatch(cell)))


def _names(given: Iterable[str]) -> list[str]:
    """Names that SQL can tell apart, which it does without regard to case."""
    names: dict[str, str] = {}
    for number, each in enumerate(given, 1):
        name = first = re.sub("[\0\ud800-\udfff]", "\ufffd", each).strip() or f"column{number}"
        copies = 1
        while name.lower() in names:
            copies += 1
            name = f"{first} ({copies})"
        names[name.lower()] = name
    return list(names.values())


def _csv_table(text: str) -> Table | None:
    first, second, *_ = [*text[:20_000].lstrip("\r\n").split("\n", 2), ""]
    delimiter = max("\t,;", key=first.count)
    # The lines of a log may have a comma each, but then the first is like the next.
    if delimiter not in first or re.sub(r"\d+", "0", first) == re.sub(r"\d+", "0", second):
        return None
    # In TSV a quote may be just a character.
    for quote in ('"', None)[: 1 + (delimiter == "\t")]:
        with suppress(csv.Error, StopIteration):
            lines = io.StringIO(text, newline="")
            reader = csv.reader(lines, delimiter=delimiter, quotechar=quote, skipinitialspace=True, strict=True)
            header = next(row for row in reader if row)
            if re.match(r"\d+[-/:.]\d", header[0]) or any(name.count(" ") > 6 for name in header):
                return None
            items = [row for row in reader if row]
            if len(items) > 1 and sum(len(row) == len(header) > 1 for row in items) >= 0.9 * len(items):
                return _lists(header, _with_points(items) if delimiter == ";" else items)
    return None


def _with_points(items: list[list[str]]) -> list[list[str]]:
    """Spreadsheets put semicolons between cells where the comma is the decimal sign, and a point groups digits."""
    columns = {n for row in items for n, cell in enumerate(row) if "," in cell and _EUROPEAN.fullmatch(cell)}
    return [
        [
            cell.replace(".", "").replace(",", ".") if n in columns and _EUROPEAN.fullmatch(cell) else cell
            for n, cell in enumerate(row)
        ]
        for row in items
    ]
