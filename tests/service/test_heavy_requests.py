"""Requests that are ordinary for their sender, and heavy for the service."""

import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from chatting import Shop

from toolbound import JournalError
from toolbound._journal.sqlite import Sqlite
from toolbound.service import _erasing
from toolbound.testing import call


def chunks_of(response):
    assert response.status_code == 200, response.text
    return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]


def test_a_reply_with_large_outputs_can_be_approved(tmp_path):
    with Shop(tmp_path / "runs.db") as shop:
        shop.fake.add([call("echo", value=n) for n in "abc"], call("refund", amount=5), "Refunded.")
        asked = {"id": "m", "role": "user", "parts": [{"type": "text", "text": "Refund 5."}]}
        chunks_of(shop.bob.post("/v1/chat", json={"id": "c", "messages": [asked]}))
        reply = shop.bob.get("/v1/chat/c/messages").json()["messages"][-1]
        echoes = [part for part in reply["parts"] if part["type"] == "tool-echo"]
        dropped = [part["output"] for part in echoes[1:]]
        for part, size in zip(echoes[1:], (150_000, 140_000), strict=True):
            part["output"] = ['}"{' * size]
        reply["parts"][-1] |= {"state": "approval-responded"}
        reply["parts"][-1]["approval"]["approved"] = True
        chunks = chunks_of(shop.bob.post("/v1/chat", json={"id": "c", "messages": [asked, reply]}))
        # The reads ran together, so their outputs may come in any order.
        order = [part.get("toolCallId") for part in reply["parts"]]
        given = [chunk for chunk in chunks if chunk["type"] == "tool-output-available"]
        outputs = [chunk["output"] for chunk in sorted(given, key=lambda chunk: order.index(chunk["toolCallId"]))]
        assert (shop.writes, outputs, chunks[-1]["finishReason"]) == ([5], [*dropped, {"amount": 5}], "stop")
        # The browser's own results are read, so their limit stays.
        for part in echoes:
            part["providerExecuted"] = False
        assert shop.bob.post("/v1/chat", json={"id": "c", "messages": [asked, reply]}).status_code == 413


def test_erasing_rewrites_the_file_only_after_a_deletion(chats, journal, monkeypatch):
    def rewrite(database, real=Sqlite.rewrite):
        rewrites.append(real(database))
        if failures:
            raise failures.pop()

    def erase(name="ann"):
        return chats.ops.delete(f"/v1/callers/{name}").status_code, len(rewrites)

    rewrites, failures, each = [], [], int("://" not in journal)
    monkeypatch.setattr(Sqlite, "rewrite", rewrite)
    chats.ask()
    assert [erase(), erase(), erase("nobody")] == [(200, each)] * 3
    chats.ask(conversation="c")
    chats.ann.delete("/v1/conversations/c").raise_for_status()
    failures.append(JournalError("The disk is full."))
    assert [erase(), erase(), erase()] == [(503 if each else 200, 2 * each), (200, 3 * each), (200, 3 * each)]


def test_rewrites_rest_in_between_and_serve_all_who_waited(chats, monkeypatch):
    async def erase_traces(store):
        clock.now += 2

    async def sleep(seconds):
        rests.append(max(seconds, 0))

    clock, rests = SimpleNamespace(now=1.0), []
    monkeypatch.setattr("toolbound._journal.store.Store.erase_traces", erase_traces)
    monkeypatch.setattr(Sqlite, "count_deleted", lambda *_: deleted)
    monkeypatch.setattr("toolbound._journal.database.Database.count_deleted", lambda *_: deleted)
    monkeypatch.setattr(_erasing, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(_erasing, "asyncio", SimpleNamespace(sleep=sleep))
    with ThreadPoolExecutor() as threads:
        for deleted in (1, 2):
            answers = threads.map(chats.ops.delete, [f"/v1/callers/user-{deleted}-{n}" for n in range(4)])
            assert {answer.status_code for answer in answers} == {200}
    assert rests == [0, 18]
