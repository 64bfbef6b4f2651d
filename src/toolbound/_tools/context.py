"""What a tool knows of the run that calls it."""

from dataclasses import dataclass, field
from typing import Any, Generic

from typing_extensions import TypeVar

from toolbound._core.values import Caller

Deps = TypeVar("Deps", default=Any)


@dataclass(frozen=True, kw_only=True)
class Context(Generic[Deps]):
    """Passed to a parameter that is annotated with it. The model neither sees nor sets it.

    Attributes:
        deps: What was given to `run(deps=…)`. Annotate `Context[Services]` to type it.
        idempotency_key: The same for every attempt at this call, in any process, and for no other call.
    """

    caller: Caller | None = None
    deps: Deps = field(default=None, repr=False)  # type: ignore[assignment]
    run_id: str = ""
    call_id: str = ""
    idempotency_key: str = ""
