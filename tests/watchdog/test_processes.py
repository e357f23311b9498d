"""Real processes in real time: killed, frozen, and cut off from their store."""

import subprocess

from relay import eventually, freeze, thaw, way_to
from support import outlast, python, running, wait_until

from timeoutmap.watchdog import Down, Health, Watchdog

POLLER = """
    import sys
    from timeoutmap.watchdog import Watchdog

    with Watchdog(1000, store=sys.argv[1], pauses="count") as dog:
        print("ready")
        sys.stdin.read()
"""

# It handles one alarm, and hangs in the next.
DOOMED = """
    import sys, threading
    from timeoutmap.watchdog import Watchdog

    def page(event):
        if event.key != "handled":
            print("hanging")
            threading.Event().wait()

    dog = Watchdog(1000, store=sys.argv[1], pauses="count", lease=0.5)
    dog.on_alarm(page, group="pager")
    dog.heartbeat("up")
    dog.fail("handled", "disk")
    dog.flush()
    dog.expect("later", timeout=0.3)
    dog.fail("in hand", "fan")
    sys.stdin.read()
"""

REPORTER = """
    import select, sys
    from timeoutmap.watchdog import Watchdog

    with Watchdog(1, store=sys.argv[1] or None) as dog:
        dog.on_alarm(print, group=None)
        dog.heartbeat("a")
        dog.flush()
        print("ready")
        while not select.select([sys.stdin], [], [], 0.02)[0]:
            dog.heartbeat("a")
"""


def start(stack, code, *args):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return stack.enter_context(running(python(code, *args), **pipes))


def test_after_a_kill_the_same_keys_are_down_and_no_alarm_is_missing(store, stack):
    doomed, alarms = start(stack, DOOMED, store), []
    assert doomed.stdout.readline() == "hanging\n"
    doomed.kill()
    doomed.wait()
    with Watchdog(1000, store=store, lease=0.5) as dog:
        dog.on_alarm(alarms.append, group="pager")
        wait_until(lambda: {Down("in hand"), Down("later")} <= {*alarms})
        down = {key: each.reason for key, each in dog.watched(Health.DOWN).items()}
        assert down == {"handled": "disk", "in hand": "fan", "later": None}
        assert dog.get("up").health is Health.UP


def test_each_alarm_is_logged_once_however_many_poll(store, stack):
    pollers, alarms = [start(stack, POLLER, store) for _ in range(2)], []
    assert [each.stdout.readline() for each in pollers] == ["ready\n"] * 2
    with Watchdog(1000, store=store) as dog:
        dog.on_alarm(alarms.append, group=None)
        for key in range(200):
            dog.expect(key, timeout=0.1 + key / 1000)
        wait_until(lambda: len(alarms) >= 200)
        for each in pollers:
            each.communicate()
    assert sorted(each.key for each in alarms) == [*range(200)]


def test_a_frozen_process_raises_no_false_alarm(sqlite_url, redis_url, postgres_url, stack):
    reporters = [start(stack, REPORTER, url) for url in ("", sqlite_url, redis_url, postgres_url)]
    for each in reporters:
        assert each.stdout.readline() == "ready\n"
        freeze(each)
    outlast(1.5)
    for each in reporters:
        thaw(each)
    outlast(0.3)
    assert [each.communicate()[0] for each in reporters] == [""] * 4


def test_an_outage_raises_no_false_alarm_and_hides_no_real_one(store, stack):
    Watchdog(1, store=store).close()
    way, alarms = stack.enter_context(way_to(store)), []
    with Watchdog(1, feed_timeout=0.9, store=way.url) as dog:
        dog.on_alarm(alarms.append, group=None)
        for key in "live", "dead":
            dog.heartbeat(key)
        dog.flush()
        with way.down():
            outlast(1.3, lambda: dog.heartbeat("live"))
        wait_until(lambda: dog.heartbeat("live") or alarms)
        eventually(dog.flush)
        assert alarms == [Down("dead")]
