import pytest
from support import FOUND, IMAGE, SEARCH, SEARCHING, assistant, result, sql, use, user

from toolbound import ToolError, TransientError, tool
from toolbound.testing import HttpError, Reply, call


def giving(value, **options):
    def give(n: int = 0):
        """Give."""
        if isinstance(value, Exception):
            raise value
        return value

    return tool(give, **{"effect": "read"} | options)


def statuses(run):
    return {check.name: check.status for check in run.verify().checks}


@pytest.mark.parametrize(
    ("source", "answer", "unsupported"),
    [
        ({"stock": 42}, "There are 42.", []),
        ({"stock": 42}, "There are 9000.", ["9000"]),
        ({"stock": 170}, "7 or 17 or 1700", ["7", "17", "1700"]),
        ({"sku": "DEMO-001"}, "demo-001 has 1", ["1"]),
        ({"sku": "DEMO-001", "n": 2}, "DEMO-002", ["DEMO-002"]),
        ({"total": 1250.5}, "It is $1,250.50.", []),
        ("Total: 1,250.50", "1250.5, not 250.5", ["250.5"]),
        ([1, 250], "1 and 250, not 1250", ["1250"]),
        ({"n": 7}, "库存为7件", []),
        ({"n": 8}, "库存为7件", ["7"]),
        ({"n": 8}, "库存为７件", ["7"]),
        ("库存：１，２５０．５", "1250.5", []),
        ([100, 200], "分别是100，200。", []),
        ({"n": 7}, "1. First\n2) Second: 7\n  - 3. Third\n**4.** Fourth\n5、第五\n（6）第六\n8.第八", []),
        ({"n": 7}, "9.", ["9"]),
        ({"n": 7}, "1.5 kg", ["1.5"]),
        ({"n": 3.14159}, "3.14, 3.1 or 3, not 3.15 or 3.140", ["3.15", "3.140"]),
        ({"n": 1234}, "about 1,200, or 约1230; 1000左右", []),
        ({"n": 1234}, "exactly 1,200", ["1,200"]),
        ({"n": 12345}, "1.2万, 12k, not 1.3万 or 12 million", ["1.3万", "12 million"]),
        ({"rate": 0.153}, "15% or 15.3%, not 16%", ["16%"]),
        ({"celsius": -3}, "气温-3°C，零下3度, minus 3, not 3", ["3"]),
        ({"low": 3, "high": 5}, "3-5 days, 3x5, 5kg, USD5", []),
        ({"at": "2026-12-25T10:30:00Z"}, "2026年12月25日 10:30, not December 26", ["26"]),
        ({"version": "1.2.3"}, "1.2.3, not 1.2", ["1.2"]),
        ({"stock": 5, "rate": 0.012}, "5万件, $5 million, 0 left", ["5万", "5 million", "0"]),
        ({"n": 149}, "已预约100件", ["100"]),
        ({"n": 1400}, "exactly 1,000, or about 1,000", ["1,000"]),
        (["123-ABC", "00456"], "123-ABC and 123-XYZ, 456", ["123-XYZ", "456"]),
        ({"at": "2026-12-25T15:30:07"}, "At 3:30 PM on Dec 25, 2026 (下午3点30分), 7 were left", ["7"]),
        ([3, 5, 100, 200], "3天-5天，100美元-200美元", []),
        ({"n": 1234}, "约为1200，1200多，over 1,200", []),
        ({"n": 12000}, "1万2千", []),
        ({"sku": "DEMO-001"}, "Step 1: _DEMO-001_。第2步：1. 查；2. 买", []),
        ("sku,n,price\nA,7,250", "7 at 250, not 7250", ["7250"]),
        ({"ok": True}, "1", ["1"]),
        ({"a": 3, "b": 4}, "3 + 4 = 7", []),
        ({"a": 3, "b": 4}, "3 + 4 = 9", ["9"]),
        ([IMAGE], "4 or 64", ["4", "64"]),
        ({"id": 10**30 + 1}, f"{10**30 + 1}, not {10**30}", [str(10**30)]),
        (ToolError("only 7 allowed"), "7", ["7"]),
    ],
    ids=ascii,
)
def test_figures_are_compared_as_values(one, source, answer, unsupported):
    report = one.play(call("give", n=9000), answer, tools=[giving(source)], check=()).verify()
    assert (report.unsupported, report.ok) == (unsupported, not unsupported)


def test_the_user_the_system_prompt_and_earlier_results_are_sources_and_the_model_is_not(one):
    history = [user("Hi 1."), assistant("I say 2.", use("t")), user(result("t", "3")), assistant("Hm.")]
    one.fake.add(
        [SEARCHING, FOUND | {"content": [{"title": "6", "encrypted_content": "7"}]}, "Of 1, 2, 3, 4, 5, 6, 7."]
    )
    run = one.ask(one.agent([SEARCH], system="Tax is 4."), "And 5?", history=history)
    assert (run.verify().unsupported, statuses(run)["grounding"]) == (["2", "7"], "ok")


def test_the_report_has_a_line_for_each_check(one):
    report = one.play([use("a"), use("b", "order"), use("c", "nope")], "Of 7, 8.").verify()
    assert str(report).splitlines() == [
        "ok     calls: 2 of 3 ran, each a declared tool with valid input",
        "ok     pairing: every result carries its call's id, in a user turn",
        "ok     writes: made: order (b)",
        "failed figures: no tool result or prompt holds 8",
        "note   grounding: the answer came after a call that never succeeded: nope (c)",
        "ok     claims: it claims nothing that did not happen",
        "ok     freshness: it gives no old figure as current",
    ]


def test_an_unknown_write_fails_the_report(one):
    report = one.play(use("w", "give"), "Ordered.", tools=[giving(TransientError(), effect="write")]).verify()
    assert (report.ok, bool(report), report.checks[2].message) == (False, False, "outcome unknown: give (w)")


@pytest.mark.parametrize(
    ("script", "grounding"),
    [
        (["Plenty."], "note"),
        ([call("lookup", sku=1), "Plenty."], "note"),
        ([call("lookup", sku=1), call("lookup"), "Plenty."], "ok"),
        ([Reply(call("lookup"), stop_reason="max_tokens"), call("lookup"), "Plenty."], "ok"),
        ([call("lookup"), HttpError(400)], "note"),
    ],
)
def test_an_answer_without_a_successful_call_is_pointed_out(one, script, grounding):
    run = one.play(*script)
    assert (statuses(run)["grounding"], run.verify().ok) == (grounding, True)


@pytest.mark.parametrize(
    ("old", "new", "check"),
    [
        ('"qty":2', '"qty":"two"', "calls"),
        ('"name":"order"', '"name":"other"', "calls"),
        ('"read_only":false', '"read_only":true', "writes"),
        ('"content":"Go."', '"content":[{"type":"tool_result","tool_use_id":"x"}]', "pairing"),
    ],
)
def test_a_record_that_breaks_a_promise_fails_its_check(one, journal, old, new, check):
    agent = one.agent(journal=journal)
    one.fake.add(call("order", qty=2), "Done.")
    assert one.ask(agent, run_id="r").verify().ok
    sql(agent, "UPDATE entries SET body = replace(body, ?, ?)", old, new)
    assert [name for name, status in statuses(agent.get("r")).items() if status == "failed"] == [check]


def test_an_unknown_write_earlier_in_the_conversation_is_pointed_out(one):
    first = one.play(call("give"), "Hm.", tools=[giving(TransientError(), effect="write")])
    one.fake.add("Your order is placed.")
    assert statuses(one.ask(one.agent(), after=first))["writes"] == "note"
