"""Sends a request again without our markers on its tools or system prompt, if the endpoint refuses those."""

import re
from collections.abc import Callable
from typing import get_args

from toolbound._model.assembly import Emit
from toolbound._model.failures import RequestFailure
from toolbound._model.markers import Field
from toolbound._model.request import ModelRequest
from toolbound._model.transport import Response, Transport

# A relay that adds markers of its own breaks the API's rules only together with ours.
_CLASHES = re.compile(r"maximum of \d|must not come after")
_WANTS_A_STRING = re.compile(
    r"\bsystem\b.{0,120}(\bstr(ing)?\b|array|\blist\b|字符串)|(\bstring\b|array|\blist\b).{0,120}\bsystem\b"
    r"|sequence, expected a string|'list' object has no|concatenate str \(not .{1,2}list",
    re.IGNORECASE | re.DOTALL,
)


class MarkerTransport:
    """Wraps a `Transport`. `refused` is what the agent has learned for each model, and `on_learned` is told of more."""

    def __init__(
        self, transport: Transport, refused: dict[str, set[Field]], on_learned: Callable[[set[Field]], None]
    ) -> None:
        self._transport, self._refused, self._on_learned = transport, refused, on_learned
        self.max_retries = transport.max_retries

    async def send(self, request: ModelRequest, emit: Emit | None) -> Response | RequestFailure:
        request.mark_head(self._refused.get(request.model, ()))
        outcome = await self._transport.send(request, emit)
        suspects: set[Field] = set()
        while isinstance(outcome, RequestFailure) and (blamed := _blamed(outcome, request)):
            suspects |= blamed
            request.mark_head({*self._refused.get(request.model, ()), *suspects})
            outcome = await self._transport.send(request, emit)
        # Only a reply proves that the markers were the cause. One caller's bad request must not cost everyone's cache.
        if suspects and isinstance(outcome, Response):
            known = self._refused.setdefault(request.model, set())
            if learned := suspects - known:
                known |= learned
                self._on_learned(learned)
        return outcome


def _blamed(problem: RequestFailure, request: ModelRequest) -> set[Field]:
    """The fields in which our markers may have caused a failure."""
    said, marked = problem.failure.message, request.marked_fields
    if not problem.rejects("markers"):
        is_about_form = problem.failure.status in (400, 422, 500) and _WANTS_A_STRING.search(said)
        return marked & {"system"} if is_about_form else set()
    if _CLASHES.search(said):
        return marked
    if named := {field for field in get_args(Field) if re.search(rf"\b{field.rstrip('s')}s?\b", said, re.IGNORECASE)}:
        return marked & named
    # The top-level marker is the one that is refused most often, so the loop first tries without that.
    return set() if "cache_control" in request.varying else marked
