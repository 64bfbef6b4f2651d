"""What the model is shown of a large result, and what `read_result` computes from the whole."""

import asyncio
import itertools
import json
import re
import time
from decimal import Decimal
from types import SimpleNamespace

import pytest
from support import IMAGE, outcomes, text

from toolbound import ToolError, tool
from toolbound._tools import jsonable, querying, results
from toolbound._tools.results import Rendering, for_code, show
from toolbound.testing import call

ROWS = [{"id": n, "city": "北京" if n % 4 else "Oslo", "price": f"{n % 2000:,}.10", "qty": n % 7} for n in range(3000)]
TOTAL = sum(Decimal(row["price"].replace(",", "")) for row in ROWS)
CELLS = [list(row.values()) for row in ROWS]
CSV = "id,city,price,qty\r\n" + "".join('{},{},"{}",{}\r\n'.format(*row) for row in CELLS)
SHAPES = {
    "records": ROWS,
    "envelope": {"total": 3000, "tags": ["a", "b"], "data": {"items": ROWS, "next": "page-2"}},
    "one-page": [{"items": ROWS}],
    "pages": [ROWS[:1000], ROWS[1000:]],
    "index": {f"k{row['id']}": row for row in ROWS},
    "header": [list(ROWS[0]), *CELLS],
    "columns": {"columns": list(ROWS[0]), "data": CELLS},
    "lines": "\n".join(map(json.dumps, ROWS)),
    "words": f"Found these:\n{json.dumps(ROWS, indent=1)}\nThat is all.",
    "blocks": [text(json.dumps(row, indent=1)) for row in ROWS],
    "with-image": [IMAGE, text(json.dumps(ROWS))],
    "csv": "\ufeff" + CSV,
    "tsv": "id\tcity\tprice\tqty\n" + "".join("\t".join(map(str, row)) + "\n" for row in CELLS),
}
LOG = "".join(f"2026-01-02 03:04:05,{n:03} {'ERROR' if n % 100 == 7 else 'INFO'} job-{n}\n" for n in range(3000))


def whole(value):
    return Rendering(value, 5000).whole()


def shown(value, limit=5000):
    return show(whole(value), limit, call_id="toolu_1", reader="read_result")


def read(value, sql=None, find=None, offset=0, is_complete=True):
    return querying.read(whole(value), is_complete=is_complete, sql=sql, find=find, offset=offset)


def query(value, sql):
    return [json.loads(line, parse_float=Decimal) for line in read(value, sql).splitlines()]


def values(value, sql):
    return [cell for row in query(value, sql) for cell in row.values()]


def pages(value, **asked):
    offset = 0
    while offset is not None:
        page = read(value, offset=offset, **asked)
        assert len(page) <= 12_000
        yield page
        offset = int(more[1]) if (more := re.search(r"use offset=(\d+)\]$", page)) else None


def test_a_result_that_fits_is_not_kept_again():
    assert shown(ROWS[:2]) == (whole(ROWS[:2]), None, True)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.one_in(3)
def test_rows_of_any_shape_are_named_and_counted_and_the_example_works(shape):
    content, kept, is_complete = shown(SHAPES[shape])
    words = results.as_text(content)
    first = words.partition("\n")[0]
    assert (first.startswith("[Cut: this result has 3,000 rows"), is_complete) == (True, True)
    assert ('"id", "city", "price", "qty"' in first, "Oslo" in words, len(words) <= 4000) == (True, True, True)
    example = json.loads(first[first.index("{") : -1])
    assert (example["call_id"], values(kept, example["sql"])) == ("toolu_1", [3000, TOTAL])
    assert (IMAGE in list(content)) == (shape == "with-image")


def test_small_fields_stay_visible_and_can_be_found():
    assert '"next":"page-2"' in shown(SHAPES["envelope"]).content
    assert '"next":"page-2"' in read(SHAPES["envelope"], find="PAGE-2")


def test_other_text_shows_its_start_and_end_and_its_lines_are_rows():
    content = shown(LOG).content
    assert ("job-0\n" in content, content.endswith("job-2999\n"), "Columns" in content) == (True, True, False)
    assert values(LOG, "SELECT count(*), min(line) FROM rows WHERE text LIKE '%ERROR%'") == [30, 8]


@pytest.mark.parametrize("limit", [150, 300, 777, 1500, 4000])
@pytest.mark.parametrize("gap", [" ", "\n", ",", "|"])
def test_no_id_is_cut_without_a_marker_that_touches_it(limit, gap):
    ids = gap.join(f"ORD-{n:06}" for n in range(2000))
    for value in (ids, {"ids": ids}, [ids, ids], [text(ids), IMAGE]):
        content = results.as_text(shown(value, limit).content)
        assert len(content) <= limit
        rest = re.sub(r"[\w-]*(\n|… )\[cut:[^\]]*\]\n?[\w-]*", " ", content.partition("\n")[2])
        assert re.findall(r"[A-Z\d-]+", re.sub(r"ORD-\d{6}|\[cut:.*?\]", "", rest)) == []


