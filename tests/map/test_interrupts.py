"""Ctrl-C, a finalizer or another thread cuts in, at each point of a call in turn."""

import asyncio
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from functools import partial

import pytest
from support import PATIENCE, Mirror, in_threads, our_threads, replay, wait_until

from timeoutmap import Joined, Presence, Removed, Status, TimeOut, TimeoutMap
from timeoutmap.testing import ManualClock

# Python drops a Ctrl-C that lands in a finalizer, and one elsewhere can strand a new coroutine.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def at_point(place, hook, call):
    """Run `hook` at the `place`-th point of `call` where a signal handler could run.

    Return whether there were so many.
    """
    places = itertools.count()

    def profile(frame, event, function):
        # No handler runs between `with` taking a lock and the block that guards it.
        of_with = getattr(function, "__name__", "") in ("__enter__", "__exit__")
        if (event == "call" or (event == "c_return" and not of_with)) and next(places) == place:
            hook()

    try:
        sys.setprofile(profile)
        call()
    except KeyboardInterrupt:
        pass
    except RuntimeError as error:  # cut short, `Thread.start` can release a lock twice
        if not isinstance(error.__context__, KeyboardInterrupt):
            raise
    finally:
        sys.setprofile(None)
    return next(places) > place


def at_line(place, hook, call):
    """Like `at_point`, but between lines, from a callback such as a coverage tool sets."""
    places, caller = itertools.count(), threading.get_ident()

    def on_line(*_):
        if threading.get_ident() == caller and next(places) == place:
            hook()

    def trace(frame, event, _):
        if event == "line":
            on_line()
        return trace

    if monitoring := getattr(sys, "monitoring", None):
        tool = 4  # one that is set aside for no kind of tool
        monitoring.use_tool_id(tool, "test")
        monitoring.register_callback(tool, monitoring.events.LINE, on_line)
        try:
            monitoring.set_events(tool, monitoring.events.LINE)
            call()
        finally:
            monitoring.set_events(tool, 0)
            monitoring.register_callback(tool, monitoring.events.LINE, None)
            monitoring.free_tool_id(tool)
    else:
        usual = sys.gettrace()
        try:
            sys.settrace(trace)
            call()
        finally:
            sys.settrace(usual)
    return next(places) > place


def everywhere(attempt, cut=at_point):
    """Call `attempt` for each place, with a function that cuts into a call there."""
    landed = []
    for place in itertools.count():
        try:
            attempt(lambda *args, place=place: landed.append(cut(place, *args)))
        except BaseException as error:
            error.add_note(f"cut in at place {place}")
            raise
        if not landed[place]:
            break
    assert place > 3


def ctrl_c():
    raise KeyboardInterrupt


# The checks after Ctrl-C run on another thread, which a lock that was left taken would stop.


@pytest.mark.parametrize(
    ("silence", "call"),
    [
        pytest.param(0, lambda m: m.remove("a"), id="remove"),
        pytest.param(0, lambda m: m.popitem(), id="popitem"),
        pytest.param(0, lambda m: m.clear(), id="clear"),
        pytest.param(0, lambda m: m.insert_or_update("b", "old", 5), id="join"),
        pytest.param(5, lambda m: m.sweep(), id="sweep"),
        pytest.param(5, lambda m: m.get("a"), id="late read"),
        pytest.param(5, lambda m: m.insert_or_update("a"), id="late heartbeat"),
        pytest.param(5, lambda m: m.insert_or_update_many(["a", "b"]), id="late batch"),
    ],
)
def test_a_key_returns_without_its_old_value_or_timeout_wherever_ctrl_c_lands(silence, call):
    def attempt(cut_in):
        clock, heard = ManualClock(), []
        m = TimeoutMap(10, clock=clock)
        m.subscribe(heard.append)
        m.insert_or_update("a", "old", timeout=5)
        clock.jump(silence)
        cut_in(ctrl_c, partial(call, m))

        def check():
            for key in "ab":
                joined = m.insert_or_update(key)
                state = m[key], m.remaining(key)
                assert state == (None, 10) or (state == ("old", 5) and not joined and not silence)
            heard.clear()
            clock.advance(10)
            assert {event.key for event in heard[-2:] if isinstance(event, TimeOut)} == {"a", "b"}
            assert (len(m), m.stats().backlog) == (0, 0)

        in_threads(check)

    everywhere(attempt)


