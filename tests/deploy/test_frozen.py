"""The files that a frozen program needs beside its code. `test_servers` covers the Lua scripts."""

import os

import pytest
from support import run_quietly

from timeoutmap.schedule import Scheduler, every

# The first test to need the frozen program also pays for building it.
pytestmark = pytest.mark.timeout(300)


def test_zones_work_without_a_system_database(frozen):
    lines = run_quietly(
        [frozen, "midnight_in", "Asia/Tokyo"], env={**os.environ, "PYTHONTZPATH": ""}
    )
    assert lines == ["2026-01-02 00:00:00+09:00"]


def test_the_status_page_shows_a_job_from_each_store(frozen, job_store, start_server):
    with Scheduler(store=job_store) as jobs:
        jobs.add("send-invoices", every(minutes=10), "invoices")
    page = start_server([frozen, "status_page", "$PORT", job_store])
    assert "send-invoices" in page.get("/schedules")
    assert "{" in page.get("/static/page.css")
