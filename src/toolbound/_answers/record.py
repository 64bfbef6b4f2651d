"""The calls that an answer can rest on: those of its run, and those in the history that the model was sent."""

from functools import cached_property
from typing import Literal, NamedTuple

from toolbound._answers.wording import has
from toolbound._core import wording
from toolbound._core.blocks import SERVER_CALLS, blocks_in
from toolbound._core.entries import ContextGiven, ToolFacts
from toolbound._core.state import State
from toolbound._core.text import text_of, to_json
from toolbound._core.values import Json

Fate = Literal["ok", "waiting", "failed"]

# A tool whose effect was not declared counts as a write, but these names leave no doubt.
_READS = (
    r"^(?:get|list|lookup|look_up|search|find|query|fetch|read|check(?!_?(?:out|in))|view|show|calc\w*|think)"
    r"(?:[_-]|$|(?-i:[A-Z]))"
)
_SERVER_READS = ("web_search", "web_fetch", "tool_search", "advisor")
_UNDECLARED = ToolFacts("write")


class Step(NamedTuple):
    """A call. A write with no `name` stands for writes of which nothing more is known."""

    name: str
    input: object
    fate: Fate
    result: str
    is_write: bool


_SOME_WRITE = Step("", {}, "ok", "", is_write=True)


class Record:
    """The history is read only if it is asked for, so most answers cost the same in a conversation of any length."""

    def __init__(self, state: State, draft: list[Json]) -> None:
        """`draft` is the content of a reply that the state does not have yet."""
        self._state, self._draft = state, {"role": "assistant", "content": draft}

    @cached_property
    def own(self) -> list[Step]:
        """The run's calls in order, with those of its sub-agents in place of the calls that started them."""
        steps = []
        for run, call in self._state.every_call():
            if not run.sub_agent_of(call.id):
                is_waiting = call.outcome == "pending" or call.reason == "already_waiting"
                fate: Fate = "ok" if call.outcome == "ok" else "waiting" if is_waiting else "failed"
                is_write = call.reason == "unknown_tool" or run.settings.known_facts(call).effect != "read"
                steps.append(_step(call.name, call.input, fate, call.result, is_write))
        return steps + _served([*(each for run in self._state.family for each in run.transcript.own), self._draft])

    @cached_property
    def earlier(self) -> list[Step]:
        """The calls of earlier turns, with the late results of any. A later one comes last."""
        messages, tools, steps = self._state.messages(), self._state.settings.known_tools, list[Step]()
        calls: dict[str, Json] = {}
        for block in blocks_in(messages):
            if block["type"] == "tool_use" and block["id"] not in self._state.calls.all:
                calls[block["id"]] = block
            elif block["type"] == "tool_result" and (call := calls.get(block["tool_use_id"])):
                steps += _from_history(call, block, tools.get(call["name"], _UNDECLARED))
        return [*_compacted(messages[0]), *steps, *_served(messages)]

    @cached_property
    def prompt(self) -> str:
        """What the user has said in this run."""
        said = [self._state.transcript.prompt, *self._state.transcript.own]
        texts = (text_of([block]) for block in blocks_in(each for each in said if each["role"] == "user"))
        return "\n".join(dict.fromkeys(text for text in texts if not text.startswith(wording.NOTE)))

    @cached_property
    def given(self) -> str:
        """What the application has told the model."""
        contexts = (entry.text for entry in self._state.entries if isinstance(entry, ContextGiven))
        return "\n".join([text_of(self._state.settings.system), *contexts])

    @cached_property
    def write_tools(self) -> list[str]:
        return [name for name in self._state.settings.policy.writes if not has(_READS, name)]


def _step(name: str, given: object, fate: Fate, result: object, is_write: bool) -> Step:
    return Step(name, given, fate, text_of(result) or to_json(result or ""), is_write and not has(_READS, name))


def _from_history(call: Json, result: Json, facts: ToolFacts) -> list[Step]:
    said = text_of(result.get("content"))
    is_waiting = said.startswith(("Not run yet", "No result yet")) or wording.ALREADY_WAITING in said[:200]
    fate: Fate = "ok" if not result.get("is_error") else "waiting" if is_waiting else "failed"
    if not facts.delegates:
        return [_step(call["name"], call["input"], fate, result.get("content"), facts.effect != "read")]
    may_have_written = facts.effect != "read" and (fate == "ok" or " was made." in said)
    return [Step(call["name"], call["input"], fate, said, is_write=False), *[_SOME_WRITE] * may_have_written]


def _served(messages: list[Json]) -> list[Step]:
    """What the API's own tools have done. Its code and its MCP connector can write, and we cannot see what."""
    steps = []
    for block in blocks_in(messages):
        if block["type"] in SERVER_CALLS and not str(block.get("name")).startswith(_SERVER_READS):
            steps.append(_SOME_WRITE)
        elif block["type"].endswith("_tool_result"):
            steps.append(Step("", {}, "ok", to_json(block.get("content")), is_write=False))
    return steps


def _compacted(first: Json) -> list[Step]:
    """What stands for the turns that are gone: a summary, and the list of their writes."""
    texts = [text_of([block]) or text_of(block.get("content")) for block in blocks_in([first]) if _is_lead(block)]
    steps = [Step("", {}, "ok", text, is_write=False) for text in texts if not text.startswith(wording.WRITES)]
    listed = [line for text in texts if text.startswith(wording.WRITES) for line in text.split("\n")[1:]]
    for line in listed:
        name, _, given = line.removeprefix(made := wording.FATES["made"]).partition(" ")
        if line.startswith(made):
            steps.append(Step(name, given, "ok", "", is_write=True))
    # Only our own compaction lists the writes, and only so many of them.
    is_listed = any(text.startswith((wording.SUMMARY, wording.WRITES)) for text in texts)
    has_unlisted = (texts and not is_listed) or any(line.startswith("- and ") for line in listed)
    return steps + [_SOME_WRITE] * bool(has_unlisted)


def _is_lead(block: Json) -> bool:
    return block["type"] == "compaction" or text_of([block]).startswith(
        (wording.SUMMARY, wording.WRITES, wording.DROPPED)
    )
