"""Results that come from data libraries, from plain classes, and from iterators."""

import asyncio
import collections
import itertools
import json
import sqlite3
import threading
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import sqlalchemy as sql
from sqlalchemy import orm
from support import IMAGE, outcomes, text

from toolbound import ToolError, TransientError, tool
from toolbound.testing import call

UNREAD = "[cut: more items were not read]"
ENDLESS = "with recursive t(n) as (select 0 union all select n + 1 from t) select n from t"


@pytest.fixture(autouse=True)
def few_items(monkeypatch):
    """So that an endless iterator ends sooner. `tests/bill/test_reading.py` has the real bounds."""
    monkeypatch.setattr("toolbound._tools.jsonable.MOST_ITEMS", 1000)


@pytest.fixture
def shown(one):
    """What is kept of a result, which is also what the model is shown unless it is cut."""

    def shown(give, **options):
        run = one.play(
            call("give"), "Done.", tools=[tool(lambda: give(), name="give", description=".", effect="read", **options)]
        )
        assert outcomes(run) == [("ok", None)]
        assert run.calls[0].cut == run.calls[0].result.startswith("[Cut:")
        return json.loads(run.full_result(run.calls[0].id))

    return shown


class Base(orm.DeclarativeBase):
    pass


class Customer(Base):
    __tablename__ = "customers"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    password_hash: orm.Mapped[str]
    orders: orm.Mapped[list["Order"]] = orm.relationship(back_populates="customer")


class Order(Base):
    __tablename__ = "orders"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    total: orm.Mapped[int]
    owner: orm.Mapped[int] = orm.mapped_column(sql.ForeignKey("customers.id"), deferred=True)
    customer: orm.Mapped[Customer] = orm.relationship(back_populates="orders")


@pytest.fixture
def db():
    engine = sql.create_engine("sqlite://", poolclass=sql.StaticPool, connect_args={"check_same_thread": False})
    Base.metadata.create_all(engine)
    with orm.Session(engine) as session:
        session.add(Order(id=7, total=90, customer=Customer(id=1, password_hash="x")))
        session.commit()
        session.expunge_all()
        yield session
    engine.dispose()


ORDER = {"id": 7, "total": 90, "owner": "[not loaded]"}


@pytest.mark.parametrize(
    ("query", "data"),
    [
        (lambda db: db.get(Order, 7), ORDER),
        (lambda db: db.scalars(sql.select(Order)), [ORDER]),
        (lambda db: db.execute(sql.select(Order)).all(), [{"Order": ORDER}]),
        (lambda db: db.execute(sql.select(Order.id, Order.total)), [{"id": 7, "total": 90}]),
        (lambda db: db.execute(sql.select(Order.id)).mappings(), [{"id": 7}]),
        (lambda db: db.execute(sql.text("select 1 as id, 2 as id")).one(), {"id": 1, "id (2)": 2}),
        (lambda db: db.execute(sql.update(Order).values(total=0)), {"rowcount": 1}),
    ],
)
def test_sqlalchemy_results_keep_their_names(shown, db, query, data):
    assert shown(lambda: query(db)) == data


def test_an_instance_shows_what_is_loaded_and_runs_no_query(shown, db):
    order = db.get(Order, 7)
    assert order.customer.orders == [order]
    assert shown(lambda: order)["customer"] == {"id": 1, "password_hash": "***", "orders": ["[the enclosing Order]"]}
    db.commit()
    assert shown(lambda: order) == ORDER | {"total": "[not loaded]"}
    assert not db.in_transaction()


def test_a_result_that_is_cut_is_closed(shown, db):
    result = db.execute(sql.text(ENDLESS))
    assert (shown(lambda: result, max_result_chars=200)[-1], result.closed) == (UNREAD, True)


def test_an_async_cursor_names_its_columns(shown):
    class Cursor:
        description, rows = (("n",),), iter([(1,), (2,)])

        async def fetchone(self):
            return next(self.rows, None)

    assert shown(Cursor) == [{"n": 1}, {"n": 2}]


