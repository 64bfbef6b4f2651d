import asyncio
import json
import os
import signal
import subprocess
import threading
from collections import Counter

import pytest
from serving import until
from support import make_client, sql, store_of
from warm import warm_python

from toolbound import AsyncAgent, Caller, DefinitionError, Limits, tool
from toolbound._journal.database import blocking
from toolbound._journal.reading import Selection
from toolbound.testing import HttpError, call

KEY = "sk-ant-api03-" + "a" * 40
ANN = Caller("ann", tenant="acme")


@tool(approval=True, sensitive=["card"])
def refund(amount: int, card: str = "", note: str = "") -> str:
    """Refund."""
    return "refunded"


@tool
def charge() -> str:
    """Charge."""
    raise TimeoutError


@tool(external=True)
def book() -> str:
    """Book a courier."""


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr("toolbound._journal.notices.FIRST_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr("toolbound._runtime.notices.FIRST_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr("toolbound._runtime.notices._FAILING_SECONDS", 0.01)


def refuse(notice):
    raise ConnectionError


def stored(agent):
    return [kind for (kind,) in sql(agent, "SELECT kind FROM notices ORDER BY created")]


def delivered(harness, agent):
    """Let the agent's loop turn until no notice is left."""
    harness.wait(asyncio.to_thread(until, lambda: not stored(agent)))


@pytest.mark.parametrize("is_async", [False, True])
def test_a_waiting_call_is_told_once_and_masked(both, journal, is_async):
    got = []

    async def hear(notice):
        got.append(notice)

    both.fake.add(call("refund", amount=500, card="6222020200112233", note=KEY))
    options = {"notify": hear if is_async else got.append, "console_url": "https://ops.example.com/agent/"}
    agent = both.agent([refund], journal=journal, name="desk", **options)
    run = both.ask(agent, "退款 500 到 6222020200112233", caller=ANN, run_id="a/1", limits=Limits(wait=600))
    both.resume(agent, run)
    delivered(both, agent)
    (notice,) = json.loads(json.dumps(got))
    assert notice.pop("id") and notice.pop("timestamp") < notice.pop("expires")
    mask = notice["input"]["card"]
    assert "6222" not in mask and KEY not in notice["input"].pop("note")
    assert notice == {
        "type": "call.waiting",
        "run_id": "a/1",
        "conversation": run.conversation,
        "agent": "desk",
        "caller": "ann",
        "tenant": "acme",
        "request": f"退款 500 到 {mask}",
        "link": "https://ops.example.com/agent/#/runs/a%2F1",
        "call_id": run.pending[0].id,
        "tool": "refund",
        "input": {"amount": 500, "card": mask},
        "reasons": ["approval_required"],
    }


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ([call("charge"), "It may not have worked."], [("write.unknown", "charge")]),
        ([call("book")], [("call.waiting", "book")]),
        ([[call("refund", amount=1), call("refund", amount=2)]], [("call.waiting", "refund")] * 2),
        ([HttpError(401)], [("run.stopped", None)]),
        (["Hello."], []),
    ],
)
def test_what_is_told(one, journal, script, expected):
    got = []
    one.fake.add(*script)
    agent = one.agent([refund, charge, book], journal=journal, notify=got.append)
    one.ask(agent)
    delivered(one, agent)
    assert [(notice["type"], notice["tool"]) for notice in got] == expected
    assert len({notice["id"] for notice in got}) == len(expected)
    assert all(notice["reasons"] and all(notice["reasons"]) for notice in got)


def test_a_sub_agents_call_is_told_by_its_parent(one, journal):
    got = []
    inner = one.agent([refund]).as_tool("refunds", "Refunds.")
    one.fake.add(call("refunds", prompt="Refund 5."), call("refund", amount=5))
    agent = one.agent([inner], journal=journal, notify=got.append)
    run = one.ask(agent, "Help me.")
    delivered(one, agent)
    assert [(n["run_id"], n["request"], n["call_id"]) for n in got] == [(run.id, "Help me.", run.pending[0].id)]


