"""Journals that 82778d2 wrote in format 2: they read back the same, their runs go on, and their doubts hold."""

import pytest
from journals.varied_2 import CALLERS, CONTEXT, PADDING, SERVED, is_summary_request, make_tools, read_back, submit
from samples import as_far_as, restore
from serving import Api, in_thread, until
from support import outcomes

from toolbound import Caller, Limits, RunConflict
from toolbound.service import create_app
from toolbound.testing import call

NOTE = "[Automatic note]"
OK, INTERRUPTED = ("ok", None), ("unknown", "interrupted")
# These runs have their decision or result, and were not resumed.
DECIDED = ["approved", "edited", "denied", "responded", "passed-approved", "passed-responded", "overdue"]
# How the calls of each run end, and the writes that it has yet to make. These runs need nothing from a person.
DUE = {
    "approved": ([OK, OK], [("refund", 2, "CNY")]),
    "edited": ([OK], [("refund", 3, "CNY")]),
    "denied": ([("denied", "not_approved")], []),
    "responded": ([OK], []),
    "overdue": ([("denied", "expired")], []),
    "passed-approved": ([OK], [("refund", 6, "CNY")]),
    "passed-responded": ([OK], []),
    "killed-writing": ([INTERRUPTED], []),
    "killed-reading": ([OK, OK], []),
}
WAITING = {
    "waiting": ([OK, OK], [("refund", 1, "CNY")]),
    "handed-out": ([OK], []),
    "passed": ([OK, OK], [("refund", 5, "CNY")]),
    "passed-out": ([OK], []),
    "moved": ([OK, OK], [("refund", 8, "CNY")]),
    "delegated": ([OK], [("refund", 9, "CNY")]),
    "passed-inside": ([OK], [("refund", 10, "CNY")]),
    "tenant.2": ([OK], [("refund", 12, "CNY")]),
}
UNFINISHED = DUE | WAITING | {"failed": ([OK], [])}


@pytest.fixture
def made():
    return []


@pytest.fixture
def then(journal):
    return restore("format-2-varied", journal)


@pytest.fixture
def agent(one, journal, then, made):
    """It has not opened the journal yet."""
    yield one.agent(make_tools(made), journal=journal)
    assert one.fake.rejections == []


def blocks(*messages):
    contents = (message["content"] for message in messages)
    return [
        block for each in contents for block in ([{"type": "text", "text": each}] if isinstance(each, str) else each)
    ]


def prompts(messages):
    return [each["content"] for each in messages if each["role"] == "user" and isinstance(each["content"], str)]


def results(messages):
    return [block["content"] for block in blocks(*messages) if block["type"] == "tool_result"]


def is_automatic(message):
    """Whether it is an automatic note, or the call or the result of a late result."""
    return all(
        (message["role"] == "user" and block.get("text", "").startswith(NOTE))
        or block.get("id", block.get("tool_use_id", "")).startswith("toolu_late_")
        for block in blocks(message)
    )


def without_automatic_end(messages):
    *before, last = messages
    closes_late_result = blocks(last) == [{"type": "text", "text": "Noted."}] and is_automatic(before[-1])
    return without_automatic_end(before) if is_automatic(last) or closes_late_result else messages


def comparable(run, *, is_decided):
    """A run's reading, without the two things that may differ from format 2."""
    children = {call_id: comparable(child, is_decided=False) for call_id, child in run["children"].items()}
    run = run | {"messages": without_automatic_end(run["messages"]), "children": children}
    if is_decided and run["status"] == "running":
        # `verify` quotes the status.
        verdict, message = run["verify"]["grounding"]
        grounding = [verdict, message.replace("(running)", "(waiting)")]
        run |= {"status": "waiting", "verify": run["verify"] | {"grounding": grounding}}
    return run


