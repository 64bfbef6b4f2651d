"""Validates and stores approvals, denials, external results and settlements for a stored run."""

from typing import Any, cast

from toolbound._core.blocks import is_programmatic
from toolbound._core.decisions import decision_on, require_external
from toolbound._core.errors import DefinitionError
from toolbound._core.state import State
from toolbound._core.text import printable, text_of
from toolbound._core.values import Content, Json
from toolbound._journal.database import off_loop
from toolbound._journal.store import Store
from toolbound._tools.redaction import scrub
from toolbound._tools.results import render
from toolbound._tools.spec import Rules
from toolbound._tools.toolbox import Toolbox
from toolbound._tools.validation import InvalidInput
from toolbound.history._values import is_sendable, plain


def as_input(given: object) -> Json:
    try:
        is_json = type(edit := plain(given)) is dict and is_sendable(edit)
    except RecursionError:
        raise DefinitionError("input is nested too deeply.") from None
    if not is_json:
        raise DefinitionError(f"input must be a dict of JSON values, and this {type(given).__name__} is not.")
    return cast(Json, edit)


class Decisions:
    """Applies a person's decisions. Without `toolbox`, an edited input is validated only when the run is resumed.

    `number` pins the run that the person may decide on, because an erased run's id can be reused.
    """

    def __init__(self, store: Store, toolbox: Toolbox | None = None, number: int | None = None) -> None:
        self._number = number
        self._store, self._toolbox = store, toolbox or Toolbox([])

    async def approve(
        self, run_id: str, call_id: str, *, by: str, input: object = None, hold: int | None = None
    ) -> State:
        _require_id(call_id)
        edit = None if input is None else as_input(input)
        if edit is not None:
            state = await self._store.get(run_id)
            decision_on(state, call_id, approved=True, by=by)
            if tool := self._toolbox.tool_for(state, call_id):
                try:
                    # Validators are the application's code, and may block.
                    await off_loop(None, tool.validate, edit)
                except InvalidInput as error:
                    raise DefinitionError(
                        f"Call {call_id} still waits. {printable(str(error), keep=chr(10))}"
                    ) from None
        return await self._store.decide(
            run_id, call_id, approved=True, by=by, edit=edit, hold=hold, number=self._number
        )

    async def deny(self, run_id: str, call_id: str, *, by: str, reason: str | None = None) -> State:
        _require_id(call_id)
        return await self._store.decide(run_id, call_id, approved=False, by=by, reason=reason, number=self._number)

    async def respond(self, run_id: str, call_id: str, result: object, *, by: str, is_error: bool = False) -> State:
        _require_id(call_id)
        state = await self._store.get(run_id)
        name = require_external(state, call_id).name
        limit = state.owner_of(call_id).settings.known_tools[name].external or Rules.max_result_chars
        content = await off_loop(None, _shown, result, limit, bool(is_error), _is_for_code(state, call_id))
        return await self._store.respond(run_id, call_id, content, by=by, is_error=bool(is_error), number=self._number)

    async def settle(self, run_id: str, call_id: str, *, happened: bool, by: str, result: object = None) -> State:
        _require_id(call_id)
        content = None
        if result is not None:
            state = await self._store.get(run_id)
            tool = self._toolbox.tool_for(state, call_id)
            limit = (tool.rules if tool else Rules()).max_result_chars
            content = await off_loop(None, _shown, result, limit, not happened, _is_for_code(state, call_id))
        return await self._store.settle(run_id, call_id, happened=happened, by=by, result=content, number=self._number)


def _require_id(call_id: object) -> None:
    if not isinstance(call_id, str):
        raise DefinitionError(f"Give the call's id as text, such as call.id, not a {type(call_id).__name__}.")


def _is_for_code(state: State, call_id: str) -> bool:
    """Whether the result goes to code that the model wrote. A late result always goes to the model itself."""
    calls = state.owner_of(call_id).calls
    return not calls.is_in_history(call_id) and is_programmatic(calls.asked[call_id])


def _shown(result: Any, limit: int, is_error: bool, text_only: bool) -> Content:
    """Render a result for the model. An error becomes text, with credentials scrubbed."""
    try:
        content = render(result, limit, text_only=text_only)
    except (ValueError, TypeError, RecursionError) as error:
        raise DefinitionError(f"This result cannot be shown to the model: {error}") from None
    if not is_error:
        return content
    return scrub(content if isinstance(content, str) else text_of(content)) or "The tool failed."
