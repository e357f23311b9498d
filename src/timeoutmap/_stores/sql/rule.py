"""A stored map's rule, as pure functions of the store's time. The Lua in `redis` is its twin."""

from dataclasses import dataclass, field
from functools import cache

from ..._core.clock import Debt
from ..log import CHANGED, JOINED, REMOVED, TIMED_OUT, as_text
from ..protocols import (
    BEAT,
    FAR,
    FORGET,
    IDLE_AFTER_MS,
    OVERTAKEN,
    OWN_SPAN,
    PAUSES_KEPT,
    READS_VALUE,
    REMEMBERED_MS,
    REMOVE,
    SET,
    SET_IF_ABSENT,
    TOUCH,
    TRANSIT_MS,
    USE,
    Detail,
    Pace,
    Part,
    Revision,
    Row,
    StoreTime,
)

_PLAIN = Detail()
_WRITES_IF_PRESENT, _WRITES_IF_ABSENT = {SET, TOUCH, USE}, {SET, SET_IF_ABSENT}


@dataclass
class Meta:
    """A map's settings, time and counts. The field names are part of the stored format."""

    kind: str
    pauses: str
    wall: int  # at the last write
    horizon: int  # with `idle` added, the wall time at which a map that forgives pauses stops
    last: int  # the log's last id
    lost: int = 0  # the wall time less the map's
    total: int = 0
    trimmed: int = 0
    bytes: int = 0
    size: int = 0
    peak: int = 0
    joins: int = 0
    timeouts: int = 0
    removals: int = 0
    stalls: int = 0
    skew: int = 0  # how far the wall clock has been set back
    forgiven: list[list[int]] = field(default_factory=list)  # each pause's start and end
    forgotten: int = 0  # the newest stamp of a removal that is no longer kept
    forget_at: int = 0  # the stamp at which there are more to forget, if any are kept
    tags: dict[str, int] = field(default_factory=dict)
    idle: int = 0
    longest: int = 0  # of the timeouts that it has been given since it was last empty
    long_pauses: int = 0  # this and the next are its `Debt`
    owed: int = 0
    claimed: str = ""  # the deadline and the name of the first key in a batch that is being decided
    claimed_until: int = 0
    first_look: int = 0  # no key's `look_at` is earlier
    slack: int = 0  # no key's `look_at` is further from its deadline


