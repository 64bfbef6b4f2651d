"""Sends one call, and separates failures where nothing ran from failures where the tool may have run."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from pydantic import ValidationError

from toolbound._core.errors import PartialFailure, ToolError, TransientError
from toolbound._core.values import Json
from toolbound.mcp._askers import Asker
from toolbound.mcp._questions import Form, question_of
from toolbound.mcp._session import Session
from toolbound.mcp._statuses import Status, watching

if TYPE_CHECKING:
    from mcp.shared.exceptions import MCPError
    from mcp.types import CallToolResult, InputRequiredResult

Report = Callable[[str], None]

NO_ANSWER = "The connection to the tool's server was lost before it answered."
_UNREACHED = "The tool's server could not be reached, so the call was not sent."
_REFUSALS = {401: "did not accept the credentials", 403: "denied access"}


class NotSent(ToolError):
    """The server has certainly not run the call."""


class SendAgain(NotSent):
    """The call may be sent again at once, in a new session if this one is lost."""


class SessionDoubted(PartialFailure):
    """The server blames the session, but that does not prove that the tool has not run."""


class ServerFailed(TransientError):
    """The server has answered with an error that does not say whether the tool ran."""


async def send(session: Session, call: Asker, arguments: Json, form: Form, report: Report) -> "CallToolResult | Form":
    """Raises `TransientError` wherever the server may have acted, which makes a write's outcome unknown."""
    from mcp.client.oauth import OAuthError, OAuthUnavailableError
    from mcp.shared.exceptions import MCPError
    from mcp.types import CallToolResult, ElicitResult

    answers = {key: ElicitResult.model_validate(answer) for key, answer in form.answers.items() if form.wants_answers}
    async with session.askers.during(call):
        # Another call may have found the session expired while this call was waiting for it.
        if not session.is_open:
            raise SendAgain(_UNREACHED)
        with session.in_use(), watching("tools/call") as status:
            try:
                result = await session.client.session.call_tool(
                    call.name,
                    arguments,
                    progress_callback=partial(_on_progress, report),
                    input_responses={**answers} or None,
                    request_state=form.state,
                    allow_input_required=True,
                )
            except asyncio.CancelledError:
                session.in_doubt = True
                raise
            except OAuthError as error:
                kind = NotSent if isinstance(error, OAuthUnavailableError) else ToolError
                raise _refusal(status) or kind("No token could be got, so the call was not run.") from None
            except MCPError as error:
                if links := _links_to_visit(session, error):
                    return links
                raise _refusal(status) or await _failure(session, status, error) from None
            except ValidationError:
                # The error quotes the answer, which may hold a credential.
                raise ServerFailed("The tool's server gave an answer that is not valid MCP.") from None
        if not isinstance(result, CallToolResult):
            return _form(session, result)
        call.has_succeeded = not result.is_error
        return result


def _form(session: Session, result: "InputRequiredResult") -> Form:
    form = Form(state=result.request_state)
    for key, request in (result.input_requests or {}).items():
        if request.method != "elicitation/create":
            raise ToolError(f"The tool's server needs `{request.method}`, which is not supported.")
        form.questions[key] = question_of(request.params, session.credentials)
    return form


def _links_to_visit(session: Session, error: "MCPError") -> Form | None:
    from mcp.types import URL_ELICITATION_REQUIRED, ElicitationRequiredErrorData

    if error.code == URL_ELICITATION_REQUIRED:
        with suppress(ValidationError):
            if links := ElicitationRequiredErrorData.model_validate(error.data).elicitations:
                questions = {str(number): question_of(link, session.credentials) for number, link in enumerate(links)}
                return Form(questions, wants_answers=False)
    return None


async def _on_progress(report: Report, progress: float, total: float | None, message: str | None) -> None:
    count = f"{progress:.12g}/{total:.12g}" if total else f"{progress:.12g}"
    report(message if message and message.strip() else count)


def _refusal(status: Status) -> ToolError | None:
    if cause := _REFUSALS.get(status.only_code):
        return ToolError(f"The tool's server {cause} (HTTP {status.code}), so the call was not run.")
    if status.only_code == 429:
        wait = f" Try again in {status.retry_after} seconds." if status.retry_after.isdecimal() else ""
        return NotSent(f"The tool's server is at its rate limit (HTTP 429), so the call was not run.{wait}")
    return None


async def _failure(session: Session, status: Status, error: "MCPError") -> ToolError:
    from httpx2 import ConnectError, ConnectTimeout
    from mcp.shared.exceptions import ConnectionClosedError
    from mcp.types import (
        HEADER_MISMATCH,
        INVALID_PARAMS,
        METHOD_NOT_FOUND,
        MISSING_REQUIRED_CLIENT_CAPABILITY,
        URL_ELICITATION_REQUIRED,
    )

    # A failure to resume the response stream has the same cause, but in that case the call did arrive.
    was_sending = error.message.startswith("HTTP request failed") and status.requests <= 1
    if was_sending and isinstance(error.__cause__, ConnectError | ConnectTimeout):
        session.in_doubt = True
        return SendAgain(_UNREACHED)
    if status.may_mean_expiry and (expiry := await _expiry(session, status, error)):
        return expiry
    if error.code == HEADER_MISMATCH and session.client.session.discover_result:
        # The headers that mirror arguments come from the tool's schema, which has changed.
        with suppress(Exception):
            await session.list_again()
        return SendAgain(f"The tool's server refused the call: {error.message}")
    if error.code == MISSING_REQUIRED_CLIENT_CAPABILITY and "elicitation" in f"{error.message} {error.data}":
        return ToolError("The tool's server needs to ask a question (elicitation), and there is nobody to ask.")
    if error.code in (INVALID_PARAMS, METHOD_NOT_FOUND, MISSING_REQUIRED_CLIENT_CAPABILITY, URL_ELICITATION_REQUIRED):
        return ToolError(f"The tool's server refused the call: {error.message}")
    session.in_doubt = True
    if isinstance(error, ConnectionClosedError):
        return TransientError(NO_ANSWER)
    code = f" (HTTP {status.code})" if status.code >= 400 else ""
    return ServerFailed(f"The tool's server failed{code}: {error.message}")


async def _expiry(session: Session, status: Status, error: "MCPError") -> ToolError | None:
    """The error for an expired session, if any. `SendAgain` resends the call, so it needs proof that no tool ran."""
    from mcp.types import INTERNAL_ERROR

    # This is the protocol's own signal. `mcp` words a 404 that holds no JSON-RPC error as "Session terminated".
    is_signal = status.code == 404 and "session" in error.message.lower() and error.code != INTERNAL_ERROR
    if is_signal or status.is_like(await session.probe()):
        session.expired = True
        return SendAgain(f"The session with the tool's server expired (HTTP {status.code}), so the call was not run.")
    if status.blames_session:
        # One of several replicas may not know the session, or the tool may have meant a session of another kind.
        session.expired = True
        return SessionDoubted(f"The tool's server says that the session has expired (HTTP {status.code}).")
    return None
