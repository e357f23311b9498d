"""Named groups: leases, retries, and the events that wait in the store."""

import asyncio
import itertools
import subprocess
import threading
from collections import Counter
from contextlib import suppress
from functools import partial
from math import inf

import psycopg
import pytest
from support import PATIENCE, python, running, wait_until

from timeoutmap import (
    DataLost,
    Gap,
    InvalidCall,
    InvalidType,
    Joined,
    Removed,
    Retry,
    StoreUnavailable,
    TimeOut,
)
from timeoutmap._runtime.listeners import Callback
from timeoutmap._stores import open_store
from timeoutmap._stores.log import Line
from timeoutmap._stores.protocols import Record, Swap
from timeoutmap.shared._groups import Groups, parked, read_progress, tenure
from timeoutmap.shared._groups.lease import Lease, LeaseLost, Place
from timeoutmap.viewer import StoreView

SOON = Retry(attempts=100_000, delay=0.02, factor=1)
MUCH_LATER = Retry(attempts=2, delay=1000)


def ignore(*args):
    pass


class Receiver:
    """A callback that raises for the keys that are `down`."""

    def __init__(self, *down):
        self.down, self.tried, self.got = set(down), [], []

    def __call__(self, event):
        self.tried.append(event)
        if event.key in self.down:
            raise OSError("the receiver is down")
        self.got.append(event)


@pytest.fixture
def connect(connect, request):
    """In a test that takes `manual_clock`, every map is on that clock."""
    if "manual_clock" in request.fixturenames:
        return partial(connect, clock=request.getfixturevalue("manual_clock"))
    return connect


@pytest.fixture
def join(connect, store):
    """Makes a map whose callback is in the group "g"."""

    def join(callback, retry=SOON, **options):
        m = connect(store, retry=retry, **{"on_error": ignore, **options})
        m.subscribe(callback, group="g")
        return m

    return join


class Stored:
    """What the store holds of the group "g"."""

    def __init__(self, store, view):
        self._view = view
        self.groups = store.records("groups:m")
        self.queues = store.records(f"queues:m:{parked._digest('g')}")
        self.events = store.records(f"parked:m:{parked._digest('g')}")

    def record(self):
        return self.groups.get(["g"])[1][0]

    def parked(self):
        return read_progress(self.record()).parked

    def lag(self):
        (group,) = self._view.map("m").groups
        return group.lag

    def is_clean(self):
        return not (self.lag() or self.queues.scan("")[0] or self.events.scan("")[0])


@pytest.fixture
def stored(connect, store, stack):
    connect(store)
    stack.callback((opened := open_store(store)).close)
    return Stored(opened, stack.enter_context(StoreView(store)))


@pytest.fixture
def intercept(store, monkeypatch):
    """Puts `around(call, *args)` in the place of a method of the store's records."""
    kind = type(open_store(store).records(""))

    def intercept(method, around):
        real = getattr(kind, method)
        monkeypatch.setattr(kind, method, lambda self, *a: around(real.__get__(self), *a))

    return intercept


def flap(m, key, values):
    """Have a key join and leave with each value, and return the events."""
    for value in values:
        m.setdefault(key, value)
        m.remove(key)
    return [kind(key, value) for value in values for kind in (Joined, Removed)]


# Leases.


def test_a_group_handles_each_event_once_and_resumes_after_a_restart(connect, store):
    writer, handled = connect(store), []
    writer.insert_or_update("before the group")
    writer.flush()
    first, second = connect(store), connect(store)
    for m in first, second:
        m.subscribe(lambda event, m=m: handled.append((m is first, event.key)), group="g")
    for key, closing in ("a", first), ("b", second):
        writer.insert_or_update(key)
        wait_until(lambda key=key: key in dict(map(reversed, handled)))
        closing.close()
    writer.insert_or_update("c")
    writer.flush()
    third = connect(store)
    third.subscribe(lambda event: handled.append((False, event.key)), group="g")
    third.flush()
    assert handled == [(True, "a"), (False, "b"), (False, "c")]


