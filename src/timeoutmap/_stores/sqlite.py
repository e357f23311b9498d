"""A SQLite file as a store: the connection, the schema, and the records."""

import json
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from .._core.errors import IncompatibleStore, InvalidValue, StoreUnavailable
from .._runtime import process
from .protocols import BATCH, FORMAT, PATIENCE_SECONDS, Record, Swap, Terms, newer_format
from .sqlite_keys import SQLiteKeys, read_clock

R = TypeVar("R")

_APPLICATION_ID = int.from_bytes(b"TOMP")
_SCHEMA = f"""
CREATE TABLE maps (name TEXT PRIMARY KEY, meta TEXT NOT NULL) WITHOUT ROWID;
CREATE TABLE keys (
    map TEXT, key TEXT, deadline INTEGER NOT NULL, seen INTEGER NOT NULL,
    timeout INTEGER NOT NULL, value TEXT NOT NULL, PRIMARY KEY (map, key)) WITHOUT ROWID;
CREATE INDEX keys_by_deadline ON keys (map, deadline);
CREATE TABLE log (
    map TEXT, previous INTEGER NOT NULL, last INTEGER, total INTEGER NOT NULL,
    text TEXT NOT NULL, PRIMARY KEY (map, last));
CREATE TABLE records (
    space TEXT, id TEXT, version TEXT NOT NULL, wake INTEGER, task TEXT NOT NULL,
    body TEXT NOT NULL, PRIMARY KEY (space, id)) WITHOUT ROWID;
CREATE INDEX records_by_wake ON records (space, wake, task) WHERE wake IS NOT NULL;
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT}
"""

_never_closed: list[object] = []


def from_url(url: str, create: bool) -> "SQLiteStore":
    path = url.removeprefix("sqlite:///")
    if path in (url, "", ":memory:"):
        raise InvalidValue(
            f"a SQLite store is a file, as in sqlite:///relative.db or sqlite:////absolute.db, "
            f"not {url!r}"
        )
    return SQLiteStore(Path(path).expanduser().absolute(), create)


class SQLiteStore:
    gather_seconds = 0.02

    def __init__(self, path: Path, create: bool) -> None:
        self.label = f"sqlite:///{path}"
        needed = path.parent if create else path
        if not needed.exists():
            raise InvalidValue(f"{self.label} can't be opened: {needed} does not exist")
        self._path, self._create = path, create
        self._lock = threading.RLock()
        self._db: sqlite3.Connection | None = None
        self._closer: weakref.finalize[[], SQLiteStore] | None = None
        self._inode: int | None = None
        process.register(self)

    def keys(self, name: str, terms: Terms | None) -> SQLiteKeys:
        return SQLiteKeys(self.run, name, terms)

    def records(self, space: str) -> "SQLiteRecords":
        return SQLiteRecords(self, space)

    def names(self) -> tuple[list[str], list[str]]:
        def step(db: sqlite3.Connection) -> tuple[list[str], list[str]]:
            spaces = [""]  # one seek for each, where DISTINCT would read every record
            following = "SELECT min(space) FROM records WHERE space > ?"
            while space := db.execute(following, spaces[-1:]).fetchone()[0]:
                spaces.append(space)
            return [name for (name,) in db.execute("SELECT name FROM maps")], spaces[1:]

        return self.run(step, False)

    def close(self) -> None:
        with self._lock:
            self._db = None
            if self._closer:
                self._closer()

    # No connection may cross a fork: the child would believe in locks that it doesn't hold.
    on_fork_locked = close

    def before_fork(self) -> "threading.RLock":
        return self._lock

    def after_fork(self) -> None:
        # The connection is still open only if the fork called no hook. Closing it drops none of
        # the parent's locks, which belong to that process, unless it was in the middle of a step.
        in_step = not self._lock.acquire(blocking=False)
        self._lock = threading.RLock()
        if in_step and self._closer:
            self._closer.detach()
            _never_closed.append(self._db)
        self.close()

    def run(self, step: Callable[[sqlite3.Connection], R], write: bool) -> R:
        """Run `step` as one transaction."""
        # SQLite's own busy handler backs off to 100 ms, so that a busy writer starves the others,
        # and it isn't called at all for the switch to WAL.
        ends = time.monotonic() + PATIENCE_SECONDS
        while True:
            try:
                with self._lock, self._connect() as db:
                    # A deferred transaction that reads and then writes would fail, not wait.
                    db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                    return step(db)
            except sqlite3.Error as error:
                name = getattr(error, "sqlite_errorname", "")
                if name == "SQLITE_NOTADB":
                    raise self._not_ours() from None
                if (
                    not name.startswith(("SQLITE_BUSY", "SQLITE_PROTOCOL"))
                    or time.monotonic() > ends
                ):
                    self.close()
                    raise StoreUnavailable(f"{self.label} failed: {error}") from error
            time.sleep(0.001)

    def _connect(self) -> sqlite3.Connection:
        # If the file was deleted, we would go on writing to one that no other process can see.
        if self._db is None or self._find_inode() != self._inode:
            self.close()
            uri = f"{self._path.as_uri()}?mode={'rwc' if self._create else 'rw'}"
            db = sqlite3.connect(
                uri, timeout=0, isolation_level=None, check_same_thread=False, uri=True
            )
            closer = self._closer = weakref.finalize(self, db.close)
            closer.atexit = False  # the last heartbeats are sent at exit
            self._prepare(db)
            self._db, self._inode = db, self._find_inode()
        return self._db

    def _find_inode(self) -> int | None:
        with suppress(OSError):
            return os.stat(self._path).st_ino
        return None

    def _prepare(self, db: sqlite3.Connection) -> None:
        if self._is_blank(db):
            if not self._create:
                raise self._not_ours()
            db.execute("PRAGMA journal_mode = WAL")
            with db:
                db.execute("BEGIN IMMEDIATE")
                if self._is_blank(db):
                    for statement in _SCHEMA.split(";"):
                        db.execute(statement)
        db.execute("PRAGMA synchronous = NORMAL")

    def _is_blank(self, db: sqlite3.Connection) -> bool:
        owner, version, tables = db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if owner != _APPLICATION_ID and (owner or tables):
            raise self._not_ours()
        if version > FORMAT:
            raise newer_format(self.label, version)
        return not tables

    def _not_ours(self) -> IncompatibleStore:
        return IncompatibleStore(f"{self.label} is not a timeoutmap database; choose another file")


