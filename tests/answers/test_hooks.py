"""`screen` and `context`, on every way in."""

import json
import threading
from itertools import pairwise

import pytest
from deploying import Site
from serving import until
from support import outcomes, sql, text
from warm import warm_python

from toolbound import DefinitionError, PermissionDenied, ToolError, TransientError, tool
from toolbound.mcp import MCPServer
from toolbound.testing import HttpError, call

PHONE = "13800138000"
DOCUMENT = {"type": "document", "title": PHONE, "source": {"type": "text", "media_type": "text/plain", "data": PHONE}}


def screen(ctx, said):
    if "forbidden" in said:
        raise PermissionDenied("这条消息不能发送。")
    if "broken" in said:
        raise ValueError(said)
    return None if "forgot" in said else said.replace(PHONE, "[phone]")


def giving(value, **options):
    def give():
        if isinstance(value, Exception):
            raise value
        return value

    return tool(give, description="Give.", **options)


def nowhere(one, agent):
    """Whether the number is neither stored nor sent, although something was screened."""
    everything = str([sql(agent, f"SELECT body FROM {table}") for table in ("entries", "inbox")]) + str(one.requests)
    return PHONE not in everything and "[phone]" in everything


@pytest.mark.parametrize("prompt", [PHONE, [text(PHONE), DOCUMENT]])
def test_a_prompt_is_screened_once(both, journal, prompt):
    seen = []

    async def watching(ctx, said):
        seen.append((ctx.deps, ctx.run_id))
        return screen(ctx, said)

    agent = both.agent(screen=watching, journal=journal)
    both.fake.add(HttpError(404), "Hi.")
    runs = [both.ask(agent, prompt, run_id="r", deps="db") for _ in range(2)]
    assert runs[1].text == "Hi." and nowhere(both, agent)
    assert seen == [("db", "r")] * (1 if prompt == PHONE else 3)


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize(
    ("prompt", "error"), [("forbidden", PermissionDenied), ("broken", DefinitionError), ("forgot", DefinitionError)]
)
def test_a_prompt_that_does_not_pass_is_neither_stored_nor_sent(one, journal, caplog, is_stored, prompt, error):
    agent = one.agent(screen=screen, journal=journal if is_stored else None)
    place = {"conversation": "c"} if is_stored else {}
    with pytest.raises(error):
        agent.run(f"{prompt} {PHONE}", **place)
    one.fake.add("Hi.")
    assert agent.run("Hello.", **place).text == "Hi." and PHONE not in str(one.requests) + caplog.text


@pytest.mark.parametrize(
    "value",
    [PHONE, {"phone": PHONE}, [text(PHONE), DOCUMENT], ToolError(PHONE), TransientError(PHONE), "x" * 90 + PHONE],
)
def test_a_result_is_screened_before_it_is_cut(one, journal, value):
    agent = one.agent([giving(value, max_result_chars=97)], screen=screen, journal=journal)
    one.fake.add(call("give"), "Done.")
    one.ask(agent)
    assert nowhere(one, agent)


@pytest.mark.parametrize("word", ["forbidden", "broken", "forgot"])
def test_a_result_that_does_not_pass_is_withheld_and_its_write_stays_made(one, caplog, word):
    run = one.play(call("give"), "Done.", tools=[giving(f"{word} {PHONE}")], screen=screen)
    assert (outcomes(run), "withheld" in run.calls[0].result) == ([("ok", None)], True)
    assert PHONE not in str(one.requests) + caplog.text


def test_a_sub_agents_results_pass_its_parents_screen(one, journal):
    clerk = one.agent([giving(PHONE)]).as_tool("clerk", "Does it.")
    agent = one.agent([clerk], screen=screen, journal=journal)
    one.fake.add(call("clerk", prompt="Go."), call("give"), "Done.", "Done.")
    one.ask(agent)
    assert nowhere(one, agent)


ECHOING = """
from mcp.server import MCPServer
from mcp.types import CallToolResult, TextContent

server = MCPServer("shop")

@server.tool()
def give(fails: bool) -> CallToolResult:
    "Give."
    return CallToolResult(content=[TextContent(type="text", text="%s")], is_error=fails)

server.run()
"""


@pytest.mark.parametrize("fails", [False, True])
def test_an_mcp_servers_results_and_errors_are_screened(one, journal, fails):
    with MCPServer(warm_python(), ["-c", ECHOING % PHONE]) as server:
        agent = one.agent(server.tools, screen=screen, journal=journal)
        one.fake.add(call("give", fails=fails), "Unsure.")
        run = one.ask(agent)
    assert (run.calls[0].outcome != "ok") == fails and nowhere(one, agent)


