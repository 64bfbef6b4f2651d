"""What the console keeps, what it forgets, and what it says of runs that went wrong."""

import re

import pytest
from browsing import OVERLOADED
from playwright.sync_api import expect
from support import use

from toolbound import Caller
from toolbound.testing import HttpError, Reply


def assert_nothing_is_left(console):
    expect(console.page.get_by_label("Token", exact=True)).to_be_visible()
    assert "Private" not in console.page.content()
    assert (console.page.title(), console.page.evaluate("sessionStorage.length")) == ("toolbound", 0)


def test_signing_out_or_a_wrong_token_leaves_nothing_of_the_last_user(shop, visit):
    run_id = shop.refunds("Private.", 5)
    console = visit(f"/runs/{run_id}")
    expect(console.page.locator(".identity p")).to_have_text("opsAll tenants")
    console.cards.get_by_role("textbox").fill("Private reason")
    console.button("Sign out").click()
    assert_nothing_is_left(console)
    for token in ("wrong", "令牌"):
        console.sign_in(token)
        expect(console.page.get_by_role("alert")).to_have_text("That token is not valid.")
        assert_nothing_is_left(console)
    console.sign_in("colleague")
    expect(console.cards.get_by_role("textbox")).to_have_value("")
    console.go("token=wrong")
    assert_nothing_is_left(console)


def test_another_users_link_replaces_all_that_was_shown(shop, visit):
    run_id = shop.refunds("Private.", 5)
    console = visit(f"/runs/{run_id}")
    expect(console.button("Approve")).to_be_visible()
    console.go("token=rival")
    expect(console.page.locator(".identity p")).to_have_text("rivalother-shop")
    expect(console.page.get_by_text("Nothing needs you")).to_be_visible()
    assert console.page.url == f"{shop.url}/#/inbox"
    console.page.go_back()
    expect(console.page.locator(".run")).to_contain_text("There is no such run.")
    assert "Private" not in console.page.content()


def test_a_token_that_is_revoked_signs_out(shop, visit):
    shop.refunds("Private.", 5)
    console = visit()
    expect(console.cards).to_have_count(1)
    del shop.callers["ops"]
    expect(console.page.get_by_text("Your token is no longer valid.")).to_be_visible()
    assert_nothing_is_left(console)


@pytest.mark.parametrize(
    ("token", "buttons"),
    [
        ("ann", ["Cancel run", "Resume"]),
        ("bob", ["Deny", "Edit", "Approve", "Cancel run", "Resume"]),
        ("ops", ["Cancel run", "Resume"]),
    ],
)
def test_an_owner_sees_only_the_buttons_that_they_may_use(shop, visit, token, buttons):
    shop.refunds("Refund.", 5, by=token)
    shop.unknown_payment("Pay.", 1, by=token)
    shop.run("Hello.", *OVERLOADED, by=token)
    console = visit(token=token)
    expect(console.cards).to_have_count(3)
    assert sorted(console.cards.get_by_role("button").all_inner_texts()) == sorted(buttons)
    expect(console.card("Pay.")).to_contain_text("Your token does not allow you")


def test_a_typed_reason_outlasts_a_siblings_decision_and_another_page(shop, visit):
    run_id = shop.refunds("Refund both.", 5, 9000)
    console = visit()
    reason = console.card("9000").get_by_role("textbox")
    reason.press_sequentially("Too much")
    reason.press("Home")
    shop.colleague(run_id, "approvals", call_id="r5", approve=True)
    expect(console.cards.first.get_by_role("status")).to_have_text("Approved by colleague · Done")
    console.wait_for_refresh()
    console.page.keyboard.type("No. ")
    expect(reason).to_have_value("No. Too much")
    console.card("9000").get_by_role("link", name="Open run").click()
    expect(console.page.locator(".run .card").get_by_role("textbox")).to_have_value("No. Too much")


def test_open_rows_focus_and_filters_outlast_a_refresh_and_a_reload(shop, visit):
    run_id = shop.refunds("Refund both.", 5, 9000)
    shop.run("Something else.")
    console = visit(f"/runs/{run_id}")
    page, row = console.page, console.page.locator(".step").first
    page.get_by_role("searchbox").fill("both")
    page.get_by_label("Status").select_option("Waiting")
    row.locator("summary").click()
    shop.colleague(run_id, "approvals", call_id="r5", approve=True)
    expect(page.locator(".timeline")).to_contain_text("refunded 7")
    expect(row.locator("summary")).to_be_focused()
    for _ in range(2):
        expect(page.locator(".step[open]")).to_contain_text(["Round 1"])
        expect(page.get_by_role("searchbox")).to_have_value("both")
        expect(page.get_by_label("Status")).to_have_value("waiting")
        expect(page.locator(".row .prompt")).to_have_text(["Refund both."])
        page.reload()


