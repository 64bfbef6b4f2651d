"""The console at any width, in either language and scheme, by keyboard, and under a path."""

import re
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from axe_playwright_python.sync_playwright import Axe
from browsing import LONG_NAME, OVERLOADED, Shop
from demoing import demo
from fastapi import FastAPI
from playwright.sync_api import expect
from serving import in_thread
from support import use

# Elements whose text runs out of them, or which run out of the window.
OVERFLOWING = """() => [...document.querySelectorAll("main *:not(.narrow-title, .scale, .plot), header *")]
    .filter((e) => e.offsetParent && !e.closest(".skip"))
    .filter((e) => e.getBoundingClientRect().right > innerWidth || e.scrollWidth > e.clientWidth + 4)
    .filter((e) => !e.matches("input, textarea, select"))
    .map((e) => e.outerHTML.slice(0, 120))"""


def fill(shop):
    """Every kind of card. Returns a run with a timeline."""
    shop.unknown_payment("Pay.", 85, conversation="c")
    shop.run("Ask.", use("q", "ask", question="Which?"))
    shop.run("Fail.", *OVERLOADED)
    calls = [use("p", "pay", amount=86), use("r", LONG_NAME, sku="SKU-" + "0123456789" * 12)]
    return shop.run("请处理。" + "https://example.com/" * 30, use("f", "fetch"), calls, conversation="c")


def pages(console, run_id):
    """Goes through each page, and yields once it is drawn."""
    for address, last in [("/inbox", ".earlier"), ("/runs", ".row"), (f"/runs/{run_id}", ".step"), ("/overview", "td")]:
        console.go(address)
        console.page.locator(last).first.wait_for()
        for summary in console.page.locator("summary").all():
            summary.click()
        expect(console.page.locator("[data-paused], [aria-busy]")).to_have_count(0)
        yield address


@pytest.mark.parametrize("width", [390, 820, 1400])
def test_nothing_is_cut_or_squeezed(shop, visit, width):
    run_id = fill(shop)
    console = visit(viewport={"width": width, "height": 900})
    for address in pages(console, run_id):
        assert (address, console.page.evaluate(OVERFLOWING)) == (address, [])
        widths = "elements => elements.map((element) => element.offsetWidth)"
        wide = console.page.locator(".card input, .card textarea, .card .fields dd, .step .title").evaluate_all(widths)
        assert min(wide, default=width) > 140
    console.go(f"/runs/{run_id}")
    expect(console.page.locator(".step .title code").last).to_have_text(LONG_NAME)


def test_the_list_and_the_timeline_use_the_browsers_time_zone(shop, visit):
    run_id = shop.run("Hello.")
    page = visit(f"/runs/{run_id}", timezone_id="Asia/Kathmandu").page
    expect(page.locator(".row time, .step time")).to_have_count(3)
    for shown in page.locator("time").all():
        there = datetime.fromisoformat(shown.get_attribute("datetime")).astimezone(ZoneInfo("Asia/Kathmandu"))
        assert shown.inner_text().endswith(f"{there:%H:%M:%S}")
    expect(page.locator("footer")).to_contain_text(re.compile("Times are in Asia/Kath?mandu"))


@pytest.mark.parametrize(
    ("scheme", "locale", "width"),
    [("light", "en-US", 1400), ("dark", "zh-CN", 1400), ("dark", "en-US", 390), ("light", "zh-CN", 820)],
)
def test_axe_finds_nothing(shop, visit, scheme, locale, width):
    run_id = fill(shop)
    console = visit(color_scheme=scheme, locale=locale, viewport={"width": width, "height": 900})
    page = console.page

    def check():
        expect(page.locator("[data-paused], [aria-busy]")).to_have_count(0)
        page.evaluate("Promise.all(document.getAnimations().map((each) => each.finished))")
        found = Axe().run(page, options={"resultTypes": ["violations"]})
        assert found.violations_count == 0, found.generate_report()

    for _ in pages(console, run_id):
        check()
    red, green, blue = page.evaluate("getComputedStyle(document.documentElement).backgroundColor.match(/\\d+/g)")
    assert (int(red) + int(green) + int(blue) < 100) == (scheme == "dark")
    console.go("/inbox")
    console.card_for("请处理").last.get_by_role("button").nth(1).click()
    console.card_for("Pay.").get_by_role("button").first.click()
    console.card("Ask.").get_by_role("button").first.click()
    page.locator(".closed").wait_for()
    check()
    console.card("Fail.").get_by_role("button").first.click()
    check()
    page.keyboard.press("Escape")
    page.locator(".identity button").click()
    check()


