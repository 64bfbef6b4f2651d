import base64
import dataclasses
import datetime
import decimal
import enum
import json
import sqlite3
import uuid

import pydantic
import pytest
from support import IMAGE, PNG, outcomes, text

from toolbound import tool
from toolbound._tools.results import Rendering, fit
from toolbound.testing import call


class Colour(enum.Enum):
    RED = "红"


class Item(pydantic.BaseModel):
    name: str
    made: datetime.date
    secret: pydantic.SecretStr


@dataclasses.dataclass
class Point:
    x: float
    colour: Colour


def sent(harness, value, **options):
    give = tool(lambda: value, name="give", description="Give.", effect="read", **options)
    run = harness.play(call("give"), "Done.", tools=[give])
    assert outcomes(run) == [("ok", None)]
    assert harness.requests[-1].results[0]["content"] == run.calls[0].result
    return run.calls[0].result


DOCUMENT = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "条款"}}
HIT = {"type": "search_result", "source": "kb://1", "title": "T", "content": [text("Found.")]}


@pytest.mark.parametrize(
    ("value", "content"),
    [
        ("库存 7", "库存 7"),
        ("cut \ud83c", "cut \ufffd"),
        ({"k\ud83c": ["\udf82"]}, '{"k\ufffd":["\ufffd"]}'),
        (float("nan"), "NaN"),
        ({"low": float("-inf")}, '{"low":"-Infinity"}'),
        (datetime.datetime(2026, 1, 2, 3, 4), "2026-01-02T03:04:00"),
        (42, "42"),
        (False, "false"),
        (None, "null"),
        ("", "(no output)"),
        (" \n", "(no output)"),
        ([], "[]"),
        (["a", "b"], '["a","b"]'),
        ("文本".encode(), "文本"),
        (b"\xff\x00ab", "base64:/wBhYg=="),
        ({"城市": "北京", "blob": b"\xff"}, '{"城市":"北京","blob":"base64:/w=="}'),
        ({"price": decimal.Decimal("19.90")}, '{"price":"19.90"}'),
        ({datetime.date(2026, 1, 2): {2, 1}, 3: range(2)}, '{"2026-01-02":[1,2],"3":[0,1]}'),
        (uuid.UUID(int=1), "00000000-0000-0000-0000-000000000001"),
        (Item(name="茶", made="2026-01-02", secret="s"), '{"name":"茶","made":"2026-01-02","secret":"**********"}'),
        ([Point(1.5, Colour.RED)], '[{"x":1.5,"colour":"红"}]'),
        ({"type": "image", "source": "camera 2"}, '{"type":"image","source":"camera 2"}'),
        ({"type": "text", "text": "hi", "id": 4}, '{"type":"text","text":"hi","id":4}'),
        (IMAGE, [IMAGE]),
        (base64.b64decode(PNG), [IMAGE]),
        (["A chart:", "", IMAGE | {"cache_control": {"type": "ephemeral"}}], [text("A chart:"), IMAGE]),
        ([IMAGE | {"source": IMAGE["source"] | {"media_type": "image/jpg"}}], [IMAGE]),
        ([DOCUMENT], [DOCUMENT]),
        ([HIT], [HIT]),
    ],
    ids=ascii,
)
def test_ordinary_values_are_sent_in_a_readable_form(both, value, content):
    assert sent(both, value) == content


def test_database_rows_are_objects(one):
    connection = sqlite3.connect(":memory:")
    connection.row_factory = sqlite3.Row
    assert sent(one, connection.execute("select 7 as stock").fetchall()) == '[{"stock":7}]'
    connection.close()


@pytest.mark.parametrize(("effect", "outcome"), [("read", "failed"), ("write", "ok")])
def test_a_result_that_cannot_be_shown_does_not_undo_a_write(one, effect, outcome):
    loop = []
    loop.append(loop)
    run = one.play(call("give"), "Done.", tools=[tool(lambda: loop, name="give", description="Give.", effect=effect)])
    assert (run.calls[0].outcome, "cannot be shown" in run.calls[0].result) == (outcome, True)


