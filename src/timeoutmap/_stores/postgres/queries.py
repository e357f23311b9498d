"""The queries on PostgreSQL.

A map's transaction takes one round trip to read, and one more to write. Each step on records is one
statement, so none waits for a client.
"""

import json
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import psycopg

from ..protocols import BATCH, FORMAT, Record, Swap
from ..sql import COLUMNS, RECORDS, Access, Query
from .schema import FORMAT_2_AS_3, in_full, indexed

# A query that we give up on mustn't keep its backend while it waits for a lock.
GIVE_UP = "SET LOCAL lock_timeout = 1800"

# Writers of one map take turns from before they read until they commit, so the log's order is that
# of the commits. The server ends a writer that is frozen or cut off in between.
_BEGIN_WRITE = f"""BEGIN ISOLATION LEVEL READ COMMITTED; {GIVE_UP};
    SET LOCAL idle_in_transaction_session_timeout = 1500"""
_TAKE_TURN = "SELECT pg_advisory_xact_lock(hashtext('timeoutmap'), hashtext(%s))"
# That misses one that is frozen while a big reply is being sent to it, so those who wait end it.
_END_FROZEN = """ROLLBACK; SELECT pg_terminate_backend(pid)
    FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'advisory' AND granted AND datname = current_database()
        AND classid = hashtext('timeoutmap')::oid AND objid = hashtext(%s)::oid
        AND wait_event = 'ClientWrite' AND query_start < clock_timestamp() - interval '1.5 s'"""
_BEGIN_READ = f"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {GIVE_UP}"

# Each query has one good plan, which the statistics of a table in such churn could only spoil.
BY_INDEX = "SET LOCAL enable_seqscan = off; SET LOCAL enable_sort = off; SET LOCAL jit = off"

_DIALECT = {
    "clock": "(extract(epoch FROM clock_timestamp()) * 1000000)::bigint",
    "key": "coalesce(long_key, key)",
    "given": f"(SELECT {indexed('k')} FROM (VALUES (?)) AS given (k))",
    "first_look": "(meta::json ->> 'first_look')::bigint",
    "size": "octet_length",
}
# One lookup for each key. Given `key = ANY(...)`, the planner may read the whole map instead.
_AMONG = f"""ctid = ANY(ARRAY(SELECT
    (SELECT ctid FROM {{table}} WHERE map = ? AND key = {indexed("wanted")})
    FROM json_array_elements_text(?) AS wanted))"""
_UNIQUE = {"timeoutmap_map": "map", "timeoutmap_log": "map, last"}


def _given(names: Sequence[str], kinds: Sequence[type]) -> str:
    """No stored text has a carriage return, so each column can travel as one string."""
    arrays = [f"string_to_array(%s, E'\\r')::{'text' if k is str else 'bigint'}[]" for k in kinds]
    return f"unnest({', '.join(arrays)}) AS new ({', '.join(names)})"


def _as_columns(rows: Sequence[Sequence[object]]) -> list[str]:
    return ["\r".join(map(str, column)) for column in zip(*rows, strict=True)]


_PUT_OFF = f"""UPDATE timeoutmap_deadline AS old
    SET deadline = new.deadline, seen = new.seen, beat = new.beat
    FROM {_given(["key", "deadline", "seen", "beat"], [str, int, int, int])}
    WHERE old.ctid = (SELECT ctid FROM timeoutmap_deadline
        WHERE map = %s AND key = {indexed("new.key")})"""


@cache
def _in_dialect(sql: str, most_bytes: int) -> str:
    table = sql.partition(" WHERE {among}")[0].rpartition(" FROM ")[2].partition(" ")[0]
    if most_bytes:
        before = "sum(octet_length(text)) OVER (ROWS UNBOUNDED PRECEDING) - octet_length(text)"
        sized = f"SELECT *, {before} AS before FROM ({sql}) AS found"
        sql = f"SELECT * FROM ({sized}) AS sized WHERE before < {most_bytes}"
    return sql.format(among=_AMONG.format(table=table), **_DIALECT).replace("?", "%s")


@cache
def _upsert(table: str, kinds: tuple[type, ...]) -> str:
    names = COLUMNS[table].split(", ")[1:]
    fields = {name: name for name in names}
    changes = ", ".join(f"{name} = excluded.{name}" for name in names if name != "key")
    if "key" in fields:
        fields |= {"key": indexed("key"), "long_key": in_full("key")}
    return f"""INSERT INTO {table} (map, {", ".join(fields)})
        SELECT %s, {", ".join(fields.values())} FROM {_given(names, kinds)}
        ON CONFLICT ({_UNIQUE.get(table, "map, key")}) DO UPDATE SET {changes}"""


