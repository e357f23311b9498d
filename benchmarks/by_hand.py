"""Presence as people make it by hand: a row for each user, and each store's way to spread news."""

import asyncio
import contextlib
import json
import sqlite3

import psycopg
import redis
import redis.asyncio

PEOPLE = "CREATE TABLE IF NOT EXISTS people (name text PRIMARY KEY, state text)"


class Redis:
    reading, spreading = "HGETALL", "pub/sub"

    def __init__(self, url):
        self._url, self._client = url, redis.Redis.from_url(url, decode_responses=True)
        self.close = self._client.close

    def save(self, rows):
        self._client.hset("people", mapping=dict(rows))

    def rows(self):
        return self._client.hgetall("people").items()

    def publish(self, *change):
        self._client.publish("changes", json.dumps(change))

    async def listen(self, hear, ready):
        async with redis.asyncio.Redis.from_url(self._url) as client, client.pubsub() as channel:
            await channel.subscribe("changes")
            async for message in channel.listen():
                if message["type"] == "message":
                    hear(*json.loads(message["data"]))
                else:
                    ready.set()


class Postgres:
    reading, spreading = "SELECT", "NOTIFY"

    def __init__(self, url):
        self._url, self._db = url, psycopg.connect(url, autocommit=True)
        self._db.execute(PEOPLE)
        self.close = self._db.close

    def save(self, rows):
        with self._db.cursor().copy("COPY people FROM STDIN") as copy:
            for row in rows:
                copy.write_row(row)

    def rows(self):
        return self._db.execute("SELECT * FROM people").fetchall()

    def publish(self, *change):
        self._db.execute("SELECT pg_notify('changes', %s)", [json.dumps(change)])

    async def listen(self, hear, ready):
        async with await psycopg.AsyncConnection.connect(self._url, autocommit=True) as db:
            await db.execute("LISTEN changes")
            ready.set()
            async with contextlib.aclosing(db.notifies()) as notices:
                async for notice in notices:
                    hear(*json.loads(notice.payload))


class Sqlite:
    reading, spreading = "SELECT", "a table polled every 100 ms"

    def __init__(self, url):
        self._db = sqlite3.connect(url.removeprefix("sqlite:///") + ".peer")
        self._db.executescript(
            f"PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; {PEOPLE};"
            "CREATE TABLE IF NOT EXISTS changes (id INTEGER PRIMARY KEY, change text)"
        )
        self.close = self._db.close

    def save(self, rows):
        with self._db:
            self._db.executemany("INSERT INTO people VALUES (?, ?)", rows)

    def rows(self):
        return self._db.execute("SELECT * FROM people").fetchall()

    def publish(self, *change):
        with self._db:
            self._db.execute("INSERT INTO changes VALUES (NULL, ?)", [json.dumps(change)])

    async def listen(self, hear, ready):
        ready.set()
        last = 0
        while True:
            for number, change in self._db.execute("SELECT * FROM changes WHERE id > ?", [last]):
                hear(*json.loads(change))
                last = number
            await asyncio.sleep(0.1)


def connect(url):
    return {"redis": Redis, "postgresql": Postgres, "sqlite": Sqlite}[url.partition(":")[0]](url)
