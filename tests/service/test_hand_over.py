"""A stream that follows a small run to its rest gets it from the worker, and shows what the journal would."""

import pytest
from callers import counted
from serving import until
from support import MODEL

from toolbound import Agent, tool
from toolbound._journal.store import Store
from toolbound.testing import FakeClaude, HttpError, call

CARD = "4111 1111 1111 1111"


@pytest.fixture
def followed(chats, monkeypatch):
    """The events that a follower got at the run's end, the reads that took, and the events of a later follower."""
    # The follower then sees nothing until the run is let go.
    monkeypatch.setattr("toolbound.service._events._GATHER_SECONDS", 1000)

    def followed(who, *then, meanwhile=lambda: None):
        api, run_id = getattr(chats, who), chats.busy(*then)
        reads = counted(monkeypatch, Store, "read_alone")
        with chats.ann.stream("GET", f"/v1/runs/{run_id}/events", headers=api.headers) as response:
            until(lambda: "toolbound_event_streams 1.0" in chats.root.get("/metrics").text)
            meanwhile()
            chats.go.set()
            live, count = response.read().decode(), len(reads)
        events = [event for event in live.split("\n\n") if not event.startswith("event: progress")]
        return events, count, api.get(f"/v1/runs/{run_id}/events").text.split("\n\n")

    return followed


@pytest.mark.parametrize("who", ["ann", "root"])
@pytest.mark.parametrize(
    "then",
    [["好的, sk-ant-api03-abcdefghijklmnop."], [call("refund", amount=5)], [call("ship"), "No."], [HttpError(400)]],
    ids=["answered", "waiting", "unknown", "stopped"],
)
def test_it_is_not_read_again_and_its_events_are_the_journals(followed, who, then):
    live, reads, later = followed(who, *then)
    assert (live, reads) == (later, 0)


@pytest.mark.parametrize("then", [call("refund", amount=5, card=CARD), "Long. " * 2000], ids=["secret", "large"])
def test_one_that_is_slow_to_mask_is_read(followed, then):
    live, reads, later = followed("root", then)
    assert (live, reads) == (later, 1) and CARD not in str(live)


def test_a_later_turn_is_not_read_again_either(chats, followed):
    chats.ask("Hello.", conversation="c")
    live, reads, later = followed("root", "Bye.")
    assert (live, reads) == (later, 0)


def test_a_secret_that_another_process_has_found_meanwhile_is_masked(chats, followed, journal):
    def branch():
        refund = call("refund", amount=5, card=CARD)
        with FakeClaude(refund) as fake, Agent(MODEL, chats.tools(), client=fake.client(), journal=journal) as other:
            assert other.run("Refund.", after=first["id"]).status == "waiting"

    first = chats.ask("Hello.", prompt=f"My card is {CARD}.", conversation="c")
    live, _, later = followed("root", f"Your card is {CARD}.", meanwhile=branch)
    assert CARD not in str(later)
    assert live == later


def test_a_field_that_another_process_has_declared_meanwhile_is_masked(chats, followed, journal):
    def branch():
        newer = tool(lambda to: None, name="refund", description="Refund.", sensitive=["to"])
        with FakeClaude("Hello.") as fake, Agent(MODEL, [newer], client=fake.client(), journal=journal) as other:
            other.run("Hello.", after=first["id"])

    first = chats.ask("Hello.", conversation="c")
    live, _, later = followed("root", "It goes to=Elm-Street-5", meanwhile=branch)
    assert "Elm-Street" not in str(later)
    assert live == later
