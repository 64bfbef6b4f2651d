"""Long chats and photographs, with the default limits."""

import asyncio
import base64
import io
import json
import random
import socket
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pictures import blocks_in, image, pdf
from PIL import Image
from serving import until

from toolbound.service._chat_history import ChatTrimmer
from toolbound.service._runs import Runs
from toolbound.testing import call

MIB = 2**20
JSON = {"Content-Type": "application/json"}


@pytest.fixture(scope="module")
def photograph():
    """As large as a phone's get, and more than the API takes."""
    noise = Image.frombytes("RGB", (4032, 3024), random.Random(0).randbytes(4032 * 3024 * 3))
    noise.save(file := io.BytesIO(), "JPEG", quality=92)
    assert 11_000_000 < file.tell() < 13_000_000
    return base64.b64encode(file.getvalue()).decode()


def said(id, text="Hi.", *files, kind="image/jpeg"):
    parts = [{"type": "file", "mediaType": kind, "url": f"data:{kind};base64,{data}"} for data in files]
    return {"id": id, "role": "user", "parts": [*parts, {"type": "text", "text": text}]}


def chat(api, *messages, **more):
    return api.post("/v1/chat", json={"id": "c", "messages": messages, "trigger": "submit-message", **more})


@pytest.mark.parametrize("route", ["runs", "chat"])
@pytest.mark.one_in(2)
def test_a_phones_photograph_reaches_the_model(chats, photograph, route):
    if route == "runs":
        assert chats.ask(prompt=[image(photograph, "image/jpeg")])["text"] == "Fine."
    else:
        assert '"finishReason":"stop"' in chat(chats.ann, said("m", "Look.", photograph)).text.replace(" ", "")
    (sent,) = blocks_in(chats.fake.requests[-1]["messages"], "image")
    width, height = Image.open(io.BytesIO(base64.b64decode(sent["source"]["data"]))).size
    assert (len(sent["source"]["data"]) <= 10 * MIB, width >= 2000, round(width / height, 2)) == (True, True, 1.33)
    assert chats.fake.rejections == []


@pytest.mark.parametrize("kind", ["image/heic", "image/jpeg", "application/octet-stream"])
@pytest.mark.one_in(3)
def test_heic_is_refused_by_name_and_the_chat_goes_on(chats, kind):
    data = base64.b64encode(b"\0\0\0\x18ftypheic".ljust(2 * MIB)).decode()
    first = said("m1", "Look.", data, kind=kind)
    for refusal in chat(chats.ann, first), chats.ann.post("/v1/runs", json={"prompt": [image(data, kind)]}):
        assert (refusal.status_code, "HEIC" in refusal.text, "JPEG" in refusal.text) == (422, True, True)
    assert chat(chats.ann, first, said("m2")).status_code == 200


def test_the_photographs_of_earlier_messages_are_not_held(chats):
    def body():
        yield b'{"id": "c", "messages": ['
        # The first is too large to have been accepted.
        for megabytes in (33, 4, 16, 16):
            start, end = json.dumps(said("earlier", "Look.", "@")).encode().split(b"@")
            yield from (start, *[b"A" * 2**16] * 16 * megabytes, end, b",")
        yield json.dumps(said("last", "And now?")).encode() + b'], "trigger": "submit-message"}'

    chats.ask()
    tracemalloc.start()
    try:
        assert chats.ann.post("/v1/chat", content=body(), headers=JSON).status_code == 200
        assert tracemalloc.get_traced_memory()[1] < 10 * MIB
    finally:
        tracemalloc.stop()
    assert "And now?" in json.dumps(chats.fake.requests[-1]["messages"])


@pytest.mark.parametrize("last", [1, 2 * MIB])
def test_an_early_approval_in_a_long_chat_is_read_even_if_the_last_message_was_refused(chats, last):
    chats.fake.add(call("refund", amount=5))
    chat(chats.bob, said("m"))
    asked, reply = chats.bob.get("/v1/chat/c/messages").json()["messages"]
    (part,) = (part for part in reply["parts"] if "approval" in part)
    part["state"], part["approval"]["approved"] = "approval-responded", True
    later = [said(f"m{n}", '"],[{\\' * 300) for n in range(1000)] + [said("last", "x" * last)]
    assert chat(chats.bob, asked, reply, *later, messageId=reply["id"]).status_code == 200
    assert chats.refunds == [(5, "")]


