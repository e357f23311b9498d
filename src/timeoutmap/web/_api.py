"""The JSON: a `StoreView`'s records, as they are."""

import sys
from dataclasses import asdict
from typing import Any

from .._core.errors import InvalidValue
from ..viewer import EventPage, KeyPage, MapInfo, Overview, StoreView
from ._query import Query

_KEYS_OF_EACH_MAP = 20


def overview(view: StoreView, query: Query) -> Overview:
    return view.overview()


def maps(view: StoreView, query: Query) -> list[dict[str, Any]]:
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


def events(view: StoreView, query: Query) -> EventPage:
    if not query.map:
        raise InvalidValue("name a map, as in /api/events?map=devices")
    return view.log(query.map, query.q, query.position, event=query.event_filter)


def schedules(view: StoreView, query: Query) -> list[dict[str, Any]]:
    if query.job:
        found = [query.find_job(view)]
    else:
        pages = query.find_jobs(view, sys.maxsize)
        found = [(name, job) for name, page in pages.items() for job in page.jobs]
    return [{"set": name, **asdict(job)} for name, job in found]
