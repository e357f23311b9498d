"""SQLite's tables: telling ours from another program's, making them, and upgrading them."""

from sqlite3 import Connection

from ..._core.errors import IncompatibleStore
from ..protocols import FORMAT, newer_format

_APPLICATION_ID = int.from_bytes(b"TOMP")

_FORMAT_1 = """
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
CREATE INDEX records_by_wake ON records (space, wake, task) WHERE wake IS NOT NULL
"""

# A process checks the format only on connecting, so each upgrade gives new names to the tables that
# an older one writes, which makes it fail.
_FORMAT_2 = """
ALTER TABLE maps RENAME TO timeoutmap_map;
ALTER TABLE timeoutmap_map RENAME COLUMN name TO map;
ALTER TABLE keys RENAME TO timeoutmap_key;
ALTER TABLE log RENAME TO timeoutmap_log;
ALTER TABLE records RENAME TO timeoutmap_record;
CREATE INDEX records_by_task ON timeoutmap_record (space, task, wake) WHERE wake IS NOT NULL;
ALTER TABLE timeoutmap_key ADD COLUMN beat INTEGER DEFAULT 0;
ALTER TABLE timeoutmap_key ADD COLUMN born INTEGER DEFAULT 0;
ALTER TABLE timeoutmap_key ADD COLUMN valued INTEGER DEFAULT 0;
ALTER TABLE timeoutmap_key ADD COLUMN timed INTEGER DEFAULT 0;
CREATE TABLE timeoutmap_removal (
    map TEXT, key TEXT, made INTEGER NOT NULL, PRIMARY KEY (map, key)) WITHOUT ROWID;
CREATE INDEX removals_by_age ON timeoutmap_removal (map, made);
CREATE TABLE timeoutmap_tag (
    map TEXT, key TEXT, tag TEXT NOT NULL, PRIMARY KEY (map, key)) WITHOUT ROWID;
CREATE INDEX keys_by_tag ON timeoutmap_tag (map, tag, key)
"""

_FORMAT_3 = """
ALTER TABLE timeoutmap_record RENAME TO timeoutmap_record_v3;
CREATE TABLE timeoutmap_deadline (
    map TEXT, key TEXT, look_at INTEGER, deadline INTEGER, seen INTEGER, beat INTEGER,
    timeout INTEGER, born INTEGER, valued INTEGER, timed INTEGER,
    PRIMARY KEY (map, key)) WITHOUT ROWID;
CREATE TABLE timeoutmap_value (
    map TEXT, key TEXT, value TEXT NOT NULL, PRIMARY KEY (map, key)) WITHOUT ROWID;
INSERT INTO timeoutmap_deadline
    SELECT map, key, deadline, deadline, seen, beat, timeout, born, valued, timed
    FROM timeoutmap_key;
INSERT INTO timeoutmap_value SELECT map, key, value FROM timeoutmap_key WHERE value != '';
DROP TABLE timeoutmap_key;
CREATE INDEX keys_by_look ON timeoutmap_deadline (map, look_at)
"""

# One who only looks sees an older format through views.
_FORMAT_1_AS_2 = """
CREATE TEMP VIEW timeoutmap_map AS SELECT name AS map, meta FROM maps;
CREATE TEMP VIEW timeoutmap_key AS SELECT * FROM keys;
CREATE TEMP VIEW timeoutmap_tag AS SELECT '' AS map, '' AS key, '' AS tag WHERE 0;
CREATE TEMP VIEW timeoutmap_log AS SELECT * FROM log;
CREATE TEMP VIEW timeoutmap_record AS SELECT * FROM records
"""
_FORMAT_2_AS_3 = """
CREATE TEMP VIEW timeoutmap_deadline AS SELECT *, deadline AS look_at FROM timeoutmap_key;
CREATE TEMP VIEW timeoutmap_value AS SELECT map, key, value FROM timeoutmap_key;
CREATE TEMP VIEW timeoutmap_record_v3 AS SELECT * FROM timeoutmap_record
"""

# A file that was restored from a SQL dump has lost its header, so its format shows only in these.
_SIGNS = {
    3: {"timeoutmap_map", "timeoutmap_deadline", "timeoutmap_value"},
    2: {"timeoutmap_map", "timeoutmap_key", "timeoutmap_removal"},
    1: {"maps", "keys", "keys_by_deadline", "log", "records", "records_by_wake"},
}


def not_ours(label: str) -> IncompatibleStore:
    return IncompatibleStore(f"{label} is not a timeoutmap database; choose another file")


def prepare_to_write(db: Connection, label: str) -> None:
    _, is_current = _inspect(db, label)
    db.execute("PRAGMA journal_mode = WAL")  # a restored file may have lost that too
    if not is_current:
        with db:
            db.execute("BEGIN IMMEDIATE")
            format, _ = _inspect(db, label)  # another process may have been quicker
            header = f"PRAGMA application_id = {_APPLICATION_ID}; PRAGMA user_version = {FORMAT}"
            _run(db, *[_FORMAT_1, _FORMAT_2, _FORMAT_3][format:], header)


def prepare_to_look(db: Connection, label: str) -> bool:
    """Change nothing in the file. Return whether it is of an older format."""
    format, _ = _inspect(db, label)
    if not format:
        raise not_ours(label)
    if format < FORMAT:
        _run(db, *[_FORMAT_1_AS_2, _FORMAT_2_AS_3][format - 1 :])
    return format < FORMAT


def _inspect(db: Connection, label: str) -> tuple[int, bool]:
    """Return the file's format, or zero if it is blank, and whether it needs nothing done."""
    owner, version, listed = db.execute(
        "SELECT *, (SELECT group_concat(name, char(10)) FROM sqlite_master)"
        " FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if owner == _APPLICATION_ID and version > FORMAT:
        raise newer_format(label, version)
    names = set(listed.split("\n")) if listed else set()
    format = next((format for format, signs in _SIGNS.items() if signs <= names), 0)
    if owner not in (0, _APPLICATION_ID) or (names and not format):
        raise not_ours(label)
    return format, (owner, version, format) == (_APPLICATION_ID, FORMAT, FORMAT)


def _run(db: Connection, *scripts: str) -> None:
    for statement in ";".join(scripts).split(";"):  # `executescript` would end the transaction
        db.execute(statement)
