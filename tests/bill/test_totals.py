"""A query gives the right total, or says why it cannot."""

import json

import pytest

from toolbound import ToolError
from toolbound._tools import querying
from toolbound._tools.results import Rendering


def total(value, expression):
    whole, sql = Rendering(value, 5000).whole(), f"SELECT {expression} AS t FROM rows"
    return json.loads(querying.read(whole, is_complete=True, sql=sql, find=None, offset=0), parse_float=str)["t"]


def amounts(*cells):
    return [{"a": cell, "q": 2, "other": 5e10 + 0.5} for cell in cells] * 100


@pytest.mark.parametrize(
    ("value", "expression", "expected"),
    [
        (amounts("1,200元"), "sum(a * q)", 240_000),
        (amounts("(1,200.00)", "100.00"), "sum(a * q)", -220_000),
        (amounts("+1000000", "90", "1,200.50"), "max(a)", 1_000_000),
        (amounts(0.0001001), "sum(a)", "0.01001"),
        (amounts(0.123457), "sum(a * 0.81)", "10.000017"),
        ("id;kg\n" + "A;1,250\nB;1.000,5\n" * 100, "sum(kg)", 100_175),
        ({region: amounts(10) for region in ("north", "south", "east")}, "sum(a)", 3000),
        ({"sales": amounts(10), "refunds": amounts(-5)[:3]}, "sum(a) FILTER (WHERE from_list = 'refunds')", -15),
        (amounts("$1,200.00", "€5.00"), "count(*) FILTER (WHERE a LIKE '€%')", 100),
    ],
)
def test_the_total_is_exact(value, expression, expected):
    assert total(value, expression) == expected


@pytest.mark.parametrize("cells", [("$1,200.00", "€5.00"), ("12,50",), ("1.5万",)])
@pytest.mark.parametrize("expression", ["sum(a * q)", "max(a)", 'sum(CAST("a" AS REAL))', "sum(a > 100)"])
def test_amounts_that_are_no_numbers_are_not_calculated_with(cells, expression):
    with pytest.raises(ToolError, match="holds text such as"):
        total(amounts(*cells), expression)
