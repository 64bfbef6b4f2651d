"""A card says what the service says has happened, and shows what an approver must know before deciding."""

import re
import threading
import time

import pytest
from axe_playwright_python.sync_playwright import Axe
from browsing import OVERLOADED
from playwright.sync_api import expect
from serving import until
from support import use

from toolbound import Caller, Limits

PHONE = {"viewport": {"width": 390, "height": 844}, "has_touch": True, "is_mobile": True}


def expect_verdict(card, text, tone):
    expect(card.get_by_role("status")).to_have_text(text)
    expect(card.locator(".verdict")).to_have_class(f"verdict {tone}")


def freeze(console):
    """The page learns nothing more until the function that this returns is called. Its decisions are still sent."""
    held = []
    console.page.route(
        "**/v1/**", lambda route: route.continue_() if route.request.method == "POST" else held.append(route)
    )
    with console.page.expect_request("**/v1/**"):
        console.page.evaluate("dispatchEvent(new Event('online'))")

    def thaw():
        console.page.unroute_all()
        console.page.evaluate("dispatchEvent(new Event('online'))")

    return thaw


def paying(shop, run_id):
    with shop.api("ops") as api:
        until(lambda: any(step["seq"] is None for step in api.get(f"/v1/runs/{run_id}/steps").json()["steps"]))


# What became of a card


@pytest.mark.parametrize("has_noticed", [False, True])
def test_a_cancel_that_a_colleagues_resume_has_overtaken_is_not_called_a_cancel(shop, visit, has_noticed):
    run_id = shop.run("Pay.", *OVERLOADED)
    console = visit()
    console.button("Cancel run").click()
    thaw = None if has_noticed else freeze(console)
    shop.fake.add(use("p", "pay", amount=5))
    shop.colleague(run_id, "resume")
    shop.once(run_id, "answered")
    if has_noticed:
        expect(console.page.locator(".closed")).to_contain_text("Answered")
    with console.page.expect_response("**/cancel"):
        console.button("Cancel the run").click()
    if thaw:
        expect(console.cards.get_by_role("status")).to_be_empty()
        thaw()
    expect_verdict(console.cards, "Resumed · Answered", "good")
    expect(console.cards.locator(".afterword")).to_have_text("It was not cancelled: the run had ended first. pay: Done")
    assert shop.made == [5]


def test_a_cancel_stops_a_run_that_a_colleague_has_resumed_and_the_card_tells_of_its_write(shop, visit):
    run_id = shop.run("Pay.", *OVERLOADED)
    console = visit()
    console.button("Cancel run").click()
    shop.bank_is_open.clear()
    shop.fake.add(use("p", "pay", amount=5))
    shop.colleague(run_id, "resume")
    paying(shop, run_id)
    expect(console.page.locator(".closed")).to_contain_text("Resumed · Running")
    console.button("Cancel the run").click()
    expect_verdict(console.cards, "Resumed · Cancelling", "busy")
    shop.bank_is_open.set()
    expect_verdict(console.cards, "Resumed · Cancelled", "plain")
    expect(console.cards.locator(".afterword")).to_have_text("pay: Done")


def test_a_runs_page_says_that_a_cancel_came_too_late(shop, visit):
    run_id = shop.refunds("Refund.", 5)
    console = visit(f"/runs/{run_id}")
    console.button("Cancel run").click()
    shop.colleague(run_id, "approvals", call_id="r5", approve=True)
    shop.once(run_id, "answered")
    console.button("Cancel the run").click()
    expect(console.page.locator(".run > header").get_by_role("alert")).to_contain_text("It was not cancelled")
    expect_verdict(console.cards, "Approved by colleague · Done", "good")


def test_a_cancel_during_a_write_shows_until_the_run_has_stopped(shop, visit):
    run_id = shop.refunds("Refund both.", 5, 9000)
    shop.bank_is_open.clear()
    console = visit(f"/runs/{run_id}")
    console.button("Approve").first.click()
    expect_verdict(console.cards.first, "Approved by you · Running", "busy")
    console.button("Cancel run").click()
    console.button("Cancel the run").click()
    for each in (console, visit(f"/runs/{run_id}", token="colleague")):
        expect(each.page.locator(".run > header .chip")).to_have_text("Cancelling")
        expect(each.page.locator(".run > header").get_by_role("alert")).to_contain_text("may take effect")
        expect(each.page.locator(".run").get_by_role("button")).to_have_count(0)
    shop.bank_is_open.set()
    expect(console.page.locator(".run > header .chip")).to_have_text("Cancelled")
    expect_verdict(console.cards.first, "Approved by you · Done", "good")
    expect_verdict(console.cards.last, "The run was cancelled · Not run", "plain")
    assert shop.made == [(7, 5)]


