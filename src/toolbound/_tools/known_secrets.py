"""Finds secrets whose values are known, in a time that does not grow with their number."""

import os
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from urllib.parse import unquote

from toolbound._tools.secret_patterns import PASSWORDS, Span, is_secret_name, is_telling

# A longer secret is looked for in pieces, which bounds the work at each place in a text.
_PIECE = 64
# Up to this many pieces are searched for one by one, which is faster than a pass with the index.
_FEW = 32
# Work in small parts, because a search that finds nothing holds the GIL.
_WINDOW = 8192
# A piece is indexed by its head: the most of its first characters that this allows.
_HEADS = (6, 3, 1)

# A piece, and where it starts.
_Match = tuple[str, int]


class _Index:
    """Pieces by their heads, which are all of one size."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._lengths: dict[str, set[int]] = {}
        # The characters that occur at each place of a head. A pattern of them skips most of a text at C's speed.
        self._alphabets: list[set[str]] = [set() for _ in range(size)]
        self._sieve: re.Pattern[str] | None = None

    def add(self, pieces: list[str]) -> None:
        for piece in pieces:
            self._lengths.setdefault(piece[: self.size], set()).add(len(piece))
        before = sum(map(len, self._alphabets))
        for alphabet, characters in zip(self._alphabets, zip(*pieces, strict=False), strict=False):
            alphabet.update(characters)
        if sum(map(len, self._alphabets)) > before:
            first, *rest = (f"[{re.escape(''.join(alphabet))}]" for alphabet in self._alphabets)
            self._sieve = re.compile(f"{first}(?={''.join(rest)})")

    def candidates(self, text: str) -> Iterator[tuple[int, int]]:
        """Where a piece may start in the text, and how long it would be."""
        for start in map(re.Match.start, self._sieve.finditer(text) if self._sieve else ()):
            for length in self._lengths.get(text[start : start + self.size], ()):
                yield start, length


class KnownSecrets:
    """A set that only grows. It starts with the environment's secret variables, and the passwords in its URLs."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self._pieces: list[str] = []
        self._numbers: dict[str, int] = {}
        self._indexes = [_Index(size) for size in _HEADS]
        self._batched = 0
        self.add(_of_environment())
        self.add(secrets)

    def __len__(self) -> int:
        return len(self._pieces)

    def __contains__(self, text: str) -> bool:
        return bool(text) and all(piece in self._numbers for piece in _in_pieces(text))

    def add(self, secrets: Iterable[str]) -> None:
        for piece in (piece for secret in secrets if secret for piece in _in_pieces(secret)):
            if piece not in self._numbers:
                self._numbers[piece] = len(self._pieces)
                self._pieces.append(piece)

    def spans(self, text: str) -> Iterator[Span]:
        """Spans that cover every secret in the text, in the order of their starts. They may overlap."""
        for offset in range(0, len(text), _WINDOW):
            matches = self._search(text[offset : offset + _WINDOW + _PIECE], 0)
            for start, length in sorted((start, len(piece)) for piece, start in matches if start < _WINDOW):
                yield offset + start, offset + start + length

    def within(self, text: str, since: int = 0) -> set[str]:
        """The secrets that occur in the text, ignoring the first `since` that were added."""
        windows = (text[offset : offset + _WINDOW + _PIECE] for offset in range(0, len(text), _WINDOW))
        found = {piece for window in windows for piece, _ in self._search(window, since)}
        return {piece for piece in found if self._numbers[piece] >= since}

    def _search(self, window: str, since: int) -> Iterator[_Match]:
        """The matches of the pieces from `since` on, and maybe of earlier ones."""
        if len(self._pieces) - since <= _FEW:
            for piece in self._pieces[since:]:
                if piece in window:
                    yield from _occurrences(piece, window)
            return
        if self._batched < len(self._pieces):
            self._batch()
        for index in self._indexes:
            for start, length in index.candidates(window):
                if (piece := window[start : start + length]) in self._numbers:
                    yield piece, start

    def _batch(self) -> None:
        """Index the pieces that were added since the last batch."""
        left = self._pieces[self._batched :]
        for index in self._indexes:
            index.add([piece for piece in left if len(piece) >= index.size])
            left = [piece for piece in left if len(piece) < index.size]
        self._batched = len(self._pieces)


def _of_environment() -> list[str]:
    # Decoding every variable would cost more than masking a short run, so they are compared undecoded.
    return _secrets_while(tuple(getattr(os.environ, "_data", os.environ).items()))


@lru_cache(maxsize=1)
def _secrets_while(unchanged: object) -> list[str]:
    variables = list(os.environ.items())
    named = (value for name, value in variables if is_secret_name(name) and name not in ("PWD", "OLDPWD"))
    in_urls = (value[start:end] for _, value in variables for find in PASSWORDS for start, end in find(value))
    passwords = (spelt for password in in_urls for spelt in (password, unquote(password)))
    return [*(value for value in named if len(value) >= 8), *filter(is_telling, passwords)]


def _in_pieces(secret: str) -> list[str]:
    """Split a long secret into overlapping pieces. The overlap makes their matches merge into one mask."""
    if len(secret) <= _PIECE:
        return [secret]
    return [*(secret[start : start + _PIECE] for start in range(0, len(secret) - _PIECE, _PIECE - 1)), secret[-_PIECE:]]


def _occurrences(piece: str, text: str) -> Iterator[_Match]:
    """Matches that together cover every occurrence. Overlapping ones, as in "aaaaa", are not all listed."""
    start = text.find(piece)
    while start >= 0:
        end = start + len(piece)
        yield piece, start
        overlapping = text.rfind(piece, start + 1, end + len(piece) - 1)
        start = overlapping if overlapping >= 0 else text.find(piece, end)
