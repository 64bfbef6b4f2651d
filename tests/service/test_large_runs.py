"""What it takes to show a large run, and who waits for that. Work is counted, and never timed."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from callers import CARD, Chats, counted
from serving import until

from toolbound import tool
from toolbound._audit import masking
from toolbound._journal import reading
from toolbound._journal.sqlite import Sqlite
from toolbound._tools import sensitive
from toolbound.testing import call

ROWS = 50


class Shop(Chats):
    """Its tool returns a page only when it is let through."""

    def tools(self):
        self.let_through = threading.Semaphore(0)

        @tool(effect="read", sensitive=["email"])
        def customers(page: int) -> list:
            """One page of customers."""
            self.let_through.acquire()
            return [{"name": f"Customer {n}", "email": f"u{page}.{n}@example.com"} for n in range(ROWS)]

        return [*super().tools(), customers]

    def read(self, pages, **options):
        self.let_through.release(pages)
        return self.ask(*(call("customers", page=n) for n in range(pages)), **options)


@pytest.fixture
def shop(journal):
    with ExitStack() as stack:
        yield Shop(stack, journal)


def results_among(calls):
    return [args[0] for args in calls if "@example.com" in str(args[0])]


def test_following_a_run_masks_each_result_once(shop, monkeypatch):
    masked, searched = counted(monkeypatch, masking, "mask"), counted(monkeypatch, sensitive, "hidden_values")
    shop.fake.add(*(call("customers", page=n) for n in range(8)))
    run_id = shop.ann.start()
    for kind, data, _ in shop.ops.events(run_id):
        assert "@example.com" not in str(data)
        if kind == "started":
            shop.let_through.release()
    assert (len(data["calls"]), len(results_among(masked)), len(results_among(searched))) == (8, 8, 8)


@pytest.mark.parametrize("tail", ["", "/steps", "/timeline", "/events"])
@pytest.mark.one_in(3)
def test_a_request_masks_each_result_once_and_searches_none_for_secrets(shop, monkeypatch, tail):
    run = shop.read(8)
    masked, searched = counted(monkeypatch, masking, "mask"), counted(monkeypatch, sensitive, "hidden_values")
    made = counted(monkeypatch, sensitive.KnownSecrets, "__init__")
    assert "@example.com" not in shop.ops.get(f"/v1/runs/{run['id']}{tail}").raise_for_status().text
    assert (len(results_among(masked)), searched, made) == (8, [], [])


def test_while_one_callers_runs_are_masked_everyone_else_is_served(shop, monkeypatch):
    def slow(value, *args, real=masking.mask):
        if "@example.com" in str(value):
            stuck.append(value)
            shop.go.wait()
        return real(value, *args)

    path, stuck = f"/v1/runs/{shop.read(1, conversation='c')['id']}", []
    monkeypatch.setattr(masking, "mask", slow)
    paths = [path, f"{path}/events", f"{path}/steps", f"{path}/timeline", "/v1/conversations/c"] * 8
    with ThreadPoolExecutor(len(paths)) as pool:
        try:
            sent = [pool.submit(shop.ann.get, each) for each in paths]
            until(lambda: len(stuck) >= 2)
            assert shop.bob.get("/health").status_code == 200
            assert shop.ask(call("refund", amount=1), who="bob")["status"] == "waiting"
            assert len(stuck) == 2
        finally:
            shop.go.set()
    assert {each.result().status_code for each in sent} == {200}


def test_a_callers_own_lists_read_nothing_but_the_prompts(shop, monkeypatch):
    shop.read(2, conversation="c")
    shop.ask(prompt=[{"type": "text", "text": "Again."}], conversation="c")
    loaded = counted(monkeypatch, reading, "entry_rows")
    (conversation,) = shop.ann.get("/v1/conversations").json()["conversations"]
    assert (conversation["last_run"]["prompt"], loaded) == ("Again.", [])


def test_an_operators_search_reads_nothing_but_the_prompts_and_the_secrets(shop, monkeypatch):
    shop.read(1, conversation="c")
    for prompt in ("Found.", "Other.") * 3:
        shop.ask(prompt=prompt, conversation="c")
    loaded = counted(monkeypatch, reading, "entry_rows")
    assert len(shop.ops.get("/v1/runs", params={"q": "Found"}).json()["runs"]) == 3
    assert loaded == []


def test_deleting_a_conversation_overwrites_it_and_does_not_rewrite_the_file(tmp_path, monkeypatch):
    with ExitStack() as stack:
        chats = Chats(stack, tmp_path / "runs.db")
        chats.ask(prompt=f"My card is {CARD}.", conversation="c")
        rewrites = counted(monkeypatch, Sqlite, "_rewrite")
        assert (chats.ann.delete("/v1/conversations/c").status_code, rewrites) == (204, [])
    assert not any(CARD.encode() in path.read_bytes() for path in tmp_path.glob("runs.db*"))
