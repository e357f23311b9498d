"""How a watch is stored, and how its events are logged.

A key has a head and one part. The head holds what changes seldom. The part holds what a heartbeat
changes, and has the key's next timer as its deadline, so a heartbeat without news is never logged.
While a heartbeat need only put that deadline off, the part has a span of its own. Otherwise a
refresh misses it, and the writer learns that it has to run the rule.

The feed is stored in the same way. Its head also has all that the keys share.
"""

import hashlib
import json
import struct
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import MISSING, dataclass, fields
from datetime import UTC, datetime, timedelta
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

from ..._core.durations import MICROSECOND_NS, MILLISECOND_NS, timestamp, to_datetime
from ..._engine.stored_rule import SEPARATOR, Known, NewPart
from ..._stores.codec import UNREADABLE, dumps
from ..._stores.protocols import FAR, Row, StoreTime
from ...schedule._calendar.timetable import Timetable
from ...schedule._calendar.walltime import zone_from_json, zone_to_json
from ...shared._steps import milliseconds
from .._board import event_of
from .._events import Down, FeedLost, FeedRestored, Health, Late, Recovered
from .._learning import Gaps
from .._rules import FEED
from .._settings import Options, Settings, Slots, shared_settings
from .._state import CAREFUL, LONG_AGO, PLAIN, FeedWatch, Instant, Watch

FEED_KEY, PART = "null", "t"
OF_PART = SEPARATOR + PART
HELD = ":"  # only the basis of a key whose alarm is held has this

_IN_HEAD = (
    *("began", "since", "health", "reason", "failed", "alarmed", "reminder"),
    *("snoozed", "snoozed_until", "snoozed_from", "starts", "rescheduled", "may_be_early"),
)
_DEFAULTS = {each.name: each.default for each in fields(Watch) if each.default is not MISSING}
_EVENTS: dict[str, Any] = {
    kind.__name__: kind for kind in (Late, Down, Recovered, FeedLost, FeedRestored)
}
_DETAILS = {
    kind: [each.name for each in fields(kind) if each.name not in ("key", "id")]
    for kind in _EVENTS.values()
}
# Writing floats out in digits would cost more than learning does. Format 2 has only the first six
# fields, and zeros are right for the others.
_GAPS = struct.Struct("<Bddddqdddddd")
_fields_of_gaps = attrgetter(*(each.name for each in fields(Gaps)))
_MICROSECOND = timedelta(microseconds=1)
_DECODERS: dict[str, Callable[[Any], Any]] = {
    "last_seen": to_datetime,
    "started": to_datetime,
    "silent_for": _MICROSECOND.__mul__,
    "down_for": _MICROSECOND.__mul__,
    "previous": Health,
}


class HeadText(NamedTuple):
    """The rule's text in a head. The first words spare most readers the decoding of the rest."""

    heartbeat_kind: str
    tag: str  # the health by which the store lists the key. The feed has none.
    basis: str  # what of the feed's head it was decided on
    data: str

    @classmethod
    def split(cls, text: str) -> "HeadText":
        return cls(*text.split(" ", 3))


@dataclass
class Common:
    """What the feed's head has beside the feed's watch."""

    options: Options
    declared_us: list[int]  # each option's stamp, or zero if no one has given it
    feed: FeedWatch

    @classmethod
    def undeclared(cls, options: Options, feed: FeedWatch) -> "Common":
        return cls(options, [0] * len(options), feed)

    def basis_of(self, watch: Watch) -> str:
        """Return what a key's state rests on: the options, and whatever may hold its alarm."""
        return self._held_basis if watch.is_held else self._digest

    @property
    def current_bases(self) -> set[str]:
        """A key that has any other basis is behind, and any process that sees so runs the rule."""
        return {self._digest, self._held_basis}

    @cached_property
    def _held_basis(self) -> str:
        """It changes when the feed comes back, and with each snooze of all keys."""
        holds = self.feed.restored_at, self.feed.watch.snoozed
        return f"{self._digest}{HELD}{zlib.crc32(dumps(holds).encode()):x}"

    @cached_property
    def _digest(self) -> str:
        """`pauses`, which comes last, changes no key's state."""
        return f"{zlib.crc32(dumps(self.options[:-1]).encode()):x}"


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

    def stamp(self, wall_ms: int) -> int:
        return self._time.clock_us - (self.wall_now - wall_ms * MILLISECOND_NS) // MICROSECOND_NS


def encode(watch: Watch, tag: str, basis: str, **extras: Any) -> str:
    """Return the state for a watch's head."""
    data = {n: value for n in _IN_HEAD if (value := getattr(watch, n)) != _DEFAULTS.get(n)}
    if watch.health in (Health.LATE, Health.DOWN) or watch.settings.slots:
        data["seen"] = watch.seen  # so that a copy knows the event that stands, and the slot
    if any(watch.settings):
        timeout, late_after, slots, max_duration = watch.settings
        schedule = slots and [slots.timetable.to_json(), zone_to_json(slots.zone)]
        data["settings"] = timeout, late_after, schedule, max_duration
    kind = PLAIN if watch.heartbeat_kind == PLAIN else CAREFUL  # a store can't learn by itself
    return f"{kind} {tag} {basis} {dumps(data | extras)}"


def decode(state: str) -> Watch:
    """Return a watch. Until `add_part`, it lacks what the heartbeats have said."""
    return _as_watch(json.loads(HeadText.split(state).data))


