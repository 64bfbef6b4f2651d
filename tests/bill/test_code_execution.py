"""The API's own code execution: scripts run to their end, and what only the code reads costs no context."""

import json
from itertools import count

import pytest
from support import assistant, outcomes, result, use, user
from windowed import is_summary_request, said

from toolbound import Compacted, Limits, history, tool
from toolbound.testing import HttpError, Reply, call

CODE = {"type": "code_execution_20260120", "name": "code_execution"}
BOX = {"id": "container_1", "expires_at": "2099-01-01T00:00:00Z"}
FOR_CODE = {"allowed_callers": [CODE["type"]]}
UNCOUNTED = {"input_tokens": 0, "output_tokens": 0}
TOO_HEAVY = HttpError(413, "Request exceeds the maximum size")


@tool(effect="read", **FOR_CODE)
def get_order(id: int) -> int:
    """Read an order's amount."""
    return 5


@tool(effect="read", **FOR_CODE)
def export(length: int) -> str:
    """Read that many characters."""
    return "#" * length


def start(script):
    return {"type": "server_tool_use", "id": f"srvtoolu_{script}", "name": "code_execution", "input": {"code": "..."}}


def from_code(block, script=1):
    return block | {"caller": {"type": CODE["type"], "tool_id": f"srvtoolu_{script}"}}


def ended(script=1):
    output = {"type": "code_execution_result", "stdout": "done", "stderr": "", "return_code": 0, "content": []}
    return {"type": "code_execution_tool_result", "tool_use_id": f"srvtoolu_{script}", "content": output}


def pauses(*batches, script=1):
    """The replies of a script that awaits each list of calls in turn. The model is sampled only for the first."""
    first, *rest = ([from_code(block, script) for block in batch] for batch in batches)
    later = (Reply(*batch, container=BOX, usage=UNCOUNTED) for batch in rest)
    return [Reply(start(script), *first, container=BOX, usage={"input_tokens": 500, "output_tokens": 50}), *later]


def answer(text="Done.", script=1, tokens=600):
    return Reply(ended(script), text, usage={"input_tokens": tokens, "output_tokens": 5})


def lookups(times):
    return pauses(*([call("get_order", id=n)] for n in range(times)))


def exports(*lengths, script=1):
    return pauses(*([call("export", length=length)] for length in lengths), script=script)


def taking(most, *replies):
    """An endpoint that refuses a request of more than `most` bytes."""
    left = iter(replies)
    return lambda request: TOO_HEAVY if len(said(request)) > most else next(left)


@pytest.mark.parametrize("times", [30, 300])
@pytest.mark.one_in(2)
def test_a_script_with_many_lookups_is_answered(one, journal, times):
    one.fake.add(*lookups(times), answer())
    agent = one.agent([CODE, get_order], journal=journal)
    run = one.ask(agent)
    assert run.status == "answered" and outcomes(run) == [("ok", None)] * times
    assert run.rounds == one.wait(agent.get(run.id)).rounds == len(one.requests) == times + 1


def test_a_script_does_not_bring_on_the_closing_round(one):
    run = one.play(*lookups(30), answer(), tools=[CODE, get_order], limits=Limits(rounds=3, wrap_up=True))
    assert run.status == "answered"
    assert not any("tool_choice" in request for request in one.requests)


def test_each_new_script_uses_up_a_round(one):
    def again(n):
        return Reply(ended(n - 1), start(n), from_code(call("get_order", id=n), n), container=BOX)

    run = one.play(*lookups(5), again(2), again(3), tools=[CODE, get_order], limits=Limits(rounds=3))
    assert (run.reason, run.error, run.rounds) == ("max_rounds", None, 7)


def test_gathered_calls_all_run_and_leave_room_for_the_models_own(one):
    gathered = [from_code(call("get_order", id=n)) for n in range(100)]
    reply = Reply(start(1), *gathered, call("get_order", id=100), container=BOX)
    assert outcomes(one.play(reply, answer(), tools=[CODE, get_order])) == [("ok", None)] * 101


def test_a_script_may_poll(one):
    run = one.play(*pauses(*[[call("get_order", id=1)]] * 10), answer(), tools=[CODE, get_order])
    assert run.status == "answered" and "Automatic note" not in said(one.requests)


def test_the_model_itself_is_still_stopped_for_repeating(one):
    again = call("get_order", id=7)
    assert one.play(*lookups(2), [ended(), again], again, again, tools=[CODE, get_order]).reason == "repeating"


@pytest.mark.slow
def test_an_endless_script_is_stopped_and_its_conversation_goes_on(one):
    ids = count()
    one.fake.add(*pauses(*([call("get_order", id=next(ids)) for _ in range(40)] for _ in range(33))), "Sorry.")
    agent = one.agent([CODE, get_order])
    run = one.ask(agent)
    assert (run.reason, run.error.type) == ("max_rounds", "code_calls") and "1,280 calls" in run.error.message
    assert outcomes(run) == [("ok", None)] * 1280 + [("not_run", "max_rounds")] * 40
    assert one.ask(agent, after=run).text == "Sorry."


@pytest.mark.slow
def test_a_script_that_polls_for_ever_is_stopped(one):
    run = one.play(*pauses(*[[call("get_order", id=1)]] * 510), tools=[CODE, get_order])
    assert (run.reason, run.error.type, run.rounds) == ("max_rounds", "code_calls", 502)


