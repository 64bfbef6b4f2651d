"""Asks the application's functions which tools, system prompt and context this caller gets."""

import asyncio
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from toolbound._clock import Expired
from toolbound._core import wording
from toolbound._core.entries import ContextGiven, Instructed
from toolbound._core.errors import DefinitionError
from toolbound._core.steps import SETUP_ERROR, Obstacle
from toolbound._core.text import whole_characters
from toolbound._core.values import Content, Failure
from toolbound._runtime import log
from toolbound._runtime.execution import Execution
from toolbound._runtime.settings import HOOK_SECONDS, require_valid, system_prompt
from toolbound._tools.context import context_of

# The caller can read these messages, so they include no exception text and no tool name.
_NO_PROMPT = Failure(SETUP_ERROR, "The system prompt could not be made. The log says why.")
_NO_CONTEXT = Failure(SETUP_ERROR, "The context could not be made. The log says why.")
_FORCES_HIDDEN = Failure(SETUP_ERROR, "tool_choice asks for a tool that this caller does not have.")


async def apply_caller_settings(execution: Execution) -> tuple[Execution, Obstacle | None]:
    """Hide the tools that this caller may not see, and make the system prompt. Also returns any obstacle."""
    state, obstacle = execution.state, None
    try:
        if hidden := await _hidden_tools(execution):
            execution = replace(
                execution, agent=execution.agent.with_changes(toolbox=execution.agent.toolbox.without(hidden))
            )
        has_none_left = hidden and not execution.agent.toolbox.definitions
        if state.replies.forcing and (has_none_left or (state.replies.choice or {}).get("name") in hidden):
            obstacle = _FORCES_HIDDEN
        elif state.settings.asks_system:
            obstacle = await _instruct(execution)
    except Expired as expired:
        return execution, expired.interruption
    return execution, obstacle


async def _hidden_tools(execution: Execution) -> set[str]:
    rules = {name: tool.rules.visible for name, tool in execution.agent.toolbox.tools.items() if tool.rules.visible}
    if not rules:
        return set()
    # Call each function once. Many tools share one, and it may query a database.
    functions = {id(function): function for function in rules.values()}
    answers = dict(
        zip(functions, await execution.clock.within(_ask_all(execution, [*functions.values()])), strict=True)
    )
    return {name for name, function in rules.items() if not answers[id(function)]}


async def _ask_all(execution: Execution, functions: list[Callable[..., Any]]) -> list[bool]:
    """Call the `visible` functions. The sync ones share a thread, because 200 threads would cost more than a round."""
    threads, context = execution.threads, context_of(execution.state, execution.deps, None)

    def refusal(error: BaseException) -> bool:
        log.log_setup_failure(execution.state, "visible raised, so its tools are hidden", error)
        return False

    def begin(function: Callable[..., Any]) -> Any:
        try:
            answer = function(context)
            return answer if inspect.isawaitable(answer) else bool(answer)
        except (Exception, SystemExit) as error:
            return refusal(error)

    async def awaited(answer: Any) -> bool:
        return bool(await answer)

    async def finish(answer: Any) -> bool:
        try:
            return bool(await threads.call(awaited, answer))
        except Exception as error:
            return refusal(error)

    answers: list[Any] = await threads.call(list, map(begin, functions))
    later = iter(await asyncio.gather(*(finish(answer) for answer in answers if not isinstance(answer, bool))))
    return [answer if isinstance(answer, bool) else next(later) for answer in answers]


async def _instruct(execution: Execution) -> Failure | None:
    state, function = execution.state, execution.agent.system
    try:
        if not callable(function):
            raise DefinitionError(
                "The run was started with a function as system=, and this agent does not have it. "
                "Resume it with an agent that has it, or if it was given to run(), repeat that call with its run_id."
            )
        given = await execution.clock.within(execution.threads.call(function, context_of(state, execution.deps, None)))
        system: Content | None = system_prompt(given)  # type: ignore[assignment]
        require_valid({"max_tokens": 1, "system": system})
    except Expired:
        raise
    except Exception as error:
        log.log_setup_failure(state, "the system prompt could not be made", error)
        return _NO_PROMPT
    await execution.record(Instructed(None if system == state.settings.system else system or ""))
    return None


async def give_context(execution: Execution) -> Failure | None:
    """Add the application's context to the user's latest message, if it has none yet."""
    state, function = execution.state, execution.agent.context
    # While a server call is open the API takes nothing but results.
    if not (function and state.lacks_context) or state.replies.open_server_calls:
        return None
    try:
        asking = execution.threads.call(function, context_of(state, execution.deps, None))
        if not isinstance(given := await execution.clock.within(asking, HOOK_SECONDS), str | None):
            raise TypeError(f"context must return text, and returned a {type(given).__name__}.")
    except Exception as error:
        if isinstance(error, Expired) and error.reason != "timeout":
            raise
        log.log_setup_failure(state, "the context could not be made", error)
        return _NO_CONTEXT
    text = whole_characters(given or "").strip()
    await execution.record(ContextGiven(text and f"{wording.CONTEXT}\n{text}"))
    return None
