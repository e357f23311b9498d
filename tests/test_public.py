"""The public surface: documented, and sound at its limits and on sparse systems."""

import importlib
import inspect
import os
import pickle
import pydoc
import re

import pytest
from support import ROOT, run_python

from timeoutmap import DeviceTimedOut, Gap, Joined, PresenceEvent, Removed, Status, TimeOut
from timeoutmap.watchdog import Digest, Health, WatchdogEvent

MODULES = [
    "",
    ".testing",
    ".presence",
    ".watchdog",
    ".shared",
    ".schedule",
    ".viewer",
    ".metrics",
    ".web",
]


@pytest.mark.parametrize("name", MODULES)
def test_every_public_name_has_a_docstring_and_a_place_in_the_docs(name):
    module = importlib.import_module(f"timeoutmap{name}")
    manual = "".join(page.read_text("utf-8") for page in (ROOT / "docs").glob("*.md"))
    for public in module.__all__:
        assert public in manual
        thing = getattr(module, public)
        if inspect.isclass(thing) or inspect.isfunction(thing):
            assert thing.__doc__
            shown = pydoc.render_doc(thing, renderer=pydoc.plaintext)
            assert re.findall(r"See `\w+\.\w+", shown) == []
        for member, code in inspect.getmembers(thing, inspect.isfunction):
            if member[0] != "_" and code.__module__.startswith("timeoutmap"):
                assert inspect.getdoc(code), f"{public}.{member}"


@pytest.mark.parametrize("name", MODULES)
def test_errors_and_events_have_public_names_and_other_classes_show_their_source(name):
    module = importlib.import_module(f"timeoutmap{name}")
    unions = PresenceEvent, WatchdogEvent
    events = Joined, TimeOut, Removed, Gap, DeviceTimedOut, Digest, Status, Health
    for thing in filter(inspect.isclass, (getattr(module, each) for each in module.__all__)):
        if thing not in unions and issubclass(thing, (Exception, *events, *unions)):
            assert b"._" not in pickle.dumps(thing)
        else:
            assert f"class {thing.__name__}" in inspect.getsource(thing)


def test_a_map_loads_no_other_product_and_the_rest_come_when_asked_for():
    assert run_python("""
        import sys, timeoutmap
        with timeoutmap.TimeoutMap(5, on_timeout=print) as m:
            m.insert_or_update("a")
        print(set(timeoutmap.__all__) <= set(dir(timeoutmap)), hasattr(timeoutmap, "Absent"))
        print(*sorted({name.split(".")[1] for name in sys.modules if "timeoutmap." in name}))
        from timeoutmap import *
        print(Presence is timeoutmap.presence.Presence, Retry().attempts)
    """) == ["True False", "_core _map _runtime", "True 3"]


def test_zones_work_without_a_system_database():
    program = """
        from datetime import UTC, datetime
        from timeoutmap.schedule import every
        daily = every(days=1).in_zone("Asia/Tokyo")
        print(next(daily.upcoming(datetime(2026, 1, 1, tzinfo=UTC))))
    """
    lines = run_python(program, env={**os.environ, "PYTHONTZPATH": ""})
    assert lines == ["2026-01-02 00:00:00+09:00"]


def test_each_limit_refuses_under_a_cap_on_memory_and_time(sqlite_url):
    program = """
        import itertools, resource, sys
        from timeoutmap import TimeoutMap, TimeoutMapError
        from timeoutmap.schedule import Scheduler, cron, every
        from timeoutmap.shared import SharedTimeoutMap
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
        resource.setrlimit(resource.RLIMIT_DATA, (1 << 29, 1 << 29))
        m = TimeoutMap(1000, max_keys=100_000)
        shared = SharedTimeoutMap(1000, store=sys.argv[1], name="m", pauses="count")
        jobs = Scheduler(store=sys.argv[1])
        deep, nested, loop, huge = (), [], [], "x" * 50_000_000
        for _ in range(100_000):
            deep, nested = (deep,), [nested]
        loop.append(loop)
        for call in [
            lambda: m.insert_or_update_many(range(300_000)),
            lambda: m.insert_or_update(0, timeout=10**5000),
            lambda: shared.insert_or_update(huge),
            lambda: shared.insert_or_update(deep),
            lambda: shared.insert_or_update(10**5000),
            lambda: shared.insert_or_update("a", huge),
            lambda: shared.insert_or_update("a", nested),
            lambda: shared.insert_or_update("a", loop),
            lambda: jobs.add(huge, every(1), "task"),
            lambda: jobs.add("a", every(1), "task", params={"a": huge}),
            lambda: jobs.add("a", every(1), "task", params={"a": 10**5000}),
            lambda: cron(huge),
            lambda: cron("@every " + huge),
            lambda: every(huge),
            lambda: every(days=1).at(huge),
            lambda: every(1).in_zone(huge),
        ]:
            try:
                call()
            except TimeoutMapError as error:
                assert len(str(error)) < 400, str(error)[:100]
            else:
                sys.exit(f"line {call.__code__.co_firstlineno} was accepted")
        print(m.touch(0), shared.setdefault("a", 1), jobs.add("a", every(1), "task").id)
    """
    assert run_python(program, sqlite_url) == ["True 1 a"]
