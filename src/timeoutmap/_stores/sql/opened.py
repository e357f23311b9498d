"""One map in one transaction: its time, and the writing of what the rule has changed.

Heartbeats are as lazy as in memory. A key's deadline isn't indexed: the key is *filed* under
`look_at`, which is never later, and a sweep that finds it alive then files it anew. Its value is in
another table. So most heartbeats change three numbers in place, and touch no index.
"""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from .. import protocols
from ..protocols import BATCH, CLAIM_MS, Pace, Summary, Swept, Terms, other_terms
from . import Query, Transaction
from .rule import Changes, Key, MapTime, Meta

# While an old snapshot is open the row has many versions. Reading backwards finds the last at once.
META = "FROM timeoutmap_map WHERE map BETWEEN ? AND ? ORDER BY map DESC LIMIT 1"
REMOVALS = "SELECT {key}, made FROM timeoutmap_removal WHERE map = ? "

_HEAD = f"SELECT coalesce(?, {{clock}}), (SELECT meta {META})"
_NO_ROW = 0, (), ""


class OpenMap:
    def __init__(
        self, db: Transaction, name: str, terms: Terms | None, given_us: int | None, *queries: Query
    ) -> None:
        self.db, self.name = db, name
        ((wall_us, text),), *self.results = db.fetch(Query(_HEAD, [given_us, name, name]), *queries)
        self.exists, wall = bool(text), wall_us // 1000
        kind, pauses, _ = terms or Terms("", "forgive")
        fresh = kind, pauses, wall, wall, wall * 1000
        self.meta = Meta(**json.loads(text)) if text else Meta(*fresh)
        if terms and not terms.accepts(stored := Terms(self.meta.kind, self.meta.pauses)):
            raise other_terms(name, stored, terms)
        self.time = MapTime(self.meta, wall_us, rounding=int(given_us is None))
        # For each key that `changes` was given, what its row has: `look_at`, the marks, the value.
        self._as_read: dict[str, tuple[int, tuple[int, ...], str]] = {}

    def changes(self, rows: Iterable[Any], removals: Iterable[Any] = ()) -> Changes:
        keys = {}
        for name, look_at, deadline, seen, beat, timeout, born, valued, timed, value in rows:
            keys[name] = Key(deadline, seen, beat, timeout, born, valued, timed, value)
            self._as_read[name] = look_at, (timeout, born, valued, timed), value
        return Changes(self.meta, self.time, keys, dict(removals))

    def filed_under(self, name: str) -> int:
        look_at, _, _ = self._as_read[name]
        return look_at

    def is_due(self, deadline: int) -> bool:
        return self.time.due_at(deadline) <= self.time.now

    def wait(self, deadline: int | None) -> int | None:
        return None if deadline is None else self.time.due_at(deadline) - self.time.now

    def as_swept(self, due: list[str], wait: int | None) -> Swept:
        time = self.time
        return Swept(due, self.meta.last, wait, time.clock_us, time.is_pausing, time.stalls)

    def as_summary(self, overdue: int) -> Summary:
        meta, time = self.meta, self.time
        return Summary(
            terms=Terms(meta.kind, meta.pauses),
            wall=time.wall,
            now=time.now,
            last=meta.last,
            total=meta.total,
            live=meta.size - overdue,
            joins=meta.joins,
            timeouts=meta.timeouts,
            removals=meta.removals,
            stalls=time.stalls,
            clock_us=time.clock_us,
            tags=meta.tags,
            overdue=overdue,
            horizon=time.stops_at,
            is_pausing=time.is_pausing,
        )

    def claim_left(self, name: str, deadline: int) -> int:
        """Return for how long the batch that begins with a key is still another's."""
        is_claimed = self.meta.claimed == f"{deadline} {name}"
        return max(self.meta.claimed_until - self.time.clock_us // 1000, 0) if is_claimed else 0

    def claim(self, name: str, deadline: int, count: int) -> int:
        """Claim such a batch, unless it is another's. Return what `claim_left` did."""
        if not (left := self.claim_left(name, deadline)):
            self.meta.claimed = f"{deadline} {name}"
            self.meta.claimed_until = self.time.clock_us // 1000 + CLAIM_MS + count
        return left

    def save(self, changes: Changes, pace: Pace, wait: int | None = 0) -> None:
        db, meta = self.db, self.meta
        self._save_keys(changes)
        removals = [(name, changes.removals[name]) for name in changes.newly_removed]
        db.put("timeoutmap_removal", self.name, removals)
        self._put_or_delete("timeoutmap_tag", changes.tags)
        self.time.run_on(pace, wait)
        meta.peak = max(meta.peak, meta.size)
        if changes.lines:
            self._append(changes.lines)
        if self.time.must_forget:
            self._forget_removals()
        db.put("timeoutmap_map", self.name, [[json.dumps(vars(meta))]])

    def file_anew(self, keys: dict[str, Key]) -> None:
        """File keys that were read under their deadlines."""
        early = [
            (name, k.deadline, k.deadline, k.seen, k.beat, k.timeout, k.born, k.valued, k.timed)
            for name, k in keys.items()
            if self.filed_under(name) < k.deadline
        ]
        self.db.put("timeoutmap_deadline", self.name, early)

    def _save_keys(self, changes: Changes) -> None:
        meta, now, slack = self.meta, self.time.now, self.meta.slack
        gone, whole, put_off, values = [], [], [], {}
        for name in changes.changed:
            key = changes.keys.get(name)
            old_look_at, old_marks, old_value = self._as_read.get(name) or _NO_ROW
            if (value := key.value if key else "") != old_value:
                values[name] = value
            if key is None:
                gone.append(name)
                continue
            deadline, marks = key.deadline, (key.timeout, key.born, key.valued, key.timed)
            # A key is filed anew halfway to `look_at`, so no sweep meets one that keeps beating.
            look_at = old_look_at if 0 <= deadline - old_look_at <= old_look_at - now else deadline
            if deadline - look_at > slack:
                slack = deadline - look_at
            if look_at == old_look_at and marks == old_marks:
                put_off.append((name, deadline, key.seen, key.beat))
            else:
                whole.append((name, look_at, deadline, key.seen, key.beat, *marks))
                meta.first_look = min(meta.first_look, look_at)
        meta.slack = slack if meta.size else 0
        self._delete("timeoutmap_deadline", gone)
        self.db.put("timeoutmap_deadline", self.name, whole)
        self.db.put_off(self.name, put_off)
        self._put_or_delete("timeoutmap_value", values)

    def _put_or_delete(self, table: str, texts: dict[str, str]) -> None:
        self._delete(table, [name for name, text in texts.items() if not text])
        self.db.put(table, self.name, [(name, text) for name, text in texts.items() if text])

    def _delete(self, table: str, keys: list[str]) -> None:
        if keys:
            sql = f"DELETE FROM {table} WHERE {{among}}"
            self.db.execute(Query(sql, (self.name, json.dumps(keys))))

    def _append(self, lines: list[str]) -> None:
        meta, previous, text = self.meta, self.meta.last, "\n".join(lines)
        meta.last = max(previous, self.time.clock_us) + len(lines)
        meta.total, meta.bytes = meta.total + len(lines), meta.bytes + len(text)
        self.db.put("timeoutmap_log", self.name, [(previous, meta.last, meta.total, text)])
        kept = max(protocols.LOG_EVENTS, 4 * meta.peak)
        # The margin saves most writes the round trip that trimming takes.
        if meta.total - meta.trimmed > kept + 2 * BATCH or meta.bytes > protocols.LOG_BYTES:
            self._trim_log(kept)

    def _trim_log(self, kept: int) -> None:
        meta, trim_to = self.meta, 0
        old_id = self.time.clock_us - protocols.LOG_GRACE_MS * 1000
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
            yield from (rows := self.db.fetch(query)[0])
            if len(rows) < limit:
                return
            after, _, _ = rows[-1]

    def _forget_removals(self) -> None:
        meta, span_us = self.meta, protocols.REMEMBERED_MS * 1000
        query = Query(f"{REMOVALS} AND made >= 0 ORDER BY made LIMIT {BATCH + 1}", [self.name])
        oldest = self.db.fetch(query)[0]
        due = {key: made for key, made in oldest[:BATCH] if made + span_us <= self.time.clock_us}
        self._delete("timeoutmap_removal", list(due))
        meta.forgotten = max([meta.forgotten, *due.values()])
        kept = [made for _, made in oldest[len(due) :]]
        # A second later than need be, so that under steady churn they go in batches.
        meta.forget_at = kept[0] + span_us + 1_000_000 if kept else 0
