"""A scheduler in a process that forks."""

import os

import pytest
from support import run_python

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def test_a_forked_child_runs_the_job_that_it_adds_and_leaves_the_others_to_its_parent():
    assert run_python("""
        import os, threading, warnings
        from timeoutmap.schedule import Scheduler, every, once
        warnings.simplefilter("ignore", DeprecationWarning)
        inherited, own = threading.Event(), threading.Event()
        with Scheduler(tz="UTC") as jobs:
            jobs.add("inherited", every(0.02), lambda: inherited.set())
            assert inherited.wait(10)
            if not os.fork():
                try:
                    inherited = threading.Event()
                    jobs.add("own", once(0.1), own.set)  # five of the other's slots from now
                    print("child", own.wait(10), inherited.is_set())
                    jobs.close(10)
                    print("closed")
                finally:
                    os._exit(0)
            os.wait()
            inherited.clear()
            print("parent", inherited.wait(10))
    """) == ["child True False", "closed", "parent True"]


def test_a_forked_child_that_starts_holds_what_its_parent_declared(sqlite_url):
    assert run_python(f"""
        import os, time, warnings
        from timeoutmap.schedule import Scheduler, every
        warnings.simplefilter("ignore", DeprecationWarning)
        jobs = Scheduler(store={sqlite_url!r}, tz="UTC").start()
        jobs.add("a", every(2000), int)
        has_closed, tell = os.pipe()
        if not os.fork():
            try:
                os.read(has_closed, 1)
                jobs.start()
                with Scheduler(store={sqlite_url!r}, tz="UTC") as other:
                    other.add("a", every(1000), int)
                ends = time.monotonic() + 10
                while jobs.get("a").schedule != every(2000) and time.monotonic() < ends:
                    time.sleep(0.01)
                print(jobs.get("a").schedule == every(2000), flush=True)
            finally:
                os._exit(0)
        jobs.close()
        os.write(tell, b".")
        os.wait()
    """) == ["True"]
