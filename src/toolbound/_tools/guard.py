"""Decides whether a call may run. Nothing that the model or a tool says can change these checks."""

import copy
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from toolbound._clock import Clock, Expired
from toolbound._core import wording
from toolbound._core.charges import Charge
from toolbound._core.entries import CallFinished
from toolbound._core.errors import JournalError, PermissionDenied, message_of
from toolbound._core.fingerprints import fingerprint_as_sent, fingerprints
from toolbound._core.gate import Candidate
from toolbound._core.loading import SEARCH_TOOL
from toolbound._core.recorder import Rates
from toolbound._core.state import State
from toolbound._core.sub_agents import DEEPEST
from toolbound._core.text import digest, shorten, whole_characters
from toolbound._core.values import Call, Identity, Json
from toolbound._threads import MOST_HUNG, Threads
from toolbound._tools.caps import Picker, charges, described
from toolbound._tools.context import Context, context_of
from toolbound._tools.redaction import scrub
from toolbound._tools.spec import Arguments, Spec
from toolbound._tools.toolbox import Toolbox
from toolbound._tools.validation import InvalidInput

_LONGEST_REFUSAL = 2000


class Cleared(NamedTuple):
    """A call that has passed every check but the gate's."""

    tool: Spec
    arguments: Arguments
    context: Context
    candidate: Candidate


class Refused(Exception):
    """The call will not run. `__cause__`, if set, is an exception from the application's own code."""

    def __init__(self, entry: CallFinished) -> None:
        self.entry = entry


def invalid(call: Call, reason: str, message: str) -> Refused:
    return Refused(CallFinished(call.id, "invalid", reason, message))


def denied(call: Call, reason: str, why: str) -> Refused:
    return Refused(CallFinished(call.id, "denied", reason, wording.denied(why)))


def not_authorized(call: Call, refusal: PermissionDenied) -> Refused:
    why = shorten(scrub(whole_characters(message_of(refusal))).strip(), _LONGEST_REFUSAL).removesuffix(".")
    return denied(call, "not_authorized", why or "the caller may not do this")


def interrupted(call: Call, reason: str) -> Refused:
    return Refused(CallFinished(call.id, "not_run", reason, wording.not_run(reason)))


