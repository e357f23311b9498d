"""Writes take effect in the order in which they were made, whenever they arrive."""

import asyncio
import contextlib
import subprocess
import time
from datetime import UTC, datetime, timedelta
from functools import partial
from threading import Event

import pytest
from relay import LATE, REPEATED, UNANSWERED, Relay, eventually, freeze, thaw, way_to
from support import ROOT, in_threads, outlast, python, run_python, running, wait_until

from timeoutmap import Joined, Presence, StoreUnavailable, TimeOut, TimeoutMap
from timeoutmap.shared import SharedTimeoutMap
from timeoutmap.shared._steps import StoreClock

CLEARLY_LATER = 0.05  # than a round trip on loopback, within which either write may win


@pytest.fixture
def way(store, stack):
    return stack.enter_context(way_to(store))


@pytest.fixture(params=["redis", "postgres"])
def server(request):
    return request.getfixturevalue(f"{request.param}_url")


class Laggard:
    """Another process, whose buffered writes can be kept from the store while ours get through."""

    PROGRAM = """
        import logging, sys
        from relay import eventually
        from timeoutmap import Presence
        from timeoutmap.shared import SharedTimeoutMap
        logging.disable(logging.WARNING)
        m = SharedTimeoutMap(1000, store=sys.argv[1], name="m", pauses=sys.argv[2])
        everything = [m]
        for line in sys.stdin:
            exec(line)
            print("done")
    """

    def __init__(self, way, stack, pauses="count"):
        self._way, self._is_frozen = way, False
        command = python(self.PROGRAM, way.url, pauses)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = stack.enter_context(running(command, cwd=ROOT / "tests", **pipes))
        self.do("m.flush()")

    def do(self, line):
        with self._way.held() if self._is_frozen else contextlib.nullcontext():
            thaw(self._process)
            print(line, file=self._process.stdin, flush=True)
            assert self._process.stdout.readline() == "done\n"
            if self._is_frozen:
                freeze(self._process)
        outlast(CLEARLY_LATER)

    @contextlib.contextmanager
    def cut_off(self):
        if isinstance(self._way, Relay):
            with self._way.down():
                yield
        else:  # it runs only while we hold the write lock
            self._is_frozen = True
            self.do("pass")
            yield
            self._is_frozen = False
        self.do("for each in everything: eventually(each.flush)")


def test_a_login_is_known_everywhere_at_once_and_its_logout_stands(connect, store):
    a, b = connect(store), connect(store)
    for token in range(30):
        a[token] = "ann"
        assert (b.touch(token), b.remove(token)) == (True, True)
    a.flush()
    assert list(b) == []


def test_update_is_confirmed(connect, store):
    a, b = connect(store), connect(store)
    for turn in range(10):
        a.update({1: turn, 2: turn}, three=turn)
        assert dict(b.items()) == {1: turn, 2: turn, "three": turn}


def test_a_heartbeat_does_not_undo_a_removal_made_just_after_it(connect, store):
    a, b = connect(store), connect(store)
    for key in range(20):
        began = time.monotonic()
        assert key not in a
        assert key not in b
        round_trips = time.monotonic() - began
        a.insert_or_update(key)
        outlast(max(0.005, round_trips + 0.002))
        b.remove(key)
    a.flush()
    assert list(b) == []


def test_one_objects_writes_keep_their_order_however_close(connect, store):
    m = connect(store)
    for turn in range(50):
        m.insert_or_update("a", "buffered")
        assert m.pop("a") == "buffered"
        m.insert_or_update("a")
        assert m["a"] is None
        m["a"] = turn
        assert m.pop("a") == turn


def test_buffered_heartbeats_take_their_place_among_later_writes(connect, store, way, stack):
    m, laggard = connect(store), Laggard(way, stack)
    m.update({"removed": 0, "assigned": 0, "touched": 0})
    with laggard.cut_off():
        keys = "removed", "never there", "assigned", "touched", "back", "beaten", "back elsewhere"
        laggard.do(f"for key in {keys}: m.insert_or_update(key, 'old', timeout=5000)")
        for key in "removed", "never there", "back", "back elsewhere":
            m.remove(key)
        m["assigned"] = "new"
        m.touch("touched", "new")
        m.insert_or_update_many(["beaten", "back elsewhere"])
        m.flush()
        outlast(CLEARLY_LATER)
        laggard.do("m.insert_or_update('back')")
    assert dict(m.items()) == {
        "assigned": "new",
        "touched": "new",
        "back": None,
        "beaten": "old",
        "back elsewhere": None,
    }
    assert max(m.remaining("back"), m.remaining("back elsewhere")) <= 1000