def test_a_failure_that_a_colleague_reports_is_not_green(shop, visit):
    run_id = shop.run("Ask.", use("q", "ask", question="Which?"))
    console = visit()
    expect(console.cards).to_have_count(1)
    shop.colleague(run_id, "results", call_id="q", result="No courier came.", is_error=True)
    expect_verdict(console.cards, "Reported as failed by colleague", "bad")
    expect(console.cards.locator(".afterword")).to_contain_text("No courier came.")


def test_an_approved_call_is_followed_to_its_outcome(shop, visit, tmp_path):
    for order, prompt in enumerate(["Frozen.", "Closed.", "Fine."]):
        shop.run(prompt, use("r", "refund", order_id=order, amount=5))
    shop.frozen.add(0)
    shop.closed.add(1)
    shop.bank_is_open.clear()
    console = visit()
    console.button("Approve", console.card("Frozen.")).click()
    expect_verdict(console.card("Frozen."), "Approved by you · Blocked by a rule, and not run", "bad")
    expect(console.card("Frozen.").locator(".afterword")).to_contain_text("does not allow this caller")
    for prompt in ("Closed.", "Fine."):
        console.button("Approve", console.card(prompt).last).click()
        expect_verdict(console.card(prompt).last, "Approved by you · Running", "busy")
    console.button("Clear finished").click()
    expect(console.cards).to_have_count(2)
    shop.bank_is_open.set()
    expect_verdict(console.cards.first, "Approved by you · Failed", "bad")
    expect(console.cards.first.locator(".afterword")).to_contain_text("The account is closed.")
    expect_verdict(console.cards.last, "Approved by you · Done", "good")
    expect(console.cards.last.get_by_text("Needs approval")).to_be_hidden()
    console.page.screenshot(path=tmp_path / "outcomes.png")
    assert shop.made == [(2, 5)]


def test_an_approved_call_that_waits_for_its_turn_says_so(shop, visit):
    shop.refunds("Refund both.", 5, 9000)
    console = visit()
    console.button("Approve", console.card("9000")).click()
    expect_verdict(console.cards.last, "Approved by you · Not run yet: it waits for another call", "busy")
    console.button("Deny").click()
    expect_verdict(console.cards.last, "Approved by you · Done", "good")
    assert shop.made == [(7, 9000)]


def test_an_approved_write_of_unknown_outcome_is_followed_until_it_is_settled(shop, visit):
    first = shop.unknown_payment("Pay.", 85, conversation="c")
    second = shop.run("Once more.", use("again", "pay", amount=86), conversation="c")
    console = visit(f"/runs/{second}")
    shop.is_bank_down = True
    console.button("Approve anyway").click()
    expect_verdict(console.cards.first, "Approved by you · Outcome unknown", "bad")
    shop.colleague(second, "settlements", call_id="again", happened=False)
    expect_verdict(console.cards.first, "Approved by you · Settled by colleague: it took no effect", "plain")
    assert len(shop.get(first)["unsettled"]) == 1


def test_the_loser_of_two_decisions_is_told_whose_counted(shop, visit):
    run_id = shop.refunds("Refund.", 5)
    console = visit()
    expect(console.cards).to_have_count(1)
    thaw = freeze(console)
    shop.colleague(run_id, "approvals", call_id="r5", approve=True)
    with console.page.expect_response("**/approvals"):
        console.button("Deny").click()
    thaw()
    expect_verdict(console.cards, "Approved by colleague · Done", "good")
    expect(console.cards.locator(".afterword")).to_contain_text("Your decision was not taken.")


@pytest.mark.parametrize("shop", [{"limits": Limits(wait=3600)}], indirect=True)
def test_a_call_that_has_expired_says_so(shop, visit, monkeypatch):
    shop.refunds("Refund.", 5)
    console = visit()
    expect(console.cards).to_contain_text("Expires:")
    monkeypatch.setattr("time.time", lambda now=time.time: now() + 7200)
    expect_verdict(console.cards, "It waited too long, and has expired", "plain")


# What was said