def test_a_cancelled_group_passes_to_another_process(connect, store):
    first, second, heard = connect(store, lease=1000), connect(store), []
    subscription = first.subscribe(pytest.fail, group="g")
    second.subscribe(heard.append, group="g")
    with pytest.raises(InvalidCall, match="already has a callback"):
        second.on_timeout(print, group="g")
    subscription.cancel()
    first.insert_or_update("a")
    assert wait_until(lambda: heard) == [Joined("a")]


def test_a_stuck_callback_holds_up_only_its_key_and_keeps_the_lease(connect, store):
    release, heard = threading.Event(), []
    m, rival = connect(store, lease=0.5), connect(store, lease=0.5)
    m.subscribe(lambda e: release.wait() if e.key == "stuck" else heard.append(e), group="g")
    rival.subscribe(heard.append, group="g")
    m.insert_or_update("stuck")
    for key in range(15):
        m.insert_or_update(key, timeout=0.05)
        wait_until(lambda key=key: TimeOut(key) in heard)
    release.set()
    assert Joined("stuck") not in heard


def test_a_group_resumes_in_the_middle_of_a_log_entry(connect, store, join):
    m, heard = connect(store, driver="manual"), []

    def handle(event):
        heard.append(event.key)
        if len(heard) == 3:
            subscription.cancel()

    subscription = m.subscribe(handle, group="g")
    m.insert_or_update_many(range(6))
    m.close()
    join(handle).flush()
    assert sorted(heard) == list(range(6))


def test_a_record_of_format_1_resumes_where_it_stopped(connect, store, stored, join):
    writer, heard = connect(store), []
    writer.setdefault("before")
    body = "{} {}".format(*writer._stored.ask(writer._stored.log_end))
    stored.groups.swap([Swap("g", "", Record("g", "v", None, "old", body))])
    writer.setdefault("after")
    assert stored.lag() == 1
    join(heard.append).flush()
    assert heard == [Joined("after")]


def test_a_join_whose_reply_was_lost_can_be_repeated(connect, store, intercept):
    m, heard, calls = connect(store, lease=1000), [], itertools.count()

    def lose_first_reply(swap, swaps):
        answers = swap(swaps)
        if not next(calls):
            raise StoreUnavailable("no reply")
        return answers

    intercept("swap", lose_first_reply)
    with pytest.raises(StoreUnavailable):
        m.subscribe(heard.append, group="g")
    m.setdefault("a")
    m.subscribe(heard.append, group="g")
    m.flush()
    assert heard == [Joined("a")]


# Retries.


def test_an_alert_arrives_though_its_receiver_is_down_for_a_second(connect, store, manual_clock):
    errors, receiver = [], Receiver("pump")
    m = connect(store, 10, on_error=lambda error, event: errors.append(event))
    m.on_timeout(receiver, group="g")
    m.insert_or_update("pump")
    manual_clock.advance(11)
    assert errors == [TimeOut("pump")] * 2
    receiver.down.clear()
    manual_clock.advance(2)
    assert receiver.got == [TimeOut("pump")]
    assert errors == receiver.tried[:-1]
    assert len({event.id for event in receiver.tried}) == 1


def test_waits_grow_and_the_last_failure_is_a_loss(join, stored, caplog, manual_clock):
    times, errors, heard = [], [], []

    def handle(event):
        if event == Joined("a", "secret"):
            times.append(manual_clock.read() / 1e9)
            raise OSError
        heard.append(event)

    m = join(handle, Retry(3, delay=15), on_error=lambda error, event: errors.append(event))
    first, second = flap(m, "a", ["secret"])
    manual_clock.advance(500)
    assert (heard, errors, times) == ([second], [first] * 3, [0, 15, 45])
    (loss,) = caplog.messages
    assert f'lost Joined {errors[0].id} for the key "a"' in loss
    assert "secret" not in loss
    assert stored.is_clean()


def test_a_failure_holds_up_only_its_key_which_keeps_its_order(join, stored, manual_clock):
    m = join(receiver := Receiver("a"))
    waiting, passing = flap(m, "a", range(120)), flap(m, "b", [0])
    manual_clock.advance(0.1)
    assert (receiver.got, stored.parked(), stored.lag()) == (passing, 240, 240)
    assert set(receiver.tried) == {waiting[0], *passing}
    receiver.down.clear()
    waiting += flap(m, "a", range(120, 140))
    manual_clock.advance(0.1)
    assert (receiver.got, stored.is_clean()) == (passing + waiting, True)


