"""Finds secrets by their format, or by the label in front of them.

The text may come from an attacker, so matching must take linear time. Each pattern either gives up after a fixed number
of characters, or consumes what it has read.
"""

import re
from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from heapq import merge

Span = tuple[int, int]

# `re` holds the GIL until it returns, so each call tries at most this many start positions.
_STRIDE = 4096
_IGNORES_CASE = int(re.IGNORECASE)
_SHORTEST_BARE = 6
_SECRET_WORDS = (
    r"pass(?:word|wd|phrase)|pwd|secret|(?:api|app|access|secret|private|account|signing)[_ -]?key|credentials?"
    r"|密码|密钥|秘钥|口令|令牌"
)
# Each of those words has one of these in it.
_SECRET_CUES = "pass|pwd|secret|key|credential|密|秘|令"
_SECRET_NAME = re.compile(rf"(?:{_SECRET_WORDS}|token|authorization|cookie)$", re.IGNORECASE)
_IS = r"""\\?["']?[ \t]{0,8}[=:：][ \t]{0,8}(?![ \t]*+\*\*\*)"""
_VALUE = r"""(?:"[^"\n]{0,500}+"|'[^'\n]{0,500}+'|[^\s,;&，；。]+)"""


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name[-32:]))


def is_telling(secret: str) -> bool:
    """Whether a secret can be masked wherever it stands. A plain word such as "postgres" is in harmless text too."""
    return len(secret) >= _SHORTEST_BARE and not (secret.isalpha() and secret.islower())


class _Shape:
    """A pattern for a `secret` after a `label`. Only the secret is masked. Text without a `cue` is skipped.

    `cue` has alternatives, with `|` between them. Looking for those is many times faster than the pattern.
    """

    def __init__(self, label: str, secret: str, flags: int = re.ASCII, cue: str = "") -> None:
        self._source, self._flags, self.cues = f"(?:{label})({secret})", int(flags), cue.split("|")

    @cached_property
    def _anywhere(self) -> re.Pattern[str]:
        return re.compile(self._source, self._flags)

    @cached_property
    def _nearby(self) -> re.Pattern[str]:
        # Limit only where a match starts. Splitting the text into pieces could split a secret.
        return re.compile(rf"(?s:.{{0,{_STRIDE - 1}}}?){self._source}", self._flags)

    def first(self, text: str, position: int) -> Span | None:
        while len(text) - position > _STRIDE:
            if found := self._nearby.match(text, position):
                return found.span(1)
            position += _STRIDE
        found = self._anywhere.search(text, position)
        return found.span(1) if found else None

    def __call__(self, text: str) -> list[Span]:
        spans: list[Span] = []
        has_cue = any(map((text.lower() if self._flags & _IGNORES_CASE else text).__contains__, self.cues))
        while has_cue and (span := self.first(text, spans[-1][1] if spans else 0)):
            spans.append(span)
        return spans


_ANY_CASE = re.ASCII | re.IGNORECASE
_private_keys = _Shape(
    "", r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----(?s:.*?)(?:-----END [A-Z ]{0,20}PRIVATE KEY-----|\Z)", cue="-----BEGIN"
)
_prefixed_keys = _Shape(
    r"\b",
    r"[sr]k[-_](?:(?:ant|proj|live|test|prod|secret)[-_][\w-]{4,}|[\w-]{0,30}[A-Za-z0-9]{12}[\w-]*)"
    r"|gh[pousr]_\w{20,}|github_pat_\w{20,}|glpat-[\w-]{20,}|xox[a-z]-[\w-]{10,}"
    r"|(?:AKIA|ASIA|LTAI|AKID)[A-Za-z0-9]{12,}|AIza[\w-]{30,}",
    cue="k-|k_|gh|github_pat_|glpat-|xox|AKI|ASIA|LTAI|AIza",
)
# Of a word such as "eyJ-eyJ-eyJ", only the first "eyJ" is tried. If that starts no token, neither does a later one.
_web_tokens = _Shape(
    r"(?<![\w-])(?>[\w-]*?\b(?=eyJ))", r"eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*(?:\.[\w-]+){0,8}", cue="eyJ"
)


