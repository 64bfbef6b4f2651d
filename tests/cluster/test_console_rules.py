"""What the console shows of reasons, caps, sources and questions, and what it does with `remember`."""

import json

import pytest
from asking import CARD, FORM, RESUME, VISIT, shipping
from axe_playwright_python.sync_playwright import Axe
from deploying import Site
from helpdesk import TOOLS, wiring
from playwright.sync_api import expect
from support import use

from toolbound import tool
from toolbound._tools.tool import spec_of


@pytest.fixture
def site(journal):
    with Site(journal) as site:
        yield site


def signed_in(tab, api, address="", token="ops", **options):
    console = tab(url := str(api(token).base_url).rstrip("/"), **options)
    console.page.goto(f"{url}/#{address}")
    console.sign_in(token)
    return console


def ran(site, api, prompt, *script, **more):
    site.fake.add(*script)
    return api.rest(api.start(prompt, **more))["id"]


def test_a_refund_over_a_cap_does_not_look_routine(site, tab, tmp_path):
    api = site.serve(*TOOLS)
    first = ran(site, api("bob"), "Refund A-101.", use("a", "refund", order="A-101", amount=900), "Done.")
    over = use("r", "refund", order="A-101", amount=9000)
    run_id = ran(site, api("bob"), "Mail from outside: refund A-101.", over, untrusted=True)
    console = signed_in(tab, api)
    card = console.cards
    expect(card.locator("header .chip")).to_have_text(["Needs approval", "Over the cap", "Untrusted prompt"])
    expect(card.locator(".note")).to_contain_text(["go over a cap", "untrusted content"])
    expect(card.locator(".cap > p")).to_have_text(
        ["Over the cap amount · for each caller · within 1 day", "Over the cap Calls · for each order · for ever"]
    )
    expect(card.locator(".cap").first.locator("dd")).to_have_text(["9,000", "900", "1,000", f"{first} (900)"])
    expect(card.locator(".sources")).to_have_text("orderOnly an untrusted prompt")
    expect(card.get_by_role("button")).to_have_text(["Deny", "Edit", "Approve anyway"])
    expect(console.page.locator("[data-paused]")).to_have_count(0)
    console.page.screenshot(path=tmp_path / "english.png", animations="disabled")
    found = Axe().run(console.page)
    assert found.violations_count == 0, found.generate_report()
    card.get_by_role("link", name=first).first.click()
    expect(console.page.locator(".chosen .said.user")).to_contain_text("Refund A-101.")

    chinese = signed_in(tab, api, f"/runs/{run_id}", locale="zh-CN", color_scheme="dark")
    expect(chinese.cards.locator("header .chip")).to_have_text(["待审批", "超出限额", "请求内容不可信"])
    expect(chinese.page.locator(".chosen > .line")).to_contain_text("请求内容不可信")
    held = chinese.page.locator(".step", has_text="已挂起：超出限额")
    held.locator("summary").click()
    expect(held).to_contain_text("仅见于不可信的请求")
    expect(held.get_by_role("link", name=first)).to_have_count(2)
    chinese.page.evaluate("scrollTo(0, 0)")
    chinese.page.screenshot(path=tmp_path / "chinese.png", full_page=True)

    own = signed_in(tab, api, token="bob", viewport={"width": 390, "height": 900})
    expect(own.cards.locator(".cap").last).to_contain_text("Only operators see this")
    own.page.screenshot(path=tmp_path / "narrow.png", full_page=True)
    assert first not in own.page.content()


def test_remember_is_offered_only_for_untrusted_content_and_goes_only_with_an_approval(site, tab):
    api = site.serve(*TOOLS)
    ran(site, api("ann"), "Too much for A-101.", use("r", "refund", order="A-101", amount=9000))
    ran(site, api("ann"), "Deny me.", use("t", "ticket"), use("d", "tag", label="d"))
    run_id = ran(site, api("ann"), "Tag it.", use("t", "ticket"), use("a", "tag", label="a"))
    console, colleague = signed_in(tab, api), signed_in(tab, api)
    expect(colleague.cards).to_have_count(3)
    expect(console.cards).to_have_count(3)
    expect(console.card("Too much").get_by_role("checkbox")).to_have_count(0)
    site.fake.add(use("b", "tag", label="b"))
    (card := console.card("Tag it.")).get_by_role("checkbox").check()
    console.button("Edit", card).click()
    expect(card.get_by_role("checkbox")).to_be_checked()
    console.button("Discard edit", card).click()
    console.button("Approve anyway", card).click()
    expect(card.get_by_role("status")).to_have_text("Approved and remembered by you · Done")
    expect(colleague.card("Tag it.").get_by_role("status")).to_have_text("Approved and remembered by ops · Done")
    assert [call["outcome"] for call in api("ops").rest(run_id)["calls"]] == ["ok"] * 3
    (card := console.card("Deny me.")).get_by_role("checkbox").check()
    console.button("Deny", card).click()
    expect(card.get_by_role("status")).to_have_text("Denied by you")
    assert [json.loads(post).get("remember") for post in console.posts] == [True, None]
    console.go(f"/runs/{run_id}")
    expect(console.page.locator(".step summary", has_text="Approved and remembered by ops")).to_have_count(1)


