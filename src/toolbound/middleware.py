"""Middleware for the Anthropic SDK's clients, for programs that keep their own tool loop."""

import logging
import threading
from collections import Counter, OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import anthropic
import anyio.to_thread

from toolbound._core.values import Json
from toolbound._model.error_bodies import abridged, error_text
from toolbound.history._repairs.cure import cure, cure_further
from toolbound.history._repairs.patches import NO_PATCH, Patch, prefix_keys
from toolbound.history._rules.media import weight
from toolbound.history._values import plain

__all__ = ["RepairHistory"]

_logger = logging.getLogger("toolbound.middleware")
_MOST_BYTES_REMEMBERED = 64 * 2**20
_BYTES_FOR_A_PATCH, _BYTES_FOR_AN_INDEX = 2000, 40
_REFUSED = (400, 413, 422)


class RepairHistory(anthropic.Middleware):
    """Middleware for the Anthropic SDK that repairs a history after a 400, and sends the request once more.

    Write `Anthropic(middleware=[RepairHistory()])`, or the same with `AsyncAnthropic`. If there is nothing to repair,
    or the repaired request is rejected too, you get the original error. Your data is never modified. One instance can
    serve many clients, threads and conversations.

    Only `messages` change, unless the API rejects a leading system message or cache markers. If an error does not say
    which image or PDF it means, notes replace the damaged images, or else those since the last reply, or else all. The
    API reports one fault at a time, so with two that only it can detect, one request fails and the next repairs both.

    It remembers about 64 MB of repairs. Without that memory, as after a restart, a request still succeeds, but loses
    the thinking that followed the repair. It leaves alone token counting, batches, thread continuations, and requests
    with `compaction` or a resumption token.
    """

    def __init__(self) -> None:
        self._patches = _Patches()

    def handle(self, request: anthropic.APIRequest, call_next: anthropic.CallNext) -> anthropic.APIResponse[Any]:
        """Send one request of a sync client, and repair it if it is rejected. The SDK calls this.

        Args:
            request: The SDK's request.
            call_next: Sends a request on to the next middleware, or to the API.
        """
        first = call_next(request)
        if not _may_be_mended(request, first.status_code):
            return first
        if not (attempt := self._mend(request, first.read())):
            return first
        second = call_next(attempt.request)
        _log(attempt.patch, second.status_code, first.request_id)
        if second.status_code not in _REFUSED:
            self._remember(attempt, second.status_code)
            return second
        self._learn(attempt, second.read())
        return first

    async def handle_async(
        self, request: anthropic.APIRequest, call_next: anthropic.AsyncCallNext
    ) -> anthropic.AsyncAPIResponse[Any]:
        """Like `RepairHistory.handle`, for an async client."""
        first = await call_next(request)
        if not _may_be_mended(request, first.status_code):
            return first
        # Scaling images would hold up the event loop.
        if not (attempt := await anyio.to_thread.run_sync(self._mend, request, await first.read())):
            return first
        second = await call_next(attempt.request)
        _log(attempt.patch, second.status_code, first.request_id)
        if second.status_code not in _REFUSED:
            self._remember(attempt, second.status_code)
            return second
        await anyio.to_thread.run_sync(self._learn, attempt, await second.read())
        return first

    def _mend(self, request: anthropic.APIRequest, refusal: bytes) -> "_Attempt | None":
        """Cure a rejected request, starting from the last patch for the same conversation.

        The client keeps its broken history. Reusing the patch makes the request begin as it did last time, so the
        thinking that the model has done since then stays valid.
        """
        with _never_raising():
            sent, error = plain(request.json), _error_in(refusal)
            keys = prefix_keys(sent)
            patch = self._patches.find(keys)
            cured = cure_further(sent, patch.applied(sent), error, patch.errors)
            if cured and cured.value != sent:
                patch = patch.extended(sent, cured.value, error, cured.changes)
                return _Attempt(request.copy(body=dict(cured.value)), sent, cured.value, keys[0], patch)
        return None

    def _remember(self, attempt: "_Attempt", status: int) -> None:
        if status < 300:
            self._patches.keep(attempt.key, replace(attempt.patch, answered=True))

    def _learn(self, attempt: "_Attempt", refusal: bytes) -> None:
        """Save a further cure for the next request. The API names one fault at a time, so two faults need two cures."""
        with _never_raising():
            if cured := cure(attempt.mended, error := _error_in(refusal)):
                self._patches.keep(attempt.key, attempt.patch.extended(attempt.sent, cured.value, error, cured.changes))


@dataclass(frozen=True)
class _Attempt:
    request: anthropic.APIRequest
    sent: Json
    mended: Json
    key: bytes
    patch: Patch


class _Patches:
    """The latest patches, each under the digest of the request that it was made for."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: OrderedDict[bytes, Patch] = OrderedDict()
        self._holders: Counter[int] = Counter()
        self._bytes = 0

    def find(self, keys: list[bytes]) -> Patch:
        with self._lock:
            return next((self._kept[key] for key in keys if key in self._kept), NO_PATCH)

    def keep(self, key: bytes, patch: Patch) -> None:
        with self._lock:
            self._count(patch, +1)
            if old := self._kept.pop(key, None):
                self._count(old, -1)
            self._kept[key] = patch
            while self._bytes > _MOST_BYTES_REMEMBERED:
                self._count(self._kept.popitem(last=False)[1], -1)

    def _count(self, patch: Patch, step: int) -> None:
        """Update the memory count. Shared parts count once, so that one conversation's images do not evict the rest."""
        self._bytes += step * (_BYTES_FOR_A_PATCH + _BYTES_FOR_AN_INDEX * len(patch.messages))
        for part in patch.contents:
            self._holders[id(part)] += step
            if self._holders[id(part)] == max(step, 0):
                self._bytes += step * weight(part)
            if not self._holders[id(part)]:
                del self._holders[id(part)]


def _may_be_mended(request: anthropic.APIRequest, status: int) -> bool:
    if status != 400 or not request.path.endswith("/v1/messages") or not isinstance(request.json, dict):
        return False
    return isinstance(messages := request.json.get("messages"), list) and bool(messages)


def _error_in(refusal: bytes) -> str:
    return abridged(error_text(refusal.decode(errors="replace").strip()))


@contextmanager
def _never_raising() -> Iterator[None]:
    """Log and swallow our own errors, so the caller gets the API's. Only the type is logged: text may hold data."""
    try:
        yield
    except Exception as error:
        _logger.error("the rejected request could not be examined: %s", type(error).__name__)


def _log(patch: Patch, status: int, request_id: str | None) -> None:
    """Only codes and places are logged. The API's error may quote the request, and the keys of an input are data."""
    changes = [f"{change.code} at {change.path.partition('.input.')[0]}" for change in patch.changes]
    _logger.warning(
        "the API rejected the history, and answered %d once it was repaired: %s",
        status,
        "; ".join(changes),
        extra={"event": "repair", "changes": changes, "status": status, "request_id": request_id},
    )
