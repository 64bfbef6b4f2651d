"""Counts the input of a FakeClaude's requests as the API bills it: plain, written to the cache, or read from it."""

import json
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from toolbound._compaction.estimate import BYTES, estimate
from toolbound._core.blocks import THINKING, as_blocks, is_programmatic
from toolbound._core.values import Json
from toolbound._model.markers import LOOK_BACK, lasts_an_hour, markers, shares_position, unmarked
from toolbound.history._models import _name

_MINUTES, _HOUR = 300, 3_600
# The fewest tokens that a model caches, by the start of its name. The first match wins.
_SHORTEST = {
    ("opus 5", "fable", "mythos"): 512,
    ("opus 4.7", "haiku 3"): 2_048,
    ("opus 4.5", "opus 4.6", "haiku 4.5"): 4_096,
    ("",): 1_024,
}
_encode = json.JSONEncoder(ensure_ascii=False, sort_keys=True, separators=(",", ":"), check_circular=False).encode


class _Prefix(NamedTuple):
    """A request up to the end of one block. `lifetime` is that of the block's marker, or 0."""

    key: int
    tokens: int
    position: int
    lifetime: int
    takes_marker: bool


class _Entry(NamedTuple):
    written: float
    lifetime: int
    expires: float


class Meter:
    """Holds one server's cache."""

    def __init__(self) -> None:
        self._entries: dict[int, _Entry] = {}
        self._swept = time.monotonic()
        self._lock = threading.Lock()

    def input_usage(self, request: Json, waited: float) -> Json:
        """Bill a request as its response begins. It cannot read what others wrote in the seconds that it `waited`."""
        prefixes = list(_prefixes(request))
        total = prefixes[-1].tokens if prefixes else 0
        if request.get("cache_control"):
            for n in [n for n, prefix in enumerate(prefixes) if prefix.takes_marker][-1:]:
                prefixes[n] = prefixes[n]._replace(lifetime=_lifetime(request))
        shortest = next(tokens for names, tokens in _SHORTEST.items() if _name(request["model"]).startswith(names))
        marked = [prefix for prefix in prefixes if prefix.lifetime and prefix.tokens >= shortest]
        with self._lock:
            read = self._read(prefixes, marked, time.monotonic() - waited)
            for prefix in marked:
                self._keep(prefix.key, prefix.lifetime)
        for_an_hour = max([read, *(prefix.tokens for prefix in marked if prefix.lifetime == _HOUR)])
        cached = max([read, *(prefix.tokens for prefix in marked)])
        return {
            "input_tokens": total - cached,
            "cache_creation_input_tokens": cached - read,
            "cache_read_input_tokens": read,
            "cache_creation": {
                "ephemeral_5m_input_tokens": cached - for_an_hour,
                "ephemeral_1h_input_tokens": for_an_hour - read,
            },
        }

    def _read(self, prefixes: list[_Prefix], marked: list[_Prefix], arrived: float) -> int:
        """The tokens of the longest prefix that is in the cache, and that a marker can look back to."""
        if arrived > self._swept + _HOUR:
            self._entries = {key: entry for key, entry in self._entries.items() if entry.expires > arrived}
            self._swept = arrived
        for prefix in reversed(prefixes):
            entry = self._entries.get(prefix.key)
            if not entry or not entry.written <= arrived < entry.expires:
                continue
            if any(prefix.tokens <= mark.tokens and mark.position - prefix.position < LOOK_BACK for mark in marked):
                self._keep(prefix.key, entry.lifetime)
                return prefix.tokens
        return 0

    def _keep(self, key: int, lifetime: int) -> None:
        now, entry = time.monotonic(), self._entries.get(key)
        if not entry or entry.expires <= now:
            entry = _Entry(now, lifetime, now)
        self._entries[key] = entry._replace(expires=now + entry.lifetime)


def _prefixes(request: Json) -> Iterator[_Prefix]:
    deferred = {tool.get("name"): tool for tool in request.get("tools") or () if tool.get("defer_loading")}
    from_code: set[object] = set()
    key, size, position, before = hash(request["model"]), 0, 0, None
    for setting, block in _blocks(request):
        kind, lifetime = block.get("type"), _lifetime(block) if markers(block) else 0
        text = _encode(unmarked(block) if lifetime else block)
        key = hash((key, setting, text))
        if kind == "tool_use" and is_programmatic(block):
            from_code.add(block.get("id"))
        # A call by the model's code, and its result, never reach the model.
        if not from_code or block.get("id", block.get("tool_use_id")) not in from_code:
            size += estimate(block) * BYTES if '"source":{' in text else _bytes(text)
        if deferred and "tool_reference" in text:
            size += sum(_bytes(_encode(deferred.pop(name))) for name in _references(block) if name in deferred)
        position += not shares_position(before, kind)
        before = kind
        yield _Prefix(key, size // BYTES, position, lifetime, kind not in THINKING)


def _blocks(request: Json) -> Iterator[tuple[str, Json]]:
    """Each block in the order of the prompt, after whatever else must be the same for it to be read from the cache."""
    yield from (("tools", tool) for tool in request.get("tools") or () if not tool.get("defer_loading"))
    yield from (("system", block) for block in as_blocks(request.get("system") or []))
    choice = request.get("tool_choice") or {"type": "auto"}
    settings = _encode([choice, request.get("thinking"), request.get("output_config"), request.get("speed")])
    for message in request["messages"]:
        setting = settings + message["role"]
        for block in as_blocks(message.get("content") or []):
            yield setting, block


def _lifetime(holder: Json) -> int:
    return _HOUR if lasts_an_hour(holder) else _MINUTES


def _bytes(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def _references(value: Any) -> Iterator[object]:
    if isinstance(value, list):
        for item in value:
            yield from _references(item)
    elif isinstance(value, dict):
        if value.get("type") == "tool_reference":
            yield value.get("tool_name")
        yield from _references([value.get("content"), value.get("tool_references")])
