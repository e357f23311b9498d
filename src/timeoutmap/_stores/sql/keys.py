"""A map's atomic steps as transactions: fetch what the rule needs, and write what it changed."""

import json
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from ..._core.clock import Clock
from ..protocols import (
    BATCH,
    BATCH_BYTES,
    BEAT,
    FAR,
    IDLE_AFTER_MS,
    LATE_MS,
    READS_VALUE,
    REMOVE,
    SET,
    SET_IF_ABSENT,
    Applied,
    Entry,
    Found,
    Operation,
    Pace,
    Refresh,
    Revision,
    Row,
    Summary,
    Swept,
    Terms,
    wall_us_of,
)
from . import Access, Database, Query, Transaction
from .opened import META, REMOVALS, OpenMap

R = TypeVar("R")

_FROM = "FROM timeoutmap_deadline AS k WHERE map = ? "
_VALUE = "coalesce((SELECT value FROM timeoutmap_value WHERE map = k.map AND key = k.key), '')"
_FIELDS = "{key}, look_at, deadline, seen, beat, timeout, born, valued, timed"
_KEYS, _BARE_KEYS = (f"SELECT {_FIELDS}, {value} {_FROM}" for value in (_VALUE, "''"))
_ROWS, _BARE_ROWS = (f"SELECT {{key}}, deadline, seen, {value} {_FROM}" for value in (_VALUE, "''"))
_ENTRIES = "SELECT previous, last, total, text FROM timeoutmap_log WHERE map = ? "
# While an old snapshot is open, PostgreSQL keeps every past filing. This skips most of them.
_FILED = f"{_FROM} AND look_at >= (SELECT coalesce({{first_look}}, 0) {META})"
_FIRST_LOOK_LAG_MS = 5000
_EDITS = {SET, SET_IF_ABSENT, REMOVE}


