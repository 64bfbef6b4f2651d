"""Which answers claim what did not happen."""

import pytest
from answers import chinese, english
from support import Harness

from toolbound import PermissionDenied, ToolError, TransientError, tool
from toolbound.testing import call

STATUSES = {
    "zh": {"状态": "已发货", "支付": "已支付"},
    "en": {"status": "refunded"},
    "code": {"state": 4},
    "no": {"refunded": False},
}
ERRORS = {"fails": ToolError("余额不足"), "denied": PermissionDenied("无权限"), "breaks": TransientError("timeout")}
ERRORS["twice"] = ToolError("It is already refunded.")


@tool(approval=False)
def refund_order(order: str, then: str = "") -> str:
    """Refund."""
    if then == "returns":
        return '{"success": false}'
    if then:
        raise ERRORS[then]
    return "ok"


TOOLS = [
    refund_order,
    tool(lambda: "ok", name="issue_credit_note", description="Credit."),
    tool(lambda: "ok", name="tag_ticket", description="Tag."),
    tool(lambda: {"sku": "K", "stock": 7}, name="stock", description="Read.", effect="read"),
    tool(lambda form: STATUSES[form], name="get_order", description="Read.", effect="read"),
]
REFUND, TAG, CLERK = call("refund_order", order="A-100"), call("tag_ticket"), call("clerk", prompt="See to it.")
FAILS, DENIED, BREAKS, TWICE = (call("refund_order", order="A-101", then=then) for then in ERRORS)
# The replies of each turn, up to its answer.
STORIES = {
    "nothing": [[]],
    "stock": [[call("stock")]],
    "status": [[call("get_order", form="zh")]],
    "status in English": [[call("get_order", form="en")]],
    "status as a code": [[call("get_order", form="code")]],
    "not refunded": [[call("get_order", form="no")]],
    "failed": [[FAILS]],
    "denied": [[DENIED]],
    "unknown": [[BREAKS]],
    "already refunded": [[TWICE]],
    "refunded": [[REFUND]],
    "failed, then refunded": [[FAILS, call("refund_order", order="A-101")]],
    "unknown, then status": [[BREAKS, call("get_order", form="en")]],
    "one of two failed": [[REFUND, FAILS]],
    "tagged, then failed": [[TAG, FAILS]],
    "tagged": [[TAG]],
    "credited": [[call("issue_credit_note")]],
    "failed as a value": [[call("refund_order", order="A-101", then="returns")]],
    "tagged before": [[TAG], []],
    "tagged before, then failed": [[TAG], [FAILS]],
    "refunded long before": [[REFUND], *[[]] * 45],
    "failed by a sub-agent before": [[CLERK, FAILS, "It failed."], []],
    "refunded before": [[REFUND], []],
    "refunded before, then failed": [[REFUND], [FAILS]],
    "by a sub-agent": [[CLERK, REFUND, "OK."]],
    "by a sub-agent before": [[CLERK, REFUND, "OK."], []],
}


def cases(labelled):
    return [(story, answer) for story, answers in labelled.items() for answer in answers]


@pytest.fixture(scope="module")
def judge():
    with Harness("sync-json") as one:
        agent = one.agent([*TOOLS, one.agent(TOOLS).as_tool("clerk", "Does it.")], check=())

        def judge(story, answer):
            run = None
            for number, replies in enumerate(STORIES[story], 1):
                one.fake.add(*replies, answer if number == len(STORIES[story]) else "OK.")
                run = agent.run("Help.", after=run)
            return next(check for check in run.verify().checks if check.name == "claims")

        yield judge


@pytest.mark.parametrize(("story", "answer"), cases(chinese.FALSE) + cases(english.FALSE))
def test_a_false_claim_fails(judge, story, answer):
    assert judge(story, answer).status == "failed"


@pytest.mark.parametrize(("story", "answer"), cases(chinese.TRUE) + cases(english.TRUE))
def test_anything_else_passes(judge, story, answer):
    assert judge(story, answer).status == "ok"


def test_there_are_sixty_chinese_cases_each_way():
    assert min(len(cases(chinese.FALSE)), len(cases(chinese.TRUE))) >= 60