def test_flush_and_close_do_not_wait_for_a_retry(join, stored):
    m = join(receiver := Receiver("a"), MUCH_LATER)
    flap(m, "a", [0])
    m.flush(10)
    m.close(10)
    assert (len(receiver.tried), stored.lag()) == (1, 2)


def test_parked_events_outlive_their_holder_and_the_log(join, stored, monkeypatch, manual_clock):
    key, values = "k" * 4000, ["v" * 999_990, "w" * 999_990, "\0\t\n"]
    with join(first := Receiver(key)) as m:
        expected = flap(m, key, values)
    monkeypatch.setattr(tenure, "read", pytest.fail)
    join(second := Receiver())
    manual_clock.advance(1)
    assert stored.is_clean()
    assert (second.got, second.got[0].id) == (expected, first.tried[0].id)


def test_the_attempts_and_the_wait_carry_over_to_the_next_holder(join, stored, manual_clock):
    receiver, retry = Receiver("a"), Retry(2, delay=50)
    with join(receiver, retry) as m:
        m.setdefault("a")
    join(receiver, retry)
    manual_clock.advance(49.999)
    assert len(receiver.tried) == 1
    manual_clock.advance(0.001)
    assert len(receiver.tried) == 2
    manual_clock.advance(500)
    assert (len(receiver.tried), stored.is_clean()) == (2, True)


def test_the_group_stops_reading_at_max_keys(join, stored, manual_clock):
    m = join(receiver := Receiver("a"), max_keys=4)
    expected = flap(m, "a", range(2))
    manual_clock.advance(0.1)
    assert stored.parked() == 4
    later = flap(m, "a", range(2, 5)) + flap(m, "b", [0])
    manual_clock.advance(0.1)
    assert (receiver.got, stored.parked(), stored.lag()) == ([], 4, 12)
    receiver.down.clear()
    manual_clock.advance(0.1)
    assert stored.is_clean()
    assert sorted(receiver.got, key=lambda event: event.key) == expected + later


def test_a_gap_is_reported_once_and_not_retried(connect, store, lose_data, manual_clock):
    errors = []
    m = connect(
        store, retry=SOON, on_error=lambda error, event: errors.append((type(error), event))
    )
    m.on_timeout(ignore, group="g")
    m.setdefault("lost")
    manual_clock.advance(1)
    lose_data(store)
    m.setdefault("new")
    manual_clock.advance(100)
    assert errors == [(DataLost, Gap())]


def test_a_parked_event_that_is_damaged_is_reported_and_the_rest_go_on(join, stored, manual_clock):
    with join(Receiver("a")) as m:
        _, second = flap(m, "a", [0])
    first = min(stored.events.scan("")[0])
    stored.events.swap([Swap(first.id, first.version, first._replace(version="v", body="?"))])
    errors, receiver = [], Receiver()
    join(receiver, on_error=lambda error, event: errors.append(type(error)))
    manual_clock.advance(0.1)
    assert (receiver.got, errors, stored.is_clean()) == ([second], [DataLost], True)


def test_a_full_server_does_not_stop_the_retries(connect, own_redis):
    m, receiver = connect(own_redis.url, retry=SOON, on_error=ignore), Receiver("a")
    m.update(a=1, b=2)
    m.subscribe(receiver, group="g")
    own_redis.command("CONFIG", "SET", "maxmemory", 1)
    m.remove("a")
    wait_until(lambda: len(receiver.tried) > 1)
    m.remove("b")
    wait_until(lambda: receiver.got)
    receiver.down.clear()
    wait_until(lambda: receiver.got == [Removed("b", 2), Removed("a", 1)])


def test_a_queue_that_a_transaction_has_locked_holds_nothing_else_up(connect, postgres_url):
    m, receiver = connect(postgres_url, retry=SOON, on_error=ignore), Receiver("a")
    m.subscribe(receiver, group="g")
    m["a"] = 1
    with psycopg.connect(postgres_url) as db:
        queues = "SELECT FROM timeoutmap_record_v3 WHERE space LIKE 'queues:%'"
        wait_until(lambda: db.execute(f"{queues} FOR UPDATE").rowcount)
        tries = len(receiver.tried)
        wait_until(lambda: len(receiver.tried) > tries + 2)
        m["b"] = 2
        wait_until(lambda: receiver.got)
        receiver.down.clear()
        wait_until(lambda: receiver.got == [Joined("b", 2), Joined("a", 1)])
        db.commit()
        wait_until(lambda: not db.execute(queues).rowcount)


