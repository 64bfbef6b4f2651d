"""One call from its sending to its result, with the questions that the server asks on the way."""

import asyncio
import uuid
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from toolbound._core.blocks import text_block
from toolbound._core.errors import PartialFailure, Question, ToolError, TransientError
from toolbound._core.values import Caller, Identity, Json
from toolbound._tools.context import Answer
from toolbound._tools.jsonable import is_large
from toolbound.mcp._connection import Connection
from toolbound.mcp._content import Content, convert
from toolbound.mcp._credentials import Credentials
from toolbound.mcp._pool import ConnectionPool
from toolbound.mcp._questions import CANCEL, Form, asking, question_of, response_to, unanswered
from toolbound.mcp._sending import Report, ServerFailed
from toolbound.mcp._targets import renewed_headers

if TYPE_CHECKING:
    from mcp.types import CallToolResult, ElicitRequestParams

_MOST_ROUNDS = 10
_ROUND_PAUSE_SECONDS = 0.25
_MOST_PARKED = 50
_PARKED_SECONDS = 30 * 60.0
_DECLINED = "The tool's server asked a question, and it was declined."
_LATE = "The tool's server asked a question, and was no longer waiting when the answer came."


@dataclass(frozen=True, kw_only=True)
class CallRequest:
    """A call of a server's tool."""

    name: str
    arguments: Json
    caller: Caller | None
    shares_session: bool
    headers: dict[str, str] = field(repr=False)
    report: Report
    can_ask: bool
    answer: Answer | None


class _Asked(NamedTuple):
    question: Json
    response: asyncio.Future[Json | None]


class CallExchange:
    """Has a task of its own, because a call that is open on the server outlives the raising of its question."""

    def __init__(self, request: CallRequest, pool: ConnectionPool) -> None:
        self.name = request.name
        self.can_ask = request.can_ask
        self.has_succeeded = False
        self.note = ""
        self._request = request
        self._credentials = Credentials(request.headers)
        self._was_refused = self._is_late = False
        self._asked: list[_Asked] = []
        self._news = asyncio.Event()
        self._task = asyncio.create_task(self._run(pool))
        self._task.add_done_callback(self._end)

    @property
    def is_waiting(self) -> bool:
        return any(not asked.response.done() for asked in self._asked)

    @property
    def is_abandoned(self) -> bool:
        return bool(self._task.cancelling())

    async def ask(self, params: "ElicitRequestParams") -> Json | None:
        try:
            question = question_of(params, self._credentials)
        except ToolError as error:
            self._refuse(str(error))
            return CANCEL
        response = await self._wait_for(question)
        renewed_headers.set(self._request.headers)
        return response

    async def next(self) -> Content | _Asked:
        """The call's result, or the question that it is waiting at."""
        try:
            while not (self._task.done() or self.is_waiting):
                self._news.clear()
                await self._news.wait()
        except asyncio.CancelledError:
            self.abandon()
            raise
        if not self._task.done():
            return next(asked for asked in self._asked if not asked.response.done())
        try:
            return self._shown(self._task.result())
        except Question:
            raise
        except ToolError as error:
            raise self._failure(error) from None

    def resume(self, asked: _Asked, request: CallRequest, answer: Answer) -> None:
        self._request = request
        self._credentials.learn(request.headers)
        if asked.response.done():
            self.note = _LATE
            self._is_late = True
            return
        if answer.is_declined:
            self._refuse(_DECLINED)
        asked.response.set_result(response_to(asked.question, answer))

    def abandon(self) -> None:
        self._task.cancel()

    async def _run(self, pool: ConnectionPool) -> Content:
        owner = None if self._request.shares_session else self._request.caller
        async with pool.using(owner, self._request.headers) as connection:
            self._credentials = connection.credentials
            result = await self._rounds(connection, self._form_so_far())
        return await asyncio.to_thread(convert, result) if is_large(result) else convert(result)

    def _form_so_far(self) -> Form:
        if not (answer := self._request.answer):
            return Form()
        form = Form(**answer.resume["form"])
        form.fill(response_to(form.questions[form.unanswered[0]], answer))
        if answer.is_declined:
            self._refuse(_DECLINED)
        return form

    async def _rounds(self, connection: Connection, form: Form) -> "CallToolResult":
        for _ in range(_MOST_ROUNDS):
            while form.unanswered:
                if not form.state or self._credentials.mask(form.state) == form.state or not self.can_ask:
                    raise form.next_question()
                # This state holds a credential, so it stays in memory and out of the journal.
                form.fill(await self._wait_for(form.questions[form.unanswered[0]]) or CANCEL)
            if self._was_refused and not form.wants_answers:
                raise ToolError("The call was not run.")
            result = await connection.call(self, self._request.arguments, form, self._report)
            if not isinstance(result, Form):
                return result
            form = result
            if not form.questions:
                await asyncio.sleep(_ROUND_PAUSE_SECONDS)
        raise PartialFailure(f"The tool's server turned the call back {_MOST_ROUNDS} times, and gave no result.")

    async def _wait_for(self, question: Json) -> Json | None:
        if not self.can_ask:
            self._refuse(unanswered(question))
            return CANCEL
        asked = _Asked(question, asyncio.get_running_loop().create_future())
        self._asked.append(asked)
        self._news.set()
        try:
            return await asked.response
        finally:
            self._asked.remove(asked)

    def _refuse(self, note: str) -> None:
        self.note = note
        self._was_refused = True

    def _report(self, text: str) -> None:
        self._request.report(self._credentials.mask(text))

    def _end(self, task: "asyncio.Task[Content]") -> None:
        # Nobody may come back for a parked call's failure, and asyncio would then log it.
        with suppress(asyncio.CancelledError):
            task.exception()
        for asked in self._asked:
            if not asked.response.done():
                asked.response.set_result(None)
        self._news.set()

    def _shown(self, content: Content) -> Content:
        mask = self._credentials.mask
        note = self.note and f"[{self.note} Its result follows.]"
        if isinstance(content, str):
            return f"{note}\n{mask(content)}" if note else mask(content)
        blocks = [text_block(mask(block["text"])) if block["type"] == "text" else block for block in content]
        return [text_block(note), *blocks] if note else blocks

    def _failure(self, error: ToolError) -> ToolError:
        # A server that fails for want of its answer has stopped at the question, so the outcome is not in doubt.
        has_stopped = isinstance(error, TransientError if self._is_late else ServerFailed)
        kind = PartialFailure if has_stopped and (self._is_late or self._was_refused) else type(error)
        return kind(f"{self.note}\n{self._credentials.mask(str(error))}".strip())


