"""Forks that call no hook, that leave a loop behind, or whose parent exits."""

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


# The parent's time stands still, so every report is a child's.
FAMILY = """
import os, signal, threading, time, warnings
from timeoutmap import Presence, TimeoutMap
from timeoutmap.testing import ManualClock
from timeoutmap.watchdog import Watchdog

warnings.simplefilter("ignore", DeprecationWarning)

def wait_for_exit_of(parent):
    signal.alarm(20)
    while os.getppid() == parent:
        time.sleep(0.001)

def detach():
    parent = os.getpid()
    if os.fork():
        os._exit(0)
    wait_for_exit_of(parent)

def report(event):
    print(event.key if hasattr(event, "key") else event.user)

clock = ManualClock()
"""
KINDS = {
    "map": "m = TimeoutMap(10, on_timeout=report, clock=clock); add = m.insert_or_update",
    "watchdog": "m = Watchdog(10, clock=clock); m.on_alarm(report); add = m.expect",
    "presence": "m = Presence(10, clock=clock); m.on_timeout(report); add = m.heartbeat",
}


def run_family(*parts):
    return run_python("\n".join([FAMILY, *map(textwrap.dedent, parts)]))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("forks", [1, 2])
def test_a_daemon_reports_the_keys_that_it_inherited(kind, forks):
    program = f"""
        add("inherited")
        for _ in range({forks}):
            detach()
        add("own")
        clock.advance(60)
    """
    assert sorted(run_family(KINDS[kind], program)) == ["inherited", "own"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_child_takes_over_the_keys_that_are_left_when_its_parent_exits(kind):
    program = """
        add("due while the parent lives")
        clock.advance(5)
        add("due later")
        parent, (reader, writer) = os.getpid(), os.pipe()
        if os.fork():
            os.read(reader, 1)
            os._exit(0)
        clock.advance(6)
        os.write(writer, b".")
        wait_for_exit_of(parent)
        clock.advance(60)
    """
    assert run_family(KINDS[kind], program) == ["due later"]


@pytest.mark.parametrize("kind", KINDS)
def test_the_workers_of_a_daemon_leave_the_inherited_keys_to_it(kind):
    program = """
        add("inherited")
        detach()
        for worker in "first", "second":
            if not os.fork():
                add(worker)
                clock.advance(60)
                os._exit(0)
            os.wait()
        clock.advance(60)
    """
    assert run_family(KINDS[kind], program) == ["first", "second", "inherited"]


@pytest.mark.parametrize(
    "use", ["m.__enter__()", "m.insert_or_update('own', timeout=99)", "m.sweep()"]
)
def test_a_daemons_own_threads_report_an_inherited_key(use):
    program = f"""
        clock.manual, gone = False, threading.Event()
        m = TimeoutMap(10, on_timeout=lambda _: gone.set(), pauses="count", clock=clock)
        m.insert_or_update("inherited")
        detach()
        clock.jump(10)
        {use}
        print(gone.wait(10))
    """
    assert run_family(program) == ["True"]
