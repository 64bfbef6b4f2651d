"""The HTTP headers that an application gives for its own APIs. Their values are stored and shown nowhere."""

import base64
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import suppress
from typing import TypeAlias
from urllib.parse import unquote

from toolbound._core.errors import DefinitionError
from toolbound._core.text import printable, shorten
from toolbound._tools.context import Context
from toolbound._tools.redaction import MASK

Headers: TypeAlias = Mapping[str, str] | Callable[[Context], Mapping[str, str] | Awaitable[Mapping[str, str]]]

_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
# These describe one message. Passed on from the user's own request, they would cut or garble the body of ours.
_FRAMING = ("content-length", "content-encoding", "transfer-encoding")
# These say how to answer, or for whom, and an answer may rightly hold the same words.
_PUBLIC = re.compile(r"(?i)accept(-.*)?|content-.*|user-agent|.*-(version|language|locale|timezone)")
_CREDENTIAL = re.compile(r"(?i)auth|token|key|secret|cookie|session|sign|passw|credential|jwt")
# A shorter value, such as a user's number, stands in many a result by chance.
_SHORTEST, _SHORTEST_WITHIN_A_WORD, _SHORTEST_OF_ANY_HEADER = 4, 8, 16
_PUNCTUATION = re.compile(r"([^0-9A-Za-z])")
# An escape, such as `\n` or `%20`, ends in a letter or a digit, and is no part of the word after it.
_STARTS_A_WORD = r"(?:(?<![0-9A-Za-z])|(?<=\\[nrt])|(?<=%[0-9A-Fa-f]{2})|(?<=\\u[0-9A-Fa-f]{4}))"


def sendable(headers: object) -> dict[str, str]:
    """Validate the headers here, because the HTTP library's error would quote the value, which is usually a key."""
    if not isinstance(headers, Mapping):
        raise DefinitionError(
            f"headers must be a dict, or a function of (ctx) that returns one, not a {type(headers).__name__}."
        )
    for name, value in headers.items():
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise DefinitionError("A header's name must be one word of ASCII, such as `Authorization`.")
        if not (isinstance(value, str) and value.isascii() and value.strip().isprintable()):
            raise DefinitionError(f"The header `{printable(shorten(name, 100))}` must be one line of ASCII text.")
    return {name: value.strip() for name, value in headers.items() if name.lower() not in _FRAMING}


def preparing(headers: Headers | None) -> Callable[[Context], object]:
    """A `Spec.prepare` that gives the headers of a call. It is sync or async as the application's function is."""
    if not callable(headers):
        fixed = sendable(headers or {})

        async def same(context: Context) -> dict[str, str]:
            return fixed

        return same

    async def awaited(given: Awaitable[object]) -> dict[str, str]:
        return sendable(await given)

    def prepare(context: Context) -> object:
        return awaited(given) if isinstance(given := headers(context), Awaitable) else sendable(given)

    return prepare


def without_values(text: str, headers: Mapping[str, str]) -> str:
    """Mask the credentials among the headers, which a server may quote. An id such as a tenant's is left readable."""
    secrets: set[str] = set()
    for name, value in headers.items():
        if not _PUBLIC.fullmatch(name):
            least = _SHORTEST if _CREDENTIAL.search(name) else _SHORTEST_OF_ANY_HEADER
            secrets.update(part for part in _parts(value) if len(part) >= least)
    for secret in sorted(secrets, key=len, reverse=True):
        # Nearly every text lacks the secret's longest word, and then no pattern is needed.
        if max(_PUNCTUATION.split(secret)[::2], key=len) in text:
            text = re.sub(_any_spelling(secret), MASK, text)
    return text


def _parts(value: str) -> Iterator[str]:
    """The value, and what a server makes of it: the token of "Bearer token", a cookie's value, a Basic password."""
    scheme, _, token = value.partition(" ")
    for part in (value, token.strip(), *re.findall(r'=\s*"?([^;,\s"]{8,})', value)):
        yield from (part, unquote(part))
    if scheme.lower() == "basic":
        with suppress(ValueError):
            user, _, password = base64.b64decode(token).decode().partition(":")
            # Some APIs take their key as the user, with a password such as "x" or none.
            yield password if len(password) >= _SHORTEST else user


def _any_spelling(secret: str) -> str:
    """A pattern for the secret. Each library escapes other characters, in JSON, URLs and HTML."""
    pieces = _PUNCTUATION.split(secret)
    pattern = "".join(_escaped(piece) if n % 2 else piece for n, piece in enumerate(pieces))
    return pattern if len(secret) >= _SHORTEST_WITHIN_A_WORD else rf"{_STARTS_A_WORD}{pattern}(?![0-9A-Za-z])"


def _escaped(character: str) -> str:
    code, in_url = ord(character), "".join(f"%(?:25)?{byte:02x}" for byte in character.encode())
    in_html = f"&#0*{code};|&#x0*{code:x};" + "|&(?:amp|lt|gt|quot|apos);" * (character in "&<>\"'")
    in_form = r"|\+" * (character == " ")
    return rf"(?i:\\{{1,4}}u{code:04x}|{in_url}|{in_html}{in_form}|\\{{0,3}}{re.escape(character)})"
