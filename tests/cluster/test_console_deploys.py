"""What the console shows an approver when defaults, validators or a deploy come between the input and the tool."""

import pytest
from deploying import CARD, Site, noting, paying
from playwright.sync_api import expect
from support import use

from toolbound import ToolError, tool


@pytest.fixture
def site(journal, monkeypatch):
    monkeypatch.setattr("toolbound._runtime.workers.SWEEP_SECONDS", 0.1)
    with Site(journal) as site:
        yield site


def signed_in(tab, api, address="", **options):
    console = tab(url := str(api("ops").base_url).rstrip("/"), **options)
    console.page.goto(f"{url}/#{address}")
    console.sign_in("ops")
    return console


def test_a_card_shows_what_the_tool_gets_and_an_edit_starts_from_the_input(site, tab, tmp_path):
    api = site.serve(paying(made := []))
    site.fake.add(use("p", "pay", amount=7120))
    run_id = api("ann").start("Pay the supplier 7120.")
    console = signed_in(tab, api)
    expect(console.cards.locator("dd")).to_have_text(["7500", '"***"', '"JPY"', "7120"])
    console.button("Edit").click()
    expect(edit := console.page.get_by_label("Input as JSON")).to_have_value('{\n  "amount": 7120\n}')
    edit.fill('{"amount": 90000}')
    console.button("Approve as edited").click()
    again = console.card("Why it waits again")
    expect(again).to_contain_text("the edit was refused as not_authorized")
    expect(console.cards.first.get_by_role("status")).to_have_text(
        "Edited and approved by you · Held again, on a new card"
    )
    expect(again.locator("dd")).to_have_text(["7500", '"***"', '"JPY"', "7120"])
    console.page.screenshot(path=tmp_path / "card.png")
    chinese = signed_in(tab, api, f"/runs/{run_id}", locale="zh-CN")
    expect(chinese.card("需要重新审批的原因")).to_contain_text("工具实际收到的参数")
    expect(chinese.page.locator(".step", has_text="需要重新审批的原因")).to_contain_text("JPY")
    chinese.page.screenshot(path=tmp_path / "chinese.png")
    assert CARD not in chinese.page.content()
    console.button("Approve", again).click()
    expect(again.get_by_role("status")).to_have_text("Approved by you · Done")
    assert (api("ops").rest(run_id)["status"], made) == ("answered", [(7500, "JPY")])


def test_an_approved_call_whose_tool_is_gone_can_be_denied(site, tab):
    site.fake.add(use("p", "pay", amount=7120))
    library = site.library(paying([]), name="shop")
    library.approve(run_id := library.run("Go.").id, "p", by="ops")
    console = signed_in(tab, api := site.serve(noting("other"), name="shop"))
    card = console.card("its tool is gone")
    expect(card.get_by_role("button")).to_have_text(["Deny"])
    console.button("Deny").click()
    expect(console.cards.get_by_role("status")).to_have_text(["Denied by you", "Resumed · Answered"])
    assert api("ops").rest(run_id)["status"] == "answered"


def test_the_timeline_says_why_a_write_was_skipped_and_a_summary_put_off(site, tab):
    def charge():
        raise ToolError("Declined.")

    def with_postponement(route):
        first, *rest = route.fetch().json()["steps"]
        text = "no whole summary could be had, so the history stays as it is for now"
        route.fulfill(json={"steps": [first | {"kind": "postponed", "text": text, "cost": "0.25"}, *rest]})

    site.fake.add([use("c", "charge"), use("s", "ship")])
    site.library(tool(charge, description="Charge."), noting("ship"), name="shop", version="v7").run("Go.", run_id="r")
    console = signed_in(tab, site.serve())
    console.page.route("**/steps", with_postponement)
    console.page.locator(".identity").wait_for()
    console.go("/runs/r")
    expect(console.page.locator(".step", has_text="Not run")).to_contain_text("An earlier write in the same reply did")
    expect(console.page.locator(".step", has_text="Summary put off")).to_contain_text("0.25")
    expect(console.page.locator(".run > header")).to_contain_text("AgentshopVersionv7")


def test_the_timeline_shows_what_was_sent_back_and_why(site, tab, tmp_path):
    api = site.serve(context=lambda ctx: "It is Monday.")
    site.fake.add("已为您下单。", "已为您下单。")
    run_id = api("ann").rest(api("ann").start("买一件。"))["id"]
    console = signed_in(tab, api, f"/runs/{run_id}", locale="zh-CN")
    step = console.page.locator(".step", has_text="已退回").first
    step.locator("summary").click()
    expect(step).to_contain_text("未向用户展示已为您下单。")
    expect(step).to_contain_text("no write or tool result bears that out")
    expect(console.page.locator(".step", has_text="上下文")).to_contain_text("It is Monday.")
    expect(console.page.locator(".run")).to_contain_text("回答未通过检查")
    console.page.screenshot(path=tmp_path / "sent-back.png")