class PostgresTransaction:
    """Gathers statements, and sends them together when an answer is needed."""

    def __init__(
        self, cursor: "psycopg.ClientCursor[Any]", access: Access, name: str, format: int
    ) -> None:
        self.may_have_committed = False
        self._cursor, self._name, self._reads = cursor, name, access is Access.READ
        self._views = "" if format == FORMAT else FORMAT_2_AS_3
        self._sql = [_BEGIN_READ, BY_INDEX] if self._reads else [_BEGIN_WRITE, BY_INDEX, _TAKE_TURN]
        self._args: list[object] = [] if self._reads else [name]

    def fetch(self, *queries: Query) -> list[list[Any]]:
        for query in queries:
            self.execute(query)
        try:
            results = self._send(commit=self._reads)[-len(queries) :]
        except psycopg.errors.LockNotAvailable:
            self._cursor.execute(_END_FROZEN, [self._name])
            raise
        return [  # a query with a limit in bytes has had their sum added
            [row[:-1] for row in rows] if query.most_bytes else rows
            for query, rows in zip(queries, results, strict=True)
        ]

    def execute(self, query: Query) -> None:
        self._sql.append(self._views + _in_dialect(query.sql, query.most_bytes))
        self._args += query.args

    def put(self, table: str, name: str, rows: Sequence[Sequence[object]]) -> None:
        if rows:
            self._sql.append(_upsert(table, tuple(map(type, rows[0]))))
            self._args += name, *_as_columns(rows)

    def put_off(self, name: str, rows: Sequence[tuple[str, int, int, int]]) -> None:
        if rows:
            self._sql.append(_PUT_OFF)
            self._args += *_as_columns(rows), name

    def commit(self) -> None:
        if not self._reads:
            self.may_have_committed = True
            self._send(commit=True)

    def _send(self, commit: bool) -> list[list[Any]]:
        sql, args, self._sql, self._args = self._sql, self._args, [], []
        return run_statements(self._cursor, ";".join([*sql, *["COMMIT"] * commit]), args)


def run_statements(cursor: "psycopg.ClientCursor[Any]", sql: str, args: Any) -> list[Any]:
    """Run several statements in one round trip, and return the rows of those that give any."""
    cursor.execute(sql, args)
    results = []
    while True:
        if cursor.pgresult and cursor.pgresult.nfields:
            results.append(cursor.fetchall())
        if not cursor.nextset():
            return results


class NoTables:
    """Stands for a database without maps, to one who only looks, and so does nothing but fetch."""

    def fetch(self, *queries: Query) -> list[list[Any]]:
        return [[(0, None)], *([] for _ in queries[1:])]  # a clock with no `meta`, and no rows


_NOW_MS = "(extract(epoch FROM clock_timestamp()) * 1000 - 0.5)::bigint"
_COLUMNS = "id, version, wake, task, body"
_SELECT = f"SELECT {_COLUMNS} FROM {RECORDS} WHERE space = %(space)s"
_WAKING = f"FROM {RECORDS} WHERE space = %(space)s AND wake IS NOT NULL"
_GIVEN = """json_to_recordset(%(rows)s::json)
    AS new (id text COLLATE "C", expected text, version text, wake bigint, task text, body text)"""
# A row that another writer has locked counts as changed. Waiting for it could deadlock.
_THAT_FIT = f"""{_GIVEN}, LATERAL (SELECT ctid AS place FROM {RECORDS}
        WHERE space = %(space)s AND id = new.id AND version = new.expected FOR UPDATE SKIP LOCKED)
    AS found WHERE old.ctid = found.place RETURNING old.id"""
_INSERT_ONE = f"""INSERT INTO {RECORDS}
    VALUES (%(space)s, %(id)s, %(version)s, %(wake)s, %(task)s, %(body)s)
    ON CONFLICT DO NOTHING RETURNING 1"""
_WRITES = {
    "insert": f"""INSERT INTO {RECORDS} SELECT %(space)s, {_COLUMNS} FROM {_GIVEN}
        ORDER BY id ON CONFLICT DO NOTHING RETURNING id""",
    "update": f"""{BY_INDEX}; UPDATE {RECORDS} AS old
        SET version = new.version, wake = new.wake, task = new.task, body = new.body
        FROM {_THAT_FIT}""",
    "delete": f"{BY_INDEX}; DELETE FROM {RECORDS} AS old USING {_THAT_FIT}",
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
            SELECT now, (SELECT wake FROM {RECORDS}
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
