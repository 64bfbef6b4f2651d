import datetime
import itertools

from anthropic import beta_async_tool, beta_tool
from anthropic.lib.tools import BetaAbstractMemoryTool, ToolError
from support import outcomes, text

from toolbound import tool
from toolbound.testing import call


@beta_tool
def book(day: datetime.date, seats: int = 1) -> str:
    """Book seats.

    Args:
        day: When.
    """
    if seats > 9:
        raise ToolError("Too many seats.")
    if seats == 0:
        raise ValueError("internal detail")
    return f"{seats} on {day:%A}"


@beta_async_tool(name="ping", description="Ping.")
async def pong() -> str:
    return "pong"


def test_the_sdks_tools_are_taken_as_they_are_and_guarded(both):
    inputs = [{"seats": 2}, {"seats": True}, {"day": "soon"}, {"seats": 10}, {"seats": 0}]
    calls = [call("book", **{"day": "2026-12-25"} | input) for input in inputs]
    run = both.play(call("ping"), *calls, "Done.", tools=[book, pong])
    assert both.requests[0]["tools"] == [book.to_dict(), pong.to_dict()]
    assert [c.outcome for c in run.calls] == ["ok", "ok", "invalid", "failed", "failed", "unknown"]
    assert [run.calls[n].result for n in (0, 1, 4)] == ["pong", "2 on Friday", "Too many seats."]
    assert ("day" in run.calls[3].result, "internal detail" in str(run.messages)) == (True, False)


def test_they_are_writes_unless_given_options(both):
    run = both.play(
        [call("ping"), call("book", day="2026-12-25")], "Done.", tools=[book, tool(pong, effect="read")], read_only=True
    )
    assert outcomes(run) == [("ok", None), ("denied", "read_only")]


def test_an_endless_generator_of_blocks_is_cut(one, monkeypatch):
    monkeypatch.setattr("toolbound._tools.jsonable.MOST_ITEMS", 1000)

    @beta_tool
    def pages(fail: bool):
        """Give every page."""
        if fail:
            raise ToolError("No such book.")
        yield from (text(f"Page {n}") for n in itertools.count())

    tools = [tool(pages, effect="read", max_result_chars=100)]
    run = one.play([call("pages", fail=False), call("pages", fail=True)], "Done.", tools=tools)
    read, failed = run.calls
    whole = run.full_result(read.id)
    assert (whole[0], whole[-1]) == (text("Page 0"), text("[cut: more items were not read]"))
    assert read.result.startswith("[Cut: incomplete")
    assert failed.result == "No such book."


def test_a_memory_tool_works(one):
    methods = dict.fromkeys(BetaAbstractMemoryTool.__abstractmethods__, lambda self, command: f"saw {command.path}")
    memory = type("Memory", (BetaAbstractMemoryTool,), methods)()
    assert (
        one.play(call("memory", command="view", path="/memories"), "Done.", tools=[memory]).calls[0].result
        == "saw /memories"
    )
