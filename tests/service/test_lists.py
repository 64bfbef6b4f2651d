"""What the list of runs finds and shows, and the figures for a tenant's day."""

import asyncio
from datetime import datetime

import pytest
from callers import CARD, counted, ids, post
from pictures import image, png
from samples import restore
from support import MODEL, sql, text
from upgrading import raw

from toolbound import Agent, Caller
from toolbound._journal import store
from toolbound._runtime import LocalDispatcher, Store, state_of
from toolbound.testing import Reply, call

FILLER = "Nothing of note. " * 600
USAGE = {"input_tokens": 1000, "output_tokens": 100}


@pytest.fixture
def library(chats, journal):
    """Another process on the service's journal, which knows the model's price."""
    prices = {MODEL: {"input": 1000, "output": 5000}}
    with Agent(MODEL, chats.tools(), client=chats.fake.client(), journal=journal, prices=prices) as agent:
        yield agent


def every_page(api, **query):
    while query.get("cursor", 0) is not None:
        page = api.get("/v1/runs", params=query).json()
        yield [run["id"] for run in page["runs"]]
        query["cursor"] = page["next"]


@pytest.mark.parametrize("filler", ["", FILLER], ids=["short", "long"])
def test_every_word_is_found_wherever_it_stands_and_however_it_is_written(chats, filler):
    said = f"{filler}这个水壶昨天开始漏水了\nÄRGER in der Straße, ВОЗВРАТ, İSTANBUL, cafe\u0301, ＡＢ１２, 50%_off!\0"
    wanted = chats.ask(prompt=[image(png(60, 60, noise=True)), text(said)])["id"]
    chats.ask(prompt=f"{filler}水壶很好, 50 of them")
    for words in ("漏水", "水壶 漏水", "漏水\u3000水壶", "ärger", "STRASSE", "возврат", "istanbul", "CAFÉ", "ab12"):
        assert ids(chats.ops, q=words) == ids(chats.ann, q=words) == [wanted], words
    assert ids(chats.ops, q="%_off!\0") == ids(chats.ops, q=f"ANN {wanted[-12:]} 水壶") == [wanted]
    for words in ("漏水 茶杯", "base64", "iVBOR", "5_%", "role"):
        assert ids(chats.ops, q=words) == [], words
    assert len(ids(chats.ops, q=" ")) == 2


def test_names_are_found_by_any_part_in_any_case(chats, library):
    wanted = library.run(FILLER, caller=Caller("Émile.Zola@example.com"), conversation="Übung", run_id="Ärende-1").id
    chats.ask(prompt="Zola")
    for query in ({"q": "émile"}, {"q": "übung"}, {"q": "ärende"}, {"caller_has": "ZOLA"}, {"caller_has": "éMI"}):
        assert ids(chats.root, **query) == [wanted], query
    assert ids(chats.root, caller="Émile") == ids(chats.root, caller_has="übung") == []
    assert ids(chats.ops, caller_has="zola") == ids(chats.ann, caller_has="zola") == []


def test_a_queued_run_is_found_before_and_after_it_starts(chats):
    chats.busy()
    queued = chats.ann.start("Größer, bitte.", conversation="c")
    (run,) = chats.ops.get("/v1/runs", params={"q": "GRÖSSER"}).json()["runs"]
    assert (run["id"], run["queued"], run["cost"]) == (queued, True, None)
    chats.go.set()
    chats.ann.rest(queued)
    assert ids(chats.ops, q="GRÖSSER") == [queued]


@pytest.mark.parametrize("filler", ["", FILLER], ids=["short", "long"])
def test_no_page_betrays_a_masked_word(chats, monkeypatch, filler):
    monkeypatch.setattr("toolbound.service._listing._MOST_READ", 1)
    chats.ask(prompt=FILLER)
    secret = chats.ask(call("refund", amount=1, card=CARD), prompt=f"{filler}Card {CARD}.")["id"]
    right, wrong = (chats.ops.get("/v1/runs", params={"q": f"card {guess}"}).json() for guess in (CARD[:8], "62229999"))
    assert right == wrong and right["runs"] == []
    assert ids(chats.ann, q=f"card {CARD[:8]}") == ids(chats.ops, q="card") == [secret]


def test_a_search_reads_only_likely_prompts_and_a_bounded_amount_of_long_ones(chats, monkeypatch):
    monkeypatch.setattr("toolbound.service._listing._MOST_READ", 2 * len(FILLER))
    prompts = ["Needle.", FILLER + "Needle.", "Hay.", FILLER, FILLER + "Needle.", "Hay.", FILLER]
    runs = [chats.ask(prompt=prompt)["id"] for prompt in prompts]
    reads = counted(monkeypatch, Store, "prompts")
    assert list(every_page(chats.ops, q="needle")) == [[runs[4]], [runs[1]], [runs[0]]]
    assert [[runs.index(run.id) for run in read[1]] for read in reads] == [[6, 4], [3, 1], [0]]


def test_a_list_does_not_read_the_pictures_of_its_prompts(chats, monkeypatch):
    chats.ask(call("refund", amount=1, card=CARD), prompt=[image(png(200, 200, noise=True)), text(f"水壶\0 {CARD}")])
    reads = counted(monkeypatch, store, "prompt_in")
    for api, card in ((chats.ann, CARD), (chats.ops, "***")):
        assert [run["prompt"] for run in api.get("/v1/runs?q=水壶").json()["runs"]] == [f"水壶\0 {card}"]
    assert [len(body) < 1000 for (body,) in reads] == [True, True]