def test_every_run_reads_back_the_same(agent, then):
    now = read_back(agent)
    # That release did not yet list the writes whose process had died: one of the library's, and one of the service's.
    cut_off = ["killed-writing", "run_2b133a53af0f4a604b15c5a41f680370"]
    assert (len(then["runs"]), list(now["runs"])) == (46, list(then["runs"]))
    assert now["unsettled"] == [*then["unsettled"], *cut_off]
    for run_id in then["runs"]:
        old, new = (comparable(reading["runs"][run_id], is_decided=run_id in DECIDED) for reading in (then, now))
        assert (as_far_as(old, new), list(new["children"])) == (old, list(old["children"])), run_id


def test_every_conversation_reads_back_the_same(agent, then):
    assert read_back(agent)["conversations"] == then["conversations"]


@pytest.mark.parametrize("run_id", UNFINISHED)
@pytest.mark.one_in(3)
def test_an_unfinished_run_goes_on(one, agent, made, run_id):
    pending = agent.get(run_id).pending
    assert len(pending) == (run_id in WAITING)
    for waiting in pending:
        if waiting.reason == "external":
            agent.respond(run_id, waiting.id, "shipped", by="depot")
        else:
            agent.approve(run_id, waiting.id, by="ops")
    one.fake.add("Done.", "Done.")
    run = one.resume(agent, agent.get(run_id))
    assert (run.text, (outcomes(run), made)) == ("Done.", UNFINISHED[run_id])
    assert agent.conversation(run.conversation).messages == without_automatic_end(run.messages)
    asked = len(one.requests)
    assert (agent.resume(run_id).text, len(one.requests), made) == ("Done.", asked, UNFINISHED[run_id][1])


@pytest.mark.parametrize("run_id", WAITING)
def test_a_run_that_waits_does_nothing_without_its_person(one, agent, then, made, run_id):
    run = agent.resume(run_id)
    assert (run.status, [each.id for each in run.pending]) == ("waiting", then["runs"][run_id]["pending"])
    assert (made, one.requests) == ([], [])


@pytest.mark.parametrize(("run_id", "result"), [("passed-approved", "refunded"), ("passed-responded", "shipped")])
def test_a_run_that_was_passed_answers_at_the_end_of_its_conversation(one, agent, run_id, result):
    one.fake.add("Done.")
    agent.resume(run_id)
    sent = one.requests[0]["messages"]
    assert (prompts(sent), results(sent)[1:]) == ([f"This is {run_id}.", f"This is {run_id}.2."], [result])


def test_a_sub_agent_goes_on_where_it_waited(one, agent):
    agent.approve("delegated", agent.get("delegated").pending[0].id, by="ops")
    one.fake.add("Both are made.", "Done.")
    (child,) = agent.resume("delegated").children.values()
    assert (child.text, outcomes(child)) == ("Both are made.", [OK, OK])
    assert [results(request["messages"]) for request in one.requests] == [["placed", "refunded"], ["Both are made."]]


@pytest.mark.parametrize(
    ("conversation", "result"), [("settled", "order 4402 placed"), ("passed-responded", "shipped")]
)
def test_a_late_result_that_was_unread_is_read_once(one, agent, conversation, result):
    one.fake.add("One.", "Two.")
    for prompt in ("And?", "And then?"):
        agent.run(prompt, conversation=conversation)
    assert [results(request["messages"]).count(result) for request in one.requests] == [1, 1]


@pytest.mark.parametrize("conversation", ["told", "unknown", "branched", "compacted", "imported", "passed"])
def test_a_conversation_goes_on_from_its_end(one, agent, then, conversation):
    last = then["runs"][then["conversations"][conversation]["runs"][-1]]
    one.fake.add("Done.")
    assert agent.run("And?", conversation=conversation).text == "Done."
    (sent,) = one.requests
    assert (sent["messages"][:-1], "Be brief." in str(sent["system"])) == (last["messages"], True)


