import contextlib
import os
import signal

import pytest
from hypothesis import HealthCheck, settings
from servers import PostgresServer, RedisServer
from support import World, program

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and the programs that the tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(params=["thread", "manual", "asyncio", "uvloop"])
def world(request):
    world = World(request.param)
    yield world
    world.close()


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture
def own_redis(tmp_path):
    """A server that the test may kill or freeze. It keeps every write."""
    with RedisServer(tmp_path, "--appendonly", "yes", "--appendfsync", "always") as server:
        yield server


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path}/store.db"


@pytest.fixture
def redis_url(redis_server):
    redis_server.command("FLUSHALL")
    return redis_server.url


@pytest.fixture(scope="session")
def postgres_server():
    # Syncing guards only against a power cut, and takes half the time of a short test.
    with PostgresServer("-c", "fsync=off") as server:
        yield server


@pytest.fixture
def postgres_url(postgres_server):
    postgres_server.wipe()
    return postgres_server.url


@pytest.fixture(params=["sqlite", "redis", "postgres"])
def job_store(request):
    """The URL of an empty store that can hold jobs."""
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
def lose_data(request):
    def lose_data(url):
        if url.startswith("redis"):
            request.getfixturevalue("redis_server").command("FLUSHALL")
        elif url.startswith("postgres"):
            request.getfixturevalue("postgres_server").wipe()
        else:
            for suffix in "-wal", "-shm", "":
                os.unlink(url.removeprefix("sqlite:///") + suffix)

    return lose_data


@pytest.fixture(params=["sqlite", "redis", "postgres"])
def store(request):
    """The URL of an empty store."""
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI installs all that the tests need, so a skip there is a failure."""
    report = yield
    if report.skipped and os.environ.get("TIMEOUTMAP_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"skipped: {report.longrepr[-1]}"
    return report
