"""How the routes and the event stream show what people have done through the library."""

import asyncio
import threading

import pytest
from hosting import Host
from serving import until
from shopping import Pause, in_thread, unread
from windowed import said

from toolbound import Limits
from toolbound._runtime.loop import Loop
from toolbound._runtime.rounds import Rounds
from toolbound.testing import call

ASKED, EDITED = {"order": 7, "amount": 500, "card": "6222-1111"}, {"order": 7, "amount": 300, "card": "6222-2222"}


@pytest.fixture
def host(journal, monkeypatch):
    monkeypatch.setattr("toolbound._runtime.workers.SWEEP_SECONDS", 0.1)
    with Host(journal) as host:
        yield host


def everything(api, run_id):
    return [api.get(f"/v1/runs/{run_id}{end}").raise_for_status().text for end in ("", "/events", "/timeline")]


def steps(api, run_id, kind, **headers):
    return [data for event, data, _ in api.events(run_id, **headers) if event == kind]


def test_an_external_call_is_pending_and_cannot_be_approved_or_denied(host):
    host.start()
    run = host.waiting(call("ask_user", question="密码？"))
    (pending,) = host.ann.rest(run.id)["pending"]
    assert (pending["reason"], pending["input"]) == ("external", {"question": "密码？"})
    for approve in (True, False):
        refusal = host.ops.decide(run.id, pending["id"], approve)
        assert (refusal.status_code, "waits for its result" in refusal.json()["detail"]) == (409, True)
    host.library.respond(run.id, pending["id"], {"pin": "98765432"}, by="browser")
    assert host.ann.rest(run.id)["text"] == "Done."
    assert [step["by"] for step in steps(host.ops, run.id, "call")] == ["browser"]
    assert "98765432" not in said(everything(host.ops, run.id))


def test_an_expired_call_is_409_and_its_run_answers(host):
    host.start(limits=Limits(wait=0.001))
    run = host.waiting(call("refund", order=7))
    refusal = host.ops.decide(run.id, run.pending[0].id)
    assert (refusal.status_code, "expired" in refusal.json()["detail"]) == (409, True)
    done = host.ann.rest(run.id)
    assert (done["text"], done["pending"], done["calls"][0]["reason"]) == ("Done.", [], "expired")


def test_a_run_that_was_passed_and_edited_is_shown_whole_and_masked(host):
    host.start()
    run = host.waiting(call("refund", **ASKED), "It waits.", "Refunded to 6222-2222, not to 6222-1111.")
    last_seen = max(int(seq) for *_, seq in host.ann.events(run.id) if seq)
    turn = host.say(run, "And?")
    assert [found["id"] for found in host.ann.get("/v1/runs?status=waiting").json()["runs"]] == [run.id]
    assert host.ann.post("/v1/runs", json={"prompt": "And?", "after": run.id}).status_code == 409
    host.library.approve(run.id, run.pending[0].id, by="operator", input=EDITED)
    events = list(host.ops.events(run.id, **{"Last-Event-ID": str(last_seen)}))
    kinds = [kind for kind, *_ in events if kind != "note"]
    assert kinds == ["decision", "resumed", "started", "call", "text", "round", "ended", "run"]
    (shown,) = events[-1][1]["calls"]
    assert (shown["asked"]["amount"], shown["input"]["amount"]) == (500, 300)
    later = host.ann.rest(host.ann.start(after=run.id))
    assert "It waits." in said(host.fake.requests[-1]) and later["conversation"] == run.conversation
    assert "6222-" not in said([everything(host.ops, run_id) for run_id in (run.id, turn.id, later["id"])])
    assert "<dt>Prompt<dd>Go.</dd>" in everything(host.ops, run.id)[2]


def test_a_settlement_is_a_step_after_the_end(host):
    host.start(limits=Limits(wait=0.001))
    run = host.reported(host.waiting(call("ship", order=7)).id, "answered")
    host.library.settle(run.id, run.calls[0].id, happened=True, by="operator", result="<b>SF-1</b>")
    *_, (ended, _, _), (kind, step, _), (_, shown, _) = host.ann.events(run.id)
    assert (ended, kind, step["happened"], step["by"]) == ("ended", "settled", True, "operator")
    assert (shown["calls"][0]["outcome"], steps(host.ann, run.id, "call")[0]["outcome"]) == ("ok", "unknown")
    assert "&lt;b&gt;SF-1" in everything(host.ops, run.id)[2]


def test_a_joined_message_is_streamed_ahead_of_the_reply_to_it(host, monkeypatch):

    may_read, may_end, kinds = threading.Event(), threading.Event(), []

    async def read_late(loop, step, real=Loop._read_inbox):
        await asyncio.to_thread(may_read.wait, 60)
        return await real(loop, step)

    async def record_late(rounds, reply):
        assert not may_read.is_set() or await asyncio.to_thread(may_end.wait, 60)
        return reply

    monkeypatch.setattr(Loop, "_read_inbox", read_late)
    monkeypatch.setattr(Rounds, "_with_typing", record_late)
    host.start()
    host.fake.add(pause := Pause("First."), "Second.")
    run_id = host.ann.start()
    assert pause.reached.wait(60)
    joined = in_thread(host.say, host.library.get(run_id), "等等", if_busy="join")
    until(lambda: unread(host.library))
    pause.go.set()
    for kind, data, _ in host.ann.events(run_id):
        kinds.append((kind, data.get("round")))
        if kind == "round":
            may_read.set()
        elif kinds[-1] == ("text", 2):
            may_end.set()
    assert kinds.index(("joined", 1)) < kinds.index(("text", 2)) and joined.result(60).text == "Second."
    assert [step["text"] for step in steps(host.ann, run_id, "joined")] == ["等等"]
