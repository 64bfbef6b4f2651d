"""The pages Runs and Overview in a real browser: what a search finds, what a day cost, and what is not known."""

import re
import threading
import time
from datetime import datetime

import pytest
from browsing import EVIL
from pictures import image, png
from playwright.sync_api import expect
from serving import until
from support import sql, text, use

from toolbound import Agent, Caller
from toolbound.testing import Reply

USAGE = {"input_tokens": 1000, "output_tokens": 100}
SHANGHAI = {"timezone_id": "Asia/Shanghai"}


def spend(shop, prompt, tenant=None, at=None):
    """A run that costs $1.50."""
    shop.fake.add(Reply("Yes.", usage=USAGE))
    run = shop.library.run(prompt, caller=Caller("ann", tenant=tenant))
    if at:
        sql(shop.library, "UPDATE runs SET created = ? WHERE id = ?", datetime.fromisoformat(at).timestamp(), run.id)


@pytest.fixture
def days(shop):
    """Runs on either side of two midnights in Shanghai."""
    spend(shop, "Eve.", "north", "2026-03-09T23:59+08:00")
    spend(shop, "Early.", "north", "2026-03-10T00:00+08:00")
    spend(shop, "Elsewhere.", EVIL, "2026-03-10T12:00+08:00")
    spend(shop, "Late.", "north", "2026-03-10T23:59+08:00")
    spend(shop, "Morrow.", "north", "2026-03-11T00:00+08:00")


def shows(page, *prompts):
    expect(page.locator(".results:not([aria-busy]) .prompt")).to_have_text(list(prompts))


def table(page, title):
    return page.locator(".panel", has=page.get_by_role("heading", name=title)).locator("tbody :is(th, td)")


def test_a_search_finds_what_the_operator_remembers(shop, visit):
    shop.run([image(png(60, 60, noise=True)), text("The lid is cracked.")])
    shop.run("A long story. " * 600 + "It ends with a colander.")
    shop.run("这个水壶昨天开始漏水了")
    shop.run("水壶很好")
    shop.run("ВОЗВРАТ, sonst ÄRGER.")
    shop.library.run("From a reader.", caller=Caller("Émile.Zola@example.com"))
    page = visit("/runs").page
    for words, found in [
        ("cracked", "The lid is cracked."),
        ("colander", re.compile("^A long story")),
        ("水壶 漏水", "这个水壶昨天开始漏水了"),
        ("возврат ärger", "ВОЗВРАТ, sonst ÄRGER."),
        ("émile", "From a reader."),
    ]:
        page.get_by_label("Search requests and ids").fill(words)
        shows(page, found)


def test_the_caller_is_a_whole_id_if_there_is_one_and_otherwise_a_part(shop, visit):
    for name in ("ann", "Joanna", "bob"):
        shop.library.run(f"For Anna, from {name}.", caller=Caller(name))
    page = visit("/runs").page
    for typed, names in [("ann", ["ann"]), ("AN", ["Joanna", "ann"]), ("anna", ["Joanna"])]:
        page.get_by_label("Caller", exact=True).fill(typed)
        shows(page, *(f"For Anna, from {name}." for name in names))


def test_an_operator_of_all_tenants_sees_what_one_cost_on_a_day_of_their_own(days, visit):
    page = visit("/overview", **SHANGHAI).page
    page.get_by_label("One day").fill("2026-03-10")
    expect(table(page, "Costliest tenants")).to_have_text(["north", "2", "$3.00", EVIL, "1", "$1.50"])
    page.get_by_label("Tenant", exact=True).select_option(EVIL)
    expect(page.locator(".total")).to_have_text(["1", "0", "$1.50"])
    page.get_by_label("Tenant", exact=True).select_option("north")
    expect(table(page, "By day")).to_have_text(["Mar 10", "2", "0", "0", "$3.00"])
    page.reload()
    expect(page.locator(".total")).to_have_text(["2", "0", "$3.00"])
    page.get_by_role("link", name="ann · north").click()
    shows(page, "Late.", "Early.")


