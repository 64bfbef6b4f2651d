"""What the routers have in common."""

from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Annotated, Any
from urllib.parse import unquote

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import StreamingResponse
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from starlette.routing import Match
from starlette.types import Scope

from toolbound._core.text import printable_json
from toolbound._core.values import Json
from toolbound.service._access import Access
from toolbound.service._models import Problem

KEEP_ALIVE = ": still here\n\n"
# It stands in for an escaped slash. No URL decodes to half of a surrogate pair.
_SLASH = "\ud800"


async def _access(request: Request) -> Access:
    access: Access = request.scope["toolbound.access"]
    return access


Who = Annotated[Access, Depends(_access)]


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
    # The dependency only puts the scheme into the OpenAPI document. `AuthMiddleware` has checked the token already.
    return APIRouter(
        prefix=prefix, dependencies=[Depends(HTTPBearer(auto_error=False))], responses=problems, route_class=_Route
    )


def as_json(view: Json, status: int = 200) -> Response:
    """A JSON response, built without pydantic, which cannot serialize a very deeply nested tool input."""
    return Response(printable_json(view), status, {"Cache-Control": "no-store"}, "application/json")


def as_stream(chunks: AsyncIterator[str], headers: dict[str, str] | None = None) -> StreamingResponse:
    headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"} | (headers or {})
    return StreamingResponse(chunks, media_type="text/event-stream", headers=headers)