def test_clear_is_not_undone_by_older_heartbeats(connect, store, way, stack):
    m, laggard = connect(store), Laggard(way, stack)
    m.update(stored=1, returns=2)
    with laggard.cut_off():
        laggard.do("m.insert_or_update_many(['stored', 'only buffered'])")
        m.clear()
        outlast(CLEARLY_LATER)
        laggard.do("m.insert_or_update('returns')")
    assert dict(m.items()) == {"returns": None}


def overtaken_by(other_write, m, monkeypatch):
    """Have another write reach the store between the stamping of a batch and its arrival."""
    apply, writes = m._stored.steps.apply, [other_write]

    def late_apply(*args):
        if writes:
            outlast(CLEARLY_LATER)
            writes.pop()()
        return apply(*args)

    m.flush()
    monkeypatch.setattr(m._stored.steps, "apply", late_apply)


def test_setdefault_that_a_removal_overtakes_still_takes_the_key(connect, store, monkeypatch):
    m, other = connect(store), connect(store)
    other["lock"] = "other"
    overtaken_by(lambda: other.remove("lock"), m, monkeypatch)
    assert m.setdefault("lock", "me") == "me"
    assert other.setdefault("lock", "other") == "me"


@pytest.mark.parametrize(
    ("call", "result", "left"),
    [
        (lambda m: m.pop("a"), "newer", None),
        (lambda m: m.touch("a", "mine"), True, "mine"),
        (lambda m: m.update(a="mine"), None, "mine"),
    ],
    ids=["pop", "touch", "update"],
)
def test_a_call_that_a_value_overtakes_does_what_it_says(
    connect, store, monkeypatch, call, result, left
):
    m, other = connect(store), connect(store)
    other["a"] = "older"
    overtaken_by(lambda: other.update(a="newer"), m, monkeypatch)
    assert (call(m), other.get("a")) == (result, left)


def test_writes_stay_behind_a_call_that_is_stamped_afresh(connect, store, monkeypatch):
    m, other = connect(store), connect(store)

    def meanwhile():
        other.update(a="other", b="other")
        outlast(CLEARLY_LATER)
        m.insert_or_update("b", "second")

    async def calls():
        return await asyncio.gather(m.aset("a", 1), m.aset("a", 2), m.aget("a"), m.aset("b", 1))

    overtaken_by(meanwhile, m, monkeypatch)
    assert asyncio.run(calls()) == [None, None, 2, None]
    assert dict(m.items()) == {"a": 2, "b": "second"}


def test_a_far_caller_gets_past_a_near_one_that_never_stops(connect, server, stack):
    relay, done = stack.enter_context(Relay(server)), Event()
    far, near = connect(relay.url), connect(server)
    far.flush()
    near["a"], relay.latency = "near", 0.02

    def assign():
        while not done.is_set():
            near["a"] = "near"

    def take():
        try:
            assert far.pop("a") == "near"
        finally:
            done.set()

    in_threads(assign, take)


def test_a_key_taken_with_setdefault_has_one_holder(connect, store):
    holders, grants = [], []

    def contend(name):
        m = connect(store)
        while len(grants) < 300:
            if m.setdefault("lock", name) == name:
                holders.append(name)
                grants.append((m.get("lock"), *holders) == (name, name))
                holders.remove(name)
                m.remove("lock")

    in_threads(*(partial(contend, name) for name in "abc"))
    assert all(grants)


def test_a_buffered_join_does_not_undo_a_later_leave(store, way, stack):
    chat, laggard = stack.enter_context(Presence(1000, store=store)), Laggard(way, stack)
    laggard.do("everything.append(chat := Presence(1000, store=sys.argv[1])); chat.flush()")
    with laggard.cut_off():
        laggard.do("chat.join('x', 'ann'); chat.join('x', 'bob')")
        chat.leave("x", "ann")
        chat.flush()
    chat.flush()
    assert chat.members("x") == {"bob": "online"}


