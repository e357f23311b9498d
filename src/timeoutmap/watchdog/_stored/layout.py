"""How a watch is stored, and how its events are logged.

A key has a head and one part. The head holds what changes seldom, and begins with the part's name.
The part has the key's next timer as its deadline, and holds what a heartbeat changes, so a
heartbeat without news is never logged. While a heartbeat need only put that deadline off, the part
is named after the span by which it does. A writer whose copy is out of date then refreshes a row
that isn't there, and so learns that it has to run the rule.

The feed is stored in the same way. Its head also has all that the keys share.
"""

import json
import re
from dataclasses import MISSING, dataclass, field, fields
from datetime import UTC, timedelta
from operator import attrgetter
from typing import Any

from ..._core.durations import MICROSECOND_NS, MILLISECOND_NS, timestamp, to_datetime
from ..._runner.stored.protocols import SEPARATOR, NewPart
from ..._sharing.steps import milliseconds
from ..._stores.codec import UNREADABLE, dumps
from ..._stores.protocols import FAR, Row, StoreTime
from ...schedule._timetable import Timetable
from ...schedule._walltime import zone_from_json, zone_to_json
from .._events import Down, FeedLost, FeedRestored, Health, Late, Recovered
from .._gaps import Gaps
from .._settings import Options, Settings, Slots, shared_settings
from .._state import LONG_AGO, PLAIN, Feed, Watch

FEED_KEY = "null"

_TIMER = "t"
_TOLD = re.compile(r'"told":(\d+)')
_IN_HEAD = "began since health reason failed snoozed alarmed reminder is_held".split()  # noqa: SIM905
_DEFAULTS = {each.name: each.default for each in fields(Watch) if each.default is not MISSING}
_EVENTS: dict[str, Any] = {
    kind.__name__: kind for kind in (Late, Down, Recovered, FeedLost, FeedRestored)
}
_fields_of_gaps = attrgetter(*(each.name for each in fields(Gaps)))
_MICROSECOND = timedelta(microseconds=1)


@dataclass
class Common:
    """What the feed's head has beside the feed's watch."""

    options: Options
    declared_us: int  # the stamp of the options
    feed: Feed
    groups: list[str] = field(default_factory=list)  # those of `on_alarm`, in the order they came


class StoreTimes:
    """The store's time as the rule wants it, in nanoseconds."""

    def __init__(self, time: StoreTime) -> None:
        fraction = time.clock_us % 1000 * MICROSECOND_NS
        self.now, self.wall_now = (ms * MILLISECOND_NS + fraction for ms in (time.now, time.wall))
        pauses = [[ms * MILLISECOND_NS for ms in pause] for pause in time.forgiven]
        self._time = StoreTime(self.now, self.wall_now, time.clock_us, pauses)
        self.paused_at = self.moment(pauses[-1][0], self.now) if pauses else LONG_AGO

    def wall(self, moment: int) -> int:
        wall = self.wall_now - (self.now - moment)
        for start, end in reversed(self._time.forgiven):
            if wall < end:
                wall -= end - start
        return wall

    def moment(self, wall: int, now: int) -> int:
        return min(self.now - self._time.since(wall), now)

    def when(self, made_us: int) -> tuple[int, int]:
        """Return a stamp's moment and its wall time."""
        wall = self.wall_now - (self._time.clock_us - made_us) * MICROSECOND_NS
        return self.moment(wall, self.now), wall


def part_name(head: str) -> str:
    """Return the name of the part that belongs to a stored head."""
    name = head.partition(" ")[2].partition(" ")[0]
    return name if name.isdecimal() else _TIMER


def span_ms(name: str) -> int:
    """Return by how much a heartbeat puts off a part's deadline, or zero if that isn't enough."""
    return 0 if name == _TIMER else int(name)