def _as_watch(data: dict[str, Any]) -> Watch:
    watch = Watch(heard=0, **{n: data[n] for n in (*_IN_HEAD, "seen") if n in data})
    watch.health = Health(watch.health)
    watch.starts = tuple(Instant(*start) for start in watch.starts)
    if "settings" in data:
        watch.settings = _as_settings(*data["settings"])
    return watch


def encode_part(watch: Watch, span: int, old: Row | None) -> NewPart:
    """Return what is to replace the part `old`. `span` is that of the key's first timer."""
    span_ms = milliseconds(span) if watch.heartbeat_kind == PLAIN else 0
    gaps = _GAPS.pack(*_fields_of_gaps(watch.gaps)).hex() if watch.gaps else ""
    value = f"{span_ms},{watch.heard},{'' if watch.seen is None else watch.seen},{gaps}"
    deadline = min(milliseconds(watch.due), FAR)
    return NewPart(value, deadline, _seen_ms(watch), span_ms, old.seen if old else 0, False)


def add_part(watch: Watch, row: Row | None, times: StoreTimes) -> int:
    """Complete a watch. If its part is missing or unreadable, it counts from now.

    Return the row's `seen` if that is a heartbeat which the rule has yet to take, as when it raced
    with the writing of the part. Otherwise return zero.
    """
    watch.heard = times.now
    if watch.snoozed_until is None and watch.snoozed != LONG_AGO:
        # Format 2 kept no wall time for a snooze. It began before the last pause, since the upgrade
        # was one, so that pause is left out.
        before = min(
            watch.snoozed, times.now if times.paused_at == LONG_AGO else times.paused_at - 1
        )
        watch.snoozed_until = times.wall(before) + watch.snoozed - before
    if row is None:
        return 0
    try:
        span, heard, seen, gaps = row.value.split(",")
        span_ms, watch.heard, watch.seen = int(span), int(heard), int(seen) if seen else None
        packed = bytes.fromhex(gaps).ljust(_GAPS.size, b"\0")
        watch.gaps = Gaps(*_GAPS.unpack(packed)) if gaps else None
    except (ValueError, struct.error):
        return row.seen
    if row.seen == _seen_ms(watch):
        return 0
    if not span_ms:
        return row.seen
    # It was refreshed, and that is all that the heartbeat had to do.
    watch.heard, watch.seen = (row.deadline - span_ms) * MILLISECOND_NS, row.seen * MILLISECOND_NS
    return 0


def has_snooze_of_format_2(head: str) -> bool:
    return '"snoozed":' in head and '"snoozed_until":' not in head


def _seen_ms(watch: Watch) -> int:
    return watch.seen // MILLISECOND_NS if watch.seen and watch.seen > 0 else 0


def _as_settings(
    timeout: int, late_after: int, schedule: list[Any] | None, max_duration: int = 0
) -> Settings:
    slots = schedule and Slots(Timetable.from_json(schedule[0]), zone_from_json(schedule[1]) or UTC)
    return shared_settings(timeout, late_after, slots or None, max_duration)


def encode_common(common: Common) -> str:
    shared = common.options, common.declared_us, common.feed.outages
    return encode(common.feed.watch, "", "", shared=shared)


def decode_common(state: str) -> Common | None:
    """Return `None` if it is missing or unreadable, since that mustn't cost the other keys."""
    try:
        data = json.loads(HeadText.split(state).data)
        options, declared_us, outages = data["shared"][:3]  # format 2 also lists groups
        feed = FeedWatch(_as_watch(data), [(lost, restored) for lost, restored in outages])
        if isinstance(declared_us, int):  # format 2 has one stamp for all, and lacks `pauses`
            options, declared_us = [*options, ""], [*[declared_us] * len(options), 0]
        return Common(Options(*options), declared_us, feed)
    except UNREADABLE:
        return None


def encode_event(event: Any) -> dict[str, Any]:
    data = {name: getattr(event, name) for name in _DETAILS[type(event)]}
    for name, value in data.items():
        if isinstance(value, datetime):
            data[name] = timestamp(name, value)
        elif isinstance(value, timedelta):
            data[name] = value // _MICROSECOND
    return data | {"event": type(event).__name__}


def restate_alarm(key: str, known: Known) -> str:
    """Return a note with the alarm that stands for a key, or "" if there is none.

    It isn't in the log, so its id is a hash. That is the same each time that this alarm is
    restated, and below the ids of the log, which follow the clock.
    """
    with suppress(*UNREADABLE):  # the writer gives such a key up, which raises an alarm
        if key == FEED_KEY or HeadText.split(known.state).tag == Health.DOWN:
            watch = decode(known.state)
            if watch.health is Health.DOWN:
                alarm = event_of(FEED if key == FEED_KEY else key, watch)
                text = f"{key} {watch.since} {watch.alarmed}"
                id = int.from_bytes(hashlib.blake2b(text.encode(), digest_size=6).digest())
                return dumps([encode_event(alarm) | {"id": id}])
    return ""


def decode_event(key: Any, data: dict[str, Any], id: int | None) -> tuple[Any, str | None]:
    """Return an event, and the group for which alone format 2 may have logged it."""
    kind, group = _EVENTS[data.pop("event")], data.pop("group", None)
    for name, value in data.items():
        if name in _DECODERS and value is not None:
            data[name] = _DECODERS[name](value)
    return kind(key, **{"id": id} | data), group
