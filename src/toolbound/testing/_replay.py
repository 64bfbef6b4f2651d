"""Answers from a recording, and says how a request differs from it."""

import difflib
import json
import threading
from collections.abc import Iterator
from os import PathLike
from typing import Any

from toolbound._core.values import Json
from toolbound._model.markers import unmarked
from toolbound.testing._recording import LEFT_OUT, Exchange, essence, parse_recording, without_secrets
from toolbound.testing._script import HttpError, Rejected, Reply, Request
from toolbound.testing._script_file import read_json
from toolbound.testing._server import FakeClaude

_MOST_LINES = 60


def replay(path: str | PathLike[str]) -> FakeClaude:
    """Make a `FakeClaude` that answers from a recording, and never uses the network.

    Each recorded reply is given once, to a request that matches the recorded request, streamed or not, and
    whatever its cache markers. Any other request is rejected with a diff.

    Args:
        path: A file that `record` wrote.
    """
    return FakeClaude(then=Player(parse_recording(read_json(path), str(path)), str(path)))


class Player:
    """A step that finds a request among the recorded ones. Concurrent runs ask in any order."""

    def __init__(self, exchanges: list[Exchange], name: str) -> None:
        self._unused = {n: Exchange(_comparable(request), answer) for n, (request, answer) in enumerate(exchanges, 1)}
        self._name = name
        self._lock = threading.Lock()

    def __call__(self, request: Request) -> Reply | HttpError:
        sent = _comparable(without_secrets(essence(request)))
        with self._lock:
            for number, exchange in self._unused.items():
                if _aligned(sent, exchange.request) == exchange.request:
                    return self._unused.pop(number).answer
            if not self._unused:
                raise Rejected(f"Every reply in {self._name} has been used. If more are needed, record it again.")
            diffs = {number: _diff(exchange.request, sent) for number, exchange in self._unused.items()}
        number = min(diffs, key=lambda n: sum(line.startswith(("+", "-")) for line in diffs[n]))
        lines = diffs[number]
        if len(lines) > _MOST_LINES:
            lines[_MOST_LINES:] = [f"… and {len(lines) - _MOST_LINES} more lines"]
        heading = f"The request differs from exchange {number} of {self._name}. If that is intended, record it again."
        raise Rejected("\n".join([heading, *lines]))


def _comparable(request: Json) -> Json:
    """The request without its cache markers, which change no reply, and which each release may place differently."""
    plain = {field: unmarked(value) for field, value in request.items() if field in ("tools", "system", "messages")}
    if "system" in plain:
        plain["system"] = _as_text(plain["system"])
    plain["messages"] = [
        message | {"content": _as_text(message["content"])}
        if isinstance(message, dict) and "content" in message
        else message
        for message in plain["messages"]
    ]
    return {field: value for field, value in request.items() if field != "cache_control"} | plain


def _as_text(content: Any) -> Any:
    """A string has to become a block to carry a marker."""
    match content:
        case [{"type": "text", "text": str(text), **rest}] if not rest:
            return text
    return content


def _aligned(sent: Any, recorded: Any) -> Any:
    """`sent`, with each string replaced by the recorded one if they differ only where the recording has `LEFT_OUT`."""
    if isinstance(sent, dict) and isinstance(recorded, dict):
        return {key: _aligned(item, recorded.get(key)) for key, item in sent.items()}
    if isinstance(sent, list) and isinstance(recorded, list):
        return [*map(_aligned, sent, recorded), *sent[len(recorded) :]]
    if isinstance(sent, str) and isinstance(recorded, str) and LEFT_OUT in recorded and _fits(sent, recorded):
        return recorded
    return sent


def _fits(text: str, pattern: str) -> bool:
    first, *middle, last = pattern.split(LEFT_OUT)
    rest = text[len(first) :]
    for part in middle:
        if part not in rest:
            return False
        rest = rest[rest.index(part) + len(part) :]
    return text.startswith(first) and rest.endswith(last)


def _diff(recorded: Json, sent: Json) -> list[str]:
    old, new = list(_lines(recorded, "")), list(_lines(_aligned(sent, recorded), ""))
    return list(difflib.unified_diff(old, new, "recorded", "sent", n=1, lineterm=""))


def _lines(value: Any, path: str) -> Iterator[str]:
    """A value as "path: value" lines, so that each line of a diff makes sense by itself."""
    if isinstance(value, dict | list) and value:
        for key, item in sorted(value.items()) if isinstance(value, dict) else enumerate(value):
            yield from _lines(item, f"{path}.{key}" if path else str(key))
    else:
        for part in value.splitlines(keepends=True) if isinstance(value, str) and value else [value]:
            yield f"{path}: {json.dumps(part, ensure_ascii=False)}"
