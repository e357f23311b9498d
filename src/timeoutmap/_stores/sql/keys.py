"""A map's atomic steps as transactions: fetch what the rule needs, and write what it changed."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any, TypeVar

from ..._core.clock import Clock
from .. import protocols
from ..protocols import (
    BATCH,
    BATCH_BYTES,
    BEAT,
    LATE_MS,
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
    other_terms,
    wall_us_of,
)
from . import COLUMNS, Access, Database, Query, Transaction
from .rule import Changes, Key, MapTime, Meta

R = TypeVar("R")

_HEAD = "SELECT coalesce(?, {clock}), (SELECT meta FROM timeoutmap_map WHERE map = ?)"
_KEY_COLUMNS = COLUMNS["timeoutmap_key"].removeprefix("map, ")
_KEYS = f"SELECT {_KEY_COLUMNS} AS text FROM timeoutmap_key WHERE map = ? "
_ROWS = "SELECT key, deadline, seen, value FROM timeoutmap_key WHERE map = ? "
_BARE_ROWS = "SELECT key, deadline, seen, '' FROM timeoutmap_key WHERE map = ? "
_ENTRIES = "SELECT previous, last, total, text FROM timeoutmap_log WHERE map = ? "
_REMOVALS = "SELECT key, made FROM timeoutmap_removal WHERE map = ? "
# With `min`, PostgreSQL may read every row.
_EARLIEST_AFTER = """SELECT (SELECT deadline FROM timeoutmap_key
    WHERE map = ? AND deadline > %s ORDER BY deadline LIMIT 1)"""
# The map's time, unless a pause has begun since the last write.
_NOW_AT_MOST = "(SELECT coalesce(?, {clock}) / 1000 - {lost} FROM timeoutmap_map WHERE map = ?)"
_EDITS = {SET, SET_IF_ABSENT, REMOVE}

_fields_of = attrgetter(*_KEY_COLUMNS.split(", ")[1:])


class _OpenMap:
    """One map in one transaction."""

    def __init__(
        self, db: Transaction, name: str, terms: Terms | None, given_us: int | None, *queries: Query
    ) -> None:
        self.db, self.name = db, name
        ((wall_us, text),), *self.results = db.fetch(Query(_HEAD, [given_us, name]), *queries)
        self.exists, wall = bool(text), wall_us // 1000
        kind, pauses = terms or ("", "")
        fresh = kind, pauses or "forgive", wall, wall, wall * 1000
        self.meta = Meta(**json.loads(text)) if text else Meta(*fresh)
        if terms and not terms.accepts(stored := Terms(self.meta.kind, self.meta.pauses)):
            raise other_terms(name, stored, terms)
        self.time = MapTime(self.meta, wall_us, rounding=int(given_us is None))

    def changes(self, keys: Iterable[Any], removals: Iterable[Any] = ()) -> Changes:
        found = {name: Key(*fields) for name, *fields in keys}
        return Changes(self.meta, self.time, found, dict(removals))

    def wait(self, deadline: int | None) -> int | None:
        return None if deadline is None else self.time.due_at(deadline) - self.time.now

    def as_swept(self, due: list[str], earliest: int | None) -> Swept:
        time = self.time
        return Swept(due, self.meta.last, self.wait(earliest), time.clock_us, time.is_pausing)

    def save(self, changes: Changes, pace: Pace, wait: int | None = 0) -> None:
        db, meta, keys = self.db, self.meta, changes.keys
        self._delete("timeoutmap_key", [name for name in changes.changed if name not in keys])
        rows = [(name, *_fields_of(keys[name])) for name in changes.changed if name in keys]
        db.put("timeoutmap_key", self.name, rows)
        removals = [(name, changes.removals[name]) for name in changes.newly_removed]
        db.put("timeoutmap_removal", self.name, removals)
        self._delete("timeoutmap_tag", [name for name, tag in changes.tags.items() if not tag])
        db.put("timeoutmap_tag", self.name, [item for item in changes.tags.items() if item[1]])
        self.time.run_on(pace, wait)
        meta.peak = max(meta.peak, meta.size)
        if changes.lines:
            self._append(changes.lines)
        if self.time.must_forget:
            self._forget_removals()
        db.put("timeoutmap_map", self.name, [[json.dumps(vars(meta))]])

    def _delete(self, table: str, keys: list[str]) -> None:
        if keys:
            sql = f"DELETE FROM {table} WHERE {{among}}"
            self.db.execute(Query(sql, (self.name, json.dumps(keys))))

    def _append(self, lines: list[str]) -> None:
        meta, previous, text = self.meta, self.meta.last, "\n".join(lines)
        meta.last = max(previous, self.time.wall * 1000) + len(lines)
        meta.total, meta.bytes = meta.total + len(lines), meta.bytes + len(text)
        self.db.put("timeoutmap_log", self.name, [(previous, meta.last, meta.total, text)])
        kept = max(protocols.LOG_EVENTS, 4 * meta.peak)
        # The margin saves most writes the round trip that trimming takes.
        if meta.total - meta.trimmed > kept + 2 * BATCH or meta.bytes > protocols.LOG_BYTES:
            self._trim_log(kept)

    def _trim_log(self, kept: int) -> None:
        meta, trim_to = self.meta, 0
        old_id = (self.time.wall - protocols.LOG_GRACE_MS) * 1000
        for last, total, size in self._oldest_entries():
            if meta.total - total < kept and (meta.bytes <= protocols.LOG_BYTES or last > old_id):
                break
            meta.trimmed, meta.bytes, trim_to = total, meta.bytes - size, last
        if trim_to:
            sql = "DELETE FROM timeoutmap_log WHERE map = ? AND last <= ?"
            self.db.execute(Query(sql, (self.name, trim_to)))

    def _oldest_entries(self) -> Iterator[Any]:
        """Few are wanted as a rule, and SQLite has to read a whole text to tell its size."""
        sql = "SELECT last, total, {size}(text) FROM timeoutmap_log WHERE map = ? AND last > ?"
        after = 0
        for limit in 4, 64, BATCH:
            query = Query(f"{sql} ORDER BY last LIMIT {limit}", (self.name, after))
            yield from (rows := list(self.db.fetch(query)[0]))
            if len(rows) < limit:
                return
            after = rows[-1][0]

    def _forget_removals(self) -> None:
        meta, span_us = self.meta, protocols.REMEMBERED_MS * 1000
        query = Query(f"{_REMOVALS} AND made >= 0 ORDER BY made LIMIT {BATCH + 1}", [self.name])
        oldest = list(self.db.fetch(query)[0])
        due = [row for row in oldest[:BATCH] if row[1] + span_us <= self.time.clock_us]
        self._delete("timeoutmap_removal", [key for key, _ in due])
        meta.forgotten = max(meta.forgotten, due[-1][1] if due else 0)
        # A second later than need be, so that under steady churn they go in batches.
        meta.forget_at = oldest[len(due)][1] + span_us + 1_000_000 if oldest[len(due) :] else 0


class SqlKeys:
    def __init__(
        self, database: Database, name: str, terms: Terms | None, clock: Clock | None
    ) -> None:
        self._database, self._name, self._terms, self._clock = database, name, terms, clock

    def _given_us(self) -> int | None:
        return wall_us_of(self._clock) if self._clock else None

    def _step(self, action: Callable[[_OpenMap], R], access: Access, *queries: Query) -> R:
        name, terms = self._name, self._terms
        return self._database.transact(
            lambda db: action(_OpenMap(db, name, terms, self._given_us(), *queries)), access, name
        )

    def _among(self, select: str, keys: Iterable[str]) -> Query:
        """Narrow one of the queries above, which end with the map, to some keys."""
        if len(listed := list(keys)) == 1:  # which is much less work for the database
            return Query(select + "AND {key} = {given}", (self._name, listed[0]))
        return Query(select.replace("map = ? ", "{among}"), (self._name, json.dumps(listed)))

    def probe(self) -> None:
        self._step(lambda opened: None, Access.WRITE)

    def summary(self) -> Summary | None:
        # The least deadline that isn't overdue depends on the map's time, so that is read first.
        def look(opened: _OpenMap) -> int | None:
            return opened.time.now + 1 - opened.time.summary.rounding if opened.exists else None

        def count(opened: _OpenMap) -> Summary | None:
            m, time, ((found,),) = opened.meta, opened.time, opened.results[0]
            if found == most:
                return None
            overdue = found if side == "<" else m.size - found
            counts = (
                m.size - overdue,
                m.joins,
                m.timeouts,
                m.removals,
                time.stalls,
                time.clock_us,
                m.tags,
                overdue,
                time.stops_at,
                time.is_pausing,
            )
            return Summary(Terms(m.kind, m.pauses), time.wall, time.now, m.last, m.total, *counts)

        if (least := self._step(look, Access.READ)) is None:
            return None
        # Counting reads each row. A map that is polled has few overdue keys, and one that isn't
        # soon has few others, so try whether either side is short.
        for side, most in ("<", BATCH), (">=", BATCH), ("<", sys.maxsize):
            rows = f"SELECT 1 FROM timeoutmap_key WHERE map = ? AND deadline {side} ?"
            sql = f"SELECT count(*) FROM ({rows} ORDER BY deadline LIMIT ?) AS found"
            if summary := self._step(count, Access.READ, Query(sql, (self._name, least, most))):
                break
        return summary

    def get(self, keys: Sequence[str]) -> tuple[int, int, list[Row]]:
        def action(opened: _OpenMap) -> tuple[int, int, list[Row]]:
            return opened.time.now, opened.time.wall, list(map(Row._make, opened.results[0]))

        return self._step(action, Access.READ, self._among(_ROWS, keys))

    def scan(self, position: str, limit: int, values: bool = True) -> tuple[int, list[Row], str]:
        def action(opened: _OpenMap) -> tuple[int, list[Row], str]:
            rows = list(map(Row._make, opened.results[0]))
            return opened.time.now, rows, rows[-1].key if len(rows) == limit else ""

        sql = (_ROWS if values else _BARE_ROWS) + "AND {key} > {given} ORDER BY {key} LIMIT ?"
        return self._step(action, Access.READ, Query(sql, (self._name, position, limit)))

    def values(self, position: str) -> tuple[Iterable[tuple[str, str]], str]:
        sql = "SELECT key, value FROM timeoutmap_key WHERE map = ? AND {key} > {given}"
        query = Query(sql + " ORDER BY {key} LIMIT ?", (self._name, position, BATCH))
        rows = self._step(lambda opened: list(opened.results[0]), Access.READ, query)
        return rows, rows[-1][0] if len(rows) == BATCH else ""

    def by_deadline(self, start: int, end: int, skip: int, limit: int) -> list[Row]:
        sql = _BARE_ROWS + "AND deadline >= ? AND deadline < ? ORDER BY deadline LIMIT ? OFFSET ?"
        query = Query(sql, (self._name, start, end, limit, skip))
        return self._step(lambda opened: [*map(Row._make, opened.results[0])], Access.READ, query)

    def log(self, after: int) -> tuple[int, list[Entry]]:
        sql = f"{_ENTRIES} AND last > ? ORDER BY last LIMIT {BATCH}"
        return self._entries(Query(sql, (self._name, after), BATCH_BYTES // 8))

    def tail(self, count: int, last: int) -> list[Entry]:
        sql = f"{_ENTRIES} AND last <= ? ORDER BY last DESC LIMIT ?"
        return self._entries(Query(sql, (self._name, last, count), BATCH_BYTES // 8))[1]

    def _entries(self, query: Query) -> tuple[int, list[Entry]]:
        def action(opened: _OpenMap) -> tuple[int, list[Entry]]:
            return opened.meta.last, list(map(Entry._make, opened.results[0]))

        return self._step(action, Access.READ, query)

    def apply(
        self, operations: Sequence[Operation], sent_us: int, timeout: int, pace: Pace
    ) -> Applied:
        def action(opened: _OpenMap) -> Applied:
            time, answers = opened.time, []
            if time.clock_us - sent_us > LATE_MS * 1000:
                return Applied(time.clock_us, time.now, None)
            changes = opened.changes(*opened.results)
            for kind, key, made_us, detail in operations:
                found = changes.take(kind, key, made_us, detail, timeout)
                if kind != BEAT:
                    answers.append(found)
            opened.save(changes, pace)
            return Applied(time.clock_us, time.now, answers)

        keys = {key: None for _, key, _, _ in operations}
        is_edit = not _EDITS.isdisjoint(operation[0] for operation in operations)
        access = Access.DURABLE_WRITE if is_edit else Access.WRITE
        return self._step(action, access, self._among(_KEYS, keys), self._among(_REMOVALS, keys))

    def sweep(self, pace: Pace) -> Swept:
        def glance(opened: _OpenMap) -> Swept | None:
            time, ((earliest,),) = opened.time, opened.results[0]
            is_due = earliest is not None and time.due_at(earliest) <= time.now
            if is_due or not opened.exists or time.needs_saving(pace):
                return None
            return opened.as_swept([], earliest)

        def action(opened: _OpenMap) -> Swept:
            changes, ((later,),) = opened.changes(opened.results[1]), opened.results[0]
            found, time = changes.keys, opened.time
            due = [name for name, key in found.items() if time.due_at(key.deadline) <= time.now]
            earliest = min((key.deadline for key in [*found.values()][len(due) :]), default=later)
            if due and (len(due) == BATCH or sum(map(_size, found.values())) >= BATCH_BYTES):
                earliest = found[due[-1]].deadline  # there may be more where these came from
            if opened.meta.kind == "map":
                for name in due:
                    changes.time_out(name)
            opened.save(changes, pace, 0 if due else opened.wait(earliest))
            return opened.as_swept(due, earliest)

        # Most polls find nothing to do, and so needn't queue for the one writer's place.
        if swept := self._step(glance, Access.READ, Query(_EARLIEST_AFTER % -1, [self._name])):
            return swept
        args = self._name, self._given_us(), self._name
        overdue = f"{_KEYS} AND deadline <= {_NOW_AT_MOST} ORDER BY deadline LIMIT {BATCH}"
        later = Query(_EARLIEST_AFTER % _NOW_AT_MOST, args)
        return self._step(action, Access.WRITE, later, Query(overdue, args, BATCH_BYTES))

    def look(self, keys: Sequence[str], removals: Sequence[str]) -> Found:
        def action(opened: _OpenMap) -> Found:
            rows = {row[0]: Row(*row) for row in opened.results[0]}
            return Found(opened.time.summary, rows, dict(opened.results[1]))

        queries = self._among(_ROWS, keys), self._among(_REMOVALS, removals)
        return self._step(action, Access.READ, *queries)

    def refresh(
        self, refreshes: Sequence[Refresh], sent_us: int, pace: Pace
    ) -> tuple[int, set[str] | None]:
        def action(opened: _OpenMap) -> tuple[int, set[str] | None]:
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
        return self._step(action, Access.WRITE, self._among(_KEYS, keys))

    def revise(self, revisions: Sequence[Revision], pace: Pace) -> list[bool]:
        def action(opened: _OpenMap) -> list[bool]:
            changes = opened.changes(*opened.results)
            answers = list(map(changes.revise, revisions))
            opened.save(changes, pace)
            return answers

        keys = [*(r.key for r in revisions), *(part.key for r in revisions for part in r.parts)]
        removals = self._among(_REMOVALS, (key for r in revisions for key, _ in r.removals))
        return self._step(action, Access.WRITE, self._among(_KEYS, keys), removals)

    def tagged(self, tag: str, after: str, limit: int) -> list[str]:
        sql = "SELECT key FROM timeoutmap_tag WHERE map = ? AND tag = ? AND {key} > {given}"
        query = Query(sql + " ORDER BY {key} LIMIT ?", (self._name, tag, after, limit))
        return self._step(lambda opened: [key for (key,) in opened.results[0]], Access.READ, query)


def _size(key: Key) -> int:
    return len(key.value)
