"""A large result is converted and cut away from the event loop. Threads are compared, and nothing is timed."""

import asyncio
import dataclasses
import json
import sqlite3
import threading

import pydantic
import pytest
from serving import until
from support import MODEL, make_client, outcomes, text

from toolbound import AsyncAgent, tool
from toolbound._tools import results
from toolbound._tools.jsonable import Walk, is_large
from toolbound.testing import FakeClaude, call

STOCK = {f"S{number}": number for number in range(20_000)}


class Page(pydantic.BaseModel):
    stock: dict


@dataclasses.dataclass(slots=True)
class Report:
    pages: list


async def lazily(value):
    yield value


def play(function, **options):
    async def main(fake):
        give = tool(function, name="give", description="Give.", **{"effect": "read"} | options)
        async with AsyncAgent(MODEL, [give], client=make_client(fake.url, True)) as agent:
            return await agent.run("Go.")

    with FakeClaude(call("give"), "Done.") as fake:
        return asyncio.run(main(fake))


@pytest.mark.parametrize(
    "make",
    [
        lambda: STOCK,
        lambda: set(STOCK),
        lambda: json.dumps(STOCK) * 3,
        lambda: Report([Page(stock=STOCK)]),
        lambda: [text(name) for name in STOCK],
        lambda: lazily(STOCK),
        lambda: {"stock": STOCK, "more": lazily(1)},
    ],
)
@pytest.mark.one_in(3)
def test_an_async_tools_large_result_is_not_worked_on_by_the_event_loop(make, monkeypatch):
    def watch(owner, name):
        real = getattr(owner, name)

        def watched(*args):
            on_loop.append(threading.current_thread() is threading.main_thread())
            return real(*args)

        monkeypatch.setattr(owner, name, watched)

    async def give():
        return make()

    on_loop = []
    watch(Walk, "convert")
    for name in ("_in_pieces", "_sendable", "parse"):
        watch(results, name)
    run = play(give)
    assert (outcomes(run), "S1" in str(run.calls[0].result)) == ([("ok", None)], True)
    # An async iterator itself, and its small items, belong on the loop.
    assert sum(on_loop) <= 1 and False in on_loop


def test_an_async_tools_cursor_is_still_read_in_its_own_thread():
    async def give():
        return {"rows": connection.execute("SELECT 7 AS n")}

    connection = sqlite3.connect(":memory:")
    assert play(give).calls[0].result == '{"rows":[{"n":7}]}'
    connection.close()


def test_a_dict_that_changes_while_it_is_read_is_shown_as_it_was():
    class Restocking:
        def __str__(self):
            stock["new"] = 1
            return "first"

    async def give():
        return stock

    stock = {"a": Restocking()} | STOCK
    assert json.loads(play(give, max_result_chars=10**6).calls[0].result) == {"a": "first"} | STOCK


def test_a_write_whose_large_result_takes_too_long_to_read_is_settled_afterwards(journal):
    class Slow:
        def __str__(self):
            return go_on.wait() and "sold"

    async def sell():
        return [Slow(), *STOCK]

    async def main(fake):
        tools = [tool(sell, description="Sell.", timeout=0.2)]
        async with AsyncAgent(MODEL, tools, client=make_client(fake.url, True), journal=journal) as agent:
            run = await agent.run("Go.")
            assert outcomes(run) == [("unknown", "timeout")]
            go_on.set()
            await asyncio.to_thread(until, lambda: asyncio.run(agent.get(run.id)).calls[0].outcome == "ok", 20)

    go_on = threading.Event()
    with FakeClaude(call("sell"), "Done.") as fake:
        asyncio.run(main(fake))


def test_judging_the_size_reads_nothing_lazy_and_never_raises():
    class Proxy:
        @property
        def __class__(self):
            raise RuntimeError("outside a request")

    rows = iter(STOCK)
    report = Report([])
    report.pages.append(report)
    assert ([is_large(each) for each in (rows, report, Proxy())], next(rows)) == ([False] * 3, "S0")


@pytest.mark.parametrize("number", ["NaN", "-Infinity", "1e999"])
def test_long_text_with_a_number_that_json_lacks_is_cut_as_text(number):
    assert results.fit(f"[{number}{', 1' * 500}]", 200).endswith("only the start is shown.]")