def test_a_card_shows_what_led_to_a_bare_yes(shop, visit):
    for n in range(3):
        shop.run(f"Small talk {n}.", "Indeed.", conversation="c")
    shop.run("My kettle leaks.", "Shall I refund 300?", conversation="c")
    run_id = shop.run("yes", ["Refunding it now.", use("r", "refund", order_id=7, amount=300)], conversation="c")
    console = visit()
    # A notice links to the run's own page.
    for address in ("/inbox", f"/runs/{run_id}"):
        console.go(address)
        expect(console.cards.locator(".lines p, blockquote")).to_have_text(
            ["Small talk 2.", "Indeed.", "My kettle leaks.", "Shall I refund 300?", "yes", "Refunding it now."]
        )
        expect(console.cards.locator(".since")).to_have_count(0)


def test_a_card_shows_a_correction_that_joined_its_run(shop, visit):
    shop.bank_is_open.clear()
    shop.fake.add(use("p", "pay", amount=1), use("r", "refund", order_id=7, amount=500))
    with shop.api("ann") as ann:
        paying(shop, run_id := ann.start("Refund 500.", conversation="c"))
        ann.post("/v1/runs", json={"prompt": "wait, 300", "conversation": "c", "if_busy": "join"}).raise_for_status()
    shop.bank_is_open.set()
    shop.once(run_id, "waiting")
    expect(visit().cards.locator("blockquote, .lines .user p")).to_have_text(["Refund 500.", "wait, 300"])


def test_a_card_shows_a_withdrawal_that_comes_while_another_call_runs(shop, visit):
    shop.refunds("Refund both.", 5, 9000, conversation="c")
    console = visit()
    shop.bank_is_open.clear()
    console.button("Approve").first.click()
    expect_verdict(console.cards.first, "Approved by you · Running", "busy")
    with shop.api("ann") as ann:
        ann.start("do not refund", conversation="c", if_busy="join")
    expect(console.cards.last.locator(".since .user p")).to_have_text(["do not refund"])
    shop.bank_is_open.set()
    expect_verdict(console.cards.last, "Not run", "wary")
    expect(console.cards.last.locator(".afterword")).to_contain_text("The user wrote again first")
    assert shop.made == [(7, 5)]


def test_a_card_shows_all_that_is_said_while_it_waits(shop, visit, tmp_path):
    shop.run("My kettle leaks.", "I am sorry. Shall I refund 500?", conversation="c")
    shop.refunds("Refund 500.", 500, conversation="c")
    console = visit()
    expect(console.cards).to_have_count(1)
    said = ["wait, 300", "Hello?", "Anyone?", "do not refund"]
    for words in said:
        shop.run(words, "Noted.", conversation="c")
    since = console.cards.locator(".since.wary")
    expect(since.locator("strong")).to_have_text("The user has written again")
    expect(since.locator(".user p")).to_have_text(said)
    expect(since.get_by_text("do not refund")).to_be_in_viewport(ratio=1)
    expect(console.page.locator("[data-paused]")).to_have_count(0)
    console.page.screenshot(path=tmp_path / "said.png", animations="disabled")
    found = Axe().run(console.page)
    assert found.violations_count == 0, found.generate_report()


def test_a_card_says_if_more_was_said_than_it_shows(shop, visit):
    shop.refunds("Refund.", 5, conversation="c")
    for n in range(50):
        shop.run(f"Message {n}.", conversation="c")
    since = visit().cards.locator(".since")
    expect(since.locator(".user p")).to_have_text([f"Message {n}." for n in range(50)])
    expect(since).not_to_contain_text("only the latest turns")
    shop.run("Do not refund.", conversation="c")
    expect(since).to_contain_text("only the latest turns")
    expect(since.get_by_text("Do not refund.")).to_be_in_viewport(ratio=1)


def test_a_card_whose_conversation_cannot_be_read_says_so(shop, visit):
    shop.refunds("Refund.", 5)
    console = visit("/overview")
    console.page.route("**/v1/conversations/**", lambda route: route.fulfill(status=503, json={"detail": "Corrupt."}))
    console.go("/inbox")
    console.page.reload()
    expect(console.cards).to_contain_text(re.compile("Refund.*The user may have said more."))