@pytest.mark.parametrize("at_once", [1, 70])
def test_a_script_makes_no_more_writes_than_one_reply_may(one, at_once):
    writes = [call("order", qty=n) for n in range(70)]
    batches = [writes[n : n + at_once] for n in range(0, 70, at_once)]
    one.fake.add(*pauses([call("get_order", id=1)], *batches), [ended(), call("order", qty=99)], "Done.")
    run = one.ask(one.agent([CODE, get_order, one.shop.order]))
    assert [qty for _, qty in one.shop.orders] == [*range(64), 99]
    assert outcomes(run)[65:71] == [("not_run", "too_many_calls")] * 6


def test_code_gets_a_large_result_whole(one):
    @tool(effect="read", **FOR_CODE)
    def report() -> list:
        """Every sale."""
        return [{"order": f"SO-{n:05}", "amount": 10} for n in range(20_000)]

    def sandbox(request):
        return answer(str(sum(row["amount"] for row in json.loads(request.results[0]["content"]))))

    assert one.play(*pauses([call("report")]), sandbox, tools=[CODE, report]).text == "200000"


def test_results_for_code_set_off_no_compaction_in_a_later_turn(one):
    one.fake.add(*exports(40_000, 40_000), answer(), "Yes.")
    agent = one.agent([CODE, export], limits=Limits(context=3000))
    earlier = one.ask(agent).messages
    # Nothing is known of an imported history's tokens, so they are estimated.
    assert one.ask(agent, history=earlier).text == "Yes."
    assert one.requests[-1]["messages"][:-1] == earlier


def test_a_compaction_keeps_a_turn_whose_bulk_only_code_has_read(every):
    # A reply that ran a server tool counts its input once for each pass.
    every.fake.add("word " * 2500, *exports(40_000), answer(tokens=2 * 3500), "They talked.", "Yes.")
    agent = every.agent([CODE, export], limits=Limits(context=3400))
    run = every.ask(agent, "First.")
    run = every.ask(agent, "Second.", after=run)
    assert every.ask(agent, "Third.", after=run).text == "Yes."
    sent = said(every.requests[-1])
    assert "They talked." in sent and "word word" not in sent and "#" * 40_000 in sent
    assert all(event.after > 0 for event in every.events if isinstance(event, Compacted))


def test_a_summary_in_pieces_does_not_quote_results_for_code(one):
    too_long = HttpError(400, "prompt is too long: 9000 tokens > 8000 maximum")
    one.fake.add(*exports(40_000), answer("word " * 2500, tokens=3500), too_long)
    one.fake._then = lambda request: "They talked." if is_summary_request(request) else "Yes."
    agent = one.agent([CODE, export], limits=Limits(context=3000))
    assert one.ask(agent, after=one.ask(agent)).text == "Yes."
    pieces = [request for request in one.requests if "<transcript>" in said(request)]
    assert "word word" in said(pieces) and "##" not in said(pieces)


def test_only_the_models_own_result_is_clipped_beside_one_for_code(one):
    both = Reply(start(1), from_code(call("export", length=40_000)), call("export", length=40_000), container=BOX)
    too_long = HttpError(400, "prompt is too long: 11000 tokens > 5000 maximum")
    assert one.play(both, too_long, answer(), tools=[CODE, export]).text == "Done."
    for_code, for_model = (len(block["content"]) for block in one.requests[-1].results)
    assert for_code == 40_000 and for_model < 20_000


def test_results_are_not_resent_once_their_code_has_ended(every, journal):
    every.fake.add(*exports(*[40_000] * 8), answer(), "Yes.", "Yes.")
    agent = every.agent([CODE, export], journal=journal)
    first = every.ask(agent)
    assert said(every.requests[-1]).count("#") == 320_000
    second = every.ask(agent, after=first.id)
    assert not any(isinstance(event, Compacted) for event in every.events)
    every.ask(agent, after=second.id)
    assert len(said(every.requests[-1])) < 10_000
    assert every.requests[-1]["messages"][:-2] == every.requests[-2]["messages"]
    assert [len(each.result) for each in every.wait(agent.get(first.id)).calls] == [40_000] * 8


@pytest.mark.parametrize("compaction", ["summarize", None])
def test_a_script_may_read_more_than_one_request_holds(one, compaction):
    one.fake._then = taking(100_000, *exports(*[40_000] * 7), answer())
    run = one.ask(one.agent([CODE, export], compaction=compaction))
    assert run.text == "Done."
    assert {request.results[0]["content"] for request in one.requests[1:]} == {"#" * 40_000}


def test_results_that_no_request_holds_stop_the_run_and_not_the_conversation(one):
    one.fake._then = taking(100_000, *pauses([call("export", length=40_000 + n) for n in range(5)]), *["Sorry."] * 9)
    agent = one.agent([CODE, export])
    run = one.ask(agent)
    assert run.reason == "api_error" and "have the tools return less" in run.error.message
    assert len(one.requests) == 2
    assert one.ask(agent, after=run).text == "Sorry."


def test_trim_does_not_count_results_for_code():
    def turn(asked):
        script = [assistant(start(1), asked), user(result("a", "#" * 100_000)), assistant(ended(), "Done.")]
        return [user("Hello."), assistant("Hi."), user("Add them up."), *script]

    for_code, direct = turn(from_code(use("a"))), turn(use("a"))
    assert history.trim(for_code, max_tokens=1000) == for_code
    assert history.estimate_tokens(for_code) < 1000 < 50_000 < history.estimate_tokens(direct)
    assert history.trim(direct, max_tokens=1000) == direct[2:]
