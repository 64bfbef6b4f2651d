"""Replies that never end, streams that stall, and proxies that cut silent requests."""

import asyncio
import gzip
import itertools
import time
import tracemalloc
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial

import anthropic
import pytest
from hops import Answer, Hop
from support import MODEL, SEARCHING, Harness, make_client, text, use
from windowed import is_summary_request
from wire import DONE, body, delta, error, message, order, say, sse, start, stop, whole

from toolbound import Agent, AsyncAgent, Limits
from toolbound._model import direct, keep_alive
from toolbound._model.client import STALL_SECONDS, Endpoint
from toolbound._model.errors import MOST_REPLY_BYTES
from toolbound._model.reading import Reader
from toolbound._model.stalls import unless_stalled
from toolbound.middleware import RepairHistory
from toolbound.testing import HttpError, call, record

MIB = 2**20
EVENTS = "text/event-stream"
BEGUN, *_ = whole()
PING = sse([{"type": "ping"}])[2]


@pytest.fixture
def hop():
    with ExitStack() as stack:
        yield lambda *answers: stack.enter_context(Hop(*answers))


@pytest.fixture(params=["direct", "sync", "async", "middleware"])
def ask(request, monkeypatch):
    """Runs an agent through each kind of client. `patience` is how long its streams may stall."""

    def ask(origin, *, streamed=False, patience=None):
        kind = request.param
        options = {"middleware": [RepairHistory()]} if kind == "middleware" else {}
        options |= {"timeout": anthropic.Timeout(60, read=patience)} if patience else {}
        client = None if kind == "direct" else make_client(origin.url, kind == "async", **options)
        monkeypatch.setenv("ANTHROPIC_BASE_URL", origin.url)
        monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy-key")
        if patience:
            monkeypatch.setattr(direct, "Endpoint", partial(Endpoint, stall_seconds=patience))
        settings = {"client": client, "max_tokens": 32_000 if streamed else 1000, "limits": Limits(seconds=60)}

        async def asynchronously():
            async with client, AsyncAgent(MODEL, **settings) as agent:
                return await agent.run("Go.")

        if kind == "async":
            return asyncio.run(asynchronously())
        with client or ExitStack(), Agent(MODEL, **settings) as agent:
            return agent.run("Go.")

    return ask