@pytest.mark.parametrize(
    ("happened", "words"), [(True, "took effect. This may do it twice."), (False, "took no effect")]
)
def test_the_repeat_of_a_settled_write_no_longer_calls_it_unknown(shop, visit, happened, words):
    earlier = shop.unknown_payment("Pay.", 85, conversation="c")
    run_id = shop.run("Once more.", use("again", "pay", amount=85), conversation="c")
    console = visit(f"/runs/{run_id}")
    expect(console.cards).to_contain_text("has an unknown outcome")
    shop.colleague(earlier, "settlements", call_id="p85", happened=happened)
    for _ in range(2):
        expect(console.cards.locator(".context").first).to_contain_text(words)
        expect(console.cards).not_to_contain_text(re.compile("unknown", re.IGNORECASE))
        expect(console.page.locator(".timeline")).not_to_contain_text("has an unknown outcome")
        console.page.reload()


# The pages around the cards


def test_an_empty_filter_tells_of_the_cards_that_it_hides(shop, visit):
    shop.refunds("Refund both.", 5, 9000)
    console = visit("/inbox?only=unsettled")
    expect(console.page.locator(".empty")).to_have_text("None of this kindShow the others that wait: 2")
    console.page.locator(".empty a").click()
    expect(console.cards).to_have_count(2)


def test_a_service_that_hangs_is_reported_until_it_answers(shop, visit):
    console = visit()
    expect(console.page.get_by_text("Nothing needs you")).to_be_visible()
    console.page.clock.install()
    thaw = freeze(console)
    console.page.clock.fast_forward(9000)
    expect(console.page.locator(".outage")).to_contain_text("The service is not answering.")
    thaw()
    expect(console.page.locator(".outage")).to_be_empty()


@pytest.mark.parametrize("shop", [{"model": "some-new-model"}], indirect=True)
def test_a_cost_that_is_not_known_is_not_shown_as_nothing(shop, visit):
    run_id = shop.run("Hello.")
    page = visit(f"/runs/{run_id}").page
    expect(page.locator(".run .facts")).to_contain_text("CostNot known")
    expect(page.locator(".step", has_text="Round 1")).to_contain_text("CostNot known")
    expect(page.locator(".run")).not_to_contain_text("$")


def broken(ctx):
    raise RuntimeError("The vault is down.")


@pytest.mark.parametrize("shop", [{"context": broken}], indirect=True)
def test_a_failed_setup_is_nowhere_called_an_api_failure(shop, visit):
    run_id = shop.run("Hello.")
    console = visit()
    for address, last in [("/inbox", ".card"), (f"/runs/{run_id}", ".row, .step")]:
        console.go(address)
        expect(console.cards.locator("header .chip")).to_have_text("Setup failed")
        expect(console.page.locator(last)).not_to_have_count(0)
        expect(console.page.locator("main")).not_to_contain_text("API")
    expect(console.page.locator(".row .chip")).to_have_text("Interrupted")


# Who is offered what


def test_a_reader_sees_everything_and_is_offered_nothing(shop, visit):
    runs = [
        shop.refunds("Refund.", 5),
        shop.run("Ask.", use("q", "ask", question="Which?")),
        shop.unknown_payment("Pay.", 1),
        shop.run("Fail.", *OVERLOADED, by="bob"),
    ]
    console = visit(token="auditor")
    expect(console.page.locator(".identity p")).to_have_text("auditorAll tenants · Read only")
    expect(console.cards.locator("blockquote")).to_have_count(4)
    expect(console.card("Refund.").locator("dd").last).to_have_text("5")
    expect(console.cards.locator("button, input, textarea")).to_have_count(0)
    for run_id in runs:
        console.go(f"/runs/{run_id}")
        expect(console.page.locator(".run > header code")).to_have_text(run_id)
        expect(console.page.locator(".run .card")).to_have_count(1)
        expect(console.page.locator(".run").locator("button, input, textarea")).to_have_count(0)
    expect(console.page.locator(".row")).to_have_count(4)


def test_an_owner_is_not_offered_a_result_that_only_an_operator_may_give(shop, visit):
    shop.run("Ask.", use("q", "ask", question="Which?"), by="bob")
    console = visit(token="bob")
    expect(console.cards).to_contain_text("Your token does not allow you")
    expect(console.cards.locator("button, textarea")).to_have_count(0)


@pytest.mark.parametrize("shop", [{"service": {"cookie": "session"}}], indirect=True)
def test_the_applications_cookie_signs_in_and_keeps_the_address(shop, tab):
    run_id = shop.refunds("Refund.", 5)
    console = tab(shop.url)
    console.page.context.add_cookies([{"name": "session", "value": "ops", "url": shop.url}])
    console.page.goto(f"{shop.url}/#/runs/{run_id}")
    console.button("Approve").click()
    expect_verdict(console.cards, "Approved by you · Done", "good")
    expect(console.button("Sign out")).to_have_count(0)
    console.page.context.clear_cookies()
    expect(console.page.get_by_text("Your login has ended.")).to_be_visible()


