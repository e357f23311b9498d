"""What each page asks of the `StoreView`, and the filters with which the templates lay it out."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple, Self
from urllib.parse import urlencode

import jinja2

from .._core.errors import InvalidType, InvalidValue, brief
from .._display import exactly, key_text, last_line, printable, relative, roughly
from ..viewer import EventInfo, JobInfo, JobPage, KeyInfo, KeyStory, MapInfo, StoreView
from ..viewer._keys import readings_of
from ..viewer._records import JOB_STATES
from ..viewer._view import check_job_set, no_such_map, still_gone
from ._conceal import concealed, real_position, revealed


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
    key: str | None = None  # since a key may be empty
    literal: str = ""  # if given, `key` is as Python writes it, which tells 7 from "7"

    @classmethod
    def parse(cls, params: Mapping[str, str]) -> Self:
        return cls(**{each.name: params[each.name] for each in fields(cls) if each.name in params})

    def unmasked(self, view: StoreView) -> Self:
        """Return what the parameters stand for, since a link holds no password."""
        name = revealed(self.set, view.job_sets)
        matches = partial(view.job_page, name or "default", self.job)
        return replace(
            self,
            position=real_position(self.position),
            map=revealed(self.map, view.map_names),
            set=name,
            job=revealed(self.job, lambda: [job.id for job in matches().jobs]),
        )

    @property
    def event_filter(self) -> str:
        """In a URL, "all" asks for the whole log, since no `event` asks for the keys."""
        return "" if self.event == "all" else self.event

    def find_map(self, view: StoreView) -> MapInfo:
        if info := view.map(self.map):
            return info
        raise no_such_map(view, self.map)

    def find_story(self, view: StoreView, limit: int = 50) -> KeyStory:
        """`key=7` means the string if the map knows of that, and otherwise the integer."""
        readings = readings_of(self.key or "")
        for key in readings[-1:] if self.literal else readings:
            with suppress(InvalidType):  # no key can hold a float, say
                meant = revealed(key, partial(_keys_shown_as, view, self.map, key_text(key)))
                story = view.story(self.map, meant, self.position, limit)
                if story.state or story.events or story.outages:
                    return story
        raise InvalidValue(f"{brief(self.map)} has no key {brief(self.key)}, nor an event of it")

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


def _keys_shown_as(view: StoreView, name: str, text: str) -> list[object]:
    """A search finds a key by its masked form. One that has left is still in the log."""
    present = [each.key for each in view.keys(name, text).keys]
    return present + [each.key for each in view.log(name, text).events]


_FULL = 50
_OWN_EVENTS = 200
_PREVIEW = 10
_MOST_FOLDED = 1000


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
    if query.map and query.key is not None:
        story = query.find_story(view, _OWN_EVENTS)
        return Content("key.html", {"info": query.find_map(view), "story": story})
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
    read = partial(view.log, info.name, query.q, query.position, event=query.event_filter)
    page = read(limit)
    rows = page.events
    if query.event == "timeout" and not query.position:
        # Keys that drop out and return would bury those that are still gone.
        if len({each.key for each in rows if not each.back}) < len(rows):
            gone = still_gone(view, info.name, query.q, limit)
            rows = gone + [each for each in rows if each not in gone]
    elif any(each.reminder for each in rows):
        # Reminders take up no rows, so read on until the rows are enough, or the alarms are found.
        while page.next and len(_folded(page.events)) < limit and len(page.events) < _MOST_FOLDED:
            page = read(2 * max(len(page.events), limit))
        rows = page.events
    return Excerpt(rows, page.next, event=query.event)


def _folded(events: list[EventInfo]) -> list[tuple[EventInfo, int]]:
    """Return a row for each event but the reminders, with the number of reminders that it had.

    If their alarm isn't among the events, the oldest reminder stands in for it.
    """
    rows: list[tuple[EventInfo, int]] = []
    alarms: dict[object, int] = {}  # the row of each key's latest event, if that is an alarm
    for each in reversed(events):
        if each.reminder and each.key in alarms:
            rows[alarms[each.key]] = rows[alarms[each.key]][0], each.reminder
        else:
            alarms.pop(each.key, None)
            if each.event in ("down", "feed_lost"):
                alarms[each.key] = len(rows)
            rows.append((each, each.reminder))
    return rows[::-1]


def render(page: Content, query: UrlParams, root: str, store_label: str) -> str:
    context = {"root": root, "store": store_label, "now": datetime.now(UTC)}
    data = concealed({"query": query, **page.data})
    return _templates.get_template(page.template).render(context | data)


@jinja2.pass_context
def _url(context: jinja2.runtime.Context, path: str, **params: str) -> str:
    """Return a link that holds under the path at which the page is mounted or proxied."""
    query = urlencode({name: text for name, text in params.items() if text})
    return f"{context['root']}{path}{'?' if query else ''}{query}"


@jinja2.pass_context
def _key_url(context: jinja2.runtime.Context, name: str, key: object, position: str = "") -> str:
    if isinstance(key, str) and key and key.isprintable():
        return _url(context, "/", map=name, key=key, position=position)
    return _url(context, "/", map=name, key=repr(key), literal="1", position=position)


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
_templates.globals.update(url=_url, key_url=_key_url, job_states=JOB_STATES)
_templates.filters.update(
    age=_age,
    counted=_counted,
    duration=_duration,
    exactly=exactly,
    folded=_folded,
    key_text=key_text,
    last_line=last_line,
    number="{:,}".format,
    printable=printable,
    relative=relative,
    repr=repr,
    roughly=roughly,
)
