"""PostgreSQL's tables: making them, and upgrading them."""

from collections.abc import Sequence
from typing import Any

import psycopg

from ..._core.errors import StoreUnavailable
from ..protocols import FORMAT, newer_format
from ..sql import COLUMNS, RECORDS
from .connection import PATIENCE_SECONDS, Connection


def indexed(key: str) -> str:
    """Return a key in the form that is indexed. An index can't hold more than about 2,700 bytes."""
    digest = rf"encode(sha256(decode(replace({key}, E'\\', E'\\\\'), 'escape')), 'hex')"
    short = f"CASE WHEN length({key}) < 1000 THEN {key} ELSE left({key}, 1000) || {digest} END"
    return f'(({short}) COLLATE "C")'


def in_full(key: str) -> str:
    """Return what the column `long_key` holds: a key that `indexed` has had to shorten."""
    return f"CASE WHEN length({key}) >= 1000 THEN {key} END"


RECORDS_BY_FORMAT = {1: "timeoutmap_records", 2: "timeoutmap_record", FORMAT: RECORDS}
_TABLES = [*COLUMNS, RECORDS]
_COPYING_SECONDS = 3600
_TO_LOOK, _TO_WRITE = ("SELECT",), ("SELECT", "INSERT", "UPDATE", "DELETE")
_KEYED = 'map text COLLATE "C", key text COLLATE "C", long_key text, PRIMARY KEY (map, key)'

# Until the next ANALYZE, the planner takes a new map for a single row. Any index that begins with
# the map then looks as good as the right one, and a step would read the whole map. So a table's
# further indexes are partial, which leaves each only to the queries that name its column.
# Each table has a primary key, without which a logical replica would scan it for each change.
_CREATE = f"""
CREATE TABLE IF NOT EXISTS timeoutmap_format AS SELECT {FORMAT} AS format;
ALTER TABLE timeoutmap_format DROP CONSTRAINT IF EXISTS timeoutmap_format_pkey,
    ADD PRIMARY KEY (format), REPLICA IDENTITY DEFAULT;
CREATE TABLE IF NOT EXISTS {RECORDS} (
    space text COLLATE "C", id text COLLATE "C", version text NOT NULL, wake bigint,
    task text NOT NULL, body text NOT NULL, PRIMARY KEY (space, id));
CREATE INDEX IF NOT EXISTS timeoutmap_record_by_wake
    ON {RECORDS} (space, wake) WHERE wake IS NOT NULL;
-- Only this index has `wake + 0`, so a query that sorts by that can't be planned on the other one.
CREATE INDEX IF NOT EXISTS timeoutmap_record_by_task
    ON {RECORDS} (space, task COLLATE "C", (wake + 0)) WHERE wake IS NOT NULL;
CREATE TABLE IF NOT EXISTS timeoutmap_map (map text COLLATE "C" PRIMARY KEY, meta text NOT NULL);
-- An update spares the indexes only if its page has room, and one batch may update all of a page.
CREATE TABLE IF NOT EXISTS timeoutmap_deadline (
    {_KEYED}, look_at bigint, deadline bigint, seen bigint, beat bigint,
    timeout bigint, born bigint, valued bigint, timed bigint) WITH (fillfactor = 45);
CREATE INDEX IF NOT EXISTS timeoutmap_deadline_by_look
    ON timeoutmap_deadline (map, look_at) WHERE look_at IS NOT NULL;
CREATE TABLE IF NOT EXISTS timeoutmap_value ({_KEYED}, value text);
CREATE TABLE IF NOT EXISTS timeoutmap_removal ({_KEYED}, made bigint);
CREATE INDEX IF NOT EXISTS timeoutmap_removal_by_age
    ON timeoutmap_removal (map, made) WHERE made IS NOT NULL;
CREATE TABLE IF NOT EXISTS timeoutmap_tag ({_KEYED}, tag text);
CREATE INDEX IF NOT EXISTS timeoutmap_tag_by_tag
    ON timeoutmap_tag (map, tag, key) WHERE tag IS NOT NULL;
CREATE TABLE IF NOT EXISTS timeoutmap_log (
    map text COLLATE "C", previous bigint, last bigint, total bigint, text text,
    PRIMARY KEY (map, last));
UPDATE timeoutmap_format SET format = {FORMAT}
"""

