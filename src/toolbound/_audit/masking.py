"""A run as it may be shown: without secrets and sensitive fields."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

from toolbound._core.blocks import as_blocks
from toolbound._core.entries import LateResultsRead, MovedToEnd
from toolbound._core.state import State
from toolbound._core.values import Call, Json
from toolbound._tools.known_secrets import KnownSecrets
from toolbound._tools.redaction import MASK, hidden_values, mask, texts_in, without_fields
from toolbound.history._repairs.doubts import edits_in

# The fields of a call that may hold a secret, besides its input.
_MASKED = ("asked", "arguments", "result", "cause")


def sensitive_fields(state: State, name: str) -> set[str]:
    if name in state.settings.known_tools:
        return set(state.settings.known_tools[name].sensitive)
    # For an unknown tool name, use the sensitive fields of all tools. It may be a misspelling of a real one.
    return {
        *state.started.inherited_sensitive,
        *(f for run in state.family for facts in run.settings.known_tools.values() for f in facts.sensitive),
    }


def secrets_in(state: State, call: Call) -> set[str]:
    """The secrets in a call. For a sub-agent these include those of its own calls, which its answer may repeat."""
    state = state.owner_of(call.id)
    own = _own_secrets(state, call)
    return own | _secrets_of(child) if (child := state.sub_agent_of(call.id)) else own


def _own_secrets(state: State, call: Call) -> set[str]:
    inputs = [call.input, call.asked, call.arguments, *state.calls.edits.get(call.id, ())]
    return set(hidden_values([*inputs, call.result], sensitive_fields(state, call.name)))


def _declared(state: State) -> set[tuple[str, str]]:
    """Each tool with each of its sensitive fields."""
    tools = (tool for run in state.family for tool in run.settings.known_tools.items())
    return {(name, sensitive) for name, facts in tools for sensitive in facts.sensitive}


def _secrets_of(run: State) -> set[str]:
    return {secret for call in run.calls.all.values() for secret in secrets_in(run, call)}


def masked(state: State, call: Call) -> Call:
    """Mask a call using only its own secrets, and not those of the rest of the conversation."""
    sensitive = sensitive_fields(state.owner_of(call.id), call.name)
    known = KnownSecrets(secrets_in(state, call))
    # Fields cannot be told apart in input that did not parse.
    shown = {"INVALID_JSON": MASK} if "INVALID_JSON" in call.input else mask(call.input, sensitive, known)
    return replace(call, input=shown, **{name: mask(getattr(call, name), sensitive, known) for name in _MASKED})


def for_approver(state: State, call: Call) -> Call:
    """A call in which what the model sent is masked by field name only.

    Masking that by pattern would let the model hide text from the approver. What defaults and validators have added
    may hold the application's own secrets, or a copy of a sensitive value, and so is masked like any text.
    """
    sensitive = sensitive_fields(state.owner_of(call.id), call.name)
    given, known = without_fields(call.input, sensitive), KnownSecrets(secrets_in(state, call))
    sent = set(map(str, _leaves(given)))

    def shown(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: shown(item) for key, item in value.items()}
        if isinstance(value, list):
            return [shown(item) for item in value]
        return value if str(value) in sent else mask(value, sensitive, known)

    return replace(masked(state, call), input=given, arguments=shown(without_fields(call.arguments, sensitive)))


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield value


@dataclass
class _Progress:
    """How much of a run has been searched for secrets, and for which `fields`. `names` are the tools, by call id."""

    fields: set[tuple[str, str]]
    entries: int = 0
    calls: dict[str, Call] = field(default_factory=dict)
    names: dict[str, str] = field(default_factory=dict)


class _Shown(NamedTuple):
    """A cached masking of `value`, made when `known` secrets were known. Holding `value` keeps its `id` unique."""

    value: Any
    masked: Any
    known: int


class Masker:
    """Masks a whole conversation, including places where the user, the model or a tool repeats a sensitive value.

    It is not thread-safe. Its results are cached, so do not modify them.
    """

    def __init__(self, *runs: State, reveal: bool = False) -> None:
        """`runs` are of one conversation, oldest first."""
        self._reveal = reveal
        self._fields: set[str] = set()
        self._known = KnownSecrets()
        self._progress: dict[State, _Progress] = {}
        self._shown: dict[tuple[int, frozenset[str]], _Shown] = {}
        for run in runs:
            self.learn(run)

    def learn(self, state: State) -> None:
        """Learn the secrets in the calls and entries that are new or changed since the last time."""
        run = state.top
        fields = _declared(run)
        progress = self._progress.get(run)
        news = run.entries[progress.entries :] if progress else []
        # A resumed run may declare more fields, and one that has moved has other messages before it.
        if not progress or progress.fields != fields or any(isinstance(entry, MovedToEnd) for entry in news):
            progress = self._progress[run] = _Progress(fields)
            self._fields |= sensitive_fields(run, "")
            self._known.add(self._secrets_before(run, progress.names))
        told = (entry.messages for entry in run.entries[progress.entries :] if isinstance(entry, LateResultsRead))
        self._known.add(_secrets_in_history(run, [*chain.from_iterable(told)], progress.names))
        progress.entries = len(run.entries)
        for each in run.family:
            for call in each.calls.all.values():
                if progress.calls.get(call.id) is not call:
                    progress.calls[call.id] = call
                    self._known.add(_own_secrets(each, call))

    def _secrets_before(self, run: State, names: dict[str, str]) -> Iterator[str]:
        # The parent's calls were already searched when we learned the parent.
        if run.position.parent in self._progress:
            yield from _secrets_in_history(run, [*run.inherited.inserted, run.transcript.prompt], names)
            return
        earlier, line = run.whole_transcript()[: -len(run.transcript.own) or None], run.ancestry()
        yield from _secrets_in_history(run, [*earlier, run.transcript.prompt], names)
        # The history does not show the calls of sub-agents.
        for child in (child for before in line[:-1] for child in before.children.values()):
            yield from _secrets_of(child)
        if base := line[0].inherited.base:
            yield from base.secrets

    def secrets_within(self, text: str) -> list[str]:
        return sorted(self._known.within(text))

    def call(self, state: State, call: Call) -> Call:
        parts = {name: self._once(state, call, getattr(call, name)) for name in _MASKED}
        return replace(call, input=self.input(state, call, call.input), **parts)

    def input(self, state: State, call: Call, given: Json) -> Any:
        """Mask an input that the call has now, or had before an edit."""
        # Fields cannot be told apart in input that did not parse.
        return (
            {"INVALID_JSON": MASK} if "INVALID_JSON" in given and not self._reveal else self._once(state, call, given)
        )

    def text(self, value: Any) -> Any:
        return value if self._reveal else mask(value, self._fields, self._known)

    def _once(self, state: State, call: Call, value: Any) -> Any:
        """Mask part of a call. The cached result is reused unless the value contains a newly learned secret."""
        if self._reveal or value is None:
            return value
        sensitive = frozenset(sensitive_fields(state.owner_of(call.id), call.name))
        shown = self._shown.get((id(value), sensitive))
        if shown is None or self._has_news(value, shown.known):
            shown = _Shown(value, mask(value, sensitive, self._known), 0)
        self._shown[id(value), sensitive] = shown._replace(known=len(self._known))
        return shown.masked

    def _has_news(self, value: Any, known: int) -> bool:
        return known < len(self._known) and bool(self._known.within("\n".join(texts_in(value)), since=known))


def _secrets_in_history(state: State, messages: list[Json], names: dict[str, str]) -> Iterator[str]:
    for block in (block for message in messages for block in as_blocks(message.get("content") or [])):
        if block["type"] == "tool_use":
            names[block["id"]] = block["name"]
            yield from hidden_values(block["input"], sensitive_fields(state, block["name"]))
        elif block["type"] == "tool_result":
            yield from hidden_values(block.get("content"), sensitive_fields(state, names.get(block["tool_use_id"], "")))
    for call_id, edit in edits_in(messages).items():
        yield from hidden_values(edit, sensitive_fields(state, names.get(call_id, "")))