def test_a_write_that_timed_out_and_arrives_late_undoes_nothing(connect, server, stack):
    relay = stack.enter_context(Relay(server))
    m = connect(relay.url)
    m.update(removed="first", replaced="first")
    with (
        relay.fated(lambda request: LATE if b"straggler" in request else None),
        pytest.raises(StoreUnavailable),
    ):
        m.update(removed="straggler", replaced="straggler")
    assert (eventually(m.remove, "removed"), m.remove("replaced")) == (True, True)
    m["replaced"] = "new"
    assert relay.deliver_late()
    assert dict(m.items()) == {"replaced": "new"}


def test_repeated_requests_undo_nothing(connect, redis_url, stack):
    relay = stack.enter_context(Relay(redis_url))
    m = connect(relay.url)
    stream = m.events()
    with relay.fated(lambda request: REPEATED):
        m.insert_or_update("beaten", 1)
        m["assigned"] = 1
        m.setdefault("default", 1)
        m.remove("back")
    m.clear()
    m["back"] = 2
    assert relay.deliver_late()
    assert dict(m.items()) == {"back": 2}
    m.close()
    assert len(list(stream)) == 7


def test_a_write_whose_reply_was_lost_is_not_made_again_after_a_removal(connect, server, stack):
    relay = stack.enter_context(Relay(server))
    m, other = connect(relay.url), connect(server)
    m.flush()
    with relay.fated(lambda request: UNANSWERED if b"unanswered" in request else None):
        m.insert_or_update("a", "unanswered")
        outlast(4 * CLEARLY_LATER)
        other.remove("a")
    eventually(m.flush)
    assert "a" not in other


@pytest.mark.parametrize("value", [(), ("refreshed",)], ids=["plain", "with a value"])
def test_a_logout_is_not_defeated_by_a_racing_touch(connect, store, way, value):
    slow, quick, removed = connect(way.url), connect(store), Event()
    slow.flush()
    way.latency = 0.01

    def touch():
        while not removed.is_set():
            quick.touch("token", *value)

    def log_out():
        try:
            assert slow.remove("token")
        finally:
            removed.set()

    for _ in range(3):
        quick["token"] = "ann"
        removed.clear()
        in_threads(touch, log_out)
        assert "token" not in quick


@pytest.mark.parametrize("pauses", ["count", "forgive"])
def test_a_heartbeat_past_its_own_deadline_changes_nothing(connect, store, way, stack, pauses):
    m, laggard, heard = connect(store, pauses=pauses), Laggard(way, stack, pauses), []
    m.subscribe(heard.append, group=None)
    with laggard.cut_off():
        laggard.do("m.insert_or_update('a', timeout=0.2)")
        m.insert_or_update("a", timeout=0.4)
        wait_until(lambda: TimeOut("a") in heard)
    m.flush()
    assert heard == [Joined("a"), TimeOut("a")]


def test_a_heartbeat_counts_from_when_it_was_made(connect, way):
    m = connect(way.url, 100)
    m.flush()
    with way.held():
        before = datetime.now(UTC)
        m.insert_or_update("a")
        after = datetime.now(UTC)
        outlast(0.5)
    slack = timedelta(seconds=CLEARLY_LATER)
    assert before - slack <= m.last_seen("a") <= after + slack
    assert 90 < m.remaining("a") <= 99.5 + CLEARLY_LATER


def test_a_heartbeat_does_not_age_in_time_that_the_map_forgave(connect, way):
    m = connect(way.url, 0.8, pauses="forgive")
    m.flush()
    with way.held():
        m.insert_or_update("a")
        outlast(1)
    assert m.remaining("a") > 0.2


def test_a_fresh_heartbeat_counts_however_short_its_timeout(connect, way):
    m, heard = connect(way.url, 0.001), []
    m.subscribe(heard.append, group=None)

    def beat_in_time():
        with way.held():
            m.insert_or_update(key := time.monotonic_ns())
            outlast(0.05)
        m.flush()
        return time.monotonic_ns() - key < 0.2e9 and key

    key = wait_until(beat_in_time, 10)
    wait_until(lambda: TimeOut(key) in heard, 5)
    assert [event for event in heard if event.key == key] == [Joined(key), TimeOut(key)]


