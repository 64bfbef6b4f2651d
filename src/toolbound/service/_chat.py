"""The routes that the Vercel AI SDK's `useChat` talks to. A chat is a conversation, and each reply is a run."""

from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field

from toolbound import JournalError, RunConflict, RunNotFound
from toolbound._audit.questions import times_asked
from toolbound._core.blocks import as_blocks
from toolbound._core.phase import phases_with
from toolbound._core.text import digest
from toolbound._core.values import Call, Content, Json
from toolbound._runtime import Selection, Stored, Summary
from toolbound.service._access import Access
from toolbound.service._chat_message import PROMPT, ChatReply, user_message, user_part, writes_out
from toolbound.service._chat_request import AssistantMessage, ChatRequest, ReplyPart, UserMessage
from toolbound.service._chat_stream import ChatStream
from toolbound.service._events import Event, Streams
from toolbound.service._http import KEEP_ALIVE, Who, as_json, as_stream, new_router
from toolbound.service._models import Decision, Result
from toolbound.service._names import id_of
from toolbound.service._routes import Cursor, Limit
from toolbound.service._runs import Runs
from toolbound.service._views import View

_EDITED = "This message has been sent, and its run cannot be undone. Send the change as a new message."


class ChatPage(BaseModel):
    messages: Annotated[list[dict[str, Any]], Field(description="The AI SDK's `UIMessage`s, oldest first.")]
    next: Annotated[int | None, Field(description="Pass it as `cursor` for the messages before these.")]


def chat_routes(runs: Runs, streams: Streams) -> APIRouter:
    router, chats = new_router("/v1/chat"), Chats(runs, streams)
    streamed: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}

    @router.post("", response_class=StreamingResponse, responses=streamed)
    async def send_to_chat(request: ChatRequest, who: Who) -> Response:
        """Take a new message, or the answers to a reply's waiting calls, and stream the reply for `useChat`."""
        return await chats.send(request, who)

    @router.get("/{chat:path}/stream", response_class=StreamingResponse, responses=streamed | {204: {}})
    async def resume_chat(chat: str, who: Who) -> Response:
        """The newest reply that is being worked on, or else the last if it waits for an external write. Or 204."""
        return await chats.resume(chat, who)

    @router.get("/{chat:path}/messages", response_model=ChatPage)
    async def get_chat(chat: str, who: Who, limit: Limit = 50, cursor: Cursor = None) -> Any:
        """The messages of the last `limit` runs of a chat of yours. One that has not begun has none."""
        return as_json(await chats.page(chat, limit, cursor, who))

    @router.get("/{chat:path}/messages/{message_id}")
    async def get_chat_message(chat: str, message_id: str, who: Who) -> Any:
        """One `UIMessage`. A reply has its run's id, and the user's message has that id followed by `.prompt`."""
        return as_json(await chats.message(chat, message_id, who))

    return router


