"""Post a card to a Feishu group whenever a run needs a person.

Add a custom bot to the group, with signature verification on, and then:

    export FEISHU_WEBHOOK=https://open.feishu.cn/open-apis/bot/v2/hook/... FEISHU_SECRET=...
    toolbound serve feishu:agent --console-url https://agent.example.com

The card only links to the console, where people sign in. Any member of the group could press a button on the card.
"""

import base64
import hmac
import json
import os
import time
from typing import Any

import httpx2

from toolbound import Agent, tool

TITLES = {"call.waiting": "有操作等待处理", "write.unknown": "有操作结果不明", "run.stopped": "任务因故障中止"}


def post_to_feishu(notice: dict[str, Any]) -> None:
    lines = [f"客户：{notice['caller']}", f"请求：{notice['request']}", f"原因：{', '.join(notice['reasons'])}"]
    if notice["tool"]:
        lines.append(f"操作：{notice['tool']} {json.dumps(notice['input'], ensure_ascii=False)}")
    # As plain text, so that a customer cannot mention everyone. Feishu refuses a message above 20 KB.
    elements: list[Any] = [{"tag": "div", "text": plain(line[:500])} for line in lines]
    button = {"tag": "button", "type": "primary", "text": plain("去处理"), "url": notice["link"]}
    elements.append({"tag": "action", "actions": [button]})
    card = {"header": {"title": plain(TITLES[notice["type"]])}, "elements": elements}

    now = str(int(time.time()))
    sign = base64.b64encode(hmac.digest(f"{now}\n{os.environ['FEISHU_SECRET']}".encode(), b"", "sha256")).decode()
    message = {"timestamp": now, "sign": sign, "msg_type": "interactive", "card": card}
    response = httpx2.post(os.environ["FEISHU_WEBHOOK"], json=message, timeout=10)
    # Raising has the notice tried again. Feishu reports most failures with a 200, and the address is a secret.
    if not response.is_success or response.json()["code"] != 0:
        raise RuntimeError(f"Feishu answered {response.status_code}: {response.text[:200]}")


def plain(text: str) -> dict[str, str]:
    return {"tag": "plain_text", "content": text}


@tool(approval=lambda ctx, args: args["yuan"] > 100)
def refund(order: str, yuan: int) -> str:
    """Refund part of an order."""
    return f"Refunded {yuan} yuan of {order}."


agent = Agent("claude-opus-5-5", [refund], journal="runs.db", notify=post_to_feishu)
