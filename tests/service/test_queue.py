"""Runs that wait for their turn in a conversation, and messages that join one."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from callers import ids, post
from serving import Deployment, until

from toolbound import RunConflict
from toolbound._core.steps import cancelling
from toolbound._journal.append import Commits
from toolbound._journal.database import Stale
from toolbound._journal.leases import Leases
from toolbound._runtime import Runner, runner_of
from toolbound.testing import FakeClaude, call


def test_queued_runs_start_in_order_and_hold_no_place(chats):
    chats.serve(max_runs=2)
    first = chats.busy()
    queued = [chats.ann.start(f"Queued {n}.", conversation="c") for n in range(4)]
    assert chats.ask(who="bob")["status"] == "answered"
    shown = chats.ann.get("/v1/conversations/c").json()["runs"]
    assert [(run["id"], run["status"], run["queued"]) for run in shown] == [
        (run_id, "running", run_id != first) for run_id in (first, *queued)
    ]
    assert chats.ann.post("/v1/runs", json={"prompt": "a", "conversation": "c", "if_busy": "refuse"}).status_code == 409
    assert post(chats.ann, {"id": queued[1]}, "cancel").json()["reason"] == "cancelled"
    assert [chats.ann.post("/v1/runs", json={"prompt": "a", "after": r}).status_code for r in queued[:2]] == [409] * 2
    chats.go.set()
    assert chats.ann.rest(queued[-1])["after"] == queued[2]
    assert chats.prompts() == ["First.", "Queued 0.", "Queued 2.", "Queued 3."] and not chats.fake.rejections


def test_the_queue_is_bounded_and_a_retry_is_not_queued_twice(chats, monkeypatch):
    monkeypatch.setattr("toolbound._journal.queue.MOST_IN_A_CONVERSATION", 2)
    chats.busy()
    body = {"prompt": "More.", "conversation": "c"}
    sent = [chats.ann.post("/v1/runs", json=body, headers={"Idempotency-Key": key}) for key in "aabcb"]
    assert [response.status_code for response in sent] == [202, 200, 202, 429, 200] and sent[3].headers["retry-after"]


@pytest.mark.slow
def test_a_queued_run_survives_a_kill(journal, tmp_path):
    with FakeClaude(call("pay", amount=5), then="Fine.") as fake, Deployment(tmp_path, fake.url, journal) as deployment:
        deployment.hold()
        process, bob = deployment.serve()
        first = bob.start("One.", conversation="c")
        until(deployment.writes)
        queued = bob.start("Two.", conversation="c")
        process.kill()
        _, bob = deployment.serve()
        assert bob.rest(queued)["after"] == first and bob.rest(first)["status"] == "answered"
        assert len(deployment.writes()) == 1


def test_the_library_cannot_start_a_queued_run_out_of_turn(chats, one, journal):
    chats.busy()
    with pytest.raises(RunConflict, match="is queued"):
        one.agent(journal=journal).resume(chats.ann.start("Two.", conversation="c"))


def test_a_joined_message_is_read_once_by_the_run_at_work(chats):
    first = chats.busy()
    body, key = {"prompt": "等等", "conversation": "c", "if_busy": "join"}, {"Idempotency-Key": "k"}
    sent = [chats.ann.post("/v1/runs", json=body, headers=key) for _ in range(2)]
    chats.go.set()
    chats.ann.rest(first)
    sent.append(chats.ann.post("/v1/runs", json=body, headers=key))
    assert [(response.status_code, response.json()["id"]) for response in sent] == [(s, first) for s in (202, 200, 200)]
    assert chats.prompts() == ["First.", "等等"] and ids(chats.ann) == [first]


def test_joined_messages_that_their_run_never_read_start_one_run_in_their_order(chats):
    first = chats.busy()
    for prompt in ("退款 500", "改成 300"):
        assert chats.ann.start(prompt, conversation="c", if_busy="join") == first
    post(chats.ann, {"id": first}, "cancel")
    until(lambda: ids(chats.ann, status="answered"))
    assert chats.prompts() == ["First.", "退款 500", "改成 300"] and len(ids(chats.ann)) == 2


def test_a_joined_message_that_is_cancelled_is_never_read(chats):
    first = chats.busy()
    chats.ann.start("退款 500", conversation="c", if_busy="join")
    shown = chats.ann.get("/v1/conversations/c").json()["runs"][-1]
    assert (shown["prompt"], post(chats.ann, shown, "cancel").json()["reason"]) == ("退款 500", "cancelled")
    chats.go.set()
    chats.ann.rest(first)
    chats.ask(prompt="Next.", conversation="c")
    assert chats.prompts() == ["First.", "Next."]


def test_a_cancellation_that_the_start_overtakes_is_worked_out_again(chats, journal, monkeypatch):
    async def not_now(*args):
        return False

    async def main():
        stale = Commits.of(await store.read(queued), cancelling)
        assert await start_queued(runner, await store.read(queued))
        with pytest.raises(Stale):
            await store.database.write(stale.store, store.database, Leases(store.database))

    start_queued, runner = Runner.start_queued, runner_of(chats.agent)
    monkeypatch.setattr(Runner, "start_queued", not_now)
    first, store = chats.busy(), runner.store
    queued = chats.ann.start("Two.", conversation="c")
    chats.go.set()
    chats.ann.rest(first)
    monkeypatch.setattr(Runner, "start_resuming", None)
    asyncio.run(main())


def test_a_queued_run_that_could_not_start_keeps_its_prompt_and_takes_a_later_turn(chats, one, journal, monkeypatch):
    monkeypatch.setattr("toolbound._runtime.workers._MOST_FAILURES", 1)
    chats.busy()
    broken = chats.ann.start("Two.", conversation="c")
    with monkeypatch.context() as patch:
        patch.setattr(Runner, "start_queued", None)
        chats.go.set()
        assert chats.ann.rest(broken)["error"]["type"] == "worker_error"
    third = chats.ask(prompt="Three.", conversation="c")
    with pytest.raises(RunConflict, match="is queued"):
        one.agent(journal=journal).resume(broken)
    assert post(chats.ann, {"id": broken}, "resume").status_code == 200
    assert (chats.ann.rest(broken)["after"], chats.prompts()) == (third["id"], ["First.", "Three.", "Two."])


def test_deleting_a_busy_conversation_ends_its_streams_and_starts_nothing(chats):
    first = chats.busy(call("ship"))
    queued = chats.ann.start("Two.", conversation="c")
    chats.ann.start("Three.", conversation="c", if_busy="join")
    with chats.ann.stream("GET", f"/v1/runs/{queued}/events") as response:
        assert chats.ann.delete("/v1/conversations/c").status_code == 204
        assert b"event:" not in response.read()
    chats.go.set()
    until(lambda: "toolbound_runs_running 0.0" in chats.root.get("/metrics").text)
    assert (chats.ann.get(f"/v1/runs/{first}").status_code, len(chats.fake.requests)) == (404, 1)
    chats.ask(prompt="Anew.", conversation="c")
    assert chats.prompts() == ["Anew."]


@pytest.mark.parametrize("if_busy", ["queue", "join"])
@pytest.mark.one_in(2)
def test_messages_that_are_each_sent_to_two_instances_at_once_are_each_read_once(chats, if_busy):
    def send(api, n):
        body = {"prompt": f"M{n}", "conversation": "c", "if_busy": if_busy}
        return api.post("/v1/runs", json=body, headers={"Idempotency-Key": str(n)}).status_code

    first = chats.ann
    chats.serve()
    with ThreadPoolExecutor(8) as pool:
        sent = [[pool.submit(send, api, n) for api in (first, chats.ann)] for n in range(12)]
    assert [sorted(each.result() for each in pair) for pair in sent] == [[200, 202]] * 12
    until(lambda: not ids(first, status="running"))
    assert sorted(chats.prompts()) == sorted(f"M{n}" for n in range(12)) and not chats.fake.rejections
    assert ids(first) == ids(first, status="answered")


def test_an_approved_run_and_the_queue_behind_a_later_one_all_get_their_turn(chats):
    waiting = chats.ask(call("refund", amount=5), prompt="Refund.", conversation="c")
    chats.busy()
    queued = chats.ann.start("Queued.", conversation="c")
    assert chats.ops.decide(waiting["id"], waiting["pending"][0]["id"]).status_code == 200
    chats.go.set()
    assert [chats.ann.rest(run_id)["status"] for run_id in (waiting["id"], queued)] == ["answered"] * 2
    assert (chats.refunds, chats.fake.rejections) == ([(5, "")], [])
