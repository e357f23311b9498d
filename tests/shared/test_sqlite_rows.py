"""Rows travel to and from SQLite in a few calls, since each call lets go of the GIL."""

import contextlib
import sqlite3

import pytest

from timeoutmap._stores import protocols, sqlite
from timeoutmap._stores.sqlite.rows import insert, select, select_within

TEXTS = ["", "[1, 2]", '"a\\u00e9"', "tab\tand\nline", "é😀", "null", "7"]
ALL = "SELECT number, text FROM t WHERE map = ? ORDER BY number DESC LIMIT 5000"


@pytest.fixture
def db():
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        db.execute("CREATE TABLE t (map TEXT, number INTEGER, text TEXT)")
        yield db


@pytest.mark.parametrize("count", [1, 7, 256, 1000])
@pytest.mark.parametrize("most_variables", [99, 32_766])
def test_rows_come_back_as_they_went_in(db, count, most_variables):
    db.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, most_variables)
    rows = [[2**62 - number, TEXTS[number % len(TEXTS)]] for number in range(count)]
    insert(db, "REPLACE INTO t VALUES {}", "m", rows)
    assert select(db, ALL, ["m"]) == select_within(db, ALL, ["m"], 10**9) == rows
    assert select(db, ALL, ["other"]) == select_within(db, ALL, ["other"], 9) == []


def test_a_thousand_rows_take_a_few_statements_and_come_back_as_one(db):
    statements, results = [], []
    db.set_trace_callback(statements.append)
    db.row_factory = lambda _, row: results.append(row) or row
    insert(db, "REPLACE INTO t VALUES {}", "m", [(number, "x") for number in range(1000)])
    assert len(select(db, ALL, ["m"])) == 1000
    assert len(statements) < 12
    assert len(results) == 1


def test_a_limit_in_bytes_ends_the_rows(db):
    insert(db, "REPLACE INTO t VALUES {}", "m", [(-number, "x" * 10) for number in range(100)])
    assert [number for number, _ in select_within(db, ALL, ["m"], 205)] == [*range(0, -21, -1)]


def test_rows_that_are_too_long_for_one_text_come_all_the_same(db):
    insert(db, "REPLACE INTO t VALUES {}", "m", [(-number, "x" * 400) for number in range(10)])
    db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 1000)
    assert list(select(db, ALL, ["m"])) == [(-number, "x" * 400) for number in range(10)]


def test_a_write_measures_few_entries_of_a_log_that_is_too_big(connect, sqlite_url, monkeypatch):
    def counting(db, sql, args):
        rows = select(db, sql, args)
        measured.append(len(rows) if "length(" in sql else 0)
        return rows

    monkeypatch.setattr(protocols, "LOG_BYTES", 10)
    monkeypatch.setattr(sqlite, "select", counting)
    measured = []
    m = connect(sqlite_url)
    for key in range(30):
        m[key] = "value"
    assert 0 < max(measured) < 10
