"""Freezes, forks and exits, in real child processes."""

import os
import signal
import subprocess

import pytest
from support import outlast, python, run_python

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and signals")


@pytest.mark.parametrize(("pauses", "timeouts"), [("forgive", 1), ("count", 100)])
def test_a_frozen_process(pauses, timeouts):
    program = """
        import os, signal, sys, time
        from timeoutmap import TimeoutMap
        gone = []
        with TimeoutMap(1, pauses=sys.argv[1], on_timeout=gone.append) as m:
            m.insert_or_update_many(range(100))
            os.kill(os.getpid(), signal.SIGSTOP)
            while 0 in m:
                m.insert_or_update_many(range(1, 100))
                time.sleep(0.01)
        print(len(gone))
    """
    with subprocess.Popen(python(program, pauses), stdout=subprocess.PIPE, text=True) as child:
        os.waitpid(child.pid, os.WUNTRACED)
        outlast(1.5)
        child.send_signal(signal.SIGCONT)
        assert int(child.communicate()[0]) == timeouts


def test_a_timed_wait_survives_a_freeze_that_a_signal_ends(sqlite_url):
    program = """
        import os, signal, sys, threading, time
        from timeoutmap import TimeoutMap
        from timeoutmap.shared import SharedTimeoutMap
        for number in signal.SIGWINCH, signal.SIGUSR1:
            signal.signal(number, lambda *_: None)
        gone = threading.Semaphore(0)
        local = TimeoutMap(0.2, on_timeout=lambda _: gone.release())
        shared = SharedTimeoutMap(0.2, store=sys.argv[1], name="m", pauses="forgive")
        shared.on_timeout(lambda _: gone.release(), group=None)
        for _ in range(4):
            local.insert_or_update("a"); shared.insert_or_update("a")
            time.sleep(0.07)
            # The library's threads have no such mask, so they are the ones to be interrupted.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGWINCH, signal.SIGUSR1])
            os.kill(os.getpid(), signal.SIGSTOP)
            assert gone.acquire(timeout=10) and gone.acquire(timeout=10)
    """
    with subprocess.Popen(python(program, sqlite_url)) as child:
        while os.WIFSTOPPED(status := os.waitpid(child.pid, os.WUNTRACED)[1]):
            outlast(0.1)
            child.send_signal(signal.SIGWINCH)
            child.send_signal(signal.SIGUSR1)
            child.send_signal(signal.SIGCONT)
    assert status == 0


def test_fork_while_another_thread_beats():
    lines = run_python("""
        import os, sys, threading, time, warnings
        from timeoutmap import TimeoutMap
        warnings.simplefilter("ignore", DeprecationWarning)
        who, stop = "parent", threading.Event()
        m = TimeoutMap(1, on_timeout=lambda e: os.write(1, f"{who} {e.key}\\n".encode()))
        m.subscribe(lambda event: None)
        def churn():
            while not stop.is_set():
                m.insert_or_update("churn"); m.remove("churn")
        def beat_and_fork():
            m.insert_or_update_many(["left", "refreshed"])
            return os.fork()
        def drain():
            while m:
                time.sleep(0.01)
            m.close()
        thread = threading.Thread(target=churn); thread.start()
        children = []
        for _ in range(5):
            if not (pid := beat_and_fork()):
                who = "child"
                assert "left" in m and threading.active_count() == 1
                m.insert_or_update_many(["refreshed", "own"])
                drain()
                os._exit(0)
            children.append(pid)
        stop.set(); thread.join(); drain()
        sys.exit(any(os.waitpid(pid, 0)[1] for pid in children))
    """)
    assert sorted(lines) == [
        *["child own"] * 5,
        *["child refreshed"] * 5,
        "parent left",
        "parent refreshed",
    ]


def test_a_forked_child_polls_once_it_writes():
    assert run_python("""
        import os, threading, warnings
        from concurrent.futures import ThreadPoolExecutor
        from timeoutmap import TimeoutMap
        warnings.simplefilter("ignore", DeprecationWarning)
        gone = threading.Semaphore(0)
        m = TimeoutMap(0.02, on_timeout=lambda e: gone.release(), executor=ThreadPoolExecutor(1))
        m.insert_or_update("uses the pool"); gone.acquire()
        if not os.fork():
            m.insert_or_update("a")
            print(gone.acquire(timeout=30))
            os._exit(0)
        os.wait()
    """) == ["True"]


@pytest.mark.parametrize("made", ["m = make(); m.insert_or_update(0); m.remove(0)", "m = None"])
def test_timeouts_arrive_after_the_main_thread_has_returned(made):
    assert run_python(f"""
        import threading
        from timeoutmap import TimeoutMap
        gone = threading.Event()
        make = lambda: TimeoutMap(0.05, on_timeout=lambda e: e.key and gone.set())
        {made}
        def serve():
            threading.main_thread().join()
            mine = make() if m is None else m
            mine.insert_or_update("a")
            print(gone.wait(30))
        threading.Thread(target=serve).start()
    """) == ["True"]