# Refusals


@pytest.mark.parametrize(
    ("locale", "edit", "approve", "said"),
    [
        (
            "en-US",
            "Edit",
            "Approve as edited",
            [
                "This was not accepted. Check these fields: amount",
                "This was not accepted. Check these fields: order_id",
                "That is too long to send. Shorten it.",
                "Your token does not allow this.",
            ],
        ),
        (
            "zh-CN",
            "修改",
            "按修改后的参数批准",
            [
                "提交未通过，请检查以下字段：amount",
                "提交未通过，请检查以下字段：order_id",
                "内容太长，无法提交，请缩短后重试。",
                "你的令牌无权执行此操作。",
            ],
        ),
    ],
)
@pytest.mark.parametrize("shop", [{"service": {"max_body_bytes": 2000}}], indirect=True)
def test_a_refusal_is_in_an_operators_words(shop, visit, locale, edit, approve, said):
    shop.refunds("Refund.", 5)
    console = visit(locale=locale)
    console.button(edit).click()
    edits = ['{"order_id": 7}', '{"order_id": "x", "amount": 1}', f'{{"note": "{"x" * 2000}"}}', None]
    for text, words in zip(edits, said, strict=True):
        console.cards.locator("textarea").fill(text or "{}")
        if not text:
            freeze(console)
            shop.callers["ops"] = Caller("ops", ["runs:read"])
        console.button(approve).click()
        expect(console.cards.get_by_role("alert").locator(".note > p")).to_have_text(words)
        expect(console.cards.locator("details p")).to_be_hidden()
    assert shop.made == []


def test_a_settlement_that_comes_too_early_is_told_to_wait(shop, visit):
    may_answer, shop.is_bank_down = threading.Event(), True
    shop.fake.add(use("p", "pay", amount=5), lambda request: may_answer.wait() and "I am not sure.")
    try:
        with shop.api("ann") as ann:
            run_id = ann.start("Pay.")
        console = visit()
        console.button("It took effect").click()
        expect(console.cards.get_by_role("alert").locator(".note > p")).to_contain_text("The run is still at work.")
    finally:
        may_answer.set()
    shop.once(run_id, "answered")
    expect(console.cards).to_contain_text("I am not sure.")
    console.button("It took effect").click()
    expect_verdict(console.cards, "Settled by you: it took effect", "good")
    expect(console.cards).not_to_contain_text("Your decision was not taken.")


# On a phone


def test_a_long_input_scrolls_within_its_card_and_hides_no_other_field(shop, visit, tmp_path):
    shop.run("Refund. " * 500, use("r", "refund", order_id=7, note="A long story. " * 1500, amount=9000))
    shop.run("Ask.", use("q", "ask", question=[*range(500)]))
    console = visit(**PHONE)
    expect(console.cards).to_have_count(2)
    console.page.screenshot(path=tmp_path / "long.png", full_page=True)
    assert [card.bounding_box()["height"] < 1.5 * 844 for card in console.cards.all()] == [True, True]
    note = console.cards.first.locator(".scrolling").first
    expect(note).to_have_text(f'"{"A long story. " * 1500}"Characters in all: 21,002')
    amount = console.cards.first.locator("dd", has_text="9000").last
    console.button("Approve").scroll_into_view_if_needed()
    expect(amount).to_be_in_viewport(ratio=1)
    found = Axe().run(console.page)
    assert found.violations_count == 0, found.generate_report()


def test_a_finished_card_folds_and_stays_in_sight_and_a_second_tap_decides_nothing(shop, visit, tmp_path):
    for _ in range(3):
        shop.run("Refund. " * 500, use("r", "refund", order_id=7, amount=5, note="A long story. " * 100))
    console = visit(**PHONE)
    expect(console.cards).to_have_count(3)
    console.page.mouse.dblclick(*console.middle_of(console.button("Approve").first))
    expect_verdict(console.cards.first, "Approved by you · Done", "good")
    expect(console.cards.first.get_by_role("status")).to_be_in_viewport(ratio=1)
    expect(console.cards.first.locator(".gist")).to_contain_text('"amount": 5')
    console.page.screenshot(path=tmp_path / "folded.png")
    assert (console.cards.first.bounding_box()["height"] < 200, len(console.posts)) == (True, 1)
