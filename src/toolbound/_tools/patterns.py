r"""Matches a schema's patterns as ECMA-262 reads them, in a bounded time.

`regex` does the matching, because it knows `\p{L}` and takes a timeout. We respell what it would read otherwise.
"""

import re
import time
from functools import lru_cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import regex

# For all the patterns of one call. The event loop waits for them.
_SECONDS = 0.25
# `regex` writes out the required repeats when it compiles, and that has no timeout.
_MOST_UNROLLED = 20_000

_TOKEN = re.compile(
    r"""(?P<set> \[ (?:\\.|[^\\\]])* \]? )
      | (?P<repeat> [+*?] | \{ (?P<least>[0-9]*) (?:,[0-9]*)? \} ) [?+]?
      | \\[pPN]\{[^}]*\}? | \\. | .""",
    re.VERBOSE | re.DOTALL,
)
_ESCAPE = re.compile(
    r"""(?P<pair> \\u[dD][89abAB][0-9a-fA-F]{2} \\u[dD][c-fC-F][0-9a-fA-F]{2} )
      | \\u\{ (?P<point>[0-9a-fA-F]{1,8}) \} | \\c (?P<control>[a-zA-Z]) | \\k< (?P<group>\w+) > | \\.""",
    re.VERBOSE | re.DOTALL,
)
_IN_SET = re.compile(r"(-?)(\\[dDwWsS])(-?)|\\.|\[", re.DOTALL)
_RANGES = {
    r"\d": "0-9",
    r"\D": r"\x00-/:-\U0010ffff",
    r"\w": "0-9A-Z_a-z",
    r"\W": r"\x00-/:-@\[-\^`{-\U0010ffff",
    r"\s": r"\t-\r\p{Zs}\u2028\u2029\ufeff",
    r"\S": r"\x00-\x08\x0e-\x1f!-\x9f\xa1-\u167f\u1681-\u1fff\u200b-\u2027\u202a-\u202e\u2030-\u205e\u2060-\u2fff"
    r"\u3001-\ufefe\uff00-\U0010ffff",
}
_RESPELLED = {
    **{name: f"[{ranges}]" for name, ranges in _RANGES.items()},
    r"\b": r"(?a:\b)",
    r"\B": r"(?a:\B)",
    "{": r"\{",
    "[]": "(?!)",
    "[^]": "(?s:.)",
}
# Each means something else under the inline flag beside it.
_UNLESS_FLAG = {"$": ("m", r"\Z"), ".": ("s", r"[^\n\r\u2028\u2029]")}
_FLAGS = re.compile(r"(?<!\\)(?:\\\\)*\(\?([a-zA-Z01]+)[-:)]")


class BadPattern(ValueError):
    pass


class Matcher:
    """Matches the texts of one call. Once its time is up nothing matches, and `gave_up_on` names the pattern."""

    def __init__(self) -> None:
        self._seconds_left = _SECONDS
        self._known: dict[tuple[str, str], bool] = {}
        self.gave_up_on: str | None = None

    def matches(self, pattern: str, text: str) -> bool:
        if (pattern, text) not in self._known:
            self._known[pattern, text] = self.gave_up_on is None and self._search(pattern, text)
        return self._known[pattern, text]

    def _search(self, pattern: str, text: str) -> bool:
        search = compiled(pattern).search
        began = time.thread_time()
        try:
            if self._seconds_left <= 0:
                raise TimeoutError
            # The timeout counts the whole process's CPU time, so other threads must not run meanwhile.
            return search(text, timeout=self._seconds_left, concurrent=False) is not None
        except (TimeoutError, MemoryError):
            self.gave_up_on = pattern
            return False
        finally:
            self._seconds_left -= time.thread_time() - began


@lru_cache(maxsize=1024)
def compiled(pattern: str) -> "regex.Pattern[str]":
    import regex

    try:
        tokens = list(_TOKEN.finditer(_ESCAPE.sub(_respelled_escape, pattern)))
        flags = "".join(_FLAGS.findall(pattern))
        # Comments and spaces would hide from `_repeats_too_much` what is repeated.
        if "x" in flags or "V" in flags or "(?#" in pattern:
            raise ValueError("ECMA-262 has no comments, and no flag x")
        if _repeats_too_much(tokens):
            raise ValueError("it repeats too much")
        return regex.compile("".join(_respelled(token, flags) for token in tokens), regex.VERSION0)
    # The pattern may be a server's, and for some nonsense the library raises other errors than its own.
    except Exception as error:
        raise BadPattern(f"the pattern {pattern} cannot be used: {getattr(error, 'msg', error)}") from None


def _respelled_escape(found: re.Match[str]) -> str:
    if found["group"]:
        return f"(?P={found['group']})"
    if pair := found["pair"]:
        point = ord(bytes.fromhex(pair.replace(r"\u", "")).decode("utf-16-be"))
    elif found["point"]:
        point = int(found["point"], 16)
    elif found["control"]:
        point = ord(found["control"]) % 32
    else:
        return found[0]
    return rf"\U{point:08x}"


def _respelled(token: re.Match[str], flags: str) -> str:
    text = token[0]
    if text in _RESPELLED:
        return _RESPELLED[text]
    if text in _UNLESS_FLAG:
        flag, spelling = _UNLESS_FLAG[text]
        return text if flag in flags else spelling
    return "[" + _IN_SET.sub(_respelled_in_set, text[1:]) if token["set"] else text


def _respelled_in_set(found: re.Match[str]) -> str:
    before, name, after = found.groups()
    if not name:
        return r"\[" if found[0] == "[" else found[0]
    # A dash beside a class, as in `[\w-.]`, stands for itself.
    return r"\-" * len(before) + _RANGES[name] + r"\-" * len(after)


def _repeats_too_much(tokens: list[re.Match[str]]) -> bool:
    size = last = added = 0
    opened_at: list[int] = []
    for token in tokens:
        if token["repeat"]:
            copies = last * (1 if token["repeat"] == "+" else int(token["least"] or 0))
            size += copies
            last += copies
            added += copies
        elif token[0] == "(":
            opened_at.append(size)
            size += 1
        elif token[0] == ")" and opened_at:
            last = size - opened_at.pop()
        else:
            # A long set weighs more than a character.
            last = 1 + len(token[0]) // 32
            size += last
        if added > _MOST_UNROLLED:
            return True
    return False