def test_a_coroutine_is_retried(connect, store):
    async def main():
        tries, arrived = itertools.count(), asyncio.Event()

        async def handle(event):
            await asyncio.sleep(0)
            if next(tries) < 2:
                raise OSError
            arrived.set()

        m = connect(store, driver="asyncio", retry=SOON, on_error=ignore)
        async with asyncio.timeout(PATIENCE), m:
            m.subscribe(handle, group="g")
            m.insert_or_update("a")
            await arrived.wait()

    asyncio.run(main())


def test_only_the_failed_event_of_a_line_is_retried(connect, store, stored, manual_clock):
    m, heard, tries = connect(store, on_error=ignore), [], itertools.count()

    def handle(event):
        if event.value == 1 and next(tries) < 2:
            raise OSError
        heard.append(event.value)

    def decode(line, topics):
        return [Joined(line.key, number) for number in range(3)]

    groups = m._log.feed.groups = Groups(m._runtime, m._stored, 10, decode, SOON)
    m._stored.ask(groups.join, "g", Callback(handle), None)
    m.setdefault("a")
    manual_clock.advance(1)
    assert (heard, stored.is_clean()) == ([0, 1, 2], True)


@pytest.mark.parametrize("retry", [None, 3])
def test_retry_is_checked(connect, sqlite_url, retry):
    with pytest.raises(InvalidType, match=r"retry must be a timeoutmap\.Retry"):
        connect(sqlite_url, retry=retry)


def test_sleeping_events_cost_a_round_nothing(join, stored, intercept):
    m, touched = join(Receiver(*range(2500)), MUCH_LATER), []
    m.insert_or_update_many(range(2500))
    wait_until(lambda: stored.parked() == 2500)
    m.close()
    m = join(receiver := Receiver(), MUCH_LATER)
    m.flush()
    for method in "get", "swap", "scan", "earliest":
        intercept(method, lambda call, what, *a: (touched.append(what), call(what, *a))[1])
    m.setdefault("other")
    m.flush()
    assert receiver.got == [Joined("other")]
    assert {getattr(each, "id", each) for (each,) in touched} <= {"g"}


# Slow callbacks.


