"""Puts the service together."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import asynccontextmanager, suppress
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError

from toolbound import (
    DefinitionError,
    InvalidHistory,
    JournalError,
    PermissionDenied,
    RunConflict,
    RunNotFound,
    ToolboundError,
)
from toolbound._core.text import printable
from toolbound._core.values import Caller, require_number
from toolbound._runtime import BaseAgent, DepsFactory, LocalDispatcher, Selection, Worker, log_dispatch, runner_of
from toolbound._tools.spec import parse_rate
from toolbound._tools.validation import listed
from toolbound.service._access import Access
from toolbound.service._auth import AuthMiddleware, problem
from toolbound.service._bodies import Bodies
from toolbound.service._chat import chat_routes
from toolbound.service._console import console_routes
from toolbound.service._cookies import CookieLogin
from toolbound.service._events import Streams
from toolbound.service._following import following_routes
from toolbound.service._http import Who
from toolbound.service._listing_routes import listing_routes
from toolbound.service._metrics import Metrics
from toolbound.service._routes import conversation_routes, other_routes, run_routes
from toolbound.service._runs import Dispatcher, Runs


def create_app(
    agent: BaseAgent[Any],
    *,
    authenticate: Callable[[str], Caller | Awaitable[Caller | None] | None],
    cookie: str | None = None,
    origins: Collection[str] = (),
    deps: DepsFactory | None = None,
    temporal: Any = None,
    queue: str = "toolbound",
    max_runs: int = 100,
    rate: str = "600/minute",
    max_body_bytes: int | None = None,
    drain_seconds: float = 30,
    hide_calls: bool = False,
) -> FastAPI:
    """Make a FastAPI app that serves an agent over HTTP. It needs the `service` extra.

    Args:
        agent: An `Agent` or an `AsyncAgent` that has a journal.
        authenticate: A sync or async function that takes a bearer token and returns its `Caller`. If it returns `None`
            or raises, the request gets a 401.
        cookie: The name of your login's cookie. In a request without a bearer token, its value is the token. A request
            that another origin's page made with it gets a 403.
        origins: Other origins whose pages may use the cookie, such as `"https://shop.example"`.
        deps: A sync or async function that takes a run's caller and returns its `deps`. It is called each time a run
            starts or resumes.
        temporal: Temporal's `HOST:PORT`, or a `temporalio` client. With it, workers do the runs instead of this
            process.
        queue: The Temporal task queue of those workers.
        max_runs: How many runs may be in progress. One caller or tenant gets a 429 a little sooner, to leave room.
        rate: How often one caller may start a run, counted over all instances that share the journal.
        max_body_bytes: The largest request body. A larger one gets a 413. By default it is 32 MiB, of which 1 MiB may
            be other than pictures and PDFs, and a chat may have 512 MiB with its earlier messages.
        drain_seconds: How long runs get to finish at shutdown. The rest are left for the next process.
        hide_calls: Whether to hide the inputs and results of tools from callers who are not operators.
    """
    require_number("max_runs", max_runs)
    if max_body_bytes is not None:
        require_number("max_body_bytes", max_body_bytes)
    if origins and cookie is None:
        raise DefinitionError("origins says whose pages may use the cookie, so it goes with cookie.")
    login = None if cookie is None else CookieLogin(cookie, origins)
    if not callable(authenticate) or not (deps is None or callable(deps)):
        raise DefinitionError("authenticate must be a function of the token, and deps a function of the caller.")
    runner, metrics = runner_of(agent), Metrics()
    worker = Worker(runner, deps, metrics.count_rest)
    dispatcher: Dispatcher = LocalDispatcher(worker, max_runs)
    if temporal is not None:
        from toolbound.temporal import TemporalDispatcher

        dispatcher = TemporalDispatcher(worker, temporal, queue, max_runs)
    runs = Runs(worker, dispatcher, metrics, parse_rate(rate))
    sweeping: list[asyncio.Task[None]] = []

    def keep_sweeping() -> None:
        # Every request calls this too, because Starlette does not run the lifespan of an app that is mounted in
        # another.
        if not sweeping or sweeping[0].done():
            sweeping[:] = [asyncio.create_task(dispatcher.keep_sweeping())]

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        keep_sweeping()
        yield
        sweeping.pop().cancel()
        await dispatcher.drain(drain_seconds)
        await worker.hub.close()

    async def identify(token: str) -> Access | None:
        try:
            caller = await runner.threads.call(authenticate, token)
        except Exception as error:
            log_dispatch("authenticate raised, so the request is refused", None, error, secrets=[token])
            return None
        return Access(caller, hide_calls, runner.settings) if isinstance(caller, Caller) else None

    # FastAPI's own documentation pages load their scripts from a CDN.
    app = FastAPI(title="toolbound", version="1", lifespan=lifespan, docs_url=None, redoc_url=None)
    app.add_middleware(
        AuthMiddleware, authenticate=identify, cookie=login, bodies=Bodies(max_body_bytes), on_request=keep_sweeping
    )
    app.add_exception_handler(ToolboundError, _explain)
    app.add_exception_handler(RequestValidationError, _explain)
    streams = Streams(runs)
    for router in (
        run_routes(runs, streams),
        listing_routes(runs),
        conversation_routes(runs),
        following_routes(runs, streams),
        chat_routes(runs, streams),
        other_routes(runs),
    ):
        app.include_router(router)
    _add_operations(app, runs)
    app.include_router(console_routes())
    return app


async def _explain(request: Request, error: Exception) -> Response:
    match error:
        case RequestValidationError() if isinstance(error.body, bytes):
            return problem(422, "Send the body as JSON, with `Content-Type: application/json`.")
        case RequestValidationError():
            return problem(422, printable(listed(((e["loc"], e["msg"]) for e in error.errors()), "request"), keep="\n"))
        case RunNotFound():
            return problem(404, "There is no such run.")
        case PermissionDenied():
            return problem(403, printable(str(error)) or "This message is not accepted.")
        case RunConflict():
            return problem(409, printable(str(error)))
        case InvalidHistory():
            return problem(422, printable(" ".join(finding.message for finding in error.findings[:5])))
    log_dispatch("a request failed", None, error)
    if isinstance(error, JournalError):
        return problem(503, "The journal cannot be used. Try again.", {"Retry-After": "1"})
    return problem(500, "The service is not set up correctly. Its log says why.")


def _add_operations(app: FastAPI, runs: Runs) -> None:
    @app.get("/health")
    async def health() -> dict[str, str]:
        """200 if the journal can be read. It needs no token."""
        await runs.store.check()
        return {"status": "ok"}

    @app.get("/metrics", include_in_schema=False)
    async def metrics(who: Who) -> Response:
        if who.caller.tenant is not None:
            return problem(403, "Metrics cover every tenant, so they need a token without a tenant. See /v1/stats.")
        runs.metrics.running.set((await runs.dispatcher.places()).taken)
        # The other figures matter most when the journal is down.
        age = math.nan
        with suppress(JournalError):
            oldest = await runs.store.oldest_notice(Selection(any_tenant=True))
            age = 0 if oldest is None else max(0, time.time() - oldest)
        runs.metrics.notice_age.set(age)
        return Response(runs.metrics.text(), media_type="text/plain; version=0.0.4")
