"""uWSGI forks whenever it likes, whatever the master's threads are doing."""

import os
import signal
from pathlib import Path

import pytest

WORKERS = 6
SMALL_APP = """
import timeoutmap, uwsgi

def after_fork():
    print(f"forked worker {uwsgi.worker_id()}, forked mule {uwsgi.mule_id()}")

timeoutmap.TimeoutMap(1000, on_timeout=print).insert_or_update("a")
application, uwsgi.post_fork_hook = print, after_fork
"""


@pytest.fixture
def start(start_server, sqlite_url):
    def start(options):
        command = f"uwsgi --module busy_app:wsgi --processes {WORKERS} --forkbomb-delay 0 {options}"
        command += " --http-socket 127.0.0.1:$PORT"
        return start_server(
            command.split(), STORE=sqlite_url, PYTHONPATH=str(Path(__file__).parent)
        )

    return start


def wait_for_workers(site, count):
    """Return the process ids of the workers that have used the store, once there are so many."""

    def workers():
        return [pid for pid, number in site.notes("worked") if number != "0"]

    site.wait_until(lambda: len(workers()) >= count)
    return workers()


@pytest.mark.parametrize("options", ["", "--threads 4"])
def test_every_worker_works_without_a_master(start, options):
    site = start(options)
    wait_for_workers(site, WORKERS)
    site.get("/")


@pytest.mark.parametrize("options", ["", "--threads 4", "--spooler ."])
def test_every_worker_works_though_the_master_is_busy_when_it_replaces_one(start, options):
    site = start(f"--master {options}")
    for generation in 1, 2:
        workers = wait_for_workers(site, generation * WORKERS)
        site.wait_until(lambda: site.notes("busy"))
        for pid in workers[-WORKERS:]:
            os.kill(pid, signal.SIGKILL)
    wait_for_workers(site, 3 * WORKERS)
    site.get("/")


@pytest.mark.parametrize(
    ("options", "forked"),
    [("--module app --mule", "mule 1"), ("--mount /app=app:application", "worker 1")],
    ids=["mule", "mount"],
)
def test_it_runs_with_an_option_that_fork_hooks_would_break(
    start_server, tmp_path, options, forked
):
    (tmp_path / "app.py").write_text(SMALL_APP)
    site = start_server(f"uwsgi --http-socket 127.0.0.1:$PORT --master {options}".split())
    site.wait_until(lambda: f"forked {forked}" in site.output())
