"""Collects each benchmark's figures, and hands them to `report` when the run ends."""

import contextlib
from collections import defaultdict

import pytest
import report
from servers import PostgresServer, RedisServer

FIGURES = defaultdict(list)


@pytest.fixture
def record(request):
    """Note one contender's figure for a measure. Less is better."""
    section = request.module.__name__.rpartition("bench_")[2]

    def record(measure, contender, value, unit):
        FIGURES[section].append(report.Figure(measure, contender, value, unit))

    return record


@pytest.fixture
def timed(benchmark, record):
    """Time `run`, which does `count` operations, and note the median round's cost for each."""

    def timed(measure, contender, run, count, setup=None, teardown=None, rounds=7):
        benchmark.group, benchmark.name = measure, contender
        prepare = setup and (lambda: ((setup(),), {}))
        benchmark.pedantic(run, setup=prepare, teardown=teardown, rounds=rounds)
        record(measure, contender, benchmark.stats.stats.median / count * 1e9, "ns")

    return timed


def pytest_terminal_summary(terminalreporter, exitstatus, config):
    for section, figures in FIGURES.items():
        terminalreporter.write_line("\n" + report.table(figures))
        if exitstatus == 0 and not config.option.keyword:
            report.publish(section, figures)


@pytest.fixture
def keep():
    """Keep an object until the benchmark ends, and then close it. This doesn't enter it."""
    with contextlib.ExitStack() as stack:
        yield lambda thing: stack.enter_context(contextlib.closing(thing))


@pytest.fixture(params=["Redis", "SQLite", "PostgreSQL"])
def engine(request):
    return request.param


@pytest.fixture
def url(engine, request):
    return request.getfixturevalue(f"{engine.lower()}_url")


@pytest.fixture
def redis_url(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server.url


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path}/store.db"


@pytest.fixture
def postgres_server():
    with PostgresServer() as server:
        yield server


@pytest.fixture
def postgresql_url(postgres_server):
    return postgres_server.url
