"""Puts an answer through the agent's checks before it is recorded, and so before anyone is given it."""

from dataclasses import replace

from toolbound._answers.checks import QUICK_CHECKS
from toolbound._answers.grounds import Grounds
from toolbound._clock import Expired
from toolbound._core import wording
from toolbound._core.blocks import calls_in, text_block
from toolbound._core.entries import Ended, Objection, Replied
from toolbound._core.state import State, fold
from toolbound._core.text import shorten, text_of, whole_characters
from toolbound._runtime import log
from toolbound._runtime.execution import Execution
from toolbound._runtime.run import Run
from toolbound._runtime.settings import HOOK_SECONDS, CheckFunction, Settings
from toolbound._tools.context import context_of

_LONGEST_REASON = 2000
# A longer answer is checked in a thread, so that it does not hold up the event loop.
_LONGEST_ON_THE_LOOP = 5000


def holds_text_back(agent: Settings) -> bool:
    """A function of the application's may forbid what cannot be taken back once it is seen."""
    return any(map(callable, agent.checks))


async def checked(execution: Execution, agent: Settings, reply: Replied, parsed: list[object]) -> Replied:
    """The reply, with what its checks found. `parsed` holds it as the agent's output type."""
    is_withheld = holds_text_back(agent)
    draft = reply if is_withheld else _with_early_report(execution.state, reply)
    if not (agent.checks and execution.state.replies.would_answer(draft)):
        return replace(reply, withheld=True) if is_withheld else reply
    try:
        objection = await _Checker(execution, agent, draft, parsed).objection()
    except Expired as expired:
        return replace(reply, unchecked=expired.interruption, withheld=True)
    return replace(reply, objection=objection, withheld=True) if objection else reply


def _with_early_report(state: State, reply: Replied) -> Replied:
    """A sub-agent that has nothing to add gives its parent what it wrote beside its last calls, so that is checked."""
    if not (state.is_sub_agent and state.replies.verdict == "calls" and (before := state.replies.last)):
        return reply
    is_silent = not calls_in(reply.content) and not text_of(reply.content).strip()
    return replace(reply, content=[text_block(before.text_for_user)]) if is_silent else reply


class _Checker:
    def __init__(self, execution: Execution, agent: Settings, reply: Replied, parsed: list[object]) -> None:
        self._execution, self._agent, self._reply, self._parsed = execution, agent, reply, parsed
        self._grounds = Grounds(execution.state, reply.content)

    async def objection(self) -> Objection | None:
        found: list[tuple[str, str]] = []
        for check in self._agent.checks:
            name = check if isinstance(check, str) else shorten(getattr(check, "__name__", type(check).__name__), 100)
            try:
                reason = await (self._by_name(check) if isinstance(check, str) else self._by_function(check))
            except Exception as error:
                if isinstance(error, Expired) and error.reason != "timeout":
                    raise
                log.log_hook_failure(self._execution.state, f"the check {name}", error)
                return Objection((name,), f"The check `{name}` could not be completed.", wording.SENT_BACK, True)
            if reason is not None:
                found.append((name, reason))
        if not found:
            return None
        reason = shorten(whole_characters("\n".join(reason for _, reason in found)), _LONGEST_REASON)
        note = f"{wording.SENT_BACK} {wording.ASK_FOR_TRUTH.format(reason=reason)}"
        return Objection(tuple(name for name, _ in found), reason, note)

    async def _by_name(self, name: str) -> str | None:
        clock, threads, answer = self._execution.clock, self._execution.threads, text_of(self._reply.content)
        if not (quick := QUICK_CHECKS.get(name)):
            report = await clock.within(threads.run(self._draft().verify))
            return next((each.message for each in report.checks if (each.name, each.status) == (name, "failed")), None)
        if len(answer) <= _LONGEST_ON_THE_LOOP:
            return quick(answer, self._grounds)
        return await clock.within(threads.run(quick, answer, self._grounds))

    async def _by_function(self, check: CheckFunction) -> str | None:
        execution = self._execution
        asking = execution.threads.call(check, context_of(execution.state, execution.deps, None), self._draft())
        verdict = await execution.clock.within(asking, HOOK_SECONDS)
        # Only `None` passes. `False` and `True` may each have been meant as an objection.
        if verdict is None or (isinstance(verdict, str) and verdict.strip()):
            return verdict
        return "The application does not accept this answer."

    def _draft(self) -> Run:
        """The run as it will be if the answer passes."""
        state = self._execution.state
        draft = fold([*state.entries, self._reply], state.position)
        if draft.replies.verdict == "answer":
            draft.apply(Ended("answered"))
        return Run(draft, self._agent.output, self._parsed, store=None if state.is_sub_agent else self._agent.journal)