def encode(watch: Watch, span: int, extras: dict[str, Any]) -> tuple[str, str, NewPart]:
    """Return a key's state, its part's name, and the part. `span` is that of its first timer."""
    data = {n: value for n in _IN_HEAD if (value := getattr(watch, n)) != _DEFAULTS.get(n)}
    if watch.health in (Health.LATE, Health.DOWN):
        data["seen"] = watch.seen  # for the event that stands
    if any(watch.settings):
        timeout, late_after, slots = watch.settings
        schedule = slots and [slots.timetable.to_json(), zone_to_json(slots.zone)]
        data["settings"] = timeout, late_after, schedule
    name = str(milliseconds(span)) if watch.heartbeat_kind == PLAIN else _TIMER
    value = heartbeats_of(watch)
    deadline, seen = min(watch.due // MILLISECOND_NS, FAR), (watch.seen or 0) // MILLISECOND_NS
    return f"{name} {dumps(data | extras)}", name, NewPart(value, deadline, seen, is_logged=False)


def decode(state: str) -> tuple[Watch, dict[str, Any]]:
    """Return a watch, and the extras. Until `add_part`, it lacks what the heartbeats have said."""
    data = json.loads(state.partition(" ")[2])
    watch = Watch(heard=0, **{n: data.pop(n) for n in (*_IN_HEAD, "seen") if n in data})
    watch.health = Health(watch.health)
    if "settings" in data:
        watch.settings = _as_settings(*data.pop("settings"))
    return watch, data


def add_part(watch: Watch, row: Row | None, now: int) -> bool:
    """Complete a watch, and return whether its part was sound. Without one, it counts from now."""
    try:
        heard, seen, gaps = json.loads(row.value if row else "")
        watch.heard, watch.seen, watch.gaps = int(heard), seen and int(seen), gaps and Gaps(*gaps)
        is_sound = True
    except UNREADABLE:
        watch.heard, is_sound = now, False
    span = span_ms(row.key.rpartition(SEPARATOR)[2]) if row else 0
    if row and span and row.seen != (watch.seen or 0) // MILLISECOND_NS:  # it was refreshed
        watch.heard, watch.seen = (row.deadline - span) * MILLISECOND_NS, row.seen * MILLISECOND_NS
    return is_sound


def heartbeats_of(watch: Watch) -> str:
    """Return the value of a watch's part."""
    return dumps([watch.heard, watch.seen, watch.gaps and _fields_of_gaps(watch.gaps)])


def is_held(head: str) -> bool:
    """Return whether a key's alarm waits for the feed."""
    # Searching the text spares decoding nearly all heads. A quote in a reason is escaped.
    return '"is_held":true' in head


def groups_told(head: str) -> int | None:
    """Return how many groups know that a key is down, or `None` if it isn't."""
    found = _TOLD.search(head)
    return int(found[1]) if found else None


def _as_settings(timeout: int, late_after: int, schedule: list[Any] | None) -> Settings:
    slots = schedule and Slots(Timetable.from_json(schedule[0]), zone_from_json(schedule[1]) or UTC)
    return shared_settings(timeout, late_after, slots or None)


def extras_of(common: Common) -> dict[str, Any]:
    return {
        "options": common.options,
        "declared": common.declared_us,
        "outages": common.feed.outages,
        "groups": common.groups,
    }


def decode_common(state: str) -> Common | None:
    """Return `None` if it is missing or unreadable, since that mustn't cost the other keys."""
    try:
        watch, extras = decode(state)
        feed = Feed(watch, [(lost, restored) for lost, restored in extras["outages"]])
        return Common(Options(*extras["options"]), extras["declared"], feed, extras["groups"])
    except UNREADABLE:
        return None


def encode_event(event: Any, group: str | None = None) -> dict[str, Any]:
    """With a `group`, the event is for that alone."""
    data = {each.name: getattr(event, each.name) for each in fields(event) if each.kw_only}
    if event.last_seen:
        data["last_seen"] = timestamp("last_seen", event.last_seen)
    if "silent_for" in data:
        data["silent_for"] //= _MICROSECOND
    return data | {"event": type(event).__name__, "group": group}


def decode_event(key: Any, data: dict[str, Any]) -> tuple[Any, str | None]:
    kind, group = _EVENTS[data.pop("event")], data.pop("group")
    if data["last_seen"] is not None:
        data["last_seen"] = to_datetime(data["last_seen"])
    if "silent_for" in data:
        data["silent_for"] *= _MICROSECOND
    if "previous" in data:
        data["previous"] = Health(data["previous"])
    return kind(key, **data), group
