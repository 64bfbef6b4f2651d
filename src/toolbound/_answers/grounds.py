"""The calls that an answer can rest on: those of its run, and those in the history that the model was sent."""

from functools import cached_property
from typing import Literal, NamedTuple

from toolbound._answers.sentences import has
from toolbound._core import wording
from toolbound._core.blocks import SERVER_CALLS, blocks_in
from toolbound._core.entries import ContextGiven, ToolFacts
from toolbound._core.state import State
from toolbound._core.text import text_of, to_json
from toolbound._core.values import Json

Fate = Literal["ok", "waiting", "failed"]

# A tool whose effect was not declared counts as a write, but these names leave little doubt.
_READS = (
    r"^(?:get|list|lookup|look_up|search|find|query|fetch|read|check(?!_?(?:out|in))|view|show|calc\w*|think)"
    r"(?:[_-]|$|(?-i:[A-Z]))(?!.*(?<![a-z])and(?![a-z]))"
)
# Many a backend returns its failure as a value.
_REPORTS_FAILURE = r'^\{[^{}]{0,100}"(?:success|ok)": ?false'
_SERVER_READS = ("web_search", "web_fetch", "tool_search", "advisor")
_UNDECLARED = ToolFacts("write", is_assumed=True)
# Of older messages, only the names of the tools that were called are read.
_RECENT_MESSAGES = 80


class PastCall(NamedTuple):
    """A call. A write with no `name` stands for writes of which nothing more is known."""

    name: str
    input: object
    fate: Fate
    result: str
    is_write: bool


_SOME_WRITE = PastCall("", {}, "ok", "", is_write=True)
# It stands for reads of which nothing more is known, as behind a summary.
SOME_READ = PastCall("", {}, "ok", "", is_write=False)


class Grounds:
    """The history is read only if it is asked for, and only its end is read closely."""

    def __init__(self, state: State, draft: list[Json]) -> None:
        """`draft` is the content of a reply that the state does not have yet."""
        self._state = state
        self._draft = {"role": "assistant", "content": draft}

    @cached_property
    def own(self) -> list[PastCall]:
        """The run's calls in order, with those of its sub-agents in place of the calls that started them."""
        said = [message for run in self._state.family for message in run.transcript.own]
        return _steps_of(self._state) + _served([*said, self._draft])

    @property
    def has_setback(self) -> bool:
        """Whether any of the run's calls has not succeeded. This is far quicker than `own`."""
        return any(call.outcome != "ok" for _, call in self._state.every_call())

    @cached_property
    def _history(self) -> list[Json]:
        return self._state.messages()

    @cached_property
    def earlier(self) -> list[PastCall]:
        """The calls of earlier turns, with the late results of any. A later one comes last."""
        older, recent = self._history[:-_RECENT_MESSAGES], self._history[-_RECENT_MESSAGES:]
        steps = [*_compacted(self._history[0]), *self._by_name(older)]
        calls: dict[str, Json] = {}
        for block in blocks_in(recent):
            if block["type"] == "tool_use" and block["id"] not in self._state.calls.all:
                calls[block["id"]] = block
            elif block["type"] == "tool_result" and (call := calls.get(block["tool_use_id"])):
                steps += self._from_history(call, block)
        return steps + _served(recent)

    def _facts(self, name: str) -> ToolFacts:
        return self._state.settings.known_tools.get(name, _UNDECLARED)

    def _by_name(self, messages: list[Json]) -> list[PastCall]:
        replies = (each["content"] for each in messages if each["role"] == "assistant")
        names = {block.get("name") for content in replies if isinstance(content, list) for block in content}
        steps = []
        for name in filter(None, names):
            facts = self._facts(name)
            is_write = _writes(name, facts)
            steps.append(PastCall(name * (not facts.delegates), {}, "ok", "", is_write) if is_write else SOME_READ)
        return steps

    def _from_history(self, call: Json, result: Json) -> list[PastCall]:
        said, facts = text_of(result.get("content")), self._facts(call["name"]).of(call["input"])
        is_waiting = said.startswith(("Not run yet", "No result yet")) or wording.ALREADY_WAITING in said[:200]
        fate: Fate = "ok" if not result.get("is_error") else "waiting" if is_waiting else "failed"
        if not facts.delegates:
            return [_step(call["name"], call["input"], fate, result.get("content"), _writes(call["name"], facts))]
        if child := self._sub_agent_of(call["id"]):
            return _steps_of(child)
        may_have_written = facts.effect != "read" and (fate == "ok" or " was made." in said)
        return [SOME_READ, *[_SOME_WRITE] * may_have_written]

    def _sub_agent_of(self, call_id: str) -> State | None:
        run = self._state.position.parent
        for _ in range(_RECENT_MESSAGES):
            if run is None or call_id in run.children:
                return run and run.children[call_id]
            run = run.position.parent
        return None

    @cached_property
    def prompt(self) -> str:
        """What the user has said in this run."""
        return _users_words([self._state.transcript.prompt, *self._state.transcript.own])

    @cached_property
    def told(self) -> str:
        """What the user has said lately, and what the application has told the model."""
        return f"{_users_words(self._history[-_RECENT_MESSAGES:])}\n{self.given}"

    @cached_property
    def given(self) -> str:
        """What the application has told the model."""
        contexts = (entry.text for entry in self._state.entries if isinstance(entry, ContextGiven))
        return "\n".join([text_of(self._state.settings.system), *contexts])

    @cached_property
    def write_tools(self) -> list[str]:
        return [name for name in self._state.settings.policy.writes if _writes(name, self._facts(name))]


