"""Agents in the places where they live: threads, loops, forks and scripts."""

import asyncio
import contextvars
import copy
import gc
import os
import subprocess
import sys
import textwrap
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import IMAGE, MODEL, Shop, assistant, outcomes, result, text, use, user

from toolbound import Agent, AsyncAgent, DefinitionError, InvalidHistory, Limits, tool
from toolbound.testing import FakeClaude, call


def echo(request):
    """Look up what the prompt names, and answer with the result."""
    return request.results[0]["content"] if request.results else call("lookup", sku=request["messages"][0]["content"])


def script(source, fake, host="127.0.0.1"):
    env = os.environ | {"ANTHROPIC_BASE_URL": fake.url.replace("127.0.0.1", host), "ANTHROPIC_API_KEY": "dummy-key"}
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", textwrap.dedent(source)]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)


def test_a_conversation_goes_on_after_a_run(every):
    agent = every.agent(system="Be brief.")
    every.fake.add(call("lookup"), "Seven.", "Yes.")
    first = every.ask(agent, "Stock?")
    expected = [*copy.deepcopy(first.messages), user("Sure?")]
    first.messages.clear()
    first.calls[0].input["sku"] = "edited"
    second = every.ask(agent, "Sure?", after=first)
    assert (every.requests[2]["messages"], every.requests[2]["system"]) == (expected, "Be brief.")
    assert (second.text, second.rounds, second.calls, second.id != first.id) == ("Yes.", 1, [], True)


def test_history_may_hold_sdk_objects_and_is_not_changed(one):
    one.fake.add([text("Hm."), use("t")], "Done.", "Done.")
    message = one.client().messages.create(model=MODEL, max_tokens=9, messages=[user("Hi.")])
    expected = [user("Hi."), assistant("Hm.", use("t")), user(result("t")), user(IMAGE, "This?")]
    for reply in (message, {"role": "assistant", "content": message.content}):
        history = [user("Hi."), reply, user(result("t"))]
        before = copy.deepcopy(history)
        one.ask(one.agent(), [IMAGE, text("This?")], history=history)
        assert (one.requests[-1]["messages"], history) == (expected, before)


def test_a_broken_history_is_repaired_with_a_warning(both, caplog):
    history = [{"role": "system", "content": "Be brief."}, user("Order."), assistant(use("t", "order")), assistant()]
    before = copy.deepcopy(history)
    both.fake.add("It may have.", "Yes.")
    agent = both.agent()
    both.ask(agent, after=both.ask(agent, "Did it work?", history=history))
    assert both.requests[0].results[0]["content"].startswith("Outcome unknown")
    assert ([request["system"] for request in both.requests], history) == (["Be brief."] * 2, before)
    assert [(record.levelname, record.event) for record in caplog.records] == [("WARNING", "repair")]


def test_a_history_that_cannot_be_mended_fails_locally(both):
    with pytest.raises(InvalidHistory, match=r"messages\.1\.role.*narrator") as caught:
        both.ask(both.agent(), history=[assistant(), {"role": "narrator", "content": "Meanwhile"}])
    assert ([finding.code for finding in caught.value.findings], both.requests) == (["unknown_role"], [])


@pytest.mark.parametrize(
    ("prompt", "options", "error", "says"),
    [
        (" ", {}, InvalidHistory, "empty"),
        ([], {"history": [user("Hi."), assistant("Hello.")]}, InvalidHistory, "empty"),
        (None, {}, DefinitionError, "text or a list"),
        ([user("Hi.")], {}, DefinitionError, "history="),
        ("Hi.", {"history": "earlier"}, DefinitionError, "list of messages"),
        ("Hi.", {"caller": "u17"}, DefinitionError, "Caller"),
        ("Hi.", {"run_id": "a\nb"}, DefinitionError, "run_id"),
        ("Hi.", {"dep": 1}, TypeError, "dep"),
    ],
)
def test_misuse_of_run_is_an_exception(both, prompt, options, error, says):
    with pytest.raises(error, match=says):
        both.ask(both.agent(), prompt, **options)
    assert both.requests == []


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"params": {"messages": []}}, "history="),
        ({"params": {"metadata": {"n": float("nan")}}}, "JSON has no nan"),
        ({"on_tool_error": "raise"}, "on_tool_error"),
        ({"thinking": {"type": "adaptive"}, "model": "claude-haiku-4-5"}, "no thinking mode"),
        ({"thinking": {"type": "enabled", "budget_tokens": 16_000}}, "budget"),
        ({"limits": {"rounds": 3}}, "Limits"),
        ({"model": ""}, "model"),
    ],
)
def test_misuse_of_the_constructor_is_an_exception(one, options, says):
    with pytest.raises(DefinitionError, match=says):
        one.agent(**options)


def test_each_class_needs_its_kind_of_client(one):
    with pytest.raises(DefinitionError, match="needs an async client"):
        AsyncAgent(MODEL, client=one.client())
    with pytest.raises(DefinitionError, match="needs a sync client"):
        Agent(MODEL, client=one.fake.async_client())


