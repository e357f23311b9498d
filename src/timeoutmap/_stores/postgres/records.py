"""Sets of records on PostgreSQL. Each step is one statement, so none waits for a client."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from ..protocols import BATCH, Record, Swap
from .transaction import BY_INDEX

_NOW_MS = "(extract(epoch FROM clock_timestamp()) * 1000 - 0.5)::bigint"
_COLUMNS = "id, version, wake, task, body"
_SELECT = f"SELECT {_COLUMNS} FROM timeoutmap_record WHERE space = %(space)s"
_WAKING = "FROM timeoutmap_record WHERE space = %(space)s AND wake IS NOT NULL"
_GIVEN = """json_to_recordset(%(rows)s::json)
    AS new (id text COLLATE "C", expected text, version text, wake bigint, task text, body text)"""
# A row that another writer has locked counts as changed. Waiting for it could deadlock.
_THAT_FIT = f"""{_GIVEN}, LATERAL (SELECT ctid AS place FROM timeoutmap_record
        WHERE space = %(space)s AND id = new.id AND version = new.expected FOR UPDATE SKIP LOCKED)
    AS found WHERE old.ctid = found.place RETURNING old.id"""
_INSERT_ONE = """INSERT INTO timeoutmap_record
    VALUES (%(space)s, %(id)s, %(version)s, %(wake)s, %(task)s, %(body)s)
    ON CONFLICT DO NOTHING RETURNING 1"""
_WRITES = {
    "insert": f"""INSERT INTO timeoutmap_record SELECT %(space)s, {_COLUMNS} FROM {_GIVEN}
        ORDER BY id ON CONFLICT DO NOTHING RETURNING id""",
    "update": f"""{BY_INDEX}; UPDATE timeoutmap_record AS old
        SET version = new.version, wake = new.wake, task = new.task, body = new.body
        FROM {_THAT_FIT}""",
    "delete": f"{BY_INDEX}; DELETE FROM timeoutmap_record AS old USING {_THAT_FIT}",
}


class PostgresRecords:
    def __init__(self, query: Callable[[str, dict[str, Any]], list[Any]], space: str) -> None:
        self._ask, self._space = query, space

    def _query(self, sql: str, **args: Any) -> list[Any]:
        return self._ask(sql, {"space": self._space, **args})

    def get(self, ids: Sequence[str]) -> tuple[int, list[Record]]:
        # One lookup for each id. Given `id = ANY(...)`, the planner may read the whole set instead.
        sql = f"""SELECT {_NOW_MS}, r.* FROM unnest(%(ids)s::text[]) AS wanted
            LEFT JOIN LATERAL ({_SELECT} AND id = wanted LIMIT 1) AS r ON true"""
        rows = self._query(sql, ids=list(dict.fromkeys(ids)) or [None])
        return rows[0][0] if rows else 0, [Record(*row[1:]) for row in rows if row[1] is not None]

    def scan(self, position: str) -> tuple[list[Record], str]:
        rows = self._query(f"{_SELECT} AND id > %(id)s ORDER BY id LIMIT {BATCH}", id=position)
        return [Record(*row) for row in rows], rows[-1][0] if len(rows) == BATCH else ""

    def earliest(self, limit: int, now: int | None) -> tuple[int, list[Record], int | None]:
        sql = f"""{BY_INDEX};
            WITH clock AS MATERIALIZED (SELECT coalesce(%(now)s::bigint, {_NOW_MS}) AS now)
            SELECT now, (SELECT wake FROM timeoutmap_record
                WHERE space = %(space)s AND wake > now ORDER BY wake LIMIT 1), r.*
            FROM clock LEFT JOIN LATERAL ({_SELECT} AND wake <= now
                ORDER BY wake LIMIT %(limit)s) AS r ON true"""
        rows = self._query(sql, now=now, limit=limit)
        return rows[0][0], [Record(*row[2:]) for row in rows if row[2] is not None], rows[0][1]

    def by_wake(self, limit: int, now: int) -> list[tuple[str, str]]:
        sql = f"SELECT task, id {_WAKING} AND wake <= %(now)s ORDER BY wake LIMIT %(limit)s"
        return self._query(f"{BY_INDEX}; {sql}", now=now, limit=limit)

    def by_task(self, tasks: Sequence[str], limit: int, now: int) -> list[tuple[int, str, str]]:
        sql = f"""{BY_INDEX};
            SELECT r.* FROM unnest(%(tasks)s::text[]) AS name, LATERAL (
                SELECT wake, task, id {_WAKING} AND task COLLATE "C" = name AND wake + 0 <= %(now)s
                ORDER BY wake + 0 LIMIT %(limit)s) AS r"""
        return self._query(sql, tasks=list(tasks), now=now, limit=limit)

    def swap(self, swaps: Sequence[Swap]) -> list[bool]:
        match swaps:
            case [Swap(_, "", Record() as first)] if self._query(_INSERT_ONE, **first._asdict()):
                return [True]
        by_kind: dict[str, list[dict[str, Any]]] = {}
        for id, expected, new in swaps:
            kind = "delete" if new is None else "update" if expected else "insert"
            row = {**(new._asdict() if new else {}), "id": id, "expected": expected}
            by_kind.setdefault(kind, []).append(row)
        done: set[str] = set()
        for kind, rows in by_kind.items():
            text = json.dumps(rows, ensure_ascii=False)  # a SQL_ASCII database refuses escapes
            done.update(id for (id,) in self._query(_WRITES[kind], rows=text))
        # A repeated write finds its own version there.
        doubtful = [swap for swap in swaps if swap.id not in done]
        versions = (
            {r.id: r.version for r in self.get([s.id for s in doubtful])[1]} if doubtful else {}
        )
        done.update(id for id, _, new in doubtful if versions.get(id) == (new and new.version))
        return [swap.id in done for swap in swaps]