def test_a_cursor_names_its_columns(shown):
    with closing(sqlite3.connect(":memory:", check_same_thread=False)) as db:
        rows = shown(lambda: db.execute(ENDLESS), max_result_chars=200)
    assert (rows[:2], rows[-1]) == ([{"n": 0}, {"n": 1}], UNREAD)


class Plain:
    def __init__(self, **fields):
        vars(self).update(fields)


class Slotted:
    __slots__ = ("_private", "size", "unset")

    def __init__(self):
        self.size = self._private = 1


class Wrapper:
    def __repr__(self):
        return f"Wrapper({object()})"


FRAME = pd.DataFrame({"n": [1, 2], "day": pd.to_datetime(["2026-01-02", None])})
DAYS = [{"n": 1, "day": "2026-01-02T00:00:00"}, {"n": 2, "day": None}]


@pytest.mark.parametrize(
    ("value", "data"),
    [
        (FRAME, DAYS),
        (FRAME.to_dict("records"), DAYS),
        (pd.concat([FRAME[["n"]][:1]] * 2), [{"index": 0, "n": 1}] * 2),
        (FRAME.assign(k="a").set_index(["k", "n"])[1:], [{"k": "a", "n": 2, "day": None}]),
        (pd.DataFrame([[1, 2]], columns=["keys", "keys"]), [{"keys": 1, "keys (2)": 2}]),
        (pd.DataFrame({"name": ["a", None]}), [{"name": "a"}, {"name": None}]),
        (FRAME[:1].groupby("n"), [[1, DAYS[:1]]]),
        (pd.Series([1, None], ["a", "b"], dtype="Int64"), {"a": 1, "b": None}),
        (pd.Series([1, 2], ["a", "a"]), [{"index": "a", "value": 1}, {"index": "a", "value": 2}]),
        ([np.int8(1), np.float32(0.1), np.True_, np.array(2), np.eye(1)], [1, 0.1, True, 2, [[1.0]]]),
        (np.array(["2026-01-02", "NaT"], "datetime64[ns]"), ["2026-01-02T00:00:00.000000000", None]),
        (np.ma.array([1, 2], mask=[0, 1]), [1, None]),
        (np.array([(1,)], [("n", int)]), [{"n": 1}]),
        ([collections.namedtuple("Pair", "x y")(1, 2)], [{"x": 1, "y": 2}]),
        (Plain(a=[SimpleNamespace(b=Slotted())], _c=2), {"a": [{"b": {"size": 1}}]}),
        (Plain(api_key="k", url="db://me:pw@host"), {"api_key": "***", "url": "db://me:***@host"}),
        ({Plain(): [Wrapper(), outcomes]}, {"<Plain>": ["Wrapper(<object object>)", "<function outcomes>"]}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_values_keep_their_names_and_show_no_address(shown, value, data):
    assert shown(lambda: value) == data


@pytest.mark.slow
def test_objects_that_all_refer_to_each_other_are_cut(shown):
    nodes = [Plain(n=n) for n in range(40)]
    for node in nodes:
        node.peers = nodes
    assert shown(lambda: nodes[0], max_result_chars=2000)["n"] == 0


def test_a_generator_is_read_only_to_the_bound_and_closed(shown):
    taken = itertools.count()
    rows = ({"id": n} for n in taken)
    data = shown(lambda: Plain(rows=rows, tags=iter("ab")), max_result_chars=1000)
    assert (data["rows"][50], data["rows"][-1], data["tags"]) == ({"id": 50}, UNREAD, ["a", "b"])
    assert (next(taken) < 1110, list(rows)) == (True, [])


def test_endless_iterators_may_be_nested(shown):
    first, rest = shown(lambda: map(itertools.count, itertools.count()), max_result_chars=500)
    assert (first[:2], first[-1], rest) == ([0, 1], UNREAD, UNREAD)


def test_what_knows_its_length_says_how_much_is_missing(shown):
    *kept, rest = shown(lambda: range(10**5), max_result_chars=500)
    assert rest == f"[cut: {10**5 - len(kept):,} more items]"


@pytest.mark.parametrize("value", [np.arange(5000), pd.DataFrame({"n": range(5000)}), pd.Series(range(5000))], ids=type)
def test_a_frame_is_not_taken_for_endless_and_its_sample_says_how_much_is_missing(one, shown, value):
    assert len(shown(lambda: value, max_result_chars=500)) == 5000
    *kept, rest = sample(made(one, lambda: value, "read", max_result_chars=500))
    assert rest == f"[cut: {5000 - len(kept):,} more items]"


def sample(call):
    return json.loads(call.result.partition("\n")[2])


def giving(items, log=None, error=None):
    try:
        yield from items
        if error:
            raise error
    finally:
        if log is not None:
            log.append("closed")


async def giving_async(items, log=None, error=None):
    with closing(giving(items, log, error)) as source:
        for item in source:
            await asyncio.sleep(0)
            yield item


def made(harness, give, effect, **options):
    give = tool(give, name="give", description="Give.", effect=effect, **options)
    return harness.play(call("give"), "Done.", tools=[give]).calls[0]


@pytest.mark.parametrize("lazy", [giving, giving_async])
class TestGenerators:
    def test_one_is_cut_and_closed_in_a_sync_or_async_tool(self, both, lazy):
        log, taken = [], itertools.count()
        held = [lazy(taken, log), lazy(taken, log)]

        async def nested():
            return {"rows": held[1], "total": 7}

        first = sample(made(both, lambda: held[0], "read", max_result_chars=300))
        second = sample(made(both, nested, "write", max_result_chars=300))
        assert (first[:2], first[-1], second["rows"][-1], second["total"]) == ([0, 1], UNREAD, UNREAD, 7)
        assert (log, next(taken) < 2200) == (["closed"] * 2, True)

    @pytest.mark.parametrize("inner", [giving, giving_async])
    def test_one_may_give_others(self, shown, lazy, inner):
        assert shown(lambda: lazy([{"a": inner("xy")}, inner("")])) == [{"a": ["x", "y"]}, []]
        rows = shown(lambda: lazy(inner(itertools.count()) for _ in itertools.count()), max_result_chars=500)
        assert (rows[0][:2], rows[0][-1], rows[-1]) == ([0, 1], UNREAD, UNREAD)

    def test_one_may_give_blocks(self, one, lazy):
        assert made(one, lambda: lazy(["Two:", IMAGE, IMAGE]), "read").result == [text("Two:"), IMAGE, IMAGE]
        hit = {"type": "search_result", "source": "kb://1", "title": "T", "content": [text("Found.")]}
        hits = made(one, lambda: lazy(itertools.repeat(hit)), "read", max_result_chars=500).result
        assert ({block["type"] for block in hits}, hits[1]) == ({"search_result"}, hit)
        assert "INCOMPLETE" in hits[0]["content"][0]["text"]

    @pytest.mark.parametrize(
        ("items", "error", "alone", "nested"),
        [
            ([1], None, "ok", "ok"),
            (range(10**6), None, "unknown", "ok"),
            ([1], ToolError("No more."), "unknown", "ok"),
            ([1], KeyError("secret"), "unknown", "ok"),
        ],
    )
    def test_a_write_never_fails_by_its_result(self, one, lazy, items, error, alone, nested):
        calls = [
            made(one, give, "write", max_result_chars=100)
            for give in (lambda: lazy(items, error=error), lambda: {"rows": lazy(items, error=error)})
        ]
        assert [(c.outcome, "secret" in c.result) for c in calls] == [(alone, False), (nested, False)]

    def test_a_read_fails_as_its_generator_does(self, one, lazy):
        failed = made(one, lambda: lazy([1], error=TransientError("Busy.")), "read", retries=1)
        assert (failed.outcome, failed.result, failed.attempts) == ("failed", "Busy.", 2)


def test_an_async_generator_that_hangs_is_timed_out_and_closed(one):
    closed = threading.Event()

    async def rows():
        try:
            yield 1
            await asyncio.Event().wait()
        finally:
            closed.set()

    assert made(one, lambda: rows(), "read", timeout=0.5, retries=0).reason == "timeout"
    assert closed.wait(30)
