"""The chat endpoint, driven by the real `ai` package in Node, with the SDK's own rules for when to send."""

import json
import subprocess
from itertools import groupby
from pathlib import Path

import pytest
from asking import FORM, VISIT, shipping
from chatting import Shop, outline, part_for
from serving import until
from support import IMAGE, use

from toolbound.testing import HttpError, Reply

DRIVER = Path(__file__).with_name("ai_sdk") / "driver.js"
NAME = "聊天/42"


class Client:
    def __init__(self, shop, release, token, **options):
        command = ["node", DRIVER, release, f"{shop.url}/v1/chat", NAME, token]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
        self._process = shop.enter_context(subprocess.Popen(command, **pipes))
        shop.callback(self._process.kill)
        self.begin("open", options)

    def begin(self, *call):
        print(json.dumps(call), file=self._process.stdin, flush=True)
        self.state = json.loads(self._process.stdout.readline())
        return self.state

    def until(self, condition):
        until(lambda: condition(self.begin("look")))

    def do(self, *call, error=None):
        """The last message, once no request is under way."""
        self.begin(*call)
        self.until(lambda state: state["status"] in ("ready", "error"))
        assert error in self.state["error"] if error else self.state["error"] is None
        return self.state["messages"][-1]

    def say(self, text="Go.", **expected):
        return self.do("sendMessage", {"text": text}, **expected)

    def decide(self, message, call_id, approved=True, **more):
        answer = {"id": part_for(message, call_id)["approval"]["id"], "approved": approved}
        return self.do("addToolApprovalResponse", answer | more)

    def shows(self, *parts):
        """In any order, since calls that run side by side appear as they come."""
        self.until(lambda state: state["messages"] and sorted(outline(state["messages"][-1])) == sorted(parts))

    def reload(self):
        """The stored chat passes the SDK's validation, and is what the stream had built."""

        def shown():
            fields = ("type", "text", "url", "toolCallId", "state", "input", "output", "errorText", "providerExecuted")
            for message in self.state["messages"]:
                yield message["role"], message.get("metadata")
                for _, parts in groupby(message["parts"], lambda part: "toolCallId" in part):
                    in_order = sorted(parts, key=lambda part: part.get("toolCallId", ""))
                    yield [list(map(part.get, fields)) for part in in_order]

        streamed = list(shown())
        self.begin("open")
        assert list(shown()) == streamed
        return self.state["messages"][-1]


@pytest.fixture
def shop(request, tmp_path):
    with Shop(str(tmp_path / "runs.db"), **getattr(request, "param", {})) as shop:
        yield shop
        assert shop.fake.rejections == []


@pytest.fixture(params=["ai", "ai-6"])
def connect(request, shop):
    return lambda token="bob", **options: Client(shop, request.param, token, **options)


def test_text_tools_progress_and_a_picture(shop, connect):
    calls = [use("w", "wait"), use("e", "echo", value={"id": 1234567890123456789}), use("c", "crash")]
    shop.fake.add(["我查一下。", *calls], use("p", "echo", value={"__proto__": 1}), "查到了。")
    client, picture = connect(), f"data:image/png;base64,{IMAGE['source']['data']}"
    client.begin("sendMessage", {"text": "看图", "files": [{"type": "file", "mediaType": "image/png", "url": picture}]})
    client.shows("我查一下。", "wait input-available", "echo output-available", "crash output-error")
    client.until(lambda state: state["data"])
    assert client.state["data"][0]["data"] == {"toolCallId": "w", "text": "half way"}
    shop.go.set()
    reply = client.do("look")
    assert (outline(reply)[-1], reply["metadata"]["status"]) == ("查到了。", "answered")
    assert part_for(reply, "e")["output"] == {"id": "1234567890123456789"}
    assert part_for(reply, "p")["output"] == '{"__proto__":1}'
    assert shop.fake.requests[0]["messages"][0]["content"][0]["source"] == IMAGE["source"]
    assert (client.state["toolCalls"], client.state["posts"]) == ([], 1)
    client.reload()


@pytest.mark.parametrize("reloads", [False, True])
def test_two_approvals_with_a_call_that_waits_its_turn(shop, connect, reloads):
    shop.fake.add([use("a", "refund", amount=1), use("e", "echo", value=1), use("b", "refund", amount=2)], "Done.")
    client = connect()
    reply = client.say()
    assert outline(reply) == ["refund approval-requested"] * 2
    if reloads:
        client.reload()
    client.decide(reply, "a")
    assert shop.writes == []
    reply = client.decide(reply, "b", False, reason="太多了")
    assert sorted(outline(reply)) == [
        "Done.",
        "echo output-available",
        "refund output-available",
        "refund output-denied",
    ]
    assert (shop.writes, len(client.state["messages"]), client.state["posts"]) == ([1], 2, 2)
    assert "太多了" in shop.fake.requests[-1].results[2]["content"]


