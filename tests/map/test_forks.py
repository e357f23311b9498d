"""Forks that leave more behind in the child than a plain `os.fork` does."""

import os
import textwrap

import pytest
from support import PATIENCE, run_python

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

# The parent's poller never runs. If it were waiting for the GIL at the fork, the child would hang.
WITHOUT_HOOKS = """
import ctypes, os, signal, threading, time
from timeoutmap import Presence, TimeoutMap

start_thread, threading.Thread.start = threading.Thread.start, lambda thread: None

def fork():
    if ctypes.PyDLL(None).fork():
        os._exit(bool(os.wait()[1]))
    threading.Thread.start = start_thread
    signal.alarm(10)
"""


def run_without_hooks(code):
    return run_python(WITHOUT_HOOKS + textwrap.dedent(code))


@pytest.mark.parametrize(
    ("make", "is_present"),
    [
        ("m = TimeoutMap(0.1); m.insert_or_update('a')", "'a' in m"),
        ("m = TimeoutMap(0.1); m.insert_or_update('a')", "len(m)"),
        ("m = Presence(0.1); m.heartbeat('a')", "m.devices('a')"),
        ("m = Presence(0.1); m.heartbeat('a')", "m.users()"),
    ],
    ids=["map-key", "map-all", "presence-key", "presence-all"],
)
def test_time_goes_on_in_a_child_that_was_forked_without_hooks_and_only_reads(make, is_present):
    assert run_without_hooks(f"""
        {make}
        fork()
        while {is_present}:
            time.sleep(0.005)
        print("gone")
    """) == ["gone"]


def test_a_child_that_was_forked_without_hooks_reports_a_key_that_it_heard_unawares():
    assert run_without_hooks("""
        gone = []
        m = TimeoutMap(0.3, on_timeout=gone.append)
        m.insert_or_update("inherited")
        fork()
        m.insert_or_update("own")
        while "own" in m:
            time.sleep(0.005)
        m.flush(5)
        print("own" in [event.key for event in gone])
    """) == ["True"]


def test_a_child_that_was_forked_on_an_event_loop_uses_a_loop_of_its_own():
    # From Python 3.12 on, asyncio forgets the running loop in a hook, which here runs after ours.
    assert run_python(f"""
        from timeoutmap import TimeoutMap
        import asyncio, os

        async def child(m):
            m.subscribe(print)
            m.insert_or_update("own")
            await asyncio.wait_for(m.aflush(), {PATIENCE} / 3)

        async def main():
            async with TimeoutMap(1000, driver="asyncio") as m:
                if not os.fork():
                    asyncio.run(child(m))
                    os._exit(0)
                os.wait()

        asyncio.run(main())
    """) == ["Joined('own')"]
