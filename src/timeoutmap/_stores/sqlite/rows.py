"""Moving many rows to and from SQLite in a few calls.

The `sqlite3` module lets go of the GIL for each row that it writes, and for each field that it
reads. While another thread computes, getting it back can take 5 ms each time, so a batch would hold
the file's write lock for many seconds. Rows therefore go in long statements, and come back as JSON.
"""

import json
import sqlite3
from collections.abc import Sequence
from itertools import chain
from typing import Any

_MOST_ROWS = 256

_as_json: dict[str, str] = {}  # each query, in the form that gives its rows as one text


def select(db: sqlite3.Connection, sql: str, args: Sequence[object]) -> list[Any]:
    """Return a query's rows, which may hold only texts, integers and nulls."""
    if sql not in _as_json:
        width = len(db.execute(f"SELECT * FROM ({sql}) LIMIT 0", args).description)
        names = ", ".join(f"c{number}" for number in range(width))
        rows = f"SELECT group_concat(json_array({names})) FROM found"
        _as_json[sql] = f"WITH found ({names}) AS ({sql}) {rows}"
    try:
        ((text,),) = db.execute(_as_json[sql], args)
    except sqlite3.DataError:  # they come to more than SQLite's longest text
        return db.execute(sql, args).fetchall()
    return json.loads(f"[{text}]") if text else []


def select_within(db: sqlite3.Connection, sql: str, args: Sequence[object], most: int) -> list[Any]:
    """Return a query's rows until their last fields come to `most` bytes, reading few more."""
    paged, found, count = f"SELECT * FROM ({sql}) LIMIT ? OFFSET ?", list[Any](), 8
    while True:
        for row in (page := select(db, paged, (*args, count, len(found)))):
            found.append(row)
            if (most := most - len(row[-1])) <= 0:
                return found
        if len(page) < count:
            return found
        count *= 4


def insert(db: sqlite3.Connection, sql: str, first: str, rows: Sequence[Sequence[Any]]) -> None:
    """Run a statement that has `{}` for the rows, each of which gets `first` as its first field."""
    if not rows:
        return
    width, done = len(rows[0]), 0
    most = min(_MOST_ROWS, (db.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER) - 1) // width)
    while left := min(len(rows) - done, most):
        count = 1 << left.bit_length() - 1  # a power of two, so that few statements are compiled
        values = ", ".join([f"(?1{', ?' * width})"] * count)
        fields = chain.from_iterable(rows[done : done + count])
        db.execute(sql.format(values), [first, *fields])
        done += count
