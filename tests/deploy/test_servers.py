"""A local map, a shared map and a scheduler, made at import, under each way of deploying them."""

import time
from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import pytest

from timeoutmap.shared import SharedTimeoutMap

GUNICORN = "gunicorn site_app:wsgi --bind 127.0.0.1:$PORT --workers 2 --no-control-socket"
UWSGI = (
    "uwsgi --module site_app:wsgi --http-socket 127.0.0.1:$PORT --master --processes 2"
    " --die-on-term --disable-logging"
)


class Deployment(NamedTuple):
    command: str
    workers: int = 2
    imports: int = 2
    store: str = "sqlite"


DEPLOYMENTS = {
    "gunicorn-sync": Deployment(GUNICORN),
    "gunicorn-sync-preload": Deployment(f"{GUNICORN} --preload", imports=1),
    "gunicorn-gevent": Deployment(f"{GUNICORN} -k gevent"),
    "gunicorn-gevent-preload": Deployment(f"{GUNICORN} -k gevent --preload", imports=1),
    "uwsgi": Deployment(UWSGI, imports=1),
    "uwsgi-fork-hooks": Deployment(f"{UWSGI} --py-call-uwsgi-fork-hooks", imports=1),
    "uvicorn": Deployment("uvicorn site_app:asgi --port $PORT --workers 2"),
    "frozen-sqlite": Deployment("$FROZEN site $PORT", workers=1, imports=1),
    "frozen-redis": Deployment("$FROZEN site $PORT", workers=1, imports=1, store="redis"),
}

# The first test to need the frozen program also pays for building it.
pytestmark = pytest.mark.timeout(300)


@pytest.fixture(params=DEPLOYMENTS)
def deployment(request):
    return DEPLOYMENTS[request.param]


@pytest.fixture
def url(request, deployment):
    return request.getfixturevalue(f"{deployment.store}_url")


@pytest.fixture
def site(request, deployment, url, start_server):
    command, env = deployment.command.split(), {"STORE": url}
    if command[0] == "$FROZEN":
        command[0] = request.getfixturevalue("frozen")
    else:
        env["PYTHONPATH"] = str(Path(__file__).parent)
    return start_server(command, **env)


@pytest.fixture
def ask(site, deployment):
    """Sends a request to every worker, and checks that they are still the same processes."""
    workers = site.ask_workers("/", deployment.workers)

    def ask(path):
        assert site.ask_workers(path, len(workers)) == workers
        return workers

    return ask


@pytest.fixture
def importers(site, deployment, ask):
    """The processes that imported the app: each worker, or else their parent."""
    pids = {pid for pid, _ in site.notes("import")}
    assert len(pids) == deployment.imports
    return pids


def beat_until(site, ask, path, condition):
    def beat_and_look():
        ask(path)
        time.sleep(0.05)  # a request holds up its worker, which needs time of its own too
        return condition()

    site.wait_until(beat_and_look)


def test_a_local_key_times_out_once_where_it_was_heard(site, ask, importers):
    ask("/local/steady")  # first, so that it would be the first to go if its heartbeats were lost
    workers = ask("/local/silent")
    expected = {(pid, f"silent-{pid}") for pid in workers}
    expected |= {(pid, f"import-{pid}") for pid in importers}

    beat_until(site, ask, "/local/steady", lambda: expected <= set(site.notes("local-timeout")))
    ask("/")
    assert Counter(site.notes("local-timeout")) == Counter(expected)
    site.stop()


def test_a_shared_key_times_out_in_each_worker_and_once_in_its_group(site, url, ask, importers):
    with SharedTimeoutMap(1.5, store=url, name="site", pauses="forgive") as outside:
        steady = {f"steady-{pid}" for pid in ask("/shared/steady")}
        beat_until(site, ask, "/shared/steady", lambda: steady <= set(outside))
    # That map has closed, so it is for the server's own processes to find the silent keys.
    workers = ask("/shared/silent")
    silent = {f"silent-{pid}" for pid in workers}
    everywhere = {(pid, key) for pid in workers for key in silent}
    once = silent | {f"import-{pid}" for pid in importers}

    def paged():
        return [key for _, key in site.notes("group-timeout")]

    def all_reported():
        return everywhere <= set(site.notes("shared-timeout")) and once <= set(paged())

    beat_until(site, ask, "/shared/steady", all_reported)
    ask("/")
    assert Counter(paged()) == Counter(once)
    assert set(Counter(site.notes("shared-timeout")).values()) == {1}
    site.stop()


def test_jobs_run_where_they_were_started_or_added_and_a_stored_slot_once(site, ask, importers):
    def runs(job):
        return Counter(pid for pid, _ in site.notes(job))

    def wait_for_three_more_runs(job, pids):
        before = runs(job)
        site.wait_until(lambda: all(runs(job)[pid] >= before[pid] + 3 for pid in pids))

    workers = ask("/jobs/add")
    wait_for_three_more_runs("added-job", workers)
    wait_for_three_more_runs("memory-job", importers)
    assert set(runs("added-job")) == workers
    assert set(runs("memory-job")) == importers
    assert set(runs("stored-job")) <= importers

    ask("/jobs/start")
    stored_runs = runs("stored-job").total()
    wait_for_three_more_runs("memory-job", workers | importers)
    site.wait_until(lambda: runs("stored-job").total() >= stored_runs + 4)
    ask("/")
    slots = sorted(float(slot) for _, slot in site.notes("stored-job"))
    assert {later - earlier for earlier, later in pairwise(slots)} == {0.25}
    assert set(Counter(site.notes("memory-job")).values()) == {1}
    site.stop()
