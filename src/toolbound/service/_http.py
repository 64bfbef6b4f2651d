"""What the routers have in common."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Annotated, Any, cast
from urllib.parse import unquote

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import StreamingResponse
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from starlette.routing import Match
from starlette.types import Receive, Scope, Send

from toolbound._core.text import printable_json
from toolbound._core.values import Json
from toolbound.service._access import Access
from toolbound.service._models import Problem

KEEP_ALIVE = ": still here\n\n"
# It stands in for an escaped slash. No URL decodes to half of a surrogate pair.
_SLASH = "\ud800"


class _Bearer(HTTPBearer):
    """Puts the scheme into the OpenAPI document, and gives what `AuthMiddleware` has made of the token."""

    async def __call__(self, request: Request) -> Access:  # type: ignore[override]
        access: Access = request.scope["toolbound.access"]
        return access


Who = Annotated[Access, Depends(_Bearer(scheme_name="HTTPBearer"))]


class _Route(APIRoute):
    """Keeps `%2F` inside its segment, where Starlette would split at it. A run's id may have a slash."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        raw = (scope.get("raw_path") or b"").decode("latin-1")
        # A middleware that has rewritten the path may have left the raw one as it was.
        if "%2f" not in raw.lower() or unquote(raw) != scope["path"]:
            return super().matches(scope)
        path = "/".join(unquote(segment).replace("/", _SLASH) for segment in raw.split("/"))
        match, found = super().matches({**scope, "path": path})
        params = found.get("path_params", {})
        params.update({name: value.replace(_SLASH, "/") for name, value in params.items() if isinstance(value, str)})
        return match, found

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_and_forget(request: Request) -> Response:
            # A request keeps its body and its JSON, and the original lives for as long as its response is streamed.
            return await handle(Request(request.scope, request.receive))

        return handle_and_forget


def new_router(prefix: str) -> APIRouter:
    problems: dict[int | str, dict[str, Any]] = {
        status: {"model": Problem} for status in (400, 401, 403, 404, 409, 413, 422, 429, 503)
    }
    return APIRouter(prefix=prefix, responses=problems, route_class=_Route)


def as_json(view: Json, status: int = 200) -> Response:
    """A JSON response, built without pydantic, which cannot serialize a very deeply nested tool input."""
    return Response(printable_json(view), status, media_type="application/json")


def as_stream(chunks: AsyncIterator[str], headers: dict[str, str] | None = None) -> StreamingResponse:
    return _Stream(chunks, media_type="text/event-stream", headers={"X-Accel-Buffering": "no"} | (headers or {}))


class _Stream(StreamingResponse):
    """Ends when its client hangs up, as Starlette's does, without the cost of a task group."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending = asyncio.create_task(self.stream_response(send))
        listening = asyncio.create_task(self.listen_for_disconnect(receive))
        listening.add_done_callback(lambda _: sending.cancel())
        try:
            await sending
        except asyncio.CancelledError:
            if cast("asyncio.Task[None]", asyncio.current_task()).cancelling():
                raise
        finally:
            listening.cancel()
