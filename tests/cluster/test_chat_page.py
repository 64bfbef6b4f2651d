"""The example's chat page, in Chromium."""

import asyncio
import base64
import re
import runpy
import shutil
import subprocess
import sys
import threading
from contextlib import ExitStack
from itertools import count

import pytest
from browsing import PATIENCE_MS, chromium
from playwright.sync_api import expect
from serving import Api, in_thread, until
from support import PNG, ROOT

from toolbound import Caller, Context, tool
from toolbound.testing import FakeClaude, HttpError, Reply, call

EXAMPLE = ROOT / "examples" / "chat"
PHONE = {"width": 360, "height": 640}
API_FAILED = "Something went wrong on our side"
NAMES = (f"customer-{number}" for number in count())


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A copy of the example, so that two test processes do not build into one folder."""
    folder = tmp_path_factory.mktemp("example") / "chat"
    shutil.copytree(EXAMPLE, folder, ignore=shutil.ignore_patterns("node_modules", "dist", "chat.db*"))
    (folder / "node_modules").symlink_to(EXAMPLE / "node_modules")
    subprocess.run(["npm", "run", "build"], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def authenticate(token):
    if token == "staff":
        return Caller("staff", ["runs:approve"])
    return Caller(token, [] if token.endswith("-guest") else ["runs:confirm"]) if token.startswith("customer") else None


class Site(ExitStack):
    """The example's app. Its model takes the steps in `script` first, and then those of the example's own script."""

    def __init__(self, folder):
        super().__init__()
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(folder)
            example = runpy.run_path(str(folder / "server.py"))
        self.paid, self._scripted, self.script = example["PAID"], sys.modules.pop("scripted").reply, []
        self.bank_is_open = threading.Event()

        @tool(approval=True, timeout=600)
        async def cancel_order(ctx: Context, order: int) -> dict:
            """Cancel an order, as slowly as a test likes. For order 0 the bank never says how it went."""
            await asyncio.to_thread(self.bank_is_open.wait)
            if order == 0:
                raise TimeoutError
            return {"cancelled": order}

        example["make_app"].__globals__["cancel_order"] = cancel_order
        self.fake = self.enter_context(FakeClaude(then=self._reply))
        app = example["make_app"](self.fake.async_client(max_retries=0), str(folder / "runs.db"), authenticate)
        self.url = self.enter_context(in_thread(app))
        self.staff = self.enter_context(Api(f"{self.url}/assistant", "staff"))

    def _reply(self, request):
        step = self.script.pop(0) if self.script else self._scripted
        return step(request) if callable(step) else step


@pytest.fixture(scope="module")
def site(built):
    with Site(built) as site:
        yield site
        assert site.fake.rejections == []


class Tab:
    def __init__(self, browser, **options):
        options = {"viewport": PHONE, "locale": "en-US", "timezone_id": "Asia/Shanghai"} | options
        self.page = page = browser.new_context(**options).new_page()
        self.errors, self.requests = [], []
        page.set_default_timeout(PATIENCE_MS)
        page.on("pageerror", lambda error: self.errors.append(error))
        page.on("request", lambda request: self.requests.append(request.url.partition("/v1")[2]))
        self.turns, self.calls, self.log = page.locator("article"), page.locator(".call"), page.get_by_role("log")

    def button(self, name, within=None):
        return (within or self.page).get_by_role("button", name=name, exact=True)

    def type(self, text):
        self.page.locator("textarea").fill(text)
        self.page.locator("form .primary").click()

    def say(self, text, answer):
        """Returns the new turn, once it shows the answer and has come to rest."""
        self.type(text)
        expect(self.turns.last.locator(".user")).to_contain_text(text)
        turn = self.turns.nth(self.turns.count() - 1)
        self.rests_with(turn, answer)
        return turn

    def rests_with(self, turn, text):
        expect(turn.and_(self.page.locator("[aria-busy=false]"))).to_contain_text(text)

    def close(self):
        self.page.context.close()
        assert self.errors == []


class Customer(Tab):
    """A new customer of the shared site."""

    def __init__(self, browser, site, name, **options):
        super().__init__(browser, **options)
        self.site, self.name, self.go = site, name, threading.Event()
        self.api = Api(f"{site.url}/assistant", name)

    def open(self):
        self.page.goto(f"{self.site.url}/#token={self.name}")
        return self

    def hang(self, then="Here I am."):
        """The model's next reply waits for `go`. Returns an event that is set once it has been asked."""
        asked = threading.Event()
        self.site.script.append(lambda request: asked.set() or (self.go.wait() and then))
        return asked

    def said_elsewhere(self, text):
        return self.api.rest(self.api.start(text, conversation="support"))

    def runs(self):
        return self.api.get("/v1/conversations/support").json()["runs"]

    def endings(self):
        return [run["reason"] or run["status"] for run in self.runs()]

    def refunded(self):
        return 189 - self.site.paid.get(self.name, {7: 189})[7]

    def close(self):
        self.go.set()
        self.api.close()
        super().close()