def test_long_text_is_cut_with_a_note(every):
    content = sent(every, "字" * 5_000_000)
    assert 3500 < len(content) <= 4000
    first, start, marker, end = content.split("\n")
    assert first.startswith("[Cut: this result has 5,000,000 characters")
    assert (set(start + end), marker) == ({"字"}, f"[cut: {5_000_000 - len(start + end):,} characters]")


def sample(content):
    first, rest = content.split("\n")
    assert first.startswith("[Cut:")
    return json.loads(rest)


ROWS = {"rows": [{"id": n, "name": f"名字 {n}"} for n in range(50_000)], "total": 50_000, "next": "page-2"}


@pytest.mark.parametrize("value", [ROWS, json.dumps(ROWS)], ids=["object", "text"])
def test_long_json_stays_json_and_keeps_its_small_fields(one, value):
    content = sent(one, value, max_result_chars=2000)
    data = sample(content)
    assert 1900 < len(content) <= 2000
    assert (data["total"], data["next"]) == (50_000, "page-2")
    assert data["rows"][:-1] == ROWS["rows"][: len(data["rows"]) - 1]
    assert data["rows"][-1] == f"[cut: {50_001 - len(data['rows']):,} more items]"


@pytest.mark.parametrize("limit", [300, 5000])
@pytest.mark.parametrize(
    "value",
    [
        {"log": '"\n' * 100_000, "status": "failed"},
        {"status": "failed", "grid": [[["x" * 500] * 30] * 30] * 30},
        {"status": "failed"} | {f"key{n}": n for n in range(20_000)},
        {"index": {f"key{n}": n for n in range(20_000)}, "status": "failed"},
    ],
    ids=["string", "nested", "wide", "wide-inside"],
)
@pytest.mark.one_in(3)
def test_json_of_any_shape_is_cut_to_fit(one, value, limit):
    content = sent(one, value, max_result_chars=limit)
    assert (len(content) <= limit, "[cut" in content, sample(content)["status"]) == (True, True, "failed")


def test_text_in_blocks_is_cut_too(one):
    long = DOCUMENT | {"source": DOCUMENT["source"] | {"data": "x" * 9000}}
    first, document, note, image = sent(one, [IMAGE, long, text("more"), HIT], max_result_chars=1000)
    assert (first["text"][:5], image, note) == ("[Cut:", IMAGE, text("[Cut: 2 more blocks are not shown.]"))
    data = document["source"]["data"]
    assert (data[:400], data.endswith("only the start is shown.]")) == ("x" * 400, True)
    assert len(first["text"] + data + note["text"]) <= 1000
    assert len(long["source"]["data"]) == 9000


CITED = HIT | {"citations": {"enabled": True}}


def note(words):
    return CITED | {"source": "tool", "title": "Note from the tool", "content": [text(words)]}


def test_search_results_stand_alone(one):
    assert sent(one, ["One hit:", " ", CITED]) == [note("One hit:"), CITED]
    assert sent(one, [CITED, IMAGE]) == [text("[Search result: T, from kb://1]"), text("Found."), IMAGE]


def test_the_note_of_a_cut_is_a_search_result_too(one):
    first, hit, last = sent(one, [CITED | {"content": [text("x" * 100)] * 50}] * 3, max_result_chars=1000)
    assert first == note(first["content"][0]["text"])
    assert first["content"][0]["text"].startswith("[Cut: this result has")
    *kept, rest = hit["content"]
    assert (kept[:3], rest) == ([text("x" * 100)] * 3, text(f"[Cut: {50 - len(kept)} more blocks are not shown.]"))
    assert last == note("[Cut: 2 more blocks are not shown.]")


def test_a_second_cut_keeps_the_count():
    *kept, rest = json.loads(fit(fit(Rendering(list(range(9000)), 2000).whole(), 2000), 200))
    assert rest == f"[cut: {9000 - len(kept):,} more items]"
