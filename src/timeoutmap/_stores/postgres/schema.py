"""PostgreSQL's tables: making them, and upgrading them."""

from typing import Any

import psycopg

from ..protocols import FORMAT, newer_format
from ..sql.database import COLUMNS


def indexed(key: str) -> str:
    """Return a key in the form that is indexed. An index can't hold more than about 2,700 bytes."""
    digest = rf"encode(sha256(decode(replace({key}, E'\\', E'\\\\'), 'escape')), 'hex')"
    short = f"CASE WHEN length({key}) < 1000 THEN {key} ELSE left({key}, 1000) || {digest} END"
    return f'(({short}) COLLATE "C")'


_TABLES = [*COLUMNS, "timeoutmap_record"]

_CREATE = f"""
CREATE TABLE IF NOT EXISTS timeoutmap_format AS SELECT {FORMAT} AS format;
CREATE TABLE IF NOT EXISTS timeoutmap_record (
    space text COLLATE "C", id text COLLATE "C", version text NOT NULL, wake bigint,
    task text NOT NULL, body text NOT NULL, PRIMARY KEY (space, id));
CREATE INDEX IF NOT EXISTS timeoutmap_record_by_wake ON timeoutmap_record (space, wake);
CREATE TABLE IF NOT EXISTS timeoutmap_map (map text COLLATE "C" PRIMARY KEY, meta text NOT NULL);
CREATE TABLE IF NOT EXISTS timeoutmap_key (
    map text COLLATE "C", key text COLLATE "C", deadline bigint, seen bigint, timeout bigint,
    beat bigint, born bigint, valued bigint, timed bigint, value text);
CREATE UNIQUE INDEX IF NOT EXISTS timeoutmap_key_by_key ON timeoutmap_key (map, {indexed("key")});
CREATE INDEX IF NOT EXISTS timeoutmap_key_by_deadline ON timeoutmap_key (map, deadline);
CREATE TABLE IF NOT EXISTS timeoutmap_removal (
    map text COLLATE "C", key text COLLATE "C", made bigint);
CREATE UNIQUE INDEX IF NOT EXISTS timeoutmap_removal_by_key
    ON timeoutmap_removal (map, {indexed("key")});
CREATE INDEX IF NOT EXISTS timeoutmap_removal_by_age ON timeoutmap_removal (map, made);
CREATE TABLE IF NOT EXISTS timeoutmap_tag (map text COLLATE "C", key text COLLATE "C", tag text);
CREATE UNIQUE INDEX IF NOT EXISTS timeoutmap_tag_by_key ON timeoutmap_tag (map, {indexed("key")});
CREATE INDEX IF NOT EXISTS timeoutmap_tag_by_tag ON timeoutmap_tag (map, tag, {indexed("key")});
CREATE TABLE IF NOT EXISTS timeoutmap_log (
    map text COLLATE "C", previous bigint, last bigint, total bigint, text text,
    PRIMARY KEY (map, last));
-- A database that publishes all its tables refuses to change one that has no primary key.
ALTER TABLE timeoutmap_key REPLICA IDENTITY FULL;
ALTER TABLE timeoutmap_removal REPLICA IDENTITY FULL;
ALTER TABLE timeoutmap_tag REPLICA IDENTITY FULL;
ALTER TABLE timeoutmap_format REPLICA IDENTITY FULL;
UPDATE timeoutmap_format SET format = {FORMAT}
"""

# A process of format 1 checks the format only on connecting, so its table gets a new name, which
# makes it fail. It would make the old one afresh if that were missing, so a useless one stays.
_FROM_FORMAT_1 = """
ALTER TABLE timeoutmap_records RENAME TO timeoutmap_record;
ALTER INDEX IF EXISTS timeoutmap_records_by_wake RENAME TO timeoutmap_record_by_wake;
CREATE TABLE timeoutmap_records (see_timeoutmap_record boolean)
"""


def prepare_to_write(db: psycopg.Connection[Any], label: str) -> None:
    if inspect(db, label) != FORMAT:
        with db.transaction():
            db.execute(
                "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = 1500;"
                "SELECT pg_advisory_xact_lock(hashtext('timeoutmap'))"
            )
            format = inspect(db, label)  # another process may have been quicker
            if format == 1:
                db.execute(_FROM_FORMAT_1)
            if format != FORMAT:
                db.execute(_CREATE)


def inspect(db: psycopg.Connection[Any], label: str) -> int:
    """Return the format whose tables are all there, or zero."""
    # Unlike `to_regclass`, this sees a table that was made while we waited for the lock.
    sql = "SELECT relname::text FROM pg_class WHERE relname = ANY(%s) AND pg_table_is_visible(oid)"
    wanted = [*_TABLES, "timeoutmap_format", "timeoutmap_records"]
    found = {name for (name,) in db.execute(sql, [wanted])}
    if "timeoutmap_format" not in found:
        return 0
    ((format,),) = db.execute("SELECT coalesce(max(format), 0) FROM timeoutmap_format")
    if format > FORMAT:
        raise newer_format(label, format)
    needed = _TABLES if format == FORMAT else ["timeoutmap_records"]
    return format if found.issuperset(needed) else 0
