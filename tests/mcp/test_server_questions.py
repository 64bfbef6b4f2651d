"""A server that asks a question: by turning the call back, or over a session while the call is open."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from mcp_servers import SERVERS, eventually, http_server, use_sessions
from support import Harness, outcomes
from warm import warm_python

from toolbound import Caller, DefinitionError, Limits
from toolbound.mcp import MCPServer
from toolbound.testing import call

WITH_SESSIONS = pytest.mark.parametrize("connect", ["stdio session", "http session"], indirect=True)
WITHOUT_SESSIONS = pytest.mark.parametrize("connect", ["stdio", "http"], indirect=True)
OVER_STDIO = pytest.mark.parametrize("connect", ["stdio session"], indirect=True)


@pytest.fixture(params=["stdio", "http", "stdio session", "http session"])
def connect(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if "session" in request.param:
        use_sessions(monkeypatch)
    with ExitStack() as stack:
        if "http" in request.param:
            where = {"url": f"http://127.0.0.1:{stack.enter_context(http_server(script='asking.py'))}/mcp"}
        else:
            where = {"command": warm_python(), "args": [SERVERS / "asking.py"]}
        yield lambda **options: stack.enter_context(MCPServer(**where, **options))


class Person:
    """One caller, with a model and an agent of their own."""

    def __init__(self, harness, name, server, journal):
        self.harness, self.caller = harness, Caller(name)
        self.agent = harness.agent(server.tools, journal=journal)

    def ask(self, asked):
        self.harness.fake.add(asked, "Done.")
        self.run = self.agent.run("Go.", caller=self.caller)
        return self.run

    @property
    def question(self):
        [waiting] = self.run.pending
        assert waiting.reason == "external"
        return waiting.question

    def answer(self, answer, **options):
        self.agent.respond(self.run.id, self.run.pending[0].id, answer, by=self.caller.id, **options)
        self.run = self.agent.resume(self.run.id)
        return self.run.calls[0]


@pytest.fixture
def person(journal):
    with ExitStack() as stack:
        yield lambda server, name="ana": Person(stack.enter_context(Harness("sync-json")), name, server, journal)


def done():
    return Path("done").read_text().split() if Path("done").exists() else []


def at_once(*turns):
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda turn: turn[0].ask(turn[1]), turns))


def test_the_call_waits_and_the_answer_goes_back_with_its_defaults(connect, person):
    ana = person(connect())
    ana.ask(call("delete", name="a"))
    assert (ana.question["message"], ana.question["schema"]["required"], done()) == ("Why delete a?", ["why"], [])
    with pytest.raises(DefinitionError, match="why"):
        ana.answer({"why": ["old"]})
    made = ana.answer({"why": "old"})
    assert (made.outcome, made.result, done()) == ("ok", "deleted a: old, 7", ["a"])


def test_several_questions_come_one_after_another(connect, person):
    ana, asked = person(connect()), []
    ana.ask(call("move", name="a"))
    while ana.run.pending:
        asked.append(ana.question["message"])
        made = ana.answer({"why": "old"} if "Why" in asked[-1] else {"to": "attic"})
    assert sorted(asked) == ["Where should a go?", "Why delete a?"]
    assert (made.result, done()) == ("moved a to attic: old", ["a"])


@pytest.mark.one_in(3)
def test_a_declined_question_fails_the_call(connect, person):
    ana = person(connect())
    ana.ask(call("move", name="a"))
    made = ana.answer("No.", is_error=True)
    assert (made.outcome, "declined" in made.result, done()) == ("failed", True, [])


@pytest.mark.one_in(3)
def test_with_nobody_to_ask_the_write_is_failed_and_the_next_one_runs(connect, one):
    run = one.play(call("delete", name="a"), call("optional"), "Done.", tools=connect().tools)
    assert (outcomes(run), done()) == ([("failed", "tool_error"), ("ok", None)], [])
    assert "elicitation" in run.calls[0].result


@WITHOUT_SESSIONS
def test_a_tool_that_can_do_without_an_answer_is_told_whether_there_is_anybody_to_ask(connect, person, one):
    server = connect()
    assert one.play(call("optional"), "Done.", tools=server.tools).calls[0].result == "did without"
    assert person(server).ask(call("optional")).calls[0].result == "could ask"


@WITH_SESSIONS
def test_a_write_that_the_server_makes_without_an_answer_is_ok(connect, one):
    [made] = one.play(call("race", name="a"), "Done.", tools=connect().tools).calls
    assert (made.outcome, done()) == ("ok", ["a"])
    assert "nobody to ask" in made.result and made.result.endswith("a: cancel")


@pytest.mark.one_in(3)
def test_after_a_restart_only_a_call_that_was_turned_back_goes_on(connect, person, request, journal):
    server = connect()
    ana = person(server)
    ana.ask(call("delete", name="a"))
    server.close()
    ana.agent = ana.harness.agent(connect().tools, journal=journal)
    has_session = "session" in request.node.callspec.id
    assert (ana.answer({"why": "old"}).outcome, done()) == (("failed", []) if has_session else ("ok", ["a"]))


@pytest.mark.parametrize("connect", ["http session"], indirect=True)
def test_a_link_is_shown_and_the_call_is_then_sent_again(connect, person):
    server = connect()
    assert outcomes(person(server).ask(call("pay", url="javascript:alert(1)"))) == [("failed", "tool_error")]
    ana = person(server)
    ana.ask(call("pay"))
    assert ana.question == {"message": "Pay first.", "schema": None, "url": "https://pay.example.com/1"}
    Path("paid").touch()
    assert ana.answer({}).result == "paid"


@WITH_SESSIONS
def test_a_server_that_has_stopped_waiting_fails_the_call(connect, person):
    server = connect()
    ana = person(server)
    ana.ask(call("impatient"))
    Path("enough").touch()
    [parked] = server._link()._exchanges._parked.values()
    eventually(parked.asked.response.done)
    made = ana.answer({"why": "old"})
    assert (made.outcome, "no longer waiting" in made.result) == ("failed", True)


@pytest.mark.parametrize("connect", ["http session"], indirect=True)
@pytest.mark.parametrize("bound", ["number", "time"])
def test_parked_calls_are_bounded_and_one_that_is_dropped_does_not_go_on(connect, person, monkeypatch, bound):
    server = connect()
    ana, bo = person(server), person(server, "bo")
    with monkeypatch.context() as patch:
        patch.setattr("toolbound.mcp._exchange._PARKED_SECONDS", 0.01 if bound == "time" else 600)
        ana.ask(call("race", name="a"))
    if bound == "time":
        eventually(lambda: not server._link()._exchanges._parked)
    else:
        monkeypatch.setattr("toolbound.mcp._exchange._MOST_PARKED", 1)
    bo.ask(call("race", name="b"))
    assert (ana.answer({"why": "old"}).outcome, bo.answer({"why": "new"}).result, done()) == ("failed", "b: new", ["b"])


@pytest.mark.parametrize("connect", ["http session"], indirect=True)
def test_one_callers_questions_do_not_push_out_anothers(connect, person, monkeypatch):
    monkeypatch.setattr("toolbound.mcp._exchange._MOST_PARKED", 2)
    server = connect()
    people = [person(server, name) for name in ("ana", "bo", "bo", "bo")]
    for number, each in enumerate(people):
        each.ask(call("delete", name=str(number)))
    assert [each.answer({"why": "old"}).outcome for each in people] == ["ok", "failed", "failed", "ok"]


@OVER_STDIO
def test_a_write_that_was_lost_at_its_question_is_not_repeated_without_approval(connect, one, journal):
    one.fake.add(call("race", name="a"), call("race", name="a"), "Done.")
    with closing(connect()) as server:
        run = one.agent(server.tools, journal=journal).run("Go.")
    agent = one.agent(connect().tools, journal=journal)
    agent.respond(run.id, run.pending[0].id, {"why": "old"}, by="ana")
    assert outcomes(agent.resume(run.id)) == [("failed", "tool_error"), ("pending", "repeated_write")]


def test_two_callers_wait_together_and_each_answer_reaches_its_own_call(connect, person):
    server = connect()
    ana, bo = person(server), person(server, "bo")
    ana.ask(call("delete", name="a"))
    bo.ask(call("delete", name="b"))
    assert (ana.question["message"], bo.question["message"]) == ("Why delete a?", "Why delete b?")
    assert bo.answer({"why": "bo's"}).result == "deleted b: bo's, 7"
    assert ana.answer({"why": "ana's"}).result == "deleted a: ana's, 7"


@WITH_SESSIONS
def test_a_question_does_not_reach_a_call_that_is_merely_open(connect, person):
    server = connect()
    ana, bo = person(server), person(server, "bo")
    _, quiet = at_once(
        (ana, call("race", name="a", after="began-b")), (bo, call("race", name="b", asks=False, then="asking-a"))
    )
    assert (quiet.calls[0].result, ana.question["message"]) == ("b", "Why delete a?")


@pytest.mark.parametrize("connect", ["http session"], indirect=True)
def test_over_http_two_questions_at_once_are_told_apart(connect, person):
    server = connect()
    ana, bo = person(server), person(server, "bo")
    at_once((ana, call("race", name="a", after="began-b")), (bo, call("race", name="b", after="began-a")))
    assert (ana.question["message"], bo.question["message"]) == ("Why delete a?", "Why delete b?")


@OVER_STDIO
def test_over_stdio_two_questions_at_once_reach_nobody_and_later_calls_take_turns(connect, person):
    server = connect()
    ana, bo = person(server), person(server, "bo")
    runs = at_once((ana, call("race", name="a", after="began-b")), (bo, call("race", name="b", after="began-a")))
    assert [run.calls[0].result.splitlines()[1] for run in runs] == ["a: cancel", "b: cancel"]
    people = [person(server, name) for name in "wxyz"]
    at_once(*((each, call("race", name=each.caller.id)) for each in people))
    assert [each.question["message"] for each in people] == [f"Why delete {name}?" for name in "wxyz"]


@OVER_STDIO
def test_over_stdio_a_question_soon_after_a_timeout_reaches_nobody(connect, person):
    server = connect(options={"race": {"timeout": 0.5}})
    assert outcomes(person(server).ask(call("race", name="a", after="never"))) == [("unknown", "timeout")]
    [made] = person(server, "bo").ask(call("delete", name="b")).calls
    assert (made.outcome, "could not be put to anyone" in made.result) == ("failed", True)


@pytest.mark.parametrize("connect", ["http", "http session"], indirect=True)
def test_the_answer_goes_out_with_the_callers_newest_token(connect, person):
    tokens = {"ana": "Bearer first-token"}
    ana = person(connect(headers=lambda ctx: {"Authorization": tokens[ctx.caller.id]} if ctx.caller else {}))
    ana.ask(call("delete", name="a"))
    tokens["ana"] = "Bearer second-token"
    Path("requests").unlink()
    assert ana.answer({"why": "old"}).outcome == "ok"
    posts = [line for line in Path("requests").read_text().splitlines() if "POST" in line and "token" in line]
    assert posts and all("second-token" in line for line in posts)


@pytest.mark.parametrize("connect", ["stdio", "stdio session"], indirect=True)
@pytest.mark.parametrize("ending", ["cancel", "answer and cancel", "expire"])
def test_a_write_that_is_given_up_at_its_question_is_unknown_if_the_server_had_begun_it(
    connect, one, journal, request, ending
):
    limits = Limits(wait=1e-6) if ending == "expire" else Limits()
    agent = one.agent(connect().tools, journal=journal, limits=limits)
    one.fake.add(call("delete", name="a"), *["Done."] * (ending == "expire"))
    run = agent.run("Go.", conversation="c")
    if "answer" in ending:
        agent.respond(run.id, run.calls[0].id, {"why": "old"}, by="ana")
    run = agent.resume(run.id) if ending == "expire" else agent.cancel(run.id)
    if "session" not in request.node.callspec.id:
        assert run.calls[0].outcome == ("denied" if ending == "expire" else "not_run")
        return
    assert (run.calls[0].outcome, done()) == ("unknown", [])
    agent = one.agent(connect().tools, journal=journal)
    one.fake.add(call("delete", name="b"))
    assert outcomes(agent.run("Again.", conversation="c")) == [("pending", "earlier_unknown")]
    agent.settle(run.id, run.calls[0].id, happened=False, by="ops")
    assert outcomes(agent.get(run.id)) == [("failed", "settled")]


@OVER_STDIO
def test_a_read_that_is_cancelled_at_its_question_is_not_run(connect, person):
    ana = person(connect(options={"delete": {"effect": "read"}}))
    run = ana.ask(call("delete", name="a"))
    assert outcomes(ana.agent.cancel(run.id)) == [("not_run", "cancelled")]
