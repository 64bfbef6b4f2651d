"""Rewrites a run's history so that its endpoint accepts it, before a request or after a rejection."""

import re
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias, TypeVar

from toolbound._clock import Clock
from toolbound._compaction import thinking
from toolbound._compaction.code_results import is_mostly_awaited, shed_results, without_spent_results
from toolbound._compaction.estimate import clip_text, estimate_read
from toolbound._compaction.plan import Plan, Pressure, make_plan
from toolbound._compaction.summary import GivenUp, Summarizer
from toolbound._compaction.summary_message import MOST_WRITES, earlier_summary, summary_message
from toolbound._compaction.trigger import MOST_REFUSALS, Refusal, Trigger, read_refusal
from toolbound._core import money
from toolbound._core.blocks import blocks_in, is_programmatic
from toolbound._core.code_calls import code_calls_in
from toolbound._core.entries import Adjusted, Doubts, Interruption, Replied, Rewrite, Rewritten, Undone
from toolbound._core.recorder import Recorder, Writers
from toolbound._core.state import State
from toolbound._core.transcript import as_parts
from toolbound._core.values import Failure, Json, Usage
from toolbound._model.retry import Model
from toolbound._threads import Threads
from toolbound.history import check, repair
from toolbound.history._models import is_foreign, judged_as, restrictions
from toolbound.history._repairs.cure import cure
from toolbound.history._repairs.media import fit_media, shed_media
from toolbound.history._repairs.orphans import without_orphans
from toolbound.history._repairs.reply import without_unfinished_server_calls
from toolbound.history._rules.media import LIMIT_CODES

T = TypeVar("T")
Compaction: TypeAlias = Literal["summarize", "trim"] | None
Outcome: TypeAlias = Rewritten | Adjusted | Failure | Interruption

_NEVER_FITS = "No compaction can make room: shorten the prompt, the system prompt or the tools, or lower max_tokens."
_TOO_MUCH_FOR_CODE = "The results that the model's code waits for do not fit one request: have the tools return less."
_WANTS_THINKING = re.compile(
    r"must be passed back|reasoning_content.{0,20}missing|missing.{0,20}reasoning_content", re.I
)
# Claude gives this error too, but Claude would reject thinking that has no signature.
_MISSES_THINKING = re.compile(r"expected .thinking. or .redacted_thinking", re.IGNORECASE)


@dataclass(frozen=True)
class FitSettings:
    """The agent's settings for fitting. `window` is the context window that the endpoint reported in other runs."""

    fixed: Json
    compaction: Compaction
    cache: bool
    window: int | None


