"""Masks what a server writes to its stderr, where it may repeat its own credentials and the input of a call."""

import threading
from collections.abc import Collection, Iterator, Mapping
from itertools import pairwise

from toolbound._tools.known_secrets import KnownSecrets
from toolbound._tools.redaction import hidden_values, mask
from toolbound._tools.secret_patterns import is_secret_name

# A server lives long, so only the values of its recent calls are kept.
_MOST_VALUES = 1000


class StderrMask:
    def __init__(self, args: list[str], env: Mapping[str, str]) -> None:
        self._own = [line for value in _credentials(args, env) for line in value.splitlines() if len(line) >= 4]
        self._fields: set[str] = set()
        self._recent: dict[str, None] = {}
        self._known: KnownSecrets | None = None
        self._lock = threading.Lock()

    def learn(self, value: object, sensitive: Collection[str]) -> None:
        """Learn the secrets in a call's input. Those in a result are known by their fields' names alone."""
        found = [line for secret in hidden_values(value, sensitive) for line in secret.splitlines() if line.strip()]
        with self._lock:
            self._fields.update(sensitive)
            if found:
                kept = [secret for secret in self._recent if secret not in found][-_MOST_VALUES:]
                self._recent, self._known = dict.fromkeys([*kept, *found]), None

    def __call__(self, line: str) -> str:
        with self._lock:
            if self._known is None:
                self._known = KnownSecrets([*self._own, *self._recent])
            return str(mask(line, self._fields, self._known))


def _credentials(args: list[str], env: Mapping[str, str]) -> Iterator[str]:
    options = [*pairwise(args), *(arg.partition("=")[::2] for arg in args)]
    for name, value in [*env.items(), *options]:
        if is_secret_name(name) or name.upper().endswith(("_KEY", "_PAT")):
            yield str(value)
