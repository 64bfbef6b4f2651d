"""Keeps credentials and sensitive fields out of error messages, logs and reports."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import lru_cache
from typing import Any, TypeVar

from toolbound._core.text import parse_container, to_json
from toolbound._tools.known_secrets import KnownSecrets
from toolbound._tools.secret_patterns import KEYS, Labelled, Span, finders_for, is_secret_name, is_telling

K = TypeVar("K")
V = TypeVar("V")
MASK = "***"
# Anything nested deeper is masked whole. JSON inside a string halves the remaining depth, because each level of
# re-encoding doubles its backslashes.
_DEPTH = 200
# Whether a dict key is itself data, such as a card number or an email address, and not a field name such as "line2".
_is_data = re.compile(r"@|\d(?:\D?\d){3}").search
_is_decimal = re.compile(r"-?\d{1,15}\.\d{1,15}", re.ASCII).fullmatch

Known = KnownSecrets | Collection[str]


def scrub(text: str, known: Known = ()) -> str:
    """Mask what looks like a credential, the values of secret environment variables, and those in `known`."""
    return _without(text, _gathered(known).spans, *finders_for(text))


def scrub_keys(text: str) -> str:
    """Mask only what has the exact format of a key or token. For text that must otherwise stay unchanged."""
    return _without(text, *KEYS)


def mask(value: Any, sensitive: Collection[str], known: Known = (), *, keep_keys: bool = False) -> Any:
    """A copy of a JSON value without its secret and sensitive fields, at any depth, and with text and keys scrubbed.

    `keep_keys` is for a value whose keys are ours or the API's, and will be looked up. It does not reach into strings.
    """
    return _Masking(_gathered(known), _fields(frozenset(sensitive))).walk(value, _DEPTH, keep_keys)


class _Masking:
    """One use of `mask`. Nested functions would make a reference cycle at each."""

    def __init__(self, secrets: KnownSecrets, fields: "_Fields") -> None:
        self._secrets, self._fields = secrets, fields
        self._hides = _remembering(fields.hides)
        self._scrubbed: dict[str, str] = {}

    def walk(self, value: Any, depth: int, keep_keys: bool) -> Any:
        if isinstance(value, str):
            # A list or an object may arrive as a JSON string, and a result always does.
            parsed = parse_container(value)
            return self._scrub(value) if parsed is None else to_json(self.walk(parsed, depth // 2, False))
        if not isinstance(value, dict | list):
            return MASK if str(value) in self._secrets else value
        if depth <= 0:
            return MASK
        if isinstance(value, list):
            return [self.walk(item, depth - 1, keep_keys) for item in value]
        keys = value if keep_keys else _distinct(value, [self._scrub(k) if isinstance(k, str) else k for k in value])
        items = [MASK if self._hides(key) else self.walk(item, depth - 1, keep_keys) for key, item in value.items()]
        return dict(zip(keys, items, strict=True))

    def _scrub(self, text: str) -> str:
        if text not in self._scrubbed:
            self._scrubbed[text] = text and _without(text, self._sensitive_spans, *finders_for(text))
        return self._scrubbed[text]

    def _sensitive_spans(self, text: str) -> list[Span]:
        # Both in one pass. A label may cover only the first word of a known value, which would then not be found.
        return sorted([*self._fields.labelled(text), *self._secrets.spans(text)])


def _remembering(function: Callable[[K], V]) -> Callable[[K], V]:
    """The rows of a result repeat their keys. Setting up `functools.cache` would cost more than a short text does."""
    known: dict[K, V] = {}

    def remembered(key: K) -> V:
        if key not in known:
            known[key] = function(key)
        return known[key]

    return remembered


def _gathered(known: Known) -> KnownSecrets:
    """`known` as a `KnownSecrets`. Building one is slow, so a caller that masks many values should pass one in."""
    return known if isinstance(known, KnownSecrets) else KnownSecrets(known)


def _without(text: str, *finders: Callable[[str], Iterable[Span]]) -> str:
    """Mask the spans that the finders report. Each finder sees the text as masked so far."""
    for find in finders:
        kept, done = [], 0
        for start, end in find(text):
            if start >= done:
                kept.append(text[done:start])
            done = max(done, end)
        if kept:
            text = MASK.join([*kept, text[done:]])
    return text


def _distinct(keys: Collection[Any], masked: list[Any]) -> Iterator[Any]:
    """The masked keys, numbered where two become equal, so that no entry overwrites another."""
    taken = {key for key, shown in zip(keys, masked, strict=True) if key is shown or key == shown}
    counts: Counter[str] | None = None
    for key, shown in zip(keys, masked, strict=True):
        name = shown
        while shown != key and name in taken:
            counts = counts or Counter()
            counts[shown] += 1
            name = f"{shown} ({counts[shown] + 1})"
        taken.add(name)
        yield name


class _Fields:
    """The fields that are declared sensitive, and those that are named like a secret."""

    def __init__(self, sensitive: frozenset[str]) -> None:
        self._spellings = set(map(_spelling, sensitive))
        self.labelled = Labelled(sorted(sensitive))

    def declares(self, key: object) -> bool:
        return _spelling(key) in self._spellings

    def hides(self, key: object) -> bool:
        return self.declares(key) or is_secret_name(str(key))


_fields = lru_cache(maxsize=256)(_Fields)


def _spelling(name: object) -> str:
    return str(name).lower().replace("_", "").replace("-", "")


def without_fields(value: Any, sensitive: Collection[str], is_text: Callable[[str], bool] = lambda _: True) -> Any:
    """Masks whole fields, also in a string that holds JSON, and scrubs no text and no key.

    In a string that `is_text`, only the `sensitive` fields count. Otherwise any text could be hidden by putting it in
    JSON under a name such as "token".
    """
    fields = _fields(frozenset(sensitive))

    def walk(value: Any, hides: Callable[[object], bool], depth: int) -> Any:
        if isinstance(value, dict):
            return {key: MASK if hides(key) else walk(item, hides, depth) for key, item in value.items()}
        if isinstance(value, list):
            return [walk(item, hides, depth) for item in value]
        if not (isinstance(value, str) and depth) or (parsed := parse_container(value)) is None:
            return value
        try:
            shown = walk(parsed, fields.declares if is_text(value) else hides, depth // 2)
        except RecursionError:
            return mask(value, sensitive)
        return value if shown == parsed else to_json(shown)

    return walk(value, fields.hides, _DEPTH)


def hidden_values(value: Any, sensitive: Collection[str]) -> set[str]:
    """What `mask` would hide, so that it can also be found where prose repeats it."""
    fields = _fields(frozenset(sensitive))
    hides, found = _remembering(fields.hides), set[str]()
    left = [(value, False, _DEPTH)]
    while left:
        value, is_hidden, depth = left.pop()
        if isinstance(value, dict):
            left += ((item, is_hidden or hides(key), depth) for key, item in value.items())
            found.update(key for key in map(str, value if is_hidden else ()) if _is_data(key))
        elif isinstance(value, list):
            left += ((item, is_hidden, depth) for item in value)
        elif is_hidden and not isinstance(value, bool | None):
            found.add(str(value))
            # A quoted number reaches the function as a number, which prints otherwise.
            if _is_decimal(str(value)):
                found.add(repr(float(value)))
        elif isinstance(value, str) and depth:
            found.update(value[start:end].strip("\"'") for start, end in fields.labelled(value))
            left.append((parse_container(value), False, depth // 2))
    # Masking every "1" or "no" would leave nothing to read.
    secrets = (secret for secret in found if len(secret.encode(errors="replace")) >= 3)
    # Include each secret as it is, and as a traceback or JSON would escape it.
    return {spelt for secret in secrets for spelt in (secret, repr(secret)[1:-1], to_json(secret)[1:-1])}


def credentials_in(value: Any) -> set[str]:
    """What `scrub` would find by its surroundings, such as a URL's password, so that it can also be found bare."""
    found = (text[start:end] for text in texts_in(value) for find in finders_for(text) for start, end in find(text))
    return set(filter(is_telling, (each.strip("\"'") for each in found)))


def texts_in(value: Any) -> Iterator[str]:
    """Each text in which `mask` looks for secrets."""
    left = [(value, _DEPTH)]
    while left:
        value, depth = left.pop()
        if isinstance(value, dict):
            yield from map(str, value)
            left += ((item, depth) for item in value.values())
        elif isinstance(value, list):
            left += ((item, depth) for item in value)
        elif isinstance(value, str) and depth and (parsed := parse_container(value)) is not None:
            left.append((parsed, depth // 2))
        else:
            yield str(value)
