"""What a watchdog learns from a key's gaps."""

import random
import struct
from itertools import accumulate, pairwise
from operator import add
from statistics import fmean, median

import gap_traces
import pytest
from gap_traces import DAY, SHIPS, replay

from timeoutmap._stores.protocols import Row, StoreTime
from timeoutmap.watchdog import Health, Watchdog
from timeoutmap.watchdog._learning import Gaps
from timeoutmap.watchdog._state import Watch
from timeoutmap.watchdog._stored.layout import StoreTimes, add_part, encode_part

TIMEOUT, HOUR, SECOND_NS = 1800, 3600, 10**9


def alarms(gaps, timeout=TIMEOUT):
    return sum(replay(gaps, timeout)[0])


def timeout_after(gaps, timeout=TIMEOUT):
    return replay([*gaps, 0], timeout)[1][-1]


def test_it_takes_five_heartbeats():
    assert timeout_after([100] * 3) == TIMEOUT
    assert timeout_after([100] * 4) < TIMEOUT


def test_it_takes_a_tenth_of_the_timeout():
    assert timeout_after([10] * 17) == TIMEOUT
    assert timeout_after([10] * 18) < TIMEOUT


@pytest.mark.parametrize("period", [1, 60, 180])
def test_a_regular_key_may_miss_two_reports_but_not_three(period):
    assert 3 * period < timeout_after([period] * 200) < 4 * period


def test_a_short_history_gets_a_wider_margin():
    assert 10 * 60 > timeout_after([60] * 4) > timeout_after([60] * 20) > timeout_after([60] * 99)


def test_a_learnt_timeout_is_never_above_the_watchdogs():
    assert timeout_after([1700] * 20) == TIMEOUT


@pytest.mark.parametrize("gap", [0, TIMEOUT, 10 * TIMEOUT])
def test_an_outage_or_an_exact_duplicate_teaches_nothing(gap):
    assert timeout_after([*[60] * 10, gap]) == timeout_after([60] * 10)


@pytest.mark.parametrize("share", [0.001, 0.02, 0.1, 0.2, 0.3, 0.5])
@pytest.mark.parametrize("before", [4, 50])
@pytest.mark.parametrize("period", [2, 10, 60, 600])
def test_a_burst_causes_no_alarm_afterwards(period, before, share):
    assert alarms([period] * before + [period * share] * 60 + [period] * 20) == 0


@pytest.mark.parametrize("quick", [0.01, 1, 3])
@pytest.mark.parametrize("period", [5, 60, 600, 1700])
def test_a_burst_that_comes_first_causes_no_alarm(period, quick):
    assert alarms([quick] * 48 + [period] * 50) == 0


def test_a_first_burst_that_lasts_a_tenth_of_the_timeout_passes_for_a_period():
    assert alarms([5] * 48 + [600] * 20) == 2


@pytest.mark.parametrize(
    ("old", "new", "cost"), [(10, 60, 1), (60, 300, 1), (60, 900, 1), (60, 1500, 2), (1, 300, 2)]
)
def test_a_longer_period_is_learnt_at_the_cost_of_two_alarms_at_most(old, new, cost):
    assert alarms([old] * 300 + [new] * 30) == cost


def jittered(gaps):
    dice = random.Random(1)
    return [gap * dice.uniform(0.98, 1.02) for gap in gaps]


