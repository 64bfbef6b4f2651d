"""Validates and stores approvals, denials, external results and settlements for a stored run."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import cast

from toolbound._audit.masking import Masker
from toolbound._core.decisions import answer_to, decision_on, require_external, response_to, settling
from toolbound._core.entries import Entry, Settled
from toolbound._core.errors import DefinitionError
from toolbound._core.state import State
from toolbound._core.text import printable
from toolbound._core.values import Call, Json
from toolbound._journal.database import off_loop
from toolbound._journal.store import Store
from toolbound._runtime.results import from_person
from toolbound._runtime.screening import Screen
from toolbound._tools.spec import Rules
from toolbound._tools.toolbox import Toolbox
from toolbound._tools.validation import InvalidInput, Validator, listed
from toolbound.history._values import is_sendable, plain

ScreenFor = Callable[[State, str], Screen | None]


def as_input(given: object) -> Json:
    try:
        is_json = type(edit := plain(given)) is dict and is_sendable(edit)
    except RecursionError:
        raise DefinitionError("input is nested too deeply.") from None
    if not is_json:
        raise DefinitionError(f"input must be a dict of JSON values, and this {type(given).__name__} is not.")
    return cast(Json, edit)


class Decisions:
    """Applies a person's decisions. `toolbox` and `agent` are the tools and the name of the agent that takes them.

    `number` pins the run that the person may decide on, because an erased run's id can be reused.
    """

    def __init__(
        self,
        store: Store,
        toolbox: Toolbox | None = None,
        number: int | None = None,
        agent: str | None = None,
        screen_for: ScreenFor | None = None,
    ) -> None:
        self._screen_for = screen_for
        self._store, self._toolbox, self._number, self._agent = store, toolbox or Toolbox([]), number, agent

    def _lacks_tool(self, state: State, call_id: str) -> bool:
        """Whether the call's tool is gone. Without tools, or with those of another agent, we cannot tell."""
        is_another = self._agent and state.started.agent not in (None, self._agent)
        return bool(self._toolbox.tools) and not is_another and not self._toolbox.tool_for(state, call_id)

    def _screen(self, state: State, call_id: str) -> Screen | None:
        """Raises if the run's results are screened, and this is not its agent, which alone could say otherwise."""
        screen = self._screen_for(state, call_id) if self._screen_for else None
        has_agent = self._screen_for and self._toolbox.tool_for(state, call_id)
        if state.owner_of(call_id).settings.policy.has_screen and not (screen or has_agent):
            raise DefinitionError(
                f"The results of run {state.id} are screened. Give this text through its agent, as with --agent."
            )
        return screen

    async def approve(
        self,
        run_id: str,
        call_id: str,
        *,
        by: str,
        input: object = None,
        hold: int | None = None,
        remember: bool = False,
    ) -> State:
        _require_id(call_id)
        if not isinstance(remember, bool):
            raise DefinitionError(f"remember must be True or False, not {remember!r}.")
        edit = None if input is None else as_input(input)
        decision = partial(decision_on, call_id=call_id, approved=True, by=by, edit=edit, hold=hold, remember=remember)
        if self._toolbox.tools:
            decision(state := await self._store.get(run_id))
            await self._require_runnable(state, state.call(call_id), edit)
        return await self._store.decide(run_id, call_id, decision, self._number)

    async def _require_runnable(self, state: State, call: Call, edit: Json | None) -> None:
        if self._lacks_tool(state, call.id):
            raise DefinitionError(
                f"Call {call.id} still waits. There is no tool `{call.name}` now: restore it, or deny the call."
            )
        if tool := self._toolbox.tool_for(state, call.id):
            try:
                # Validators are the application's code, and may block.
                await off_loop(None, tool.validate, call.input if edit is None else edit)
            except InvalidInput as error:
                advice = " Its tool has changed, so edit its input or deny it." * (edit is None)
                # A validator may quote a value that whoever decides was shown only as a mask.
                why = printable(Masker(state).text(str(error)), keep="\n")
                raise DefinitionError(f"Call {call.id} still waits.{advice} {why}") from None
            except Exception as error:
                raise DefinitionError(f"Call {call.id} still waits, since a validator of its tool failed.") from error

    async def deny(self, run_id: str, call_id: str, *, by: str, reason: str | None = None) -> State:
        def denial(state: State) -> Entry:
            is_stranded = self._lacks_tool(state, call_id)
            return decision_on(state, call_id, approved=False, by=by, reason=reason, is_stranded=is_stranded)

        _require_id(call_id)
        if reason and (screen := self._screen(await self._store.get(run_id), call_id)):
            reason = await screen.result(str(reason))
        return await self._store.decide(run_id, call_id, denial, self._number)

    async def respond(self, run_id: str, call_id: str, result: object, *, by: str, is_error: bool = False) -> State:
        _require_id(call_id)
        state = await self._store.get(run_id)
        return await self.respond_to(state, require_external(state, call_id), result, by=by, is_error=bool(is_error))

    async def respond_to(self, state: State, call: Call, result: object, *, by: str, is_error: bool) -> State:
        """Like `respond`, for a call as it waits in `state`. An answer to its question never becomes its result."""
        if call.question:
            return await self._answer(state, call, result, by, is_declined=is_error)
        limit = state.owner_of(call.id).settings.known_tools[call.name].external or Rules.max_result_chars
        content = await from_person(state, call.id, result, limit, self._screen(state, call.id), is_error=is_error)
        response = partial(response_to, result=content, by=by)
        return await self._store.decide(state.id, call.id, response, self._number)

    async def _answer(self, state: State, call: Call, given: object, by: str, *, is_declined: bool) -> State:
        asked, content = state.calls_with(call.id).questions[call.id][-1], None
        if not is_declined and (schema := asked.question.get("schema")):
            try:
                content = await off_loop(None, Validator(schema, typed=False).validate, as_input(given))
            except (InvalidInput, DefinitionError) as error:
                problems = listed(error.problems, "answer") if isinstance(error, InvalidInput) else str(error)
                why = printable(Masker(state).text(problems), keep="\n")
                raise DefinitionError(f"Call {call.id} still waits, since this does not answer it:\n{why}") from None
        answer = partial(answer_to, asked=asked, content=content, by=by, is_declined=is_declined)
        return await self._store.decide(state.id, call.id, answer, self._number)

    async def settle(self, run_id: str, call_id: str, *, happened: bool, by: str, result: object = None) -> State:
        _require_id(call_id)
        entry = Settled(call_id, happened, by, "")
        if result is not None:
            state = await self._store.get(run_id)
            tool = self._toolbox.tool_for(state, call_id)
            limit = (tool.rules if tool else Rules()).max_result_chars
            content = await from_person(
                state, call_id, result, limit, self._screen(state, call_id), is_error=not happened
            )
            entry = replace(Settled.by_result(content, by), happened=happened)
        return await self._store.amend(run_id, partial(settling, entry=entry), self._number)


def _require_id(call_id: object) -> None:
    if not isinstance(call_id, str):
        raise DefinitionError(f"Give the call's id as text, such as call.id, not a {type(call_id).__name__}.")
