"""The loop against what the real API sent to other projects."""

import json
import random
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import Harness, errors, exchanges, needs_recordings, user

from toolbound import Limits, TextDelta, tool
from toolbound.history._rules.walk import walk

DONE = {"role": "assistant", "content": [{"type": "text", "text": "Done."}], "stop_reason": "end_turn"}


class Replay(BaseHTTPRequestHandler):
    """Answers with `server.exchange` as it was recorded, in pieces whose sizes `server.sizes` gives."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        self.server.requests.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
        exchange = self.server.exchange
        body = (exchange["sse"] or json.dumps(exchange["response"] or "upstream connect error")).encode()
        self.send_response(exchange["status"])
        self.send_header("content-type", "text/event-stream" if exchange["sse"] else "application/json")
        self.send_header("transfer-encoding", "chunked")
        for name, value in (exchange["response_headers"] or {}).items():
            if "retry" in name or name == "request-id":
                self.send_header(name, value)
        self.end_headers()
        chunks, at = [], 0
        while at < len(body):
            piece = body[at : at + self.server.sizes()]
            chunks.append(b"%x\r\n%s\r\n" % (len(piece), piece))
            at += len(piece)
        self.wfile.write(b"".join(chunks) + b"0\r\n\r\n")

    def log_message(self, *args):
        pass


@pytest.fixture
def replay():
    server = ThreadingHTTPServer(("127.0.0.1", 0), Replay)
    server.requests, server.sizes = [], lambda: 1 << 30
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def as_the_sdk_reads_it(client):
    """An independent reading of a stream."""
    with client.beta.messages.stream(model="m", max_tokens=1, messages=[user("x")]) as stream:
        message = stream.get_final_message()
    return message.to_dict(mode="json", warnings=False)


def is_stream_error(exchange):
    return (exchange["sse"] or "").startswith("event: error")


def without_nulls(value):
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def continuation(exchange):
    """A reply may answer a server call that the request left open, or cite an earlier search, so play those first."""
    blocks = [b for m in exchange["request"]["messages"] if isinstance(m["content"], list) for b in m["content"]]
    closed = {block.get("tool_use_id") for block in blocks if block["type"] != "web_search_tool_result"}
    kinds = ("server_tool_use", "mcp_tool_use", "web_search_tool_result")
    return [b for b in blocks if b["type"] in kinds and b.get("id", b.get("tool_use_id")) not in closed]


def sources(exchange):
    """What the reply may cite."""
    blocks = [block for _, block in walk(exchange["request"]["messages"])]
    return [b for b in blocks if b["type"] in ("document", "search_result") and b.get("citations")]


@needs_recordings
@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("form", [pytest.param("json", marks=pytest.mark.slow), "stream", "split stream"])
def test_every_reply_is_read_and_sent_back_unchanged(replay, mode, form):
    seen = Counter()
    chance = random.Random(1)
    with Harness(f"{mode}-{form.split()[-1]}") as harness, Harness("sync-json") as other:
        # The recorded tool searches find these, and a reference to an undeclared tool would be removed.
        names = ("get_weather", "get_exchange_rate", "lookup_exchange_rate", "mortgage_calculator")
        found = [tool(lambda: "Fine.", name=name, description="Look up.", effect="read") for name in names]
        agent, sdk = harness.agent(found, client=harness.client(replay.url)), other.client(replay.url)
        for name, exchange in exchanges():
            if exchange["status"] != 200 or bool(exchange["sse"]) != (form != "json") or is_stream_error(exchange):
                continue
            replay.exchange, replay.sizes = exchange, lambda: 1 << 30
            expected = exchange["response"] or as_the_sdk_reads_it(sdk)
            if form == "split stream":
                replay.sizes = lambda: chance.choice([1, 2, 3, 7, 50, 400])
            run = play(harness, agent, replay, exchange, name)
            seen["replies"] += 1

            # The API sends empty text blocks between citations, and refuses to take them back.
            content = [block for block in expected["content"] if block.get("text") != ""]
            assert run._state.replies.last.stop_reason == expected["stop_reason"], name
            billed = [part for part in expected["usage"].get("iterations") or () if part["type"] != "advisor_message"]
            assert run.usage.output_tokens == sum(part["output_tokens"] for part in billed or [expected["usage"]]), name
            assert run._state.replies.container == (expected.get("container") or {}).get("id"), name
            if harness.streamed:
                said = "".join(event.text for event in harness.events if isinstance(event, TextDelta))
                assert said == "".join(block["text"] for block in content if block["type"] == "text"), name
            if all(block["type"] == "thinking" for block in content):
                assert (len(run.messages), run.status) == (1, "stopped"), name
                seen["empty"] += 1
                continue
            sent = send_back(harness, agent, replay, run, exchange)
            assert (sent == content) if form == "json" else (without_nulls(sent) == without_nulls(content)), name
    assert seen["replies"] == (265 if form == "json" else 72), "with the one stream that is an error, 338"
    assert seen["empty"] < 10


def play(harness, agent, replay, exchange, name, rounds=1):
    """Run until the recorded reply has been read `rounds` times."""
    replay.requests.clear()
    opening = continuation(exchange)
    paused = DONE | {"content": opening, "stop_reason": "pause_turn", "usage": {}}
    replay.exchange = Sequence([as_exchange(paused, harness.streamed)] * bool(opening) + [exchange], replay)
    run = harness.ask(
        agent, [*sources(exchange), {"type": "text", "text": "Go."}], limits=Limits(rounds=rounds + bool(opening))
    )
    assert not any(errors(request["messages"]) for request in replay.requests), name
    return run


def send_back(harness, agent, replay, run, exchange):
    """The recorded reply's content as the next request holds it."""
    position = 1 + bool(continuation(exchange))
    if run.status == "answered" or run.reason == "truncated":
        replay.exchange = as_exchange(DONE, harness.streamed)
        harness.ask(agent, after=run)
        return replay.requests[-1]["messages"][position]["content"]
    play(harness, agent, replay, exchange, "", rounds=2)
    return replay.requests[position]["messages"][position]["content"]


