"""A program that runs one SELECT over some rows. It imports only the standard library, so that it starts quickly.

It reads a line of JSON with the job and then lines with rows, and writes `{"rows": [...]}` or `{"error": "..."}`.
"""

import decimal
import json
import math
import re
import sqlite3
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from decimal import Decimal
from functools import partial
from typing import Any

_MOST_MEMORY = 256_000_000
_LONGEST_VALUE = 25_000_000
_LONGEST_SQL = 100_000
# A window adds whole units and fractions apart, as integers, with this many decimal places.
_PLACES = 12
_READS = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE)
_AMOUNT = re.compile(
    r"([-+]?)([$€£¥￥]?)(-?(?:\d{1,3}(?:,\d{3})+|\d{1,60}|(?=\.))(?:\.\d{1,60})?(?:[eE][-+]\d\d?)?)", re.ASCII
)
# Numbers that are names: with a leading zero, or a telephone's plus.
_CODE, _PHONE = re.compile(r"0\d+|\d+[eE]\d+"), re.compile(r"\+\d{7,}")
# SQLite would calculate with such a text as far as it reads as a number, and say nothing.
_LIKE_AN_AMOUNT = re.compile(r"[-+( ]*(?:[$€£¥￥] ?\d[\d,. ]*|\d[\d. ]*,[\d,.]+|\d[\d,. ]*[$€£¥￥万亿])\D{0,4}")
_BLANK = {"", "-", "n/a", "na", "nan", "null", "none"}
_TOKEN = re.compile(r"""(?s)'(?:[^']|'')*'|"(?:[^"]|"")*"|`(?:[^`]|``)*`|\[[^\]]*\]|--[^\n]*|/\*.*?(?:\*/|\Z)|\w+|.""")
_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def _amount(text: str) -> Decimal | None:
    # Accountants put a negative amount in parentheses.
    if found := _AMOUNT.fullmatch(re.sub(r"^\((.*)\)$", r"-\1", text.strip()).removesuffix("元")):
        with suppress(ArithmeticError):
            return Decimal(found[1] + found[3].replace(",", ""))
    return None


def _native(number: Decimal) -> int | float | None:
    """The number as SQLite holds it, unless that would change it."""
    if number == number.to_integral_value() and abs(number) < 2**63:
        return int(number)
    return float(number) if Decimal(repr(float(number))) == number else None


def _column(given: Sequence[Any]) -> tuple[str, list[Any]]:
    """A column's type and its cells. Text becomes numbers if most of it is numbers, and none would lose anything."""
    cells = [_to_json(cell) if _needs_text(cell) else cell for cell in given]
    texts = {cell: _amount(cell) for cell in set(cells) if isinstance(cell, str)}
    blanks = {text for text in texts if text.strip().lower() in _BLANK}
    words = sum(isinstance(cell, str) and texts[cell] is None and cell not in blanks for cell in cells)
    filled = sum(cell is not None and cell not in blanks for cell in cells)
    amounts = {text: number for text, number in texts.items() if number is not None}
    currencies = {sign for text in amounts for sign in "$€£¥￥" if sign in text}
    # SQLite would itself make a number of an id such as 12e3.
    is_code = any(_CODE.fullmatch(text.strip()) for text in texts)
    is_code |= 2 * sum(bool(_PHONE.fullmatch(text.strip())) for text in texts) > len(texts)
    if words * 2 >= filled or is_code or len(currencies) > 1:
        return "TEXT", cells
    numbers = {text: _native(number) for text, number in amounts.items()}
    if None in numbers.values():
        return "TEXT COLLATE number", [None if cell in blanks else cell for cell in cells]
    numbers |= dict.fromkeys(blanks)
    cells = [numbers.get(cell, cell) for cell in cells]
    # With REAL, 10.00 / 4 is 2.5 and not 2.
    has_fractions = any(isinstance(cell, float) for cell in cells) or any("." in text for text in amounts)
    fits_real = not any(isinstance(cell, int) and abs(cell) > 2**53 for cell in cells)
    return "REAL" if has_fractions and fits_real else "NUMERIC", cells


def _needs_text(cell: Any) -> bool:
    return isinstance(cell, dict | list) or (isinstance(cell, int) and abs(cell) >= 2**63)


def _compare(left: str, right: str) -> int:
    """Numbers by their values, and then words."""
    a, b = ((1, 0, text) if (number := _amount(text)) is None else (0, number, "") for text in (left, right))
    return (a > b) - (a < b)


