import socket
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest
from support import BINDING_MODEL, THOUGHT, outcomes, text, user

from toolbound import Limits, NoAnswer, Retrying, TextDelta
from toolbound.testing import HttpError, Reply, call


@pytest.fixture
def waits(monkeypatch):
    asked = []

    async def sleep(self, seconds):
        asked.append(seconds)

    monkeypatch.setattr("toolbound._clock.Clock.sleep", sleep)
    return asked


@pytest.mark.parametrize("status", [408, 409, 429, 500, 503, 529])
def test_a_passing_failure_is_retried(both, status):
    run = both.play(HttpError(status), HttpError(status), "Done.")
    assert (run.text, run.rounds) == ("Done.", 1)


def test_a_lasting_failure_keeps_the_results_and_is_retried_in_one_layer(every):
    agent = every.agent()
    every.fake.add(call("order"), *[HttpError(529, "Overloaded")] * 3, "Ordered.")
    run = every.ask(agent)
    assert (run.reason, len(every.requests), outcomes(run)) == ("api_error", 4, [("ok", None)])
    assert (run.error.status, run.error.type, run.error.message) == (529, "overloaded_error", "Overloaded")
    with pytest.raises(NoAnswer, match=r"Overloaded \(request req_\d+\)"):
        _ = run.text
    assert (every.ask(agent, after=run).text, every.shop.orders) == ("Ordered.", [("A", 1)])


@pytest.mark.parametrize("retries", [0, 4])
def test_the_clients_max_retries_is_followed(both, retries):
    both.play(HttpError(500), times=9, client=both.client(max_retries=retries))
    assert len(both.requests) == retries + 1


@pytest.mark.parametrize(
    "error",
    [
        HttpError(400, headers={"x-should-retry": "true"}),
        HttpError(401),
        HttpError(402),
        HttpError(404),
        HttpError(413),
        HttpError(429, error_code="enforced_spend_limit_reached"),
        HttpError(500, headers={"x-should-retry": "false"}),
    ],
)
def test_a_final_failure_is_not_retried(both, error):
    run = both.play(error, "Never.")
    assert (run.reason, run.error.status, len(both.requests)) == ("api_error", error.status, 1)
    assert run.error.request_id.startswith("req_")


def test_the_server_may_ask_for_a_retry(both):
    assert both.play(HttpError(403, headers={"x-should-retry": "true"}), "Done.").text == "Done."


def test_retry_after_is_honoured(both, waits):
    date = format_datetime(datetime.now(UTC) + timedelta(seconds=600), usegmt=True)
    headers = [{"retry-after": "47"}, {"retry-after-ms": "1500", "retry-after": "2"}, {"retry-after": date}]
    both.play(*(HttpError(429, headers=h) for h in headers), "Done.", client=both.client(max_retries=3))
    assert waits == [47, 1.5, pytest.approx(600, abs=100)]


@pytest.mark.parametrize("wait", ["0", "-1", "nan", "Wed, 21 Oct 2015 07:28:00 GMT"])
@pytest.mark.parametrize("header", ["retry-after", "retry-after-ms"])
def test_a_wait_of_nothing_gets_the_usual_backoff(one, waits, header, wait):
    one.play(HttpError(429, headers={header: wait}), times=3)
    assert 0 < waits[0] < waits[1]


def test_a_wait_past_the_deadline_is_not_begun(both, waits):
    run = both.play(HttpError(429, retry_after=47), "Never.", limits=Limits(seconds=40))
    assert (run.reason, run.error.type, waits) == ("api_error", "rate_limit_error", [])


@pytest.mark.parametrize("cut", ["drop", "end", "error"])
def test_a_broken_reply_runs_nothing_and_is_asked_for_again(every, cut):
    run = every.play(Reply("Ordering", call("order", qty=1), cut=cut), call("order", qty=12), "Done.")
    assert (run.text, run.rounds, every.shop.orders) == ("Done.", 2, [("A", 12)])
    if every.streamed:
        assert [type(event) for event in every.events[:2]] == [TextDelta, Retrying]


@pytest.mark.parametrize("cut", ["drop", "end", "error"])
def test_broken_replies_end_the_run(every, cut):
    run = every.play(Reply(call("order", qty=1), cut=cut), times=9)
    assert (run.reason, len(every.requests), run.calls, run.last_text) == ("api_error", 3, [], "")


def test_a_server_that_is_down_ends_the_run(every):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        run = every.play(client=every.client(f"http://127.0.0.1:{closed.getsockname()[1]}"))
    assert (run.reason, run.error.type) == ("api_error", "connection_error")


def test_a_key_that_the_server_echoes_is_masked(both, caplog):
    run = both.play(HttpError(401, "dummy-key is not known here"))
    assert run.error.message == "*** is not known here"
    assert "dummy-key" not in caplog.text


STALE = HttpError(400, "messages.1.content.0: Invalid `signature` in `thinking` block. The block is bound to…")


def test_a_rejected_signature_drops_the_thinking(every):
    run = every.play([THOUGHT, call("order")], STALE, [THOUGHT, "Done."], model=BINDING_MODEL)
    assert (run.text, every.shop.orders) == ("Done.", [("A", 1)])
    assert ["thinking" in str(request["messages"]) for request in every.requests] == [False, True, False]
    assert run.messages[:-1] == every.requests[2]["messages"]


def test_a_rejected_signature_is_retried_once(both):
    run = both.play([THOUGHT, call("lookup")], STALE, STALE, "Never.", model=BINDING_MODEL)
    assert (run.reason, len(both.requests)) == ("api_error", 3)


MARKER = {"type": "ephemeral"}


def test_caching_is_on_by_default_and_leaves_the_history_alone(every):
    every.play(call("lookup"), "Done.")
    first, second = every.requests
    assert first["cache_control"] == second["cache_control"] == MARKER
    assert second["messages"][:1] == first["messages"] == [user("Go.")]


def test_caching_can_be_turned_off(both):
    both.play("Done.", cache=False)
    assert "cache_control" not in str(both.requests[0])


@pytest.mark.parametrize(("theirs", "ours"), [(3, True), (4, False)])
def test_caching_stays_within_four_markers(both, theirs, ours):
    both.play(call("lookup"), "Done.", system=[text(str(n), cache_control=MARKER) for n in range(theirs)])
    assert ["cache_control" in request for request in both.requests] == [ours, ours]


def test_caching_gives_way_to_a_marker_on_the_last_block(both):
    both.fake.add(call("lookup"), "Done.")
    both.ask(both.agent(), [text("Go.", cache_control=MARKER | {"ttl": "1h"})])
    assert ["cache_control" in request for request in both.requests] == [False, True]


def test_where_automatic_caching_is_rejected_the_last_block_is_marked(both):
    run = both.play(HttpError(400, "cache_control: Extra inputs are not permitted"), call("lookup"), "Done.")
    assert [str(request).count("cache_control") for request in both.requests] == [1, 1, 1]
    assert both.requests[2]["messages"][-1]["content"][-1]["cache_control"] == MARKER
    assert "cache_control" not in str(run.messages)