def test_hung_callbacks_hold_up_no_other_key_after_the_main_thread_has_returned():
    assert run_python("""
        import logging, threading
        from timeoutmap import TimeoutMap
        logging.disable()
        release = threading.Event()
        def serve():
            threading.main_thread().join()
            with TimeoutMap(1000) as m:
                m.subscribe(lambda e: release.set() if e.key == 40 else release.wait())
                m.insert_or_update_many(range(41))
                print(release.wait(30))
        threading.Thread(target=serve).start()
    """) == ["True"]


def test_a_process_that_a_callback_forks_ends_well():
    assert run_python("""
        import multiprocessing, warnings
        from timeoutmap import TimeoutMap
        warnings.simplefilter("ignore", DeprecationWarning)
        def fork(event):
            child = multiprocessing.get_context("fork").Process(target=int)
            child.start(); child.join()
            print(child.exitcode)
        with TimeoutMap(1000) as m:
            m.subscribe(fork)
            m.insert_or_update("a")
    """) == ["0"]


def test_exit_waits_only_for_issued_events():
    lines = run_python("""
        import os, threading, time
        from timeoutmap import TimeoutMap
        m = TimeoutMap(1000)
        m.subscribe(lambda e: (time.sleep(0.01), os.write(1, f"{e!r}\\n".encode())))
        m.insert_or_update_many(range(100))
        def beat():
            while True:
                m.insert_or_update(0)
        threading.Thread(target=beat, daemon=True).start()
    """)
    assert sorted(lines) == sorted(f"Joined({n})" for n in range(100))


def test_exit_delivers_the_events_of_a_dropped_map():
    lines = run_python("""
        import os, time
        from timeoutmap import TimeoutMap
        def main():
            m = TimeoutMap(1000)
            m.subscribe(lambda e: (time.sleep(0.01), os.write(1, b"heard\\n")))
            m.insert_or_update_many(range(20))
        main()
    """)
    assert len(lines) == 20


def test_exit_reports_no_new_silence_while_a_callback_finishes():
    assert run_python("""
        import threading, time
        from timeoutmap import TimeoutMap
        began = threading.Event()
        m = TimeoutMap(0.3, on_timeout=print)
        m.subscribe(lambda e: e.key == "slow" and (began.set(), time.sleep(0.6)))
        m.insert_or_update("slow", timeout=1000)
        began.wait()
        m.insert_or_update("healthy")
        print("bye")
    """) == ["bye"]


def test_finalizers_at_teardown_do_not_wait_for_stopped_threads():
    assert run_python("""
        import threading, time
        from timeoutmap import TimeoutMap
        inside = threading.Event()
        class Stuck:
            def __hash__(self):
                inside.set()
                time.sleep(1000)
        class Owner:
            def __init__(self):
                self.map = m
            def __del__(self):
                self.map.close()
        m = TimeoutMap(1000)
        m.insert_or_update("a")
        import json  # a module whose names are cleared at teardown
        json.held = m.events(), Owner()
        threading.Thread(target=m.insert_or_update, args=[Stuck()], daemon=True).start()
        print(inside.wait())
    """) == ["True"]


def test_a_forked_child_can_take_a_snapshot_before_it_writes():
    assert run_python("""
        import os, warnings
        from timeoutmap import TimeoutMap
        warnings.simplefilter("ignore", DeprecationWarning)
        m = TimeoutMap(1000)
        m.insert_or_update("a")
        if not os.fork():
            m.subscribe(print, initial=True)
            m.close()
            os._exit(0)
        os.wait()
    """) == ["Joined('a')"]


def test_exit_comes_though_callbacks_keep_making_events():
    assert run_python("""
        from timeoutmap import TimeoutMap
        m = TimeoutMap(1000)
        m.subscribe(lambda e: m.remove(0) or m.insert_or_update(0))
        m.insert_or_update(0)
        m.flush()
        print("bye")
    """) == ["bye"]


def test_the_import_is_light_and_needs_neither_fork_nor_a_boot_clock():
    assert run_python("""
        import concurrent.futures.thread, os, sys, time
        del os.fork, os.register_at_fork
        vars(time).pop("CLOCK_BOOTTIME", None)
        from timeoutmap import TimeoutMap
        with TimeoutMap(10, pauses="count") as m:
            m.insert_or_update("a")
        print(list(m), {"asyncio", "sqlite3", "redis", "click", "pytest"} & set(sys.modules))
    """) == ["['a'] set()"]
