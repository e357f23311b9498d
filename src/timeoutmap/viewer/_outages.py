"""A watched key's outages, pieced together from the log.

Each of the key's lines says that it was down, or wasn't, at some time. A run of those that say
"down" is one outage, however many reminders and further failures it holds.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from itertools import groupby
from typing import NamedTuple

from .._core.durations import to_datetime
from .._core.masking import masked
from .._engine.stored_rule import Change, Known
from .._stores.codec import UNREADABLE
from ..watchdog import Down, Health, Recovered
from ..watchdog._stored import layout
from ._keys import MapReader
from ._log import Logged
from ._records import OutageInfo


class _Glimpse(NamedTuple):
    is_down: bool
    time: datetime
    reason: str | None = None


def find_outages(reader: MapReader, stored_key: str, own: Iterable[Logged]) -> Iterator[OutageInfo]:
    """Yield the newest first, from the key's `own` lines."""
    ended = None
    for is_down, run in groupby(_glimpses(reader, stored_key, own), lambda each: each.is_down):
        oldest_first = list(run)[::-1]
        if is_down:
            began = min(each.time for each in oldest_first)
            reason = next((masked(each.reason) for each in oldest_first if each.reason), None)
            yield OutageInfo(min(began, ended or began), ended, reason)
        else:
            ended = oldest_first[0].time


def _glimpses(reader: MapReader, stored_key: str, own: Iterable[Logged]) -> Iterator[_Glimpse]:
    """Yield the newest first."""
    # The log lacks an outage that is older than it is, or that no process has announced yet.
    for now in reader.describe([stored_key], "down"):
        if now.since:
            yield _Glimpse(True, now.since, now.reason)
    for logged in own:
        with suppress(*UNREADABLE):
            yield from _glimpses_in(Change.decode(logged.line.value), logged.time(reader.summary))


def _glimpses_in(change: Change, logged: datetime) -> Iterator[_Glimpse]:
    """Yield the state that a change left, and then its events, since one may undo another.

    An alarm may be logged long after its deadline, so `logged` serves only for want of better.
    """
    if change.head:
        watch = layout.decode(Known(change.head).state)
        yield _Glimpse(watch.shown is Health.DOWN, to_datetime(watch.since), watch.reason)
    else:  # the key was forgotten
        yield _Glimpse(False, logged)
    for item in reversed(json.loads(change.note or "[]")):
        match layout.decode_event(None, item, None)[0]:
            case Down(reason=reason):
                yield _Glimpse(True, logged, reason)
            case Recovered(previous=Health.DOWN, last_seen=datetime() as seen, down_for=down_for):
                yield _Glimpse(False, seen)
                yield _Glimpse(True, seen - down_for)
