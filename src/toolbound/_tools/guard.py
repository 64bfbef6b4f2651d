"""Decides whether a call may run. Nothing that the model or a tool says can change these checks."""

import copy
from dataclasses import dataclass

from toolbound._clock import Clock, Expired
from toolbound._core import wording
from toolbound._core.entries import CallFinished
from toolbound._core.state import State
from toolbound._core.text import digest, shorten
from toolbound._core.values import Call
from toolbound._threads import Threads
from toolbound._tools.context import Context
from toolbound._tools.fingerprints import fingerprints
from toolbound._tools.tool import Arguments, Rule, Tool
from toolbound._tools.toolbox import Toolbox
from toolbound._tools.validation import InvalidInput

# Why a call needs approval, by its code.
DOUBTS = {
    "earlier_unknown": "an earlier call of this tool has an unknown outcome",
    "repeated_write": "it exactly repeats a write that this run has made",
    "untrusted_content": "the conversation holds untrusted content",
    "approval_required": "the tool asks for approval",
}


@dataclass(frozen=True)
class Cleared:
    """A call that has passed every check but approval. `doubt` says why it needs that, if it does."""

    tool: Tool
    arguments: Arguments
    context: Context
    fingerprints: tuple[str, ...]
    doubt: str | None


class Refused(Exception):
    """A call does not run. If this has a cause, that is a fault in the application's own code."""

    def __init__(self, entry: CallFinished) -> None:
        self.entry = entry


def invalid(call: Call, reason: str, message: str) -> Refused:
    return Refused(CallFinished(call.id, "invalid", reason, message))


def denied(call: Call, reason: str, why: str) -> Refused:
    return Refused(CallFinished(call.id, "denied", reason, f"Denied, so the tool was not run: {why}."))


def interrupted(call: Call, reason: str) -> Refused:
    return Refused(CallFinished(call.id, "not_run", reason, wording.not_run(reason)))


@dataclass(frozen=True)
class Guard:
    toolbox: Toolbox
    state: State
    deps: object
    clock: Clock
    threads: Threads

    async def check(self, call: Call) -> Cleared:
        """Known tool, valid input, read-only mode, scopes, `authorize`, rate, and whether to ask. In that order."""
        tool = self._known_tool(call)
        try:
            arguments = await self._valid_input(call, tool)
            self._permit(call, tool)
            context = self._context(call)
            if tool._rules.authorize and not await self._ask(tool._rules.authorize, tool, context, arguments):
                raise denied(call, "not_authorized", "the caller may not do this")
            self.require_rate(call, tool, spend=False)
            prints = fingerprints(call.name, arguments) if tool._facts.effect != "read" else ()
            return Cleared(tool, arguments, context, prints, await self._doubt(tool, context, arguments, prints))
        except Refused:
            raise
        except Exception as error:
            if isinstance(error, Expired) and error.reason != "timeout":
                raise interrupted(call, error.reason) from None
            raise denied(call, "guard_error", "its checks could not be completed") from error

    def require_rate(self, call: Call, tool: Tool, *, spend: bool) -> None:
        """Only a call that really starts uses up the rate, so one that waits for approval is not counted twice."""
        if not self.toolbox.within_rate(tool, self.state.caller, spend=spend):
            raise denied(call, "rate_limited", f"its rate limit of {tool._rules.rate} is used up")

    def _known_tool(self, call: Call) -> Tool:
        # A toolset's member must not reach a tool of ours that has the same name.
        if call.name not in self.toolbox.tools or self.state.asked[call.id].get("toolset_name"):
            known = shorten(", ".join(self.toolbox.tools), 2000) or "none"
            raise invalid(call, "unknown_tool", f"There is no tool named `{call.name}`. The tools are: {known}.")
        return self.toolbox.tools[call.name]

    async def _valid_input(self, call: Call, tool: Tool) -> Arguments:
        flaw = self.state.reply.flaws.get(call.id) if self.state.reply else None
        if flaw == "invalid_json":
            raise invalid(call, flaw, "The input was not a valid JSON object, so the tool was not run.")
        if flaw == "duplicate_id" and tool._facts.effect != "read":
            message = "This call had the id of another, so it was not run. Call again if it is really needed."
            raise invalid(call, flaw, message)
        sent = self.state.asked[call.id]["input"]
        try:
            if tool._typed and tool._typed.has_validators:
                # They are the application's code, and may block.
                arguments: Arguments = await self.clock.within(
                    self.threads.call(tool._validate, sent), tool._rules.timeout
                )
                return arguments
            return tool._validate(sent)
        except InvalidInput as error:
            raise invalid(call, "invalid_input", str(error)) from None

    def _permit(self, call: Call, tool: Tool) -> None:
        if self.state.policy.read_only and tool._facts.effect != "read":
            raise denied(call, "read_only", "this run is read-only, and the tool makes changes")
        if missing := tool._scopes - (self.state.caller.scopes if self.state.caller else frozenset()):
            raise denied(call, "missing_scope", f"the caller lacks the scope {', '.join(sorted(missing))}")
        if call.name in self.state.out_of_quota:
            raise denied(call, "quota_exceeded", "its quota is used up for the rest of this run")

    def _context(self, call: Call) -> Context:
        run_id = self.state.started.run_id
        key = digest(run_id, call.id)
        return Context(caller=self.state.caller, deps=self.deps, run_id=run_id, call_id=call.id, idempotency_key=key)

    async def _ask(self, rule: Rule, tool: Tool, context: Context, arguments: Arguments) -> bool:
        asking = self.threads.call(rule, context, copy.copy(arguments.for_guards))
        return bool(await self.clock.within(asking, tool._rules.timeout))

    async def _doubt(self, tool: Tool, context: Context, arguments: Arguments, prints: tuple[str, ...]) -> str | None:
        rule = tool._rules.approval
        required = await self._ask(rule, tool, context, arguments) if callable(rule) else rule
        # The doubts come first, since whoever is asked anyway needs to hear of them.
        if rule is not False and tool._facts.effect != "read":
            if tool.name in self.state.unknown_tools:
                return "earlier_unknown"
            if self.state.writes_made.intersection(prints):
                return "repeated_write"
            if self.state.untrusted:
                return "untrusted_content"
        return "approval_required" if required else None