class Fitter:
    """Fits the history of one run. `summarizing` returns a context manager to hold while a summary is written."""

    def __init__(
        self,
        settings: FitSettings,
        model: Model,
        recorder: Recorder,
        state: State,
        clock: Clock,
        threads: Threads,
        summarizing: Callable[[], AbstractContextManager[object]],
    ) -> None:
        self._settings, self._model, self._state, self._clock = settings, model, state, clock
        self._recorder, self._threads, self._summarizing = recorder, threads, summarizing
        self._name: str = settings.fixed["model"]
        self._trigger = Trigger(settings.fixed, state, settings.window)
        self._looked_at = 0
        self._repaired_for = ""
        self._is_new_model = bool(state.settings.given_up)

    async def ahead_of(self, messages: list[Json]) -> Outcome | None:
        """Check the history before a request, and rewrite it if necessary. None means that it can be sent."""
        if self._has_lost_its_container(messages):
            return self._rewritten("container", messages, without_unfinished_server_calls(messages, self._judged_as))
        if self._is_new_model and (mended := await self._mended(messages)):
            rewritten, self._looked_at = self._rewritten("repaired", messages, mended), 0
            return rewritten
        looked_at, self._looked_at = self._looked_at, len(messages)
        kinds = _kinds_in(messages[looked_at:])
        has_ended = "code_execution_tool_result" in kinds and not self._state.replies.open_server_calls
        if has_ended and (unspent := await self._off_loop(without_spent_results, messages)):
            rewritten, self._looked_at = self._rewritten("spent", messages, unspent), looked_at
            return rewritten
        if kinds & {"image", "document"} and (lighter := await self._off_loop(fit_media, messages, self._name)):
            return self._rewritten("media", messages, lighter)
        pressure = self._settings.compaction and self._trigger.expected(messages)
        return await self._compact(messages, pressure) if pressure else None

    async def after(self, failure: Failure) -> Outcome:
        """After a rejection, a rewrite that might get the request accepted. Otherwise the failure."""
        messages = self._state.messages()
        if refusal := read_refusal(failure):
            return await self._shorten(messages, refusal, failure)
        return (await self._repair(messages, failure) if failure.status in (400, 422) else None) or failure

    def undoing(self, failure: Failure) -> Undone | None:
        """After a final failure, the entry that undoes the rewrites that did not help, since each loses something."""

        def has_helped(rewrite: Rewritten) -> bool:
            if rewrite.how == "repaired":
                # A different error means that the repair fixed the first one.
                return failure.status in (400, 422) and _gist(failure) != self._repaired_for
            return rewrite.how in ("media", "spent", "container") or (
                rewrite.how == "summarized" and not read_refusal(failure)
            )

        rewrites = self._state.rewrites
        first = next((n for n, rewrite in enumerate(rewrites) if not has_helped(rewrite)), len(rewrites))
        return Undone(len(rewrites) - first) if rewrites[first:] else None

    async def _shorten(self, messages: list[Json], refusal: Refusal, failure: Failure) -> Outcome:
        may_shed = refusal.of_bytes and self._count("shed") < MOST_REFUSALS
        if may_shed and (lighter := await self._off_loop(lambda: shed_results(messages) or shed_media(messages))):
            return self._rewritten("shed", messages, lighter)
        if refusal.of_bytes and await self._off_loop(is_mostly_awaited, messages):
            return _with_advice(failure, _TOO_MUCH_FOR_CODE)
        if not self._settings.compaction:
            return failure
        pressure = self._trigger.refused(messages, refusal)
        outcome = await self._compact(messages, pressure) if pressure else None
        if isinstance(outcome, Rewritten) and pressure:
            window = self._trigger.lesson(refusal, pressure)
            return replace(outcome, was_refused=True, window=window, stated=refusal.window is not None)
        return outcome or _with_advice(failure, _NEVER_FITS)

    async def _repair(self, messages: list[Json], failure: Failure) -> Rewritten | None:
        """A repair for a rejected request. Each kind is tried once, starting with the one that loses least."""
        state, said = self._state, failure.message

        def attempt(how: Rewrite, after: list[Json]) -> Rewritten | None:
            is_new = not self._count(how) and after != messages
            return Rewritten(how=how, messages=as_parts(after, messages)) if is_new else None

        if _WANTS_THINKING.search(said) or (_MISSES_THINKING.search(said) and thinking.has_set_aside(state)):
            return attempt("with_thinking", thinking.with_thinking(state, messages))
        if self._count("repaired") or self._count("with_thinking"):
            return None
        body = self._settings.fixed | {"model": self._judged_as, "messages": messages}
        body |= {"container": state.replies.container} if state.replies.container else {}
        cured = await self._off_loop(cure, body, said)
        if cured and (repaired := attempt("repaired", cured.value["messages"])):
            self._repaired_for = _gist(failure)
            return repaired
        # A last resort: a relay may reject the unsigned thinking that it sent, with any error message.
        return attempt("without_unsigned", thinking.without_unsigned(messages))

    async def _mended(self, messages: list[Json]) -> list[Json] | None:
        """The history repaired for a fallback model, which may reject what the first model accepted.

        None if unchanged.
        """
        self._is_new_model = False
        body = self._settings.fixed | {"model": self._judged_as, "messages": messages}
        codes = {found.code for found in await self._off_loop(check, body) if found.severity == "error"}
        mended = (await self._off_loop(repair, body)).value["messages"] if codes - LIMIT_CODES else messages
        return None if mended == messages else mended

    def _has_lost_its_container(self, messages: list[Json]) -> bool:
        """Whether code that waited for a call's result is gone with its container, so the model must get the result."""
        replies = self._state.replies
        is_lost = (
            replies.open_server_calls and not replies.container and "container" in self._state.settings.adjustments
        )
        return bool(is_lost) and not self._count("container") and any(map(is_programmatic, blocks_in(messages)))

    async def _compact(self, messages: list[Json], pressure: Pressure) -> Outcome | None:
        began = time.monotonic()
        joined = self._state.transcript.joined
        if not (plan := await self._off_loop(make_plan, messages, self._trigger.head(messages), pressure, joined)):
            return None
        how: Rewrite = "clipped"
        after = plan.kept
        replies: list[Replied] = []
        if plan.dropped:
            earlier = clip_text(earlier_summary(plan.dropped), plan.longest_summary)
            try:
                summary, is_whole, replies = await self._summary(plan, earlier)
            except GivenUp as given_up:
                return given_up.outcome
            if self._settings.compaction == "summarize" and not is_whole and self._trigger.can_wait(pressure):
                unchanged = Rewritten(how="postponed", messages=[], before=pressure.tokens)
                return replace(_paid_with(replies, unchanged), seconds=time.monotonic() - began)
            record, tools = await self._record(), self._state.settings.known_tools
            first = summary_message(summary, record, is_whole=is_whole, kept=after, tools=tools, room=plan.room / 10)
            how, after = "summarized" if is_whole or summary != earlier else "trimmed", [first, *after]
        if after == messages:
            return None
        code_calls = code_calls_in(messages)
        gain = estimate_read(messages, code_calls) - estimate_read(after, code_calls)
        left = int(pressure.tokens - gain * plan.scale)
        rewritten = _paid_with(replies, self._rewritten(how, messages, after))
        return replace(rewritten, before=pressure.tokens, after=left, seconds=time.monotonic() - began)

    async def _record(self) -> Writers:
        state = self._state
        # A sub-agent's history is its own run alone.
        return (
            Writers([state], 0, state.started, Doubts())
            if state.is_sub_agent
            else await self._recorder.writers(MOST_WRITES)
        )

    async def _summary(self, plan: Plan, earlier: str) -> tuple[str, bool, list[Replied]]:
        settings = self._settings
        if settings.compaction == "trim":
            return earlier, False, []
        summarizer = Summarizer(self._model, settings.fixed, self._state, self._clock, plan, cache=settings.cache)
        with self._summarizing():
            await summarizer.write(earlier)
        return summarizer.text, summarizer.is_whole, summarizer.replies

    def _rewritten(self, how: Rewrite, before: list[Json], after: list[Json]) -> Rewritten:
        """The entry for a rewrite. It also removes the blocks and signatures that depended on what was dropped."""
        after = without_orphans(before, after)
        if restrictions(self._name).binds is not False and not is_foreign(self._judged_as):
            after = thinking.without_void_signatures(before, after)
        self._looked_at = len(after)
        return Rewritten(how=how, messages=as_parts(after, before))

    @property
    def _judged_as(self) -> str:
        return judged_as(self._name, self._state.settings.adjustments)

    def _count(self, how: Rewrite) -> int:
        return sum(rewrite.how == how for rewrite in self._state.rewrites)

    async def _off_loop(self, work: Callable[..., T], *args: object) -> T:
        """Run slow work, such as walking the whole history or scaling images, in a thread."""
        result: T = await self._clock.within(self._threads.run(work, *args))
        return result


def _paid_with(replies: list[Replied], rewritten: Rewritten) -> Rewritten:
    usage, cost = sum((reply.usage for reply in replies), Usage()), money.total(reply.cost for reply in replies)
    return replace(rewritten, usage=usage, cost=cost, model=replies[-1].model if replies else None)


def _with_advice(failure: Failure, advice: str) -> Failure:
    return replace(failure, message=f"{failure.message.rstrip('.')}. {advice}")


def _gist(failure: Failure) -> str:
    """The error message without ids, so that two errors can be compared. Relays add the request's id to it."""
    return re.sub(r"[\w-]*\d[\w-]{7,}", "", failure.message)


def _kinds_in(messages: list[Json]) -> set[str]:
    """The types of the blocks, with those inside results."""
    kinds = set()
    for block in blocks_in(messages):
        kinds.add(block["type"])
        if block["type"] == "tool_result" and isinstance(block.get("content"), list):
            kinds.update(part["type"] for part in block["content"])
    return kinds