@pytest.mark.parametrize("stale_ones", [3, 9])
def test_a_live_heartbeat_among_stale_ones_counts_as_on_the_local_map(connect, way, stale_ones):
    long_ago = datetime.now(UTC) - timedelta(days=1)
    shared = connect(way.url)
    shared.flush()
    with TimeoutMap(1000) as local:
        with way.held():
            for m in local, shared:
                for n in range(stale_ones):
                    m.insert_or_update("a", "stale", seen_at=long_ago + timedelta(seconds=n))
                m.insert_or_update("a", "live")
                m.insert_or_update("a", "stale", seen_at=long_ago + timedelta(minutes=1))
        assert dict(shared.items()) == dict(local.items()) == {"a": "live"}


def test_a_slow_link_is_not_taken_for_a_pause(connect, server, stack):
    relay, gone = stack.enter_context(Relay(server)), []
    # It takes two steps to learn that the link is slow. On PostgreSQL each takes two trips.
    trips = 16 if relay.url.startswith("postgres") else 8
    m = connect(relay.url, 3, pauses="forgive")
    m.on_timeout(gone.append, group=None)
    relay.latency, began = 0.2, time.monotonic()
    m.insert_or_update("silent")
    wait_until(lambda: (m.insert_or_update("healthy"), gone)[1], 3 + trips * 0.4)
    relay.latency = 0
    assert (gone, time.monotonic() - began > 3 - 0.4) == ([TimeOut("silent")], True)


def test_in_an_outage_assignment_raises_and_a_heartbeat_waits(connect, way):
    m = connect(way.url)
    m.flush()
    with way.down():
        with pytest.raises(StoreUnavailable):
            m["a"] = 1
        with pytest.raises(StoreUnavailable):
            m.update(a=2)
        m.insert_or_update("a", 3)
    assert eventually(m.get, "a") == 3


def test_assignment_from_a_finalizer_is_put_off_and_arrives(connect, store):
    program = """
        import gc, random, sys
        from timeoutmap.shared import SharedTimeoutMap
        m = SharedTimeoutMap(1000, store=sys.argv[1], name="m", pauses="count")
        dice, done = random.Random(1), []

        class Litter:
            def __init__(self, number):
                self.number, self.cycle = number, self

            def __del__(self):
                m[self.number] = "assigned"
                m.update({-self.number: "updated"})
                done.append(self.number)

        m.flush()
        for number in range(1, 61):
            gc.collect(0)
            gc.set_threshold(dice.randrange(2, 12))  # so that it is collected within a call
            Litter(number)
            m.touch("absent")
        gc.collect()
        m.close()
        print(len(done))
    """
    assert run_python(program, store) == ["60"]
    expected = {n: "assigned" if n > 0 else "updated" for n in range(-60, 61) if n}
    assert dict(connect(store).items()) == expected


@pytest.mark.parametrize("kind", [TimeoutMap, SharedTimeoutMap])
def test_assignment_does_not_call_insert_or_update(kind, sqlite_url):
    class Overridden(kind):
        def insert_or_update(self, *args, **options):
            raise AssertionError("assignment called insert_or_update")

    shared = {"store": sqlite_url, "name": "m"} if kind is SharedTimeoutMap else {}
    with Overridden(1000, pauses="count", **shared) as m:
        m["a"] = 1
        m.update(b=2)
        assert dict(m.items()) == {"a": 1, "b": 2}


@pytest.mark.parametrize("outage", [0, 60])
def test_no_stamp_goes_back_while_the_link_gets_quicker(manual_clock, outage):
    clock, stamps = StoreClock(1, manual_clock.read), []
    made_ns = manual_clock.read()
    for seconds_to_arrive in 0.3, 0.2, 0.1, 0.01:
        manual_clock.jump(outage)
        asked_ns = clock.read()
        manual_clock.jump(seconds_to_arrive)
        clock.note(asked_ns, clock.read() // 1000)
        stamps.append(clock.stamper()(made_ns))
    # A write may have been stored with any of these, and the next one has to follow it.
    assert stamps == sorted(stamps)
    assert clock.stamper()(clock.read()) - clock.read() // 1000 == 10_001
