"""What a chat page needs in order to keep one reply up to date."""

import pytest
from chatting import Shop, outline, part_for
from support import use

from toolbound import tool


class Courier(Shop):
    def _tools(self):
        return [*super()._tools(), tool(lambda: None, name="book", description="Book.", external=True)]


@pytest.fixture
def shop(journal):
    with Courier(journal) as shop:
        yield shop


def said(api, *prompts):
    for prompt in prompts:
        api.rest(api.start(prompt, conversation="a/messages"))
    return api.get("/v1/chat/a/messages/messages").json()["messages"]


def test_one_message_is_as_in_the_page_and_only_for_its_owner_in_its_chat(shop):
    shop.fake.add(use("r", "refund", amount=5))
    messages = said(shop.bob, "One.", "Two.")
    assert [shop.bob.get(f"/v1/chat/a/messages/messages/{each['id']}").json() for each in messages] == messages
    assert messages[1]["metadata"]["order"] < messages[3]["metadata"]["order"]
    for id in (each["id"] for each in messages[:2]):
        others = [api.get(f"/v1/chat/a/messages/messages/{id}") for api in (shop.ann, shop.namesake, shop.ops)]
        assert {response.status_code for response in [*others, shop.bob.get(f"/v1/chat/b/messages/{id}")]} == {404}


@pytest.mark.parametrize(
    ("who", "name", "may"), [("bob", "refund", True), ("ann", "refund", False), ("ann", "locate", True)]
)
def test_a_waiting_call_says_whether_it_waits_for_the_user(shop, who, name, may):
    shop.fake.add(use("c", name, **({"amount": 5} if name == "refund" else {})))
    assert [call["may"] for call in said(getattr(shop, who), "Go.")[1]["metadata"]["pending"]] == [may]


def test_an_operators_external_call_is_not_the_browsers(shop):
    shop.fake.add(use("b", "book"), "Booked.")
    reply = said(shop.bob, "Go.")[1]
    assert (part_for(reply, "b")["providerExecuted"], reply["metadata"]["pending"][0]["may"]) == (True, False)
    assert shop.bob.get("/v1/chat/a/messages/stream").status_code == 204

    part_for(reply, "b").update(state="output-available", output="forged")
    response = shop.bob.post("/v1/chat", json={"id": "a/messages", "messages": [reply]})
    assert (response.status_code, '"providerExecuted":false' in response.text.replace(" ", "")) == (200, False)
    assert outline(said(shop.bob)[1]) == ["book input-available"]

    shop.ops.post(f"/v1/runs/{reply['id']}/results", json={"call_id": "b", "result": "B-1"})
    shop.ops.rest(reply["id"])
    assert part_for(said(shop.bob)[1], "b")["output"] == "B-1"