def test_runs_are_filtered_by_the_outcome_that_a_call_has_now(chats):
    shipped = chats.ask([call("ship"), call("locate")])
    held = chats.ask(call("refund", amount=5))
    assert [ids(chats.ops, outcome=each) for each in ("unknown", "pending", "ok")] == [
        [shipped["id"]],
        [held["id"]],
        [],
    ]
    assert [ids(chats.ops, outcome="invalid", tool=tool) for tool in ("locate", "ship")] == [[shipped["id"]], []]
    post(chats.ops, shipped, "settlements", call_id=shipped["unsettled"][0]["id"], happened=True)
    chats.ops.decide(held["id"], held["pending"][0]["id"], approve=False)
    chats.ann.rest(held["id"])
    found = [ids(chats.ops, outcome=each) for each in ("unknown", "pending", "ok", "denied")]
    assert found == [[], [], [shipped["id"]], [held["id"]]]
    assert ids(chats.rival, outcome="ok") == []


def test_a_search_for_an_old_day_is_not_spent_on_newer_runs(chats, library, monkeypatch):
    monkeypatch.setattr("toolbound.service._listing._WINDOW", 2)
    monkeypatch.setattr("toolbound.service._listing._MOST_SEARCHED", 4)
    runs = [library.run("Go.", caller=Caller("ann", tenant="ab"[day % 2])).id for day in range(1, 13)]
    sql(library, "UPDATE runs SET created = number * 86400")
    for day, run_id in enumerate(runs, 1):
        span = {"since": f"1970-01-{day + 1:02}", "until": f"1970-01-{day + 2:02}"}
        assert (ids(chats.root, **span), ids(chats.ops, **span)) == ([run_id], [] if day % 2 else [run_id])


def test_a_listed_run_has_its_cost_if_that_is_known(chats, library, journal):
    chats.fake.add(Reply("Yes.", usage=USAGE))
    library.run("Priced.")
    with Agent("unheard-of", client=chats.fake.client(), journal=journal) as unpriced:
        unpriced.run("Unpriced.")
    assert [run["cost"] for run in chats.root.get("/v1/runs").json()["runs"]] == [None, "1.5"]


def test_a_day_is_that_of_the_zone_that_is_asked_for_even_as_its_clocks_change(chats, library):
    # In New York, 1 November 2026 has 25 hours.
    times = ["10-31T23:59-04:00", "11-01T00:00-04:00", "11-01T23:59-05:00", "11-02T00:00-05:00"]
    for tenant, time in [*(("a", time) for time in times), ("b", times[1])]:
        chats.fake.add(Reply("Yes.", usage=USAGE))
        run = library.run("Go.", caller=Caller("ann", tenant=tenant))
        sql(
            library,
            "UPDATE runs SET created = ? WHERE id = ?",
            datetime.fromisoformat(f"2026-{time}").timestamp(),
            run.id,
        )

    def costs(**query):
        return {row["day"][5:]: row["cost"] for row in chats.root.get("/v1/stats", params=query).json()["rows"]}

    assert costs(tenant="a") == {"11-01": "3", "11-02": "3"}
    assert costs(tenant="a", tz="America/New_York") == {"10-31": "1.5", "11-01": "3", "11-02": "1.5"}
    assert costs(tenant="a", tz="-05:00") == {"10-31": "3", "11-01": "1.5", "11-02": "1.5"}
    assert costs(tz="America/New_York", since=f"2026-{times[1]}", until=f"2026-{times[3]}") == {"11-01": "4.5"}
    assert costs(tz="Asia/Kathmandu", tenant="nobody") == {}
    for zone in ("Mars/Olympus", "America", "../zoneinfo/UTC", "+25:00", "a\0", "tzdata.zi", "__init__.py/x", " "):
        assert chats.root.get("/v1/stats", params={"tz": zone}).status_code == 422, zone


def test_an_operator_learns_of_the_oldest_undelivered_notice_of_their_own_tenant(chats, library):
    chats.ask()
    assert chats.root.get("/v1/stats").json()["oldest_notice"] is None
    columns = "id, run, call_id, kind, created, due"
    sql(library, f"INSERT INTO notices ({columns}) SELECT 'n', number, '', 'approval', 86400, 0 FROM runs")
    apis = chats.root, chats.ops, chats.rival, chats.ann
    found = [api.get("/v1/stats", params={"since": "2999-01-01"}).json()["oldest_notice"] for api in apis]
    assert [time and time[:10] for time in found] == ["1970-01-02", "1970-01-02", None, None]


@pytest.fixture(params=["format-1-varied", "format-2-varied"])
def older(request, journal, monkeypatch):
    # A worker would go on with the runs while they are compared.
    monkeypatch.setattr(LocalDispatcher, "keep_sweeping", lambda self: asyncio.Event().wait())
    restore(request.param, journal)
    return {run_id for (run_id,) in raw(journal, "SELECT id FROM {}runs")}


def test_the_runs_of_an_older_journal_are_found_like_new_ones(older, chats, library):
    api, outcomes = chats.root, {}
    runs = api.get("/v1/runs", params={"prompts": True, "limit": 200}).json()["runs"]
    assert {run["id"] for run in runs} == older
    for words in {run["prompt"].upper()[:40] for run in runs if "***" not in run["prompt"]}:
        expected = {run["id"] for run in runs if run["prompt"].upper().startswith(words)}
        assert expected <= set(ids(api, q=words, limit=200)), words
    resting = {run["id"]: run for run in runs if run["status"] != "running"}
    for run_id, run in resting.items():
        assert run["cost"] == api.get(f"/v1/runs/{run_id}").json()["cost"], run_id
        # The calls of its sub-agents count too.
        for made in (made for each in state_of(library.get(run_id)).family for made in each.calls.all.values()):
            outcomes.setdefault(made.outcome, set()).add(run_id)
    assert {"ok", "unknown", "pending"} <= outcomes.keys()
    assert {each: resting.keys() & ids(api, outcome=each, limit=200) for each in outcomes} == outcomes