@pytest.fixture
def visit(browser, site):
    site.script.clear()
    site.bank_is_open.set()
    with ExitStack() as tabs:
        tabs.callback(site.bank_is_open.set)

        def visit(name=None, **options):
            tabs.callback((customer := Customer(browser, site, name or next(NAMES), **options)).close)
            return customer

        yield visit


@pytest.fixture
def ann(visit):
    return visit().open()


def refunds(*amounts):
    return [call("refund", order=7, amount=amount) for amount in amounts]


def test_the_example_runs_as_its_docstring_says(built, browser, tmp_path):
    command = [sys.executable, built / "server.py", "--port", "0"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server, ExitStack() as stack:
        stack.callback(server.kill)
        stack.callback((tab := Tab(browser)).close)
        customers, staffs = server.stdout.readline().split(), server.stdout.readline().split()
        page = tab.page
        page.goto(customers[1])
        tab.button("Where is order 7?").click()
        tab.rests_with(tab.turns, "Order 7 has reached Wuhan")

        first = tab.say("Cancel order 7", "Shall we go ahead?")
        picture = {"name": "a.png", "mimeType": "image/png", "buffer": base64.b64decode(PNG)}
        page.locator("[type=file]").set_input_files(picture)
        expect(page.locator("form")).to_contain_text("a.png")
        tab.say("<b>What</b> is my time zone?", "Your time zone is Asia/Shanghai.")
        tab.button("Confirm").click()
        tab.rests_with(first, "Order 7 is cancelled.")

        last = tab.say("Cancel order 8", "Shall we go ahead?")
        tab.button("No, thanks").click()
        tab.rests_with(last, "That has not been done.")
        expect(last).to_contain_text("Declined. Nothing was changed.")
        expect(page.locator("[aria-busy=true]")).to_have_count(0)
        shown = tab.log.inner_text()
        page.reload()
        expect(tab.log).to_have_text(shown, use_inner_text=True)
        assert (page.locator("img").count(), page.locator("b").count()) == (1, 0)

        assert page.request.get(staffs[1]).ok
        with Api(staffs[1], staffs[-1]) as staff:
            assert len(staff.get("/v1/runs").json()["runs"]) == 4


def test_a_reply_goes_on_after_a_reload(ann):
    ann.site.script.append(["One moment.", call("track_order", order=7)])
    ann.hang()
    ann.type("Where is it?")
    expect(ann.calls).to_contain_text("Done")
    ann.page.reload()
    expect(ann.button("Stop")).to_be_visible()
    ann.go.set()
    ann.rests_with(ann.turns, "Here I am.")
    expect(ann.turns.locator(".text")).to_have_text(["Where is it?", "One moment.", "Here I am."])


def test_the_browser_answers_a_call_that_began_to_wait_while_no_page_was_open(visit):
    ann = visit()
    assert ann.said_elsewhere("What time is it?")["status"] == "waiting"
    ann.open().rests_with(ann.turns, "Asia/Shanghai")


def test_what_is_confirmed_is_what_will_run_and_cannot_be_disguised(visit):
    ann, values = visit(), {"to\u200b": "1\u202e00\U000e0041", "amount": 1.005}
    asked = {"type": "tool-pay", "toolCallId": "a", "state": "approval-requested", "approval": {"id": "a:1"}}
    filled_in = asked | {"toolCallId": "b", "approval": {"id": "b:1", "descriptor": {"arguments": values}}}
    parts = [asked | {"input": values}, filled_in | {"input": {}}]
    reply = {"id": "r", "role": "assistant", "parts": parts, "metadata": {"status": "waiting", "pending": []}}
    page = {"messages": [{"id": "r.prompt", "role": "user", "parts": []}, reply], "next": None}
    ann.page.route("**/messages", lambda route: route.fulfill(json=page))
    expect(ann.open().calls.locator("dl")).to_have_text([r"to\u{200b}1\u{202e}00\u{e0041}Amount¥1.005"] * 2)


def test_stop_stops_its_own_reply_and_the_other_refund_still_waits(ann):
    first = ann.say("Refund 10 for order 7", "Shall we go ahead?")
    second = ann.say("Refund 20 for order 7", "Shall we go ahead?")
    asked = ann.hang()
    ann.button("Confirm", first).click()
    expect(first.locator(".call")).to_contain_text("Done")
    until(asked.is_set)
    ann.button("Stop").click()
    ann.rests_with(first, "This reply was stopped.")
    expect(first.locator(".call")).to_contain_text("Done")
    assert (sorted(ann.endings()), ann.refunded()) == (["cancelled", "waiting"], 10)
    ann.button("Confirm", second).click()
    ann.rests_with(second, "¥20 is on its way")
    assert ann.refunded() == 30


def test_a_stop_that_did_not_arrive_says_so(ann):
    asked = ann.hang()
    ann.type("Hello")
    until(asked.is_set)
    ann.page.route("**/cancel", lambda route: route.abort(), times=1)
    ann.button("Stop").click()
    expect(ann.turns).to_contain_text("We could not stop it.")
    ann.button("Stop").click()
    ann.rests_with(ann.turns, "This reply was stopped.")
    expect(ann.page.get_by_role("alert")).to_have_count(0)


def test_the_first_of_two_calls_is_made_as_soon_as_it_is_confirmed(ann):
    ann.site.script.append(refunds(10, 20))
    turn = ann.say("Both, please", "Shall we go ahead?")
    ann.button("Confirm", ann.calls.first).click()
    expect(ann.calls.locator(".stage")).to_have_text(["Done", "Shall we go ahead?"])
    assert ann.refunded() == 10
    ann.button("No, thanks").click()
    ann.rests_with(turn, "That has not been done.")
    assert ann.refunded() == 10


def test_the_second_of_two_calls_is_stored_as_soon_as_it_is_confirmed(ann):
    ann.site.script.append(refunds(10, 20))
    turn = ann.say("Both, please", "Shall we go ahead?")
    ann.button("Confirm", ann.calls.last).click()
    expect(ann.calls.last).to_contain_text("Confirmed. It will go ahead after")
    ann.page.reload()
    expect(ann.calls.last).to_contain_text("Confirmed. It will go ahead after")
    assert ann.refunded() == 0
    ann.button("Confirm").click()
    ann.rests_with(turn, "on its way")
    assert ann.refunded() == 30


@pytest.mark.parametrize("reloads", [False, True])
@pytest.mark.parametrize(("answer", "stage", "refunded"), [("Confirm", "Done", 20), ("No, thanks", "Declined.", 0)])
def test_a_call_can_be_answered_while_the_one_before_it_runs(ann, reloads, answer, stage, refunded):
    ann.site.bank_is_open.clear()
    ann.site.script += [[call("cancel_order", order=9), *refunds(20)], "That is all."]
    turn = ann.say("Both, please", "Shall we go ahead?")
    ann.button("Confirm", ann.calls.first).click()
    expect(ann.calls.first).to_contain_text("In progress…")
    if reloads:
        ann.page.reload()
    ann.button(answer, ann.calls.last).click()
    expect(ann.calls.last).to_contain_text(re.compile("In progress|We have your answer|Declined"))
    assert (ann.endings(), ann.runs()[0]["pending"]) == (["running"], [])
    ann.site.bank_is_open.set()
    ann.rests_with(turn, "That is all.")
    expect(ann.calls.locator(".stage")).to_contain_text(["Done", stage])
    assert ann.refunded() == refunded


def test_a_tab_that_declines_too_late_does_not_say_that_nothing_was_changed(visit):
    ann = visit()
    ann.site.bank_is_open.clear()
    run = ann.said_elsewhere("Cancel order 9")
    ann.page.route("**/events?*", lambda route: route.abort())
    ann.open().rests_with(ann.turns, "Shall we go ahead?")
    ann.api.decide(run["id"], run["pending"][0]["id"])
    ann.button("No, thanks").click()
    expect(ann.calls).to_contain_text("We have your answer.")
    ann.site.bank_is_open.set()
    ann.rests_with(ann.turns, "Order 9 is cancelled.")
    expect(ann.calls.locator(".stage")).to_have_text("Done")


def test_an_answer_that_waited_behind_news_of_its_call_shows_that_news(visit):
    ann, held = visit(), []
    run = ann.said_elsewhere("Refund 10 for order 7")
    ann.page.route("**/messages/*", lambda route: held.append(route), times=1)
    ann.open().button("Confirm").wait_for()
    (reading,) = until(lambda: ann.page.evaluate("true") and held)
    ann.button("Confirm").click()
    ann.site.staff.decide(run["id"], run["pending"][0]["id"], approve=False)
    ann.api.rest(run["id"])
    reading.continue_()
    ann.rests_with(ann.turns, "Declined. Nothing was changed.")
    assert ann.refunded() == 0


def test_the_second_half_of_a_double_click_does_not_press_what_has_appeared(ann):
    turn = ann.say("Refund 10 for order 7", "Shall we go ahead?")
    ann.hang()
    ann.button("Confirm").click()
    ann.button("Stop").dispatch_event("click", {"detail": 2})
    ann.go.set()
    ann.rests_with(turn, "Here I am.")
    assert not any(path.endswith("/cancel") for path in ann.requests)


def test_an_answer_given_offline_is_shown_as_unsent_and_is_never_sent_later(ann):
    ann.site.script.append(refunds(10, 20))
    turn = ann.say("Both, please", "Shall we go ahead?")
    ann.page.context.set_offline(True)
    expect(ann.page.locator(".banner")).to_have_text("Connection lost. Reconnecting…")
    ann.button("Confirm", ann.calls.first).click()
    expect(ann.calls.first).to_contain_text("Your answer may not have reached us. Please check your connection.")
    ann.page.context.set_offline(False)
    expect(ann.page.locator(".banner")).to_have_count(0)
    ann.button("No, thanks", ann.calls.last).click()
    expect(ann.calls.last).to_contain_text("Declined")
    ann.rests_with(turn, "Shall we go ahead?")
    assert (ann.refunded(), len(ann.runs()[0]["pending"])) == (0, 1)
    ann.button("Confirm").click()
    expect(ann.calls.first).to_contain_text("Done")
    ann.rests_with(turn, "That has not been done.")
    assert ann.refunded() == 10


def test_an_answer_is_shown_as_on_its_way_until_the_service_has_it(ann):
    turn, held = ann.say("Refund 10 for order 7", "Shall we go ahead?"), []
    ann.page.route("**/v1/chat", lambda route: held.append(route), times=1)
    with ann.page.expect_request("**/v1/chat"):
        ann.button("Confirm").click()
    expect(ann.calls).to_contain_text("Sending your answer…")
    until(lambda: ann.page.evaluate("true") and held)[0].continue_()
    ann.rests_with(turn, "¥10 is on its way")


@pytest.mark.parametrize("reloads", [False, True])
def test_a_failure_of_the_api_is_shown_on_its_own_reply_and_retry_continues_that_one(ann, reloads):
    first = ann.say("Refund 10 for order 7", "Shall we go ahead?")
    second = ann.say("Where is order 7?", "Wuhan")
    ann.site.script.append(HttpError(500))
    ann.button("Confirm").click()
    ann.rests_with(first, API_FAILED)
    if reloads:
        ann.page.reload()
        ann.rests_with(first, API_FAILED)
    expect(second).not_to_contain_text(API_FAILED)
    ann.site.script.append("Refunded at last.")
    ann.button("Try again").click()
    ann.rests_with(first, "Refunded at last.")
    expect(ann.log).not_to_contain_text(API_FAILED)
    expect(second.locator(".text")).to_have_text(["Where is order 7?", re.compile("Wuhan")])
    assert (ann.endings(), ann.refunded()) == (["answered"] * 2, 10)


def test_a_message_that_failed_to_send_says_so_until_it_is_sent(ann):
    ann.page.route("**/v1/chat", lambda route: route.abort(), times=1)
    ann.say("Where is order 7?", "Not sent. Please check your connection.")
    ann.say("Where is order 8?", "Order 8 has reached")
    expect(ann.page.locator(".unsent")).to_have_text("Where is order 7?")
    ann.button("Try again").click()
    ann.rests_with(ann.turns.last, "Order 7 has reached")
    expect(ann.page.locator(".unsent, [role=alert]")).to_have_count(0)
    assert (ann.turns.count(), ann.endings()) == (2, ["answered"] * 2)


def test_a_message_whose_response_was_lost_is_shown_once_as_sent(ann):
    ann.page.route("**/v1/chat", lambda route: route.fetch() and route.abort(), times=1)
    ann.type("Where is order 7?")
    expect(ann.turns).to_have_text([re.compile("Wuhan")])
    expect(ann.page.get_by_role("alert")).to_have_count(0)


def test_a_reply_that_cannot_be_read_is_said_to_be_behind_and_is_read_again(ann):
    turn = ann.say("Refund 10 for order 7", "Shall we go ahead?")
    (run,) = ann.runs()
    ann.page.route("**/messages/*", lambda route: route.fulfill(status=503))
    ann.site.staff.decide(run["id"], run["pending"][0]["id"], approve=False)
    expect(ann.page.get_by_role("alert")).to_have_text("Connection lost. Reconnecting…")
    ann.page.unroute("**/messages/*")
    ann.rests_with(turn, "Declined.")
    expect(ann.page.get_by_role("alert")).to_have_count(0)


def test_stop_can_get_through_however_many_messages_queue(ann):
    asked = ann.hang()
    ann.type("One")
    # Messages that are sent together can arrive in any order, and the first must be the one that hangs.
    until(asked.is_set)
    ann.type("Two")
    ann.type("Three")
    ann.page.locator("textarea").fill("Four")
    expect(ann.button("Send")).to_be_disabled()
    ann.button("Stop", ann.turns.first).click()
    ann.rests_with(ann.turns.first, "This reply was stopped.")
    expect(ann.page.locator("[aria-busy=true]")).to_have_count(0)
    expect(ann.button("Send")).to_be_enabled()


def test_the_page_follows_new_text_unless_the_customer_has_scrolled_up(ann):
    def lines(name):
        return "\n".join(f"{name} {number}" for number in range(40))

    def is_at_the_end():
        return ann.page.locator("main").evaluate("log => Math.abs(log.scrollTop) < 2 && log.scrollHeight > 640")

    ann.site.script.append(lines("first"))
    ann.say("One", "first 39")
    ann.hang(lines("second"))
    ann.type("Two")
    expect(ann.button("Stop")).to_be_in_viewport()
    start = ann.turns.first.locator(".user")
    expect(start).not_to_be_in_viewport()
    start.scroll_into_view_if_needed()
    expect(start).to_be_in_viewport()
    ann.go.set()
    ann.rests_with(ann.turns.last, "second 39")
    expect(start).to_be_in_viewport()
    expect(ann.say("Three", "I can track").locator(".assistant")).to_be_in_viewport(ratio=1)
    assert is_at_the_end()
    ann.page.reload()
    expect(ann.turns.nth(2)).to_be_in_viewport(ratio=1)


@pytest.mark.parametrize(("is_error", "stage"), [(False, "Done"), (True, "This did not go through.")])
def test_a_large_refund_waits_for_the_customer_and_then_for_the_staff(ann, is_error, stage):
    turn = ann.say("Refund ¥600 for order 8", "Shall we go ahead?")
    expect(ann.calls.locator("dd")).to_have_text(["8", "¥600.00"])
    ann.button("Confirm").click()
    ann.rests_with(turn, "Waiting for our staff.")
    ann.say("Where is order 7?", "Wuhan")
    (run,) = (run for run in ann.runs() if run["pending"])
    result = {"call_id": run["pending"][0]["id"], "result": "R-1", "is_error": is_error}
    assert ann.api.post(f"/v1/runs/{run['id']}/results", json=result).status_code == 403
    assert ann.site.staff.post(f"/v1/runs/{run['id']}/results", json=result).status_code == 200
    ann.rests_with(turn, "has not been done" if is_error else "Our staff have refunded ¥600.")
    expect(turn.locator(".stage")).to_have_text(stage)


def test_a_result_from_the_staff_that_is_out_of_view_is_pointed_to_until_it_is_seen(ann):
    turn = ann.say("Refund ¥600 for order 8", "Shall we go ahead?")
    ann.button("Confirm").click()
    ann.rests_with(turn, "Waiting for our staff.")
    (run,) = ann.runs()
    ann.site.script.append("Line\n" * 40 + "The end")
    ann.say("Tell me more", "The end")
    expect(ann.page.locator(".banner")).to_have_count(0)
    ann.site.staff.post(f"/v1/runs/{run['id']}/results", json={"call_id": run["pending"][0]["id"], "result": "R-1"})
    ann.rests_with(turn, "Our staff have refunded")
    expect(turn.locator(".stage")).not_to_be_in_viewport()
    ann.button("There is news about your request. Show it").click()
    expect(turn.locator(".stage")).to_be_in_viewport()
    expect(ann.page.locator(".banner")).to_have_count(0)


def test_a_write_of_unknown_outcome_is_not_called_failed_and_is_updated_when_settled(ann):
    turn = ann.say("Refund ¥600 for order 8", "Shall we go ahead?")
    ann.button("Confirm").click()
    ann.rests_with(turn, "Waiting for our staff.")
    (run,) = ann.runs()
    ann.site.staff.post(f"/v1/runs/{run['id']}/cancel")
    ann.rests_with(turn, "We are not sure that this went through.")
    ann.site.staff.post(
        f"/v1/runs/{run['id']}/settlements", json={"call_id": run["pending"][0]["id"], "happened": True}
    )
    expect(turn.locator(".stage")).to_have_text("Done")


def test_the_scripted_model_does_not_deny_a_write_of_unknown_outcome(ann):
    turn = ann.say("Cancel order 0", "Shall we go ahead?")
    ann.button("Confirm").click()
    ann.rests_with(turn, "I cannot tell yet")
    expect(ann.calls).to_contain_text("We are not sure that this went through.")


def test_a_call_that_only_an_operator_may_approve_says_whom_it_waits_for(visit):
    guest = visit(f"{next(NAMES)}-guest").open()
    turn = guest.say("Refund 10 for order 7", "Waiting for our staff.")
    expect(turn.get_by_role("button")).to_have_count(0)
    (run,) = guest.runs()
    guest.site.staff.decide(run["id"], run["pending"][0]["id"], approve=False)
    guest.rests_with(turn, "Not done. Nothing was changed.")


def test_a_model_that_hangs_is_shown_at_work_and_then_as_slow(visit):
    ann = visit()
    ann.page.clock.install()
    ann.open().hang()
    ann.type("Hello")
    status = ann.turns.get_by_role("status")
    expect(status).to_have_text(re.compile("Working on it|longer than usual"))
    until(lambda: ann.page.clock.fast_forward(20_000) or "longer than usual" in status.inner_text())
    ann.go.set()
    ann.rests_with(ann.turns, "Here I am.")
    expect(status).to_have_count(0)


def test_a_reply_that_stops_says_why(ann):
    ann.site.script += [Reply(stop_reason="refusal"), Reply("Once upon", stop_reason="model_context_window_exceeded")]
    ann.say("Pick a lock", "Sorry, we cannot help with that here.")
    ann.say("Tell a story", "This reply was cut short.")
    ann.page.reload()
    expect(ann.page.locator(".ending")).to_have_count(2)


def test_a_refused_request_is_explained_in_the_customers_words(ann):
    ann.page.locator("[type=file]").set_input_files({"name": "a.zip", "mimeType": "application/zip", "buffer": b"PK"})
    expect(ann.page.locator("form")).to_contain_text("a.zip")
    turn = ann.say("See this", "Not sent. We can read text, PDFs, and JPEG")
    expect(turn.get_by_role("button")).to_have_text(["Remove"])
    ann.button("Remove").click()
    for status, words in {413: "It is too large.", 429: "We are very busy.", 503: "try again in a moment."}.items():
        refusal = {"status": status, "json": {"detail": "For developers."}}
        ann.page.route("**/v1/chat", lambda route, _, refusal=refusal: route.fulfill(**refusal), times=1)
        expect(ann.say(f"Hello {status}", words)).not_to_contain_text(re.compile("[{]|developers"))
    assert ann.turns.count() == 3


def test_a_large_photograph_is_made_smaller_before_it_is_sent(ann):
    draw = """() => {
        const canvas = Object.assign(document.createElement("canvas"), { width: 4000, height: 3000 });
        return canvas.getContext("2d") && canvas.toDataURL().split(",")[1];
    }"""
    photo = {"name": "a.png", "mimeType": "image/png", "buffer": base64.b64decode(ann.page.evaluate(draw))}
    ann.page.locator("[type=file]").set_input_files(photo)
    expect(ann.page.locator("form")).to_contain_text("a.png")
    ann.say("It leaks", "I can track")
    ann.page.reload()
    expect(ann.page.locator("img")).to_have_js_property("naturalWidth", 1600)
    expect(ann.page.locator("img")).to_have_js_property("naturalHeight", 1200)


def test_a_customer_who_is_signed_out_is_told_so_and_a_new_link_signs_them_in(visit):
    ann = visit("stranger").open()
    expect(ann.page.get_by_role("alert")).to_have_text("You are signed out. Please sign in again.")
    ann.name = next(NAMES)
    expect(ann.open().log).to_contain_text("How can we help?")


def test_a_long_chat_keeps_its_start_and_shows_what_waits_there(visit):
    ann = visit()
    for text in ["The start", "Refund 10 for order 7", *(f"Hello {number}" for number in range(51))]:
        ann.said_elsewhere(text)
    ann.open().button("A request is waiting for your answer ↑").click()
    expect(ann.button("Confirm")).to_be_in_viewport()
    expect(ann.turns).to_have_count(51)
    ann.site.script.append("Refunded.")
    ann.button("Confirm").click()
    ann.rests_with(ann.turns.first, "Refunded.")
    expect(ann.page.locator(".banner")).to_have_count(0)
    ann.button("Show earlier messages").click()
    expect(ann.turns).to_have_count(53)
    assert ann.page.locator(".user").all_inner_texts()[:4] == [
        "The start",
        "Refund 10 for order 7",
        "Hello 0",
        "Hello 1",
    ]
    expect(ann.button("Show earlier messages")).to_have_count(0)


def test_nothing_is_downloaded_while_a_call_waits_and_a_late_decision_fetches_one_reply(visit):
    ann = visit()
    run = ann.said_elsewhere("Refund 10 for order 7")
    ann.said_elsewhere("Hello")
    ann.page.clock.install()
    with ann.page.expect_response(f"**/messages/{run['id']}"):
        ann.open()
    ann.rests_with(ann.turns.first, "Shall we go ahead?")
    ann.requests.clear()
    ann.page.clock.run_for(60_000)
    assert ann.requests == []
    ann.site.staff.decide(run["id"], run["pending"][0]["id"], input={"order": 7, "amount": 5})
    ann.rests_with(ann.turns.first, "on its way")
    expect(ann.calls.locator("dd")).to_have_text(["7", "¥5.00"])
    assert set(ann.requests) <= {f"/chat/support/messages/{run['id']}", "/chat"}


def test_the_page_learns_what_happened_elsewhere_also_while_it_was_offline(ann):
    turn = ann.say("Refund 10 for order 7", "Shall we go ahead?")
    run = ann.runs()[0]
    ann.said_elsewhere("Where is order 8?")
    ann.rests_with(ann.turns.nth(1), "Order 8 has reached")
    ann.page.context.set_offline(True)
    expect(ann.page.get_by_role("alert")).to_contain_text("Connection lost")
    ann.api.decide(run["id"], run["pending"][0]["id"])
    ann.api.rest(run["id"])
    ann.said_elsewhere("Where is order 9?")
    ann.page.context.set_offline(False)
    ann.rests_with(turn, "¥10 is on its way")
    ann.rests_with(ann.turns.nth(2), "Order 9 has reached")
    assert ann.turns.count() == 3


def test_a_chinese_customer_reads_no_english_and_the_page_fits_a_phone(visit):
    ann = visit(locale="zh-CN").open()
    ann.button("订单 8 退款 ¥600").click()
    ann.button("确认").click()
    ann.rests_with(ann.turns, "等待人工客服处理")
    ann.say("取消订单 9", "确认办理吗？")
    ann.say("订单 7 到哪了？", "已到武汉")
    ann.button("确认").click()
    ann.rests_with(ann.turns.nth(1), "订单 9 已取消。")
    ann.site.script.append(HttpError(500))
    ann.say("长" * 40 + "0" * 200, "我们这边出了点问题")
    assert re.findall("[A-Za-z]+", ann.page.locator("body").inner_text()) == ["English"]
    assert ann.page.locator("main").evaluate("log => log.scrollWidth") <= PHONE["width"]

    # Enter picks the characters of an input method.
    ann.page.locator("textarea").fill("tui")
    ann.page.locator("textarea").dispatch_event("keydown", {"key": "Enter", "isComposing": True})
    ann.button("English").click()
    expect(ann.calls.first).to_contain_text("Waiting for our staff.")
    assert (ann.turns.count(), ann.page.locator("textarea").input_value()) == (4, "tui")
    ann.page.reload()
    expect(ann.calls.first).to_contain_text("Waiting for our staff.")
    expect(ann.page.locator("html")).to_have_attribute("lang", "en")


def test_both_languages_have_the_same_words(built):
    script = """
        const { LANGUAGES } = await import("./words.js");
        const keys = (words) => typeof words === "object" && Object.keys(words).map((key) => [key, keys(words[key])]);
        for (const words of Object.values(LANGUAGES)) console.log(JSON.stringify(keys(words)));
    """
    english, chinese = subprocess.check_output(["node", "--input-type=module", "-e", script], cwd=built).splitlines()
    assert english == chinese
