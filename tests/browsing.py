"""A shop behind the service, and the console on it in Chromium."""

import re
import shutil
import threading
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright
from serving import Api, until
from support import MODEL, make_client, use

from toolbound import Agent, AsyncAgent, Caller, ToolError, TransientError, tool
from toolbound.service import create_app
from toolbound.testing import FakeClaude, HttpError

EVIL = '<img src=x onerror="document.title=1"><script>document.title=1</script>'
LONG_NAME = "warehouse_management_system__reserve_stock_for_a_customer_order"
OVERLOADED = [HttpError(529, "Overloaded", retry_after=0)] * 3
# Bounds a wait that only a failing test sits out.
PATIENCE_MS = 60_000
_QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


@contextmanager
def chromium():
    assert shutil.which("chromium")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_QUIET)


class Shop:
    """`made` has every write that took effect. `library` is another process on the same journal.

    A refund or a payment waits for `bank_is_open`. The guard refuses a `frozen` order, and a `closed` one fails.
    """

    def __init__(self, journal, *, model=MODEL, service=None, **options):
        self.made, self.is_bank_down, self.url = [], False, None
        self.frozen, self.closed, self.bank_is_open = set(), set(), threading.Event()
        self.bank_is_open.set()
        self.fake = FakeClaude(then="Done.")
        self.callers = {
            "ann": Caller("ann"),
            "bob": Caller("bob", ["runs:confirm"]),
            "ops": Caller("ops", ["runs:approve"]),
            "colleague": Caller("colleague", ["runs:approve"]),
            "auditor": Caller("auditor", ["runs:read"]),
            "rival": Caller("rival", ["runs:approve"], tenant="other-shop"),
        }
        options |= {"journal": journal, "prices": {MODEL: {"input": 1000, "output": 5000}}}
        self.library = Agent(model, self._tools(), client=make_client(self.fake.url, False), **options)
        client = self.fake.async_client(max_retries=2)
        clerk = AsyncAgent(model, self._tools(), client=client).as_tool("clerk", "Have a clerk do it.")
        served = AsyncAgent(model, [*self._tools(), clerk], client=client, **options)
        self.app = create_app(served, authenticate=self.callers.get, drain_seconds=0, **(service or {}))

    def _tools(self):
        @tool(
            approval=True,
            sensitive=["card"],
            timeout=600,
            authorize=lambda ctx, args: args["order_id"] not in self.frozen,
        )
        def refund(order_id: int, amount: int, card: str = "", note: str = "") -> str:
            """Refund an order."""
            self.bank_is_open.wait()
            if order_id in self.closed:
                raise ToolError("The account is closed.")
            self.made.append((order_id, amount, card) if card else (order_id, amount))
            return f"refunded {order_id}"

        @tool(timeout=600)
        def pay(amount: int) -> str:
            """Pay out."""
            self.bank_is_open.wait()
            if self.is_bank_down:
                raise TransientError("The bank hung up.")
            self.made.append(amount)
            return "paid"

        fetch = tool(lambda: EVIL, name="fetch", description="Fetch.", effect="read")
        ask = tool(lambda question: "", name="ask", description="Ask.", effect="read", external=True)
        reserve = tool(lambda sku: "reserved", name=LONG_NAME, description="Reserve.", approval=True)
        return [refund, pay, fetch, ask, reserve]

    def api(self, token):
        return Api(self.url, token)

    def run(self, prompt, *steps, by="ann", **more):
        """Its id, once it has come to rest."""
        self.fake.add(*steps)
        with self.api(by) as api:
            return api.rest(api.start(prompt, **more))["id"]

    def refunds(self, prompt, *amounts, **more):
        return self.run(prompt, [use(f"r{n}", "refund", order_id=7, amount=n) for n in amounts], **more)

    def unknown_payment(self, prompt, amount, **more):
        self.is_bank_down = True
        run_id = self.run(prompt, use(f"p{amount}", "pay", amount=amount), "I am not sure.", **more)
        self.is_bank_down = False
        return run_id

    def get(self, run_id):
        with self.api("ops") as api:
            return api.get(f"/v1/runs/{run_id}").json()

    def once(self, run_id, status):
        return until(lambda: (run := self.get(run_id))["status"] == status and run)

    def colleague(self, run_id, route, **body):
        with self.api("colleague") as api:
            response = api.post(f"/v1/runs/{run_id}/{route}", json=body)
        assert response.status_code == 200, response.text

    def close(self):
        self.bank_is_open.set()
        self.library.close()
        self.fake.close()
        assert self.fake.rejections == []


class Console:
    """One tab. `faults` has each uncaught error, breach of the page's policy, and request to another host."""

    def __init__(self, browser, url, **options):
        options = {"viewport": {"width": 1400, "height": 1000}, "locale": "en-US"} | options
        self.url, self.page = url, browser.new_context(**options).new_page()
        self.faults, self.posts = [], []
        self.page.set_default_timeout(PATIENCE_MS)
        self.page.on("pageerror", lambda error: self.faults.append(str(error)))
        self.page.on("console", lambda said: "Content Security Policy" in said.text and self.faults.append(said.text))
        self.page.on("request", self._note)

    def _note(self, request):
        if not request.url.startswith(re.match("http://[^/]+", self.url)[0] + "/"):
            self.faults.append(request.url)
        if request.method == "POST":
            self.posts.append(request.post_data)

    def sign_in(self, token):
        self.page.locator("#token").fill(token)
        self.page.keyboard.press("Enter")

    def go(self, address):
        self.page.evaluate("address => { location.hash = address }", address)

    def card(self, text):
        return self.page.locator(".card", has_text=text)

    def card_for(self, request):
        """Other cards of its conversation quote the request too."""
        return self.page.locator(".card", has=self.page.locator("blockquote", has_text=request))

    @property
    def cards(self):
        return self.page.locator(".card")

    def button(self, name, within=None):
        return (within or self.page).get_by_role("button", name=name, exact=True)

    def middle_of(self, button):
        """Where to aim the mouse, once the button takes clicks."""
        button.hover()
        box = button.bounding_box()
        return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2

    def wait_for_refresh(self):
        """A round begins only after the one before it has been drawn."""
        for _ in range(2):
            self.page.wait_for_event("request", lambda request: "status=waiting" in request.url)

    def close(self):
        self.page.context.close()
        assert self.faults == []