# A process checks the format only on connecting, so each upgrade gives new names to the tables that
# an older one writes, which makes it fail. One of format 1 would make its table afresh if that were
# missing, so a useless one stays.
_FROM_FORMAT_1 = f"""
ALTER TABLE timeoutmap_records RENAME TO {RECORDS};
DROP INDEX IF EXISTS timeoutmap_records_by_wake;
CREATE TABLE timeoutmap_records (see_timeoutmap_record boolean PRIMARY KEY);
{_CREATE}
"""
_KEY = f"{indexed('key')} AS key, {in_full('key')} AS long_key"
_SHORTEN_KEYS = f"""
ALTER TABLE {{0}} ADD long_key text;
DROP INDEX {{0}}_by_key;
UPDATE {{0}} SET key = {indexed("key")}, long_key = key WHERE length(key) >= 1000;
ALTER TABLE {{0}} ADD PRIMARY KEY (map, key), REPLICA IDENTITY DEFAULT
"""
# Each step on a map reads `timeoutmap_map` first, so none is under way once we have that.
_FROM_FORMAT_2 = f"""
LOCK timeoutmap_map;
ALTER TABLE timeoutmap_record RENAME TO {RECORDS};
ALTER TABLE IF EXISTS timeoutmap_records ADD PRIMARY KEY (see_timeoutmap_record);
DROP INDEX timeoutmap_tag_by_tag;
{_SHORTEN_KEYS.format("timeoutmap_removal")};
{_SHORTEN_KEYS.format("timeoutmap_tag")};
{_CREATE};
INSERT INTO timeoutmap_deadline
    SELECT map, {_KEY}, deadline, deadline, seen, beat, timeout, born, valued, timed
    FROM timeoutmap_key;
INSERT INTO timeoutmap_value SELECT map, {_KEY}, value FROM timeoutmap_key WHERE value != '';
DO $$ DECLARE given record; BEGIN
    FOR given IN SELECT (aclexplode(coalesce(relacl, acldefault('r', relowner)))).*
            FROM pg_class WHERE oid = 'timeoutmap_key'::regclass LOOP
        EXECUTE format('GRANT %s ON timeoutmap_deadline, timeoutmap_value TO %s',
            given.privilege_type, coalesce(nullif(given.grantee, 0)::regrole::text, 'PUBLIC'));
    END LOOP;
END $$;
DROP TABLE timeoutmap_key
"""

FORMAT_2_AS_3 = f"""WITH
    timeoutmap_deadline AS NOT MATERIALIZED (
        SELECT ctid, map, {_KEY}, deadline AS look_at, deadline, seen FROM timeoutmap_key),
    timeoutmap_value AS NOT MATERIALIZED (SELECT map, {_KEY}, value FROM timeoutmap_key),
    timeoutmap_removal AS NOT MATERIALIZED (SELECT ctid, map, {_KEY}, made FROM timeoutmap_removal),
    timeoutmap_tag AS NOT MATERIALIZED (SELECT map, {_KEY}, tag FROM timeoutmap_tag)
"""
"""One who only looks at a store of format 2 puts this before each query on a map."""

# The server ends an upgrade whose process is frozen, but not one that has many keys to copy.
_BEGIN_UPGRADE = """SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = 1500;
    SET LOCAL statement_timeout = 0; SET LOCAL idle_in_transaction_session_timeout = 5000;
    SELECT pg_advisory_xact_lock(hashtext('timeoutmap'))"""


def prepare_to_write(db: Connection, label: str) -> None:
    if (format := inspect(db, label, _TO_WRITE)) == FORMAT:
        return
    try:
        with db.transaction():
            db.execute(_BEGIN_UPGRADE)
            format = inspect(db, label, _TO_WRITE)  # another process may have been quicker
            if format != FORMAT:
                db.patience_seconds = _COPYING_SECONDS if format == 2 else PATIENCE_SECONDS
                db.execute([_CREATE, _FROM_FORMAT_1, _FROM_FORMAT_2][format])
        db.patience_seconds = PATIENCE_SECONDS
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
    wanted = [*_TABLES, "timeoutmap_format", *RECORDS_BY_FORMAT.values()]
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
    needed = _TABLES if format == FORMAT else [RECORDS_BY_FORMAT.get(format, "")]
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
        was_upgraded = held.keys() >= {"timeoutmap_records", RECORDS}
        why = f" (the upgrade to format {FORMAT} made new tables, without the old ones' grants)"
        raise StoreUnavailable(
            f"{label} refuses this role{why if was_upgraded else ''}; "
            f"have the tables' owner run: GRANT {missing} ON {tables} TO {role}"
        )
