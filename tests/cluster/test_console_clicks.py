"""A click in the console acts only on what the operator was looking at."""

import json
import time

import pytest
from browsing import EVIL, OVERLOADED
from playwright.sync_api import expect
from support import use

from toolbound import Limits

BIG = 1234567890123456789


def boxes(console):
    return [card.bounding_box() for card in console.cards.all()]


@pytest.mark.parametrize("width", [820, 1400])
def test_a_double_click_decides_one_call_and_its_card_stays_in_place(shop, visit, width):
    run_id = shop.refunds("Refund both.", 5, 9000)
    console = visit(viewport={"width": width, "height": 1200})
    expect(console.cards).to_have_count(2)
    place, before = console.middle_of(console.button("Approve").first), boxes(console)
    console.page.mouse.dblclick(*place)
    expect(console.cards.first.get_by_role("status")).to_have_text("Approved by you · Done")
    # However slow the second click is, and whatever the page has fetched by then.
    console.wait_for_refresh()
    console.page.mouse.click(*place)
    console.wait_for_refresh()
    assert boxes(console) == before
    assert [json.loads(body) for body in console.posts] == [{"call_id": "r5", "hold": 1, "approve": True}]
    assert ([call["id"] for call in shop.once(run_id, "waiting")["pending"]], shop.made) == (["r9000"], [(7, 5)])


@pytest.mark.parametrize("page", ["inbox", "run"])
def test_a_colleagues_decision_slides_nothing_under_the_pointer(shop, visit, page):
    run_id = shop.refunds("Refund both.", 5, 9000)
    console = visit(f"/runs/{run_id}" if page == "run" else "")
    expect(console.cards).to_have_count(2)
    place, before = console.middle_of(console.button("Approve").first), boxes(console)
    shop.colleague(run_id, "approvals", call_id="r5", approve=False)
    expect(console.cards.first.get_by_role("status")).to_have_text("Denied by colleague")
    console.page.mouse.click(*place)
    console.wait_for_refresh()
    assert (boxes(console), console.posts, shop.made) == (before, [], [])


def test_a_card_shows_the_input_that_a_colleague_approved_and_not_an_unsent_edit(shop, visit):
    run_id = shop.refunds("Refund.", 500)
    console = visit()
    console.button("Edit").click()
    console.page.get_by_label("Input as JSON").fill('{"order_id": 7, "amount": 1}')
    shop.colleague(run_id, "approvals", call_id="r500", approve=True, input={"order_id": 7, "amount": 300})
    expect(console.cards.get_by_role("status")).to_have_text("Edited and approved by colleague · Done")
    expect(console.cards.locator("dd")).to_have_text(["7", "300"])


def test_a_sub_agents_call_is_decided_through_its_parents_run(shop, visit):
    run_id = shop.run("Refund.", use("c", "clerk", prompt="Do it."), use("r", "refund", order_id=BIG, amount=5))
    console = visit(f"/runs/{run_id}")
    console.button("Approve").click()
    expect(console.page.locator(".step", has_text=f"refunded {BIG}").locator(".title")).to_have_text(
        "clerk › refundDone"
    )
    assert shop.made == [(BIG, 5)]


def test_a_new_card_goes_below_the_others(shop, visit):
    shop.refunds("The first.", 5)
    console = visit()
    expect(console.cards).to_have_count(1)
    before = boxes(console)
    shop.refunds("The second.", 9000)
    expect(console.cards).to_contain_text(["The first.", "The second."])
    assert boxes(console)[:1] == before
    expect(console.page).to_have_title("(2) Inbox · toolbound")


