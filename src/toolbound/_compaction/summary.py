"""Asks the run's own model for a summary. No call in its reply is ever run."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress

from toolbound._clock import Clock
from toolbound._compaction.estimate import BYTES, as_words, clip_text, estimate, fair_share
from toolbound._compaction.plan import Plan
from toolbound._compaction.summary_message import is_summary_block
from toolbound._compaction.trigger import compacts, read_refusal, server_edits
from toolbound._core import wording
from toolbound._core.blocks import blocks_in, text_block
from toolbound._core.entries import Adjusted, Interruption, Replied
from toolbound._core.state import State
from toolbound._core.text import text_of
from toolbound._core.values import Failure, Json
from toolbound._model.request import ModelRequest
from toolbound._model.retry import Model
from toolbound.history._rules.settings import is_custom

_MOST_PIECES = 32
_MOST_HALVINGS = 4
_CUT_SHORT = ("max_tokens", "model_context_window_exceeded")
_NO_TOOLS = {"type": "none"}


class GivenUp(Exception):
    """The summary was abandoned, because the run was interrupted or its requests need an adjustment."""

    def __init__(self, outcome: Adjusted | Interruption) -> None:
        self.outcome = outcome


class _TooLong(Exception):
    pass


class _NoSummary(Exception):
    pass


class Summarizer:
    """Writes one summary.

    Attributes:
        text: The best summary that there is so far. At first that is the one which the history had.
        is_whole: It covers all that it was meant to.
        replies: Every reply that was paid for, usable or not.
    """

    def __init__(self, model: Model, fixed: Json, state: State, clock: Clock, plan: Plan, *, cache: bool) -> None:
        self._model, self._state, self._clock, self._plan = model, state, clock, plan
        tokens = min(plan.summary_tokens, fixed["max_tokens"])
        self._request = ModelRequest(_for_summary(fixed), state, cache=cache, stream=False)
        self._instruction = wording.ASK_FOR_SUMMARY.format(words=max(tokens * 3 // 5, 50))
        self._server_runs_tools = "mcp_servers" in fixed or not all(map(is_custom, fixed.get("tools", ())))
        self.text = ""
        self.is_whole = self._was_cut = False
        self.replies: list[Replied] = []

    async def write(self, earlier: str) -> None:
        """Write the summary: in one request if the history fits, and otherwise a piece at a time."""
        self.text, plan = earlier, self._plan
        with suppress(_NoSummary, TimeoutError):
            # Use at most half the remaining time. Otherwise a slow summary could use up the time of every later run
            # too.
            async with asyncio.timeout(self._clock.left / 2):
                with suppress(_TooLong):
                    if plan.as_sent:
                        self.text = await self._summary_of([*plan.as_sent, _user(self._instruction)])
                        self.is_whole = not self._was_cut
                        return
                await self._piece_by_piece(plan.to_cover, plan.piece)

    async def _summary_of(self, messages: list[Json]) -> str:
        replies = self._state.replies
        # Changing `tool_choice` would invalidate the cache. So keep it, unless it forces a call or lets the server run
        # a tool.
        choice = _NO_TOOLS if replies.forcing or self._server_runs_tools else replies.choice
        reply = await self._ask(messages, choice)
        if choice != _NO_TOOLS and any(block["type"] == "tool_use" for block in reply.content):
            reply = await self._ask(messages, _NO_TOOLS)
        return self._text_of(reply)

    async def _piece_by_piece(self, messages: list[Json], piece: float) -> None:
        """Each request has the summary so far and the next piece, as plain text, which can be cut anywhere."""
        unread, halvings = _as_script(messages, piece * _MOST_PIECES).encode(), 0
        for _ in range(_MOST_PIECES + _MOST_HALVINGS):
            part = unread[: int(piece * BYTES)].decode(errors="ignore")
            so_far = f"The summary so far:\n{self.text}\n\n" if self.text else ""
            ask = f"{so_far}The conversation goes on:\n<transcript>\n{part}\n</transcript>\n\n{self._instruction}"
            try:
                self.text = await self._summary_of([_user(ask)])
            except _TooLong:
                if (halvings := halvings + 1) > _MOST_HALVINGS:
                    return
                piece /= 2
                self.text = clip_text(self.text, piece)
                continue
            if not (unread := unread[len(part.encode()) :]):
                self.is_whole = not self._was_cut
                return

    async def _ask(self, messages: list[Json], choice: Json | None) -> Replied:
        # A piece of the history as plain text is sent only once.
        self._request.prepare(self._state, choice, messages, is_last=len(messages) == 1)
        # Do not use the container, because the model's code may be waiting in it.
        self._request.varying.pop("container", None)
        outcome = await self._model.ask(self._request)
        if isinstance(outcome, Replied):
            self.replies.append(outcome)
            return outcome
        if not isinstance(outcome, Failure):
            raise GivenUp(outcome)
        raise _TooLong if read_refusal(outcome) else _NoSummary

    def _text_of(self, reply: Replied) -> str:
        text = text_of(reply.content).strip()
        has_calls = reply.call_as_text or any(block["type"] == "tool_use" for block in reply.content)
        if not text or has_calls or reply.stop_reason not in ("end_turn", *_CUT_SHORT):
            raise _NoSummary
        self._was_cut |= reply.stop_reason in _CUT_SHORT
        return clip_text(text, self._plan.longest_summary)


def _user(text: str) -> Json:
    return {"role": "user", "content": [text_block(text)]}


def _for_summary(fixed: Json) -> Json:
    """The agent's settings, without those that shape an answer or would make the server compact too."""
    body = {field: value for field, value in fixed.items() if field not in ("stop_sequences", "compaction")}
    config = {field: value for field, value in (body.pop("output_config", None) or {}).items() if field != "format"}
    edits = [edit for edit in server_edits(fixed) if not compacts(edit)]
    body.pop("context_management", None)
    return (
        body
        | ({"output_config": config} if config else {})
        | ({"context_management": {"edits": edits}} if edits else {})
    )


def _as_script(messages: list[Json], room: float) -> str:
    """The messages as plain text. To fit `room`, the longest passages are cut first, and then the oldest."""
    lines = list(_lines(messages))
    cap = max(fair_share(map(estimate, lines), room * 0.9), 50)
    script = "\n".join(clip_text(line, cap) for line in lines)
    return script.encode()[-int(room * 0.95 * BYTES) :].decode(errors="ignore")


def _lines(messages: list[Json]) -> Iterator[str]:
    for message in messages:
        for block in blocks_in([message]):
            if not is_summary_block(block) and block["type"] != "compaction" and (words := as_words(block)):
                speaker = (
                    "tool error" if block.get("is_error") else "tool" if "tool_use_id" in block else message["role"]
                )
                # Indent the later lines, so that a tool result cannot fake a line from the user.
                yield f"{speaker}: " + words.replace("\n", "\n ")
