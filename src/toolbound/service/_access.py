"""Who may see a run, and who may do what with it."""

from dataclasses import dataclass, replace
from typing import Literal, TypeAlias, get_args

from fastapi import HTTPException

from toolbound._core.values import Caller, Identity
from toolbound._runtime import Selection

APPROVE, CONFIRM = "runs:approve", "runs:confirm"
Action: TypeAlias = Literal["approve", "respond", "settle", "resume", "cancel"]


@dataclass(frozen=True)
class Access:
    """One caller's rights. `hides_calls` means that only approvers may see the inputs and results of tools."""

    caller: Caller
    hides_calls: bool = False

    @property
    def identity(self) -> Identity:
        return Identity.of(self.caller)

    @property
    def is_approver(self) -> bool:
        return APPROVE in self.caller.scopes

    @property
    def sees_calls(self) -> bool:
        return self.is_approver or not self.hides_calls

    def owns(self, owner: Identity) -> bool:
        return owner == self.identity

    def sees(self, owner: Identity) -> bool:
        """Whether the caller may see this owner's runs. An approver with no tenant sees those of every tenant."""
        return self.owns(owner) or (self.is_approver and self.caller.tenant in (None, owner.tenant))

    def actions(self, owner: Identity) -> list[Action]:
        """What the caller may do with a run that they can see."""
        return [action for action in get_args(Action) if not self._lacks(action, owner)]

    def require(self, action: Action, owner: Identity) -> None:
        if lacking := self._lacks(action, owner):
            what = "Settling a write" if lacking == APPROVE else "Deciding on a run of your own"
            raise HTTPException(403, f"{what} needs the scope {lacking}.")

    def _lacks(self, action: Action, owner: Identity) -> str | None:
        if action == "settle" and not self.is_approver:
            return APPROVE
        is_decision = action in ("approve", "settle")
        return CONFIRM if is_decision and self.owns(owner) and CONFIRM not in self.caller.scopes else None

    def narrowed(self, wanted: Selection) -> Selection | None:
        """The selection, limited to what the caller may see. None if that is nothing."""
        own = self.caller
        if not self.is_approver:
            is_theirs = wanted.caller in (None, own.id) and wanted.tenant in (None, own.tenant)
            return replace(wanted, caller=own.id, tenant=own.tenant) if is_theirs else None
        if own.tenant is None:
            return replace(wanted, any_tenant=True)
        return replace(wanted, tenant=own.tenant) if wanted.tenant in (None, own.tenant) else None
