"""The status page's routes, its JSON, and how an error becomes a response."""

import json
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import asdict
from functools import partial
from typing import Any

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
from ..viewer import EventPage, KeyPage, KeyStory, MapInfo, StoreView
from . import _pages
from ._conceal import concealed
from ._pages import Content, UrlParams, render

LOOPBACK = ("localhost", "127.0.0.1", "[::1]")

_KEYS_OF_EACH_MAP = 20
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
        Route("/api/overview", partial(_serve_json, view, lambda view, _: view.overview())),
        Route("/api/maps", partial(_serve_json, view, _api_maps)),
        Route("/api/events", partial(_serve_json, view, _api_events)),
        Route("/api/schedules", partial(_serve_json, view, _api_schedules)),
        Route("/metrics", partial(_serve_metrics, view)),
        Mount("/static", StaticFiles(packages=[("timeoutmap.web", "static")])),
    ]
    guard = Middleware(TrustedHostMiddleware, allowed_hosts=allowed_hosts, www_redirect=False)
    return Starlette(routes=routes, middleware=[guard], lifespan=lifespan)


def _serve_page(
    view: StoreView, fetch: Callable[[StoreView, UrlParams], Content], request: Request
) -> Response:
    query = UrlParams.parse(request.query_params)
    try:
        page, status = fetch(view, query.unmasked(view)), 200
    except TimeoutMapError as error:
        status = _status_of(error)
        # Only an outage makes the page stale. That something isn't there is fresh news.
        words = {"missing" if status == 404 else "problem": str(error)}
        page = Content("problem.html", words)
    html = render(page, query, request.scope.get("root_path", ""), view.label)
    return HTMLResponse(html, status, _HEADERS)


def _serve_json(
    view: StoreView, fetch: Callable[[StoreView, UrlParams], object], request: Request
) -> Response:
    try:
        data, status = fetch(view, UrlParams.parse(request.query_params).unmasked(view)), 200
    except TimeoutMapError as error:
        data, status = {"error": str(error)}, _status_of(error)
    body = json.dumps(concealed(data), default=as_json)
    return Response(body, status, _HEADERS, "application/json")


def _serve_metrics(view: StoreView, request: Request) -> Response:
    body = prometheus_client.generate_latest(StoreCollector(view))
    return Response(body, 200, _HEADERS, "text/plain; version=0.0.4")


def _status_of(error: TimeoutMapError) -> int:
    asked_badly = isinstance(error, InvalidValue) and not isinstance(error, IncompatibleStore)
    return 404 if asked_badly else 503


# The JSON is a `StoreView`'s records, as they are.


def _api_maps(view: StoreView, query: UrlParams) -> list[dict[str, Any]]:
    def entry(info: MapInfo, page: KeyPage) -> dict[str, Any]:
        return {**asdict(info), "page": page, "events": view.events(info.name)}

    if query.map:
        page = view.keys(query.map, query.q, query.position, status=query.status)
        return [entry(query.find_map(view), page)]
    # Each kind has statuses of its own, so a status also picks out the maps that have it.
    return [
        entry(info, view.keys(info.name, query.q, limit=_KEYS_OF_EACH_MAP, status=query.status))
        for info in view.maps()
        if query.status in ("", *info.counts)
    ]


def _api_events(view: StoreView, query: UrlParams) -> EventPage | KeyStory:
    if not query.map:
        raise InvalidValue("name a map, as in /api/events?map=devices")
    if query.key is not None:
        return query.find_story(view)
    return view.log(query.map, query.q, query.position, event=query.event_filter)


def _api_schedules(view: StoreView, query: UrlParams) -> list[dict[str, Any]]:
    if query.job:
        found = [query.find_job(view)]
    else:
        pages = query.find_jobs(view, sys.maxsize)
        found = [(name, job) for name, page in pages.items() for job in page.jobs]
    return [{"set": name, **asdict(job)} for name, job in found]