def test_it_is_tried_again_under_one_id_until_it_returns(one, journal, caplog):
    ids = []

    def flaky(notice):
        ids.append(notice.pop("id"))
        if len(ids) < 4:
            raise [ValueError(KEY), SystemExit(), KeyboardInterrupt()][len(ids) - 1]

    one.fake.add(call("refund", amount=5))
    agent = one.agent([refund], journal=journal, notify=flaky)
    one.ask(agent)
    delivered(one, agent)
    assert ids == [ids[0]] * 4
    assert caplog.text.count("notify failed") == 3 and KEY not in caplog.text


def test_a_hung_receiver_delays_no_run_and_no_other_notice_and_times_out(one, journal, monkeypatch):
    release, got = threading.Event(), []

    def hang(notice):
        got.append(notice["input"]["amount"])
        if got == [1]:
            release.wait()

    one.fake.add(call("refund", amount=1), call("refund", amount=2), call("refund", amount=1))
    agent = one.agent([refund], journal=journal, notify=hang)
    one.ask(agent)
    until(lambda: got)
    one.ask(agent)
    until(lambda: got == [1, 2] and len(stored(agent)) == 1)
    release.set()
    delivered(one, agent)
    assert got == [1, 2]

    monkeypatch.setattr("toolbound._runtime.notices.HOOK_SECONDS", 0.05)
    release.clear(), got.clear()
    one.ask(agent)
    delivered(one, agent)
    release.set()
    assert set(got) == {1} and len(got) > 1


@pytest.mark.parametrize(
    ("script", "settle"),
    [
        ([call("refund", amount=1)], lambda agent, run: agent.approve(run.id, run.pending[0].id, by="ops")),
        ([call("refund", amount=1)], lambda agent, run: agent.deny(run.id, run.pending[0].id, by="ops")),
        ([call("refund", amount=1)], lambda agent, run: agent.cancel(run.id)),
        ([call("refund", amount=1)], lambda agent, run: agent.forget(caller=ANN)),
        ([call("book")], lambda agent, run: agent.respond(run.id, run.pending[0].id, "booked", by="ops")),
        (
            [call("charge"), "Unsure."],
            lambda agent, run: agent.settle(run.id, run.calls[0].id, happened=True, by="ops"),
        ),
        ([HttpError(401), "Hello."], lambda agent, run: agent.resume(run.id)),
    ],
)
def test_it_is_dropped_once_nobody_is_needed(one, journal, script, settle):
    one.fake.add(*script)
    agent = one.agent([refund, charge, book], journal=journal, notify=refuse)
    run = one.ask(agent, caller=ANN)
    oldest = [Selection(any_tenant=True), Selection(tenant="acme"), Selection(tenant="other"), Selection(caller="ann")]
    assert [bool(blocking(store_of(agent).oldest_notice(whose))) for whose in oldest] == [True, True, False, False]
    # The agent that settles it need not have a `notify`.
    settle(one.agent([refund, charge, book], journal=journal), run)
    assert stored(agent) == []


def test_an_expired_call_is_not_told_any_more(one, journal):
    one.fake.add(call("refund", amount=1))
    agent = one.agent([refund], journal=journal, notify=refuse, limits=Limits(wait=0.05))
    run = one.ask(agent)
    delivered(one, agent)
    assert agent.get(run.id).calls[0].reason == "expired"


def test_a_process_without_notify_stores_the_next_notice_of_a_run_that_had_one(one, journal):
    got = []
    one.fake.add(call("refund", amount=1), call("refund", amount=2), call("refund", amount=3), "Hello.")
    agent, plain = one.agent([refund], journal=journal, notify=got.append), one.agent([refund], journal=journal)
    run = one.ask(agent)
    delivered(one, agent)
    agent.close()
    plain.approve(run.id, run.pending[0].id, by="ops")
    plain.resume(run.id)
    one.ask(plain)
    one.ask(agent)
    delivered(one, agent)
    assert [notice["input"]["amount"] for notice in got] == [1, 2]


