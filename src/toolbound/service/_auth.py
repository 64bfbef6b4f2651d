"""What every request passes before a route sees it: the token, and the size of the body."""

from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack

from fastapi import HTTPException, Request
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from toolbound.service._access import Access
from toolbound.service._bodies import Bodies
from toolbound.service._cookies import CookieLogin

_GUARDED = ("/v1/", "/metrics")
# A proxy may cache the response to a request that has only a cookie, and give it to others.
_PRIVATE = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


def problem(status: int, detail: str, headers: dict[str, str] | None = None) -> JSONResponse:
    return JSONResponse({"detail": detail}, status, headers)


class AuthMiddleware:
    """Checks the token and the body size. It is middleware because FastAPI parses a body before any dependency runs."""

    def __init__(
        self,
        app: ASGIApp,
        authenticate: Callable[[str], Awaitable[Access | None]],
        cookie: CookieLogin | None,
        bodies: Bodies,
        on_request: Callable[[], None],
    ) -> None:
        self._app, self._on_request = app, on_request
        self._authenticate, self._cookie, self._bodies = authenticate, cookie, bodies

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        self._on_request()
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        if not path.startswith(_GUARDED):
            return await self._app(scope, receive, send)
        request, turn = Request(scope, receive), AsyncExitStack()

        async def replay() -> Message:
            return {"type": "http.request", "body": unread.pop()} if unread else await receive()

        async def respond(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_PRIVATE)
                await turn.aclose()
            await send(message)

        async with turn:
            try:
                access = await self._identify(request)
                unread = [await self._bodies.read(request, access.identity, turn, is_chat=path == "/v1/chat")]
            except HTTPException as refusal:
                # Closing spares us the rest of the body.
                headers = {**(refusal.headers or {}), **({"Connection": "close"} if refusal.status_code > 403 else {})}
                return await problem(refusal.status_code, refusal.detail, headers)(scope, receive, respond)
            except ClientDisconnect:
                return None
            return await self._app({**scope, "toolbound.access": access}, replay, respond)

    async def _identify(self, request: Request) -> Access:
        scheme, _, rest = request.headers.get("authorization", "").partition(" ")
        token = rest.strip() if scheme.lower() == "bearer" else None
        if not token and self._cookie:
            token = self._cookie.token(request)
        if not token or not (access := await self._authenticate(token)):
            how = "Sign in, or send" if self._cookie else "Send"
            raise HTTPException(
                401, f"{how} a valid token as `Authorization: Bearer …`.", {"WWW-Authenticate": "Bearer"}
            )
        return access
