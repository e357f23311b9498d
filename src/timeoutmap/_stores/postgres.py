"""PostgreSQL as a store. It holds records, and so jobs, but no maps."""

import json
import threading
import weakref
from collections.abc import Collection, Generator, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from .._core.errors import InvalidValue, StoreUnavailable
from .._runtime import process
from . import has_stray_at, redact
from .protocols import BATCH, FORMAT, Keys, Record, Swap, Terms, newer_format

_PATIENCE_SECONDS = 2  # the least that libpq takes for connecting
_NOW = "(extract(epoch FROM clock_timestamp()) * 1000 - 0.5)::bigint"
_SCHEMA = f"""
SELECT pg_advisory_xact_lock(hashtext('timeoutmap'));
CREATE TABLE IF NOT EXISTS timeoutmap_format AS SELECT {FORMAT} AS format;
CREATE TABLE IF NOT EXISTS timeoutmap_records (
    space text COLLATE "C", id text COLLATE "C", version text NOT NULL, wake bigint,
    task text NOT NULL, body text NOT NULL, PRIMARY KEY (space, id));
CREATE INDEX IF NOT EXISTS timeoutmap_records_by_wake ON timeoutmap_records (space, wake)
"""


def from_url(url: str, create: bool) -> "PostgresStore":
    try:
        settings = conninfo_to_dict(url)
    except psycopg.Error:  # its text may quote the password
        settings = None
    if settings is None or has_stray_at(url) or "@" in str(settings.get("host")):
        raise InvalidValue(
            f"{redact(url)} is not like postgresql://user:password@host/database; "
            "check its options, and percent-encode the password"
        )
    return PostgresStore(
        {"connect_timeout": _PATIENCE_SECONDS, **settings, "client_encoding": "utf8"},
        redact(url),
        create,
    )


class _NoTables(Exception):
    pass


class _TooSlow(psycopg.OperationalError):
    pass


class _Connection(psycopg.Connection[Any]):
    """psycopg would wait for a frozen server for ever."""

    def wait(self, gen: Any, *args: Any, **options: Any) -> Any:
        def impatient() -> Generator[Any, Any, Any]:
            ends, ready = monotonic() + _PATIENCE_SECONDS, None
            try:
                while True:
                    ready = yield gen.send(ready)
                    if not ready and monotonic() > ends:
                        raise _TooSlow("the server did not answer in time")
            except StopIteration as done:
                return done.value

        return super().wait(impatient(), *args, **options)


class PostgresStore:
    gather_seconds = 0.0

    def __init__(self, settings: dict[str, Any], label: str, create: bool) -> None:
        self.label, self._settings, self._create = label, settings, create
        self._lock = threading.RLock()
        self._db: psycopg.Cursor[Any] | None = None  # one cursor serves every query
        self._closer: weakref.finalize[[], PostgresStore] | None = None
        process.register(self)

    def keys(self, name: str, terms: Terms | None) -> Keys:
        raise InvalidValue(f"{self.label} can hold jobs but not maps; use SQLite or Redis")

    def records(self, space: str) -> "PostgresRecords":
        return PostgresRecords(self, space)

    def names(self) -> tuple[list[str], list[str]]:
        spaces = self.query("SELECT DISTINCT space FROM timeoutmap_records ORDER BY 1", {})
        return [], [space for (space,) in spaces]

    def close(self) -> None:
        with self._lock:
            self._db = None
            if self._closer:
                self._closer()

    on_fork_locked = close

    def before_fork(self) -> "threading.RLock":
        return self._lock

    def after_fork(self) -> None:
        # A slow query may have kept the connection from being closed. It is the parent's.
        self._lock, self._db = threading.RLock(), None
        if self._closer:
            self._closer.detach()

    def query(self, sql: str, args: dict[str, Any]) -> list[Any]:
        if not self._lock.acquire(timeout=_PATIENCE_SECONDS):
            raise StoreUnavailable(f"{self.label} is not answering")
        try:
            while True:
                was_open = self._db is not None
                try:
                    return self._connect().execute(sql, args).fetchall()
                except _NoTables:  # a viewer finds an empty store
                    self.close()
                    return []
                except psycopg.Error as error:
                    self.close()
                    # An old connection may have been cut, or its tables dropped.
                    if not was_open or isinstance(error, _TooSlow):
                        cause = " ".join(str(error).split())
                        raise StoreUnavailable(f"{self.label} failed: {cause}") from error
        finally:
            self._lock.release()

    def _connect(self) -> psycopg.Cursor[Any]:
        if self._db is None:
            self.close()
            # Prepared statements don't survive a pooler.
            db = _Connection.connect(autocommit=True, prepare_threshold=None, **self._settings)
            self._closer = weakref.finalize(self, db.close)
            self._closer.atexit = False  # the last outcomes are stored at exit
            # Or each query that we give up on would keep its backend while it waits for a lock.
            with suppress(psycopg.ProgrammingError, psycopg.DataError):  # not every server can
                db.execute("SET client_connection_check_interval = 500")
            tables = "SELECT to_regclass('timeoutmap_format'), to_regclass('timeoutmap_records')"
            if not all(db.execute(tables).fetchall()[0]):
                if not self._create:
                    raise _NoTables
                db.execute(_SCHEMA)
            for (found,) in db.execute(
                f"SELECT format FROM timeoutmap_format WHERE format > {FORMAT}"
            ):
                raise newer_format(self.label, found)
            self._db = db.cursor()
        return self._db


