"""The store on PostgreSQL, which keeps one connection.

A pooler such as PgBouncer may give each transaction another server, so nothing here outlasts one:
no prepared statement, no setting and no lock.
"""

import threading
import weakref
from collections.abc import Callable
from time import monotonic
from typing import Any, TypeVar, cast

import psycopg

from ..._core.clock import Clock
from ..._core.errors import StoreUnavailable
from ..._runtime import process
from ..protocols import FORMAT, Terms
from ..sql import RECORDS, Access, Transaction
from ..sql.keys import SqlKeys
from ..urls import redact
from .connection import PATIENCE_SECONDS, TooSlow, connect
from .queries import GIVE_UP, NoTables, PostgresRecords, PostgresTransaction, run_statements
from .schema import RECORDS_BY_FORMAT, inspect, prepare_to_write
from .settings import read_settings

R = TypeVar("R")

# The database's default level may be stricter. A write to a record that lost a race would then
# fail, where it should only find that the version has changed.
_BEFORE_QUERY = f"SET TRANSACTION ISOLATION LEVEL READ COMMITTED; {GIVE_UP}"

# One seek for each space, where DISTINCT would read every record.
_SPACES = f"""WITH RECURSIVE found (name) AS (SELECT min(space) FROM {RECORDS}
        UNION ALL SELECT (SELECT min(space) FROM {RECORDS} WHERE space > name)
        FROM found WHERE name IS NOT NULL)
    SELECT name FROM found WHERE name IS NOT NULL"""


def from_url(url: str, create: bool) -> "PostgresStore":
    settings = read_settings(url)
    if create:
        # Otherwise libpq takes the first host that answers, and a standby's reads can be stale.
        settings.setdefault("target_session_attrs", "read-write")
    return PostgresStore(
        {"connect_timeout": PATIENCE_SECONDS, **settings, "client_encoding": "utf8"},
        redact(url),
        create,
    )


class PostgresStore:
    gather_seconds = 0.01
    tick_us = 1

    def __init__(self, settings: dict[str, Any], label: str, create: bool) -> None:
        self.label, self._settings, self._create = label, settings, create
        self.owed_since: float | None = None
        self._lock = threading.RLock()
        self._cursor: psycopg.ClientCursor[Any] | None = None  # one serves every query
        self._closer: weakref.finalize[[], PostgresStore] | None = None
        self._format = FORMAT  # one who only looks may find an older one, or none
        process.register(self)

    def keys(self, name: str, terms: Terms | None, clock: Clock | None = None) -> SqlKeys:
        return SqlKeys(self, name, terms, clock)

    def records(self, space: str, durable: bool = True) -> PostgresRecords:
        return PostgresRecords(self._query, space)

    def names(self) -> tuple[list[str], list[str]]:
        spaces = self._query(_SPACES, {})
        maps = self._query("SELECT map FROM timeoutmap_map ORDER BY 1", {}, since_format=2)
        return [name for (name,) in maps], [space for (space,) in spaces]

    def transact(self, step: Callable[[Transaction], R], access: Access, name: str) -> R:
        made: list[PostgresTransaction] = []

        def attempt(cursor: "psycopg.ClientCursor[Any]") -> R:
            if self._format < 2:
                return step(cast(Transaction, NoTables()))
            made.append(transaction := PostgresTransaction(cursor, access, name, self._format))
            result = step(transaction)
            transaction.commit()
            return result

        return self._use(attempt, may_repeat=lambda: not (made and made[-1].may_have_committed))

    def close(self) -> None:
        with self._lock:
            self._cursor = None
            if self._closer:
                self._closer()

    def before_fork(self) -> "threading.RLock":
        return self._lock

    on_fork_locked = close

    def after_fork(self) -> None:
        # A slow query may have kept the connection from being closed. It is the parent's.
        self._lock, self._cursor = threading.RLock(), None
        if self._closer:
            self._closer.detach()

    def _query(self, sql: str, args: dict[str, Any], since_format: int = 1) -> list[Any]:
        def attempt(cursor: "psycopg.ClientCursor[Any]") -> list[Any]:
            if self._format < since_format:
                return []
            text = sql.replace(RECORDS, RECORDS_BY_FORMAT[self._format])
            rows: list[Any] = run_statements(cursor, f"{_BEFORE_QUERY}; {text}", args)[-1]
            return rows

        return self._use(attempt, may_repeat=lambda: True)

    def _use(
        self, attempt: Callable[["psycopg.ClientCursor[Any]"], R], may_repeat: Callable[[], bool]
    ) -> R:
        lock = self._take_lock()
        try:
            while True:
                was_open = self._cursor is not None
                try:
                    self.owed_since = self.owed_since or monotonic()
                    result, self.owed_since = attempt(self._connect()), None
                    return result
                except psycopg.Error as error:
                    self.close()
                    is_slow = isinstance(error, TooSlow | psycopg.errors.LockNotAvailable)
                    # An old connection may have been cut, or its tables dropped.
                    if is_slow or not (was_open and may_repeat()):
                        cause = "it did not answer in time" if is_slow else str(error)
                        cause = " ".join(cause.partition("\nLINE ")[0].split())
                        raise StoreUnavailable(f"{self.label} failed: {cause}") from None
                except BaseException:
                    self.close()  # which ends any transaction
                    raise
        finally:
            lock.release()

    def _take_lock(self) -> "threading.RLock":
        # A lock from before gevent's patch takes all greenlets for one owner, so it would let a
        # second one onto the connection while the first waits. Whoever gets such a lock replaces
        # it, and those who were waiting for it then go on to the new one.
        while (lock := self._lock).acquire(timeout=PATIENCE_SECONDS):
            if lock is self._lock:
                if type(fresh := threading.RLock()) is type(lock):
                    return lock
                self._lock = fresh
            lock.release()
        raise StoreUnavailable(f"{self.label} is not answering")

    def _connect(self) -> "psycopg.ClientCursor[Any]":
        if self._cursor is None:
            self.close()
            db = connect(self._settings)
            self._closer = weakref.finalize(self, db.close)
            self._closer.atexit = False  # the last writes are sent at exit
            if self._create:
                prepare_to_write(db, self.label)
            else:
                self._format = inspect(db, self.label)
            self._cursor = psycopg.ClientCursor(db)
        elif self._format < FORMAT:
            self._format = inspect(self._cursor.connection, self.label)
        return self._cursor