class MapTime:
    """The map's time at one moment. A pause that is going on enters `meta` only when it ends."""

    def __init__(self, meta: Meta, wall_us: int, rounding: int) -> None:
        self._meta, self.wall = meta, wall_us // 1000
        self.was_set_back = (back := meta.wall - self.wall) > 0
        if self.was_set_back:  # shift the wall times that are kept, so that the map's time stands
            meta.lost -= back
            meta.horizon -= back
            meta.skew += back
            meta.forgiven = [[start - back, end - back] for start, end in meta.forgiven]
        meta.wall = self.wall
        self.clock_us = wall_us + meta.skew * 1000

        self.stops_at = meta.horizon + meta.idle
        self._is_paused = meta.pauses == "forgive" and self.wall > self.stops_at
        run = min(self.wall, self.stops_at) - meta.forgiven[-1][1] if meta.forgiven else FAR
        self._lost, self._forgiven, self.stalls = meta.lost, meta.forgiven, meta.stalls
        self._debt = Debt(meta.long_pauses, meta.owed)
        self.is_pausing = self._debt.is_limiting(run)
        if self._is_paused:
            pause = run, self.wall - self.stops_at, meta.longest
            start = self.stops_at + self._debt.counted(*pause)
            self._lost += self.wall - start
            self._forgiven = [*meta.forgiven, [start, self.wall]][-PAUSES_KEPT:]
            # A pause of an empty map has hidden nothing.
            self._debt = self._debt.after(*pause) if meta.size else Debt()
            self.stalls += meta.size > 0
        self.now = self.wall - self._lost
        self.reading = StoreTime(self.now, self.wall, self.clock_us, self._forgiven, rounding)
        self.since, self.due_at = self.reading.since, self.reading.due_at

    def wall_of(self, stamp_us: int) -> int:
        return stamp_us // 1000 - self._meta.skew

    def date(self, made: int, seen_at: int) -> tuple[int, int]:
        """Return the wall time from which a write counts, and how much of its timeout is gone."""
        meta, seen = self._meta, min(made, seen_at or made)
        # If an outage has kept the write waiting, an idle map's time has run on regardless.
        idled = min(self.wall, self.stops_at) - max(made + TRANSIT_MS, meta.horizon)
        return seen, max(self.since(seen) - (max(idled, 0) if meta.idle else 0), 0)

    def needs_saving(self, pace: Pace) -> bool:
        """Return whether a poll that has found nothing due must write all the same."""
        meta, advance = self._meta, self._advance(pace)
        least_left = meta.idle // 2 or advance - min(advance // 2, 200)
        # If heartbeats have waited so long as to use up half the lead, it is better to send those.
        running_out = advance > pace.lead / 2 and self.stops_at - self.wall <= least_left
        return (running_out and meta.pauses == "forgive") or self.was_set_back or self.must_forget

    def run_on(self, pace: Pace, wait: int | None = 0) -> None:
        """Let time run as far as a write may. A sweep gives its `wait` for the next deadline."""
        meta, advance = self._meta, self._advance(pace)
        if self._is_paused and not advance:
            return
        meta.lost, meta.forgiven, meta.stalls = self._lost, self._forgiven, self.stalls
        meta.long_pauses, meta.owed = self._debt
        meta.longest = max(pace.longest, meta.longest if meta.size else 0)
        meta.horizon = max(meta.horizon, self.wall + advance)
        is_idle = meta.pauses == "forgive" and (wait is None or wait >= IDLE_AFTER_MS)
        meta.idle = pace.idle if is_idle and advance else 0

    def _advance(self, pace: Pace) -> int:
        behind = self.since(self.wall_of(min(pace.heard_us or self.clock_us, self.clock_us)))
        return max(pace.lead - behind, 0)

    @property
    def must_forget(self) -> bool:
        return 0 < self._meta.forget_at <= self.clock_us


@dataclass(slots=True)
class Key:
    deadline: int
    seen: int
    beat: int  # the stamp of the last write that would have added it
    timeout: int  # its own, or zero
    # A removal with an earlier stamp leaves the key in place. This is the stamp of the write that
    # added the key, or, once it has a value, of the last adding write up to that value.
    born: int
    valued: int  # a value with an earlier stamp has been replaced or removed
    timed: int  # the same for its own timeout
    value: str  # also empty if it wasn't fetched, since the step can't read or remove it

    def take_value(self, value: str, valued_us: int, made_us: int, adds: bool) -> None:
        """Take a write's stamps, and its value if it has one. Only a `touch` never `adds` a key."""
        if value and (valued_us := min(valued_us, made_us)) >= self.valued:
            self.value, self.valued = value, valued_us
            if adds:
                self.born = valued_us
            elif self.beat <= valued_us:
                self.born = self.beat
        elif adds and (added_us := valued_us if value else made_us) <= self.valued:
            self.born = max(self.born, added_us)
        if adds and made_us > self.beat:
            self.beat = made_us


