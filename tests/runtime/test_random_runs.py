"""Random replies, tool behaviour and cancellation, held to the promises."""

import asyncio
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BINDING_MODEL, FOUND, MODEL, SEARCH, SEARCHING, THOUGHT, Harness, assert_continuable, sized, text

from toolbound import Context, Limits, QuotaExceeded, ToolError, TransientError, tool
from toolbound.testing import HttpError, Reply

DEEDS = ["work"] * 4 + ["refuse", "flake", "crash", "quota", "hang", "huge"]
RUNNABLE = ("tool_use", "end_turn", "")

calls = st.fixed_dictionaries(
    {
        "type": st.just("tool_use"),
        "name": st.sampled_from(["read", "write", "write", "upsert", "nope", ""]),
        "input": st.fixed_dictionaries({"deed": st.sampled_from(DEEDS), "n": st.integers(0, 2)})
        | st.fixed_dictionaries({"deed": st.just("work"), "n": st.integers(0, 2)})
        | st.sampled_from([{}, {"deed": 1}, '{"deed": "wo', "[]"]),
    },
    optional={"id": st.sampled_from(["a", "b", "", "x.y"])},
)
texts = st.sampled_from(["Hm.", "", " ", "end \n", "\ud83c"]).map(text)
others = texts | st.sampled_from([THOUGHT, THOUGHT | {"signature": ""}, SEARCHING, FOUND, {"type": "hologram"}])
stop_reasons = st.sampled_from(
    [""] * 12
    + ["tool_use", "end_turn", "max_tokens", "pause_turn", "refusal", "stop_sequence", "compaction"]
    + ["schema_enforcement_failed", "model_context_window_exceeded", "server_timeout", "new", None]
)
replies = st.tuples(
    st.lists(calls | calls | others, max_size=5), stop_reasons, st.sampled_from([None] * 12 + ["drop", "end", "error"])
)
steps = st.lists(replies | replies | replies | st.sampled_from([429, 529, 401]), min_size=2, max_size=10)
limits = st.builds(
    Limits,
    rounds=st.integers(1, 9),
    tokens=st.sampled_from([None, None, 1500]),
    repeats=st.integers(1, 3),
    calls_per_round=st.integers(1, 6),
    parallel=st.integers(1, 3),
    wrap_up=st.booleans(),
)
options = st.fixed_dictionaries(
    {
        "model": st.sampled_from([MODEL, BINDING_MODEL]),
        "tool_choice": st.sampled_from([None] * 5 + ["any", "write", "none"]),
        "read_only": st.sampled_from([False] * 5 + [True]),
        "on_tool_error": st.sampled_from(["report"] * 3 + ["stop"]),
        "limits": limits,
    }
)


def make_tools(started):
    async def act(ctx: Context, deed: str, n: int, source: int = -1) -> object:
        """Do as told."""
        started.append((ctx.call_id, source))
        if deed == "hang":
            await asyncio.Event().wait()
        errors = {"refuse": ToolError, "flake": TransientError, "crash": KeyError, "quota": QuotaExceeded}
        if deed in errors:
            raise errors[deed]("no")
        return "x" * 900 if deed == "huge" else n

    kinds = {"read": "read", "write": "write", "upsert": "idempotent"}
    return [tool(act, name=name, effect=kinds[name], timeout=0.02, retries=1, max_result_chars=200) for name in kinds]


def as_step(step):
    if isinstance(step, int):
        return HttpError(step)
    content, stop_reason, cut = step
    # Marks the calls that must never run, so that it shows if one does.
    doomed = {"source": 0} if cut or stop_reason not in RUNNABLE else {}
    content = [
        b | {"input": b["input"] | doomed} if b.get("name") and isinstance(b["input"], dict) else b for b in content
    ]
    return Reply(*content, stop_reason=stop_reason, cut=cut)


def play(harness, agent, leave_after, after):
    if not harness.streamed:
        return harness.wait(agent.run("Go.", after=after))
    stream = agent.stream("Go.", after=after)

    async def read():
        async with stream:
            seen = 0
            async for _ in stream:
                if (seen := seen + 1) == leave_after:
                    asyncio.current_task().cancel()

    async def main():
        await asyncio.wait([asyncio.create_task(read())])

    if harness.asynchronous:
        harness.wait(main())
    else:
        with stream:
            for seen, _ in enumerate(stream, 1):
                if seen == leave_after:
                    break
    return stream.run


@pytest.mark.parametrize("mode", ["sync-json", "sync-stream", "async-json", "async-stream"])
@pytest.mark.sweep
@settings(max_examples=sized(15, 150))
@given(steps=steps, options=options, leave_after=st.none() | st.integers(1, 12))
def test_every_run_keeps_the_promises(mode, steps, options, leave_after):
    started = []
    with Harness(mode) as harness:
        harness.fake.add(*map(as_step, steps), *["Done."] * 20)
        agent, run = harness.agent([*make_tools(started), SEARCH], **options), None
        for _ in range(2):
            before, started[:] = len(harness.requests), []
            run = play(harness, agent, leave_after, run)
            assert harness.fake.rejections == []
            assert_continuable(run)

            bounds = options["limits"]
            assert run.status == ("stopped" if run.reason else "answered")
            assert run.rounds <= bounds.rounds
            assert len(harness.requests) - before <= 3 * bounds.rounds + 1
            assert all(call.outcome != "pending" for call in run.calls)
            assert Counter(call_id for call_id, _ in started) == {c.id: c.attempts for c in run.calls if c.attempts}
            assert all(source == -1 for _, source in started)

            writes = [call for call in run.calls if call.attempts and call.name != "read"]
            assert not (writes and options["read_only"])
            assert all(call.attempts == 1 for call in writes if call.name == "write")
            made = [(c.name, *sorted(c.input.items())) for c in writes if c.outcome in ("ok", "unknown")]
            assert len(made) == len(set(made))
