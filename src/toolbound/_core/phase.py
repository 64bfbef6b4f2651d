"""A run's internal phase, and the status that the library and the service show for it."""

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
        """The status in the library, where a decided run is "waiting" until the application resumes it."""
        return "waiting" if self.name == "decided" else "running" if self.name == "queued" else self.name

    @property
    def served_status(self) -> Status:
        """The status in the service, where a decided run is "running" because the service resumes it."""
        return "running" if self.is_due else self.status


def phases_with(status: str | None, *, served: bool) -> list[PhaseName]:
    """The phases that are shown as `status`. None stands for every status, and gives an empty list."""
    standings = map(Phase, get_args(PhaseName))
    return [each.name for each in standings if (each.served_status if served else each.status) == status]
