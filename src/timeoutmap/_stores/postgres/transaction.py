"""A map's transactions on PostgreSQL: one round trip to read, and one more to write."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import psycopg

from ..sql import COLUMNS, Access, Query
from .schema import indexed

# A query that we give up on mustn't keep its backend while it waits for a lock.
GIVE_UP = "SET LOCAL lock_timeout = 1800"

# Writers of one map take turns from before they read until they commit, so the log's order is that
# of the commits. The server ends a writer that is frozen or cut off in between.
_BEGIN_WRITE = f"""BEGIN ISOLATION LEVEL READ COMMITTED; {GIVE_UP};
    SET LOCAL idle_in_transaction_session_timeout = 1500"""
_TAKE_TURN = "SELECT pg_advisory_xact_lock(hashtext('timeoutmap'), hashtext(%s))"
_BEGIN_READ = f"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {GIVE_UP}"

# Each query has one good plan, which the statistics of a table in such churn could only spoil.
BY_INDEX = "SET LOCAL enable_seqscan = off; SET LOCAL enable_sort = off; SET LOCAL jit = off"

_DIALECT = {
    "clock": "(extract(epoch FROM clock_timestamp()) * 1000000)::bigint",
    "queued": "(extract(epoch FROM clock_timestamp() - statement_timestamp()) * 1000)::bigint",
    "key": indexed("key"),
    "given": f"(SELECT {indexed('k')} FROM (VALUES (?)) AS given (k))",
    "lost": "(meta::json ->> 'lost')::bigint",
    "size": "octet_length",
}
# One lookup for each key. Given `key = ANY(...)`, the planner may read the whole map instead.
_AMONG = f"""ctid = ANY(ARRAY(SELECT
    (SELECT ctid FROM {{table}} WHERE map = ? AND {indexed("key")} = {indexed("k")})
    FROM json_array_elements_text(?) AS k))"""
_UNIQUE = {"timeoutmap_map": "map", "timeoutmap_log": "map, last"}


@cache
def _in_dialect(sql: str, most_bytes: int) -> str:
    among = _AMONG.format(table=sql.partition(" FROM ")[2].partition(" ")[0])
    if most_bytes:
        columns = sql.removeprefix("SELECT ").partition(" FROM ")[0].replace("value AS ", "")
        before = "sum(octet_length(text)) OVER (ROWS UNBOUNDED PRECEDING) - octet_length(text)"
        sized = f"SELECT *, {before} AS before FROM ({sql}) AS found"
        sql = f"SELECT {columns} FROM ({sized}) AS sized WHERE before < {most_bytes}"
    return sql.format(among=among, **_DIALECT).replace("?", "%s")


@cache
def _upsert(table: str, kinds: tuple[type, ...]) -> str:
    columns = COLUMNS[table].split(", ")
    # No stored text has a carriage return, so each column can travel as one string.
    arrays = [f"string_to_array(%s, E'\\r')::{'text' if k is str else 'bigint'}[]" for k in kinds]
    unique = _UNIQUE.get(table) or f"map, {indexed('key')}"
    changes = ", ".join(
        f"{column} = excluded.{column}" for column in columns[1:] if column != "key"
    )
    return f"""INSERT INTO {table} ({COLUMNS[table]})
        SELECT %s, * FROM unnest({", ".join(arrays)}) LIMIT %s
        ON CONFLICT ({unique}) DO UPDATE SET {changes}"""


class PostgresTransaction:
    """Gathers statements, and sends them together when an answer is needed."""

    def __init__(self, cursor: "psycopg.ClientCursor[Any]", access: Access, name: str) -> None:
        self.may_have_committed = False
        self._cursor, self._reads = cursor, access is Access.READ
        self._sql = [_BEGIN_READ, BY_INDEX] if self._reads else [_BEGIN_WRITE, BY_INDEX, _TAKE_TURN]
        self._args: list[object] = [] if self._reads else [name]

    def fetch(self, *queries: Query) -> list[Iterable[Any]]:
        for query in queries:
            self.execute(query)
        return self._send(commit=self._reads)[-len(queries) :]

    def execute(self, query: Query) -> None:
        self._sql.append(_in_dialect(query.sql, query.most_bytes))
        self._args += query.args

    def put(self, table: str, name: str, rows: Sequence[Sequence[object]]) -> None:
        if rows:
            self._sql.append(_upsert(table, tuple(map(type, rows[0]))))
            # The last separator keeps a lone empty string from being read as no strings at all.
            columns = ("\r".join(map(str, column)) + "\r0" for column in zip(*rows, strict=True))
            self._args += name, *columns, len(rows)

    def commit(self) -> None:
        if not self._reads:
            self.may_have_committed = True
            self._send(commit=True)

    def _send(self, commit: bool) -> list[Iterable[Any]]:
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
    """Stands for a database without maps, to one who only looks."""

    def fetch(self, *queries: Query) -> list[Iterable[Any]]:
        return [[(0, 0, None)], *([] for _ in queries[1:])]

    def execute(self, query: Query) -> None:
        raise AssertionError("it only looks")

    def put(self, table: str, name: str, rows: Sequence[Sequence[object]]) -> None:
        raise AssertionError("it only looks")
