"""A plain program under gevent, whichever of the import and the patching comes first."""

import textwrap

import pytest
from support import PATIENCE, run_python

IMPORT = """
from timeoutmap import TimeOut, TimeoutMap
from timeoutmap.schedule import Scheduler, current_run, every
from timeoutmap.shared import SharedTimeoutMap
"""
PATCH = """
from gevent import monkey
monkey.patch_all()
"""
# A frozen hub runs no timer of gevent's, so the limit on time has to come from outside Python.
LIMIT = f"""
import faulthandler, sys
faulthandler.dump_traceback_later({PATIENCE}, exit=True)
"""


@pytest.fixture(params=[IMPORT + PATCH, PATCH + IMPORT], ids=["import-first", "patch-first"])
def run(request, sqlite_url):
    return lambda code: run_python(LIMIT + request.param + textwrap.dedent(code), sqlite_url)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        ("TimeoutMap(1)", ""),
        ("SharedTimeoutMap(1, store=sys.argv[1], name='m', pauses='forgive')", "group='g'"),
    ],
    ids=["local", "shared"],
)
def test_a_silent_key_times_out_while_a_greenlet_keeps_another_alive(run, make, options):
    program = f"""
        import gevent

        def beat():
            while True:
                online.insert_or_update("steady")
                gevent.sleep(0.02)

        with {make} as online, online.events() as events:
            gone = []
            online.on_timeout(lambda event: gone.append(event.key), {options})
            online.insert_or_update_many(["steady", "silent"])
            beating = gevent.spawn(beat)
            # If waiting on a stream held up the hub, the other greenlet would fall silent too.
            print(next(event.key for event in events if isinstance(event, TimeOut)))
            online.flush()
            while not gone:
                gevent.sleep(0.01)
            print(gone, list(online))
            beating.kill()
    """
    assert run(program) == ["silent", "['silent'] ['steady']"]


@pytest.mark.parametrize("store", ["None", "sys.argv[1]"], ids=["memory", "stored"])
def test_a_job_that_yields_runs_each_slot_once(run, store):
    program = f"""
        import gevent

        def work():
            gevent.sleep(0.01)
            slots.append(current_run().slot)

        slots = []
        with Scheduler(store={store}) as jobs:
            jobs.add("work", every(0.125), work, catch_up="all")
            while len(slots) < 4:
                gevent.sleep(0.01)
        print([(slot - slots[0]).total_seconds() for slot in slots[:4]])
    """
    assert run(program) == ["[0.0, 0.125, 0.25, 0.375]"]


def test_a_program_that_closes_nothing_exits_after_the_events_already_issued(run):
    program = """
        import gevent

        def slowly(event):
            gevent.sleep(0.1)
            print(type(event).__name__)

        online = TimeoutMap(1000)
        online.subscribe(slowly)
        online.insert_or_update("alf")
        jobs = Scheduler()
        jobs.add("work", every(days=1).starting(1000), print)
        jobs.start()
    """
    assert run(program) == ["Joined"]


def test_the_parents_greenlets_neither_poll_nor_complain_in_a_forked_child(run):
    program = """
        import os, gevent
        from timeoutmap.testing import ManualClock

        class PolledClock(ManualClock):
            manual, polls = False, 0

            def origin(self):
                self.polls += 1
                return super().origin()

        online = TimeoutMap(1000, frequency=0.01, clock=(clock := PolledClock()))
        online.subscribe(print)
        online.insert_or_update("alf")
        online.flush()
        if not os.fork():
            before = clock.polls
            gevent.sleep(0.1)  # which outlasts the parent's poller and its idle worker
            print(clock.polls - before)
            with online:
                online.insert_or_update("bea")
            os._exit(0)
        os.wait()
    """
    assert run(program) == ["Joined('alf')", "0", "Joined('bea')"]


def test_a_job_that_computes_for_longer_than_its_lease_runs_once(run):
    program = """
        import gevent, time

        def compute():
            print(current_run().attempt)
            ends = time.monotonic() + 0.5
            while time.monotonic() < ends:
                pass

        with Scheduler(store=sys.argv[1], lease=0.3) as jobs:
            jobs.add("a", every(0.01).limit(1), compute)
            while not jobs.history("a"):
                gevent.sleep(0.01)
            print(jobs.history("a")[0].error)
    """
    assert run(program) == ["1", "None"]
