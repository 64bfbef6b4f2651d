"""The example page, with React's `useChat`, in Chromium."""

import base64
import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import expect, sync_playwright
from support import PNG, ROOT

EXAMPLE = ROOT / "examples" / "chat"
QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture
def address(tmp_path):
    subprocess.run(["npm", "run", "build"], cwd=EXAMPLE, check=True, capture_output=True)
    command = [sys.executable, EXAMPLE / "server.py", "--port", "0"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
        yield server.stdout.readline().strip()
        server.kill()


def test_a_customer_chats_reloads_and_approves(address, tmp_path):
    def say(text):
        page.get_by_label("Message").fill(text)
        page.get_by_role("button", name="Send").click()

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page, errors = browser.new_page(timezone_id="Asia/Shanghai", viewport={"width": 720, "height": 1000}), []
        expect.set_options(timeout=60_000)
        page.on("pageerror", lambda error: errors.append(error))
        replies = page.locator(".assistant")
        page.goto(address)
        say("Where is order 7?")
        expect(replies).to_contain_text("track_order")
        page.reload()
        expect(replies.locator("p")).to_have_text(["One moment.", 'Here is what I got: {"order":7,"city":"Wuhan"}'])

        say("Cancel order 7")
        expect(replies.nth(1)).to_contain_text("Shall I go ahead?")
        picture = {"name": "a.png", "mimeType": "image/png", "buffer": base64.b64decode(PNG)}
        page.get_by_label("Files").set_input_files(picture)
        say("<b>What</b> is my time zone?")
        expect(replies.nth(2)).to_contain_text("Here is what I got: Asia/Shanghai")
        page.screenshot(path=tmp_path / "chat.png")
        page.get_by_role("button", name="Approve").click()
        expect(replies.nth(1)).to_contain_text("Here is what I got: order 7 is cancelled")

        say("Cancel order 8")
        page.get_by_role("button", name="Deny").click()
        expect(replies.nth(3)).to_contain_text("I have left it as it is.")
        shown = page.locator("main").inner_text()
        page.reload()
        expect(page.locator("main")).to_have_text(shown, use_inner_text=True)
        assert (page.locator("img").count(), page.locator("b").count(), errors) == (1, 0, [])


@pytest.mark.parametrize("has_arguments", [False, True])
def test_an_input_to_approve_cannot_be_disguised(address, has_arguments):
    call = {"type": "tool-pay", "toolCallId": "p", "state": "approval-requested", "approval": {"id": "p:1"}}
    values = {"to": "1\u202e00\u200b\U000e0041"}
    if has_arguments:
        call["approval"]["descriptor"] = {"arguments": values}
    reply = {"id": "run", "role": "assistant", "parts": [call | {"input": {} if has_arguments else values}]}
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET).new_page()
        page.route("**/messages", lambda route: route.fulfill(json={"messages": [reply]}))
        page.goto(address)
        assert page.locator(".call code").text_content() == r'pay {"to":"1\u{202e}00\u{200b}\u{e0041}"}'