def test_a_missing_key_is_an_exception():
    with Agent(MODEL) as agent, pytest.raises(DefinitionError, match="ANTHROPIC_API_KEY"):
        agent.run("Hi.")


def test_params_betas_and_overrides_reach_the_request(every):
    agent = every.agent([], system="Old.", params={"betas": ["a-1", "b-2"], "metadata": {"user_id": "u"}})
    every.fake.add(call("lookup"))
    assert every.ask(agent, system="New.", limits=Limits(rounds=1)).reason == "max_rounds"
    (request,) = every.requests
    assert (request["system"], request["metadata"], request["max_tokens"]) == ("New.", {"user_id": "u"}, 16_000)
    assert (request.headers["anthropic-beta"], request.keys() & {"betas", "tools"}) == ("a-1,b-2", set())


def test_a_long_reply_is_streamed_even_for_run(one):
    assert one.play("Done.", max_tokens=64_000).text == "Done."
    assert one.requests[0]["stream"] is True


def test_each_message_is_encoded_once(one, monkeypatch):
    from toolbound._model import request

    encoded, encode = [], request.to_json
    monkeypatch.setattr(request, "to_json", lambda value: encoded.append(value) or encode(value))
    run = one.play(*(call("lookup", sku=str(n)) for n in range(30)), "Done.", limits=Limits(rounds=40))
    assert [value for value in encoded if "role" in value] == run.messages[:-1]


def test_context_variables_reach_tools(every):
    tenant = contextvars.ContextVar("tenant")

    async def from_task():
        return tenant.get()

    tools = [
        tool(f, name=n, description="Tell.", effect="read") for n, f in [("a", from_task), ("b", lambda: tenant.get())]
    ]
    tenant.set("acme")
    every.runner = asyncio.Runner()
    assert [c.result for c in every.play([call("a"), call("b")], "Done.", tools=tools).calls] == ["acme", "acme"]


def test_the_sync_agent_works_inside_a_running_loop(one):
    async def notebook_cell():
        return one.play(call("lookup"), "Seven.").text

    assert asyncio.run(notebook_cell()) == "Seven."


def test_one_agent_serves_many_threads():
    with FakeClaude(then=echo) as fake, Agent(MODEL, Shop().tools, client=fake.client()) as agent:
        with ThreadPoolExecutor(16) as pool:
            answers = list(pool.map(lambda n: agent.run(f"S{n}").text, range(64)))
        assert answers == [f'{{"sku":"S{n}","stock":7}}' for n in range(64)]


def test_one_agent_serves_many_tasks_and_one_loop_after_another(monkeypatch):
    async def many():
        return [run.text for run in await asyncio.gather(*(agent.run(f"S{n}") for n in range(32)))]

    with FakeClaude(then=echo) as fake:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", fake.url)
        monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy-key")
        agent = AsyncAgent(MODEL, Shop().tools)
        assert asyncio.run(many()) == asyncio.run(many()) == [f'{{"sku":"S{n}","stock":7}}' for n in range(32)]
        assert len(fake.requests) == 128


def test_a_tool_may_run_the_agent_that_called_it(one):
    inner = tool(lambda: agent.run("Inner.").text, name="inner", description="Ask.", effect="read")

    @tool(effect="read")
    async def blocking() -> str:
        """Would block the loop that it waits for."""
        return agent.run("Inner.").text

    agent = one.agent([inner, blocking])
    one.fake.add(call("inner"), "From inside.", call("blocking"), "Done.")
    run = one.ask(agent)
    assert (run.calls[0].result, outcomes(run)[1]) == ("From inside.", ("failed", "exception"))


@pytest.mark.parametrize("client", ["None", "anthropic.Anthropic(max_retries=0)"])
@pytest.mark.slow
def test_an_agent_works_after_a_fork(client):
    source = f"""
        import os, anthropic
        from toolbound import Agent, tool

        lookup = tool(lambda sku: sku, name="lookup", description="Echo.", effect="read")
        agent = Agent("m", [lookup], client={client})
        assert agent.run("before").text == "before"
        children = []
        for _ in range(3):
            if (pid := os.fork()) == 0:
                children = None
                break
            children.append(pid)
        for n in range(15):
            assert agent.run(f"{{os.getpid()}}-{{n}}").text == f"{{os.getpid()}}-{{n}}"
        if children:
            print([os.waitpid(pid, 0)[1] for pid in children], agent.run("after").text)
    """
    with FakeClaude(then=echo) as fake:
        done = script(source, fake)
    assert (done.stdout, done.stderr) == ("[0, 0, 0] after\n", "")
    assert len(fake.requests) == 2 * (2 + 4 * 15)


