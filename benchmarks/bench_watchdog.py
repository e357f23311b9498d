"""`Watchdog`: what its learnt timeouts are worth, and what its calls cost."""

import time

import gap_traces
import pytest
import redis
import report
from bench_map import TTL, ignore, locked_cachetools, loop_of, names, shuffled
from bench_presence import record_in_turns
from matplotlib.figure import Figure as Canvas
from measuring import bytes_held
from report import US

from timeoutmap import TimeoutMap
from timeoutmap.testing import ManualClock
from timeoutmap.watchdog import Health, Watchdog

PEER = "a cachetools write"
OPTIONS = {
    "": {},
    " with `learn`": {"learn": True},
}


def bench_false_alarms(record, pytestconfig):
    fleets = {place: gap_traces.ships(place) for place in gap_traces.SHIPS}
    fleets["made-up radios"] = gap_traces.radios()
    canvas = Canvas(figsize=(10, 3.6), layout="constrained")
    for axes, (place, fleet) in zip(canvas.subplots(1, 3), fleets.items(), strict=True):
        ours = gap_traces.learnt(fleet)
        phis = {each: gap_traces.Phi(fleet, *each) for each in gap_traces.PHI_READINGS}
        scores = {reading: phi.at_delay(ours.delay) for reading, phi in phis.items()}
        best, plain = min(scores, key=scores.get), (100, 0)
        contenders = {
            US: ours,
            "fixed": gap_traces.fixed(fleet, [ours.delay])[0],
            "phi": scores[plain],
            "best phi": scores[best],
        }
        measure = f"False alarms, {place}, at a delay of {ours.delay:,.0f} s"
        for who, score in contenders.items():
            record(measure, who, score.false_alarms * 100, "%")

        longest = min(fleet.timeout, 3 * ours.delay)
        delays, zs = [longest * n / 200 for n in range(20, 201)], [1.04**n for n in range(300)]
        curves = {
            "fixed": gap_traces.fixed(fleet, delays),
            "phi": [phis[plain].score(z) for z in zs],
            "best phi": [phis[best].score(z) for z in zs],
        }
        draw(axes, f"{place[0].upper()}{place[1:]}", longest, ours, curves)
    canvas.axes[0].set_ylabel("gaps that raise an alarm, %")
    canvas.axes[0].legend(frameon=False)
    if not pytestconfig.option.keyword:
        canvas.savefig(report.DOCS / "images/false-alarms.png", dpi=90)


def draw(axes, title, longest, ours, curves):
    unit, seconds = ("hours", 3600) if longest > 7200 else ("seconds", 1)

    def points(scores):
        return [s.delay / seconds for s in scores], [s.false_alarms * 100 for s in scores]

    colours = "#8a939c", "#e0a458", "#3b6fb6"
    for (who, scores), colour in zip(curves.items(), colours, strict=True):
        axes.plot(*points(scores), color=colour, label=who)
    axes.plot(*points([ours]), "o", color="#0b7a5b", label=US, clip_on=False, zorder=3)
    axes.set_yscale("symlog", linthresh=0.1, linscale=0.5)  # so that zero has a place
    axes.set_yticks([0, 0.1, 1, 10], ["0", "0.1", "1", "10"])
    axes.set(xlim=(0, longest / seconds), ylim=(0, 50), xlabel=f"delay, {unit}")
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
    axes.spines[["top", "right"]].set_visible(False)


def warm_up(watchdog, keys):
    """Report each key for over a tenth of a 10 s timeout, so that a learner has learnt."""
    for _ in range(5):
        for key in keys:
            watchdog.heartbeat(key)
        watchdog.flush()
        time.sleep(0.26)


@pytest.mark.parametrize("variant", OPTIONS)
def bench_heartbeat(record, variant):
    keys, peer = names(1000), locked_cachetools()
    order = shuffled(keys, 20_000)
    with Watchdog(10, **OPTIONS[variant]) as watchdog:
        watchdog.on_alarm(ignore)
        warm_up(watchdog, keys)
        assert (watchdog.get(keys[0]).timeout < 10) == ("learn" in OPTIONS[variant])
        peer(keys)
        ours = loop_of("m.heartbeat(key)", watchdog)
        runs = {US: lambda: ours(order), PEER: lambda: peer(order)}
        record_in_turns(record, f"Heartbeat{variant}, 1k keys", runs, len(order), rounds=15)


def bench_heartbeat_on_redis(record, redis_url):
    """A round has one heartbeat for each key and a flush, so that none is merged."""
    keys = names(5000)
    with Watchdog(TTL, store=redis_url) as watchdog, redis.Redis.from_url(redis_url) as client:

        def ours():
            for key in keys:
                watchdog.heartbeat(key)
            watchdog.flush()

        def pipelined():
            pipeline = client.pipeline(transaction=False)
            for count, key in enumerate(keys, 1):
                pipeline.set(key, 1, px=TTL * 1000)
                if count % 500 == 0:
                    pipeline.execute()

        ours()
        assert len(watchdog.watched(Health.UP)) == len(keys)
        runs = {US: ours, "SET PX, pipelined": pipelined}
        record_in_turns(record, "Heartbeat on Redis, 5k keys", runs, len(keys), rounds=5)


def bench_mass_alarm(record):
    keys, measure, alarms = names(50_000), "50k keys go down, to the last callback, per key", []
    contenders = {
        US: (Watchdog, "on_alarm", "heartbeat"),
        "`TimeoutMap`": (TimeoutMap, "on_timeout", "insert_or_update"),
    }
    for who, (kind, listen, beat) in contenders.items():
        with kind(TTL, clock=(clock := ManualClock())) as m:
            getattr(m, listen)(alarms.append)
            loop_of(f"m.{beat}(key)", m)(keys)
            began = time.perf_counter()
            clock.advance(TTL)
            record(measure, who, (time.perf_counter() - began) / len(keys) * 1e9, "ns")
        assert len(alarms) == len(keys)
        alarms.clear()


@pytest.mark.parametrize("variant", ["", " with `learn`"])
def bench_memory(record, keep, variant):
    keys, measure = names(20_000), f"Memory per key{variant}, 20k keys"

    def ours():
        watchdog = keep(Watchdog(TTL, clock=(clock := ManualClock()), **OPTIONS[variant]))
        for _ in range(6):
            for key in keys:
                clock.jump(0.001)  # so that no two keys share their numbers
                watchdog.heartbeat(key)
        return watchdog

    def theirs():
        (beat := locked_cachetools())(keys)
        return beat

    record(measure, US, bytes_held(ours) / len(keys), "B")
    record(measure, "cachetools", bytes_held(theirs) / len(keys), "B")
