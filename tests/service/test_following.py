"""Following a conversation."""

import json
import signal
from contextlib import ExitStack, contextmanager

import pytest
from callers import CALLERS, counted, post
from serving import Deployment, until
from support import MODEL

from toolbound import Agent
from toolbound._journal.changes import Changes
from toolbound.testing import FakeClaude, HttpError, call


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr("toolbound.service._following.POLL_SECONDS", 0.02)


class Following:
    def __init__(self, response):
        assert response.status_code == 200, response.read()
        self.lines, self.last_id, self.so_far = response.iter_lines(), "0", []
        while (event := self.next())[0] != "ready":
            self.so_far.append(event[1])

    def next(self):
        fields = {}
        while (line := next(self.lines)) or not fields:
            if line and not line.startswith(":"):
                fields.update([line.split(": ", 1)])
        self.last_id = fields.get("id", self.last_id)
        return fields["event"], json.loads(fields["data"])

    def until(self, **wanted):
        while not wanted.items() <= (data := self.next()[1]).items():
            pass
        return data


@contextmanager
def following(api, conversation="c", last_id="0", **query):
    query["conversation"] = conversation
    with api.stream("GET", "/v1/events", params=query, headers={"Last-Event-ID": last_id}) as response:
        yield Following(response)


def test_a_late_decision_in_another_process_is_heard_of(chats, journal):
    with following(chats.ann) as stream:
        assert stream.so_far == []
        chats.serve()
        run = chats.ask(call("refund", amount=5), conversation="c")
        heard = stream.until(status="waiting")
        assert heard.pop("updated") == chats.ann.get(f"/v1/runs/{run['id']}").json()["updated"]
        quiet = {"reason": None, "queued": False, "cancelling": False, "unsettled": 0}
        assert heard == {"id": run["id"], "status": "waiting"} | quiet
        stream.until(id=chats.ask(conversation="c")["id"], status="answered")
        with Agent(MODEL, chats.tools(), journal=journal, client=chats.fake.client()) as library:
            library.cancel(run["id"])
            stream.until(id=run["id"], reason="cancelled")
            added = library.run("Hi.", conversation=library.get(run["id"]).conversation, caller=CALLERS["ann"])
            stream.until(id=added.id, status="answered")


def test_an_early_run_that_is_settled_is_heard_of(chats):
    run = chats.ask(call("ship"), conversation="c")
    chats.ask(conversation="c")
    with following(chats.ann) as stream:
        assert [each["unsettled"] for each in stream.so_far] == [1, 0]
        post(chats.ops, run, "settlements", call_id=run["unsettled"][0]["id"], happened=True)
        stream.until(id=run["id"], unsettled=0)


def test_a_queued_run_a_resumed_one_and_an_erased_one_are_heard_of(chats):
    failed = chats.ask(HttpError(401), conversation="c")
    with following(chats.ann) as stream:
        chats.fake.add(call("wait"), call("refund", amount=5))
        post(chats.ann, failed, "resume")
        stream.until(id=failed["id"], status="running")
        queued = chats.ann.start(conversation="c")
        stream.until(id=queued, queued=True)
        chats.go.set()
        stream.until(id=queued, status="answered")
        until(lambda: chats.ann.delete("/v1/conversations/c").status_code == 204)
        while (event := stream.next())[0] != "gone":
            pass
        assert event[1] == {"id": failed["id"]}
        stream.until(id=chats.ask(conversation="c")["id"], status="answered")


def test_a_reconnect_misses_nothing_and_skips_what_cannot_have_changed(chats, monkeypatch):
    monkeypatch.setattr("toolbound._journal.changes._AT_ONCE", 2)
    runs = [chats.ask(*script, conversation="c") for script in ([], [call("refund", amount=5)], [])]
    with following(chats.ann) as first:
        assert [each["id"] for each in first.so_far] == [run["id"] for run in runs]
    post(chats.ops, runs[1], "cancel")
    runs.append(chats.ask(conversation="c"))
    chats.serve()
    with following(chats.ann, last_id=first.last_id) as second:
        assert [each["id"] for each in second.so_far] == [run["id"] for run in runs[1:]]
        assert second.so_far[0]["reason"] == "cancelled"
    with following(chats.ann, last_id=second.last_id) as third:
        assert third.so_far == []


def test_nobody_hears_of_runs_that_they_may_not_see(chats):
    run = chats.ask(conversation="c")
    by_id = chats.ops.get(f"/v1/runs/{run['id']}").json()["conversation"]
    ways = [{}, {"conversation": by_id}, {"caller": "ann", "tenant": "a"}]
    for who, sees in {"bob": [0, 0, 0], "namesake": [0, 0, 0], "rival": [0, 0, 0], "ops": [0, 1, 1]}.items():
        for way, count in zip(ways, sees, strict=True):
            with following(getattr(chats, who), **way) as stream:
                assert (len(stream.so_far), stream.last_id != "0") == (count, count), (who, way)
    with following(chats.ops) as stream:
        chats.ask(conversation="c")
        own = chats.ask(who="ops", conversation="c")
        assert stream.next()[1]["id"] == own["id"]
    assert chats.ann.get("/v1/events", params={"conversation": "a\0"}).status_code == 422


def test_idle_streams_share_one_poll_and_count_against_the_limit(chats, monkeypatch):
    monkeypatch.setattr("toolbound.service._events.MOST_STREAMS_EACH", 5)
    polls = counted(monkeypatch, Changes, "outlines")
    with ExitStack() as stack:
        streams = [stack.enter_context(following(chats.ann, name)) for name in "abcde"]
        assert chats.ann.get("/v1/events?conversation=f").status_code == 429
        until(lambda: [len(names) for _, names in polls[-3:]] == [len(streams)] * 3)
        reads, before = counted(monkeypatch, Changes, "after"), len(polls)
        until(lambda: len(polls) > before + 3)
        assert reads == []
    until(lambda: "toolbound_event_streams 0.0" in chats.root.get("/metrics").text)


@pytest.mark.slow
def test_a_stream_ends_cleanly_at_shutdown(tmp_path, journal):
    with FakeClaude() as fake, Deployment(tmp_path, fake.url, journal) as deployment:
        process, api = deployment.serve()
        with api, following(api) as stream:
            process.send_signal(signal.SIGTERM)
            assert not any(stream.lines)