def test_agents_that_are_dropped_leave_no_connection_and_no_warning_and_never_import_the_sdk():
    source = """
        import asyncio, gc, os, sys
        from toolbound import Agent, AsyncAgent, tool

        lookup = tool(lambda sku: sku, name="lookup", description="Echo.", effect="read")

        async def open_files_after(runs):
            for _ in range(runs):
                await AsyncAgent("m", [lookup]).run("A")
                Agent("m", [lookup]).run("A")
            gc.collect()
            await asyncio.sleep(0.2)
            return len(os.listdir("/dev/fd"))

        async def main():
            few = await open_files_after(1)
            print(await open_files_after(20) - few < 5, (await kept.run("B")).text)

        kept = AsyncAgent("m", [lookup])
        asyncio.run(main())
        print("anthropic" in sys.modules)
    """
    with FakeClaude(then=echo) as fake:
        done = script(source, fake)
    assert (done.stdout, done.stderr) == ("True B\nFalse\n", "")


@pytest.mark.parametrize("journal", [None, "runs.db"])
@pytest.mark.one_in(2)
def test_a_finished_run_frees_its_history_without_the_garbage_collector(journal, tmp_path):
    source = f"""
        import asyncio, gc
        from toolbound import AsyncAgent, tool
        from toolbound._core.state import State

        async def read(sku):
            return sku

        async def main():
            for function, effect in [(read, "read"), (lambda sku: sku, "write")]:
                lookup = tool(function, name="lookup", description="Echo.", effect=effect)
                journal = {journal and str(tmp_path / journal)!r}
                async with AsyncAgent("m", [lookup], journal=journal, on_event=lambda ctx, event: None) as agent:
                    print((await agent.run("A")).text)
                    async with agent.stream("B") as stream:
                        print([event async for event in stream][-1].run.text)

        gc.set_debug(gc.DEBUG_SAVEALL)
        asyncio.run(main())
        gc.collect()
        print(sum(type(each) is State for each in gc.garbage))
    """
    with FakeClaude(then=echo) as fake:
        assert script(source, fake).stdout.split() == ["A", "B", "A", "B", "0"]


@pytest.mark.parametrize("run", ["Agent('m', [hang]).run('Go.')", "asyncio.run(AsyncAgent('m', [hang]).run('Go.'))"])
@pytest.mark.one_in(2)
def test_a_hung_tool_does_not_block_the_interpreters_exit(run):
    source = f"""
        import asyncio, time
        from toolbound import Agent, AsyncAgent, tool

        hang = tool(lambda: time.sleep(3600), name="hang", description="Hang.", effect="read", timeout=0.05, retries=0)
        print({run}.calls[0].reason)
    """
    with FakeClaude(call("hang"), "Done.") as fake:
        done = script(source, fake)
    assert (done.returncode, done.stdout, done.stderr) == (0, "timeout\n", "")


def test_an_agent_works_and_closes_after_the_main_thread_has_ended(tmp_path):
    source = f"""
        import atexit, threading
        from toolbound import Agent, tool

        def work():
            threading.main_thread().join()
            print(agent.run("A1").text)

        @tool(effect="read", description="Look up.")
        def lookup(sku: str) -> str:
            return sku.lower()

        agent = Agent("m", [lookup], journal={str(tmp_path / "runs.db")!r})
        atexit.register(agent.close)
        threading.Thread(target=work).start()
    """
    with FakeClaude(then=echo) as fake:
        # A name, since asyncio looks names up in its pool.
        done = script(source, fake, host="localhost")
    assert (done.stdout, done.stderr) == ("a1\n", "")


def test_an_agent_works_in_an_exit_handler():
    source = """
        import atexit

        # Handlers run last to first, so this one comes after any that a library adds.
        atexit.register(lambda: print(agent.run("Go.").text))
        from toolbound import Agent

        agent = Agent("m")
        print(agent.run("Go.").text)
    """
    with FakeClaude("First.", "Last.") as fake:
        done = script(source, fake)
    assert (done.stdout, done.stderr) == ("First.\nLast.\n", "")


def test_a_closed_or_forgotten_agent_leaves_no_threads(one):
    for closes in (True, False):
        before = set(threading.enumerate())
        one.fake.add(call("lookup"), "Done.")
        agent = Agent(MODEL, one.shop.tools, client=one.client())
        agent.run("Go.")
        ours = [thread for thread in set(threading.enumerate()) - before if thread.name.startswith("toolbound")]
        if closes:
            agent.close()
        else:
            del agent
            gc.collect()
        for thread in ours:
            thread.join(30)
        assert len(ours) >= 2
        assert not any(thread.is_alive() for thread in ours)


def test_nothing_of_a_run_is_kept(every):
    class Deps:
        pass

    agent, deps = every.agent(), Deps()
    every.fake.add(call("order"), "Done.")
    run = every.ask(agent, deps=deps)
    kept = [weakref.ref(deps), weakref.ref(run._state)]
    del deps, run
    every.events = []
    every.fake.add("Again.")
    every.ask(agent)
    gc.collect()
    assert [reference() for reference in kept] == [None, None]


@pytest.mark.parametrize(("suffix", "reason"), [("", None), ("/", None), ("/gateway", "api_error")])
def test_the_base_urls_path_is_kept(both, suffix, reason):
    assert both.play("Done.", client=both.client(both.fake.url + suffix)).reason == reason
