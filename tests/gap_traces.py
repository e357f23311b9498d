"""Scores ways to choose a timeout on recorded heartbeats, for the tests and the benchmarks.

All keys weigh alike. False alarms are the mean of each key's share of gaps that raise one, and the
delay is the geometric mean of each key's mean timeout. Times are seconds.
"""

import csv
import os
import random
from bisect import bisect_right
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
SHIP_TIMEOUT = 1800
DAY = 86_400
RADIO_TIMEOUT = 14 * DAY

PHI_READINGS = [(window, floor) for window in (20, 100, 10**6) for floor in (0, 0.1, 0.25, 0.5)]
"""How many gaps phi accrual remembers, and its least deviation as a share of their mean."""


class Score(NamedTuple):
    false_alarms: float
    delay: float


def ships(place):
    """Return each ship's gaps."""
    if not (folder := os.environ.get("TIMEOUTMAP_TRACES")):
        pytest.skip("TIMEOUTMAP_TRACES doesn't name a folder of heartbeat traces")
    times = defaultdict(list)
    with Path(folder, f"{SHIPS[place]}.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            times[row["key"]].append(int(row["seconds"]))
    return [gaps_between(each) for each in times.values() if len(each) > 1]


def radios(count=40):
    """Make up devices with periods from 90 s to a day, and return each one's gaps.

    Half of the reports are lost, and three in ten of the others come again within seconds.
    """
    dice, fleet = random.Random(1), []
    for number in range(count):
        period, times = 90 * (DAY / 90) ** (number / (count - 1)), []
        for report in range(300):
            if dice.random() < 0.5:
                times.append(period * dice.gauss(report, 0.02))
                if dice.random() < 0.3:
                    times.append(times[-1] + dice.uniform(1, 5))
        fleet.append(gaps_between(sorted(times)))
    return fleet


def gaps_between(times):
    return [later - earlier for earlier, later in pairwise(times)]


def replay(gaps, timeout):
    """Feed one key to a real watchdog. Return its alarms, and the timeout during each gap."""
    clock, alarms, timeouts = ManualClock(), [], []
    with Watchdog(timeout, learn=True, clock=clock) as watchdog:
        watchdog.on_alarm(alarms.append)
        for gap in gaps:
            watchdog.heartbeat("key")
            timeouts.append(watchdog.get("key").timeout)
            clock.advance(gap)
    return len(alarms), timeouts


def learnt(fleet, timeout):
    runs = [replay(gaps, timeout) for gaps in fleet]
    return Score(
        fmean(alarms / len(timeouts) for alarms, timeouts in runs),
        geometric_mean(fmean(timeouts) for _, timeouts in runs),
    )


def fixed(fleet, timeout):
    return Score(fmean(sum(gap >= timeout for gap in gaps) / len(gaps) for gaps in fleet), timeout)


class Phi:
    """Phi accrual, whose timeout is the mean gap plus z deviations.

    It has the watchdog's advantages: the same cap, the same wait before it trusts what it has
    learnt, and no lesson from an outage.
    """

    def __init__(self, fleet, timeout, window, floor):
        self._keys = [_PhiKey(gaps, timeout, window, floor) for gaps in fleet]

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

    def __init__(self, gaps, timeout, window, floor):
        self._timeout, self._count, self._outages = timeout, len(gaps), 0
        sums, squares, needed, estimates = [0], [0], [], []
        for gap in gaps:
            if len(sums) > 4 and sums[-1] * 10 >= timeout:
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
            else:
                self._outages += 1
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


def best_phi(fleet, timeout, delay):
    """Return the score, at some delay, of whichever reading of phi does best on this fleet."""
    return min(Phi(fleet, timeout, *reading).at_delay(delay) for reading in PHI_READINGS)