class SQLiteRecords:
    _SELECT = "SELECT id, version, wake, task, body FROM records WHERE space = ? AND "

    def __init__(self, store: SQLiteStore, space: str) -> None:
        self._run, self._space = store.run, space

    def _select(self, db: sqlite3.Connection, condition: str, *args: object) -> list[Record]:
        return list(map(Record._make, db.execute(self._SELECT + condition, (self._space, *args))))

    def get(self, ids: Sequence[str]) -> tuple[int, list[Record]]:
        among = "id IN (SELECT value FROM json_each(?))"
        return self._run(
            lambda db: (read_clock(db), self._select(db, among, json.dumps(ids))), False
        )

    def scan(self, position: str) -> tuple[list[Record], str]:
        page = "id > ? ORDER BY id LIMIT ?"
        records = self._run(lambda db: self._select(db, page, position, BATCH), False)
        return records, records[-1].id if len(records) == BATCH else ""

    def due(
        self, skip: Collection[str], limit: int, now: int | None
    ) -> tuple[int, list[Record], int | None]:
        def step(db: sqlite3.Connection) -> tuple[int, list[Record], int | None]:
            moment = now or read_clock(db)
            due = "wake <= ? AND task NOT IN (SELECT value FROM json_each(?)) ORDER BY wake LIMIT ?"
            later = "SELECT min(wake) FROM records WHERE space = ? AND wake > ?"
            records = self._select(db, due, moment, json.dumps(list(skip)), limit)
            return moment, records, db.execute(later, (self._space, moment)).fetchone()[0]

        return self._run(step, False)

    def swap(self, swaps: Sequence[Swap]) -> list[bool]:
        return self._run(lambda db: [self._swap(db, *swap) for swap in swaps], True)

    def _swap(self, db: sqlite3.Connection, id: str, expected: str, new: Record | None) -> bool:
        which = " FROM records WHERE space = ? AND id = ?"
        (version,) = db.execute("SELECT version" + which, (self._space, id)).fetchone() or [""]
        if version != expected:
            return bool(version == (new.version if new else ""))
        if new:
            db.execute("REPLACE INTO records VALUES (?, ?, ?, ?, ?, ?)", (self._space, *new))
        else:
            db.execute("DELETE" + which, (self._space, id))
        return True