def test_the_bars_follow_the_operators_days_in_a_zone_that_the_service_does_not_know(days, visit, monkeypatch):
    monkeypatch.setattr("toolbound.service._listing_routes.ZoneInfo", {}.__getitem__)
    console = visit(**SHANGHAI)
    console.page.clock.set_fixed_time("2026-03-11T00:30+08:00")
    console.go("/overview?tenant=north")
    days = [["Mar 11", "1", "0", "0", "$1.50"], ["Mar 10", "2", "0", "0", "$3.00"], ["Mar 9", "1", "0", "0", "$1.50"]]
    expect(table(console.page, "By day")).to_have_text([cell for day in days for cell in day])
    expect(console.page.locator(".day").last).to_have_attribute("title", "Mar 11\nUS dollars: $1.50")


def test_runs_are_filtered_by_the_operators_dates(days, visit):
    page = visit("/runs", **SHANGHAI).page
    page.get_by_label("Period").select_option("Between dates…")
    page.get_by_label("First day").fill("2026-03-10")
    shows(page, "Morrow.", "Late.", "Elsewhere.", "Early.")
    page.get_by_label("Last day").fill("2026-03-10")
    shows(page, "Late.", "Elsewhere.", "Early.")
    page.get_by_label("First day").fill("")
    shows(page, "Late.", "Elsewhere.", "Early.", "Eve.")
    page.get_by_label("Period").select_option("Any time")
    expect(page.locator(".row")).to_have_count(5)


def test_runs_are_filtered_by_a_calls_outcome(shop, visit):
    shop.run("Mixed.", [use("a", "fetch"), use("b", "pay", amount="much")])
    shop.run("Paid.", use("c", "pay", amount=1))
    shop.unknown_payment("In doubt.", 2)
    page = visit("/runs").page
    page.get_by_label("Outcome of a call").select_option("invalid")
    shows(page, "Mixed.")
    page.get_by_label("Outcome of a call").select_option("ok")
    shows(page, "Paid.", "Mixed.")
    page.get_by_label("Tool", exact=True).fill("pay")
    shows(page, "Paid.")


def test_a_cost_is_shown_and_an_unknown_one_is_never_nothing(shop, visit, journal):
    with Agent("unheard-of", client=shop.fake.client(), journal=journal) as unpriced:
        unpriced.run("Unpriced.", caller=Caller("bob"))
    console = visit("/overview")
    page = console.page
    expect(page.locator(".total").last).to_have_text("Not known")
    assert "$0" not in page.locator("main").inner_html()
    spend(shop, "Priced.")
    page.reload()
    expect(page.locator(".total").last).to_have_text("At least $1.50")
    expect(table(page, "Costliest callers")).to_have_text(["ann", "1", "$1.50", "bob", "1", "Not known"])
    console.go("/runs")
    expect(page.locator(".row .cost")).to_have_text(["$1.50", "Cost not known"])


def test_a_run_that_is_still_at_work_has_not_cost_nothing(shop, visit):
    may_answer = threading.Event()
    shop.fake.add(lambda request: may_answer.wait() and "Done.")
    try:
        with shop.api("ann") as api:
            api.start("At work.")
        console = visit("/overview")
        expect(console.page.locator(".total")).to_have_text(["1", "0", "Not known"])
        console.go("/runs")
        expect(console.page.locator(".row .cost")).to_have_text([""])
        until(lambda: shop.fake.requests)
        spend(shop, "Priced.")
        console.go("/overview")
        console.page.reload()
        expect(console.page.locator(".total")).to_have_text(["2", "0", "At least $1.50"])
        expect(console.page.locator(".charts")).not_to_contain_text("a run")
    finally:
        may_answer.set()


def test_the_overview_tells_of_an_undelivered_notice_whatever_the_period(shop, visit):
    spend(shop, "Long ago.", at="2020-01-01T00:00+00:00")
    columns, since = "id, run, call_id, kind, created, due", time.time() - 7300
    sql(shop.library, f"INSERT INTO notices ({columns}) SELECT 'n', number, '', 'approval', ?, 0 FROM runs", since)
    page = visit("/overview").page
    expect(page.locator(".undelivered.bad")).to_contain_text("Oldest undelivered notice: 2 hours ago")
    sql(shop.library, "DELETE FROM notices")
    page.reload()
    expect(page.get_by_text("No runs in this period")).to_be_visible()
    expect(page.locator(".undelivered")).to_have_count(0)
