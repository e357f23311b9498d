"""Heartbeats that wait for a slow store mustn't look like silence."""

import itertools

import pytest
from chats import beating
from relay import Relay, eventually
from support import wait_until

from timeoutmap import StoreUnavailable, TimeOut
from timeoutmap._stores.protocols import BATCH
from timeoutmap.watchdog import Watchdog


@pytest.fixture(params=["redis", "postgres"])
def url(request):
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
def relay(url, stack):
    return stack.enter_context(Relay(url))


def test_heartbeats_go_ahead_of_a_busy_workers_other_work(open_chat, url, relay):
    quick, slow = (open_chat(each, timeout=2, linger=0) for each in (url, relay.url))
    silent, visitors = [], itertools.count()
    quick.on_timeout(silent.append)
    slow.subscribe([].append, group="g")

    def traffic():
        slow.heartbeat("healthy")
        slow.heartbeat(next(visitors))
        for chat in quick, slow:
            chat.join(next(visitors), "contested")

    with beating(traffic, 0.05):
        wait_until(lambda: "healthy" in quick.users())
        relay.latency = 0.08
        wait_until(lambda: any(event.user in range(300, 10_000) for event in silent))
        relay.latency = 0
        assert "healthy" not in {event.user for event in silent}


def test_steps_that_outlast_the_timeout_count_as_a_pause(connect, relay):
    m, gone = connect(relay.url, 1, pauses="forgive"), []
    m.on_timeout(gone.append, group=None)
    with beating(lambda: m.insert_or_update("healthy"), 0.05):
        wait_until(lambda: "healthy" in m)
        relay.latency = 0.3
        m.insert_or_update("silent")
        wait_until(lambda: TimeOut("silent") in gone)
        relay.latency = 0
        m.flush()
        assert gone == [TimeOut("silent")]


def test_a_watchdog_raises_no_false_alarm_when_every_step_is_slow(relay, stack):
    fleet, alarms = stack.enter_context(Watchdog(1, store=relay.url, name="fleet")), []
    fleet.on_alarm(lambda event: alarms.append(event.key), group=None)
    with beating(lambda: fleet.heartbeat("healthy"), 0.05):
        wait_until(lambda: fleet.get("healthy"))
        relay.latency = 0.2
        fleet.heartbeat("silent")
        wait_until(lambda: "silent" in alarms)
        relay.latency = 0
        fleet.flush()
        assert alarms == ["silent"]


def test_silent_keys_time_out_even_if_each_send_outlasts_the_timeout(connect, redis_url, stack):
    relay = stack.enter_context(Relay(redis_url))
    m, gone = connect(relay.url, 0.5, pauses="forgive"), []
    m.on_timeout(gone.append, group=None)
    relay.latency = 0.05
    with beating(lambda: m.insert_or_update_many(range(6 * BATCH)), 0.05):
        m.insert_or_update("silent")
        wait_until(lambda: TimeOut("silent") in gone)
        relay.latency = 0
        assert gone == [TimeOut("silent")]


def test_a_slow_link_is_not_taken_for_a_lost_feed(relay, stack):
    fleet, alarms = Watchdog(1000, feed_timeout=0.8, store=relay.url, name="fleet"), []
    stack.enter_context(fleet).on_alarm(lambda event: alarms.append(event.key), group="pager")
    with beating(lambda: fleet.heartbeat("healthy"), 0.05):
        wait_until(lambda: fleet.get("healthy"))
        relay.latency = 0.1
        fleet.expect("silent", timeout=1)
        wait_until(lambda: alarms)
        relay.latency = 0
        fleet.flush()
        assert alarms == ["silent"]


def test_a_batch_that_is_too_big_for_a_narrow_link_arrives_in_smaller_ones(connect, url, relay):
    near, far = connect(url), connect(relay.url)
    far.flush()
    relay.bytes_a_second = 700_000
    with relay.held():  # so that they gather
        for key in range(1000):
            far.insert_or_update(key, "x" * 2000)
    wait_until(lambda: len(near) == 1000)


def test_time_runs_again_after_an_outage_in_which_only_a_request_waited(connect, relay):
    m, gone = connect(relay.url, 0.5, pauses="forgive"), []
    m.on_timeout(gone.append, group=None)
    m["a"] = 1
    with relay.down(), pytest.raises(StoreUnavailable):
        m.update(b=1, c=2)
    eventually(m.flush)
    assert wait_until(lambda: gone) == [TimeOut("a", 1)]
