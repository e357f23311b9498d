"""A map's atomic steps on SQLite. `keys.lua` holds the same steps for Redis."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from sqlite3 import Connection
from typing import Any, TypeVar

from . import protocols
from .protocols import (
    BATCH,
    BATCH_BYTES,
    Beat,
    Entry,
    Mode,
    Revision,
    Row,
    Summary,
    Swept,
    Terms,
    other_terms,
)

R = TypeVar("R")

_PLAIN = Beat()
_ROWS = "SELECT key, deadline, seen, value FROM keys WHERE map = ? AND "
_AMONG = "key IN (SELECT value FROM json_each(?))"
_ENTRIES = "SELECT previous, last, total, text FROM log WHERE map = ? "


def read_clock(db: Connection) -> int:
    days: float = db.execute("SELECT julianday('now') - 2440587.5").fetchone()[0]
    return round(days * 86_400_000)


@dataclass
class Meta:
    kind: str
    pauses: str
    wall: int  # at the last write
    horizon: int
    last: int
    lost: int = 0
    total: int = 0
    trimmed: int = 0
    bytes: int = 0
    size: int = 0
    peak: int = 0
    joins: int = 0
    timeouts: int = 0
    removals: int = 0
    stalls: int = 0


class Step:
    """One transaction on one map."""

    def __init__(self, db: Connection, name: str, terms: Terms | None) -> None:
        self.db, self.name, self.wall = db, name, read_clock(db)
        self.lines: list[str] = []
        found = db.execute("SELECT meta FROM maps WHERE name = ?", [name]).fetchone()
        self.exists = bool(found)
        if found:
            self.meta = meta = Meta(**json.loads(found[0]))
            if terms and terms != (meta.kind, meta.pauses):
                raise other_terms(name, Terms(meta.kind, meta.pauses), terms)
        else:
            self.meta = meta = Meta(*terms or ("", ""), self.wall, self.wall, self.wall * 1000)
        if (back := meta.wall - self.wall) > 0:  # the clock was set back
            meta.lost -= back
            meta.horizon -= back
        self.forgives = meta.pauses == "forgive"
        self.now = (min(self.wall, meta.horizon) if self.forgives else self.wall) - meta.lost

    def rows(self, condition: str, *args: object) -> Iterable[Row]:
        return map(Row._make, self.db.execute(_ROWS + condition, (self.name, *args)))

    def put(self, rows: list[tuple[str, str, int, int, int, str]]) -> None:
        self.db.executemany("REPLACE INTO keys VALUES (?, ?, ?, ?, ?, ?)", rows)

    def delete(self, keys: Iterable[str]) -> None:
        query = "DELETE FROM keys WHERE map = ? AND " + _AMONG
        self.meta.size -= self.db.execute(query, (self.name, json.dumps(list(keys)))).rowcount

    def leave(self, rows: list[Row]) -> None:
        self.delete(row.key for row in rows)
        for key, deadline, seen, value in rows:
            late = deadline < self.now
            self.meta.timeouts += late
            self.meta.removals += not late
            self.lines.append(f"{'T' if late else 'R'}\t{key}\t{seen}\t{value}")

    def wait(self) -> int | None:
        query = "SELECT min(deadline) + 1 - ? FROM keys WHERE map = ?"
        wait: int | None = self.db.execute(query, (self.now, self.name)).fetchone()[0]
        return wait

    def is_settled(self, max_advance_ms: int) -> bool:
        """Whether the stored time can stay as it is for now."""
        running = not self.forgives or self.meta.horizon - self.wall > max_advance_ms // 2
        return self.exists and running and self.meta.wall <= self.wall

    def save(self, max_advance_ms: int) -> None:
        meta = self.meta
        meta.stalls += self.forgives and self.wall > meta.horizon and meta.size > 0
        meta.wall, meta.lost = self.wall, self.wall - self.now
        meta.horizon = max(meta.horizon, self.wall + max_advance_ms)
        meta.peak = max(meta.peak, meta.size)
        if self.lines:
            self._append()
        self.db.execute("REPLACE INTO maps VALUES (?, ?)", (self.name, json.dumps(vars(meta))))

    def _append(self) -> None:
        meta, previous = self.meta, self.meta.last
        meta.last = max(previous, self.wall * 1000) + len(self.lines)
        meta.total += len(self.lines)
        meta.bytes += len(text := "\n".join(self.lines))
        entry = self.name, previous, meta.last, meta.total, text
        self.db.execute("INSERT INTO log VALUES (?, ?, ?, ?, ?)", entry)
        oldest = "SELECT last, total, length(text) FROM log WHERE map = ? ORDER BY last LIMIT 1"
        most = max(protocols.LOG_EVENTS, 4 * meta.peak) + 2 * BATCH
        while (long := meta.total - meta.trimmed > most) or meta.bytes > protocols.LOG_BYTES:
            last, total, size = self.db.execute(oldest, [self.name]).fetchone()
            if not long and last > (self.wall - protocols.LOG_GRACE_MS) * 1000:
                break
            meta.trimmed, meta.bytes = total, meta.bytes - size
            self.db.execute("DELETE FROM log WHERE map = ? AND last = ?", (self.name, last))


class SQLiteKeys:
    def __init__(
        self,
        run: Callable[[Callable[[Connection], Any], bool], Any],
        name: str,
        terms: Terms | None,
    ) -> None:
        self._run, self._name, self._terms = run, name, terms

    def _do(self, action: Callable[[Step], R], max_advance_ms: int | None = None) -> R:
        """Run `action`. With a `max_advance_ms`, it writes."""

        def transaction(db: Connection) -> R:
            result = action(step := Step(db, self._name, self._terms))
            if max_advance_ms is not None:
                step.save(max_advance_ms)
            return result

        result: R = self._run(transaction, max_advance_ms is not None)
        return result

    def summary(self) -> Summary | None:
        def action(step: Step) -> Summary | None:
            query = "SELECT count(*) FROM keys WHERE map = ? AND deadline < ?"
            m, (overdue,) = step.meta, step.db.execute(query, (step.name, step.now)).fetchone()
            counts = m.size - overdue, m.joins, m.timeouts, m.removals, m.stalls
            summary = Summary(
                Terms(m.kind, m.pauses), step.wall, step.now, m.last, m.total, *counts
            )
            return summary if step.exists else None

        return self._do(action)

    def get(self, keys: Sequence[str]) -> tuple[int, int, list[Row]]:
        return self._do(lambda step: (step.now, step.wall, [*step.rows(_AMONG, json.dumps(keys))]))

    def scan(self, position: str, limit: int) -> tuple[int, list[Row], str]:
        def action(step: Step) -> tuple[int, list[Row], str]:
            rows = list(step.rows("key > ? ORDER BY key LIMIT ?", position, limit))
            return step.now, rows, rows[-1].key if len(rows) == limit else ""

        return self._do(action)

    def log(self, after: int) -> tuple[int, list[Entry]]:
        def action(step: Step) -> tuple[int, list[Entry]]:
            query = _ENTRIES + "AND last > ? ORDER BY last LIMIT ?"
            entries = map(Entry._make, step.db.execute(query, (step.name, after, BATCH)))
            return step.meta.last, _within_bytes(entries, BATCH_BYTES // 8)

        return self._do(action)

    def tail(self, count: int) -> list[Entry]:
        query, args = _ENTRIES + "ORDER BY last DESC LIMIT ?", (self._name, count)
        return self._do(
            lambda step: _within_bytes(map(Entry._make, step.db.execute(query, args)), BATCH)
        )

    def write(
        self, beats: Mapping[str, Beat | None], mode: Mode, timeout: int, max_advance_ms: int
    ) -> list[str | None]:
        def action(step: Step) -> list[str | None]:
            name, wall, now = step.name, step.wall, step.now
            query = "SELECT key, deadline, seen, value, timeout FROM keys WHERE map = ? AND "
            stored = {row[0]: row for row in step.db.execute(query + _AMONG, (name, among))}
            if overdue := [key for key, row in stored.items() if row[1] < now]:
                step.leave([Row(*stored.pop(key)[:4]) for key in overdue])
            rows, gone = [], len(step.lines)
            for key, beat in beats.items():
                old = stored.get(key)
                if mode == ("if-absent" if old else "if-present"):
                    continue
                value, own, seen = beat or _PLAIN
                dated, seen = seen, min(seen or wall, wall)
                if old:
                    value, own = value or old[3], own or old[4]
                deadline = now - (wall - seen) + (own or timeout)
                if dated and (deadline <= now or (old and seen < old[2])):
                    continue
                rows.append((name, key, deadline, seen, own, value))
                if not old:
                    step.lines.append(f"J\t{key}\t{seen}\t{value}")
            step.put(rows)
            step.meta.joins += len(step.lines) - gone
            step.meta.size += len(step.lines) - gone
            return [] if mode == "always" else [(old := stored.get(k)) and old[3] for k in beats]

        among = json.dumps(list(beats))
        return self._do(action, max_advance_ms)

    def take(self, keys: Sequence[str], max_advance_ms: int) -> list[Row]:
        def action(step: Step) -> list[Row]:
            step.leave(rows := list(step.rows(_AMONG, json.dumps(keys))))
            return [row for row in rows if row.deadline >= step.now]

        return self._do(action, max_advance_ms)

    def sweep(self, max_advance_ms: int) -> Swept:
        def glance(step: Step) -> Swept | None:
            wait = step.wait()
            quiet = step.is_settled(max_advance_ms) and (wait is None or wait > 0)
            return Swept([], step.meta.last, wait) if quiet else None

        def action(db: Connection) -> Swept:
            step = Step(db, self._name, self._terms)
            overdue = step.rows("deadline < ? ORDER BY deadline LIMIT ?", step.now, BATCH)
            rows = _within_bytes(overdue, BATCH_BYTES)
            if step.meta.kind == "map":
                step.leave(rows)
            step.save(max_advance_ms)
            return Swept([row.key for row in rows], step.meta.last, step.wait())

        # Most polls find nothing to do, and so needn't queue for the one writer's place.
        swept: Swept = self._do(glance) or self._run(action, True)
        return swept

    def revise(self, revisions: Sequence[Revision], max_advance_ms: int) -> list[bool]:
        def action(step: Step) -> list[bool]:
            among = json.dumps([revision.key for revision in revisions])
            stored = {row.key: row.value for row in step.rows(_AMONG, among)}
            fit = [each for each in revisions if stored.get(each.key, "") == each.old]
            step.delete(each.key for each in fit if not each.new)
            step.put([(step.name, r.key, r.deadline, step.wall, 0, r.new) for r in fit if r.new])
            step.meta.size += sum(bool(each.new and not each.old) for each in fit)
            step.lines += [f"C\t{r.key}\t{step.wall}\t{r.new}" for r in fit if r.logged]
            return [stored.get(each.key, "") in (each.old, each.new) for each in revisions]

        return self._do(action, max_advance_ms)


def _within_bytes(rows: Iterable[Any], limit: int) -> list[Any]:
    """Take rows, whose last field is their text, until that reaches `limit`."""
    taken = []
    for row in rows:
        taken.append(row)
        if (limit := limit - len(row[-1])) <= 0:
            break
    return taken
