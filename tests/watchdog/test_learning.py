"""What a watchdog learns from a key's gaps."""

import json
from dataclasses import astuple
from itertools import accumulate, pairwise
from operator import add
from statistics import fmean, median

import gap_traces
import pytest
from gap_traces import SHIPS, replay

from timeoutmap.watchdog import Health, Watchdog
from timeoutmap.watchdog._learning import Gaps

TIMEOUT = 1800


def alarms(gaps, timeout=TIMEOUT):
    return sum(replay(gaps, timeout)[0])


def timeout_after(gaps):
    return replay([*gaps, 0], TIMEOUT)[1][-1]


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
    assert alarms([5] * 48 + [600] * 20) == 1


@pytest.mark.parametrize(("old", "new"), [(1, 300), (10, 60), (60, 300), (60, 1500)])
def test_a_longer_period_is_learnt_at_the_cost_of_one_alarm(old, new):
    assert alarms([old] * 300 + [new] * 30) == 1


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


def test_what_was_learnt_survives_json():
    kept, stored = Gaps(), Gaps()
    for gap in range(10**11, 10**12, 10**10 + 1):
        stored = Gaps(*json.loads(json.dumps(astuple(stored))))
        for each in kept, stored:
            each.learn(gap, TIMEOUT * 10**9)
    assert stored == kept
    assert type(stored.learnt) is int


def test_radios_that_lose_half_of_their_reports():
    fleet = gap_traces.radios()
    ours = gap_traces.learnt(fleet)
    assert ours.false_alarms < 0.01
    assert ours.false_alarms < gap_traces.fixed(fleet, [ours.delay])[0].false_alarms / 10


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