def test_the_default_limits_hold(chats, monkeypatch):
    monkeypatch.setattr("toolbound.service._bodies.MOST_BYTES", 3 * MIB)
    monkeypatch.setattr("toolbound.service._bodies.MOST_CHAT_BYTES", 6 * MIB)
    monkeypatch.setattr("toolbound.service._chat_history._MOST_MARKS", 100_000)
    chats.serve()
    for refusal, why in [
        (chats.ann.post("/v1/runs", json={"prompt": "x" * (MIB + 1)}), "Besides pictures"),
        (chats.ann.post("/v1/runs", json={"prompt": [[]] * (MIB // 2)}), "Besides pictures"),
        (chats.ann.post("/v1/runs", json={"prompt": [pdf(3 * MIB)]}), "larger than 3,145,728"),
        (chat(chats.ann, said("m", "x" * (MIB + 1))), "Besides pictures"),
        (chat(chats.ann, said("m", "Look.", "A" * 4 * MIB)), "smaller files"),
        (chat(chats.ann, *[said("m", "x" * MIB)] * 6), "prepareSendMessagesRequest"),
        (chat(chats.ann, [[]] * 100_000, said("m")), "too many parts"),
        (chat(chats.ann, *[0] * 2000, said("m", "x" * (MIB // 2))), "too many parts"),
    ]:
        assert (refusal.status_code, why in refusal.text) == (413, True), refusal.text
    assert chats.ann.get("/v1/runs").json()["runs"] == []
    assert chats.ann.post("/v1/runs", json={"prompt": [pdf(2 * MIB)]}).status_code == 202


@pytest.mark.parametrize("end", [b"", b"}", b",]}", b"]} x", b"}}"])
@pytest.mark.one_in(3)
def test_a_long_chat_that_is_not_json_is_refused(chats, end):
    body = json.dumps({"id": "c", "messages": [said("a", "x" * MIB), said("b")]}).encode()[:-2] + end
    assert chats.ann.post("/v1/chat", content=body, headers=JSON).status_code == 422


_TEXT = st.text('"\\[]{},: é', max_size=6) | st.just("messages")
_VALUES = st.recursive(
    _TEXT | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(_TEXT, inner), max_leaves=6
)


@given(st.lists(_VALUES, max_size=4), _VALUES, st.integers(1, 9), st.sampled_from([None, 1]))
def test_trimming_changes_nothing_but_the_earlier_messages(messages, other, size, indent):
    whole = {"before": other, "messages": messages, "after": other}
    sent, trimmer = json.dumps(whole, indent=indent, ensure_ascii=False).encode(), ChatTrimmer(io.BytesIO(), MIB)
    for at in range(0, len(sent), size):
        trimmer.write(sent[at : at + size])
    assert json.loads(trimmer.body()) == whole | {"messages": messages[-1:]}


def test_large_requests_take_turns_and_hold_up_neither_small_ones_nor_other_callers(chats, monkeypatch):
    async def start(runs, new, access, key, real=Runs.start):
        if new.prompt != "Go.":
            inside.append(access.caller.id)
            await asyncio.to_thread(chats.go.wait)
        return await real(runs, new, access, key)

    inside = []
    monkeypatch.setattr(Runs, "start", start)
    with ThreadPoolExecutor(7) as pool:
        started = [pool.submit(api.start, [pdf(MIB)]) for api in [chats.ann] * 6 + [chats.bob]]
        until(lambda: {"ann", "bob"} <= set(inside))
        assert chats.ask()["text"] == "Fine."
        at_once = sorted(inside)
        chats.go.set()
        assert (at_once, len({each.result() for each in started})) == (["ann", "bob"], 7)


def test_an_upload_that_stalls_is_ended_and_gives_back_its_place(chats, monkeypatch):
    monkeypatch.setattr("toolbound.service._bodies.ARRIVING", (1, 1))
    chats.serve()
    with monkeypatch.context() as patch, socket.create_connection(("127.0.0.1", chats.ann.base_url.port)) as upload:
        patch.setattr("toolbound.service._bodies.PATIENCE_SECONDS", 0.2)
        head = f"POST /v1/runs HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer ann\r\nContent-Length: {MIB}\r\n\r\n"
        upload.sendall(head.encode() + b" " * (MIB // 2))
        assert b" 408 " in upload.recv(100)
    chats.bob.start([pdf(MIB)])


@pytest.mark.slow
def test_open_streams_do_not_hold_the_files_of_their_message(chats):
    def stream():
        response = stack.enter_context(chats.ann.stream("POST", "/v1/chat", content=body, headers=JSON))
        lines = response.iter_lines()
        assert any("half way" in line for line in lines)
        return lines

    message = said("m", "Read.", pdf(4 * MIB)["source"]["data"], kind="application/pdf")
    body = json.dumps({"id": "c", "messages": [message]}).encode()
    chats.fake.add(call("wait"))
    with ExitStack() as stack:
        streams = [stream()]
        tracemalloc.start()
        stack.callback(tracemalloc.stop)
        streams += (stream() for _ in range(5))
        assert tracemalloc.get_traced_memory()[0] < 4 * MIB * len(streams) / 2
