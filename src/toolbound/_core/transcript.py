"""The messages of one run, and how they join those of the run before it.

The transcript is all that was said. The history is what the model is sent: the transcript, after any rewrites.
"""

from collections.abc import Callable
from functools import partial

from toolbound._core.blocks import as_blocks, text_block, without_thinking
from toolbound._core.entries import Part, Started
from toolbound._core.errors import IllegalEntry
from toolbound._core.text import canonical
from toolbound._core.values import Json


class Transcript:
    """The messages of one run. A message is replaced and never edited, so it can be shared.

    Attributes:
        own: The prompt and what has followed it. A run that moves to the end of its conversation starts this anew.
        joined: How many of those are further messages of the user's.
    """

    def __init__(self, parts: list[Part], inserted: list[Json]) -> None:
        if not parts or not isinstance(prompt := parts[-1], dict):
            raise IllegalEntry("A run starts with a prompt.")
        self.prompt: Json = prompt
        self.begin(parts[:-1], inserted)
        self.own.append(prompt)

    def begin(self, opening: list[Part], inserted: list[Json]) -> None:
        self.own: list[Json] = []
        self.joined = 0
        self._opening, self._inserted, self._sent = opening, inserted, 0
        # Each rewrite is stored with the length that `own` had when the rewrite was made.
        self._rewrites: list[tuple[int, Callable[[list[Json]], list[Json]]]] = []

    @property
    def said(self) -> list[Json]:
        """The messages added to the transcript since the parent run ended."""
        return [*self._inserted, *self.own]

    def opening(self, earlier: list[Json]) -> list[Json]:
        """The history before `own`. `earlier` is the parent's history, and is modified in place to avoid a copy."""
        earlier += self._inserted
        if not self._opening:
            return []
        return earlier if self._opening == [(0, len(earlier))] else _resolve(self._opening, earlier)

    def following(self, earlier: list[Json]) -> list[Json]:
        """The history as it stands now. `earlier` is as for `opening`."""
        history, taken = self.opening(earlier), 0
        for count, rewrite in self._rewrites:
            history, taken = rewrite(history + self.own[taken:count]), count
        history += self.own[taken:]
        return history

    def add_reply(self, content: list[Json]) -> None:
        if content:
            self.own.append({"role": "assistant", "content": content})
        self.mark_sent()

    def add_note(self, text: str) -> None:
        if len(self.own) > self._sent and (last := self.own[-1])["role"] == "user":
            self.own[-1] = last | {"content": [*as_blocks(last["content"]), text_block(text)]}
        else:
            self.own.append({"role": "user", "content": [text_block(text)]})

    def rewrite(self, parts: list[Part]) -> None:
        self._rewrites.append((len(self.own), partial(_resolve, parts)))
        self.mark_sent()

    def undo_rewrite(self) -> None:
        while self._rewrites.pop()[1] is without_thinking:
            pass

    def drop_thinking(self) -> None:
        self._rewrites.append((len(self.own), without_thinking))

    def mark_sent(self) -> None:
        self._sent = len(self.own)


def _resolve(parts: list[Part], earlier: list[Json]) -> list[Json]:
    return [message for part in parts for message in ([part] if isinstance(part, dict) else earlier[slice(*part)])]


def as_parts(messages: list[Json], earlier: list[Json]) -> list[Part]:
    """`messages`, with each stretch that is already in `earlier` replaced by a (start, stop) slice."""
    if not earlier:
        return [*messages]
    if messages[: len(earlier)] == earlier:
        return [(0, len(earlier)), *messages[len(earlier) :]]
    places = {canonical(message): n for n, message in reversed(list(enumerate(earlier)))}
    parts: list[Part] = []
    for message in messages:
        if parts and isinstance(last := parts[-1], tuple) and earlier[last[1] : last[1] + 1] == [message]:
            parts[-1] = last[0], last[1] + 1
        else:
            place = places.get(canonical(message))
            parts.append(message if place is None else (place, place + 1))
    return parts


def as_opening(messages: list[Json], earlier: list[Json]) -> list[Part]:
    """Like `as_parts`, for a history that ends with a prompt. The prompt is always spelled out."""
    return [*as_parts(messages[:-1], earlier), messages[-1]]


def brought_by(first: Started) -> list[Json]:
    """The history with which a run began that continued no stored run."""
    return _resolve(first.messages[:-1], first.footing.inserted)
