"""A scheduler without a store, in a process that forks."""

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
