"""The HTTP headers that an application gives for its own APIs. Their values are stored and shown nowhere."""

import re
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeAlias
from urllib.parse import quote

from toolbound._core.errors import DefinitionError
from toolbound._core.text import printable, shorten, to_json
from toolbound._tools.context import Context
from toolbound._tools.redaction import MASK

Headers: TypeAlias = Mapping[str, str] | Callable[[Context], Mapping[str, str] | Awaitable[Mapping[str, str]]]

_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
# These say how to answer, or for whom, and an answer may rightly hold the same words.
_PUBLIC = re.compile(r"(?i)accept(-.*)?|content-.*|user-agent|.*-(version|language|locale|timezone)")
_CREDENTIAL = re.compile(r"(?i)auth|token|key|secret|cookie|session|sign|passw|credential|jwt")
# A shorter value, such as a user's number, stands in many a result by chance.
_SHORTEST, _SHORTEST_OF_ANY_HEADER = 4, 16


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
    return {name: value.strip() for name, value in headers.items()}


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
            # The token of "Bearer token", and the values of cookies.
            parts = [value, value.partition(" ")[2], *re.findall(r"=\s*([^;,\s]{8,})", value)]
            secrets.update(part for part in parts if len(part) >= least)
    spellings = {spelt for each in secrets for spelt in (each, to_json(each)[1:-1], quote(each, safe=""))}
    spellings |= {each.replace("/", "\\/") for each in spellings}
    for spelt in sorted(spellings, key=len, reverse=True):
        text = text.replace(spelt, MASK)
    return text
