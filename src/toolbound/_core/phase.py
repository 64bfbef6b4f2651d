"""A run's internal phase, and the status that is shown for it everywhere."""

from typing import Literal, NamedTuple, TypeAlias, get_args

from toolbound._core.values import Reason, Status

# A "decided" run has got its approval or result, and only needs to be resumed. A "queued" run waits for its turn.
PhaseName: TypeAlias = Literal["queued", "running", "decided", "waiting", "answered", "stopped"]


class Phase(NamedTuple):
    name: PhaseName
    reason: Reason | None = None

    @property
    def is_due(self) -> bool:
        """Whether there is work to do now."""
        return self.name in ("running", "decided")

    @property
    def can_go_on(self) -> bool:
        return self.name not in ("answered", "stopped") or self.reason == "api_error"

    @property
    def status(self) -> Status:
        """A run is "waiting" only while it waits for someone."""
        return "running" if self.name == "queued" or self.name == "decided" else self.name


def phases_with(status: str | None) -> list[PhaseName]:
    """The phases that are shown as `status`. None stands for every status, and gives an empty list."""
    return [name for name in get_args(PhaseName) if Phase(name).status == status]