@dataclass(frozen=True)
class Guard:
    """Checks the calls of one run. `report` receives their progress messages, from any thread."""

    toolbox: Toolbox
    state: State
    deps: object
    clock: Clock
    threads: Threads
    report: Callable[[Call, str], None]
    rates: Rates

    async def check(self, call: Call) -> Cleared:
        """Known tool, valid input, read-only mode, scopes, `authorize`, and rate, in that order. The gate is next."""
        tool = self._known_tool(call)
        try:
            arguments = await self._valid_input(call, tool)
            self._permit(call, tool)
            context = context_of(self.state, self.deps, call, partial(self.report, call))
            await self._authorize(call, tool, context, arguments)
            if tool.rate is not None and not self.state.sub_agent_of(call.id):
                await self.require_rate(call, tool, spend=False)
            if tool.hung.is_full:
                message = f"The tool was not run, since {MOST_HUNG} of its earlier calls have not returned."
                raise Refused(CallFinished(call.id, "not_run", "hung", message))
            return Cleared(tool, arguments, context, await self._candidate(call, tool, context, arguments))
        except Refused:
            raise
        except Exception as error:
            if isinstance(error, Expired) and error.reason != "timeout":
                raise interrupted(call, error.reason) from None
            raise denied(call, "guard_error", "its checks could not be completed") from error

    async def fault_in(self, call: Call) -> CallFinished | None:
        """The result of a call whose input breaks its schema. No code of the application's is run."""
        try:
            self._known_tool(call).require_schema(self.state.calls.inputs[call.id])
        except InvalidInput as error:
            return invalid(call, "invalid_input", str(error)).entry
        except Refused:
            pass
        return None

    async def require_rate(self, call: Call, tool: Spec, *, spend: bool) -> None:
        """Refuse a call that is over its rate limit. Pass `spend` only when the call starts, so that it counts once."""
        if not (charge := self.charge_for(call, tool)):
            return
        try:
            has_room = await self.rates.within_rate(charge, spend=spend)
        except JournalError as error:
            raise denied(call, "guard_error", "its rate could not be checked") from error
        if not has_room:
            raise denied(call, "rate_limited", f"its rate limit of {tool.rules.rate} is used up")

    def charge_for(self, call: Call, tool: Spec) -> Charge | None:
        if tool.rate is None:
            return None
        caller, rate = Identity.of(self.state.settings.caller), tool.rate
        return Charge.of_rate(caller, f"tool {tool.name}", rate.amount, rate.get_expiry(), self._use_by(call))

    def _use_by(self, call: Call) -> str:
        position = self.state.position
        return digest(position.conversation, position.number, self.state.id, call.id)

    def _known_tool(self, call: Call) -> Spec:
        # A call that belongs to a toolset must not reach one of our tools with the same name.
        is_foreign = self.state.calls.asked[call.id].get("toolset_name")
        tool = self.toolbox.find(call.name, self.state.loaded)
        if not tool or is_foreign or call.id in self.state.settings.hidden_calls:
            known = shorten(", ".join(self.toolbox.tools), 2000) or "none"
            advice = f"Find one with `{SEARCH_TOOL}`" if self.toolbox.deferred else f"The tools are: {known}"
            raise invalid(call, "unknown_tool", f"There is no tool named `{call.name}`. {advice}.")
        return tool.for_input(self.state.calls.inputs[call.id])

    async def _valid_input(self, call: Call, tool: Spec) -> Arguments:
        flaw = self.state.replies.last.flaws.get(call.id) if self.state.replies.last else None
        if flaw == "invalid_json":
            raise invalid(call, flaw, "The input was not a valid JSON object, so the tool was not run.")
        if flaw == "duplicate_id" and tool.facts.effect != "read":
            message = "This call had the id of another, so it was not run. Call again if it is really needed."
            raise invalid(call, flaw, message)
        sent, shown = self.state.calls.inputs[call.id], self.state.calls.shown.get(call.id)
        validate = partial(tool.validate_as_shown, sent, *shown) if shown else partial(tool.validate, sent)
        try:
            if tool.has_validators:
                # Run the validators in a thread, because they are the application's code and may block.
                arguments: Arguments = await self.clock.within(self.threads.call(validate), tool.rules.timeout)
                return arguments
            return validate()
        except InvalidInput as error:
            # The model may never have seen the schema.
            loads = (call.name,) * (call.name in self.toolbox.deferred)
            raise Refused(CallFinished(call.id, "invalid", "invalid_input", str(error), loads=loads)) from None

    def _permit(self, call: Call, tool: Spec) -> None:
        if self.state.sub_agent_of(call.id) and not tool.facts.delegates:
            raise denied(call, "unknown_tool", "it is no longer a sub-agent")
        if tool.facts.delegates and len(self.state.callers) >= DEEPEST:
            raise denied(call, "too_deep", f"no more than {DEEPEST} sub-agents may work inside one another")
        # A sub-agent may still be called. It inherits read-only mode, so its own writes are refused.
        if self.state.settings.policy.read_only and tool.facts.effect != "read" and not tool.facts.delegates:
            raise denied(call, "read_only", "this run is read-only, and the tool makes changes")
        if missing := tool.scopes - (self.state.settings.caller.scopes if self.state.settings.caller else frozenset()):
            raise denied(call, "missing_scope", f"the caller lacks the scope {', '.join(sorted(missing))}")
        if call.name in self.state.calls.out_of_quota:
            raise denied(call, "quota_exceeded", "its quota is used up for the rest of this run")

    async def _authorize(self, call: Call, tool: Spec, context: Context, arguments: Arguments) -> None:
        try:
            if tool.rules.authorize and not await self.ask(tool.rules.authorize, tool, context, arguments):
                raise PermissionDenied
        except PermissionDenied as refusal:
            raise not_authorized(call, refusal) from None

    def ask(self, rule: Callable[..., Any], tool: Spec, context: Context, arguments: Arguments) -> Awaitable[Any]:
        """Call one of the tool's functions of `(ctx, args)`."""
        return self.clock.within(self.threads.call(rule, context, copy.copy(arguments.for_guards)), tool.rules.timeout)

    async def _caps(self, call: Call, tool: Spec, context: Context, arguments: Arguments) -> list[tuple[Charge, Json]]:
        async def pick(picker: Picker) -> object:
            if callable(picker):
                return await self.ask(picker, tool, context, arguments)
            return picker and arguments.for_guards.get(picker)

        caller, found = Identity.of(context.caller), list[tuple[Charge, Json]]()
        for cap, identity in tool.caps:
            made = charges(cap, identity, await pick(cap.of), await pick(cap.per), caller, self._use_by(call))
            found += ((charge, described(cap)) for charge in made)
        return found

    async def _candidate(self, call: Call, tool: Spec, context: Context, arguments: Arguments) -> Candidate:
        rule = tool.rules.approval
        approval = (bool(await self.ask(rule, tool, context, arguments)) or None) if callable(rule) else rule
        given, is_write = self.state.calls.inputs[call.id], tool.facts.is_write
        spelled = arguments.spellings(given) if is_write else ()
        may_wait = not is_write and (approval or tool.facts.external or tool.facts.delegates)
        is_capped = tool.caps and is_write and call.id not in self.state.calls.writes
        return Candidate(
            call.id,
            call.name,
            fingerprints(call.name, spelled),
            approval,
            question=(fingerprint_as_sent(call.name, given),) if may_wait else (),
            spellings=spelled,
            preview=tool.preview(arguments) if is_write or may_wait or call.reason else None,
            has_validators=tool.has_validators,
            caps=tuple(await self._caps(call, tool, context, arguments)) if is_capped else (),
        )
