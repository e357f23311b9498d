"""Closing, garbage collection, event loops, forks and Ctrl-C."""

import asyncio
import gc
import itertools
import os
import sys
import weakref

import pytest
from support import START, check_invariants, our_threads, run_python, wait_until

from timeoutmap import Closed
from timeoutmap.testing import ManualClock
from timeoutmap.watchdog import Down, FeedLost, FeedRestored, Health, Late, Recovered, Watchdog

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def test_closing_delivers_what_is_due_and_refuses_writes(world):
    before, alarms = our_threads(), []
    dog = world.make(Watchdog, 60)
    dog.on_alarm(alarms.append)
    stream = dog.events()
    dog.heartbeat("a")
    dog.expect("b", timeout=500)
    world.clock.jump(61)
    dog.close()
    assert alarms == [*stream] == [Down("a")]
    for write in dog.heartbeat, dog.expect, dog.forget:
        with pytest.raises(Closed):
            write("b")
    wait_until(lambda: our_threads() <= before)


def test_closing_sends_what_is_buffered(store):
    with Watchdog(60, store=store) as dog:
        dog.fail("a", "no")
    with pytest.raises(Closed):
        dog.heartbeat("a")
    with Watchdog(60, store=store) as dog:
        assert [*dog.watched(Health.DOWN)] == ["a"]


@pytest.mark.parametrize(("feed_timeout", "alarm"), [(None, Down("a")), (30, FeedLost())])
def test_with_a_listener_it_needs_no_reference(world, feed_timeout, alarm):
    dog, alarms = world.make(Watchdog, 60, feed_timeout=feed_timeout), []
    dog.on_alarm(alarms.append)
    if not feed_timeout:
        dog.expect("a")
    alive = weakref.ref(world.made.pop())
    del dog
    gc.collect()
    world.clock.advance(60)
    assert wait_until(lambda: alarms) == [alarm]
    alive().close()


def test_without_a_listener_it_is_collected(world):
    before = our_threads()
    world.make(Watchdog, 60, feed_timeout=30).heartbeat("a")
    alive = weakref.ref(world.made.pop())
    wait_until(lambda: gc.collect() >= 0 and alive() is None and our_threads() <= before)


def test_a_stored_one_that_is_dropped_sends_its_writes(sqlite_url):
    before = our_threads()
    Watchdog(60, store=sqlite_url).heartbeat("a")
    wait_until(lambda: gc.collect() >= 0 and our_threads() <= before)
    with Watchdog(60, store=sqlite_url) as dog:
        assert [*dog.watched()] == ["a"]


@pytest.mark.parametrize("kind", [None, "sqlite", "redis", "postgres"])
def test_on_an_event_loop(request, kind):
    async def main():
        alarms = asyncio.Queue()

        async def page(event):
            await alarms.put(event)

        async with Watchdog(60, store=url, driver="asyncio") as dog:
            dog.on_alarm(page, group=kind and "pager")
            stream = dog.events()
            dog.expect("a", timeout=0.05)
            assert await alarms.get() == await anext(stream) == Down("a")
            assert await dog.awatched(Health.DOWN) == {"a": await dog.aget("a")}

    url = kind and request.getfixturevalue(f"{kind}_url")
    asyncio.run(main())


FORK = """
    import os, sys, warnings
    from timeoutmap.testing import ManualClock
    from timeoutmap.watchdog import Watchdog

    warnings.simplefilter("ignore", DeprecationWarning)  # of a fork among threads

    def in_child(function):
        if not os.fork():
            function()
            os._exit(0)
        assert not os.wait()[1]
"""


@needs_fork
def test_a_child_alarms_for_its_own_keys_and_once_it_has_any_for_the_feed():
    program = """
    clock = ManualClock()
    dog = Watchdog(10, feed_timeout=20, clock=clock)
    dog.on_alarm(lambda event: print(type(event).__name__, event.key))
    dog.heartbeat("inherited")
    in_child(lambda: (clock.advance(15), clock.advance(15), print("idle")))
    in_child(lambda: (dog.heartbeat("own"), clock.advance(30)))
    """
    assert run_python(FORK + program) == ["idle", "Down own", "FeedLost None"]


@needs_fork
def test_inherited_keys_stay_the_parents_and_slow_no_heartbeat_down():
    program = """
    from timeoutmap._engine.local import StateTable

    def work():
        for key in "own", "adopted":
            dog.heartbeat(key)
        clock.advance(1)
        dog.heartbeat("own")
        StateTable.beat, beat = None, StateTable.beat  # only the slow way needs this
        dog.heartbeat("own")
        StateTable.beat = beat
        dog.heartbeat("adopted later")
        clock.advance(20)
        print(*sorted(dog.watched("down")))

    clock = ManualClock()
    dog = Watchdog(10, clock=clock)
    dog.on_alarm(lambda event: print(event.key))
    for key in "inherited", "adopted", "adopted later":
        dog.heartbeat(key)
    in_child(work)
    """
    *alarms, down = run_python(FORK + program)
    assert sorted(alarms) == ["adopted", "adopted later", "own"]
    assert "inherited" in down


@needs_fork
def test_a_child_writes_to_the_store(store):
    program = """
    with Watchdog(60, store=sys.argv[1]) as dog:
        dog.heartbeat("parent")
        dog.flush()
        in_child(lambda: (dog.fail("child", "no"), print(*sorted(dog.watched())), dog.close()))
        print(*dog.watched("down"))
    """
    assert run_python(FORK + program, store) == ["child parent", "child"]


def interrupted(place, call):
    """Press Ctrl-C at the `place`-th point of a call. Return whether there were so many."""
    places = itertools.count()

    def profile(frame, event, function):
        of_with = getattr(function, "__name__", "") in ("__enter__", "__exit__")
        if (event == "call" or (event == "c_return" and not of_with)) and next(places) == place:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        call()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return next(places) > place


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    "call",
    [
        lambda dog: dog.heartbeat("down"),
        lambda dog: dog.fail("new", "no"),
        lambda dog: dog.forget("down"),
        lambda dog: dog.expect("held", timeout=5),
    ],
    ids=["heartbeat", "fail", "forget", "expect"],
)
def test_after_ctrl_c_the_events_still_add_up_to_the_state(call):
    for place in itertools.count():
        clock, events = ManualClock(START), []
        dog = Watchdog(60, late_after=50, feed_timeout=20, clock=clock)
        dog.subscribe(events.append)
        dog.heartbeat("held")
        dog.fail("down", "no")
        clock.advance(100)
        if not interrupted(place, lambda dog=dog: call(dog)):
            break
        watched, stats = dog.watched(), dog.stats()
        check_invariants(dog)
        dog.flush()
        last = {event.key: type(event) for event in events}
        for key, each in watched.items():
            told = {Down: "down", Late: "late", Recovered: "up"}.get(last.get(key))
            assert told == each.health or (told is None and each.health in ("new", "up")), place
        assert stats.keys == len(watched), place
        assert stats.timeouts <= sum(isinstance(each, Down) for each in events), place
        dog.heartbeat("other")
        clock.advance(30)
        assert Down("held") not in events or dog.get("held").timeout == 5, place
        feed = [kind for kind, _ in itertools.groupby(type(e) for e in events if e.key is None)]
        assert feed == [FeedLost, FeedRestored, FeedLost], place
    assert place > 20