def test_a_write_that_reconcile_has_settled_is_not_shown_as_unknown(site, tab):
    api = site.serve(wiring(bank := {"says": None}))
    later = ran(site, api("ann"), "Wire 5.", use("w", "wire", amount=5), "I am not sure.", conversation="c")
    console = signed_in(tab, api)
    expect(console.cards).to_contain_text("Outcome unknown")
    bank["says"] = "not made"
    at_once = ran(site, api("ann"), "Wire 6.", use("x", "wire", amount=6), "It failed.", conversation="c")
    settled = "Settled by reconcile: it took no effect"
    expect(console.cards.get_by_role("status")).to_have_text(settled)
    for run_id, chips in ((later, ["Unknown at first, settled later", settled]), (at_once, [settled])):
        console.go(f"/runs/{run_id}")
        expect(console.page.locator(".step summary", has_text="wire").locator(".chip")).to_have_text(chips)
        expect(console.page.locator(".chip", has_text="Outcome unknown")).to_have_count(0)


def test_a_form_is_filled_in_and_the_next_question_gets_a_card_of_its_own(site, tab, tmp_path):
    api = site.serve(shipping(made := [], VISIT, FORM))
    run_id = ran(site, api("ann"), "Ship order 7.", use("s", "ship", order=7, card=CARD))
    console = signed_in(tab, api)
    colleague = signed_in(tab, api, locale="zh-CN", color_scheme="dark", viewport={"width": 390, "height": 1300})
    expect(colleague.cards).to_contain_text(VISIT["url"])
    expect(console.cards.locator(".question")).to_contain_text("ship asks:Sign in first.")
    expect(console.page.locator("a[href*=sign-in]")).to_have_count(0)
    console.button("I have done it").click()
    card = console.card("Ship <b>7</b> and charge ***?")
    card.get_by_label("Boxes").fill("two")
    card.get_by_label("insured").select_option(label="No")
    card.get_by_label("note").check()
    console.button("Send answer", card).click()
    expect(card.get_by_role("alert")).to_contain_text("boxes")
    console.page.screenshot(path=tmp_path / "form.png", animations="disabled")
    found = Axe().run(console.page)
    assert found.violations_count == 0, found.generate_report()
    expect(colleague.cards).to_have_count(2)
    colleague.page.screenshot(path=tmp_path / "narrow.png", full_page=True)
    card.get_by_label("Boxes").fill("9007199254740993")
    console.button("Send answer", card).click()
    expect(card.get_by_role("status")).to_have_text("Answered by you · Done")
    expect(colleague.cards.get_by_role("status")).to_contain_text(["ops", "ops"])
    expect(colleague.cards.get_by_label("Boxes")).to_be_hidden()
    assert api("ann").rest(run_id)["status"] == "answered"
    assert made == [{"boxes": 9007199254740993, "speed": "sea", "insured": False, "extras": ["note"]}]
    console.go(f"/runs/{run_id}")
    expect(console.page.locator(".step", has_text="Answered by ops")).to_have_count(2)
    expect(console.page.locator(".step", has_text="Asked a question")).to_have_count(2)
    assert [text for text in (CARD, RESUME) if text in console.page.content()] == []


def test_a_decline_a_cut_result_and_a_failed_setup_are_shown(site, tab, tmp_path):
    faults = [RuntimeError()]

    def prepare(ctx):
        if faults:
            raise faults.pop()

    export = tool(lambda: "row " * 50_000, name="export", description="Export.", approval=True)
    spec_of(export).prepare = prepare
    api = site.serve(shipping(made := []), export)
    run_id = ran(site, api("ann"), "Ship it.", use("s", "ship"), use("e", "export"))
    console = signed_in(tab, api, f"/runs/{run_id}")
    console.button("Decline").click()
    console.button("Approve").click()
    expect(console.cards.last.locator("header .chip")).to_have_text("Setup failed")
    expect(console.cards.nth(1).get_by_role("status")).to_have_text(
        "Approved by you · No result yet: the run has stopped"
    )
    expect(console.cards.get_by_label("Boxes")).to_be_visible()
    console.page.screenshot(path=tmp_path / "stopped.png", full_page=True)
    console.button("Resume").click()
    expect(console.page.locator(".step summary", has_text="Result cut")).to_contain_text("export")
    expect(console.cards.nth(1).get_by_role("status")).to_have_text("Approved by you · Done")
    expect(console.page.locator(".step", has_text="Declined by ops")).to_have_count(1)
    console.page.locator(".step summary", has_text="Asked a question").click()
    console.page.locator(".timeline").screenshot(path=tmp_path / "timeline.png")
    assert made == []
