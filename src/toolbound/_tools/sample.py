"""What the model sees of a result that is too large: one line that says how to read on, and a sample."""

import re
from itertools import islice

from toolbound._core.text import counted, to_json
from toolbound._core.wording import CUT
from toolbound._tools.cutting import cut_json, start_and_end
from toolbound._tools.tables import Parsed, Table, is_number

MOST_SHOWN = 4000
_AN_ID = re.compile(r"(?i:^id|id$|_no$|number|code|index|year|编号|单号)")


def note(text: str, table: Table | None, limit: int, *, call_id: str, reader: str, is_complete: bool) -> str:
    """The longest form that leaves room for a sample, or else the shortest."""
    size = counted(len(table.items), "row") if table else counted(len(text), "character")
    if is_complete:
        what, briefly = f"this result has {size}, and only a sample is shown.", f"{size}."
    else:
        what = f"this result is INCOMPLETE. Only its first {size} were kept, so say that any total is partial."
        briefly = f"incomplete, {size} kept."
    if table:
        where = f" The rows are at {to_json(table.path)[:200]}." if table.path else ""
        example = to_json({"call_id": call_id, "sql": _example(table)})
        columns = f" Columns: {column_names(table.columns, limit // 4)}."
        how = f"Never count or add up the sample. To total, count or look up rows, call {reader} with SQL, like this:"
        long = f"{what}{where}{columns} {how} {example}"
    else:
        example, columns = to_json({"call_id": call_id, "find": "a word"}), ""
        long = f"{what} To search all of it, call {reader} like this: {example} Without find, it reads page by page."
    short = f"Call {reader} with call_id {to_json(call_id)}."
    forms = [(long, limit * 3 // 5), (f"{briefly}{columns} {short}", limit)]
    words = next((form for form, room in forms if len(form) + len(CUT) + 2 <= room), f"{briefly} {short}")
    return f"{CUT} {words}]"


def column_names(columns: list[str], limit: int) -> str:
    names: list[str] = []
    for name in map(to_json, columns):
        limit -= len(name) + 2
        if limit < 0:
            return ", ".join([*names, f"and {len(columns) - len(names):,} more"])
        names.append(name)
    return ", ".join(names)


def _example(table: Table) -> str:
    """A query that works as it is. A weak model copies it, so it adds up the column that is most like an amount."""
    cells = zip(table.columns, zip(*islice(table.rows(), 20), strict=True), strict=True)
    amounts = [
        (any("." in str(cell) for cell in column), name)
        for name, column in cells
        if all(map(is_number, column)) and not _AN_ID.search(name) and re.fullmatch(r"[\w ()-]{1,40}", name)
    ]
    total = f", sum(`{max(amounts, key=lambda each: each[0])[1]}`)" if amounts else ""
    return f"SELECT count(*){total} FROM rows"


def sample(text: str, parsed: Parsed, limit: int) -> str:
    """JSON stays valid, with its small fields. Of other text, the start and the end."""
    if limit < 50:
        return ""
    room = limit - len(parsed.before) - len(parsed.after) - 2
    try:
        data = None if parsed.data is None else cut_json(parsed.data, room)
    except RecursionError:
        data = None
    return "\n".join(filter(None, [parsed.before, data, parsed.after])) if data else start_and_end(text, limit)
