"""Scores ways to choose a timeout on recorded heartbeats, for the tests and the benchmarks.

All keys weigh alike. False alarms are the mean of each key's share of gaps that raise one, and the
delay is the geometric mean of each key's mean timeout. Times are seconds.
"""

import csv
import os
import random
from bisect import bisect_left, bisect_right
from collections import defaultdict
from itertools import accumulate, pairwise
from math import sqrt
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import NamedTuple

import pytest

from timeoutmap.testing import ManualClock
from timeoutmap.watchdog import Watchdog

SHIPS = {"New York": "ais_ny_harbor", "Virginia Beach": "ais_virginia_beach"}
DAY = 86_400

PHI_READINGS = [(window, floor) for window in (20, 100, 10**6) for floor in (0, 0.1, 0.25, 0.5)]
"""How many gaps phi accrual remembers, and its least deviation as a share of their mean."""


class Score(NamedTuple):
    false_alarms: float
    delay: float


class Fleet(NamedTuple):
    keys: list[list[float]]  # each key's gaps
    timeout: float
    warm_up: float = 0  # the gaps that begin in so much of a key's life teach, but aren't scored

    def first_scored(self, gaps):
        return bisect_left(list(accumulate(gaps, initial=0)), self.warm_up)


def ships(place):
    if not (folder := os.environ.get("TIMEOUTMAP_TRACES")):
        pytest.skip("TIMEOUTMAP_TRACES doesn't name a folder of heartbeat traces")
    times = defaultdict(list)
    with Path(folder, f"{SHIPS[place]}.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            times[row["key"]].append(int(row["seconds"]))
    return Fleet([gaps_between(each) for each in times.values() if len(each) > 1], 1800)


def radios(count=40, seed=1):
    """Make up devices with periods from 90 s to a day, under one timeout of two weeks.

    Half of the reports are lost, and three in ten of the others come again within seconds.
    Nothing is learnt in a tenth of the timeout, so the first two days would swamp the delay.
    """
    dice, keys, warm_up = random.Random(seed), [], 2 * DAY
    for number in range(count):
        period, times = 90 * (DAY / 90) ** (number / (count - 1)), []
        for report in range(int(warm_up / period) + 300):
            if dice.random() < 0.5:
                times.append(period * dice.gauss(report, 0.02))
                if dice.random() < 0.3:
                    times.append(times[-1] + dice.uniform(1, 5))
        keys.append(gaps_between(sorted(times)))
    return Fleet(keys, 14 * DAY, warm_up)


def gaps_between(times):
    return [later - earlier for earlier, later in pairwise(times)]


def replay(gaps, timeout):
    """Feed one key to a real watchdog. For each gap, return its alarms and its timeout."""
    clock, raised, alarms, timeouts = ManualClock(), [], [], []
    with Watchdog(timeout, learn=True, clock=clock) as watchdog:
        watchdog.on_alarm(raised.append)
        for gap in gaps:
            watchdog.heartbeat("key")
            timeouts.append(watchdog.get("key").timeout)
            clock.advance(gap)
            alarms.append(len(raised))
            raised.clear()
    return alarms, timeouts


def learnt(fleet):
    shares, delays = [], []
    for gaps in fleet.keys:
        (alarms, timeouts), first = replay(gaps, fleet.timeout), fleet.first_scored(gaps)
        shares.append(fmean(alarms[first:]))
        delays.append(fmean(timeouts[first:]))
    return Score(fmean(shares), geometric_mean(delays))


def fixed(fleet, timeouts):
    """Return the score of each of some timeouts."""
    keys = [sorted(gaps[fleet.first_scored(gaps) :]) for gaps in fleet.keys]
    return [
        Score(fmean(1 - bisect_left(gaps, timeout) / len(gaps) for gaps in keys), timeout)
        for timeout in timeouts
    ]


class Phi:
    """Phi accrual, whose timeout is the mean gap plus z deviations.

    It has the watchdog's advantages: the same cap, the same wait before it trusts what it has
    learnt, and no lesson from an outage.
    """

    def __init__(self, fleet, window, floor):
        self._keys = [_PhiKey(fleet, gaps, window, floor) for gaps in fleet.keys]

    def score(self, z):
        shares, delays = zip(*(key.score(z) for key in self._keys), strict=True)
        return Score(fmean(shares), geometric_mean(delays))

    def at_delay(self, delay):
        """Return the score of the least z that waits at least so long."""
        low, high = 0.0, 1e4
        for _ in range(30):
            middle = (low + high) / 2
            low, high = (middle, high) if self.score(middle).delay < delay else (low, middle)
        return self.score(high)


class _PhiKey:
    """Sorts a key's gaps by the z that each needs, so that trying a z takes only two bisections."""

    def __init__(self, fleet, gaps, window, floor):
        timeout, first = fleet.timeout, fleet.first_scored(gaps)
        self._timeout, self._count = timeout, len(gaps) - first
        self._outages = sum(gap >= timeout for gap in gaps[first:])
        sums, squares, needed, estimates = [0], [0], [], []
        for number, gap in enumerate(gaps):
            if number >= first and len(sums) > 4 and sums[-1] * 10 >= timeout:
                count = min(len(sums) - 1, window)
                mean = (sums[-1] - sums[-1 - count]) / count
                variance = (squares[-1] - squares[-1 - count]) / count - mean * mean
                deviation = max(sqrt(max(variance, 0)), floor * mean, 1e-9)
                estimates.append(((timeout - mean) / deviation, mean, deviation))
                if gap < timeout:
                    needed.append((gap - mean) / deviation)
            if gap < timeout:
                sums.append(sums[-1] + gap)
                squares.append(squares[-1] + gap * gap)
        estimates.sort(reverse=True)  # by the z at which each reaches the cap
        self._caps = [-z for z, _, _ in estimates]
        self._means = [0, *accumulate(mean for _, mean, _ in estimates)]
        self._deviations = [0, *accumulate(deviation for _, _, deviation in estimates)]
        self._needed = sorted(-z for z in needed)

    def score(self, z):
        alarms, uncapped = bisect_right(self._needed, -z), bisect_right(self._caps, -z)
        waited = self._means[uncapped] + z * self._deviations[uncapped]
        waited += (self._count - uncapped) * self._timeout
        return (alarms + self._outages) / self._count, waited / self._count


def best_phi(fleet, delay):
    """Return the score, at some delay, of whichever reading of phi does best on this fleet."""
    return min(Phi(fleet, *reading).at_delay(delay) for reading in PHI_READINGS)