_COLUMNS = "id, version, wake, task, body"
_SELECT = f"SELECT {_COLUMNS} FROM timeoutmap_records WHERE space = %(space)s"
_GIVEN = """json_to_recordset(%(rows)s::json)
    AS new (id text COLLATE "C", expected text, version text, wake bigint, task text, body text)"""
# A row that another writer has locked counts as changed. Waiting for it could deadlock.
_FITS = """old.space = %(space)s AND old.id = new.id AND old.version = new.expected
    AND old.id = ANY(ARRAY(SELECT id FROM timeoutmap_records
        WHERE space = %(space)s AND id = ANY(%(ids)s) FOR UPDATE SKIP LOCKED)) RETURNING old.id"""
_INSERT_ONE = """INSERT INTO timeoutmap_records
    VALUES (%(space)s, %(id)s, %(version)s, %(wake)s, %(task)s, %(body)s)
    ON CONFLICT DO NOTHING RETURNING 1"""
_WRITES = {
    "insert": f"""INSERT INTO timeoutmap_records SELECT %(space)s, {_COLUMNS} FROM {_GIVEN}
        ORDER BY id ON CONFLICT DO NOTHING RETURNING id""",
    "update": f"""UPDATE timeoutmap_records AS old
        SET version = new.version, wake = new.wake, task = new.task, body = new.body
        FROM {_GIVEN} WHERE {_FITS}""",
    "delete": f"DELETE FROM timeoutmap_records AS old USING {_GIVEN} WHERE {_FITS}",
}


class PostgresRecords:
    def __init__(self, store: PostgresStore, space: str) -> None:
        self._store, self._space = store, space

    def _query(self, sql: str, **args: Any) -> list[Any]:
        return self._store.query(sql, {"space": self._space, **args})

    def get(self, ids: Sequence[str]) -> tuple[int, list[Record]]:
        which = "id = %(ids)s" if len(ids) == 1 else "id = ANY(%(ids)s)"
        sql = f"SELECT {_NOW}, r.* FROM (SELECT) one LEFT JOIN ({_SELECT} AND {which}) r ON true"
        rows = self._query(sql, ids=ids[0] if len(ids) == 1 else list(ids))
        return rows[0][0] if rows else 0, [Record(*row[1:]) for row in rows if row[1] is not None]

    def scan(self, position: str) -> tuple[list[Record], str]:
        rows = self._query(f"{_SELECT} AND id > %(id)s ORDER BY id LIMIT {BATCH}", id=position)
        return [Record(*row) for row in rows], rows[-1][0] if len(rows) == BATCH else ""

    def due(
        self, skip: Collection[str], limit: int, now: int | None
    ) -> tuple[int, list[Record], int | None]:
        sql = f"""
            WITH clock AS MATERIALIZED (SELECT coalesce(%(now)s::bigint, {_NOW}) AS now)
            SELECT now, (SELECT min(wake) FROM timeoutmap_records
                WHERE space = %(space)s AND wake > now), r.*
            FROM clock LEFT JOIN LATERAL ({_SELECT} AND wake <= now AND task <> ALL(%(skip)s)
                ORDER BY wake LIMIT %(limit)s) AS r ON true"""
        rows = self._query(sql, now=now, skip=list(skip), limit=limit)
        return rows[0][0], [Record(*row[2:]) for row in rows if row[2] is not None], rows[0][1]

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
            ids = [row["id"] for row in rows]
            text = json.dumps(rows, ensure_ascii=False)  # a SQL_ASCII database refuses escapes
            done.update(id for (id,) in self._query(_WRITES[kind], rows=text, ids=ids))
        # A repeated write finds its own version there.
        doubtful = [swap for swap in swaps if swap.id not in done]
        versions = (
            {r.id: r.version for r in self.get([s.id for s in doubtful])[1]} if doubtful else {}
        )
        done.update(id for id, _, new in doubtful if versions.get(id) == (new and new.version))
        return [swap.id in done for swap in swaps]
