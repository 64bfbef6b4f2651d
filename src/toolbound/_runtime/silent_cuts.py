"""Finds out that an endpoint has cut a long prompt without an error, as Ollama does.

A low count of tokens is only a reason to look, since some endpoints leave out what they have cached. A probe decides:
new words, each at least a token, of which an endpoint that cuts counts only as many as its window holds.
"""

import uuid
from dataclasses import replace

from toolbound._compaction.estimate import estimate, fewest_tokens
from toolbound._compaction.plan import end_of_last_reply
from toolbound._core import money
from toolbound._core.blocks import THINKING, blocks_in
from toolbound._core.entries import Replied
from toolbound._core.state import State
from toolbound._core.values import Failure, Json
from toolbound._model.request import ModelRequest
from toolbound._model.retry import Model
from toolbound.history._models import is_foreign, judged_as

# No window is this small, so a lower count says only that the endpoint does not count.
_FEWEST_TOKENS = 1_024
# This share of `fewest_tokens` is nearly seven bytes a token, and ordinary text has under five.
_IMPLAUSIBLE = 0.75
# A probe is this many times the request's size. If it is cut, the request is at least due for compaction.
_MARGIN = 1.5
_WORDS_A_MESSAGE = 100


class CutWatch:
    """Remembers, for each of an agent's models, the size up to which requests need no probe."""

    def __init__(self) -> None:
        self._cleared: dict[str, float] = {}

    async def look_at(
        self, reply: Replied, request: ModelRequest, messages: list[Json], state: State, model: Model
    ) -> tuple[Replied, Failure | None]:
        """The reply, with what a probe has cost, and the error that the endpoint should have given in its place."""
        size = _suspect_size(reply, request, messages, state)
        if size <= self._cleared.get(request.model, 0):
            return reply, None
        words = int(size * _MARGIN)
        probe = await model.ask(_probe(request.model, words, state), is_quiet=True)
        if not isinstance(probe, Replied):
            # An endpoint that refuses the probe does not cut. After an outage, look again.
            if isinstance(probe, Failure) and probe.status in (400, 413, 422):
                self._cleared[request.model] = words
            return reply, None
        counted, window = _input_of(reply), _input_of(probe)
        # A scripted server gives every request the same counts.
        is_real = window >= _FEWEST_TOKENS and probe.usage != reply.usage
        cost = money.total([reply.cost, probe.cost])
        reply = replace(reply, usage=reply.usage + probe.usage, cost=cost, size=reply.usage.total_tokens)
        if not is_real or window >= 0.9 * words:
            self._cleared[request.model] = min(window, words) if is_real else words
            return reply, None
        window = max(window, counted)
        said = f"The endpoint cut the prompt without an error. The prompt is too long: {size} tokens > {window}."
        return reply, Failure("prompt_cut", said, request_id=reply.request_id)


def _input_of(reply: Replied) -> int:
    """0 if it is not known."""
    return 0 if reply.size is not None else reply.usage.total_tokens - reply.usage.output_tokens


def _suspect_size(reply: Replied, request: ModelRequest, messages: list[Json], state: State) -> int:
    """About how many tokens the request had, if the reply counts too few. Otherwise 0."""
    if not is_foreign(judged_as(request.model, state.settings.adjustments)):
        return 0
    earlier = state if state.replies.last else state.position.parent
    last = earlier.replies.last if earlier and state.size.tokens else None
    counted, before = _input_of(reply), max(state.size.tokens - last.usage.output_tokens, 0) if last else 0
    if not counted or max(counted, before) < _FEWEST_TOKENS or "context_management" in request.as_dict():
        return 0
    # The same counts twice are a scripted server's.
    if last and last.usage == reply.usage:
        return 0
    if not before:
        head = estimate([state.settings.system or "", *(t for t in request.tools if not t.get("defer_loading"))])
        # A chat template may write the tools far shorter than their JSON.
        is_low = counted < _IMPLAUSIBLE * (head / 2 + fewest_tokens(messages))
        return head + estimate(messages) if is_low else 0
    new = messages[max(end_of_last_reply(messages) - 1, 0) :]
    if counted >= before + _IMPLAUSIBLE * fewest_tokens(new) - _thinking_dropped(earlier, state):
        return 0
    return before + estimate(new)


def _thinking_dropped(earlier: State | None, state: State) -> int:
    """At a new prompt, many models leave out the thinking of the turn before. Its last reply's was never counted."""
    if not earlier or earlier is state:
        return 0
    own = earlier.transcript.own
    return 2 * estimate([block for block in blocks_in(own[:-1]) if block["type"] in THINKING])


def _probe(model: str, words: int, state: State) -> ModelRequest:
    """It has many messages, since an endpoint may drop whole ones, and starts with what no cache can hold."""
    texts = [uuid.uuid4().hex, *["one two " * (_WORDS_A_MESSAGE // 2)] * (2 * (words // (2 * _WORDS_A_MESSAGE) + 1))]
    messages = [{"role": "assistant" if n % 2 else "user", "content": text} for n, text in enumerate(texts)]
    request = ModelRequest({"model": model, "max_tokens": 1}, state, cache=False, stream=False)
    request.prepare(state, None, messages, is_last=True)
    request.varying.pop("container", None)
    return request
