"""Finds the sensitive values in a part of a large result, where they may no longer stand under their fields' names."""

import re
from collections.abc import Collection
from decimal import Decimal
from itertools import pairwise

from toolbound._core.values import Content
from toolbound._tools.redaction import hidden_values, texts_in
from toolbound._tools.results import as_text
from toolbound._tools.tables import parse

_NUMBER = re.compile(r"\d+(?:,\d{3})*(?:\.\d+)?")
_CUT = re.compile(r"\[cut:[^\]]*\]")


def secrets_in(part: object, whole: Content, sensitive: Collection[str]) -> tuple[str, ...]:
    """The values as `part` spells them. A query may print a number otherwise, and a page may end within a value."""
    hidden = hidden_values(whole, sensitive)
    # In CSV, or in lists under a heading, the names stand apart from their values.
    if (table := parse(as_text(whole)).table) and table.keys is None:
        columns = zip(table.columns, zip(*table.rows(), strict=True), strict=False)
        hidden |= hidden_values(
            {name: list(cells) for name, cells in columns if hidden_values({name: "a value"}, sensitive)}, sensitive
        )
    if not hidden:
        return ()
    text = "\n".join([part] if isinstance(part, str) else [*texts_in(part), str(part)])
    numbers = {_number(value) for value in hidden if _NUMBER.fullmatch(value)}
    found = {value for value in hidden if value in text}
    found |= {spelt for spelt in _NUMBER.findall(text) if len(spelt) >= 3 and _number(spelt) in numbers}
    every = "\0".join(["", *hidden, ""])
    for before, after in pairwise(_CUT.split(text)):
        start, end = re.split(r'["\n]', before.rstrip("… \n"))[-1], re.split(r'["\n]', after.lstrip())[0]
        found |= {half for half, edge in ((start, f"\0{start}"), (end, f"{end}\0")) if half[2:] and edge in every}
    return tuple(sorted(found))


def _number(spelt: str) -> Decimal:
    return Decimal(spelt.replace(",", ""))