def _users_words(messages: list[Json]) -> str:
    texts = (text_of([block]) for block in blocks_in(each for each in messages if each["role"] == "user"))
    return "\n".join(dict.fromkeys(text for text in texts if not text.startswith(wording.NOTE)))


def _writes(name: str, facts: ToolFacts) -> bool:
    return facts.effect != "read" and not (facts.is_assumed and has(_READS, name))


def _steps_of(top: State) -> list[PastCall]:
    steps = []
    for run, call in top.every_call():
        if not run.sub_agent_of(call.id):
            is_waiting = call.outcome == "pending" or call.reason == "already_waiting"
            fate: Fate = "ok" if call.outcome == "ok" else "waiting" if is_waiting else "failed"
            facts = _UNDECLARED if call.reason == "unknown_tool" else run.settings.known_facts(call)
            steps.append(_step(call.name, call.input, fate, call.result, _writes(call.name, facts)))
    return steps


def _step(name: str, given: object, fate: Fate, result: object, is_write: bool) -> PastCall:
    said = text_of(result) or to_json(result or "")
    return PastCall(name, given, "failed" if is_write and has(_REPORTS_FAILURE, said[:200]) else fate, said, is_write)


def _served(messages: list[Json]) -> list[PastCall]:
    """What the API's own tools have done. Its code and its MCP connector can write, and we cannot see what."""
    calls = (block for block in blocks_in(messages) if block["type"] in SERVER_CALLS)
    return [SOME_READ if str(call.get("name")).startswith(_SERVER_READS) else _SOME_WRITE for call in calls]


def _compacted(first: Json) -> list[PastCall]:
    """What stands for the turns that are gone. A summary proves no write, since a model wrote it."""
    texts = [text_of([block]) for block in blocks_in([first]) if _is_lead(block)]
    listed = [line for text in texts if text.startswith(wording.WRITES) for line in text.split("\n")[1:]]
    steps = [SOME_READ] * bool(texts)
    for line in listed:
        name, _, given = line.removeprefix(made := wording.FATES["made"]).partition(" ")
        if line.startswith(made):
            steps.append(PastCall(name, given, "ok", "", is_write=True))
    # Only our own compaction lists the writes, and only so many of them.
    is_listed = any(text.startswith((wording.SUMMARY, wording.WRITES)) for text in texts)
    has_unlisted = (texts and not is_listed) or any(line.startswith("- and ") for line in listed)
    return steps + [_SOME_WRITE] * bool(has_unlisted)


def _is_lead(block: Json) -> bool:
    openings = wording.SUMMARY, wording.WRITES, wording.DROPPED
    return block["type"] == "compaction" or text_of([block]).startswith(openings)