class Changes:
    """Takes operations on some keys, in any order, and leaves what they give in stamp order.

    A key carries a stamp for each thing that a write can set, and a write sets only what is older
    than itself. A key that was removed leaves its stamp in `removals`, so that no older write adds
    it again. Equal stamps go by their order of arrival.
    """

    def __init__(
        self, meta: Meta, time: MapTime, keys: dict[str, Key], removals: dict[str, int]
    ) -> None:
        self.keys, self.removals = keys, removals
        self.changed: dict[str, None] = {}
        self.newly_removed: dict[str, None] = {}
        self.tags: dict[str, str] = {}  # those that have changed
        self.lines: list[str] = []
        self._meta, self._time = meta, time
        self._overtaken: set[str] = set()
        self._dated = cache(time.date)  # most of a batch falls in a few milliseconds

    def take(
        self, kind: str, name: str, made_us: int, detail: Detail | None, timeout: int
    ) -> Row | None:
        """Take an operation, and return the row that it found."""
        made_us, detail = min(made_us, self._time.clock_us), detail or _PLAIN
        if (key := self.keys.get(name)) and self._time.due_at(key.deadline) <= self._time.now:
            self.time_out(name)
            key = None
        if kind == BEAT:
            self._write(kind, name, key, made_us, detail, timeout)
            return None
        if name in self._overtaken:
            return OVERTAKEN
        if detail.if_value and not (key and detail.if_value == (key.value or "null")):
            return None
        if self._is_overtaken(kind, name, key, made_us, detail):
            self._overtaken.add(name)
            if kind == REMOVE and not detail.if_value:
                self._remove(name, key, made_us, timeout)  # in its place, it ends an older timeout
            return OVERTAKEN
        value = key.value if key and kind in READS_VALUE else ""
        found = Row(name, key.deadline, key.seen, value) if key else None
        if kind == REMOVE:
            return found if self._remove(name, key, made_us, timeout) else None
        if kind == FORGET:
            self._meta.forgotten = max(self._meta.forgotten, made_us)
        elif kind in (_WRITES_IF_PRESENT if key else _WRITES_IF_ABSENT):
            self._write(kind, name, key, made_us, detail, timeout)
        return found

    def _is_overtaken(
        self, kind: str, name: str, key: Key | None, made_us: int, detail: Detail
    ) -> bool:
        """Return whether a later stamp keeps a call from doing now what its caller asked."""
        if key is None:
            return kind in _WRITES_IF_ABSENT and made_us < self._removed_at(name)
        if kind == REMOVE:
            return made_us < min(key.valued, key.born)
        return kind in _WRITES_IF_PRESENT and bool(detail.value) and made_us < key.valued

    def _removed_at(self, name: str) -> int:
        return max(self.removals.get(name, 0), self._meta.forgotten)

    def refresh(self, name: str, made_us: int, span: int, seen_at: int) -> bool:
        """Put a deadline off, and return whether the key needs no more than that."""
        key, time, is_own = self.keys.get(name), self._time, span == OWN_SPAN
        if key is None or time.due_at(key.deadline) <= time.now or (is_own and not key.timeout):
            return False
        if key.seen > time.wall:  # the clock has been set back, so the two times can't be compared
            return False
        seen = time.wall_of(min(made_us, time.clock_us))
        if seen_at:
            seen = min(seen, seen_at)
        age = time.since(seen)
        # A row's own span may end before its timer does, so an old sign of life still counts there.
        if seen >= key.seen and (age <= span or is_own):
            key.seen, key.deadline = seen, time.now - age + (key.timeout if is_own else span)
            self.changed[name] = None
        return True

    def revise(self, revision: Revision) -> bool:
        """Return whether the key now has the new value, as it does if this is a repeat."""
        name, wall, tags = revision.key, self._time.wall, self._meta.tags
        stored = self.keys[name].value if name in self.keys else ""
        if stored != revision.old:
            return stored == revision.new
        if revision.new != revision.old:
            self._put(Part(name, revision.new, revision.deadline, wall))
        for part in revision.parts:
            self._put(part)
        for removed, made_us in revision.removals:
            self._remember(removed, made_us)
        if revision.new_tag != revision.old_tag:
            self.tags[name] = revision.new_tag
            for tag, change in (revision.old_tag, -1), (revision.new_tag, 1):
                if tag:
                    tags[tag] = tags.get(tag, 0) + change
        self._meta.pauses = revision.pauses or self._meta.pauses
        for count in revision.counted:
            setattr(self._meta, count, getattr(self._meta, count) + 1)
        for line in (revision.line, *revision.further_lines) if revision.line else ():
            self.lines.append(as_text(CHANGED, name, wall, line))
        return True

    def _put(self, part: Part) -> None:
        name, value, deadline, seen, span, seen_before = part
        old = self.keys.pop(name, None)
        self.changed[name] = None
        may_be_refreshed = old is not None and seen_before not in (None, old.seen)
        if old and may_be_refreshed and old.seen > seen:  # that heartbeat came last, and stands
            value, seen = value or old.value, old.seen
            deadline = self._time.now - self._time.since(seen) + span
        self._meta.size += bool(value) - bool(old)
        if value:
            self.keys[name] = Key(deadline, seen, 0, span, 0, 0, 0, value)

    def time_out(self, name: str) -> None:
        key = self._leave(name, TIMED_OUT)
        self._meta.timeouts += 1
        if key.timeout:  # an older heartbeat, with a longer timeout, may not have run out yet
            self._remember(name, key.beat + 1)

    def _write(
        self, kind: str, name: str, key: Key | None, made_us: int, detail: Detail, timeout: int
    ) -> None:
        time, is_new = self._time, key is None
        if key is None:
            if made_us < (removed_us := self._removed_at(name)):
                return
            key = Key(0, 0, made_us, 0, made_us, removed_us, removed_us, "")

        value, valued_us, own_timeout, timed_us, seen_at, _ = detail
        sets_timeout = own_timeout and (timed_us := min(timed_us, made_us)) >= key.timed
        span = (own_timeout if sets_timeout else key.timeout) or timeout
        seen, age = self._dated(time.wall_of(made_us) if kind == BEAT else time.wall, seen_at)
        is_latest = seen >= key.seen or key.seen > time.wall  # or the clock has been set back
        if seen_at and (age >= span or not is_latest):
            return
        if age > span and age > TRANSIT_MS:
            return

        key.take_value(value, valued_us, made_us, adds=kind not in (TOUCH, USE))
        if sets_timeout:
            key.timeout, key.timed = own_timeout, timed_us
        if is_latest:
            key.seen, key.deadline = seen, time.now - age + span
        elif sets_timeout:
            key.deadline = time.now - time.since(key.seen) + span
        self.changed[name] = None
        if is_new:
            self._join(name, key)

    def _remove(self, name: str, key: Key | None, made_us: int, timeout: int) -> bool:
        """Return whether it took the key out. If not, what is here now came after it."""
        self._remember(name, made_us)
        if key is None:
            return False
        removes = key.born <= made_us
        if removes:
            self._leave(name, REMOVED)
            self._meta.removals += 1
            if key.beat <= made_us:
                return True
            # A later heartbeat that has overtaken it brings the key back. A later `touch` doesn't,
            # since it would have found the key gone.
            key.born, key.value, key.valued = key.beat, "", made_us
            self._join(name, key)
        # The key is present, but nothing that was set before the removal stands.
        key.valued = max(key.valued, made_us)
        if key.timed <= made_us:
            key.deadline += timeout - (key.timeout or timeout)
            key.timeout, key.timed = 0, made_us
        self.changed[name] = None
        return removes

    def _remember(self, name: str, made_us: int) -> None:
        meta = self._meta
        if made_us > self._removed_at(name):
            self.removals[name], self.newly_removed[name] = made_us, None
            meta.forget_at = meta.forget_at or made_us + REMEMBERED_MS * 1000

    def _join(self, name: str, key: Key) -> None:
        self.keys[name] = key
        self._meta.joins += 1
        self._meta.size += 1
        self.lines.append(as_text(JOINED, name, key.seen, key.value))

    def _leave(self, name: str, kind: str) -> Key:
        key, self.changed[name] = self.keys.pop(name), None
        self._meta.size -= 1
        self.lines.append(as_text(kind, name, key.seen, key.value))
        return key