def test_a_button_that_has_just_moved_takes_no_click(shop, visit):
    shop.refunds("Refund both.", 5, 9000)
    console = visit()
    console.button("Deny").first.click()
    expect(console.cards.first.get_by_role("status")).to_have_text("Denied by you")
    place = console.middle_of(console.button("Approve"))
    top = boxes(console)[0]["y"] - boxes(console)[1]["y"]
    console.page.clock.install()
    console.page.clock.pause_at(time.time() + 3600)
    console.button("Clear finished").click()
    console.page.mouse.click(place[0], place[1] + top)
    console.page.clock.run_for(1000)
    assert len(console.posts) == 1
    console.page.mouse.click(place[0], place[1] + top)
    console.page.clock.resume()
    expect(console.cards.get_by_role("status")).to_contain_text("Approved by you")


def test_enter_pressed_twice_decides_one_call(shop, visit):
    shop.refunds("Refund both.", 5, 9000)
    console = visit()
    console.cards.first.get_by_role("textbox").press("Enter")
    console.button("Approve").first.press("Enter")
    console.page.keyboard.press("Enter")
    expect(console.cards.first).to_be_focused()
    console.page.keyboard.press("Enter")
    console.wait_for_refresh()
    assert len(console.posts) == 1


def test_on_a_slow_link_the_last_runs_buttons_are_gone_at_once(shop, visit):
    first, second = shop.refunds("Run A.", 5), shop.refunds("Run B.", 9000)
    console, held = visit(f"/runs/{first}"), []
    place = console.middle_of(console.button("Approve"))
    console.page.route(f"**/v1/runs/{second}", lambda route: held.append(route))
    console.page.locator(".row", has_text="Run B.").click()
    expect(console.page.locator(".run")).to_contain_text("Loading…")
    console.page.mouse.click(*place)
    assert (console.cards.count(), "Run A." in console.page.locator(".run").inner_text()) == (0, False)
    console.page.unroute_all()
    console.button("Approve").click()
    shop.once(second, "answered")
    assert (shop.made, shop.get(first)["status"], len(console.posts)) == ([(7, 9000)], "waiting", 1)


def test_a_late_answer_about_another_run_is_not_shown(shop, visit):
    first, second = shop.refunds("Run A.", 5), shop.refunds("Run B.", 9000)
    console, held = visit("/runs"), []
    console.page.route(f"**/v1/runs/{first}/steps", lambda route: held.append(route))
    with console.page.expect_request(f"**/v1/runs/{first}/steps"):
        console.go(f"/runs/{first}")
    console.go(f"/runs/{second}")
    expect(console.cards).to_contain_text(["9000"])
    held[0].continue_()
    console.wait_for_refresh()
    expect(console.cards).to_contain_text(["9000"])
    assert (console.cards.count(), "Run A." in console.page.locator(".run").inner_text()) == (1, False)


def test_a_long_id_is_shown_and_edited_with_all_its_digits(shop, visit):
    run_id = shop.run("Refund.", use("r", "refund", order_id=BIG, amount=500, card="6222-1111"))
    console = visit(f"/runs/{run_id}")
    given = [str(BIG), "500", '"***"']
    expect(console.cards.locator("dd")).to_have_text([*given, '""', *given])
    console.button("Edit").click()
    editor = console.page.get_by_label("Input as JSON")
    editor.fill(editor.input_value().replace("500", "300"))
    console.button("Approve as edited").click()
    shop.once(run_id, "answered")
    assert shop.made == [(BIG, 300, "6222-1111")]
    expect(console.page.locator(".step", has_text="Edited to")).to_contain_text(f"order_id{BIG}amount300")
    assert "6222-" not in console.page.content() and "6800" not in console.page.locator(".timeline").inner_text()


def test_a_bad_edit_is_explained_and_kept(shop, visit):
    run_id = shop.refunds("Refund.", 5)
    console = visit()
    console.button("Edit").click()
    editor = console.page.get_by_label("Input as JSON")
    for text, problem in [("{", "a JSON object"), ("[1]", "a JSON object"), ('{"order_id": 7}', "amount")]:
        editor.fill(text)
        console.button("Approve as edited").click()
        expect(console.cards.get_by_role("alert")).to_contain_text(problem)
        expect(editor).to_have_value(text)
    editor.fill(f'{{"order_id": {BIG + 2}, "amount": 4}}')
    console.button("Approve as edited").click()
    shop.once(run_id, "answered")
    assert shop.made == [(BIG + 2, 4)]