def day_and_night(night_period):
    return [60] * 16 * 60 + [night_period] * (8 * HOUR // night_period)


@pytest.mark.parametrize("night_period", [200, 300, 900, 1200, HOUR, 8 * HOUR])
def test_slower_nights_cost_two_alarms_at_most(night_period):
    assert alarms(jittered(day_and_night(night_period) * 14), DAY) <= 2


WEEK = [600] * 6 * (4 * 24 + 8) + [64 * HOUR]


def test_silent_weekends_cost_two_alarms():
    raised, timeouts = replay(jittered(WEEK * 8), 7 * DAY)
    assert sum(raised) == 2
    assert timeouts[-1] < 72 * HOUR


def test_a_gap_that_comes_each_hour_costs_two_alarms():
    assert alarms(jittered(([10] * 350 + [100]) * 24)) == 2


def test_an_outage_doesnt_keep_the_nights_from_being_learnt():
    assert alarms([60] * 300 + [6 * HOUR] + day_and_night(300) * 20, DAY) <= 1 + 2


def test_a_long_gap_that_stops_coming_is_forgotten():
    assert timeout_after(WEEK * 3 + [600] * 6 * 24 * 19, 7 * DAY) < 4 * 600


@pytest.mark.parametrize("before", [10, 200, 2000])
def test_an_outage_is_forgotten(before):
    assert timeout_after([60] * before + [6 * HOUR] + [60] * 360, DAY) < 5 * 60


def test_two_outages_in_a_day_are_forgotten_within_days():
    gaps = ([60] * 360 + [6 * HOUR]) * 2
    assert timeout_after(gaps + [60] * 60 * 24 * 3, DAY) < 5 * 60


def test_a_period_that_creeps_up_causes_no_alarm():
    assert alarms([10] * 50 + [10 * 1.3**step for step in range(19)]) == 0


def test_a_shorter_period_is_learnt_too():
    assert timeout_after([300] * 50 + [30] * 400) < 4 * 30


def test_a_heartbeat_never_brings_a_learnt_deadline_nearer():
    gaps = [60] * 5 + [900] + [1] * 50 + [20] * 50
    timeouts = replay(gaps, TIMEOUT)[1]
    deadlines = list(map(add, accumulate(gaps, initial=0), timeouts))[4:]
    assert all(later > earlier - 1e-6 for earlier, later in pairwise(deadlines))


@pytest.mark.parametrize("gaps", [[50] * 4, [300] * 5 + [10] * 300], ids=["first", "shrunk"])
def test_a_learnt_timeout_ends_on_time(manual_clock, gaps):
    with Watchdog(TIMEOUT, learn=True, clock=manual_clock) as watchdog:
        watchdog.on_alarm((raised := []).append)
        for gap in 0, *gaps:
            manual_clock.advance(gap)
            watchdog.heartbeat("pump")
        manual_clock.advance(watchdog.get("pump").timeout - 0.001)
        assert not raised
        manual_clock.advance(0.002)
        assert len(raised) == 1
        assert watchdog.get("pump").health is Health.DOWN


def gaps_in(value):
    watch = Watch(0, 0, 0)
    add_part(watch, Row("", 0, 0, value), StoreTimes(StoreTime(0, 0, 0, ())))
    return watch.gaps


def test_what_was_learnt_is_stored_whole():
    kept, stored = Gaps(), Gaps()
    for gap in jittered(([60] * 50 + [900]) * 3):
        stored = gaps_in(encode_part(Watch(0, 0, 0, gaps=stored), 0, None).value)
        for each in kept, stored:
            each.learn(int(gap * SECOND_NS), TIMEOUT * SECOND_NS)
    assert stored == kept
    assert stored.floor > 900 * SECOND_NS


@pytest.mark.parametrize("first_gap", [60, 6 * HOUR])
def test_what_format_2_has_learnt_carries_over(first_gap):
    minute = 60 * SECOND_NS
    old = struct.pack("<Bddddq", 4, 500 * minute, minute, minute, 2 * minute, 200 * SECOND_NS)
    gaps = gaps_in(f"0,0,,{old.hex()}")
    assert gaps.learnt == 200 * SECOND_NS
    for gap in first_gap, *[60] * 60:
        gaps.learn(gap * SECOND_NS, DAY * SECOND_NS)
    assert 3 * minute < gaps.learnt < 4 * minute


def test_radios_that_lose_half_of_their_reports():
    fleet = gap_traces.radios()
    ours = gap_traces.learnt(fleet)
    assert ours.false_alarms < 0.01
    assert ours.false_alarms < gap_traces.fixed(fleet, [ours.delay])[0].false_alarms / 10
    phi = gap_traces.Phi(fleet, 100, 0).at_delay(ours.delay)
    assert ours.false_alarms <= 1.3 * phi.false_alarms


@pytest.mark.parametrize("number", range(4))
def test_a_lossy_radio_of_any_period_is_missed_within_a_few_mean_gaps(number):
    gaps = gap_traces.radios(4).keys[number]
    raised, timeouts = replay(gaps, 40 * fmean(gaps))
    assert fmean(raised) < 0.02
    assert median(timeouts) < 8 * fmean(gaps)


@pytest.mark.parametrize("place", SHIPS)
def test_ships(place):
    fleet = gap_traces.ships(place)
    ours = gap_traces.learnt(fleet)
    assert ours.false_alarms < 0.01
    assert ours.delay < fleet.timeout / 2
    assert ours.false_alarms <= gap_traces.fixed(fleet, [ours.delay])[0].false_alarms / 2
    assert ours.false_alarms <= gap_traces.best_phi(fleet, ours.delay).false_alarms
