"""A read-only status page for a store, and a watchdog's ping server. This needs the extra `web`."""

import json
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import asdict
from typing import Any

from .._core.errors import IncompatibleStore, InvalidValue, TimeoutMapError
from .._core.extras import needs_extra
from .._display import as_json, job_data, printable, relative, roughly, states
from .._stores import StoreAddress
from ..schedule import Job
from ..viewer import StoreView
from ._ping import create_ping_app

with needs_extra("web"):
    import jinja2
    import prometheus_client
    from prometheus_client.core import GaugeMetricFamily, Metric
    from prometheus_client.registry import Collector
    from starlette.applications import Starlette
    from starlette.middleware import Middleware
    from starlette.middleware.trustedhost import TrustedHostMiddleware
    from starlette.requests import Request
    from starlette.responses import HTMLResponse, Response
    from starlette.routing import Mount, Route
    from starlette.staticfiles import StaticFiles

    from ..metrics import StatsCollector

__all__ = ["LOOPBACK", "create_app", "create_ping_app"]

LOOPBACK = ("localhost", "127.0.0.1", "[::1]")

_JOBS_SHOWN = 500
_MAPS_OPENED = 10
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__name__), autoescape=True, undefined=jinja2.StrictUndefined
)
_templates.filters.update(printable=printable, relative=relative, roughly=roughly, states=states)

Fetch = Callable[[StoreView, Request], Any]


def create_app(store: StoreAddress, *, allowed_hosts: Sequence[str] = LOOPBACK) -> Starlette:
    """Return the page as an ASGI app, to serve or to mount. It has no login of its own.

    It answers only requests whose `Host` is one of `allowed_hosts`, so that no other site can read
    it through a visitor's browser. `["*"]` allows any.
    """
    view = StoreView(store)

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        with view:
            yield

    def page(template: str, fetch: Fetch) -> Callable[[Request], Response]:
        def endpoint(request: Request) -> Response:
            data, problem, status = _try(fetch, view, request)
            context = {"root": request.scope.get("root_path", ""), "query": request.query_params}
            html = _templates.get_template(template).render(
                context,
                store=view.label,
                data=data,
                problem=problem,
                status=status,
                most=_JOBS_SHOWN,
            )
            return HTMLResponse(html, status, _HEADERS)

        return endpoint

    def api(fetch: Fetch) -> Callable[[Request], Response]:
        def endpoint(request: Request) -> Response:
            data, problem, status = _try(fetch, view, request)
            body = json.dumps({"error": problem} if problem else data, default=as_json)
            return Response(body, status, _HEADERS, "application/json")

        return endpoint

    def metrics(request: Request) -> Response:
        body = prometheus_client.generate_latest(_StoreCollector(view))
        return Response(body, 200, _HEADERS, "text/plain; version=0.0.4")

    routes = [
        Route("/", page("maps.html", _maps)),
        Route("/schedules", page("schedules.html", _jobs)),
        Route("/api/maps", api(_maps)),
        Route("/api/schedules", api(_jobs_as_data)),
        Route("/metrics", metrics),
        Mount("/static", StaticFiles(packages=[(__name__, "static")])),
    ]
    guard = Middleware(TrustedHostMiddleware, allowed_hosts=allowed_hosts, www_redirect=False)
    return Starlette(routes=routes, middleware=[guard], lifespan=lifespan)


def _try(fetch: Fetch, view: StoreView, request: Request) -> tuple[Any, str, int]:
    try:
        return fetch(view, request), "", 200
    except TimeoutMapError as error:
        asked_badly = isinstance(error, InvalidValue) and not isinstance(error, IncompatibleStore)
        return [], str(error), 404 if asked_badly else 503


def _maps(view: StoreView, request: Request) -> list[dict[str, Any]]:
    query, found = request.query_params, []
    only = query.get("map")
    for number, name in enumerate([only] if only else view.map_names()):
        page = None
        if only:
            page = view.keys(name, query.get("q", ""), query.get("position", ""))
        if info := view.map(name):
            if opened := number < _MAPS_OPENED:
                page = page or view.keys(name, query.get("q", ""), limit=20)
            found.append(
                {**asdict(info), "page": page, "events": view.events(name) if opened else []}
            )
    return found


def _jobs(
    view: StoreView, request: Request, most: int | None = _JOBS_SHOWN
) -> list[tuple[str, list[Job]]]:
    search = request.query_params.get("q", "")
    return [(name, view.jobs(name, search, most)) for name in view.job_sets()]


def _jobs_as_data(view: StoreView, request: Request) -> list[dict[str, Any]]:
    return [
        {"set": name, **job_data(job)} for name, jobs in _jobs(view, request, None) for job in jobs
    ]


class _StoreCollector(Collector):
    def __init__(self, view: StoreView) -> None:
        self._view = view

    def collect(self) -> Iterator[Metric]:
        try:
            maps = self._view.maps()
            sets = {name: self._view.jobs(name) for name in self._view.job_sets()}
        except TimeoutMapError:
            maps, sets, up = [], {}, 0
        else:
            up = 1
        yield GaugeMetricFamily("timeoutmap_store_up", "Whether the store answered", up)
        yield from StatsCollector({each.name: each for each in maps}).collect()
        jobs = GaugeMetricFamily("timeoutmap_jobs", "Stored jobs", labels=["name", "state"])
        for name, members in sets.items():
            for state, count in Counter(each for job in members for each in states(job)).items():
                jobs.add_metric([name, state.partition(",")[0]], count)
        yield jobs