class Sequence:
    """An exchange that depends on how many requests there have been. The last one repeats."""

    def __init__(self, exchanges, server):
        self.exchanges, self.server = exchanges, server

    def __getitem__(self, key):
        return self.exchanges[min(len(self.server.requests), len(self.exchanges)) - 1][key]


def as_exchange(message, streamed):
    from toolbound.testing._wire import events, sse

    stream = b"".join(map(sse, events(message | {"usage": {}}))).decode() if streamed else None
    return {"status": 200, "response": message, "sse": stream, "response_headers": {}}


@needs_recordings
def test_every_recorded_failure_gets_the_right_treatment(both, replay, monkeypatch):
    waits, statuses = [], Counter()

    async def sleep(self, seconds):
        waits.append(seconds)

    monkeypatch.setattr("toolbound._clock.Clock.sleep", sleep)
    agent = both.agent([], client=both.client(replay.url))
    for name, exchange in exchanges():
        status, headers = exchange["status"], exchange["response_headers"] or {}
        if status == 400 or (status == 200 and not (is_stream_error(exchange) and both.streamed)):
            continue
        statuses[status] += 1
        replay.exchange, replay.requests[:], waits[:] = exchange, [], []
        run = both.ask(agent)
        final = status in (401, 404) or headers.get("x-should-retry") == "false"
        assert (run.reason, run.error.status, len(replay.requests)) == ("api_error", status, 1 if final else 3), name
        if "retry-after" in headers:
            assert waits == [float(headers["retry-after"])] * 2, name
        if exchange["response"]:
            assert run.error.type == exchange["response"]["error"]["type"], name
            assert run.error.request_id == headers.get("request-id", exchange["response"].get("request_id")), name
    assert statuses == {401: 7, 404: 2, 429: 8, 500: 1, 503: 1, 529: 1} | ({200: 1} if both.streamed else {})


@pytest.mark.parametrize("body", ["<html>Sign in</html>", {"choices": []}])
def test_a_200_that_is_no_message_ends_the_run(both, replay, body):
    replay.exchange = {"status": 200, "response": body, "sse": None, "response_headers": {}}
    assert both.play(client=both.client(replay.url)).error.message.endswith(json.dumps(body))


def test_a_whole_message_in_answer_to_a_stream_request_is_taken(every, replay):
    replay.exchange = as_exchange(DONE, streamed=False)
    assert every.play(client=every.client(replay.url)).text == "Done."
    assert (TextDelta("Done.") in every.events) == every.streamed