@pytest.mark.parametrize("names", [("refunds", "couriers"), (None, None)])
def test_another_agents_notices_are_left_to_it(one, journal, names):
    got = []
    one.fake.add(call("refund", amount=1), call("book"))
    first = one.agent([refund], journal=journal, notify=refuse, name=names[0])
    one.ask(first)
    first.close()
    second = one.agent([book], journal=journal, notify=got.append, name=names[1])
    one.ask(second)
    second.close()
    assert ([notice["tool"] for notice in got], stored(first)) == (["book"], ["call.waiting"])


def test_two_agents_never_deliver_one_notice_at_once(one, journal):
    attempts, under_way, overlaps = Counter(), set(), []

    async def slow(notice):
        overlaps.extend(under_way & {notice["id"]})
        under_way.add(notice["id"])
        await asyncio.sleep(0.1)
        under_way.discard(notice["id"])
        attempts[notice["id"]] += 1
        if attempts[notice["id"]] < 3:
            raise ConnectionError

    one.fake.add(*[call("refund", amount=1)] * 6)
    agents = [one.agent([refund], journal=journal, notify=slow) for _ in range(3)]
    for agent in agents * 2:
        one.ask(agent)
    delivered(one, agents[0])
    assert (overlaps, list(attempts.values())) == ([], [3] * 6)


SCRIPT = """
import asyncio, os, sys
from toolbound import Agent, AsyncAgent, tool

@tool(approval=True)
def refund(amount: int) -> str:
    '''Refund.'''

def notify(notice):
    print(notice["id"], flush=True)
    if sys.argv[2] == "killed":
        os.kill(os.getpid(), 9)

def main():
    if sys.argv[2] == "async":
        asyncio.run(AsyncAgent("m", [refund], journal=sys.argv[1], notify=notify).run("Go."))
    else:
        Agent("m", [refund], journal=sys.argv[1], notify=notify).run("Go.")

main()
"""


def script(one, journal, how):
    one.fake.add(call("refund", amount=1))
    env = os.environ | {"ANTHROPIC_BASE_URL": one.fake.url, "ANTHROPIC_API_KEY": "dummy-key"}
    return subprocess.run([warm_python(), "-c", SCRIPT, journal, how], env=env, capture_output=True, text=True)


@pytest.mark.parametrize("how", ["sync", "async"])
def test_a_script_that_ends_at_once_is_still_heard(one, journal, how):
    done = script(one, journal, how)
    assert (done.stdout.count("notice_"), done.stderr, stored(one.agent(journal=journal))) == (1, "", [])


def test_a_notice_outlives_the_process_that_dies_delivering_it(one, journal):
    done, got = script(one, journal, "killed"), []
    assert done.returncode == -signal.SIGKILL
    one.fake.add("Hello.")
    agent = one.agent([refund], journal=journal, notify=got.append)
    one.ask(agent)
    delivered(one, agent)
    assert [notice["id"] for notice in got] == done.stdout.split()


def test_hung_notices_hold_up_no_other_tenants(one, journal, monkeypatch):
    monkeypatch.setattr("toolbound._runtime.notices._QUICK_SECONDS", 0.01)
    monkeypatch.setattr("toolbound._runtime.notices.HOOK_SECONDS", 1000)
    release, got = threading.Event(), []
    one.fake.add(*[[call("refund", amount=n) for n in range(10)]] * 4, call("refund", amount=1))
    agent = one.agent([refund], journal=journal, notify=lambda n: release.wait() if n["tenant"] else got.append(n))
    for caller in [ANN] * 4 + [Caller("bob")]:
        one.ask(agent, caller=caller)
    until(lambda: got)
    release.set()
    assert [notice["caller"] for notice in got] == ["bob"]


def test_closing_delivers_all_that_is_due(both, journal, monkeypatch):
    monkeypatch.setattr("toolbound._runtime.notices._OWN_SECONDS", 100)
    got = []
    both.fake.add([call("refund", amount=n) for n in range(40)])
    agent = both.agent([refund], journal=journal, notify=got.append, limits=Limits(calls_per_round=40))
    both.ask(agent)
    both.wait(agent.close())
    assert sorted(notice["input"]["amount"] for notice in got) == list(range(40))


