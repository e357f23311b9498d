"""On PostgreSQL a step reads only the rows that it needs, whatever the planner believes."""

import contextlib
import json

import psycopg
import pytest

from timeoutmap._stores import open_store
from timeoutmap._stores.protocols import (
    BEAT,
    FAR,
    REMOVE,
    Pace,
    Record,
    Refresh,
    Revision,
    Swap,
    Terms,
)

ROWS, FEW = 3000, ["5", "1500", "2999", "absent"]
TABLES = "deadline", "value", "removal", "tag", "log", "record_v3"
EXPLAINED = """LOAD 'auto_explain'; SET auto_explain.log_min_duration = 0;
    SET auto_explain.log_analyze = on; SET auto_explain.log_format = json;
    SET auto_explain.log_level = notice"""


def fill(store, name, count):
    keys, names = store.keys(name, Terms("presence", "count")), list(map(str, range(count)))
    now_us = keys.sweep(Pace()).clock_us
    revisions = [
        Revision(key, "", "new", FAR - int(key), "line", [], [(key, now_us)], "", "common")
        for key in names
    ]
    keys.revise(revisions, Pace())
    records = store.records(name)
    records.swap([Swap(id, "", Record(id, "1", FAR, "task", "")) for id in names])
    return keys, records


def rows_read(plan):
    own = plan["Actual Rows"] + plan.get("Rows Removed by Filter", 0)
    return max([own * plan["Actual Loops"], *map(rows_read, plan.get("Plans", ()))])


@pytest.mark.parametrize(
    "analysed", ["never", "when empty", "before this map", "when small", "now"]
)
def test_no_step_reads_a_whole_map(postgres_url, analysed):
    with (
        contextlib.closing(open_store(postgres_url)) as store,
        psycopg.connect(postgres_url, autocommit=True) as db,
    ):

        def analyse(when):
            if when == analysed:
                db.execute("VACUUM ANALYZE")

        store.names()
        for table in TABLES:
            db.execute(f"ALTER TABLE timeoutmap_{table} SET (autovacuum_enabled = off)")
        analyse("when empty")
        fill(store, "other", ROWS)
        analyse("before this map")
        fill(store, "m", 2)
        analyse("when small")
        keys, records = fill(store, "m", ROWS)
        analyse("now")

        plans, connection = [], store._cursor.connection
        connection.execute(EXPLAINED)
        connection.add_notice_handler(
            lambda notice: plans.append(json.loads(notice.message_primary.partition("plan:")[2]))
        )
        now_us = keys.sweep(Pace()).clock_us
        keys.sweep(Pace(2000))
        for some in FEW, FEW[:1]:
            keys.get(some)
            keys.look(some, some)
            keys.refresh([Refresh(now_us, 1000, some)], now_us, Pace())
            records.get(some)
        gone = Revision("7", "new", "", 0, "line", [], [("7", now_us)], "common", "")
        keys.revise([gone], Pace())
        keys.apply([(BEAT, "8", now_us, None), (REMOVE, "9", now_us, None)], now_us, 1000, Pace())
        keys.scan("2", 10)
        keys.by_deadline(0, 2 * FAR, 0, 10)
        keys.tagged("common", "2", 10)
        keys.tagged("rare", "", 10)
        keys.summary()
        records.earliest(10, None)
        records.by_wake(10, FAR)
        records.by_task(["task", "none"], 10, FAR)
        changed = [Swap(id, "1", Record(id, "2", 0, "task", "")) for id in FEW]
        records.swap(
            [*changed, Swap("6", "1", None), Swap("new", "", Record("new", "1", 0, "", ""))]
        )

    assert len(plans) > 30
    assert [each["Query Text"] for each in plans if rows_read(each["Plan"]) > 50] == []