@pytest.mark.parametrize(
    ("locale", "lang", "approve"),
    [("zh-CN", "zh-Hans", "批准"), ("zh-TW", "zh-Hans", "批准"), ("de-DE", "en", "Approve")],
)
def test_the_language_is_the_browsers(shop, visit, locale, lang, approve):
    run_id = shop.refunds("Refund.", 5)
    console = visit(locale=locale)
    console.button(approve).click()
    shop.once(run_id, "answered")
    expect(console.page.locator("html")).to_have_attribute("lang", lang)


def test_the_keyboard_is_enough(shop, visit):
    shop.refunds("First.", 1)
    second = shop.refunds("Second.", 2)
    console = visit()
    page, keyboard = console.page, console.page.keyboard
    expect(console.cards).to_have_count(2)
    for key in ("j", "j", "k", "j", "Tab", "Tab", *"j12/", "Tab", "Enter"):
        keyboard.press(key)
    assert "j12/" in shop.once(second, "answered")["calls"][0]["result"]
    expect(console.card("Second.")).to_be_focused()
    keyboard.press("/")
    expect(page.get_by_role("searchbox")).to_be_focused()
    keyboard.type("first")
    expect(page.locator(".row .prompt")).to_have_text(["First."])
    for key in ("Escape", "j", "Enter"):
        keyboard.press(key)
    expect(console.cards).to_have_count(1)
    for key in ["Tab"] * 6:
        keyboard.press(key)
    expect(console.button("Approve")).to_be_focused()
    keyboard.press("3")
    expect(page.get_by_role("heading", level=1)).to_have_text("Overview")


def mounted(service):
    app = FastAPI(lifespan=service.router.lifespan_context)
    app.mount("/tools/assistant", service)
    return app


def behind_proxy(service):
    """It strips the path, and tells the service nothing of it."""

    async def app(scope, receive, send):
        if scope["type"] == "http":
            is_ours = scope["path"].startswith("/tools/assistant")
            scope = scope | {"path": (scope["path"].removeprefix("/tools/assistant") or "/") if is_ours else "/none"}
        await service(scope, receive, send)

    return app


@pytest.mark.parametrize("slash", ["", "/"])
@pytest.mark.parametrize("wrap", [mounted, behind_proxy])
def test_it_works_under_a_path(journal, tab, wrap, slash):
    shop = Shop(journal)
    with in_thread(wrap(shop.app)) as root:
        shop.url = f"{root}/tools/assistant"
        run_id, console = shop.refunds("Refund.", 5), tab(root)
        console.page.goto(f"{shop.url}{slash}#token=ops", wait_until="commit")
        console.page.get_by_role("link", name="Open run").click()
        console.page.locator(".run .card").wait_for()
        assert console.page.url == f"{shop.url}/#/runs/{run_id}"
        console.button("Approve").click()
        expect(console.page.locator(".said.assistant")).to_contain_text("Done.")
        assert console.page.locator(".brand img").evaluate("image => image.naturalWidth") > 0
        assert Axe().run(console.page).violations_count == 0
    shop.close()


def test_the_demos_link_signs_in_and_leaves_the_address(tab):
    with demo() as (_, link):
        console = tab(link)
        console.page.goto(link)
        console.card("1234567890123456789").get_by_role("link", name="Open run").click()
        console.button("Approve", console.page.locator(".run")).click()
        expect(console.page.locator(".said.assistant").last).to_contain_text("The refund is made")
        console.page.go_back()
        assert console.page.url == link.partition("#")[0] + "#/inbox"