def test_a_repeated_request_is_still_known(one, agent, then):
    run = agent.run("This is unknown.2.", run_id="unknown.2", conversation="unknown")
    assert (run.text, one.requests) == ("Still unsure.", [])
    with pytest.raises(RunConflict):
        agent.run("Another prompt.", run_id="unknown.2", conversation="unknown")


@pytest.mark.parametrize(
    ("conversation", "write", "doubt"),
    [
        ("unknown", call("order", sku="B"), "earlier_unknown"),
        ("killed-writing", call("order", sku="B"), "earlier_unknown"),
        ("compacted", call("order", sku="B"), "earlier_unknown"),
        ("imported", call("order", sku="B"), "earlier_unknown"),
        ("untrusted", call("order", sku="B"), "untrusted_content"),
        ("failed", call("order", sku="A"), "repeated_write"),
        ("failed", call("order", sku="A", quantity=1), "repeated_write"),
        ("killed-reading", call("order", sku="kept"), "repeated_write"),
        ("settled", call("order", sku="lost"), "repeated_write"),
        ("branched", call("order", sku="A"), "repeated_write"),
        ("approved", call("order", sku="A"), "repeated_write"),
        ("responded", call("ship", sku="A"), "repeated_write"),
        ("moved", call("refund", amount=7), "repeated_write"),
        ("delegated", call("order", sku="A"), "repeated_write"),
        ("passed-inside", call("order", sku="A"), "repeated_write"),
    ],
)
@pytest.mark.one_in(3)
def test_a_doubt_still_holds(one, agent, made, conversation, write, doubt):
    one.fake.add(write)
    run = agent.run("Do it.", conversation=conversation)
    assert ([waiting.reason for waiting in run.pending], made) == ([doubt], [])


@pytest.mark.parametrize(("conversation", "sku"), [("told", "A"), ("passed", "A"), ("failed", "B"), ("settled", "B")])
def test_no_doubt_is_made_up(one, agent, made, conversation, sku):
    one.fake.add(call("order", sku=sku), "Done.")
    assert (outcomes(agent.run("Do it.", conversation=conversation)), made) == ([OK], [("order", sku, 1)])


@pytest.mark.parametrize(
    ("conversation", "twin"),
    [
        ("waiting", call("refund", amount=1)),
        ("waiting", call("refund", amount=1, currency="CNY")),
        ("approved", call("refund", amount=2)),
        ("passed", call("refund", amount=5)),
        ("passed", call("refund", amount=5, currency="CNY")),
        ("passed-approved", call("refund", amount=6)),
        ("moved", call("refund", amount=8)),
        ("delegated", call("refund", amount=9)),
        ("passed-inside", call("refund", amount=10)),
        ("handed-out", call("ship", sku="A")),
        ("passed-out", call("ship", sku="A")),
    ],
)
def test_a_call_that_waits_is_not_asked_for_again(one, agent, made, conversation, twin):
    one.fake.add(twin, "It waits.")
    assert (outcomes(agent.run("Do it.", conversation=conversation)), made) == ([("denied", "already_waiting")], [])


@pytest.mark.parametrize("run_id", ["unknown", "compacted", "killed-writing"])
def test_settling_an_old_write_lifts_its_doubt(one, agent, made, run_id):
    agent.settle(run_id, agent.get(run_id).calls[-1].id, happened=False, by="ops")
    one.fake.add(call("order", sku="B"), "Done.")
    assert (outcomes(agent.run("Do it.", conversation=run_id)), made) == ([OK], [("order", "B", 1)])