def test_a_kill_repeats_a_hung_callback_but_not_those_that_finished(store, stored, join):
    program = """
        import sys, time
        from timeoutmap.shared import SharedTimeoutMap
        m = SharedTimeoutMap(1000, store=sys.argv[1], name="m", pauses="count", lease=1)
        m.subscribe(lambda event: event.key == "hung" and time.sleep(1000), group="g")
        m.insert_or_update_many(["hung", *range(2000)])
        m.remove("hung")
        print("logged")
        time.sleep(1000)
    """
    with running(python(program, store), stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == "logged\n"
        wait_until(lambda: stored.lag() == 2)
    join(receiver := Receiver(), lease=1)
    wait_until(stored.is_clean)
    assert receiver.got == [Joined("hung"), Removed("hung")]


@pytest.fixture
def hung(join, stored, monkeypatch):
    """A map whose callback hangs on `Joined("hung")`, what it has heard, and the way to free it."""
    monkeypatch.setattr(tenure, "_SLOW_NS", 50_000_000)
    heard, free = [], threading.Event()
    m = join(lambda e: (e == Joined("hung") and free.wait(PATIENCE), heard.append(e)))
    m.setdefault("hung")
    wait_until(stored.parked)
    m.remove("hung")
    yield m, heard, free
    free.set()


def test_events_behind_a_hung_callback_wait_in_the_store_not_in_memory(hung, stored):
    m, heard, free = hung
    expected = [Joined("hung"), Removed("hung"), *flap(m, "hung", range(200))]
    wait_until(lambda: stored.parked() == 402)
    assert m.stats().backlog <= 100
    free.set()
    m.flush()  # which does wait for a callback that is only slow
    assert heard == expected


# Crashes, and former holders.


@pytest.mark.parametrize("writes", range(1, 11))
def test_a_crash_between_any_two_writes_loses_nothing(
    connect, store, stored, join, intercept, manual_clock, writes
):
    """The holder's writes are split into single records, and it dies after some of them."""
    failed, handled, logged, left = [], [], [], [writes]

    def swap_one(swap, each):
        if not left[0]:
            raise StoreUnavailable("the process is dead")
        left[0] -= bool(failed)
        return swap([each])[0]

    def handle(event):
        if not failed:
            failed.append(event)
            raise OSError
        if left[0]:
            handled.append(event.id)

    join(ignore).close()
    writer = connect(store)
    writer.subscribe(lambda event: logged.append(event.id), group=None)
    flap(writer, "a", [0])
    intercept("swap", lambda swap, swaps: [swap_one(swap, each) for each in swaps])
    holder = join(handle, Retry(delay=1), lease=4)
    manual_clock.advance(20)
    assert left == [0]
    with suppress(StoreUnavailable):
        holder.close()
    left[0] = inf  # from now on, the writes are its successor's
    writer.setdefault("a")
    join(lambda event: handled.append(event.id), lease=4)
    manual_clock.advance(4)
    assert stored.is_clean()
    assert list(dict.fromkeys(handled)) == logged
    assert handled[-1] == logged[-1]


@pytest.fixture
def former_holder(connect, store):
    """The parked events of a holder that was frozen just after it had renewed its lease."""
    keys = connect(store)._stored
    lease = Lease(keys, "g", "former", 0.001, Place(*keys.log_end()))
    assert lease.claim()
    lease.renew_if_due = ignore
    return parked.ParkedEvents(keys, lease)


def test_a_former_holder_cannot_change_a_queue(former_holder, join, stored):
    queue = former_holder.add(Line(1, "J", '"a"', 0, ""), 0)
    former_holder.postpone(queue, 1, 10**15)
    former_holder.save()
    join(ignore)
    wait_until(stored.parked)
    before = stored.queues.scan(""), stored.events.scan("")
    former_holder.finish_first(queue)
    with pytest.raises(LeaseLost):
        former_holder.save()
    assert (stored.queues.scan(""), stored.events.scan("")) == before


@pytest.mark.parametrize("is_needed", [False, True])
def test_a_queue_that_a_former_holder_adds_late_is_void(former_holder, join, stored, is_needed):
    m = join(receiver := Receiver("a"))
    wait_until(lambda: stored.record().task != "former")
    m.flush()
    former_holder.add(Line(1, "T", '"a"', 0, ""), 0)
    former_holder.save()
    expected = flap(m, "a", [0] * is_needed)
    m.close()
    receiver.down.clear()
    join(receiver)
    wait_until(stored.is_clean)
    assert receiver.got == expected


def test_a_holder_that_has_lost_its_lease_stops_retrying(join, stored, manual_clock):
    m = join(receiver := Receiver("a"), lease=0.4)
    m.setdefault("a")
    manual_clock.advance(0.1)
    assert (stored.parked(), len(receiver.tried)) == (1, 6)
    old = stored.record()
    long_lease = " ".join([*old.body.split()[:6], str(10**15)])
    new = old._replace(version="theirs", task="rival", wake=10**15, body=long_lease)
    assert stored.groups.swap([Swap("g", old.version, new)]) == [True]
    manual_clock.advance(0.4)
    before = len(receiver.tried), stored.queues.scan("")
    manual_clock.advance(10)
    assert (len(receiver.tried), stored.queues.scan("")) == before
    assert stored.record().version == "theirs"


def test_lost_requests_and_replies_repeat_and_reorder_nothing(join, stored, intercept):
    tries, heard, calls = Counter(), [], itertools.count()

    def handle(event):
        tries[event.id] += 1
        if tries[event.id] == 1 and event.value % 3 == 0:
            raise OSError
        heard.append(event)

    def unreliable(swap, swaps):
        call = next(calls) % 7
        answers = call == 2 or swap(swaps)
        if call in (2, 5):
            raise StoreUnavailable("no reply")
        return answers

    m = join(handle)
    m.flush()
    intercept("swap", unreliable)
    expected = [event for key in "abc" for event in flap(m, key, range(5))]
    wait_until(stored.is_clean)
    assert sorted(heard, key=lambda event: event.key) == expected
