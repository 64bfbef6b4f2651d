"""An endpoint that cuts a long prompt without an error, and those that only seem to."""

import pytest
from support import Harness
from windowed import is_summary_request, said, talk

from toolbound import Agent, Retrying, TextDelta, tool
from toolbound.testing import Reply, call

READ = tool(lambda words: "word " * words, name="read", description="Read.", effect="read")


def tokens(value):
    return len(said(value)) // 4


class Endpoint:
    """Like Ollama, it drops the oldest messages and then cuts the last. `usage` makes its counts of what is left."""

    def __init__(self, window=10**9, usage=lambda read, new: {"input_tokens": read}, steps=()):
        self.window, self.usage, self.steps = window, usage, list(steps)
        self.probes = self.spent = 0

    def __call__(self, request):
        kept = list(request["messages"])
        while len(kept) > 1 and tokens(kept) > self.window:
            del kept[0]
        is_probe, is_whole = request["max_tokens"] == 1, tokens(request["messages"]) <= self.window
        self.probes += is_probe
        read = min(tokens(kept), self.window)
        step = "Whole." if is_whole else "Cut."
        if self.steps and not (is_probe or is_summary_request(request)):
            step = self.steps.pop(0)
        usage = {"output_tokens": 3} | self.usage(read, read if is_probe else tokens(kept[-1]))
        self.spent += sum(usage.values())
        return Reply(step, usage=usage)


@pytest.fixture
def one():
    with Harness("sync-json") as harness:
        yield harness


def agent_of(one, endpoint, model="qwen3", **options):
    one.fake._then = endpoint
    return Agent(model, [READ], client=one.fake.client(), **options)


@pytest.mark.parametrize("length", [300, 3000])
def test_a_growing_chat_is_compacted_and_never_answered_from_a_part(one, length):
    runs = [None]
    with agent_of(one, endpoint := Endpoint(2048)) as agent:
        for n in range(12_000 // length + 2):
            runs.append(talk(one, agent, 1, length, runs[-1], n))
    assert ({run.text for run in runs[1:]}, endpoint.probes) == ({"Whole."}, 1)
    assert sum(run.usage.total_tokens for run in runs[1:]) == endpoint.spent


def test_nothing_runs_from_a_reply_to_a_result_that_was_cut(one):
    with agent_of(one, Endpoint(2048, steps=[call("read", words=3000), call("read", words=1)])) as agent:
        run = agent.run("Go.")
    assert (run.text, len(run.calls)) == ("Whole.", 1)


@pytest.mark.parametrize("compaction", ["summarize", None])
def test_a_prompt_that_can_never_fit_stops_the_run(one, compaction):
    with agent_of(one, Endpoint(2048), compaction=compaction) as agent:
        run = agent.run("word " * 9000)
    assert (run.reason, run.error.type, run.last_text) == ("api_error", "prompt_cut", "")


@pytest.mark.parametrize(
    ("usage", "probes"),
    [
        (lambda read, new: {"input_tokens": read * 7 // 10}, 0),
        (lambda read, new: {"input_tokens": new, "cache_read_input_tokens": read - new}, 0),
        (lambda read, new: {"input_tokens": 0, "output_tokens": 0}, 0),
        (lambda read, new: {"input_tokens": 10}, 0),
        (lambda read, new: {"input_tokens": 1500}, 0),
        (lambda read, new: {"input_tokens": new, "output_tokens": read % 97}, 1),
    ],
    ids=["few tokens", "cached", "no usage", "fixed", "fixed and large", "without what is cached"],
)
def test_other_low_counts_change_nothing(one, usage, probes):
    with agent_of(one, endpoint := Endpoint(usage=usage)) as agent:
        run = talk(one, agent, 8, 6000)
    assert (len(run.messages), endpoint.probes) == (16, probes)


def test_a_scripted_count_for_a_long_first_prompt_is_no_window(one):
    with agent_of(one, Endpoint(usage=lambda read, new: {"input_tokens": 1500})) as agent:
        assert agent.run("word " * 9000).text == "Whole."


def test_a_stream_withdraws_the_reply_to_a_part(one):
    with agent_of(one, Endpoint(2048, steps=[call("read", words=3000)])) as agent, agent.stream("Go.") as stream:
        told = [getattr(event, "text", "|") for event in stream if isinstance(event, TextDelta | Retrying)]
    assert "".join(told) == "Cut.|Whole."


def test_claude_is_never_probed(one):
    with agent_of(one, endpoint := Endpoint(2048), "claude-sonnet-4-6") as agent:
        assert (agent.run("word " * 9000).text, endpoint.probes) == ("Cut.", 0)