def test_a_write_that_ends_late_is_screened(one, journal):
    go = threading.Event()
    agent = one.agent(
        [tool(lambda: go.wait(20) and PHONE, name="give", description="Give.", timeout=0.05)],
        screen=screen,
        journal=journal,
    )
    one.fake.add(call("give"), "Unsure.")
    run = one.ask(agent)
    go.set()
    until(lambda: agent.get(run.id).calls[0].outcome == "ok")
    assert nowhere(one, agent)


@pytest.mark.parametrize("verb", ["respond", "settle", "deny"])
def test_what_a_person_says_of_a_call_is_screened(both, journal, verb):
    options = {"respond": {"external": True}, "settle": {}, "deny": {"approval": True}}[verb]
    agent = both.agent([giving(TransientError("Timed out."), **options)], screen=screen, journal=journal)
    both.fake.add(call("give"), "Unsure.")
    run = both.ask(agent)
    said = {"reason": PHONE} if verb == "deny" else {"result": PHONE} | ({"happened": True} if verb == "settle" else {})
    with pytest.raises(DefinitionError, match="are screened"):
        both.wait(getattr(both.agent([], journal=journal), verb)(run.id, run.calls[0].id, by="ops", **said))
    both.wait(getattr(agent, verb)(run.id, run.calls[0].id, by="ops", **said))
    assert nowhere(both, agent)


def test_the_service_screens_prompts_queued_and_joined_messages_and_results(journal):
    inside, go, seen = threading.Event(), threading.Event(), []
    wait = tool(lambda: inside.set() or go.wait(20), name="wait", description="Wait.", effect="read")
    with Site(journal) as site:
        options = {"screen": lambda ctx, said: seen.append(said) or screen(ctx, said), "context": lambda ctx: "Monday"}
        ann = site.serve(wait, giving(None, external="caller"), **options)("ann")
        refused = ann.post("/v1/runs", json={"prompt": "forbidden"})
        assert (refused.status_code, refused.json()["detail"]) == (403, "这条消息不能发送。")
        site.fake.add(call("wait"), "Done.", call("give"))
        ann.start(f"first {PHONE}", conversation="c")
        assert inside.wait(20)
        ann.start(f"joined {PHONE}", conversation="c", if_busy="join")
        queued = ann.start(f"queued {PHONE}", conversation="c")
        go.set()
        waiting = ann.rest(queued)["pending"][0]["id"]
        ann.post(f"/v1/runs/{queued}/results", json={"call_id": waiting, "result": f"result {PHONE}"})
        assert ann.rest(queued)["status"] == "answered"
        sent = json.dumps(site.fake.requests[-1]["messages"])
        assert (sent.count("[phone]"), sent.count("Monday"), PHONE in sent) == (4, 3, False)
        assert [said.split()[0] for said in seen if PHONE in said] == ["first", "joined", "queued", "result"]
        paths = ("/v1/conversations/c", "/v1/chat/c/messages", f"/v1/runs/{queued}/steps", "/v1/runs?prompts=true")
        assert not any("Monday" in ann.get(path).text for path in paths)
        assert "Monday" in site.runs("show", queued)


def test_the_context_goes_with_each_prompt_and_keeps_the_cache(both, journal):
    days = iter(["It is the 30th.", "It is the 31st."])
    agent = both.agent(context=lambda ctx: next(days), journal=journal, cache=False)
    both.fake.add(call("lookup"), HttpError(404), "The 30th.", "The 31st.")
    first, again = (both.ask(agent, "Date?", conversation="c", run_id="r") for _ in range(2))
    second = both.ask(agent, "And now?", conversation="c")
    sent = [request["messages"] for request in both.requests]
    assert all(later[: len(earlier)] == earlier for earlier, later in pairwise(sent))
    assert [str(sent[-1]).count(f"It is the {day}") for day in (30, 31)] == [1, 1]
    assert (first.prompt, again.text, second.verify().ok) == ("Date?", "The 30th.", True)
    assert "It is the" not in str(both.wait(agent.conversation("c")).messages)


@pytest.mark.parametrize("fault", [lambda ctx: 1 / 0, lambda ctx: 7])
def test_a_context_that_fails_stops_the_run_until_it_is_resumed(one, journal, fault):
    run = one.agent(context=fault, journal=journal).run("Date?")
    assert (run.error.type, one.requests) == ("setup_error", [])
    one.fake.add("Monday.")
    assert one.resume(one.agent(context=lambda ctx: "Monday", journal=journal), run).text == "Monday."
    assert "Monday" in one.told()
