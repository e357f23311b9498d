"""What each page asks of the `StoreView`, and the filters with which the templates lay it out."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from typing import Any, NamedTuple, Self
from urllib.parse import urlencode

import jinja2

from .._core.errors import InvalidValue, brief
from .._display import key_text, printable, relative, roughly
from ..viewer import EventInfo, JobInfo, JobPage, KeyInfo, MapInfo, StoreView
from ..viewer._records import JOB_STATES
from ..viewer._view import check_job_set, no_such_map


@dataclass(frozen=True, slots=True)
class UrlParams:
    """The parameters of a URL, for the page and the JSON alike. One that isn't given is empty."""

    q: str = ""
    position: str = ""
    map: str = ""
    status: str = ""
    event: str = ""
    set: str = ""
    state: str = ""
    job: str = ""

    @classmethod
    def parse(cls, params: Mapping[str, str]) -> Self:
        return cls(*(params.get(each.name, "") for each in fields(cls)))

    @property
    def event_filter(self) -> str:
        """In a URL, "all" asks for the whole log, since no `event` asks for the keys."""
        return "" if self.event == "all" else self.event

    def find_map(self, view: StoreView) -> MapInfo:
        if info := view.map(self.map):
            return info
        raise no_such_map(view, self.map)

    def find_job(self, view: StoreView) -> tuple[str, JobInfo]:
        """Return the name of the set, and the job."""
        name = self.set or "default"
        if job := view.job(name, self.job):
            return name, job
        raise InvalidValue(f"there is no job {brief(self.job)} in the set {brief(name)}")

    def find_jobs(self, view: StoreView, limit: int) -> dict[str, JobPage]:
        """Return a page of the set that is named, or else the first page of each set."""
        if self.set:
            check_job_set(view, self.set)
        names, position = ([self.set], self.position) if self.set else (view.job_sets(), "")
        return {
            name: view.job_page(name, self.q, position, limit, state=self.state) for name in names
        }


_FULL = 50
_PREVIEW = 10


class Content(NamedTuple):
    template: str
    data: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Excerpt:
    """Some of a map's keys that have a `status`, or some of its events of the kind `event`."""

    rows: list[KeyInfo] | list[EventInfo]
    next: str
    status: str = ""
    event: str = ""


def home(view: StoreView, query: UrlParams) -> Content:
    if query.map:
        return _map(view, query)
    if query.q.strip():
        return _search(view, query)
    return Content("overview.html", {"overview": view.overview()})


def schedules(view: StoreView, query: UrlParams) -> Content:
    if query.job:
        name, job = query.find_job(view)
        return Content("job.html", {"name": name, "job": job})
    return Content("schedules.html", {"pages": query.find_jobs(view, _FULL)})


def _map(view: StoreView, query: UrlParams) -> Content:
    info, aside = query.find_map(view), []
    listing = _events(view, info, query, _FULL) if query.event else _keys(view, info, query, _FULL)
    if not (query.event or query.status or query.position):
        latest = UrlParams(q=query.q, event="all")
        aside = _silent_keys(view, info, query.q) or [_events(view, info, latest, _PREVIEW)]
    trouble = view.trouble(info.name)
    return Content(
        "map.html", {"info": info, "trouble": trouble, "listing": listing, "aside": aside}
    )


def _search(view: StoreView, query: UrlParams) -> Content:
    """Look in every map and every set of jobs, and leave out those that surely have no match."""
    search, maps, found = UrlParams(q=query.q), view.maps(), []
    for info in maps:
        listings = [_keys(view, info, search, _PREVIEW), *_silent_keys(view, info, query.q)]
        if listings := [each for each in listings if each.rows or each.next]:
            found.append((info, listings))
    pages = search.find_jobs(view, _PREVIEW)
    return Content("search.html", {"found": found, "pages": pages, "maps_searched": len(maps)})


def _silent_keys(view: StoreView, info: MapInfo, search: str) -> list[Excerpt]:
    """Return a plain map's overdue and timed-out keys. Other kinds have these in one list."""
    if info.kind != "map":
        return []
    listings = [_events(view, info, UrlParams(q=search, event="timeout"), _PREVIEW)]
    # Even a map that is polled has overdue keys for a moment, and that list would flicker.
    if info.overdue_since:
        listings.insert(0, _keys(view, info, UrlParams(q=search, status="overdue"), _PREVIEW))
    return listings


def _keys(view: StoreView, info: MapInfo, query: UrlParams, limit: int) -> Excerpt:
    page = view.keys(info.name, query.q, query.position, limit, status=query.status)
    return Excerpt(page.keys, page.next, status=query.status)


def _events(view: StoreView, info: MapInfo, query: UrlParams, limit: int) -> Excerpt:
    page = view.log(info.name, query.q, query.position, limit, event=query.event_filter)
    return Excerpt(page.events, page.next, event=query.event)


def render(page: Content, query: UrlParams, root: str, store_label: str) -> str:
    context = {"query": query, "root": root, "store": store_label, "now": datetime.now(UTC)}
    return _templates.get_template(page.template).render(context, **page.data)


@jinja2.pass_context
def _url(context: jinja2.runtime.Context, path: str, **params: str) -> str:
    """Return a link that holds under the path at which the page is mounted or proxied."""
    query = urlencode({name: text for name, text in params.items() if text})
    return f"{context['root']}{path}{'?' if query else ''}{query}"


def _age(moment: datetime) -> str:
    return roughly(max((datetime.now(UTC) - moment).total_seconds(), 0))


def _duration(seconds: float) -> str:
    """Many runs take less than the tenth of a second that `roughly` can show."""
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else roughly(seconds)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("timeoutmap.web"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals.update(url=_url, job_states=JOB_STATES)
_templates.filters.update(
    age=_age,
    counted=_counted,
    duration=_duration,
    key_text=key_text,
    number="{:,}".format,
    printable=printable,
    relative=relative,
    repr=repr,
    roughly=roughly,
)
