"""The caller, model, tools and system prompt of a run. They can change when the run is resumed."""

from dataclasses import replace

from toolbound._core.entries import FellBack, InputSchema, Instructed, MovedToEnd, Replied, Resumed, Started, ToolFacts
from toolbound._core.text import text_of
from toolbound._core.values import Call, Content
from toolbound._core.wording import UNTRUSTED_NOTE

# A call of a tool that does not exist is refused, so it changes nothing.
_NO_TOOL = ToolFacts("read")


class RunSettings:
    """The current caller, policy and system prompt of a run.

    `known_tools` also includes tools that have since been removed. `schemas` has the last recorded schema of each tool.
    `given_up` lists the models that failed over to a fallback since the run was last resumed. `hidden_calls` has the
    ids of calls to tools that were hidden from the caller. These must look exactly like calls to tools that do not
    exist. `notifies` stays set, so that a resumption by a process without the `notify` loses no notice.
    """

    def __init__(self, started: Started, earlier: "RunSettings | None") -> None:
        self.policy = started.policy
        self.notifies = started.policy.notifies
        self.caller = started.caller
        self.system, self.asks_system = started.system, started.asks_system
        self._newer_system: Content | None = None
        self.given_up: list[str] = []
        self.hidden_calls: set[str] = set()
        self.adjustments = set(started.adjustments)
        # These two are replaced and never edited, so that the runs of a conversation can share them.
        self.known_tools = started.policy.tools
        self.schemas: dict[str, InputSchema] = earlier.schemas if earlier else {}

    @property
    def system_to_inherit(self) -> Content | None:
        """The system prompt for the next run. A moved run keeps its own older prompt, but passes on the newer one."""
        return self.system if self._newer_system is None else self._newer_system or None

    def move(self, entry: MovedToEnd) -> None:
        self._newer_system = entry.system

    def facts(self, call: Call) -> ToolFacts:
        return _NO_TOOL if call.id in self.hidden_calls else self.policy.tools.get(call.name, _NO_TOOL).of(call.input)

    def known_facts(self, call: Call) -> ToolFacts:
        """Like `facts`, but also for a tool that has since been removed."""
        return _NO_TOOL if call.id in self.hidden_calls else self.known_tools.get(call.name, _NO_TOOL).of(call.input)

    def note_hidden(self, reply: Replied) -> None:
        for call_id, flaw in reply.flaws.items():
            if flaw == "hidden":
                self.hidden_calls.add(call_id)

    def is_untrusted(self, name: str) -> bool:
        return self.known_tools.get(name, _NO_TOOL).untrusted

    def has_untrusted_result(self, call: Call) -> bool:
        return bool(call.attempts) and self.is_untrusted_result(call, call.result)

    def is_untrusted_result(self, call: Call, result: Content | None) -> bool:
        """`result` is what the call's tool has given."""
        is_note = self.known_facts(call).can_view and text_of(result).startswith(UNTRUSTED_NOTE)
        return is_note or self.is_untrusted(call.name)

    def instruct(self, entry: Instructed) -> None:
        self.system, self.asks_system = self.system if entry.system is None else entry.system or None, False

    def fall_back(self, entry: FellBack) -> None:
        self.given_up.append(self.policy.model)
        self.policy, self.adjustments = replace(self.policy, model=entry.model), set(entry.adjustments)

    def resume(self, entry: Resumed) -> None:
        self.caller, self.given_up = entry.caller, []
        self.policy = replace(entry.policy, read_only=entry.policy.read_only or self.policy.read_only)
        self.notifies |= entry.policy.notifies
        self.adjustments = set(entry.adjustments)
        self.known_tools = dict(self.known_tools)
        for name, facts in entry.policy.tools.items():
            earlier = self.known_tools.get(name, facts)
            self.known_tools[name] = replace(facts, sensitive=tuple(sorted({*earlier.sensitive, *facts.sensitive})))
