"""The same id in two tenants is two callers: in the library, and at the terminal."""

from itertools import permutations

import pytest
from samples import command
from support import cli, use

from toolbound import Caller, Context, RunConflict, RunNotFound, tool

A, B, PLAIN = Caller("ann", tenant="shop-a"), Caller("ann", tenant="商店 b"), Caller("ann")
PAIRS = pytest.mark.parametrize(("owner", "other"), list(permutations([A, B, PLAIN], 2)), ids=lambda c: ascii(c.tenant))


@tool(approval=True)
def pay() -> str:
    """Pay."""
    return "paid"


@pytest.fixture
def agent(one, journal):
    """It has one run of each of the three, and one of another caller in the first tenant."""
    agent = one.agent([pay], journal=journal)
    for name, caller in {"a": A, "b": B, "plain": PLAIN, "bob": Caller("bob", tenant="shop-a")}.items():
        one.fake.add("Done.")
        agent.run("Go.", run_id=name, conversation=name, caller=caller)
    return agent


def ids(runs):
    return [run.id for run in runs]


@PAIRS
def test_a_namesake_cannot_go_on_with_a_run_in_any_way(one, journal, owner, other):
    agent = one.agent([pay], journal=journal)
    one.fake.add("Done.", use("p", "pay"))
    run = agent.run("Go.", run_id="r", conversation="chat", caller=owner)
    waiting = agent.run("Pay.", conversation="chat", caller=owner)
    agent.approve(waiting.id, "p", by="ops")
    ways = [
        {"conversation": "chat"},
        {"conversation": "chat", "if_busy": "join"},
        {"conversation": "chat", "run_id": "r"},
        {"after": "r"},
        {"after": run},
    ]
    for way in ways:
        with pytest.raises(RunConflict, match=r"another (prompt or )?caller"):
            agent.run("Go.", caller=other, **way)
    with pytest.raises(RunConflict, match="another caller"):
        agent.resume(waiting.id, caller=other)
    assert (ids(agent.runs()), len(one.requests)) == ([waiting.id, "r"], 2)


@PAIRS
def test_nor_without_a_journal(one, owner, other):
    run = one.play("Done.", caller=owner)
    with pytest.raises(RunConflict, match="another caller"):
        one.agent().run("And?", after=run, caller=other)
    one.fake.add("Yes.")
    assert one.agent().run("And?", after=run).caller == owner


def test_a_run_that_was_erased_is_not_taken_for_the_namesakes_run_that_has_its_id(one, agent):
    held = agent.get("a")
    agent.forget(caller=A)
    one.fake.add("For b only.", "Yes.")
    agent.run("Go.", run_id="a", conversation="a", caller=B)
    with pytest.raises(RunNotFound, match="erased"):
        agent.run("And?", after=held)
    assert ids(agent.conversation("a").runs) == ["a"]


def test_the_tenant_is_stored_and_outlives_a_move_and_a_resumption(one, journal, agent):
    one.fake.add(use("p", "pay"), "Meanwhile.", "Paid.", "Yes.")
    waiting = agent.run("Pay.", conversation="b", caller=B)
    agent.run("Hello?", conversation="b", caller=B)
    elsewhere = one.agent([pay], journal=journal)
    elsewhere.approve(waiting.id, "p", by="ops")
    assert elsewhere.resume(waiting.id).text == "Paid."
    elsewhere.run("And?", after=waiting.id)
    chat = one.agent(journal=journal).conversation("b")
    assert (chat.caller, [run.caller for run in chat.runs], len(ids(agent.runs(caller=B)))) == (B, [B] * 4, 4)


@pytest.mark.parametrize(("caller", "own"), [(A, "a"), (B, "b"), (PLAIN, "plain"), ("ann", "plain")])
def test_listing_and_forgetting_reach_one_caller(agent, caller, own):
    assert (ids(agent.runs(caller=caller)), agent.forget(caller=caller)) == ([own], 1)
    assert set(ids(agent.runs())) == {"a", "b", "plain", "bob"} - {own}


def test_a_bare_id_erases_nothing_of_a_tenant(agent):
    assert [agent.forget(caller=bob) for bob in ("bob", Caller("bob"), Caller("bob", tenant=B.tenant))] == [0, 0, 0]


def test_a_tools_idempotency_key_differs_by_tenant_and_is_as_released_without_one(one):
    @tool
    def order(ctx: Context) -> str:
        """Order."""
        return ctx.idempotency_key

    def key(caller):
        one.fake.add(use("c1", "order"), "Done.")
        return one.agent([order]).run("Go.", run_id="r1", caller=caller).calls[0].result

    assert [key(PLAIN), key(None)] == ["50cbae8d36572dac74596e30229ac385"] * 2
    assert len({key(A), key(A), key(B), key(PLAIN)}) == 3


def test_the_terminal_lists_by_tenant_and_names_it(agent, journal):
    def listed(*flags):
        return [(row["id"], row["tenant"]) for row in command(journal, "list", *flags)]

    assert listed("--tenant", "shop-a") == [("bob", "shop-a"), ("a", "shop-a")]
    assert listed("--tenant", B.tenant, "--caller", "ann") == [("b", B.tenant)]
    assert (listed("--caller", "ann"), listed("--tenant", "")) == ([("plain", None)], [])
    assert command(journal, "show", "--conversation", "a")["tenant"] == "shop-a"
    assert " ann of shop-a " in cli("runs", "list", "--journal", journal).stdout
    assert " for ann of shop-a · in a " in cli("runs", "show", "a", "--journal", journal).stdout


def test_the_terminal_forgets_a_tenants_caller_only_when_told_the_tenant(agent, journal):
    def forget(*flags):
        done = cli("runs", "forget", "--journal", journal, *flags)
        return done.returncode, done.stdout, "--tenant" in done.stderr

    assert forget("--caller", "bob") == (0, "Erased 0 runs.\n", True)
    assert forget("--conversation", "b", "--tenant", "shop-a") == (2, "", True)
    assert forget("--tenant", "shop-a")[0] == 2
    assert forget("--caller", "ann", "--tenant", "shop-a") == (0, "Erased 1 run.\n", False)
    assert ids(agent.runs()) == ["bob", "plain", "b"]