def test_an_approval_is_refused_if_the_call_now_waits_for_a_graver_reason(shop, visit):
    def one_hold_earlier(route):
        sent = route.request.post_data_json
        route.continue_(post_data=json.dumps(sent | {"hold": sent["hold"] - 1}))

    shop.unknown_payment("Pay.", 1, conversation="c")
    run_id = shop.run("Again.", use("p", "pay", amount=2), conversation="c")
    console = visit(f"/runs/{run_id}")
    # The body is changed on its way, as if the card had been drawn before the doubt arose.
    console.page.route("**/approvals", one_hold_earlier)
    console.button("Approve anyway").click()
    expect(console.cards.get_by_role("alert")).to_contain_text("This has changed since you saw it.")
    assert shop.made == []


def test_an_operator_denies_answers_settles_resumes_and_cancels(shop, visit):
    runs = [
        shop.refunds("To deny.", 5),
        shop.run("To answer.", use("q", "ask", question="Which?")),
        shop.run("To fail.", use("q", "ask", question="Which?")),
        shop.unknown_payment("To settle.", 1),
        shop.run("To resume.", *OVERLOADED),
        shop.run("To cancel.", *OVERLOADED),
    ]
    console = visit()
    for prompt, text, name, verdict in [
        ("To deny.", "超出预算", "Deny", "Denied by you"),
        ("To answer.", f"Order {BIG}", "Send result", "Answered by you"),
        ("To fail.", "Nobody knows.", "Report failure", "Reported as failed by you"),
        ("To settle.", "On the statement.", "It took effect", "Settled by you: it took effect"),
        ("To resume.", None, "Resume", "Resumed · Answered"),
    ]:
        if text:
            console.card(prompt).get_by_role("textbox").fill(text)
        console.button(name, console.card(prompt)).click()
        expect(console.card(prompt).get_by_role("status")).to_have_text(verdict)
    console.button("Cancel run").click()
    expect(console.page.get_by_role("dialog")).to_contain_text("To cancel.")
    console.button("Cancel the run").click()
    expect(console.card("To cancel.").get_by_role("status")).to_have_text("Cancelled")
    calls = [shop.once(run_id, "answered")["calls"] for run_id in runs[:5]]
    assert [(call["outcome"], call["result"][-25:]) for (call,) in calls[1:4]] == [
        ("ok", f"Order {BIG}"),
        ("failed", "Nobody knows."),
        ("ok", "On the statement."),
    ]
    assert ("超出预算" in calls[0][0]["result"], shop.get(runs[5])["reason"], shop.made) == (True, "cancelled", [])
    console.button("Clear finished").click()
    expect(console.page.get_by_text("Nothing needs you")).to_be_visible()


def test_a_run_is_cancelled_only_after_a_yes(shop, visit):
    run_id = shop.refunds("Refund.", 5)
    console = visit(f"/runs/{run_id}")
    console.button("Cancel run").click()
    console.page.keyboard.press("Escape")
    expect(console.button("Cancel run")).to_be_focused()
    console.button("Cancel run").click()
    expect(console.button("Keep it")).to_be_focused()
    assert console.posts == []
    console.button("Cancel the run").click()
    expect(console.cards.get_by_role("status")).to_have_text("The run was cancelled · Not run")
    assert shop.get(run_id)["reason"] == "cancelled"


