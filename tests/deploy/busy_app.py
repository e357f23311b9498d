"""The site, with a master that is seldom idle, and workers that use the store at once."""

import os

import uwsgi
from site_app import TICK, jobs, note, shared, wsgi

__all__ = ["wsgi"]


def keep_busy():
    note("busy")
    while True:
        shared.insert_or_update("master")
        shared.flush()
        sum(range(10_000))


def after_fork():
    if uwsgi.worker_id():
        shared.insert_or_update(f"worker-{os.getpid()}")
        shared.flush()
    note("worked", uwsgi.worker_id())


jobs.add("busy", TICK, keep_busy, singleton=False)
uwsgi.post_fork_hook = after_fork