def test_the_browser_runs_its_tools_once_and_only_when_they_have_passed_the_guard(shop, connect):
    shop.fake.add(use("x", "locate", nonsense=1), use("l", "locate"), use("s", "sign"), "Done.")
    answers = {"locate": {"output": {"city": "武汉"}}, "sign": {"state": "output-error", "errorText": "No pen."}}
    client = connect(answers=answers)
    reply = client.say()
    assert outline(reply) == ["locate output-error", "locate output-available", "sign approval-requested"]
    assert (client.state["toolCalls"], shop.fake.requests[-1].results[0]["content"]) == (["locate"], '{"city":"武汉"}')
    assert outline(client.decide(reply, "s"))[2:] == ["sign output-error", "Done."]
    assert shop.fake.requests[-1].results[0]["content"] == "No pen."
    client.do("regenerate")
    assert client.state["toolCalls"] == ["locate", "sign"]
    client.reload()


def test_a_replay_does_not_ask_the_browser_for_a_write_again(shop, connect):
    shop.fake.add(use("p", "print"), "Printed.")
    client = connect()
    client.say()
    assert (outline(client.do("regenerate")), client.state["toolCalls"]) == (["print input-available"], ["print"])
    client.do("addToolOutput", {"tool": "print", "toolCallId": "p", "output": "done"})
    assert outline(client.do("sendMessage")) == ["print output-available", "Printed."]


def test_one_of_two_tabs_makes_a_write_that_was_approved_while_none_was_open(shop, connect):
    shop.fake.add(use("s", "sign"), "Signed.")
    run_id = connect("ann").say()["id"]
    shop.ops.decide(run_id, "s")
    shop.ops.rest(run_id)
    tabs = [connect("ann") for _ in range(2)]
    for tab in tabs:
        assert (outline(tab.do("resumeToTheEnd")), len(tab.state["messages"])) == (["sign input-available"], 2)
    assert [tab.state["toolCalls"] for tab in tabs] == [["sign"], []]
    reply = tabs[0].do("addToolOutput", {"tool": "sign", "toolCallId": "s", "output": "done"})
    assert outline(reply) == outline(tabs[1].do("sendMessage")) == ["sign output-available", "Signed."]


def test_the_sdk_keeps_the_arguments_with_an_approval(shop, connect):
    shop.fake.add(use("r", "refund", amount=5))
    client = connect()
    for reply in (client.say(), client.reload()):
        assert part_for(reply, "r")["approval"]["descriptor"] == {"arguments": {"amount": 5, "card": "***"}}


def test_an_operator_decides_for_a_user_who_may_not(shop, connect):
    shop.fake.add(use("r", "refund", amount=500), ["Checking.", use("e", "echo", value=1)], "Done.")
    client = connect("ann")
    reply = client.say()
    assert (outline(reply), reply["metadata"]["status"]) == (["refund input-available"], "waiting")
    assert (client.state["toolCalls"], "approval" in part_for(client.reload(), "r")) == ([], False)
    shop.ops.decide(reply["id"], "r", input={"amount": 300})
    shop.ops.rest(reply["id"])
    reply = client.do("sendMessage")
    assert outline(reply) == ["refund output-available", "Checking.", "echo output-available", "Done."]
    assert part_for(reply, "r")["input"] == {"amount": 300}
    client.reload()


def test_an_operators_denial_stands_against_a_later_click(shop, connect):
    shop.fake.add(use("r", "refund", amount=500), "Sorry.")
    client = connect()
    reply = client.say()
    shop.ops.decide(reply["id"], "r", approve=False)
    shop.ops.rest(reply["id"])
    reply = client.decide(reply, "r")
    assert (outline(reply), shop.writes) == (["refund output-denied", "Sorry."], [])
    assert "approved" not in part_for(reply, "r")["approval"]
    client.reload()


def test_the_user_types_while_a_call_waits(shop, connect):
    shop.fake.add(use("r", "refund", amount=5), "It waits.", "Refunded.")
    client = connect()
    first = client.say()
    client.say("And?")
    client.decide(first, "r")
    client.do("sendMessage")
    shown = [["Go."], ["refund output-available", "Refunded."], ["And?"], ["It waits."]]
    assert (list(map(outline, client.state["messages"])), shop.writes) == (shown, [5])
    client.reload()


@pytest.mark.parametrize("shop", [{}, {"hide_calls": True}], indirect=True, ids=["shown", "hidden"])
def test_a_sub_agents_call_is_approved(shop, connect):
    shop.fake.add([use("c", "clerk", prompt="Refund."), use("b", "refund", amount=2)], use("a", "refund", amount=1))
    shop.fake.add("The clerk's words.", "Done.")
    client = connect()
    reply = client.say()
    while asked := [part for part in reply["parts"] if part.get("state") == "approval-requested"]:
        reply = client.decide(reply, asked[0]["toolCallId"])
    assert outline(reply) == ["clerk output-available", *["refund output-available"] * 2, "Done."]
    assert shop.writes == [1, 2]