@pytest.mark.parametrize(
    ("conversation", "listed"),
    [
        (
            "compacted",
            [
                '- made: order {"sku": "early", "quantity": 2}',
                '- outcome unknown: order {"sku": "lost"}',
                '- made: refund {"amount": 11}',
            ],
        ),
        ("imported", ['- made: order {"sku": "early"}', '- outcome unknown: order {"sku": "lost"}']),
        ("told", ['- made: order {"sku": "A"}']),
        ("failed", ['- made: order {"sku": "A"}']),
        ("killed-writing", ['- outcome unknown: order {"sku": "A"}']),
    ],
)
def test_a_later_compaction_lists_the_old_writes(one, agent, conversation, listed):
    one.fake.add(*[lambda request: "They went on." if is_summary_request(request) else "Done."] * 10)
    agent.run(f"One.{PADDING}", conversation=conversation)
    assert agent.run(f"Two.{PADDING}", conversation=conversation, limits=Limits(context=CONTEXT)).text == "Done."
    lead, *kept = one.requests[-1]["messages"]
    lines = [line for block in blocks(lead) for line in block["text"].splitlines()]
    assert ("They went on." in lines, results(kept)) == (True, [])
    assert [line for line in lines if line.startswith("- ")] == listed


def test_a_tenant_keeps_its_runs(agent):
    ann, namesake = CALLERS["ann-of-a"], Caller("ann", tenant="shop-b")
    assert [[run.id for run in agent.runs(caller=each)] for each in (ann, namesake)] == [
        ["tenant.2", "tenant"],
        ["namesake"],
    ]
    for other in (namesake, CALLERS["ann"]):
        with pytest.raises(RunConflict, match="another caller"):
            agent.run("And?", conversation="tenant", caller=other)
    assert (agent.forget(caller=ann), agent.get("namesake").text) == (2, "Hello.")


def accepted(then):
    """The id of each run that the service accepted, by its prompt."""
    return {prompts(run["messages"])[0]: run_id for run_id, run in then["runs"].items() if run_id.startswith("run_")}


def model(request):
    return call("order", sku="untaken") if "Untaken." in str(request["messages"][-1]) else "Done."


@pytest.fixture
def api(one, agent):
    one.fake.add(*[model] * 50)
    with in_thread(create_app(agent, authenticate=CALLERS.get)) as url, Api(url, "ann") as api:
        yield api


def test_a_service_does_the_queued_runs_in_order(one, agent, then, api):
    ids, last = accepted(then), api.start("Fourth.", conversation="queue")
    assert api.rest(last)["status"] == "answered"
    chat = agent.conversation(agent.get(last).conversation)
    # The run that crashed reads the joined message, which then needs no run of its own.
    assert [(run.id, run.text, outcomes(run)) for run in chat.runs] == [
        (ids["First."], "Done.", [INTERRUPTED]),
        (ids["Second."], "Done.", []),
        (ids["Third."], "Done.", []),
        (last, "Done.", []),
    ]
    order = ["First.", "Joined.", "Second.", "Third.", "Fourth."]
    said = [[block.get("text") for block in blocks(*request["messages"])] for request in one.requests]
    assert [[text for text in each if text in order] for each in said if "First." in each] == [
        order[:count] for count in (2, 3, 4, 5)
    ]


def test_a_service_does_all_that_is_due_and_nothing_else(agent, then, made, api):
    ids = accepted(then)
    due = [*DUE, ids["Third."], ids["Untaken."]]
    until(lambda: all(agent.get(run_id).status == "answered" for run_id in due))
    assert {run_id: outcomes(agent.get(run_id)) for run_id in DUE} == {run_id: DUE[run_id][0] for run_id in DUE}
    assert sorted(made) == sorted([("order", "untaken", 1), *(write for _, writes in DUE.values() for write in writes)])
    left = {run.id: run.status for run in agent.runs() if run.status != "answered"}
    assert left == dict.fromkeys(WAITING, "waiting") | {"failed": "stopped"}


def test_a_service_knows_the_idempotency_keys(then, api):
    ids = accepted(then)
    repeats = {prompt: submit(api, prompt) for prompt in SERVED}
    assert {prompt: (each.status_code, each.json()["id"]) for prompt, each in repeats.items()} == {
        prompt: (200, ids["First." if prompt == "Joined." else prompt]) for prompt in SERVED
    }