@pytest.mark.parametrize(
    ("silence", "call"),
    [
        pytest.param(0, lambda chat: chat.heartbeat("bob"), id="arrive"),
        pytest.param(0, lambda chat: chat.heartbeat("ann", "phone", away=True), id="away"),
        pytest.param(0, lambda chat: chat.join("lobby", "bob", "tab"), id="join"),
        pytest.param(0, lambda chat: chat.typing("lobby", "bob"), id="typing"),
        pytest.param(0, lambda chat: chat.stop_typing("lobby", "ann"), id="stop typing"),
        pytest.param(0, lambda chat: chat.leave("lobby", "ann"), id="leave"),
        pytest.param(0, lambda chat: chat.disconnect("ann", "phone"), id="disconnect"),
        pytest.param(30, lambda chat: chat.sweep(), id="sweep"),
        pytest.param(30, lambda chat: chat.members("lobby"), id="late read"),
        pytest.param(30, lambda chat: chat.heartbeat("ann", "phone"), id="late heartbeat"),
    ],
)
def test_presence_stays_consistent_wherever_ctrl_c_lands(silence, call):
    def attempt(cut_in):
        clock, mirror = ManualClock(), Mirror()
        chat = Presence(30, linger=0, clock=clock)
        chat.join("lobby", "ann", "phone")
        chat.typing("lobby", "ann", "phone")
        chat.subscribe(id, room="lobby")
        clock.jump(silence)
        cut_in(ctrl_c, partial(call, chat))

        def check():
            connected = {user for user in ("ann", "bob") if chat.devices(user)}
            assert {*chat.members("lobby"), *chat.typists("lobby")} <= {*chat.users()} == connected
            chat.subscribe(mirror.events.append, initial=True)
            for user in "ann", "bob":
                chat.heartbeat(user, "phone")
                assert chat.status(user) is Status.ONLINE
                chat.join("lobby", user, "phone")
                chat.typing("lobby", user, "phone")
            assert {*chat.members("lobby")} == chat.typists("lobby") == {"ann", "bob"}
            clock.advance(30)
            assert (chat.users(), chat.members("lobby"), chat.stats().keys) == ({}, {}, 0)
            mirror.check(chat, ["lobby"])

        in_threads(check)

    everywhere(attempt)


def test_close_ends_every_thread_wherever_ctrl_c_lands_in_the_first_write():
    def attempt(cut_in):
        before, gone = our_threads(), []
        m = TimeoutMap(0.001, pauses="count", on_timeout=gone.append)
        cut_in(ctrl_c, partial(m.insert_or_update, "first"))

        def check():
            m.insert_or_update("second")
            wait_until(lambda: TimeOut("second") in gone, 10)
            m.close(10)
            # A thread whose start was cut short can be listed for good, though it never ran.
            wait_until(lambda: not any(each.is_alive() for each in our_threads() - before), 10)

        in_threads(check)

    everywhere(attempt)


@pytest.mark.parametrize(
    ("take", "answers"),
    [
        pytest.param(lambda m: m.pop("a", None), ["ticket", None], id="pop"),
        pytest.param(lambda m: m.remove("a"), [True, False], id="remove"),
        pytest.param(lambda m: m.popitem(), [("a", "ticket"), ("b", 0)], id="popitem"),
    ],
)
def test_a_finalizer_inside_another_call_takes_a_key_only_once(take, answers):
    def attempt(cut_in):
        m, heard, taken = TimeoutMap(10, clock=ManualClock()), [], []
        m.update({"other": 0, "b": 0, "a": "ticket"})
        m.subscribe(heard.append)
        cut_in(lambda: taken.extend([take(m), take(m)]), partial(m.insert_or_update, "other", 1, 5))
        if taken:
            m.flush()
            assert taken == answers
            assert ("a" in m, heard.count(Removed("a", "ticket"))) == (False, 1)

    everywhere(attempt)


@pytest.mark.parametrize("beat", ["touch", "insert_or_update"])
def test_a_removal_between_any_two_lines_of_a_heartbeat_revives_no_key_unannounced(beat):
    def attempt(cut_in):
        m, heard, removals = TimeoutMap(10, clock=ManualClock()), [], []
        m.subscribe(heard.append)
        m.insert_or_update("a", timeout=5)

        def remove():
            removals.append(other_thread.submit(m.remove, "a"))
            wait(removals, 0.005)  # in vain, where the heartbeat holds the lock

        cut_in(remove, partial(getattr(m, beat), "a", "new"))
        assert all(removal.result(PATIENCE) for removal in removals)
        m.flush()
        assert replay(heard) == set(m)
        if removals and beat == "touch":
            assert [type(event) for event in heard] == [Joined, Removed]

    with ThreadPoolExecutor(1) as other_thread:
        everywhere(attempt, at_line)


def test_a_loop_that_ctrl_c_stops_as_it_wakes_a_reader_goes_on_waking_readers(manual_clock):
    def interrupt(frame, event, _):
        if event == "call" and frame.f_code.co_qualname == "_Wakeup.run":
            sys.setprofile(None)
            raise KeyboardInterrupt

    async def hear(key):
        async with m.events() as events, asyncio.timeout(PATIENCE):
            loop.call_soon(m.insert_or_update, key)
            return await anext(events)

    m = TimeoutMap(10, clock=manual_clock)
    with closing(asyncio.new_event_loop()) as loop:
        interrupted = loop.create_task(hear("a"))
        sys.setprofile(interrupt)
        try:
            with pytest.raises(KeyboardInterrupt):
                loop.run_until_complete(interrupted)
        finally:
            sys.setprofile(None)
        assert loop.run_until_complete(hear("b")) == Joined("b")
        assert loop.run_until_complete(interrupted) == Joined("a")
