"""A SQLite file as a store: the connection, the schema, and the records."""

import json
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from ..._core.clock import Clock
from ..._core.errors import InvalidValue, StoreUnavailable
from ..._runtime import process
from ..protocols import BATCH, PATIENCE_SECONDS, NoSuchFile, Record, Swap, Terms
from ..sql import COLUMNS, RECORDS, Access, Query, Transaction
from ..sql.keys import SqlKeys
from ..urls import redact
from .rows import insert, select, select_within
from .schema import not_ours, prepare_to_look, prepare_to_write

R = TypeVar("R")

_CLOCK_MS = "CAST(round((julianday('now') - 2440587.5) * 86400000) AS INTEGER)"
_DIALECT = {
    "clock": f"{_CLOCK_MS} * 1000",
    "key": "key",
    "given": "?",
    "among": "map = ? AND key IN (SELECT value FROM json_each(?))",
    "first_look": "json_extract(meta, '$.first_look')",
    "size": "length",
}

_RECORDS = f"FROM {RECORDS} WHERE space = ? AND"
_PUT_OFF = """INSERT INTO timeoutmap_deadline (map, key, deadline, seen, beat) VALUES {}
    ON CONFLICT (map, key) DO UPDATE
    SET deadline = excluded.deadline, seen = excluded.seen, beat = excluded.beat"""

_WAL_BYTES = 4_000_000  # about where SQLite would checkpoint by itself

_never_closed: list[object] = []


def from_url(url: str, create: bool) -> "SQLiteStore":
    path, _, options = url.removeprefix("sqlite:///").partition("?")
    if not url.startswith("sqlite:///") or path in ("", ":memory:"):
        raise InvalidValue(
            "a SQLite store is a file, as in sqlite:///relative.db or sqlite:////absolute.db, "
            f"not {redact(url)!r}"
        )
    if options:
        names = ", ".join(repr(option.partition("=")[0]) for option in options.split("&"))
        raise InvalidValue(f"a SQLite store takes no options; remove {names} from its URL")
    return SQLiteStore(Path(path).expanduser().absolute(), create)


@cache
def _in_dialect(sql: str) -> str:
    return sql.format_map(_DIALECT)


class SQLiteTransaction:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def fetch(self, *queries: Query) -> list[list[Any]]:
        return [
            select_within(self._db, _in_dialect(sql), args, most_bytes)
            if most_bytes
            else select(self._db, _in_dialect(sql), args)
            for sql, args, most_bytes in queries
        ]

    def execute(self, query: Query) -> None:
        self._db.execute(_in_dialect(query.sql), query.args)

    def put(self, table: str, name: str, rows: Sequence[Sequence[object]]) -> None:
        insert(self._db, f"REPLACE INTO {table} ({COLUMNS[table]}) VALUES {{}}", name, rows)

    def put_off(self, name: str, rows: Sequence[tuple[str, int, int, int]]) -> None:
        insert(self._db, _PUT_OFF, name, rows)


