"""Runs the code that wrote each older stored format."""

import atexit
import contextlib
import os
import shutil
import sqlite3
import subprocess
import tempfile
from functools import cache

import pytest
from support import ROOT, run_python

COMMITS = {1: "8329268", 2: "2e32895"}


@cache
def code_of(format):
    """Return the options that make a process run the code of that format."""
    commit = COMMITS[format]
    archive = subprocess.run(["git", "archive", commit, "src"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"the commit {commit} is not here")
    folder = tempfile.mkdtemp(prefix=f"format-{format}-")
    atexit.register(shutil.rmtree, folder)
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    options = {"env": {**os.environ, "PYTHONPATH": os.path.join(folder, "src")}}
    [origin] = run_python("import timeoutmap; print(timeoutmap.__file__)", **options)
    assert origin.startswith(folder)
    return options


def dump(url):
    """Return all the data in a store, whatever its format."""
    if url.startswith("sqlite"):
        with contextlib.closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as db:
            return [*db.execute("PRAGMA user_version"), *db.iterdump()]
    if url.startswith("redis"):
        import redis

        with redis.Redis.from_url(url) as client:
            lasting = [key for key in client.scan_iter() if client.ttl(key) == -1]
            read = {b"hash": client.hgetall, b"set": client.smembers}
            return {key: read.get(client.type(key), client.dump)(key) for key in lasting}
    import psycopg

    with psycopg.connect(url) as db:
        tables = db.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
        return sorted(
            (table, row)
            for (table,) in tables.fetchall()
            for (row,) in db.execute(f"SELECT t::text FROM {table} t")
        )