@pytest.mark.parametrize("shape", ["envelope", "index", "lines", "csv", "blocks"])
def test_past_what_can_be_kept_whole_rows_stay_and_the_model_is_told(shape, monkeypatch):
    monkeypatch.setattr(results, "MOST_KEPT", 40_000)
    content, kept, is_complete = shown(SHAPES[shape])
    assert (is_complete, "INCOMPLETE" in content, 30_000 < len(kept.encode()) <= 40_000) == (False, True, True)
    warning, row = read(kept, "SELECT count(*), count(qty), max(id) + 1 FROM rows", is_complete=False).splitlines()
    (count,) = set(json.loads(row).values())
    assert ("INCOMPLETE" in warning, f"first {count:,} rows" in content) == (True, True)


def test_code_gets_all_of_a_result_or_nothing(monkeypatch):
    monkeypatch.setattr(jsonable, "MOST_ITEMS", 10)
    assert json.loads(for_code(whole(ROWS))) == ROWS
    assert for_code([text("a"), IMAGE]) == "a\n[A image cannot be given to code.]"
    assert (for_code(whole(itertools.count())), for_code("字" * 3_000_000)) == (None, None)


def test_rows_that_share_an_object_all_keep_it():
    customer = SimpleNamespace(name="Ann")
    orders = [SimpleNamespace(customer=customer) for _ in range(3000)]
    assert values(orders, "SELECT count(*) FROM rows WHERE json_extract(customer, '$.name') = 'Ann'") == [3000]


def slow():
    for n in itertools.count():
        time.sleep(0.01)
        yield "x" * 100 + str(n)


async def slow_async():
    for n in itertools.count():
        await asyncio.sleep(0.01)
        yield "x" * 100 + str(n)


async def stalling():
    for row in ROWS:
        yield row
    await asyncio.Event().wait()


def given(harness, give, **options):
    give = tool(give, name="give", description="Give.", effect="read", max_result_chars=500, retries=0, **options)
    run = harness.play(call("give"), "Done.", tools=[give])
    assert outcomes(run) == [("ok", None)]
    return run.calls[0].result


@pytest.mark.parametrize(
    ("make", "timeout"), [(itertools.count, 30), (slow, 30), (slow_async, 30), (stalling, 30), (slow, 3)]
)
@pytest.mark.one_in(5)
def test_an_endless_generator_ends_and_not_as_a_timeout(one, make, timeout):
    assert "incomplete" in given(one, lambda: make(), timeout=timeout).lower()


def test_other_tasks_get_turns_while_an_async_tools_generator_is_read(one):
    def rows():
        turns = []
        loop = asyncio.get_running_loop()
        loop.call_soon(turns.append, 1)
        while not turns:
            yield 0

    async def give():
        return rows()

    assert "incomplete" not in given(one, give).lower()


MONEY = [{"n": n, "a": 19.99, "t": "1,200.10", "back": "1200.00", "q": 3, "d": "$0.10"} for n in range(5000)]


@pytest.mark.parametrize(
    ("sql", "answer"),
    [
        ("SELECT sum(a), total(t), avg(a), SUM (d) FROM rows", ["99950", "6000500", "19.99", "500"]),
        ("SELECT sum(a * q), sum(t - back), sum(DISTINCT a), sum(q) / 7 FROM rows", ["299850", "500", "19.99", "2142"]),
        ("SELECT a * q, t - back, back / 500 FROM rows LIMIT 1;", ["59.97", "0.1", "2.4"]),
        ("SELECT sum(a) OVER (ORDER BY n) FROM rows ORDER BY n DESC LIMIT 2", ["99950", "99930.01"]),
        ("SELECT sum(sum(-a)) OVER w FROM rows GROUP BY n % 2 WINDOW w AS () LIMIT 1", ["-99950"]),
        ("SELECT avg(a) FILTER (WHERE n > 0) OVER (ORDER BY n) FROM rows LIMIT 2", [None, "19.99"]),
        ("SELECT sum(a) OVER (ROWS BETWEEN 2 PRECEDING AND 1 PRECEDING) FROM rows LIMIT 2", [None, "19.99"]),
        ("WITH total(x) AS (SELECT sum(a) FROM rows) SELECT x FROM total -- sum(", ["99950"]),
        ("SELECT sum(value) FROM json_each('[0.1, 0.2, \"1,000\"]')", ["1000.3"]),
    ],
)
@pytest.mark.one_in(3)
def test_money_adds_up_exactly(sql, answer):
    assert values(MONEY, sql) == [each and Decimal(each) for each in answer]


def test_amounts_with_more_digits_than_a_float_add_up_and_sort():
    rows = '[{"a":12345678901234567.89},{"a":"9.02"},{"a":""}]'
    assert values(rows, "SELECT sum(a), min(a) FROM rows") == [Decimal("12345678901234576.91"), "9.02"]


