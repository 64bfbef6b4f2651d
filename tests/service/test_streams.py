"""What a stream shows while its run works, on any instance."""

import asyncio
import threading
from contextlib import ExitStack, closing
from itertools import islice

import pytest
from callers import counted
from serving import until
from support import sql

from toolbound import TextDelta
from toolbound._journal.broadcast import Broadcast
from toolbound._journal.store import Store
from toolbound._model.transport import HttpTransport
from toolbound._runtime import open_store
from toolbound._runtime.live import LiveHub
from toolbound.testing import call


def test_a_tools_start_and_progress_come_before_its_end_on_any_instance(chats):
    run_id, apis, streams = chats.busy(), [chats.ann], []
    for _ in range(2):
        chats.serve()
        apis.append(chats.ann)
    for api in apis:
        events = api.events(run_id)
        assert [(kind, data.get("text")) for kind, data, _ in islice(events, 3)][1:] == [
            ("started", None),
            ("progress", "half way"),
        ]
        streams.append(events)
    chats.go.set()
    for events in streams:
        assert [kind for kind, _, _ in events] == ["call", "text", "round", "ended", "run"]
    assert [kind for kind, _, _ in chats.ann.events(run_id)][:3] == ["round", "started", "call"]


def test_text_is_live_on_another_instance_and_is_erased_with_its_conversation(chats, monkeypatch):
    async def send(transport, request, emit, real=HttpTransport.send):
        for piece, go in zip(("Fi", "ne"), gates, strict=True):
            emit(TextDelta(piece))
            await asyncio.to_thread(go.wait)
        return await real(transport, request, lambda event: None)

    gates = threading.Event(), chats.go
    monkeypatch.setattr(HttpTransport, "send", send)
    run_id = chats.ann.start(conversation="c")
    chats.serve()
    texts = (data["text"] for kind, data, _ in chats.ann.events(run_id) if kind == "text")
    for piece, go in zip(("Fi", "ne"), gates, strict=True):
        assert next(texts) == piece
        go.set()
    assert list(texts) == ["."] and sql(chats.agent, "SELECT 1 FROM news")
    until(
        lambda: (
            chats.ann.delete("/v1/conversations/c")
            and not sql(chats.agent, "SELECT 1 FROM news WHERE body LIKE ?", "%Fi%")
        )
    )


@pytest.mark.slow
def test_an_idle_stream_reads_nothing(chats, monkeypatch):
    run_id = chats.busy()
    chats.serve()
    reads, looks = counted(monkeypatch, Store, "extended"), counted(monkeypatch, Broadcast, "lengths")
    streams = [chats.ann.events(run_id) for _ in range(10)]
    for events in streams:
        next(kind for kind, _, _ in events if kind == "started")
    until(lambda: sum(bool(runs) for _, runs in looks) >= 2)
    before = len(reads)
    until(lambda: sum(bool(runs) for _, runs in looks) >= 5)
    assert len(reads) == before
    chats.go.set()
    assert [list(events)[-1][1]["status"] for events in streams] == ["answered"] * 10


def test_half_a_character_does_not_silence_the_news(journal):
    async def main():
        sender, receiver = store.broadcast(), store.broadcast()
        await sender.send(items := [[1, ["text", 1, 0, "好\ud83d\x00"]]], is_subscription=False)
        assert [message.items for message in await receiver.receive(0, only_subscriptions=False)] == [items]

    with closing(open_store(journal, create=True)) as store:
        asyncio.run(main())


def test_a_listener_that_joined_while_the_run_was_silent_misses_no_report(journal, monkeypatch):
    monkeypatch.setattr("toolbound._runtime.live._QUIET_SECONDS", 1000)
    looks = counted(monkeypatch, Broadcast, "tune_in")

    async def main():
        holder, follower = LiveHub(store.broadcast()), LiveHub(store.broadcast())
        with ExitStack() as following:
            with holder.holding(1, 1):
                await asyncio.to_thread(until, lambda: looks)
                live = following.enter_context(follower.following(1))
                await asyncio.to_thread(until, lambda: follower._subscribed_to)
                holder.publish(1, [["call", "c", "one"], ["call", "c", "two"]])
            await asyncio.to_thread(until, lambda: live.activity, 20)
        await asyncio.gather(holder.close(), follower.close())
        return [text for _, _, text in live.activity]

    with closing(open_store(journal, create=True)) as store:
        assert asyncio.run(main()) == ["one", "two"]


def test_a_queued_run_is_followed_from_another_instance_through_its_start(chats):
    chats.busy("One.", call("wait"), "Two.")
    queued = chats.ann.start("Two.", conversation="c")
    chats.serve()
    with chats.ann.stream("GET", f"/v1/runs/{queued}/events") as response:
        until(lambda: "toolbound_event_streams 1.0" in chats.root.get("/metrics").text)
        chats.go.set()
        kinds = [line.removeprefix("event: ") for line in response.iter_lines() if line.startswith("event: ")]
    assert [kind for kind in kinds if kind not in ("text", "progress")] == [
        *("round", "started", "call"),
        *("round", "ended", "run"),
    ]