class SQLiteStore:
    gather_seconds = 0.02
    tick_us = 1000

    def __init__(self, path: Path, create: bool) -> None:
        self.label = f"sqlite:///{path}"
        needed = path.parent if create else path
        if not needed.exists():
            error = NoSuchFile(f"{self.label} can't be opened: {needed} does not exist")
            error.label = self.label
            raise error
        if path.is_dir():
            raise InvalidValue(f"{self.label} is a folder; name a file in it")
        self.owed_since: float | None = None
        self._path, self._create = path, create
        self._lock = threading.RLock()
        self._db: sqlite3.Connection | None = None
        self._closer: weakref.finalize[[], SQLiteStore] | None = None
        self._inode: int | None = None
        self._wal_path = ""
        self._syncs: bool | None = None  # whether the connection waits for the disk at each commit
        self._is_outdated = False  # whether we are looking at an older format
        process.register(self)

    def keys(self, name: str, terms: Terms | None, clock: Clock | None = None) -> SqlKeys:
        return SqlKeys(self, name, terms, clock)

    def records(self, space: str, durable: bool = True) -> "SQLiteRecords":
        return SQLiteRecords(self, space, Access.DURABLE_WRITE if durable else Access.WRITE)

    def names(self) -> tuple[list[str], list[str]]:
        def step(db: sqlite3.Connection) -> tuple[list[str], list[str]]:
            spaces = [""]  # one seek for each, where DISTINCT would read every record
            following = f"SELECT min(space) FROM {RECORDS} WHERE space > ?"
            while space := db.execute(following, spaces[-1:]).fetchone()[0]:
                spaces.append(space)
            return [name for (name,) in db.execute("SELECT map FROM timeoutmap_map")], spaces[1:]

        return self.run(step, Access.READ)

    def transact(self, step: Callable[[Transaction], R], access: Access, name: str) -> R:
        return self.run(lambda db: step(SQLiteTransaction(db)), access)

    def close(self) -> None:
        with self._lock:
            self._db = self._syncs = None
            if self._closer:
                self._closer()

    def before_fork(self) -> "threading.RLock":
        return self._lock

    # No connection may cross a fork: the child would believe in locks that it doesn't hold.
    on_fork_locked = close

    def after_fork(self) -> None:
        # The connection is still open only if the fork called no hook. Closing it drops none of
        # the parent's locks, which belong to that process, unless it was in the middle of a step.
        in_step = not self._lock.acquire(blocking=False)
        self._lock = threading.RLock()
        if in_step and self._closer:
            self._closer.detach()
            _never_closed.append(self._db)
        self.close()

    def run(self, step: Callable[[sqlite3.Connection], R], access: Access) -> R:
        """Run `step` as one transaction."""
        # SQLite's own busy handler backs off to 100 ms, so that a busy writer starves the others,
        # and it isn't called at all for the switch to WAL.
        ends = time.monotonic() + PATIENCE_SECONDS
        self.owed_since = self.owed_since or ends - PATIENCE_SECONDS
        while True:
            try:
                with self._lock, self._connect() as db:
                    self._begin(db, access)
                    self.owed_since = None
                    return step(db)
            except sqlite3.Error as error:
                name = getattr(error, "sqlite_errorname", "")
                if name == "SQLITE_NOTADB":
                    raise not_ours(self.label) from None
                is_busy = name.startswith(("SQLITE_BUSY", "SQLITE_PROTOCOL"))
                if not is_busy or time.monotonic() > ends:
                    may_be_upgraded, self._is_outdated = self._is_outdated, False
                    self.close()
                    if time.monotonic() > ends or not may_be_upgraded:
                        raise StoreUnavailable(f"{self.label} failed: {error}") from error
            time.sleep(0.001)

    def _begin(self, db: sqlite3.Connection, access: Access) -> None:
        if access is Access.READ:
            db.execute("BEGIN")
            return
        if (syncs := access is Access.DURABLE_WRITE) != self._syncs:
            db.execute(f"PRAGMA synchronous = {'FULL' if syncs else 'NORMAL'}")
            self._syncs = syncs
        if self._measure_wal() > _WAL_BYTES:
            self._checkpoint(db)
        db.execute("BEGIN IMMEDIATE")  # one that reads and then writes would fail, not wait

    def _checkpoint(self, db: sqlite3.Connection) -> None:
        # Before 3.51.3, a commit that resets the WAL just as another connection starts a checkpoint
        # can corrupt the file: https://sqlite.org/wal.html#walresetbug. So automatic checkpoints
        # are off, and ours hold the write lock. That takes a second connection, since one can't
        # checkpoint in a transaction, and the modes that take the lock go on without it if busy.
        with db, closing(self._open()) as second:
            db.execute("BEGIN IMMEDIATE")
            second.execute("PRAGMA wal_checkpoint(PASSIVE)")

    def _measure_wal(self) -> int:
        with suppress(OSError):
            return os.stat(self._wal_path).st_size
        return 0

    def _open(self) -> sqlite3.Connection:
        uri = f"{self._path.as_uri()}?mode={'rwc' if self._create else 'rw'}"
        db = sqlite3.connect(
            uri, timeout=0, isolation_level=None, check_same_thread=False, uri=True
        )
        db.execute("PRAGMA fullfsync = ON")  # on macOS, a plain sync stops at the drive's cache
        return db

    def _connect(self) -> sqlite3.Connection:
        # If the file was deleted, we would go on writing to one that no other process can see.
        if self._db is None or self._find_inode() != self._inode:
            self.close()
            db, self._wal_path = self._open(), f"{os.path.realpath(self._path)}-wal"
            closer = self._closer = weakref.finalize(self, db.close)
            closer.atexit = False  # the last heartbeats are sent at exit
            if self._create:
                db.execute("PRAGMA wal_autocheckpoint = 0")
                # A reset cuts the WAL back to this, so that a bigger one needs a checkpoint.
                db.execute(f"PRAGMA journal_size_limit = {_WAL_BYTES}")
                prepare_to_write(db, self.label)
            else:
                self._is_outdated = prepare_to_look(db, self.label)
            self._db, self._inode = db, self._find_inode()
        return self._db

    def _find_inode(self) -> int | None:
        with suppress(OSError):
            return os.stat(self._path).st_ino
        return None