def test_words_are_not_added_up_as_nothing():
    with pytest.raises(ToolError, match='"ask us" cannot be added up'):
        read([{"a": "1"}, {"a": "2"}, {"a": "ask us"}], "SELECT sum(a) FROM rows")


def test_numbers_in_text_compare_as_numbers_and_ids_stay_exact():
    rows = [
        {"n": "9", "zip": "00123", "big": "1234567890123456789", "huge": 10**25 + 1, "hex": "12e3"},
        {"n": "1,000.5", "zip": "123", "big": "1234567890123456788", "huge": 10**25, "hex": "7"},
        {"n": "N/A", "zip": "5", "big": "1", "huge": 2, "hex": "8"},
    ]
    assert values(rows, "SELECT n FROM rows WHERE n > 5 ORDER BY n DESC") == [Decimal("1000.5"), 9]
    found = values(rows, "SELECT zip, big, huge, hex FROM rows WHERE zip = '00123' OR big = '1234567890123456789'")
    assert found == ["00123", 1234567890123456789, str(10**25 + 1), "12e3"]


def test_any_name_can_be_a_column():
    table = '金额,id,ID,,order,"a""b`"\n1,2,3,4,5,6\n1,2,3,4,5,6\n'
    sql = 'SELECT sum(金额), "ID (2)", column4, "order", "a""b`", id, id FROM rows'
    names = ["sum(金额)", "ID (2)", "column4", "order", 'a"b`', "id", "id (7)"]
    assert query(table, sql) == [dict(zip(names, [2, 3, 4, 5, 6, 2, 2], strict=True))]


@pytest.mark.parametrize(
    ("sql", "reason"),
    [
        ('SELECT sum("prise") FROM rows', "no such column: prise"),
        ("SELECT * FROM orders", "no such table"),
        ("SELECT (1", "parentheses"),
        ("SELECT 1; SELECT 2", "one statement"),
        ("SELECT ?", "bindings"),
        ("SELECT '\0'", "null character"),
        ("PRAGMA query_only = OFF", "not a SELECT"),
        ("ATTACH ':memory:' AS other", "not a SELECT"),
        ("WITH t AS (SELECT 1) DELETE FROM rows", "not authorized"),
        ("SELECT * FROM pragma_database_list", "authorized|prohibited"),
        ("SELECT load_extension('none')", "not authorized|no such function"),
        ("WITH RECURSIVE t(n) AS (SELECT 1 UNION ALL SELECT n FROM t) SELECT count(*) FROM t", "too long"),
        ("SELECT count(*) FROM rows a, rows b, rows c", "too long"),
        ("SELECT zeroblob(1000000000)", "too big"),
        ("SELECT zeroblob(20000000) || id FROM rows ORDER BY 1", "too much memory|too long"),
    ],
)
@pytest.mark.one_in(3)
def test_a_bad_query_gets_an_error_that_names_the_columns(sql, reason, monkeypatch):
    monkeypatch.setattr(querying, "MOST_SECONDS", 0.5)
    with pytest.raises(ToolError, match=f'({reason}).*"id", "city", "price", "qty"'):
        read(ROWS, sql)


def test_a_huge_cell_is_cut():
    answer = read(ROWS, "SELECT printf('%1000000d', id) FROM rows")
    assert (len(answer) <= 12_000, "[cut:" in answer, answer.endswith("offset=1]")) == (True, True, True)


@pytest.mark.parametrize("asked", [{"sql": "SELECT * FROM rows WHERE city = 'Oslo'"}, {"find": "oslo"}])
def test_pages_of_rows_and_of_matches_leave_nothing_out(asked):
    lines = "\n".join(pages(CSV, **asked)).splitlines()
    assert [int(json.loads(line)["id"]) for line in lines if line.startswith("{")] == list(range(0, 3000, 4))


def test_pages_of_one_line_of_json_join_to_the_whole():
    lines = "\n".join(pages(ROWS)).splitlines()
    assert "".join(line for line in lines if not re.match(r"\[(Characters|cut|The end)", line)) == whole(ROWS)


def test_find_is_literal_and_shows_where():
    assert "北京" in read(json.dumps(ROWS), find="北京")
    assert read(LOG, find="job.*") == "[No matches.]"
    answer = read("word " * 9000 + "(needle) " + "word " * 9000, find="(NEEDLE)")
    assert re.fullmatch(r"\[Matches: 1\]\n\[offset=44\d+\] … \[cut: more\].*\(needle\).*… \[cut: more\]", answer)


@pytest.mark.parametrize("asked", [{}, {"find": "Oslo"}, {"sql": "SELECT * FROM rows"}])
def test_an_offset_past_the_end_says_so(asked):
    assert f"offset {10**30}" in read(ROWS, offset=10**30, **asked)
