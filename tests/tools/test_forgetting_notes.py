"""Forgetting a caller erases the notes that the SDK's memory tool keeps for them."""

import asyncio
import json

import pytest
from anthropic.lib.tools import BetaAbstractMemoryTool
from anthropic.tools.memory import BetaAsyncLocalFilesystemMemoryTool, BetaLocalFilesystemMemoryTool
from serving import Api, in_thread
from support import MODEL, cli

from toolbound import Agent, AsyncAgent, Caller, RunConflict, Tool, ToolboundError, TransientError, tool
from toolbound.service import create_app
from toolbound.testing import call

ANN = Caller("ann", tenant="shop-a")
OTHERS = {"bob": Caller("bob", tenant="shop-a"), "namesake": Caller("ann"), "nobody": None}


@pytest.fixture(params=[BetaLocalFilesystemMemoryTool, BetaAsyncLocalFilesystemMemoryTool], ids=["sync", "async"])
def memory(request, tmp_path):
    return request.param(base_path=str(tmp_path / "memory"))


def save(one, agent, text, caller, path="/memories/a b/c/d.md"):
    one.fake.add(call("memory", command="create", path=path, file_text=text), "Saved.")
    return agent.run("Remember.", caller=caller)


def kept(tmp_path):
    return {path.read_text() for path in (tmp_path / "memory").rglob("*.md")}


def own_storage(**methods):
    return type(
        "Memory", (BetaAbstractMemoryTool,), dict.fromkeys(BetaAbstractMemoryTool.__abstractmethods__) | methods
    )()


@pytest.mark.parametrize("has_journal", [True, False])
def test_only_that_callers_notes_go(one, memory, tmp_path, journal, has_journal):
    agent = one.agent([memory], journal=journal if has_journal else None)
    for text, caller in (OTHERS | {"ann": ANN}).items():
        save(one, agent, text, caller)
    assert [agent.forget(caller=ANN), kept(tmp_path), agent.forget(caller=ANN)] == [has_journal, set(OTHERS), 0]


def test_a_sub_agents_notes_go_too_and_from_an_async_agent(one, memory, tmp_path):
    save(one, one.agent([memory]), "ann", ANN)
    clerk = AsyncAgent(MODEL, [memory]).as_tool("clerk", "Ask a clerk.")
    asyncio.run(AsyncAgent(MODEL, [clerk]).forget(caller=ANN))
    assert kept(tmp_path) == set()


def test_notes_outlast_a_conversation_and_a_refusal(one, memory, tmp_path, journal):
    def pay() -> str:
        """Pay."""
        raise TransientError("The bank hung up.")

    agent = one.agent([memory, tool(pay)], journal=journal)
    agent.forget(conversation=save(one, agent, "ann", ANN).conversation)
    one.fake.add(call("pay"), "Unsure.")
    agent.run("Pay.", caller=ANN)
    with pytest.raises(RunConflict):
        agent.forget(caller=ANN)
    assert kept(tmp_path) == {"ann"}


def test_a_memory_that_is_shared_on_purpose_is_left_alone(journal):
    commands = []
    shared = Tool.from_schema({"type": "memory_20250818", "name": "memory"}, lambda input: commands.append(input))
    with Agent(MODEL, [shared], journal=journal) as agent:
        assert (agent.forget(caller=ANN), commands) == (0, [])


def test_a_storage_without_folders_is_emptied_note_by_note(one):
    notes = {}
    memory = own_storage(
        create=lambda self, command: notes.update({command.path: command.file_text}) or "saved",
        view=lambda self, command: "\n".join(notes) if command.path == "/memories" else notes[command.path],
        delete=lambda self, command: notes.pop(command.path),
    )
    agent = one.agent([memory])
    for text, caller, path in ("1", ANN, "a b.md"), ("2", ANN, "c/d.md"), ("bob", OTHERS["bob"], "a b.md"):
        save(one, agent, text, caller, f"/memories/{path}")
    agent.forget(caller=ANN)
    assert [*notes.values()] == ["bob"]


@pytest.mark.parametrize("listing", [json.dumps, ", ".join, lambda paths: "".join(f"{p} (3 bytes)\n" for p in paths)])
def test_notes_that_are_listed_otherwise_are_erased_or_reported(one, listing):
    notes = {}
    memory = own_storage(
        create=lambda self, command: notes.update({command.path: command.file_text}) or "saved",
        view=lambda self, command: listing([path for path in notes if path.startswith(command.path)]),
        delete=lambda self, command: notes.pop(command.path, "gone"),
    )
    agent = one.agent([memory])
    for text, caller, path in ("1", ANN, "a.md"), ("2", ANN, "b.md"), ("bob", OTHERS["bob"], "a.md"):
        save(one, agent, text, caller, f"/memories/{path}")
    agent.forget(caller=ANN)
    assert [*notes.values()] == ["bob"]
    save(one, agent, "3", ANN)
    type(memory).delete = lambda self, command: "Error: read-only."
    with pytest.raises(ToolboundError, match="could not be erased"):
        agent.forget(caller=ANN)


def test_an_outage_of_the_storage_is_no_erasure(one):
    def delete(self, command):
        raise ConnectionError

    with pytest.raises(ToolboundError, match="notes of the tool `memory` could not be erased"):
        one.agent([own_storage(delete=delete)]).forget(caller=ANN)


def test_the_command_erases_the_notes_of_the_agent_that_it_is_given(one, memory, tmp_path, journal):
    save(one, one.agent([memory], journal=journal), "ann", ANN)
    (tmp_path / "noting.py").write_text(
        "from anthropic.tools.memory import BetaLocalFilesystemMemoryTool\nfrom toolbound import Agent\n"
        f"agent = Agent({MODEL!r}, [BetaLocalFilesystemMemoryTool({str(tmp_path / 'memory')!r})], journal={journal!r})"
    )
    said = cli(
        "runs", "forget", "--caller", "ann", "--tenant", "shop-a", "--agent", "noting:agent", cwd=tmp_path
    ).stdout
    assert (said, kept(tmp_path)) == ("Erased 1 run.\n", set())


def test_the_service_erases_a_callers_notes(one, memory, tmp_path, journal):
    save(one, one.agent([memory], journal=journal), "ann", ANN)
    agent = AsyncAgent(MODEL, [memory], client=one.fake.async_client(), journal=journal)
    app = create_app(agent, authenticate={"ops": Caller("ops", ["runs:approve"], tenant="shop-a")}.get)
    with in_thread(app) as url, Api(url, "ops") as ops:
        assert (ops.delete("/v1/callers/ann").json(), kept(tmp_path)) == ({"runs": 1}, set())