class _Parked(NamedTuple):
    exchange: CallExchange
    asked: _Asked
    timer: asyncio.TimerHandle
    caller: Identity


class CallExchanges:
    """Makes calls, and keeps those that are open on the server while their questions wait."""

    def __init__(self, pool: ConnectionPool) -> None:
        self._pool = pool
        self._parked: dict[str, _Parked] = {}

    async def call(self, request: CallRequest) -> Content:
        answer = request.answer
        if not answer or "form" in answer.resume:
            exchange = CallExchange(request, self._pool)
        elif parked := self._parked.pop(answer.resume["parked"], None):
            parked.timer.cancel()
            exchange = parked.exchange
            exchange.resume(parked.asked, request, answer)
        else:
            # The tool was running when it asked, and may have gone on without the answer.
            raise PartialFailure(f"{_LATE} A new call will ask again.")
        outcome = await exchange.next()
        if isinstance(outcome, _Asked):
            raise asking(outcome.question, {"parked": self._park(exchange, outcome, Identity.of(request.caller))})
        return outcome

    def close(self) -> None:
        for key in list(self._parked):
            self._drop(key)

    def _park(self, exchange: CallExchange, asked: _Asked, caller: Identity) -> str:
        if len(self._parked) >= _MOST_PARKED:
            # Whoever has the most loses their oldest, so that one caller's questions do not push out another's.
            counts = Counter([caller, *(each.caller for each in self._parked.values())])
            self._drop(max(self._parked, key=lambda key: counts[self._parked[key].caller]))
        key = uuid.uuid4().hex
        timer = asyncio.get_running_loop().call_later(_PARKED_SECONDS, self._drop, key)
        self._parked[key] = _Parked(exchange, asked, timer, caller)
        return key

    def _drop(self, key: str) -> None:
        parked = self._parked.pop(key)
        parked.timer.cancel()
        parked.exchange.abandon()
