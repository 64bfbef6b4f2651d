"""What a request costs does not depend on the length of its conversation.

Work is counted in steps of SQLite's virtual machine, so a query that scans many rows to return one is noticed too.
"""

import pytest
from callers import counted
from serving import Api, in_thread
from support import MODEL, Harness, store_of
from windowed import serve

from toolbound import AsyncAgent, Caller, Limits, tool
from toolbound._core.text import text_of
from toolbound._journal import reading
from toolbound.service import create_app
from toolbound.testing import call

ANN = Caller("ann")
CALLERS = {"ann": ANN, "ops": Caller("ops", ["runs:approve"])}
TURNS = {"short": 12, "long": 72}
TOOLS = [
    tool(lambda card: "fine", name="check", description="Check.", effect="read", sensitive=["card"], untrusted=True),
    tool(lambda: "sent", name="remind", description="Remind."),
    tool(lambda: 1 / 0, name="ship", description="Ship."),
]


def answer(request):
    """Each turn has a new secret, untrusted content, and the same write as all the others."""
    if request.results:
        return "Done."
    return [call("check", card=text_of(request["messages"][-1]["content"]).split()[-1]), call("remind")]


class Chat:
    """It begins with a write that was settled, and with a branch."""

    def __init__(self, harness, journal, turns, **options):
        self.agent = harness.agent(TOOLS, journal=journal, system="Be brief.", approver=lambda *_: True, **options)
        self.runs = []
        harness.fake.add(call("ship"))
        first = self.turn()
        self.agent.settle(first.id, first.calls[0].id, happened=True, by="ops")
        self.turn()
        self.agent.run("Card 0000", after=first)
        for _ in range(turns):
            self.turn()

    def turn(self):
        self.runs.append(self.agent.run(f"Card 4111{len(self.runs):012}", conversation="c", caller=ANN))
        assert self.runs[-1].status == "answered"
        return self.runs[-1]


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    """The conversations, which are never compacted, each with a client of its own service for each caller."""
    with Harness("sync-json") as harness, pytest.MonkeyPatch.context() as patch:
        patch.setattr("toolbound._runtime.workers.SWEEP_SECONDS", 3600)
        serve(harness, 10**6, answer=answer)
        made = []
        for name, turns in TURNS.items():
            chat = Chat(harness, journal := tmp_path_factory.mktemp(name) / "runs.db", turns)
            chat.served = AsyncAgent(MODEL, TOOLS, client=harness.fake.async_client(), journal=journal)
            made.append(chat)
        short, long = (in_thread(create_app(chat.served, authenticate=CALLERS.get)) for chat in made)
        with short as made[0].url, long as made[1].url:
            yield made


def steps(agent, action):
    connection, taken = store_of(agent).database._connection, []
    connection.set_progress_handler(lambda: taken.append(1), 1)
    try:
        action()
    finally:
        connection.set_progress_handler(None, 1)
    return len(taken)


@pytest.mark.parametrize(
    ("who", "path"),
    [
        ("ann", "/v1/chat/c/messages?limit=5"),
        ("ann", "/v1/chat/c/stream"),
        ("ann", "/v1/conversations/c?limit=5"),
        ("ops", "/v1/conversations/c?limit=5&caller=ann"),
        ("ops", "/v1/runs?prompts=true&limit=5"),
        *(("ops", f"/v1/runs/{{{run}}}{tail}") for run in ("early", "last") for tail in ("", "/steps", "/timeline")),
        ("ops", "/v1/runs/{last}/events"),
    ],
)
@pytest.mark.one_in(6)
def test_a_page_costs_the_page(chats, who, path):
    def cost(chat):
        with Api(chat.url, who) as api:

            def get():
                api.get(path.format(early=chat.runs[5].id, last=chat.runs[-1].id)).raise_for_status()

            # The first request reads the conversation's secrets.
            get()
            return min(steps(chat.served, get) for _ in range(3))

    short, long = map(cost, chats)
    assert 0 < long < 1.1 * short


def test_a_process_that_knows_nothing_decodes_only_the_page(chats, monkeypatch):
    store_of(chats[1].served)._forget_readings()
    folded = counted(monkeypatch, reading, "fold")
    with Api(chats[1].url, "ann") as api:
        messages = api.get("/v1/chat/c/messages?limit=5").json()["messages"]
    assert (len(messages), len(folded)) == (10, 5) and messages[-1]["parts"][1]["input"] == {"card": "***"}


@pytest.mark.parametrize("action", [Chat.turn, lambda chat: chat.agent.get(chat.runs[-1].id)], ids=["turn", "get"])
def test_the_library_reads_no_more_for_a_late_turn(chats, action):
    short, long = (min(steps(chat.agent, lambda chat=chat: action(chat)) for _ in range(3)) for chat in chats)
    assert 0 < long < 1.1 * short


def test_a_new_agent_reads_a_run_from_the_last_compaction_and_can_still_verify_it(one, journal, monkeypatch):
    model, agent = serve(one, 10**6), one.agent(limits=Limits(context=4000), journal=journal)
    for prompt in ["My number is 5581.", *["word " * 200] * 40]:
        agent.run(prompt, conversation="c")
    one.fake.add("It is 5581, or 9137.")
    last, folded = agent.run("Which?", conversation="c"), counted(monkeypatch, reading, "fold")
    run = one.agent(journal=journal).get(last.id)
    assert len(model.summaries) > 2 and len(folded) < 15 and run.messages == last.messages
    assert run.verify().unsupported == ["9137"]
