"""What `read_result` answers: a query over a kept result's rows, the places that hold a text, or a page."""

import json
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from toolbound._core.errors import ToolError
from toolbound._core.text import counted, shorten, to_json, whole_characters
from toolbound._core.values import Content, Json
from toolbound._tools.cutting import gap_before, marker
from toolbound._tools.results import as_text
from toolbound._tools.sample import column_names
from toolbound._tools.tables import Parsed, Table, parse

DEFINITION: Json = {
    "name": "read_result",
    "description": (
        'Reads all of a tool result that begins with "[Cut:". Use sql to total, count, rank or look up its rows, '
        "or find to search its text."
    ),
    "input_schema": {
        "type": "object",
        "properties": {
            "call_id": {"type": "string", "description": "The call_id that the cut result names."},
            "sql": {
                "type": "string",
                "description": "One SQLite SELECT over the table rows. Add WHERE or GROUP BY as needed.",
            },
            "find": {"type": "string", "description": "Exact text to search for."},
            "offset": {"type": "integer", "minimum": 0, "description": "Only to go on from an earlier answer."},
        },
        "required": ["call_id"],
    },
}
MOST_READ = 11_500
MOST_SECONDS = 5.0
# For a process to start and to load the largest result, on a busy machine.
_SECONDS_TO_LOAD = 20.0
_LONGEST_LINE = 1000
_AROUND = 200
_INCOMPLETE = "[This result is INCOMPLETE: only its start was kept. Say that any total or count is partial.]\n"


def read(whole: Content, *, is_complete: bool, sql: str | None, find: str | None, offset: int) -> str:
    """Answer `read_result`. This blocks, and a `ToolError` tells the model what to do instead."""
    if offset < 0:
        raise ToolError("offset cannot be negative.")
    text = as_text(whole)
    if sql and sql.strip():
        answer = _query(text, sql, offset) + ("\n[find was not used, since sql was given.]" if find else "")
    elif find:
        answer = _find(text, find, offset)
    else:
        answer = _page(text, offset)
    return whole_characters(answer if is_complete else _INCOMPLETE + answer)


def _page(text: str, offset: int) -> str:
    if offset >= len(text):
        return f"[Nothing is at offset {offset}. The result has {counted(len(text), 'character')}.]"
    end = gap_before(text, offset + MOST_READ)
    before = marker(text, offset, f"{offset:,} characters before") if offset else "\n"
    after = f"[cut: {len(text) - end:,} more characters. For the next page use offset={end}]"
    title = f"[Characters {offset:,} to {end:,} of {len(text):,}]"
    return f"{title}{before}{text[offset:end]}\n{after if end < len(text) else '[The end.]'}"


def _listing(lines: Iterable[str], offset: int, noun: str) -> str:
    """As many lines as fit, and how to get the next. `lines` begins at `offset`."""
    kept: list[str] = []
    room = MOST_READ
    for line in lines:
        room -= len(line) + 1
        if room < 0 and kept:
            return "\n".join([*kept, f"[More {noun} follow. For the next page use offset={offset + len(kept)}]"])
        kept.append(line if room >= 0 else f"{line[:MOST_READ]}… [cut: the rest of this row. Select less of it]")
    return "\n".join(kept) or f"[No {noun}{f' from offset {offset} on. Start with offset=0' if offset else ''}.]"


def _find(text: str, wanted: str, offset: int) -> str:
    if len(wanted) > _LONGEST_LINE:
        raise ToolError(f"find takes at most {_LONGEST_LINE:,} characters.")
    pattern = re.compile("|".join(map(re.escape, {wanted, to_json(wanted)[1:-1]})), re.IGNORECASE)
    # A row is shown with its column names. Text that spans cells is found only in the result as it was given.
    parsed = parse(text)
    places = [place for line in _lines(parsed) for place in _places(line, pattern)]
    found = [(line, at, "") for line, at in places] or [(text, at, "offset") for _, at in _places(text, pattern)]
    lines = (
        (f"[offset={at[0]}] " if label else "") + _excerpt(line, *at)
        for line, at, label in islice(found, min(offset, len(found)), None)
    )
    return f"[Matches: {len(found):,}]\n{_listing(lines, offset, 'matches')}" if found else "[No matches.]"


def _lines(parsed: Parsed) -> Iterator[str]:
    """Each row, and then what the result holds beside its rows."""
    root = [parsed.data]
    holder: Any = root
    if table := parsed.table:
        yield from (to_json(dict(zip(table.columns, row, strict=True))) for row in table.rows())
        *steps, last = [0, *table.path]
        for step in steps:
            holder = holder[step]
        holder[last] = None
    yield from (parsed.before, "" if root[0] is None else to_json(root[0]), parsed.after)


def _places(text: str, pattern: re.Pattern[str]) -> Iterator[tuple[str, tuple[int, int]]]:
    """The span of each line that has a match. Of a long line, the part around the match."""
    end = 0
    while match := pattern.search(text, end):
        low, high = max(match.start() - _LONGEST_LINE, 0), match.end() + _LONGEST_LINE
        start = text.rfind("\n", low, match.start()) + 1
        end = text.find("\n", match.end(), high)
        end = len(text) if end < 0 else end
        if end - start > _LONGEST_LINE:
            start = max(start, gap_before(text, match.start() - _AROUND, 50))
            end = min(end, gap_before(text, match.end() + _AROUND, 50))
        yield text, (start, end)


def _excerpt(text: str, start: int, end: int) -> str:
    before = "… [cut: more]" if start and text[start - 1] != "\n" else ""
    after = "… [cut: more]" if end < len(text) and text[end] != "\n" else ""
    return before + text[start:end] + after


def _query(text: str, sql: str, offset: int) -> str:
    """SQLite's limit on memory is for a whole process, and some of its steps cannot be stopped. So it gets its own."""
    table = parse(text).table or Table(["line", "text"], [list(line) for line in enumerate(text.splitlines(), 1)])
    job = {"columns": table.columns, "sql": sql, "offset": offset, "chars": MOST_READ, "seconds": MOST_SECONDS}
    rows = table.rows()
    batches = iter(lambda: list(islice(rows, 1000)), [])
    given = b"\n".join(to_json(part).encode(errors="replace") for part in (job, *batches))
    command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("sql_process.py"))]
    try:
        done = subprocess.run(command, input=given, capture_output=True, timeout=MOST_SECONDS + _SECONDS_TO_LOAD)
        answer = json.loads(done.stdout) if done.returncode == 0 else {"error": "it could not be run. Use find"}
    except subprocess.TimeoutExpired:
        answer = {"error": "it took too long"}
    except (OSError, ValueError) as error:
        raise ToolError("SQL cannot be run here. Use find or offset.") from error
    if "error" in answer:
        raise ToolError(
            whole_characters(
                f"The query failed: {shorten(answer['error'], 500)}. Send one SELECT over the table rows, "
                f"whose columns are {column_names(table.columns, MOST_READ - 1000)}."
            )
        )
    return _listing(answer["rows"], offset, "rows")
