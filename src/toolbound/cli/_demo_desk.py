"""The support desk of a sample shop, for `demo --serve`: its tools, and the scripted stand-in for its model."""

import re
import time

from toolbound import ToolError, TransientError, tool
from toolbound._core.text import text_of
from toolbound._core.values import Json
from toolbound._tools.tool import Tool
from toolbound.testing import HttpError, Reply, Request, call

_MOST_WITHOUT_APPROVAL = 100
_ORDER = r"\d{5,19}"
_WHERE = ("in transit", "at the local depot", "out for delivery")
# For each tool, what to say of its result and of its failure, in English and in Chinese.
_PHRASES = {
    "lookup_order": (("", "I could not find that order."), ("", "没有查到这个订单。")),
    "track_parcel": (("Your parcel is {}.", "I could not track it."), ("物流状态：{}。", "暂时查不到物流。")),
    "refund_order": (("The refund is made: {}.", "I made no refund."), ("退款已办理：{}。", "这笔退款没有办理。")),
    "issue_voucher": (
        ("Here is your voucher: {}.", "I issued no voucher."),
        ("优惠券已发放：{}。", "没有发放优惠券。"),
    ),
    "ask_warehouse": (("The warehouse says: {}", "The warehouse cannot say."), ("仓库回复：{}", "仓库暂时无法答复。")),
}
_UNSURE = ("The bank did not confirm the refund, so a colleague will check.", "银行没有确认这笔退款，同事会尽快核实。")


class Desk:
    """The attributes are the state of the world, which the demo sets for each scene.

    Attributes:
        pace: Seconds that the model takes for a reply. A tool takes a part of that.
    """

    def __init__(self) -> None:
        self.pace, self.is_api_down, self.is_bank_down = 0.0, False, False

    def tools(self) -> list[Tool]:
        @tool(effect="read")
        def lookup_order(order_id: int) -> Json:
            """Read an order, from sample data."""
            time.sleep(self.pace / 4)
            if order_id % 1000 == 404:
                raise ToolError(f"There is no order {order_id}.")
            return {"order_id": order_id, "status": "paid", "items": order_id % 3 + 1}

        @tool(effect="read")
        def track_parcel(order_id: int) -> str:
            """Say where an order's parcel is, from sample data."""
            time.sleep(self.pace / 2)
            return _WHERE[order_id % len(_WHERE)]

        @tool(approval=lambda ctx, args: args["amount"] > _MOST_WITHOUT_APPROVAL, sensitive=["card"])
        def refund_order(order_id: int, amount: int, card: str) -> str:
            """Refund an order of a sample shop, which pays nothing."""
            time.sleep(self.pace / 2)
            if self.is_bank_down:
                raise TransientError("The bank's gateway closed the connection.")
            return f"RF-{order_id % 10_000}, {amount}"

        @tool(approval=True)
        def issue_voucher(order_id: int, amount: int) -> str:
            """Issue a voucher of a sample shop, which buys nothing."""
            return f"V-{order_id % 10_000}, {amount}"

        @tool(effect="read", external=True)
        def ask_warehouse(order_id: int, question: str) -> str:
            """Ask the people in the warehouse."""
            raise NotImplementedError("An external tool's result comes from outside.")

        return [lookup_order, track_parcel, refund_order, issue_voucher, ask_warehouse]

    def stand_in(self, request: Request) -> Reply | HttpError:
        """Picks its calls from the words of the last question, and makes its answer of the results that it is sent."""
        question, results = _last_turn(request["messages"])
        if self.is_api_down and results:
            return HttpError(529, "Overloaded", retry_after=0.001)
        if not re.search(_ORDER, question):
            return Reply("I cannot help with that.", stop_reason="refusal", delay=self.pace)
        is_chinese, sentences = not question.isascii(), []
        for calls in _plan(question):
            if missing := [asked for asked in calls if asked["name"] not in results]:
                return Reply(*missing, delay=self.pace)
            sentences += [_sentence(asked["name"], results[asked["name"]], is_chinese) for asked in calls]
            if any(results[asked["name"]].get("is_error") for asked in calls):
                break
        return Reply(("" if is_chinese else " ").join(filter(None, sentences)), delay=self.pace)


def _last_turn(messages: list[Json]) -> tuple[str, dict[str, Json]]:
    """The last question, and the results since then by the name of their tool."""
    question, names, results = "", {}, dict[str, Json]()
    for message in messages:
        content = message["content"]
        for block in [{"type": "text", "text": content}] if isinstance(content, str) else content:
            if block["type"] == "tool_use":
                names[block["id"]] = block["name"]
            elif block["type"] == "tool_result":
                # Keep the first result. A second one reports that a write of an earlier turn was settled.
                results.setdefault(names[block["tool_use_id"]], block)
            elif message["role"] == "user" and not block.get("text", "[").startswith("["):
                question, results = block["text"], {}
    return question, results


def _plan(question: str) -> list[list[Json]]:
    """The calls of each round. The first long number is the order, and the short ones are amounts."""
    order = int(re.findall(_ORDER, question)[0])
    amounts = [int(amount) for amount in re.findall(r"(?<!\d)\d{1,4}(?!\d)", question)] or [20]
    wishes = {
        "efund|退": call("refund_order", order_id=order, amount=amounts[0], card="4242 4242 4242 4242"),
        "voucher|券": call("issue_voucher", order_id=order, amount=amounts[-1]),
        "warehouse|仓库": call("ask_warehouse", order_id=order, question=question),
    }
    wanted = [asked for words, asked in wishes.items() if re.search(words, question)]
    return [[call("lookup_order", order_id=order)], wanted or [call("track_parcel", order_id=order)]]


def _sentence(name: str, result: Json, is_chinese: bool) -> str:
    said, (good, bad) = text_of(result["content"]), _PHRASES[name][is_chinese]
    if not result.get("is_error"):
        return good.format(said.partition("[Automatic note]")[0])
    return _UNSURE[is_chinese] if said.startswith("Outcome unknown") else bad
