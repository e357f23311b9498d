"""What each page asks of the `StoreView`. The templates only lay it out."""

from dataclasses import dataclass

from ..viewer import EventInfo, KeyInfo, MapInfo, StoreView
from ._html import Page
from ._query import Query

_FULL = 50
_PREVIEW = 10


@dataclass(frozen=True, slots=True)
class Listing:
    """Some of a map's keys that have a `status`, or some of its events of the kind `event`."""

    rows: list[KeyInfo] | list[EventInfo]
    next: str
    status: str = ""
    event: str = ""


def home(view: StoreView, query: Query) -> Page:
    if query.map:
        return _map(view, query)
    if query.q.strip():
        return _search(view, query)
    return Page("overview.html", {"overview": view.overview()})


def schedules(view: StoreView, query: Query) -> Page:
    if query.job:
        name, job = query.find_job(view)
        return Page("job.html", {"name": name, "job": job})
    return Page("schedules.html", {"pages": query.find_jobs(view, _FULL)})


def _map(view: StoreView, query: Query) -> Page:
    info, aside = query.find_map(view), []
    listing = _events(view, info, query, _FULL) if query.event else _keys(view, info, query, _FULL)
    if not (query.event or query.status or query.position):
        latest = Query(q=query.q, event="all")
        aside = _silent_keys(view, info, query.q) or [_events(view, info, latest, _PREVIEW)]
    trouble = view.trouble(info.name)
    return Page("map.html", {"info": info, "trouble": trouble, "listing": listing, "aside": aside})


def _search(view: StoreView, query: Query) -> Page:
    """Look in every map and every set of jobs, and leave out those that surely have no match."""
    search, maps, found = Query(q=query.q), view.maps(), []
    for info in maps:
        listings = [_keys(view, info, search, _PREVIEW), *_silent_keys(view, info, query.q)]
        if listings := [each for each in listings if each.rows or each.next]:
            found.append((info, listings))
    pages = search.find_jobs(view, _PREVIEW)
    return Page("search.html", {"found": found, "pages": pages, "maps_searched": len(maps)})


def _silent_keys(view: StoreView, info: MapInfo, search: str) -> list[Listing]:
    """Return a plain map's overdue and timed-out keys. Other kinds have these in one list."""
    if info.kind != "map":
        return []
    listings = [_events(view, info, Query(q=search, event="timeout"), _PREVIEW)]
    # Even a map that is polled has overdue keys for a moment, and that list would flicker.
    if info.overdue_since:
        listings.insert(0, _keys(view, info, Query(q=search, status="overdue"), _PREVIEW))
    return listings


def _keys(view: StoreView, info: MapInfo, query: Query, limit: int) -> Listing:
    page = view.keys(info.name, query.q, query.position, limit, status=query.status)
    return Listing(page.keys, page.next, status=query.status)


def _events(view: StoreView, info: MapInfo, query: Query, limit: int) -> Listing:
    page = view.log(info.name, query.q, query.position, limit, event=query.event_filter)
    return Listing(page.events, page.next, event=query.event)