@pytest.mark.parametrize("shop", [{"limits": Limits(wait=3600)}], indirect=True)
def test_a_card_says_what_others_have_done_about_it(shop, visit):
    asked, paid = shop.run("Asked.", use("q", "ask", question="?")), shop.unknown_payment("Paid.", 1)
    failed = shop.run("Failed.", *OVERLOADED)
    shop.refunds("Erased.", 5, conversation="c")
    console = visit()
    expect(console.cards).to_have_count(4)
    expect(console.card("Asked.")).to_contain_text("Expires:")
    shop.colleague(asked, "results", call_id="q", result="This.")
    shop.colleague(paid, "settlements", call_id="p1", happened=False)
    shop.colleague(failed, "resume")
    assert shop.api("ann").delete("/v1/conversations/c").status_code == 204
    for prompt, verdict in {
        "Asked.": "Answered by colleague",
        "Paid.": "Settled by colleague: it took no effect",
        "Failed.": "Resumed · Answered",
        "Erased.": "The run has been erased.",
    }.items():
        expect(console.card(prompt).get_by_role("status")).to_have_text(verdict)
    expect(console.cards.get_by_role("button")).to_have_count(0)


def test_what_users_models_and_tools_write_stays_text(shop, visit):
    disguised = "pay 1\u202e00\u200b\U000e0041"
    calls = [use("f", "fetch"), use("a", "refund", order_id=7, amount=1, note=EVIL + disguised)]
    run_id = shop.run(EVIL, calls, conversation=EVIL)
    console = visit()
    expect(console.cards.locator("blockquote")).to_have_text(EVIL)
    expect(console.cards.locator("dd").last).to_contain_text(r"pay 1\u202e00\u200b\udb40\udc41")
    console.go(f"/runs/{run_id}")
    shop.fake.add(f"Done. {EVIL}")
    console.button("Approve").click()
    expect(console.page.locator(".said.assistant")).to_contain_text(f"Done. {EVIL}")
    expect(console.page.locator(".step", has_text="fetch")).to_contain_text(EVIL)
    assert console.page.locator("main img, main script").count() == 0
    expect(console.page).to_have_title("Runs · toolbound")


# An element's characters from left to right, as they are drawn on its one line.
AS_DRAWN = """element => {
  const [walker, drawn] = [document.createTreeWalker(element, NodeFilter.SHOW_TEXT), []];
  while (walker.nextNode()) {
    for (let at = 0; at < walker.currentNode.length; at++) {
      const range = new Range();
      range.setStart(walker.currentNode, at);
      range.setEnd(walker.currentNode, at + 1);
      drawn.push([range.getBoundingClientRect().x, range.toString()]);
    }
  }
  return drawn.sort(([a], [b]) => a - b).map(([, character]) => character).join("");
}"""


def test_right_to_left_letters_reorder_no_digits_and_stay_readable(shop, visit):
    words, stroke = "שלום עולם", "\N{HEBREW PUNCTUATION PASEQ}"
    notes = {f"{words} 12 34": f"{words[::-1]} 12 34", f"{stroke} 12 34": f"{stroke} 12 34", "1\u28002": r"1\u28002"}
    shop.run("Refund.", [use(f"r{n}", "refund", order_id=7, amount=n, note=note) for n, note in enumerate(notes)])
    console = visit()
    expect(console.cards).to_have_count(len(notes))
    drawn = [card.locator("dd").last.evaluate(AS_DRAWN) for card in console.cards.all()]
    assert drawn == [f'"{note}"' for note in notes.values()]


def test_an_edit_cannot_be_changed_while_it_is_on_its_way(shop, visit):
    shop.refunds("Refund.", 5)
    console, held = visit(), []
    console.page.route("**/approvals", lambda route: held.append(route))
    console.button("Edit").click()
    with console.page.expect_request("**/approvals"):
        console.button("Approve as edited").click()
    assert not console.page.get_by_label("Input as JSON").is_editable()
    console.button("Discard edit").press("Enter")
    assert console.page.get_by_label("Input as JSON").is_visible()
    held[0].continue_()
    expect(console.cards.get_by_role("status")).to_have_text("Approved by you · Done")