class SqlKeys:
    def __init__(
        self, database: Database, name: str, terms: Terms | None, clock: Clock | None
    ) -> None:
        self._database, self._name, self._terms, self._clock = database, name, terms, clock

    def _step(self, action: Callable[[OpenMap], R], access: Access, *queries: Query) -> R:
        def step(db: Transaction) -> R:
            given_us = wall_us_of(self._clock) if self._clock else None
            return action(OpenMap(db, self._name, self._terms, given_us, *queries))

        return self._database.transact(step, access, self._name)

    def _read(self, *queries: Query) -> OpenMap:
        """Return the map as it was at one moment, with the queries' `results`."""
        return self._step(lambda opened: opened, Access.READ, *queries)

    def _among(self, select: str, keys: Iterable[str]) -> Query:
        """Narrow one of the queries above, which end with the map, to some keys."""
        if len(listed := list(keys)) == 1:  # which is much less work for the database
            return Query(select + "AND key = {given}", (self._name, listed[0]))
        return Query(select.replace("map = ? ", "{among}"), (self._name, json.dumps(listed)))

    def probe(self) -> None:
        self._step(lambda opened: None, Access.WRITE)

    def summary(self) -> Summary | None:
        # The least deadline that isn't overdue depends on the map's time, so that is read first.
        if not (opened := self._read()).exists:
            return None
        least = opened.time.now + 1 - opened.time.reading.rounding
        ranges = {"<": (opened.meta.first_look, least), ">=": (least - opened.meta.slack, 2 * FAR)}
        # Counting reads each row. A map that is polled has few overdue keys, and one that isn't
        # soon has few others, so try whether either side is short.
        for side, most in ("<", BATCH), (">=", BATCH), ("<", sys.maxsize):
            rows = f"SELECT 1 {_FROM} AND look_at BETWEEN ? AND ? AND deadline {side} ?"
            sql = f"SELECT count(*) FROM ({rows} ORDER BY look_at LIMIT ?) AS found"
            opened = self._read(Query(sql, (self._name, *ranges[side], least, most)))
            ((found,),) = opened.results[0]
            if found < most:
                break
        return opened.as_summary(overdue=found if side == "<" else opened.meta.size - found)

    def get(self, keys: Sequence[str]) -> tuple[int, int, list[Row]]:
        opened = self._read(self._among(_ROWS, keys))
        return opened.time.now, opened.time.wall, list(map(Row._make, opened.results[0]))

    def scan(self, position: str, limit: int, values: bool = True) -> tuple[int, list[Row], str]:
        sql = (_ROWS if values else _BARE_ROWS) + "AND key > {given} ORDER BY key LIMIT ?"
        opened = self._read(Query(sql, (self._name, position, limit)))
        rows = list(map(Row._make, opened.results[0]))
        return opened.time.now, rows, rows[-1].key if len(rows) == limit else ""

    def values(self, position: str) -> tuple[Iterable[tuple[str, str]], str]:
        sql = "SELECT {key}, value FROM timeoutmap_value WHERE map = ? AND key > {given}"
        query = Query(sql + " ORDER BY key LIMIT ?", (self._name, position, BATCH))
        rows = self._read(query).results[0]
        return rows, rows[-1][0] if len(rows) == BATCH else ""

    def by_deadline(self, start: int, end: int, skip: int, limit: int) -> list[Row]:
        # Any rows that would fill the page show how late the right ones can be filed.
        within = "AND look_at >= ? AND look_at < ? AND deadline >= ? AND deadline < ?"
        some = f"SELECT deadline {_FROM} {within} ORDER BY look_at LIMIT ?"
        sql = f"""{_BARE_ROWS} {within} AND look_at <= (SELECT max(deadline) FROM ({some}) AS few)
            ORDER BY deadline, key LIMIT ? OFFSET ?"""
        args = self._name, start - self._read().meta.slack, end, start, end
        query = Query(sql, (*args, *args, skip + limit, limit, skip))
        return list(map(Row._make, self._read(query).results[0]))

    def log(self, after: int) -> tuple[int, list[Entry]]:
        sql = f"{_ENTRIES} AND last > ? ORDER BY last LIMIT {BATCH}"
        opened = self._read(Query(sql, (self._name, after), BATCH_BYTES // 8))
        return opened.meta.last, list(map(Entry._make, opened.results[0]))

    def tail(self, count: int, last: int) -> list[Entry]:
        sql = f"{_ENTRIES} AND last <= ? ORDER BY last DESC LIMIT ?"
        opened = self._read(Query(sql, (self._name, last, count), BATCH_BYTES // 8))
        return list(map(Entry._make, opened.results[0]))

    def apply(
        self, operations: Sequence[Operation], sent_us: int, timeout: int, pace: Pace
    ) -> Applied:
        def action(opened: OpenMap) -> Applied:
            time, answers = opened.time, []
            if time.clock_us - sent_us > LATE_MS * 1000:
                return Applied(time.clock_us, time.now, None)
            *fetched, removals = opened.results
            rows = [row for result in fetched for row in result]
            changes = opened.changes(rows, removals)
            # A key that turns out to be overdue is timed out first, and its event has the value.
            overdue = [name for name, key in changes.keys.items() if key.deadline <= time.now]
            if lacking := [name for name in overdue if name in bare]:
                rows += opened.db.fetch(self._among(_KEYS, lacking))[0]
                changes = opened.changes(rows, removals)
            for kind, key, made_us, detail in operations:
                found = changes.take(kind, key, made_us, detail, timeout)
                if kind != BEAT:
                    answers.append(found)
            opened.save(changes, pace)
            return Applied(time.clock_us, time.now, answers)

        valued = {
            key: None
            for kind, key, _, detail in operations
            if kind in READS_VALUE or (detail and detail.if_value)
        }
        bare = {key: None for _, key, _, _ in operations if key not in valued}
        wanted = (_KEYS, valued), (_BARE_KEYS, bare)
        queries = [self._among(select, keys) for select, keys in wanted if keys]
        is_edit = not _EDITS.isdisjoint(kind for kind, _, _, _ in operations)
        access = Access.DURABLE_WRITE if is_edit else Access.WRITE
        return self._step(action, access, *queries, self._among(REMOVALS, [*valued, *bare]))

    def sweep(self, pace: Pace, claims: bool = False) -> Swept:
        # Most polls find nothing to do, and so needn't queue for the one writer's place.
        sql = f"SELECT {{key}}, look_at, deadline {_FILED} ORDER BY look_at LIMIT 1"
        glance = self._read(Query(sql, [self._name] * 3))
        name, look_at, deadline = next(iter(glance.results[0]), ("", FAR, FAR))
        time, claimed = glance.time, claims and glance.claim_left(name, deadline)
        is_behind = glance.is_due(glance.meta.first_look + _FIRST_LOOK_LAG_MS)
        has_work = (glance.is_due(look_at) or is_behind) and not claimed
        if glance.exists and not has_work and not time.needs_saving(pace):
            return glance.as_swept([], claimed or glance.wait(look_at if name else None))
        # Keys that aren't due within a minute mustn't keep a map from being idle.
        ahead = IDLE_AFTER_MS if deadline - time.now >= IDLE_AFTER_MS else 0
        return self._sweep_filed(pace, claims, time.now, ahead)

    def _sweep_filed(self, pace: Pace, claims: bool, now: int, ahead: int) -> Swept:
        """Deal with a batch of the keys that are filed up to `ahead` from the map's time `now`."""

        def action(opened: OpenMap) -> Swept:
            later, rows = opened.results
            changes = opened.changes(rows)
            keys = changes.keys
            due = {n: k for n, k in keys.items() if k.deadline <= now and opened.is_due(k.deadline)}
            alive = {name: key for name, key in keys.items() if name not in due}
            opened.file_anew(alive)
            looks = [*(key.deadline for key in alive.values()), *(look_at for (look_at,) in later)]
            if len(keys) == BATCH or sum(len(key.value) for key in keys.values()) >= BATCH_BYTES:
                looks.append(opened.filed_under(next(reversed(keys))))  # there may be more there
            claimed = 0
            if is_plain:
                for name in due:
                    changes.time_out(name)
            elif due:  # they stay until they are decided
                first = next(iter(due))
                looks.append(opened.filed_under(first))
                claimed = claims and opened.claim(first, due[first].deadline, len(due))
            opened.meta.first_look = min(looks, default=FAR)
            wait = opened.wait(min(looks, default=None))
            opened.save(changes, pace, 0 if due else wait)
            return opened.as_swept([], claimed) if claimed else opened.as_swept([*due], wait)

        is_plain, args = self._terms and self._terms.kind == "map", [self._name] * 3 + [now + ahead]
        later = Query(f"SELECT look_at {_FILED} AND look_at > ? ORDER BY look_at LIMIT 1", args)
        value = f"CASE WHEN deadline <= ? THEN {_VALUE} ELSE '' END AS text"
        sql = f"SELECT {_FIELDS}, {value} {_FILED} AND look_at <= ? ORDER BY look_at LIMIT {BATCH}"
        rows = Query(sql, [now if is_plain else -1, *args], BATCH_BYTES)
        return self._step(action, Access.WRITE, later, rows)

    def look(self, keys: Sequence[str], removals: Sequence[str]) -> Found:
        opened = self._read(self._among(_ROWS, keys), self._among(REMOVALS, removals))
        rows = {row.key: row for row in map(Row._make, opened.results[0])}
        return Found(opened.time.reading, rows, dict(opened.results[1]))

    def refresh(
        self, refreshes: Sequence[Refresh], sent_us: int, pace: Pace
    ) -> tuple[int, set[str] | None]:
        def action(opened: OpenMap) -> tuple[int, set[str] | None]:
            if (clock_us := opened.time.clock_us) - sent_us > LATE_MS * 1000:
                return clock_us, None
            changes, missed = opened.changes(opened.results[0]), set[str]()
            for made_us, span, keys, seen_at in refreshes:
                missed.update(
                    key for key in keys if not changes.refresh(key, made_us, span, seen_at)
                )
            opened.save(changes, pace)
            return clock_us, missed

        keys = {key: None for each in refreshes for key in each.keys}
        return self._step(action, Access.WRITE, self._among(_BARE_KEYS, keys))

    def revise(self, revisions: Sequence[Revision], pace: Pace) -> list[bool]:
        def action(opened: OpenMap) -> list[bool]:
            changes = opened.changes(*opened.results)
            answers = list(map(changes.revise, revisions))
            opened.save(changes, pace)
            return answers

        keys = [*(r.key for r in revisions), *(part.key for r in revisions for part in r.parts)]
        removals = self._among(REMOVALS, (key for r in revisions for key, _ in r.removals))
        return self._step(action, Access.WRITE, self._among(_KEYS, keys), removals)

    def tagged(self, tag: str, after: str, limit: int) -> list[str]:
        sql = "SELECT {key} FROM timeoutmap_tag WHERE map = ? AND tag = ? AND key > {given}"
        query = Query(sql + " ORDER BY key LIMIT ?", (self._name, tag, after, limit))
        return [key for (key,) in self._read(query).results[0]]
