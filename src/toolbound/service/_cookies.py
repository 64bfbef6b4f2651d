"""A login that is a cookie. A browser sends it whichever page asks, so it counts only for the application's pages."""

import re
from collections.abc import Collection

from fastapi import HTTPException, Request
from starlette.requests import cookie_parser

from toolbound import DefinitionError

_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_ORIGIN = re.compile(r"https?://(?P<host>[a-z0-9._:\[\]-]+)")


class CookieLogin:
    def __init__(self, name: str, origins: Collection[str]) -> None:
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise DefinitionError('cookie must be the name of a cookie, such as "session".')
        if isinstance(origins, str) or not all(isinstance(each, str) and _ORIGIN.fullmatch(each) for each in origins):
            raise DefinitionError('origins must be a list such as ["https://shop.example"], with no path and no "*".')
        self._name, self._origins = name, frozenset(origins)

    def token(self, request: Request) -> str | None:
        """The cookie's value, if it was sent."""
        pairs = (pair for header in request.headers.getlist("cookie") for pair in header.split(";"))
        values = {value for pair in pairs if (value := cookie_parser(pair).get(self._name))}
        if values and not self._is_from_our_page(request):
            raise HTTPException(
                403,
                "The cookie counts only in requests from the application's own pages. Add the page's origin to "
                "`origins`. A client that is not a browser sends `Authorization: Bearer …`.",
            )
        # A sibling subdomain can set a second one, to make the user work in its account.
        if len(values) > 1:
            raise HTTPException(401, f"There are several cookies named {self._name}. Clear this site's cookies.")
        return next(iter(values), None)

    def _is_from_our_page(self, request: Request) -> bool:
        """Reads are checked too: CORS may be lax, and resuming a chat's stream takes its external writes."""
        headers = request.headers
        origin = headers.get("origin")
        if origin in self._origins:
            return True
        # No page can set this header, and no proxy changes it. "none" is the address bar, or a link in another program.
        if site := headers.get("sec-fetch-site"):
            return site == "same-origin" or (site == "none" and request.method in ("GET", "HEAD"))
        # Browsers leave it out over plain HTTP. There, a GET has an origin only if a script of another origin made it.
        # Android's WebView adds `X-Requested-With` by itself, with its app's dotted name, so that proves nothing.
        is_scripted = "." not in headers.get("x-requested-with", ".")
        if origin is None and (is_scripted or headers.get("content-type") == "application/json"):
            return True
        page = _ORIGIN.fullmatch("/".join((origin or headers.get("referer", "")).split("/")[:3]))
        return page is not None and (page[0] in self._origins or page["host"] == headers.get("host"))
