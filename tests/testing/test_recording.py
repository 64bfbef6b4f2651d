"""Recording and replaying. The "real" API here is another FakeClaude."""

import json
import runpy
from pathlib import Path

import httpx2
import pytest
from support import FOUND, MODEL, SEARCH, SEARCHING, THOUGHT, Harness, make_client, user

from toolbound import DefinitionError
from toolbound.testing import HttpError, Reply, call, record, replay

PAGE = {"type": "web_search_result", "url": "https://example.com", "title": "T", "encrypted_content": "SEALED-page"}
HIDDEN = {"type": "redacted_thinking", "data": "SEALED-thought"}
SCRIPT = [[THOUGHT, HIDDEN, SEARCHING, FOUND | {"content": [PAGE]}, call("lookup", sku="北京")], "7 are left."]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "recordings" / "stock.json"


def ask(harness, fake, prompt="Go.", **options):
    agent = harness.agent([harness.shop.lookup, SEARCH], client=harness.client(fake.url), **options)
    return harness.ask(agent, prompt)


def recording(harness, path, *script):
    harness.fake.add(*script)
    return record(path, client=harness.fake.client(api_key="the-real-key"))


def test_a_replay_repeats_the_run_without_its_secrets(every, path):
    servers = [{"type": "url", "name": "m", "url": "https://example.com", "authorization_token": "SEALED-token"}]
    options = {"system": "the-real-key, sk-ant-api03-SEALED", "params": {"betas": ["b1"], "mcp_servers": servers}}
    with recording(every, path, *SCRIPT) as fake:
        live = ask(every, fake, **options)
    sent = every.requests[1]
    assert sent["messages"][1]["content"][:2] == [THOUGHT, HIDDEN]
    assert (sent.headers["authorization"], sent.headers["anthropic-beta"]) == ("Bearer the-real-key", "b1")
    assert bool(sent.get("stream")) == every.streamed
    text = path.read_text("utf-8")
    assert [word for word in ("SEALED", "the-real-key", "dummy-key", THOUGHT["signature"]) if word in text] == []
    assert "北京" in text and text.count("Go.") == 1

    with Harness("async-json" if every.streamed else "sync-stream") as other:
        for harness in (every, other):
            with replay(path) as fake:
                run = ask(harness, fake, **options)
            assert (run.text, run.usage, fake.rejections) == (live.text, live.usage, [])
            assert run.messages[1]["content"][0]["thinking"] == THOUGHT["thinking"]
    assert (every.shop.lookups, len(every.requests)) == (["北京"] * 2, 2)


@pytest.mark.parametrize("release", ["9e0faf0", "82778d2"])
def test_a_recording_that_a_release_made_still_replays(release):
    folder = Path(__file__).with_name("recordings")
    with replay(folder / f"{release}.json") as fake:
        answers = runpy.run_path(str(folder / "make.py"))["converse"](fake)
    assert (answers, fake.rejections) == (["7 are left.", "You are welcome."] * 2, [])
    assert "cache_control" in fake.requests[0]["system"][0]


def test_a_changed_request_is_rejected_with_a_diff(one, path):
    with recording(one, path, *SCRIPT) as fake:
        ask(one, fake, system="One.\nBe brief.\nThree.")
    with replay(path) as fake:
        assert ask(one, fake, system="One.\nBe kind.\nThree.").reason == "api_error"
    heading, *diff = fake.rejections[0].splitlines()
    assert f"exchange 1 of {path}" in heading
    assert [line for line in diff[2:] if line[0] in "+-"] == ['-system: "Be brief.\\n"', '+system: "Be kind.\\n"']


def test_what_is_left_out_matches_any_text(one, path):
    with recording(one, path, "Hello.") as fake:
        ask(one, fake, "It is 09:00 now.")
    path.write_text(path.read_text("utf-8").replace("09:00", "<left out>"), "utf-8")
    with replay(path) as fake:
        assert ask(one, fake, "It was 10:30 now.").reason == "api_error"
        assert ask(one, fake, "It is 10:30 now.").text == "Hello."


def test_conversations_replay_in_any_order_and_once(one, path):
    with recording(one, path, "First.", "Second.") as fake:
        ask(one, fake, "1")
        ask(one, fake, "2")
    with replay(path) as fake:
        assert [ask(one, fake, prompt).last_text for prompt in "211"] == ["Second.", "First.", ""]
    assert "has been used" in fake.rejections[0]


def test_passing_failures_are_not_kept_but_a_400_is(both, path):
    script = [HttpError(529), Reply("Half of it.", cut="drop"), HttpError(400, "tool_choice: no"), call("lookup"), "7"]
    with recording(both, path, *script) as fake:
        assert ask(both, fake, tool_choice="lookup").text == "7"
    assert ["error" in entry for entry in json.loads(path.read_bytes())["exchanges"]] == [True, False, False]
    with replay(path) as fake:
        assert ask(both, fake, tool_choice="lookup").text == "7"


@pytest.mark.parametrize("failures", [[HttpError(401, "No luck")], [HttpError(529, "No luck")] * 3])
def test_a_failed_recording_leaves_the_old_file(one, path, failures):
    path.parent.mkdir()
    path.write_text("old")
    with recording(one, path, call("lookup"), *failures) as fake:
        ask(one, fake)
    assert path.read_text() == "old"
    assert "was not recorded" in fake.rejections[0] and "No luck" in fake.rejections[0]


def test_a_tool_keeps_its_own_fields(one, path):
    input = {"signature": "Ann", "encrypted_note": "abc"}
    request = {"model": MODEL, "max_tokens": 9, "messages": [user("Go.")]}
    with recording(one, path, call("sign", **input)) as fake:
        one.client(fake.url).messages.create(**request)
    with replay(path) as fake:
        assert one.client(fake.url).messages.create(**request).content[0].input == input


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "not valid JSON"),
        ('{"format": 2, "exchanges": []}', "format 1"),
        ('{"format": 1, "exchanges": [{"continues": 1, "request": {"messages": []}}]}', "exchange 1: .*earlier"),
        ('{"format": 1, "exchanges": [{"request": {"messages": []}}]}', 'exchange 1: .*"reply"'),
    ],
)
def test_a_damaged_recording_is_named(tmp_path, text, cause):
    (tmp_path / "r.json").write_text(text)
    with pytest.raises(DefinitionError, match=cause):
        replay(tmp_path / "r.json")


def test_recording_needs_a_sync_client(one, path):
    with pytest.raises(DefinitionError, match="sync client"):
        record(path, client=make_client(one.fake.url, asynchronous=True))


def test_an_overload_inside_a_stream_reaches_the_agent_as_a_failure(one, path):
    body = 'event: error\ndata: {"type": "error", "error": {"type": "overloaded_error", "message": "Busy."}}\n\n'
    reply = httpx2.Response(200, headers={"content-type": "text/event-stream"}, text=body)
    upstream = one.fake.client(http_client=httpx2.Client(transport=httpx2.MockTransport(lambda _: reply)))
    with record(path, client=upstream) as fake:
        error = one.agent(client=one.client(fake.url, max_retries=0)).run("Go.").error
    assert (error.status, "Busy." in error.message, path.exists()) == (502, True, False)
