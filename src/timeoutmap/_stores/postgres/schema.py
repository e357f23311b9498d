"""PostgreSQL's tables: making them, and upgrading them."""

from collections.abc import Sequence
from typing import Any

import psycopg

from ..._core.errors import StoreUnavailable
from ..protocols import FORMAT, newer_format
from ..sql import COLUMNS


def indexed(key: str) -> str:
    """Return a key in the form that is indexed. An index can't hold more than about 2,700 bytes."""
    digest = rf"encode(sha256(decode(replace({key}, E'\\', E'\\\\'), 'escape')), 'hex')"
    short = f"CASE WHEN length({key}) < 1000 THEN {key} ELSE left({key}, 1000) || {digest} END"
    return f'(({short}) COLLATE "C")'


_TABLES = [*COLUMNS, "timeoutmap_record"]
_TO_LOOK, _TO_WRITE = ("SELECT",), ("SELECT", "INSERT", "UPDATE", "DELETE")

# Until the next ANALYZE, the planner takes a new map for a single row. Any index that begins with
# the map then looks as good as the right one, and a step would read the whole map. So a table's
# further indexes are partial, which leaves each only to the queries that name its column.
_CREATE = f"""
CREATE TABLE IF NOT EXISTS timeoutmap_format AS SELECT {FORMAT} AS format;
CREATE TABLE IF NOT EXISTS timeoutmap_record (
    space text COLLATE "C", id text COLLATE "C", version text NOT NULL, wake bigint,
    task text NOT NULL, body text NOT NULL, PRIMARY KEY (space, id));
CREATE INDEX IF NOT EXISTS timeoutmap_record_by_wake
    ON timeoutmap_record (space, wake) WHERE wake IS NOT NULL;
-- Only this index has `wake + 0`, so a query that sorts by that can't be planned on the other one.
CREATE INDEX IF NOT EXISTS timeoutmap_record_by_task
    ON timeoutmap_record (space, task COLLATE "C", (wake + 0)) WHERE wake IS NOT NULL;
CREATE TABLE IF NOT EXISTS timeoutmap_map (map text COLLATE "C" PRIMARY KEY, meta text NOT NULL);
CREATE TABLE IF NOT EXISTS timeoutmap_key (
    map text COLLATE "C", key text COLLATE "C", deadline bigint, seen bigint, timeout bigint,
    beat bigint, born bigint, valued bigint, timed bigint, value text);
CREATE UNIQUE INDEX IF NOT EXISTS timeoutmap_key_by_key ON timeoutmap_key (map, {indexed("key")});
CREATE INDEX IF NOT EXISTS timeoutmap_key_by_deadline
    ON timeoutmap_key (map, deadline) WHERE deadline IS NOT NULL;
CREATE TABLE IF NOT EXISTS timeoutmap_removal (
    map text COLLATE "C", key text COLLATE "C", made bigint);
CREATE UNIQUE INDEX IF NOT EXISTS timeoutmap_removal_by_key
    ON timeoutmap_removal (map, {indexed("key")});
CREATE INDEX IF NOT EXISTS timeoutmap_removal_by_age
    ON timeoutmap_removal (map, made) WHERE made IS NOT NULL;
CREATE TABLE IF NOT EXISTS timeoutmap_tag (map text COLLATE "C", key text COLLATE "C", tag text);
CREATE UNIQUE INDEX IF NOT EXISTS timeoutmap_tag_by_key ON timeoutmap_tag (map, {indexed("key")});
CREATE INDEX IF NOT EXISTS timeoutmap_tag_by_tag
    ON timeoutmap_tag (map, tag, {indexed("key")}) WHERE tag IS NOT NULL;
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
DROP INDEX IF EXISTS timeoutmap_records_by_wake;
CREATE TABLE timeoutmap_records (see_timeoutmap_record boolean)
"""


def prepare_to_write(db: psycopg.Connection[Any], label: str) -> None:
    if (format := inspect(db, label, _TO_WRITE)) == FORMAT:
        return
    try:
        with db.transaction():
            db.execute(
                "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = 1500;"
                "SELECT pg_advisory_xact_lock(hashtext('timeoutmap'))"
            )
            format = inspect(db, label, _TO_WRITE)  # another process may have been quicker
            if format == 1:
                db.execute(_FROM_FORMAT_1)
            if format != FORMAT:
                db.execute(_CREATE)
    except psycopg.errors.InsufficientPrivilege as error:
        work = f"upgrade its tables to format {FORMAT}" if format else "make its tables"
        raise StoreUnavailable(
            f"{label} can't {work}: {error.diag.message_primary}; open it once as a role that "
            "has CREATE on the schema, and owns any timeoutmap tables that are there"
        ) from None


def inspect(db: psycopg.Connection[Any], label: str, rights: Sequence[str] = _TO_LOOK) -> int:
    """Return the format whose tables are all there, or zero. Refuse a role that lacks `rights`."""
    # Unlike `to_regclass`, this sees a table that was made while we waited for the lock.
    sql = """SELECT relname::text, ARRAY(SELECT privilege FROM unnest(%s::text[]) AS privilege
            WHERE has_table_privilege(oid, privilege))
        FROM pg_class WHERE relname = ANY(%s) AND pg_table_is_visible(oid)"""
    wanted = [*_TABLES, "timeoutmap_format", "timeoutmap_records"]
    found: dict[str, list[str]] = dict(db.execute(sql, [list(rights), wanted]).fetchall())
    # A schema that the role may not use is skipped in silence, so it would pass for an empty one.
    if not found and db.execute("SELECT current_schema()").fetchone() == (None,):
        raise StoreUnavailable(
            f"{label} has no schema that this role may use; "
            "grant it USAGE on the schema, or mend its search_path"
        )
    if "timeoutmap_format" not in found:
        return 0
    _check_rights(db, label, found, rights)
    ((format,),) = db.execute("SELECT coalesce(max(format), 0) FROM timeoutmap_format")
    if format > FORMAT:
        raise newer_format(label, format)
    needed = _TABLES if format == FORMAT else ["timeoutmap_records"]
    return format if found.keys() >= set(needed) else 0


def _check_rights(
    db: psycopg.Connection[Any], label: str, held: dict[str, list[str]], rights: Sequence[str]
) -> None:
    # Without this, a role that lacked only DELETE could add keys, and then never time them out.
    needed = {"timeoutmap_format": _TO_LOOK, **dict.fromkeys(_TABLES, rights)}
    lacking = {table: set(needed[table]) - set(held[table]) for table in needed if table in held}
    if tables := ", ".join(table for table in lacking if lacking[table]):
        missing = ", ".join(r for r in rights if any(r in each for each in lacking.values()))
        ((role,),) = db.execute("SELECT quote_ident(current_user)")
        was_upgraded = held.keys() >= {"timeoutmap_records", "timeoutmap_record"}
        why = f" (the upgrade to format {FORMAT} made new tables, without the old ones' grants)"
        raise StoreUnavailable(
            f"{label} refuses this role{why if was_upgraded else ''}; "
            f"have the tables' owner run: GRANT {missing} ON {tables} TO {role}"
        )
