"""`Scheduler` beside APScheduler 3, and cron's next time beside croniter."""

import itertools
import threading
import time
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
import redis
import sqlalchemy
from apscheduler.jobstores.memory import MemoryJobStore
from apscheduler.jobstores.redis import RedisJobStore
from apscheduler.jobstores.sqlalchemy import SQLAlchemyJobStore
from apscheduler.schedulers.background import BackgroundScheduler
from croniter import croniter
from measuring import bytes_held, label
from report import US

from timeoutmap.schedule import Scheduler, cron, every, once

SIZES = {"memory": 10_000, "SQLite": 2000, "Redis": 2000, "PostgreSQL": 2000}
LEAD = timedelta(seconds=5)
FRESH = map(str, itertools.count())
HOUR = timedelta(hours=1)
runs, left = threading.Event(), []


def task(number):
    left.pop()
    if not left:
        runs.set()


class Ours:
    def __init__(self, url):
        self.jobs = Scheduler(store=url, name=next(FRESH), tz="UTC")
        self.start, self.close = self.jobs.start, self.jobs.close

    def fill_history(self, count):
        """Give each job the 20 past attempts that it has after its first day."""
        now_us = time.time_ns() // 1000
        history = f"{now_us} 1 12345 1234 0 \n" * 20

        def edit(id, state, _):
            state.history = history
            return state

        for id in map(str, range(count)):
            self.jobs._source_of(id).change(id, edit)

    def add(self, count, first):
        for n in range(count):
            self.jobs.add(str(n), every(hours=1).starting(first), task, params={"number": n})

    def add_once(self, count, first):
        self.jobs.task("task")(task)
        for n in range(count):
            self.jobs.add(str(n), once(first), "task", params={"number": n})


class Theirs:
    def __init__(self, url):
        store = MemoryJobStore()
        if url and url.startswith("redis"):
            keys = f"jobs_{next(FRESH)}", f"times_{next(FRESH)}"
            store = RedisJobStore(0, *keys, connection_pool=redis.ConnectionPool.from_url(url))
        elif url:
            engine = sqlalchemy.create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
            if url.startswith("sqlite"):
                settings = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL"
                sqlalchemy.event.listen(engine, "connect", lambda db, _: db.executescript(settings))
            store = SQLAlchemyJobStore(engine=engine, tablename=f"jobs_{next(FRESH)}")
        self.jobs = BackgroundScheduler(jobstores={"default": store}, timezone=UTC)
        self.jobs.start(paused=True)  # before that, it only makes a list of what to add
        self.start, self.close = self.jobs.resume, self.jobs.shutdown

    def add(self, count, first):
        options = {"hours": 1, "start_date": first, "misfire_grace_time": None}
        for n in range(count):
            self.jobs.add_job(task, "interval", id=str(n), kwargs={"number": n}, **options)

    def add_once(self, count, first):
        options = {"run_date": first, "misfire_grace_time": None}
        for n in range(count):
            self.jobs.add_job(task, "date", id=str(n), kwargs={"number": n}, **options)


CONTENDERS = {US: Ours, "APScheduler": Theirs}


@pytest.fixture(params=SIZES)
def place(request):
    return request.param


@pytest.fixture
def make(place, request):
    url = None if place == "memory" else request.getfixturevalue(f"{place.lower()}_url")
    return lambda who: CONTENDERS[who](url)


def fire(contender):
    contender.start()
    runs.wait()
    contender.close()  # which waits for the last writes


def close(contender):
    contender.close()


@pytest.mark.parametrize("who", CONTENDERS)
def bench_add(timed, make, place, who):
    count, first = SIZES[place], datetime.now(UTC) + HOUR
    measure = f"Add a job, {label(count)} in {place}"
    timed(measure, who, lambda s: s.add(count, first), count, lambda: make(who), close, rounds=5)


@pytest.mark.parametrize("who", CONTENDERS)
def bench_fire(timed, make, place, who):
    count = SIZES[place]

    def fill():
        contender, first = make(who), datetime.now(UTC) + LEAD
        contender.add(count, first)
        if who == US:
            contender.fill_history(count)
            contender.start()  # as APScheduler has been, if only paused
        runs.clear()
        left[:] = range(count)
        # The timing begins just before the slot, so that no run comes before it.
        wait_seconds = (first - datetime.now(UTC)).total_seconds() - 0.005
        assert wait_seconds > 0, "adding took so long that the jobs missed their slot"
        time.sleep(wait_seconds)
        return contender

    timed(f"Fire a job, {label(count)} in {place}", who, fire, count, fill, rounds=2)


@pytest.mark.parametrize("who", CONTENDERS)
def bench_fire_once(timed, who):
    count = SIZES["memory"]

    def fill():
        contender = CONTENDERS[who](None)
        contender.add_once(count, datetime.now(UTC))
        runs.clear()
        left[:] = range(count)
        return contender

    timed(f"Fire a `once` job, {label(count)} in memory", who, fire, count, fill, rounds=5)


@pytest.mark.parametrize("who", CONTENDERS)
def bench_memory(record, who):
    contender = CONTENDERS[who](None)
    held = bytes_held(lambda: contender.add(10_000, datetime.now(UTC) + HOUR))
    record("Memory per job", who, held / 10_000, "B")
    contender.close()


@pytest.mark.parametrize("who", [US, "croniter"])
def bench_cron(timed, who):
    start = datetime(2026, 1, 1, tzinfo=ZoneInfo("Europe/Berlin"))
    texts = ["*/5 * * * *", "30 9 * * MON-FRI", "0 2 1,15 * *", "0 0 L * *"]

    def run():
        for text in texts:
            ours = who == US
            times = cron(text).upcoming(start) if ours else croniter(text, start).all_next(datetime)
            list(itertools.islice(times, 100))

    timed("Cron's next time", who, run, 400)