def test_the_end_of_the_runs_loop_neither_cuts_nor_doubles_a_delivery(one, journal):
    began, release = [], threading.Event()

    async def main():
        async with make_client(one.fake.url, True) as client:
            agent = AsyncAgent(
                "m", [refund], client=client, journal=journal, notify=lambda n: began.append(n) or release.wait()
            )
            await agent.run("Go.")
            await asyncio.to_thread(until, lambda: began)
        return agent

    one.fake.add(call("refund", amount=1))
    agent = asyncio.run(main())
    release.set()
    delivered(one, agent)
    asyncio.run(agent.close())
    assert len(began) == 1


def test_an_async_notify_runs_on_the_loop_of_the_runs(one, journal):
    async def main():
        heard = asyncio.get_running_loop().create_future()

        async def hear(notice):
            heard.set_result(asyncio.get_running_loop())

        async with (
            make_client(one.fake.url, True) as client,
            AsyncAgent("m", [refund], client=client, journal=journal, notify=hear) as agent,
        ):
            await agent.run("Go.")
            assert await heard is asyncio.get_running_loop()

    one.fake.add(call("refund", amount=1))
    asyncio.run(main())


def test_cancelling_an_external_write_tells_that_it_is_unknown(one, journal):
    got = []
    one.fake.add(call("book"))
    agent = one.agent([book], journal=journal, notify=got.append)
    run = one.ask(agent)
    delivered(one, agent)
    agent.cancel(run.id)
    delivered(one, agent)
    assert [notice["type"] for notice in got] == ["call.waiting", "write.unknown"]


def test_a_restored_journal_tells_of_the_approvals_that_it_takes_back(one, tmp_path):
    got, backup = [], tmp_path / "backup.db"

    @tool(effect="idempotent", approval=True)
    def ship() -> str:
        """Ship."""
        return str(blocking(store_of(agent).back_up(backup)))

    one.fake.add(call("ship"), "Done.")
    agent = one.agent([ship], journal=tmp_path / "runs.db", notify=lambda notice: None)
    run = one.ask(agent)
    agent.approve(run.id, run.pending[0].id, by="ops")
    agent.resume(run.id)
    restored = one.agent([ship], journal=backup, notify=got.append)
    restored.resume(run.id)
    delivered(one, restored)
    assert [notice["reasons"][0] for notice in got] == ["restored"]


def test_the_request_has_the_correction_that_joined_it(one, journal):
    got = []
    agent = one.agent([refund], journal=journal, notify=got.append)
    correction = threading.Thread(
        target=agent.run, args=["Wait, 300."], kwargs={"conversation": "c", "if_busy": "join"}
    )

    def corrected_meanwhile(request):
        correction.start()
        until(lambda: sql(agent, "SELECT 1 FROM inbox"))
        return call("refund", amount=500)

    one.fake.add(corrected_meanwhile, call("refund", amount=300))
    one.ask(agent, "Refund 500.", conversation="c")
    correction.join()
    delivered(one, agent)
    assert [(n["request"], n["input"]) for n in got] == [("Refund 500.\nWait, 300.", {"amount": 300})]


def test_a_rehearsal_tells_nobody(one, journal):
    got = []
    one.fake.add(call("refund", amount=1), call("refund", amount=1))
    run = one.ask(one.agent([refund], journal=journal))
    candidate = one.agent([refund], journal=journal, notify=got.append)
    assert [case.verdict for case in candidate.rehearse([run]).cases] == ["same"]
    candidate.close()
    assert (got, stored(candidate)) == ([], [])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"notify": print}, "needs a journal"),
        ({"notify": "https://example.com", "journal": "unused.db"}, "must be a function"),
        ({"console_url": "example.com"}, "must be an address"),
        ({"console_url": "https://example.com/#token=1"}, "must be an address"),
    ],
)
def test_settings_that_cannot_work(one, options, message):
    with pytest.raises(DefinitionError, match=message):
        one.agent(**options)