@pytest.mark.parametrize(
    ("fail", "words"),
    [
        (lambda route: route.abort(), "The service cannot be reached."),
        (lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"), "Something in between sent HTTP 502."),
        (lambda route: route.fulfill(body="<h1>Hotel Wi-Fi</h1>"), "Something in between sent HTTP 200."),
    ],
    ids=["no connection", "502", "another page"],
)
def test_an_outage_is_put_in_words_that_go_when_it_ends(shop, visit, fail, words):
    shop.refunds("Refund.", 5)
    console = visit()
    console.cards.get_by_role("textbox").fill("Kept")
    console.page.route("**/v1/**", fail)
    console.button("Approve").click()
    expect(console.page.locator(".outage")).to_contain_text(words)
    expect(console.cards.get_by_role("alert")).to_contain_text(words)
    console.page.unroute_all()
    expect(console.page.locator("main, .outage").get_by_text(words)).to_have_count(0)
    expect(console.cards.get_by_role("alert")).to_have_text("Your decision has not arrived. Try again.")
    expect(console.cards.get_by_role("textbox")).to_have_value("Kept")
    # A reload in an outage does not cost the token.
    console.page.route("**/v1/**", fail)
    console.page.reload()
    expect(console.page.get_by_role("alert")).to_contain_text(words)
    console.page.unroute_all()
    expect(console.cards).to_have_count(1)


def test_a_decision_whose_response_is_lost_shows_on_its_card(shop, visit):
    shop.refunds("Refund.", 5)
    console = visit()
    console.page.route("**/approvals", lambda route: route.fetch() and route.abort())
    console.button("Approve").click()
    expect(console.cards.get_by_role("status")).to_have_text("Approved by ops · Done")
    expect(console.cards.get_by_role("alert")).to_have_count(0)


def test_a_run_that_cannot_be_read_hides_no_other(shop, visit):
    broken, _ = shop.refunds("Broken.", 1), shop.refunds("Whole.", 2)
    console = visit()
    console.page.route(f"**/v1/runs/{broken}", lambda route: route.fulfill(status=503, json={"detail": "Corrupt."}))
    console.page.reload()
    expect(console.page.locator(".outage")).to_contain_text("cannot use its records")
    expect(console.cards.locator("blockquote")).to_have_text(["Whole."])


def test_a_run_with_a_slash_in_its_id_is_opened_and_approved(shop, visit):
    shop.fake.add(use("r", "refund", order_id=7, amount=1))
    shop.library.run("Refund.", run_id="tickets/7")
    console = visit()
    console.cards.get_by_role("link", name="Open run").click()
    console.button("Approve", console.page.locator(".run")).click()
    expect(console.page.locator(".said.assistant")).to_contain_text("Done.")
    assert shop.made == [(7, 1)]


@pytest.mark.parametrize("run_id", ["..", "tickets/7"])
def test_a_run_whose_id_does_not_reach_the_service_is_not_passed_over_in_silence(shop, visit, run_id):
    shop.fake.add(use("r", "refund", order_id=7, amount=1))
    shop.library.run("Refund.", run_id=run_id)
    console = visit()
    # As behind a proxy that decodes the path.
    console.page.route("**/tickets%2F7", lambda route: route.continue_(url=route.request.url.replace("%2F", "/")))
    console.page.reload()
    expect(console.page.locator(".outage")).to_contain_text(f"{run_id} does not fit in a URL")


def test_a_run_with_an_unknown_write_is_not_green_until_it_is_settled(shop, visit):
    run_id = shop.unknown_payment("Pay.", 85)
    console = visit(f"/runs/{run_id}")
    chips = console.page.locator(".row .chip, .run > header .chip, .turn > .line .chip")
    expect(chips).to_have_text(["Outcome unknown"] * 3)
    assert (shop.get(run_id)["status"], console.page.locator(".chip.good").count()) == ("answered", 0)
    console.button("It took effect").click()
    expect(chips).to_have_text(["Answered"] * 3)


def test_a_call_held_for_an_earlier_unknown_one_shows_it_and_what_became_of_it(shop, visit):
    earlier = shop.unknown_payment("Pay.", 85, conversation="c")
    for n in range(11):
        shop.run(f"Small talk {n}.", conversation="c")
    shop.run("Once more.", use("again", "pay", amount=86), conversation="c")
    console = visit()
    shown = console.card_for("Once more.").locator(".earlier")
    expect(shown).to_contain_text(re.compile("Outcome unknown.*amount85"))
    expect(shown.get_by_role("link")).to_have_attribute("href", f"#/runs/{earlier}")
    console.button("It took effect").click()
    expect(shown).to_contain_text(re.compile("Settled: it took effect.*amount85"))


def test_a_failed_run_says_what_to_do_and_how_often_it_was_tried(shop, visit):
    overloaded = shop.run("Overloaded.", *OVERLOADED)
    shop.run("No key.", HttpError(401, "invalid x-api-key"))
    declined = shop.run("Declined.", Reply("No.", stop_reason="refusal"))
    console = visit()
    expect(console.card("No key.")).to_contain_text("check the key")
    expect(console.card("Overloaded.")).to_contain_text(re.compile("Resume it once.*529.*Attempts3Times stopped1"))
    shop.fake.add(*OVERLOADED)
    console.button("Resume", console.card("Overloaded.")).click()
    expect(console.card("Overloaded.")).to_contain_text(["Resumed · Stopped again", "Times stopped2"])
    console.go(f"/runs/{overloaded}")
    expect(console.page.locator(".run .card")).to_contain_text("Attempts3Times stopped2")
    console.go(f"/runs/{declined}")
    expect(console.page.locator(".ending")).to_contain_text("put the request differently")


def test_the_list_is_paged_to_its_end_searched_and_filtered(shop, visit):
    shop.run("The oldest, with 茶壶.", use("f", "fetch"), by="bob")
    for n in range(204):
        shop.library.run(f"Number {n}.", caller=Caller("ann"))
    console = visit("/runs")
    page, rows, seen = console.page, console.page.locator(".row .prompt"), []
    for first in range(203, 0, -50):
        expect(rows.first).to_have_text(f"Number {first}.")
        seen += rows.all_inner_texts()
        if first > 50:
            console.button("Older").click()
    assert seen == [*(f"Number {n}." for n in reversed(range(204))), "The oldest, with 茶壶."]
    expect(console.button("Older")).to_be_disabled()
    console.button("Newer").click()
    expect(rows.first).to_have_text("Number 53.")
    for label, text in [("Search requests and ids", "茶壶"), ("Caller", "bob"), ("Tool", "fetch")]:
        page.get_by_label(label, exact=True).fill(text)
        expect(rows).to_have_text(["The oldest, with 茶壶."])
        page.get_by_label(label, exact=True).fill("")
        expect(rows).to_have_count(50)
    page.get_by_label("Status").select_option("Cancelled")
    expect(page.get_by_text("No runs match")).to_be_visible()


def test_a_search_goes_on_past_pages_that_are_empty(shop, visit, monkeypatch):
    monkeypatch.setattr("toolbound.service._listing._WINDOW", 1)
    monkeypatch.setattr("toolbound.service._listing._MOST_SEARCHED", 1)
    for prompt in ["Needle.", *["Hay."] * 6]:
        shop.run(prompt)
    console = visit("/runs?q=needle")
    expect(console.page.get_by_text("No match so far")).to_be_visible()
    console.button("Older").click()
    expect(console.page.locator(".row .prompt")).to_have_text(["Needle."])


def test_a_long_inbox_begins_with_the_oldest_and_says_how_many_are_left(shop, visit):
    for n in range(23):
        shop.refunds(f"Number {n}.", 5)
    console = visit()
    expect(console.cards.locator("blockquote")).to_have_text([f"Number {n}." for n in range(20)])
    expect(console.page.locator(".tabs .count")).to_have_text("23")
    expect(console.page.get_by_text("Runs not yet shown: 3")).to_be_visible()
    console.button("Show more").click()
    expect(console.cards).to_have_count(23)


def test_a_run_is_shown_within_its_conversation(shop, visit):
    runs = [shop.run(f"Question {n}.", f"Answer {n}.", conversation="a/b c") for n in range(9)]
    shop.run("Another's.", conversation="a/b c", by="bob")
    # This is how the first release linked to a run.
    console = visit(runs[4])
    said = console.page.locator(".said p")
    expect(said).to_have_text([f"{word} {n}." for n in range(2, 7) for word in ("Question", "Answer")])
    expect(console.page.locator(".turn:has(.timeline)")).to_contain_text("Question 4.")
    console.button("Show earlier turns").click()
    expect(said).to_have_count(14)
    console.button("Show later turns").click()
    expect(said).to_have_text([f"{word} {n}." for n in range(9) for word in ("Question", "Answer")])
    expect(console.page.locator(".turns button")).to_have_count(0)


def test_the_overview_plots_runs_failures_and_cost(shop, visit):
    usage = {"usage": {"input_tokens": 1000, "output_tokens": 100}}
    shop.run("Fine.", Reply("Yes.", **usage))
    shop.run("Fine.", Reply(use("x", "pay", amount="many"), **usage), Reply("Yes.", **usage))
    shop.run("Declined.", Reply("No.", stop_reason="refusal", **usage))
    page = visit("/overview").page
    expect(page.locator(".total")).to_have_text(["3", "2", "$6.00"])
    heights = "bars => bars.reduce((sum, bar) => sum + parseFloat(bar.style.height), 0)"
    assert [chart.locator(".day i").evaluate_all(heights) for chart in page.locator(".chart").all()] == [75, 100, 100]
    page.get_by_role("link", name="30 days").click()
    expect(page.locator(".chart").first.locator(".day")).to_have_count(30)
    page.get_by_role("link", name="pay").click()
    expect(page.locator(".row")).to_have_count(1)