@pytest.mark.parametrize("reloads", [False, True])
def test_a_reply_is_resumed(shop, connect, reloads):
    shop.fake.add(["Paying.", use("p", "pay", amount=3)], use("w", "wait"), "Done.")
    client, so_far = connect(), ["Paying.", "pay output-available", "wait input-available"]
    client.begin("sendMessage", {"text": "Go."})
    client.shows(*so_far)
    client.begin("open") if reloads else client.do("stop")
    client.begin("resumeStream")
    client.until(lambda state: state["status"] == "streaming")
    client.shows(*so_far)
    shop.go.set()
    assert outline(client.do("look")) == [*so_far[:2], "wait output-available", "Done."]
    assert (len(client.state["messages"]), shop.writes) == (2, [3])
    client.do("resumeStream")
    client.reload()


def test_a_queued_message_is_answered_after_a_reload(shop, connect):
    shop.fake.add(use("w", "wait"), "First.", "Second.")
    for prompt in ("One.", "Two."):
        shop.bob.start(prompt, conversation=NAME)
    client = connect()
    client.begin("resumeStream")
    client.until(lambda state: state["status"] == "submitted")
    shop.go.set()
    assert (outline(client.do("look")), len(client.state["messages"])) == (["Second."], 4)


def test_regenerate_resumes_after_a_failure_and_repeats_no_write(shop, connect):
    shop.fake.add(use("p", "pay", amount=3), HttpError(500), HttpError(500), "Paid.")
    client = connect()
    assert client.say(error="api_error")["metadata"]["reason"] == "api_error"
    for _ in range(2):
        assert outline(client.do("regenerate")) == ["pay output-available", "Paid."]
        client.reload()
    client.do("sendMessage", {"text": "Pay 4.", "messageId": client.state["messages"][0]["id"]}, error="new message")
    assert (shop.writes, len(shop.runs())) == ([3], 1)


def test_a_run_that_stops_after_a_call_is_not_sent_again_and_again(shop, connect):
    shop.fake.add(use("l", "locate"), Reply(stop_reason="refusal"))
    client = connect(answers={"locate": {"output": "here"}})
    assert (client.say()["metadata"]["reason"], client.state["posts"]) == ("refused", 2)


def test_a_chat_past_the_body_limit_goes_on_with_or_without_its_history(shop, connect):
    shop.fake.add(use("r", "refund", amount=1))
    client, file = connect(trim=True), {"type": "file", "mediaType": "text/plain", "url": "data:text/plain,"}
    file["url"] += "%41" * 200_000
    client.decide(client.do("sendMessage", {"files": [file]}), "r")
    assert (outline(client.do("sendMessage", {"files": [file]})), shop.writes) == (["Fine."], [1])
    untrimmed = connect()
    for _ in range(4):
        assert outline(untrimmed.do("sendMessage", {"files": [file]})) == ["Fine."]
    assert len(json.dumps(untrimmed.state["messages"])) > 2 * 2**20


@pytest.mark.parametrize("release", ["ai", "ai-6"])
def test_retried_text_is_taken_back(shop, monkeypatch, release):
    shop.fake.add(HttpError(529), "A whole one.")
    shop.drafts(monkeypatch, "This never")
    client = Client(shop, release, "bob")
    client.begin("sendMessage", {"text": "Go."})
    client.shows("This never")
    shop.go.set()
    if release == "ai-6":
        client.do("look", error="reset-step")
        shop.bob.rest(shop.runs()[0]["id"])
        client.do("regenerate")
    assert outline(client.do("look")) == ["A whole one."]
    client.reload()


class Shipper(Shop):
    def _tools(self):
        return [shipping(self.writes, VISIT, FORM, approval=True)]


@pytest.mark.parametrize("release", ["ai", "ai-6"])
@pytest.mark.parametrize("declines", [False, True])
def test_a_chat_page_answers_and_is_never_asked_to_run_the_tool(tmp_path, release, declines):
    with Shipper(str(tmp_path / "runs.db")) as shop:
        shop.fake.add(use("s", "ship"))
        client = Client(shop, release, "bob")

        def answer(error=None, **given):
            client.do("addToolOutput", {"tool": "ship", "toolCallId": "s"} | given, error=client.state["error"])
            return client.do("sendMessage", error=error)

        (waiting,) = client.decide(client.say(), "s")["metadata"]["pending"]
        assert (waiting["toolName"], waiting["question"]["url"]) == ("ship", VISIT["url"])
        reply = answer(output={})
        assert (part_for(reply, "s")["state"], reply["metadata"]["pending"][0]["hold"]) == ("input-available", 2)
        client.reload()
        answer(output={"boxes": 0, "insured": True}, error="boxes")
        if declines:
            part = part_for(answer(state="output-error", errorText="declined"), "s")
            assert (part["errorText"], shop.writes) == ("failed: The question was declined.", [])
        else:
            part = part_for(answer(output={"boxes": 1, "insured": True}), "s")
            assert (part["output"], shop.writes) == ("shipped", [{"boxes": 1, "insured": True}])
        assert client.state["toolCalls"] == []
        client.reload()