class Chats:
    def __init__(self, runs: Runs, streams: Streams) -> None:
        self._runs, self._streams, self._throttle = runs, streams, runs.reading.throttle

    async def send(self, request: ChatRequest, access: Access) -> Response:
        # Check the stream limit first, so that a refused request changes nothing.
        self._streams.require_room(access)
        (message,) = request.messages
        if isinstance(message, AssistantMessage):
            run = await self._find(message.id, request.id, access)
            await self._answer(run, message, access)
            return self._stream(run, access, message.parts)
        run = await self._run_for(message, request.id, access)
        if request.trigger == "regenerate-message" and run.reason == "api_error":
            # A second click finds it resumed already.
            with suppress(RunConflict):
                await self._runs.resume(run.id, access)
        return self._stream(run, access, [])

    async def resume(self, chat: str, access: Access) -> Response:
        if not (run := await self._to_resume(chat, access)):
            return Response(status_code=204, headers={"Cache-Control": "no-store"})
        self._streams.require_room(access)
        return self._stream(run, access, [])

    async def _to_resume(self, chat: str, access: Access) -> Summary | None:
        # Read the last run second, so that it is not missed if it begins to wait in between.
        if running := await self._runs_of(chat, access, 1, phases=phases_with("running")):
            return running[0]
        # A write that was handed out while no page was open needs a stream. The SDK can resume only the last reply.
        for last in await self._runs_of(chat, access, 1):
            if last.phase.status == "waiting":
                state = (await self._runs.reading.read(last)).state
                if any(access.may_answer(state, call) for call in state.pending if call.id in writes_out(state)):
                    return last
        return None

    async def page(self, chat: str, limit: int, before: int | None, access: Access) -> Json:
        """A page of a chat, in the order of the user's messages.

        The client has that order, even if a reply ended later.
        """
        found = await self._runs_of(chat, access, limit + 1, before=before)

        def show(runs: list[Stored]) -> list[Json]:
            messages: list[Json] = []
            for run in runs:
                view = View(run.state, access)
                messages += user_message(run.summary.id, view), ChatReply.of(run, view).message()
            return messages

        cursor = found[limit - 1].number if len(found) > limit else None
        async with self._throttle.of(access):
            loaded = await self._runs.store.load_alone(found[:limit][::-1])
            return {"messages": await self._throttle.compute(lambda: show(loaded)), "next": cursor}

    async def message(self, chat: str, message_id: str, access: Access) -> Json:
        run = await self._find(message_id.removesuffix(PROMPT), chat, access)

        def show(stored: Stored) -> Json:
            view = View(stored.state, access)
            return ChatReply.of(stored, view).message() if message_id == run.id else user_message(run.id, view)

        async with self._throttle.of(access):
            stored = await self._runs.reading.read(run)
            return await self._throttle.compute(lambda: show(stored))

    async def _runs_of(self, chat: str, access: Access, limit: int, **wanted: Any) -> list[Summary]:
        """The caller's runs in a chat, newest first. Even an approver gets only their own."""
        store = self._runs.store
        conversation = await id_of(store, chat, access.identity)
        if await store.caller_of(conversation) != access.identity:
            return []
        # Selecting by the caller too would let the database go through the runs of all their chats.
        found = await store.summaries(limit, Selection(conversation=conversation, **wanted))
        return [run for run in found if run.identity == access.identity]

    async def _find(self, run_id: str, chat: str, access: Access) -> Summary:
        run = await self._runs.reading.find(run_id, access, own=True)
        if run.conversation != await id_of(self._runs.store, chat, access.identity):
            raise RunNotFound
        return run

    async def _run_for(self, message: UserMessage, chat: str, access: Access) -> Summary:
        """The run for a message. Sending the same message again gives the same run."""
        new = message.as_run(chat)
        if message.id.endswith(PROMPT):
            run = await self._find(message.id.removesuffix(PROMPT), chat, access)
            prompt = (await self._runs.reading.read(run)).state.transcript.prompt["content"]
            if _parts(prompt) != _parts(new.content):
                raise HTTPException(409, _EDITED)
            return run
        try:
            started, _ = await self._runs.start(new, access, f"chat:{digest(chat, message.id)}")
        except RunConflict:
            raise HTTPException(409, _EDITED) from None
        return await self._runs.reading.find(started["id"], access, own=True)

    async def _take_writes(self, run: Summary, events: list[Event]) -> list[str]:
        """Take the external writes that these events hand out. Returns those that this stream did not get."""
        pending = (call for event in events if event.kind == "run" for call in event.data["pending"])
        if not (external := [call["id"] for call in pending if call["reason"] == "external" and call["may"]]):
            return []
        state = (await self._runs.reading.read(run)).state
        withheld = [call_id for call_id in external if call_id in state.calls_with(call_id).writes]
        # If the journal fails now, still pass on what was taken, since no other stream can get that any more.
        with suppress(JournalError):
            for call_id in list(withheld):
                if await self._runs.store.take_hand_out(run, call_id):
                    withheld.remove(call_id)
        return withheld

    async def _answer(self, run: Summary, message: AssistantMessage, access: Access) -> None:
        """Apply the client's answers to the calls that wait now.

        The rest of its copy is ignored, and streamed again.
        """
        if not (stored := await self._runs.reading.read(run)).state.pending:
            return
        reply = await self._throttle.compute_for(access, lambda: ChatReply.of(stored, View(stored.state, access)))
        given = {part.tool_call_id: part for part in message.parts}
        # Go from last to first. Answering the first call resumes the run, which then finds the other answers there.
        for call in reversed(stored.state.pending):
            if call.reason == "external" and not access.may_answer(stored.state, call):
                continue
            try:
                hold = stored.state.calls_with(call.id).times_held[call.id]
                if call.question:
                    hold = times_asked(stored.state, call.id)
                    # The client's output answers an earlier question. The stream gives it the new one.
                    if message.hold_of(call.id) not in (None, hold):
                        continue
                if part := given.get(call.id):
                    await self._pass_on(call, hold, part, reply, access)
            except RunConflict:
                # Ignore the conflict if an operator, or a repeat of this request, has already answered the call.
                if call in (await self._runs.reading.read(run)).state.pending:
                    raise

    async def _pass_on(self, call: Call, hold: int, part: ReplyPart, reply: ChatReply, access: Access) -> None:
        if call.reason == "external":
            if part.state in ("output-available", "output-error"):
                failed = part.state == "output-error"
                output = part.error_text if failed else part.output
                await self._runs.respond(
                    reply.id, Result(call_id=call.id, result=output, is_error=failed, hold=hold), access
                )
        elif part.state == "approval-responded" and (said := part.approval) and said.approved is not None:
            access.require("approve", access.identity)
            if said.id == reply.question_about(call.id):
                decision = Decision(call_id=call.id, approve=said.approved, reason=said.reason, hold=hold)
                await self._runs.decide(reply.id, decision, access)

    def _stream(self, run: Summary, access: Access, has: list[ReplyPart]) -> Response:
        stream = ChatStream(ChatReply(run, may_approve="approve" in access.actions(run.identity)), has)

        async def chunks() -> AsyncIterator[str]:
            yield stream.start()
            async with aclosing(self._streams.follow(run, access)) as following:
                async for events in following:
                    try:
                        withheld = await self._take_writes(run, events)
                    except (JournalError, RunNotFound):
                        break
                    # Parsing a tool's result is slow, so it runs in a thread. Text alone does not need one.
                    is_light = all(event.kind == "text" for event in events)
                    tell = partial(stream.tell, events, withheld)
                    yield (tell() if is_light else await self._throttle.compute_for(access, tell)) or KEEP_ALIVE
            yield stream.end()

        return as_stream(chunks(), {"x-vercel-ai-ui-message-stream": "v1"})


def _parts(prompt: Content) -> list[Json]:
    blocks = (block for block in as_blocks(prompt) if block["type"] in ("text", "image", "document"))
    return [part for block in blocks if (part := user_part(block))]