def _read_clock(db: sqlite3.Connection) -> int:
    wall: int = db.execute(f"SELECT {_CLOCK_MS}").fetchone()[0]
    return wall


def _among(ids: Sequence[str]) -> tuple[str, str]:
    """Return a condition that a record has one of these ids, and its argument."""
    if len(ids) == 1:  # which spares SQLite a temporary table
        return "id = ?", ids[0]
    # Older versions of SQLite decode an escaped emoji wrongly, as two separate surrogates.
    return "id IN (SELECT value FROM json_each(?))", json.dumps(ids, ensure_ascii=False)


class SQLiteRecords:
    def __init__(self, store: SQLiteStore, space: str, access: Access) -> None:
        self._run, self._space, self._access = store.run, space, access

    def _select(self, db: sqlite3.Connection, condition: str, *args: object) -> list[Record]:
        sql = f"SELECT id, version, wake, task, body {_RECORDS} {condition}"
        return list(map(Record._make, select(db, sql, (self._space, *args))))

    def get(self, ids: Sequence[str]) -> tuple[int, list[Record]]:
        among = _among(ids)
        return self._run(lambda db: (_read_clock(db), self._select(db, *among)), Access.READ)

    def scan(self, position: str) -> tuple[list[Record], str]:
        page = "id > ? ORDER BY id LIMIT ?"
        records = self._run(lambda db: self._select(db, page, position, BATCH), Access.READ)
        return records, records[-1].id if len(records) == BATCH else ""

    def earliest(self, limit: int, now: int | None) -> tuple[int, list[Record], int | None]:
        def step(db: sqlite3.Connection) -> tuple[int, list[Record], int | None]:
            moment = now or _read_clock(db)
            later = f"SELECT min(wake) {_RECORDS} wake > ?"
            records = self._select(db, "wake <= ? ORDER BY wake LIMIT ?", moment, limit)
            return moment, records, db.execute(later, (self._space, moment)).fetchone()[0]

        return self._run(step, Access.READ)

    def by_wake(self, limit: int, now: int) -> list[tuple[str, str]]:
        sql = f"SELECT task, id {_RECORDS} wake <= ? ORDER BY wake LIMIT ?"
        return self._run(
            lambda db: [*map(tuple, select(db, sql, (self._space, now, limit)))], Access.READ
        )

    def by_task(self, tasks: Sequence[str], limit: int, now: int) -> list[tuple[int, str, str]]:
        sql = f"""SELECT wake, task, id FROM {RECORDS} INDEXED BY records_by_task
            WHERE space = ? AND task = ? AND wake <= ? ORDER BY wake LIMIT ?"""
        each = [(self._space, task, now, limit) for task in tasks]
        return self._run(
            lambda db: [tuple(row) for args in each for row in select(db, sql, args)], Access.READ
        )

    def swap(self, swaps: Sequence[Swap]) -> list[bool]:
        def step(db: sqlite3.Connection) -> list[bool]:
            among, ids = _among([swap.id for swap in swaps])
            versions = dict(
                select(db, f"SELECT id, version {_RECORDS} {among}", (self._space, ids))
            )
            changed, answers = dict[str, Record | None](), []
            for id, expected, new in swaps:
                version = new.version if new else ""
                if versions.get(id, "") == expected:
                    versions[id], changed[id] = version, new
                answers.append(versions.get(id, "") == version)  # which is so for a repeat too
            if gone := [id for id, new in changed.items() if not new]:
                among, ids = _among(gone)
                db.execute(f"DELETE {_RECORDS} {among}", (self._space, ids))
            kept = list(filter(None, changed.values()))
            insert(db, f"REPLACE INTO {RECORDS} VALUES {{}}", self._space, kept)
            return answers

        return self._run(step, self._access)