class _Money:
    """Decimal arithmetic over SQLite's floats, in which 19.99 * 3 is 59.96999999999999."""

    def __init__(self, columns: dict[str, list[Any]]) -> None:
        self._columns = columns
        self._given: set[float] = set()
        self._noise = 0.0
        self._totals: dict[float, Decimal | None] = {}
        self.problem = ""

    def will_read(self, column: str) -> None:
        floats = {cell for cell in self._columns.pop(column, ()) if isinstance(cell, float)}
        self._given |= floats
        # A difference is off by as much as the largest amount may be, however small it is itself.
        self._noise = max(self._noise, min(4 * math.ulp(max(map(abs, floats), default=0)), 1e-5))

    def require_numbers(self, tokens: list[str]) -> None:
        """Refuse to calculate with a column of amounts that could not be read as numbers."""
        words = ["", "", *(token.lower().strip('"`[]') for token in tokens if not token.isspace()), ""]
        for name, cells in self._columns.items():
            uses = (words[at - 2 : at + 2] for at, word in enumerate(words) if word == name.lower() and at > 1)
            if any({*"*/+-<>"} & {before, after} or call in ("cast", "min", "max") for call, before, _, after in uses):
                for odd in (cell for cell in cells if isinstance(cell, str) and _LIKE_AN_AMOUNT.fullmatch(cell)):
                    raise ValueError(f"{_to_json(name)} holds text such as {_to_json(odd)}. Clean it with replace()")

    def meant(self, value: Any) -> Decimal | None:
        """The decimal that a value stands for."""
        if isinstance(value, float):
            short = f"{value:.15g}"
            if value in self._given and float(short) == value:
                return Decimal(short)
            if total := self._totals.get(value):
                return total
            rounded = round(value, 4)
            is_noise = abs(rounded - value) <= self._noise and (rounded or abs(value) < 1e-9)
            return Decimal(repr(rounded) if (is_noise and abs(value) < 1e11) or round(value, 2) == value else short)
        if value is None or isinstance(value, int):
            return None if value is None else Decimal(value)
        text = str(value).strip()
        number = None if re.search("[$€£¥￥]", text) else _amount(text)
        if number is None and text.lower() not in _BLANK:
            self.problem = (
                f"{_to_json(text) if len(text) < 100 else 'a long text'} cannot be added up. Leave it out with WHERE"
            )
            raise ValueError(self.problem)
        return number

    def result(self, kind: str, total: Decimal, count: int, is_whole: bool) -> int | float | None:
        """A total must be a number for SQLite to compare. Its digits are remembered, since a float may have too few."""
        if not count:
            return 0.0 if kind == "total" else None
        if kind == "avg":
            return float(total / count)
        if kind == "sum" and is_whole and abs(total) < 2**63:
            return int(total)
        number = float(total)
        self._totals[number] = total if self._totals.get(number, total) == total else None
        return number

    def part(self, index: int, value: Any) -> int | None:
        if (number := self.meant(value)) is None:
            return None
        return round(number % 1 * 10**_PLACES) if index else int(number)

    def joined(self, kind: str, units: int | None, fraction: int | None, count: int) -> int | float | None:
        return self.result(kind, (units or 0) + Decimal(fraction or 0).scaleb(-_PLACES), count, False)

    def shown(self, value: Any) -> str:
        if not isinstance(value, float):
            return _to_json(value.hex() if isinstance(value, bytes) else value)
        if not math.isfinite(value):
            return _to_json(str(value))
        number = Decimal(repr(value)) if value in self._given else self.meant(value) or Decimal(0)
        return f"{number.normalize():f}" if abs(number.adjusted()) < 40 else str(number)


class _Sum:
    def __init__(self, money: _Money, kind: str) -> None:
        self._money, self._kind = money, kind
        self._total, self._count, self._is_whole = Decimal(0), 0, True

    def step(self, value: Any) -> None:
        if (number := self._money.meant(value)) is not None:
            self._total += number
            self._count += 1
            self._is_whole &= isinstance(value, int)

    def finalize(self) -> int | float | None:
        return self._money.result(self._kind, self._total, self._count, self._is_whole)


def _grouped(tokens: Iterator[str]) -> list[Any]:
    """The tokens, with a list for each pair of parentheses. A comment becomes a space."""
    group: list[Any] = []
    for token in tokens:
        if token == ")":
            return group
        if token.isspace() or token.startswith(("--", "/*")):
            group.append(" ")
        else:
            group.append(_grouped(tokens) if token == "(" else token)
    return group


def _rewritten(group: list[Any], originals: dict[str, str]) -> str:
    """SQL with exact sums, and with `name` for "name", which SQLite takes for a string if there is no such column.

    A sum over a window is made of SQLite's own, because Python's sqlite3 crashes on one of ours if a frame is empty.
    """
    texts = [f"({_rewritten(token, originals)})" if isinstance(token, list) else _backticked(token) for token in group]
    places = [at for at, text in enumerate(texts) if text != " "]
    for n, at in enumerate(places):
        kind, after = texts[at].lower(), [texts[place].lower() for place in places[n + 1 : n + 6]]
        # In `WITH total(x) AS (...)`, it is a table's name.
        is_table = after[1:2] == ["as"] and "".join(after[2:3]).startswith("(")
        if kind not in ("sum", "total", "avg") or not "".join(after[:1]).startswith("(") or is_table:
            continue
        over = 3 if after[1:2] == ["filter"] else 1
        is_window = after[over : over + 1] == ["over"] and len(after) > over + 1
        start, end = places[n + 1], places[n + over + 2 if is_window else n + 1] + 1
        value, window = texts[start], "".join(texts[start + 1 : end])
        sums = [("sum", 0), ("sum", 1), ("count", 0)]
        parts = ",".join(f"{name}(exact_part({index},{value})){window}" for name, index in sums)
        new = f"exact_window('{kind}',{parts})" if is_window else f"exact_{kind}{value}"
        originals[new] = "".join(texts[at:end])
        texts[at:end] = [new] + [""] * (end - at - 1)
    if sum(map(len, texts)) > _LONGEST_SQL:
        raise ValueError("it is too long")
    return "".join(texts)


