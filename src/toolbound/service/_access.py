"""Who may see a run, and who may do what with it."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, TypeAlias, get_args

from fastapi import HTTPException

from toolbound._core.state import State
from toolbound._core.values import Call, Caller, Identity
from toolbound._runtime import Selection, Settings

APPROVE, CONFIRM, READ = "runs:approve", "runs:confirm", "runs:read"
Action: TypeAlias = Literal["approve", "respond", "settle", "resume", "cancel"]
_ONLY_READS = f"The scope {READ} only reads, and can change nothing."


@dataclass(frozen=True)
class Access:
    """One caller's rights.

    Attributes:
        hides_calls: Only approvers may see the inputs and results of tools.
        agent: The agent that is served. Its tools say which results a run's owner may give.
    """

    caller: Caller
    hides_calls: bool = False
    agent: Settings | None = field(default=None, compare=False, repr=False)

    @cached_property
    def identity(self) -> Identity:
        return Identity.of(self.caller)

    @property
    def is_approver(self) -> bool:
        return APPROVE in self.caller.scopes

    @property
    def sees_others(self) -> bool:
        return self.is_approver or READ in self.caller.scopes

    @property
    def only_reads(self) -> bool:
        """A dashboard's token must not start runs either, since they spend money and make writes."""
        return READ in self.caller.scopes and not (self.is_approver or CONFIRM in self.caller.scopes)

    @property
    def sees_calls(self) -> bool:
        return self.is_approver or not self.hides_calls

    def owns(self, owner: Identity) -> bool:
        return owner == self.identity

    def sees(self, owner: Identity) -> bool:
        """Whether the caller may see this owner's runs. An approver or a reader with no tenant sees every tenant's."""
        return self.owns(owner) or (self.sees_others and self.caller.tenant in (None, owner.tenant))

    def actions(self, owner: Identity) -> list[Action]:
        """What the caller may do with a run that they can see."""
        return [action for action in get_args(Action) if not self._refusal(action, owner)]

    def require(self, action: Action, owner: Identity) -> None:
        if refusal := self._refusal(action, owner):
            raise HTTPException(403, refusal)

    def require_changes(self) -> None:
        if self.only_reads:
            raise HTTPException(403, _ONLY_READS)

    def _refusal(self, action: Action, owner: Identity) -> str | None:
        if self.only_reads:
            return _ONLY_READS
        if not (self.is_approver or self.owns(owner)):
            return f"Changing another caller's run needs the scope {APPROVE}."
        if action == "settle" and not self.is_approver:
            return f"Settling a write needs the scope {APPROVE}."
        if action in ("approve", "settle") and self.owns(owner) and CONFIRM not in self.caller.scopes:
            return f"Deciding on a run of your own needs the scope {CONFIRM}."
        return None

    def may_answer(self, state: State, call: Call) -> bool:
        """Whether the caller may give a waiting call what it waits for: a decision, an answer or a result."""
        action: Action = "respond" if call.reason == "external" else "approve"
        if self._refusal(action, Identity.of(state.settings.caller)):
            return False
        return action == "approve" or bool(call.question) or self.is_approver or self._is_for_caller(state, call)

    def _is_for_caller(self, state: State, call: Call) -> bool:
        # Today's tool counts, and not the one that handed the call out, so a deploy also covers the calls that wait.
        tool = self.agent.toolbox.tool_for(state, call.id) if self.agent and self.agent.owns(state) else None
        return tool is not None and tool.rules.external == "caller"

    def require_erasing(self, whom: Identity) -> None:
        if not self.is_approver:
            raise HTTPException(403, f"Erasing a caller needs the scope {APPROVE}.")
        if not self.sees(whom):
            raise HTTPException(403, "You can erase only the callers of your own tenant.")
        # Or an operator could erase the record of their own write, which they may not settle.
        if self.owns(whom) and CONFIRM not in self.caller.scopes:
            raise HTTPException(403, f"Erasing yourself needs the scope {CONFIRM}.")

    def narrowed(self, wanted: Selection) -> Selection | None:
        """The selection, limited to what the caller may see. None if that is nothing."""
        own = self.caller
        if not self.sees_others:
            is_theirs = wanted.caller in (None, own.id) and wanted.tenant in (None, own.tenant)
            return replace(wanted, caller=own.id, tenant=own.tenant) if is_theirs else None
        if own.tenant is None:
            return replace(wanted, any_tenant=True)
        return replace(wanted, tenant=own.tenant) if wanted.tenant in (None, own.tenant) else None
