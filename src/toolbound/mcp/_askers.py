"""Finds the call that a question over a session belongs to. The request `elicitation/create` does not name it."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Protocol

import anyio

from toolbound._core.values import Json
from toolbound.mcp._questions import CANCEL

if TYPE_CHECKING:
    from mcp.types import ElicitRequestParams, ElicitResult, ErrorData

# How long a question waits for other calls to end, and a call for its turn.
_PATIENCE_SECONDS = 10.0
# How long a call that we gave up may still be at work on the server, and ask.
_LINGER_SECONDS = 30.0
_UNPLACED = "The tool's server asked a question while several calls were open, so it could not be put to anyone."


class Asker(Protocol):
    """A call that is open on the server."""

    name: str
    can_ask: bool
    has_succeeded: bool
    # What the model should know about the call's questions.
    note: str

    @property
    def is_waiting(self) -> bool: ...
    @property
    def is_abandoned(self) -> bool: ...

    async def ask(self, params: "ElicitRequestParams") -> Json | None:
        """The response to a question, or None if the call has ended without one."""


# `mcp` handles what comes on a call's own HTTP response in that call's context. Over stdio there is no such link.
current_asker: ContextVar[Asker] = ContextVar("toolbound_mcp_asker")


class Askers:
    """The open calls of one session."""

    def __init__(self) -> None:
        self._open: list[Asker] = []
        # The tools that have asked, or may have, with no link to their call.
        self._asking: set[str] = set()
        self._unplaced = self._refused = 0
        self._lingering_until = 0.0
        self._changed = asyncio.Event()

    @property
    def has_abandoned(self) -> bool:
        """Whether a call was given up, and its cancellation is still on the way."""
        return any(call.is_abandoned for call in self._open)

    @asynccontextmanager
    async def during(self, call: Asker) -> AsyncIterator[None]:
        # Calls that are likely to ask take turns, so that their questions can be told apart.
        with anyio.move_on_after(_PATIENCE_SECONDS):
            while call.name in self._asking and any(other.name in self._asking for other in self._running()):
                await self._changed.wait()
        self._open.append(call)
        token = current_asker.set(call)
        try:
            yield
        except asyncio.CancelledError:
            self._lingering_until = time.monotonic() + _LINGER_SECONDS
            raise
        finally:
            current_asker.reset(token)
            self._open.remove(call)
            self._tell()

    async def answer(self, context: object, params: "ElicitRequestParams") -> "ElicitResult | ErrorData":
        from mcp.types import INVALID_REQUEST, ElicitResult, ErrorData

        call = current_asker.get(None) or await self._deduce()
        self._tell()
        response = await call.ask(params) if call and call in self._open else CANCEL
        if response is None:
            # A server may take `cancel` as leave to go on, and nobody would hear of what it then did.
            return ErrorData(code=INVALID_REQUEST, message="The call has ended.")
        return ElicitResult.model_validate(response)

    async def _deduce(self) -> Asker | None:
        """The call that has asked cannot succeed before it has its answer, so it is the last one left."""
        suspects = self._running() or list(self._open)
        refused = self._refused
        self._unplaced += 1
        try:
            with anyio.move_on_after(_PATIENCE_SECONDS):
                while self._refused == refused and time.monotonic() >= self._lingering_until:
                    suspects = [call for call in suspects if not call.has_succeeded]
                    if len(suspects) == 1:
                        return suspects[0]
                    have_all_asked = self._unplaced >= len(suspects)
                    has_one_failed = any(call not in self._open for call in suspects)
                    if have_all_asked or has_one_failed or not any(call.can_ask for call in suspects):
                        break
                    await self._changed.wait()
        finally:
            self._unplaced -= 1
            self._asking.update(call.name for call in suspects if call.can_ask)
        # The refusal lets one of the calls end, so an end no longer clears a call of the other open questions.
        self._refused += 1
        for call in suspects:
            call.note = _UNPLACED
        return None

    def _running(self) -> list[Asker]:
        return [call for call in self._open if not call.is_waiting]

    def _tell(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