def _backticked(token: str) -> str:
    return _quoted(token[1:-1].replace('""', '"')) if len(token) > 1 and token[0] == '"' else token


def _quoted(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def _load(database: sqlite3.Connection, names: list[str], rows: list[list[Any]]) -> _Money:
    kinds, columns = zip(*map(_column, zip(*rows, strict=True) if rows else [()] * len(names)), strict=True)
    database.create_collation("number", _compare)
    declared = ", ".join(f"{_quoted(name)} {kind}" for name, kind in zip(names, kinds, strict=True))
    database.execute(f"CREATE TABLE rows ({declared})")
    database.executemany(f"INSERT INTO rows VALUES ({', '.join('?' * len(names))})", zip(*columns, strict=True))
    database.commit()
    money = _Money(dict(zip(names, columns, strict=True)))
    for kind in ("sum", "total", "avg"):
        database.create_aggregate(f"exact_{kind}", 1, partial(_Sum, money, kind))  # type: ignore[arg-type]
    database.create_function("exact_part", 2, money.part, deterministic=True)
    database.create_function("exact_window", 4, money.joined, deterministic=True)
    return money


def _confine(database: sqlite3.Connection, money: _Money, seconds: float) -> None:
    # The first use of these tables changes the schema, which is about to be forbidden.
    with suppress(sqlite3.Error):
        database.execute("SELECT * FROM json_each('[]'), json_tree('[]')")
    database.execute("PRAGMA temp_store = MEMORY")
    database.execute("PRAGMA query_only = ON")
    database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, _LONGEST_VALUE)
    database.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
    database.set_authorizer(partial(_authorize, money))
    # The processor's time, so that a busy machine does not fail a fair query.
    ends_at = time.process_time() + seconds
    database.set_progress_handler(lambda: time.process_time() > ends_at, 1000)


def _authorize(money: _Money, action: int, table: str | None, name: str | None, *_: str | None) -> int:
    if action == sqlite3.SQLITE_READ and name:
        money.will_read(name)
    is_barred = action == sqlite3.SQLITE_FUNCTION and name in ("load_extension", "fts3_tokenizer")
    return sqlite3.SQLITE_OK if action in _READS and not is_barred else sqlite3.SQLITE_DENY


def _lines(database: sqlite3.Connection, money: _Money, job: dict[str, Any]) -> Iterator[str]:
    """Each row as JSON, until there is more than a page."""
    tokens = _TOKEN.findall(job["sql"][: _LONGEST_SQL + 1])
    if tokens.count("(") != tokens.count(")") or len(job["sql"]) > _LONGEST_SQL:
        raise ValueError("it is too long" if len(job["sql"]) > _LONGEST_SQL else "its parentheses do not match")
    money.require_numbers(tokens)
    originals: dict[str, str] = {}
    sql = _rewritten(_grouped(iter(tokens)), originals)
    if not re.match(r"(?i) *(select|with)\b", sql):
        raise ValueError("it is not a SELECT")
    cursor = database.execute(sql.rstrip("; "))
    names: list[str] = []
    for name, *_ in cursor.description:
        for new, original in reversed(originals.items()):
            name = name.replace(new, original)
        name = name if name in job["columns"] else name.replace("`", "")
        names.append(name if name not in names else f"{name} ({len(names) + 1})")
    room, count = job["chars"], 0
    for number, row in enumerate(cursor):
        if number >= job["offset"]:
            cells = (cell[: job["chars"]] if isinstance(cell, str | bytes) else cell for cell in row)
            line = ",".join(f"{_to_json(name)}:{money.shown(cell)}" for name, cell in zip(names, cells, strict=True))
            yield f"{{{line[: job['chars'] + 1]}}}"
            room, count = room - len(line), count + 1
            if room < 0 and count > 1:
                return


def answer(job: dict[str, Any], rows: list[list[Any]]) -> dict[str, Any]:
    with closing(sqlite3.connect(":memory:")) as database, decimal.localcontext(prec=200):
        money = _load(database, job["columns"], rows)
        _confine(database, money, job["seconds"])
        try:
            return {"rows": list(_lines(database, money, job))}
        except MemoryError:
            return {"error": "it needs too much memory"}
        except (sqlite3.Error, ValueError, RecursionError) as error:
            reason = "it took too long" if str(error) == "interrupted" else str(error).replace("exact_", "")
            return {"error": money.problem or reason.rstrip(".")}


if __name__ == "__main__":
    with closing(sqlite3.connect(":memory:")) as first:
        first.execute(f"PRAGMA hard_heap_limit = {_MOST_MEMORY}")
    given = map(json.loads, sys.stdin.buffer)
    json.dump(answer(next(given), [row for batch in given for row in batch]), sys.stdout)