def _issued_keys(text: str) -> list[Span]:
    prefixed, tokens = _prefixed_keys(text), _web_tokens(text)
    return list(merge(prefixed, tokens)) if tokens else prefixed


# Each gives the spans that it finds, in the order of their starts.
KEYS = (_private_keys, _issued_keys)
PASSWORDS = (
    _Shape(r"://[^\s:/@]{0,200}+:", r"(?!\d{1,5}/)\S{1,200}(?=@)", cue="://"),
    _Shape(r"\b[\w.-]{1,64}+:", r"\S{1,200}(?=@tcp\()", cue="@tcp("),
)
_SHAPES = (
    _private_keys,
    *PASSWORDS,
    _Shape(
        rf"(?:authorization|cookie){_IS}", r""""[^"\n]*+"|'[^'\n]*+'|[^\n]+""", _ANY_CASE, cue="authorization|cookie"
    ),
    _Shape(r"\bBearer ", r"(?![a-z]++\b)[\w.~+/=-]{6,}", cue="Bearer "),
    _Shape(r"\bBasic ", r"(?=[a-z]{0,60}[A-Z0-9])[A-Za-z0-9+/]{12,}=*", cue="Basic "),
    _Shape(rf"(?:{_SECRET_WORDS}){_IS}", _VALUE, _ANY_CASE, cue=_SECRET_CUES),
    # "Unexpected token: }" and "page_token: must be base64" hold no secret.
    _Shape(rf"token{_IS}", rf"""(?:(?<==)|(?=["']|\S{{0,60}}\d|\S{{16}})){_VALUE}""", _ANY_CASE, cue="token"),
    _Shape(r"[?&](?:key|sig|sign|signature)=", r"[^\s&]{8,}", _ANY_CASE, cue="="),
    _Shape(r"(?:密码|密钥|秘钥|口令)[是为] ?", r"[!-~]{4,}", cue="密|秘|口令"),
    # pydantic cuts the middle out of a long value that it quotes, and what is left cannot be known as sensitive.
    _Shape(r"input_value=", r"[^\n]{1,30}\.\.\.[^\n]{1,30}?(?=, input_type=)", cue="input_value="),
)
_CUES = tuple({cue.lower() for shape in (*_SHAPES, _prefixed_keys, _web_tokens) for cue in shape.cues})


def finders_for(text: str) -> tuple[Callable[[str], list[Span]], ...]:
    """The finders of credentials that are worth running on a text. Most short texts have no cue of any."""
    return (*_SHAPES, _issued_keys) if any(map(text.lower().__contains__, _CUES)) else ()


_BARE = r"[^\s,;&，；。)}]"
_bare_value = re.compile(f"{_BARE}*").match
_CLOSERS = {'"': '"', "'": "'", "[": "]", "{": "}"}
_UP_TO = {closer: re.compile(rf"[^\n{re.escape(closer)}]*").match for closer in _CLOSERS.values()}


class Labelled:
    """Finds the values of named fields in text that is not one JSON value: JSON lines, a `repr`, an error message."""

    def __init__(self, names: Collection[str]) -> None:
        spellings = "|".join(re.escape(name).replace("_", "[_-]?") for name in names)
        self._opening = _Shape(rf"(?<![A-Za-z0-9])(?:{spellings}){_IS}", _BARE, re.IGNORECASE) if names else None

    def __call__(self, text: str) -> Iterator[Span]:
        end = 0
        # A line in which a bracket was never closed is not searched for that bracket again.
        missing_until: dict[str, int] = {}
        while self._opening and (opening := self._opening.first(text, end)):
            start, closer = opening[0], _CLOSERS.get(text[opening[0]])
            if closer and start >= missing_until.get(closer, 0):
                end = _end(_UP_TO[closer](text, start + 1))
                if text.startswith(closer, end):
                    end += 1
                    yield start, end
                    continue
                missing_until[closer] = end
            end = _end(_bare_value(text, start))
            yield start, end


def _end(found: re.Match[str] | None) -> int:
    assert found, "The pattern also matches an empty text."
    return found.end()