def flood():
    """It does end, so that a failing test leaves some memory."""
    return itertools.repeat(b"x" * MIB, 5 * MOST_REPLY_BYTES // MIB)


@cache
def bomb():
    return gzip.compress(b"x" * MIB) * (5 * MOST_REPLY_BYTES // MIB)


@pytest.mark.parametrize("is_packed", [False, True], ids=["plain", "gzip"])
@pytest.mark.parametrize(("status", "streamed"), [(200, False), (200, True), (400, False), (500, True)])
@pytest.mark.one_in(7)
def test_a_reply_is_read_up_to_the_limit_and_once(ask, hop, status, streamed, is_packed):
    answer = Answer(status, EVENTS if streamed else DONE[1], b"", more=flood)
    origin = hop(replace(answer, more=lambda: [bomb()], headers={"content-encoding": "gzip"}) if is_packed else answer)
    tracemalloc.start()
    try:
        run = ask(origin, streamed=streamed)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (run.reason, run.error.type, run.error.status, len(origin.seen)) == (
        "api_error",
        "reply_too_large",
        status,
        1,
    )
    assert "64 MiB" in run.error.message
    assert peak < 2 * MOST_REPLY_BYTES


@pytest.mark.one_in(3)
def test_a_reply_at_the_limit_is_read(ask, hop):
    assert ask(hop(Answer(data=DONE[2].ljust(MOST_REPLY_BYTES)))).text == "Done."


def test_the_body_of_a_redirect_is_limited(both, hop):
    origin = hop(Answer(307, headers={"location": "/moved"}, more=flood), Answer())
    assert both.play(client=both.client(origin.url)).error.type == "reply_too_large"


def test_the_applications_own_requests_have_no_limit(one, hop):
    client = one.client(hop(Answer(), Answer(data=DONE[2].ljust(MOST_REPLY_BYTES + 1))).url)
    one.play(client=client)
    assert client.messages.create(model=MODEL, max_tokens=9, messages=[]).content[0].text == "Done."


def test_a_recording_has_the_same_limit(one, hop, tmp_path):
    with record(tmp_path / "chat.json", client=one.client(hop(Answer(more=flood)).url)) as fake:
        one.agent(client=fake.client()).run("Go.")
    assert "reply_too_large" in fake.rejections[0]


def slowly(data):
    for _ in range(5000):
        time.sleep(0.02)
        yield data


@pytest.mark.parametrize(
    ("begun", "filler"),
    [
        pytest.param([BEGUN], b"", id="silence"),
        pytest.param([BEGUN, start({"type": "thinking", "thinking": ""})], b"", id="silence in thinking"),
        pytest.param([], PING, id="pings"),
        pytest.param([BEGUN, *say("Well")[:2]], b'data: {"type": "ping"}\n\n: alive\n\n', id="pings in a text"),
    ],
)
@pytest.mark.one_in(3)
@pytest.mark.slow
def test_a_stalled_stream_is_asked_for_again(ask, hop, begun, filler):
    origin = hop(Answer(*sse(begun), more=partial(slowly, filler)), Answer(*sse(whole(*say("Done.")))))
    assert ask(origin, streamed=True, patience=0.5).text == "Done."


THINKING = start({"type": "thinking", "thinking": ""})


@pytest.mark.parametrize(
    ("begun", "then", "is_progress"),
    [
        pytest.param([THINKING], PING, True, id="hidden thinking"),
        pytest.param([start(SEARCHING), stop()], PING, True, id="a server's tool"),
        pytest.param(order("a", '{"note": '), PING, True, id="an input that is held back"),
        pytest.param([start(text(""))], sse([delta("text", text="a")])[2], True, id="more text"),
        pytest.param([THINKING, delta("thinking", thinking="Hm")], PING, False, id="shown thinking"),
        pytest.param([*order("a", "{}"), stop()], PING, False, id="a whole call"),
    ],
)
def test_a_ping_is_progress_only_where_the_api_works_unseen(begun, then, is_progress):
    reader = Reader(None, wants_stream=True)
    reader.begin(200, {})
    reader.feed(sse([BEGUN, *begun])[2])
    reader.progressed_at = None
    reader.feed(then)
    assert (reader.progressed_at is not None) == is_progress


def test_a_stream_that_makes_progress_outlasts_the_patience():
    class Busy:
        looks = 0

        @property
        def progressed_at(self):
            self.looks += 1
            return time.monotonic() + 0.001

    async def posting():
        while reader.looks < 3:
            await asyncio.sleep(0.001)

    reader = Busy()
    asyncio.run(unless_stalled(posting(), reader, 0.01))
    assert reader.looks >= 3


def test_the_patience_with_a_stream_is_the_sdks():
    assert STALL_SECONDS == anthropic._constants.DEFAULT_STREAM_IDLE_TIMEOUT


@pytest.mark.parametrize(
    ("answer", "streamed"),
    [
        pytest.param(Answer(length=9999, then="close"), False, id="a dropped body"),
        pytest.param(Answer(data=b"{"), False, id="a short body"),
        pytest.param(Answer(*sse([BEGUN]), length=9999, then="close"), True, id="a dropped stream"),
        pytest.param(Answer(*sse([BEGUN, error("Busy", "overloaded_error")])), True, id="an error in a stream"),
    ],
)
def test_a_cut_reply_is_not_asked_for_again_if_the_server_says_so(ask, hop, answer, streamed):
    origin = hop(replace(answer, headers={"x-should-retry": "false", "request-id": "req_1"}))
    run = ask(origin, streamed=streamed)
    assert (run.reason, run.error.request_id, len(origin.seen)) == ("api_error", "req_1", 1)


def streamed(origin):
    return [b'"stream":true' in seen["body"] for seen in origin.seen]


@pytest.mark.parametrize("status", [504, 524])
def test_after_a_gateways_timeout_the_request_is_streamed(ask, hop, status):
    origin = hop(Answer(status, "text/html", b"<h1>Time-out</h1>"), Answer(*sse(whole(*say("Done.")))))
    assert (ask(origin).text, streamed(origin)) == ("Done.", [False, True])


@pytest.mark.parametrize("cut", [Answer(None, then="close"), Answer(502, data=b""), Answer(503, data=b"")])
@pytest.mark.parametrize("is_late", [True, False])
def test_another_failure_is_taken_for_a_cut_only_after_a_long_wait(one, hop, monkeypatch, cut, is_late):
    monkeypatch.setattr(keep_alive, "_LONG_WAIT_SECONDS", 0 if is_late else 1e9)
    origin = hop(cut, Answer())
    assert (one.play(client=one.client(origin.url)).text, streamed(origin)) == ("Done.", [False, is_late])


def test_an_endpoint_that_cannot_stream_is_asked_as_before(one, hop):
    refusal = Answer(*body(403, error("Not authorized to perform bedrock:InvokeModelWithResponseStream")))
    origin = hop(Answer(504), refusal, Answer(*body(200, message(use("a", "lookup"), stop="tool_use"))), Answer())
    assert (one.play(client=one.client(origin.url)).text, streamed(origin)) == ("Done.", [False, True, False, False])


@pytest.mark.parametrize("first_cut", ["round", "summary"])
def test_an_agent_loses_one_attempt_in_all_its_rounds_summaries_and_runs(first_cut):
    steps, lost = itertools.cycle([call("lookup"), "word " * 1500]), []

    def answer(request):
        is_slow = first_cut == "round" or is_summary_request(request) or lost
        if is_slow and not request.get("stream"):
            lost.append(request)
            return HttpError(524)
        return "A summary." if is_summary_request(request) else next(steps)

    with Harness("sync-json") as one:
        one.fake.add(*[answer] * 30)
        agent, run = one.agent(limits=Limits(context=3000)), None
        for _ in range(4):
            run = one.ask(agent, after=run)
    assert (run.status, "A summary." in str(one.requests[-1])) == ("answered", True)
    assert [bool(is_summary_request(request)) for request in lost] == [first_cut == "summary"]
