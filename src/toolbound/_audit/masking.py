"""A run as it may be shown: without secrets and sensitive fields."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from toolbound._audit.questions import shown_question
from toolbound._core.state import State
from toolbound._core.values import Call, Json
from toolbound._tools.redaction import MASK, mask, texts_in, without_fields
from toolbound._tools.sensitive import Secrets, secrets_of

# The fields of a call that may hold a secret, besides its input.
_MASKED = ("asked", "arguments", "result", "cause")


def sensitive_fields(state: State, name: str) -> set[str]:
    """The fields to mask in a call of this tool. This searches nothing, and so is cheap enough for any run."""
    secrets: Secrets = state.top.position.secrets or Secrets()
    if name in state.settings.known_tools:
        return secrets.fields_of(state, name)
    tools = (facts for run in state.family for facts in run.settings.known_tools.values())
    return secrets.fields_of(state, name).union(*(facts.sensitive for facts in tools))


def masked(state: State, call: Call) -> Call:
    return Masker(state).call(state, call)


def for_approver(state: State, call: Call) -> Call:
    """A call in which what the model sent is masked by field name only.

    Masking that by pattern would let the model hide text from the approver. What defaults and validators have added
    may hold the application's own secrets, or a copy of a sensitive value, and so is masked like any text.
    """
    known = secrets_of(state).known
    sensitive = sensitive_fields(state.owner_of(call.id), call.name)
    # A string that the function does not get as a string is an object or a list that the model has sent as JSON.
    texts = set(_leaves(call.arguments))
    given = without_fields(call.input, sensitive, is_text=texts.__contains__)
    sent = {*map(str, _leaves(given)), *texts_in(given)}

    def shown(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: shown(item) for key, item in value.items()}
        if isinstance(value, list):
            return [shown(item) for item in value]
        return value if str(value) in sent else mask(value, sensitive, known)

    arguments = shown(without_fields(call.arguments, sensitive))
    return replace(masked(state, replace(call, input={}, arguments=None)), input=given, arguments=arguments)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield value


class _Shown(NamedTuple):
    """A cached masking of `value`, made when `known` secrets were known. Holding `value` keeps its `id` unique."""

    value: Any
    masked: Any
    known: int


class Masker:
    """Masks any run of a conversation, including places where the user, the model or a tool repeats a sensitive value.

    It is cheap to make, and is not thread-safe. Its results are cached, so do not modify them.
    """

    def __init__(self, run: State | None = None, *, secrets: Secrets | None = None, reveal: bool = False) -> None:
        """Give it any run of the conversation, here or through `learn`, or else the conversation's `secrets`."""
        self._reveal = reveal
        self._secrets = secrets_of(run) if run else secrets
        self._shown: dict[tuple[int, frozenset[str]], _Shown] = {}

    def learn(self, state: State) -> None:
        """Learn the secrets that are new since the last time."""
        if (secrets := secrets_of(state)) is not self._secrets:
            self._secrets, self._shown = secrets, {}

    @property
    def _learnt(self) -> Secrets:
        assert self._secrets, "A masker that has learnt no run would let every sensitive value through."
        return self._secrets

    def call(self, state: State, call: Call) -> Call:
        parts = {name: self._once(state, call, getattr(call, name)) for name in _MASKED}
        if call.caps or call.sources:
            parts |= self._caps_and_sources(state, call)
        if call.question:
            parts["question"] = shown_question(call.question, lambda value: self.part(state, call, value))
        return replace(call, input=self.input(state, call, call.input), **parts)

    def _caps_and_sources(self, state: State, call: Call) -> Json:
        """A cap may add up a sensitive field, and an argument's path may hold a key that the model chose."""
        sensitive = set() if self._reveal else self._learnt.fields_of(state.owner_of(call.id), call.name)

        def shown(cap: Json) -> Json:
            if not cap["of"] or without_fields({cap["of"]: 0}, sensitive) == {cap["of"]: 0}:
                return cap | {"amount": self.text(cap["amount"])}
            return cap | {"amount": MASK, "used": MASK, "runs": [run | {"amount": MASK} for run in cap["runs"]]}

        sources = tuple(source | {"argument": self.text(source["argument"])} for source in call.sources)
        return {"caps": tuple(map(shown, call.caps)), "sources": sources}

    def input(self, state: State, call: Call, given: Json) -> Any:
        """Mask an input that the call has now, or had before an edit."""
        # Fields cannot be told apart in input that did not parse.
        return (
            {"INVALID_JSON": MASK} if "INVALID_JSON" in given and not self._reveal else self._once(state, call, given)
        )

    def text(self, value: Any) -> Any:
        return value if self._reveal else mask(value, self._learnt.fields_of(None, ""), self._learnt.known)

    def part(self, state: State, call: Call, value: Any) -> Any:
        """Mask something that belongs to a call, by its tool's sensitive fields. Nothing is cached."""
        sensitive = self._learnt.fields_of(state.owner_of(call.id), call.name)
        return value if self._reveal else mask(value, sensitive, self._learnt.known)

    def _once(self, state: State, call: Call, value: Any) -> Any:
        """Mask part of a call. The cached result is reused unless the value contains a newly learned secret."""
        if self._reveal or value is None:
            return value
        sensitive = frozenset(self._learnt.fields_of(state.owner_of(call.id), call.name))
        known = self._learnt.known
        # Count first, since another thread may add a secret while we mask.
        count, shown = len(known), self._shown.get((id(value), sensitive))
        if shown is None or (shown.known < count and known.within("\n".join(texts_in(value)), since=shown.known)):
            shown = _Shown(value, mask(value, sensitive, known), count)
        self._shown[id(value), sensitive] = shown._replace(known=count)
        return shown.masked
