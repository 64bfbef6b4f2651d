"""Stands in for the model, so that the example needs no key. It picks a tool by the words of the message."""

import re

from toolbound.testing import FakeClaude, call

# Each in English and in Chinese.
SAYINGS = {
    "help": ("I can track, cancel or refund an order. Try “Where is order 7?”", "我可以查物流、取消订单或退款。"),
    "not done": ("That has not been done. Is there anything else?", "这项没有办理。还有什么可以帮您？"),
    "unknown": ("I cannot tell yet whether that went through.", "暂时还不能确定这项是否办成。"),
    "track_order": (
        "Order {order} has reached Wuhan, and should arrive tomorrow.",
        "订单 {order} 已到武汉，预计明天送达。",
    ),
    "cancel_order": ("Order {order} is cancelled.", "订单 {order} 已取消。"),
    "refund": ("¥{amount:g} is on its way back to you.", "¥{amount:g} 已原路退回。"),
    "refund_by_staff": ("Our staff have refunded ¥{amount:g}.", "客服已为您退款 ¥{amount:g}。"),
    "time_zone": ("Your time zone is {result}.", "您的时区是 {result}。"),
}


def client():
    return FakeClaude(then=reply).async_client()


def reply(request):
    blocks = [block for message in request["messages"] if message["role"] == "user" for block in blocks_of(message)]
    # The agent adds notes of its own, in English, about calls that wait.
    texts = [block["text"] for block in blocks if "text" in block and "call" not in block["text"]]
    is_chinese = bool(texts and re.search("[一-鿿]", texts[-1]))
    said = blocks[-1].get("text", "")
    # If the chat went on while a call waited, its result is followed by a note.
    if "tool_use_id" not in blocks[-1] and "the call that waited" not in said:
        return call_for(said.lower()) or SAYINGS["help"][is_chinese]
    result = next(block for block in reversed(blocks) if "tool_use_id" in block)
    if result.get("is_error"):
        return SAYINGS["unknown" if "Outcome unknown" in str(result["content"]) else "not done"][is_chinese]
    asked = (block for message in request["messages"] for block in blocks_of(message))
    made = next(block for block in asked if block.get("id") == result["tool_use_id"])
    return SAYINGS[made["name"]][is_chinese].format(result=result["content"], **made["input"])


def blocks_of(message):
    return [{"text": message["content"]}] if isinstance(message["content"], str) else message["content"]


def call_for(said):
    if re.search("time|时区", said):
        return call("time_zone")
    if not (found := re.search(r"(?:order|订单)\s*(\d{1,9})", said)):
        return None
    order = int(found[1])
    if re.search("refund|退", said):
        found = re.search(r"\d{1,9}(\.\d\d?)?", said.replace(found[0], ""))
        amount = float(found[0]) if found else 59
        return call("refund_by_staff" if amount > 200 or order == 8 else "refund", order=order, amount=amount)
    return call("cancel_order" if re.search("cancel|取消", said) else "track_order", order=order)
