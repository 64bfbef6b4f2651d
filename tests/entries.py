"""Builds states from entries, for the core's tests, which need no agent, clock or server."""

from support import text, use, user

from toolbound import Limits, Usage
from toolbound._core.entries import CallFinished, Decided, Policy, Replied, Resumed, Started, ToolFacts, WriteStarted
from toolbound._core.state import Position, fold
from toolbound._core.text import digest

TOOLS = {
    "read": ToolFacts("read"),
    "fetch": ToolFacts("read", untrusted=True),
    "write": ToolFacts("write"),
    "upsert": ToolFacts("idempotent", retries=1),
}
POLICY = Policy(model="m", tools=TOOLS, read_only=False, stop_on_failure=False)
CRASH = Resumed(policy=POLICY, crashed=True)


def started(**limits):
    return Started(run_id="r", messages=[user("Go.")], limits=Limits(**limits), policy=POLICY)


def state_after(*entries, number=1, parent=None, **limits):
    return fold([started(**limits), *entries], Position("c", number, parent))


def says(words="Done.", stop_reason="end_turn", **fields):
    return Replied(stop_reason=stop_reason, content=[text(words)] if words else [], usage=Usage(5, 5), **fields)


def asks(*names, stop_reason="tool_use"):
    """Each call has its tool's name as its id."""
    return Replied(stop_reason=stop_reason, content=[use(name, name) for name in names], usage=Usage(5, 5))


def starts(call_id="write"):
    return WriteStarted(call_id, ("print",))


def gets(call_id, outcome="ok", **fields):
    return CallFinished(call_id, outcome, None, "result", 1, **fields)


def decides(call_id="write", approved=True, doubt=None):
    return Decided(call_id, digest({}), approved, "ops", doubt=doubt)
