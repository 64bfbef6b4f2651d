"""The routes that the Vercel AI SDK's `useChat` talks to. A chat is a conversation, and each reply is a run."""

from collections.abc import AsyncIterator, Collection
from contextlib import aclosing, suppress
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field

from toolbound import RunConflict, RunNotFound
from toolbound._audit import Masker
from toolbound._core.blocks import as_blocks
from toolbound._core.phase import phases_with
from toolbound._core.text import digest
from toolbound._core.values import Call, Content, Json
from toolbound._runtime import Selection, Stored, Summary
from toolbound.service._access import Access
from toolbound.service._chat_message import PROMPT, ChatReply, user_message, user_part
from toolbound.service._chat_request import AssistantMessage, ChatRequest, ReplyPart, UserMessage
from toolbound.service._chat_stream import ChatStream
from toolbound.service._events import Streams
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
        """The newest reply that is being worked on, from its start. 204 if there is none."""
        return await chats.resume(chat, who)

    @router.get("/{chat:path}/messages", response_model=ChatPage)
    async def get_chat(chat: str, who: Who, limit: Limit = 50, cursor: Cursor = None) -> Any:
        """The messages of the last `limit` runs of a chat of yours. One that has not begun has none."""
        return as_json(await chats.page(chat, limit, cursor, who))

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
            # Before the answers, since a write that they set free is new to every browser.
            handed_out = await self._writes_handed_out(run)
            await self._answer(run, message.parts, access)
            return self._stream(run, access, message.parts, handed_out)
        run, is_new = await self._run_for(message, request.id, access)
        if request.trigger == "regenerate-message" and run.reason == "api_error":
            # A second click finds it resumed already.
            with suppress(RunConflict):
                await self._runs.resume(run.id, access)
        return self._stream(run, access, [], () if is_new else await self._writes_handed_out(run))

    async def resume(self, chat: str, access: Access) -> Response:
        running = await self._runs_of(chat, access, 1, phases=phases_with("running"))
        if not running:
            return Response(status_code=204, headers={"Cache-Control": "no-store"})
        self._streams.require_room(access)
        return self._stream(running[0], access, [], await self._writes_handed_out(running[0]))

    async def page(self, chat: str, limit: int, before: int | None, access: Access) -> Json:
        """A page of a chat, in the order of the user's messages.

        The client has that order, even if a reply ended later.
        """
        found = await self._runs_of(chat, access, limit + 1, before=before)

        def show(runs: list[Stored]) -> list[Json]:
            masker, messages = Masker(*(run.state for run in runs)), list[Json]()
            for run in runs:
                view = View(run.state, access, masker)
                messages += user_message(run.summary.id, view), ChatReply.of(run, view).message()
            return messages

        cursor = found[limit - 1].number if len(found) > limit else None
        async with self._throttle.of(access):
            loaded = await self._runs.store.load(found[:limit][::-1])
            return {"messages": await self._throttle.compute(lambda: show(loaded)), "next": cursor}

    async def _runs_of(self, chat: str, access: Access, limit: int, **wanted: Any) -> list[Summary]:
        """The caller's runs in a chat, newest first. Even an approver gets only their own."""
        store, (caller, tenant) = self._runs.store, access.identity
        conversation = await id_of(store, chat, access.identity)
        if await store.caller_of(conversation) != access.identity:
            return []
        return await store.summaries(
            limit, Selection(conversation=conversation, caller=caller, tenant=tenant, **wanted)
        )

    async def _find(self, run_id: str, chat: str, access: Access) -> Summary:
        run = await self._runs.reading.find(run_id, access, own=True)
        if run.conversation != await id_of(self._runs.store, chat, access.identity):
            raise RunNotFound
        return run

    async def _run_for(self, message: UserMessage, chat: str, access: Access) -> tuple[Summary, bool]:
        """The run for a message, and whether it is new. Sending the same message again gives the same run."""
        new = message.as_run(chat)
        if message.id.endswith(PROMPT):
            run = await self._find(message.id.removesuffix(PROMPT), chat, access)
            prompt = (await self._runs.reading.read(run)).state.transcript.prompt["content"]
            if _parts(prompt) != _parts(new.content):
                raise HTTPException(409, _EDITED)
            return run, False
        try:
            started, is_new = await self._runs.start(new, access, f"chat:{digest(chat, message.id)}")
        except RunConflict:
            raise HTTPException(409, _EDITED) from None
        return await self._runs.reading.find(started["id"], access, own=True), is_new

    async def _writes_handed_out(self, run: Summary) -> list[str]:
        """The ids of the external writes that wait. A browser that sees a reply again may already have made them."""
        state = (await self._runs.reading.read(run)).state
        return [call.id for call in state.pending if call.id in state.calls_with(call.id).writes]

    async def _answer(self, run: Summary, parts: list[ReplyPart], access: Access) -> None:
        """Apply the client's answers to the calls that wait now.

        The rest of its copy is ignored, and streamed again.
        """
        if not (stored := await self._runs.reading.read(run)).state.pending:
            return
        reply = await self._throttle.compute_for(access, lambda: ChatReply.of(stored, View(stored.state, access)))
        given = {part.tool_call_id: part for part in parts}
        # Go from last to first. Answering the first call resumes the run, and a running run accepts no more answers.
        for call in reversed(stored.state.pending):
            try:
                if part := given.get(call.id):
                    hold = stored.state.calls_with(call.id).times_held[call.id]
                    await self._pass_on(call, hold, part, reply, access)
            except RunConflict:
                # Ignore the conflict if an operator, or a repeat of this request, has already answered the call.
                if call in (await self._runs.reading.read(run)).state.pending:
                    raise

    async def _pass_on(self, call: Call, hold: int, part: ReplyPart, reply: ChatReply, access: Access) -> None:
        if call.reason == "external":
            if part.state in ("output-available", "output-error"):
                failed = part.state == "output-error"
                result = Result(call_id=call.id, result=part.error_text if failed else part.output, is_error=failed)
                await self._runs.respond(reply.id, result, access)
        elif part.state == "approval-responded" and (said := part.approval) and said.approved is not None:
            access.require("approve", access.identity)
            if said.id == reply.question_about(call.id):
                decision = Decision(call_id=call.id, approve=said.approved, reason=said.reason, hold=hold)
                await self._runs.decide(reply.id, decision, access)

    def _stream(self, run: Summary, access: Access, has: list[ReplyPart], not_again: Collection[str]) -> Response:
        stream = ChatStream(ChatReply(run.id, may_approve="approve" in access.actions(run.identity)), has, not_again)

        async def chunks() -> AsyncIterator[str]:
            yield stream.start()
            async with aclosing(self._streams.follow(run, access)) as following:
                async for events in following:
                    # Parsing a tool's result is slow, so it runs in a thread. Text alone does not need one.
                    is_light = all(event.kind == "text" for event in events)
                    tell = partial(stream.tell, events)
                    yield (tell() if is_light else await self._throttle.compute_for(access, tell)) or KEEP_ALIVE
            yield stream.end()

        return as_stream(chunks(), {"x-vercel-ai-ui-message-stream": "v1"})


def _parts(prompt: Content) -> list[Json]:
    blocks = (block for block in as_blocks(prompt) if block["type"] in ("text", "image", "document"))
    return [part for block in blocks if (part := user_part(block))]
