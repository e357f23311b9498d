"""The status page's routes, and how an error becomes a response."""

import json
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial

import prometheus_client
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from .._core.errors import IncompatibleStore, InvalidValue, TimeoutMapError
from .._display import as_json
from .._stores import StoreAddress
from ..metrics import StoreCollector
from ..viewer import StoreView
from . import _api, _pages
from ._html import Page, render
from ._query import Query

LOOPBACK = ("localhost", "127.0.0.1", "[::1]")

_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def create_app(store: StoreAddress, *, allowed_hosts: Sequence[str] = LOOPBACK) -> Starlette:
    """Return the page as an ASGI app, to serve or to mount. It has no login of its own.

    It answers only requests whose `Host` is one of `allowed_hosts`, so that no other site can read
    it through a visitor's browser. `["*"]` allows any. The store needn't exist or be up yet.
    """
    view = StoreView(store)

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        with view:
            yield

    routes = [
        Route("/", partial(_serve_page, view, _pages.home)),
        Route("/schedules", partial(_serve_page, view, _pages.schedules)),
        Route("/api/overview", partial(_serve_json, view, _api.overview)),
        Route("/api/maps", partial(_serve_json, view, _api.maps)),
        Route("/api/events", partial(_serve_json, view, _api.events)),
        Route("/api/schedules", partial(_serve_json, view, _api.schedules)),
        Route("/metrics", partial(_serve_metrics, view)),
        Mount("/static", StaticFiles(packages=[("timeoutmap.web", "static")])),
    ]
    guard = Middleware(TrustedHostMiddleware, allowed_hosts=allowed_hosts, www_redirect=False)
    return Starlette(routes=routes, middleware=[guard], lifespan=lifespan)


def _serve_page(
    view: StoreView, fetch: Callable[[StoreView, Query], Page], request: Request
) -> Response:
    query = Query.parse(request.query_params)
    try:
        page, status = fetch(view, query), 200
    except TimeoutMapError as error:
        status = _status_of(error)
        heading = "Not found." if status == 404 else "The store is down or unavailable."
        page = Page("problem.html", {"heading": heading, "problem": f"{heading} {error}"})
    html = render(page, query, request.scope.get("root_path", ""), view.label)
    return HTMLResponse(html, status, _HEADERS)


def _serve_json(
    view: StoreView, fetch: Callable[[StoreView, Query], object], request: Request
) -> Response:
    try:
        data, status = fetch(view, Query.parse(request.query_params)), 200
    except TimeoutMapError as error:
        data, status = {"error": str(error)}, _status_of(error)
    return Response(json.dumps(data, default=as_json), status, _HEADERS, "application/json")


def _serve_metrics(view: StoreView, request: Request) -> Response:
    body = prometheus_client.generate_latest(StoreCollector(view))
    return Response(body, 200, _HEADERS, "text/plain; version=0.0.4")


def _status_of(error: TimeoutMapError) -> int:
    asked_badly = isinstance(error, InvalidValue) and not isinstance(error, IncompatibleStore)
    return 404 if asked_badly else 503
