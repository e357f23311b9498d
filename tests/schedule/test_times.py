"""Schedules as values: their times, their words, and what they refuse.

The vectors of cron agree between several libraries, or follow Debian's cron(8). Those of
intervals come from the Rust crate clokwerk 0.4, corrected where it loses a slot.
"""

import json
import operator
import random
from datetime import UTC, datetime, time, timedelta
from functools import reduce
from itertools import islice, takewhile
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import START, at

from timeoutmap import TimeoutMapError
from timeoutmap.schedule import Schedule, Scheduler, cron, every, once
from timeoutmap.schedule._schedule import timetable_of
from timeoutmap.schedule._timetable import Timetable
from timeoutmap.testing import ManualClock

BERLIN = ZoneInfo("Europe/Berlin")
MINUTE = timedelta(minutes=1)


def vectors(name):
    path = Path(__file__).with_name("vectors") / f"{name}.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()]


def times(schedule, after=START, count=3):
    stored = Schedule(Timetable.from_json(json.loads(json.dumps(timetable_of(schedule).to_json()))))
    assert (stored, hash(stored), str(stored)) == (schedule, hash(schedule), str(schedule))
    return [each.isoformat() for each in islice(stored.upcoming(after), count)]


def asked(row):
    return datetime.fromisoformat(row["after"]).astimezone(ZoneInfo(row["tz"]))


@pytest.mark.parametrize("row", vectors("cron"), ids=lambda row: row["tag"])
def test_cron_vectors(row):
    assert times(cron(row["cron"]), asked(row), len(row["next"])) == row["next"]


def build(row):
    parts = []
    for rule in row["rules"]:
        part = every(rule["every"]) if isinstance(rule["every"], str) else every(**rule["every"])
        part = part.at(rule["at"]) if "at" in rule else part
        parts.append(reduce(lambda part, units: part.plus(**units), rule.get("plus", ()), part))
    schedule = reduce(operator.or_, parts)
    schedule = schedule.repeating(**row["repeating"]) if "repeating" in row else schedule
    return schedule.limit(row["limit"]) if "limit" in row else schedule


@pytest.mark.parametrize("row", vectors("intervals"))
def test_interval_vectors(row):
    if row.get("refused"):
        with pytest.raises(ValueError):  # noqa: PT011
            build(row)
    elif "next" in row:
        assert times(build(row), asked(row), len(row["next"]) + ("limit" in row)) == row["next"]
    else:
        clock, totals = ManualClock(asked(row)), [0]
        jobs = Scheduler(tz=row["tz"], clock=clock)
        jobs.add("job", build(row), int)
        for poll in row["polls"]:
            clock.jump(datetime.fromisoformat(poll) - clock.now())
            totals.append(totals[-1] + jobs.run_pending())
        assert totals[1:] == row["runs"]


def by_the_minute(matches, fixed, zone, start, end):
    """Walk real minutes, as a cron daemon does."""
    latest = (start - timedelta(hours=3)).astimezone(zone).replace(tzinfo=None)
    for step in range(-179, (end - start) // MINUTE + 1):
        instant = start + step * MINUTE
        wall = instant.astimezone(zone).replace(tzinfo=None, fold=0)
        unseen = [latest + n * MINUTE for n in range(1, (wall - latest) // MINUTE + 1)]
        latest = max(latest, wall)
        if step > 0 and any(map(matches, unseen if fixed else [wall])):
            yield instant


def random_case(dice):
    if dice.random() < 0.5:
        minutes = dice.choice([{0}, {0, 30}, {15, 45, 59}, None])
        hours = dice.choice([{0}, {1, 2}, {2, 3}, {23, 0}, None])
        spell = [",".join(map(str, each)) if each else "*" for each in (minutes, hours)]
        return (
            cron(" ".join([*spell, "* * *"])),
            lambda w: w.minute in (minutes or [w.minute]) and w.hour in (hours or [w.hour]),
            bool(minutes and hours),
        )
    period = dice.choice([7, 20, 45, 60, 90, 120, 1440])
    plus = dice.randrange(min(period, 200))
    return (
        every(minutes=period).plus(minutes=plus),
        lambda w: (w.toordinal() * 1440 + w.hour * 60 + w.minute - plus) % period == 0,
        period > 60,
    )


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("Europe/Berlin", ["2026-03-29T01:00Z", "2026-10-25T01:00Z"]),
        ("America/New_York", ["2026-03-08T07:00Z", "2026-11-01T06:00Z"]),
        ("Australia/Lord_Howe", ["2026-04-04T15:00Z", "2026-10-03T15:30Z"]),
        ("America/Santiago", ["2026-04-05T03:00Z", "2026-09-06T04:00Z"]),
    ],
)
def test_random_cases_agree_with_a_model_across_clock_changes(name, changes):
    dice, zone = random.Random(name), ZoneInfo(name)
    for _ in range(150):
        schedule, matches, fixed = random_case(dice)
        start = datetime.fromisoformat(dice.choice(changes)) + dice.randrange(-150, 90) * MINUTE
        end = start + timedelta(hours=5)
        found = (each.astimezone(UTC) for each in schedule.upcoming(start.astimezone(zone)))
        expected = list(by_the_minute(matches, fixed, zone, start, end))
        assert list(takewhile(end.__ge__, found)) == expected, (schedule, start)


def test_the_second_pass_never_gives_an_earlier_time():
    asked = datetime(2026, 10, 25, 2, 40, fold=1, tzinfo=BERLIN)
    for schedule in cron("30 * * * *"), every(hours=1).plus(minutes=30):
        assert times(schedule, asked, 1) == ["2026-10-25T03:30:00+01:00"]


def test_starting_until_and_limit():
    assert times(every(7).starting(300).until(at(307))) == [at(n).isoformat() for n in (300, 307)]
    assert times(every(7).starting(at(-1)).limit(1)) == [at(6).isoformat()]
    assert times(cron("@hourly").starting(at(7200)), count=1) == [at(7200).isoformat()]
    assert times(once(5) | once(at(-5)) | once(at(9))) == [at(5).isoformat(), at(9).isoformat()]
    assert times(every(weeks=1), datetime(9999, 12, 30, tzinfo=BERLIN)) == []


def test_starting_counts_whole_days_by_the_wall_clock_and_the_rest_by_elapsed_time():
    start = datetime(2026, 3, 28, 9, tzinfo=BERLIN)
    assert times(every(days=1).starting(start), start, 1) == ["2026-03-29T09:00:00+02:00"]
    assert times(every(hours=23).starting(start), start, 1) == ["2026-03-29T09:00:00+02:00"]
    assert times(every(days=2).at("8 am").starting(start), start, 2) == [
        "2026-03-29T08:00:00+02:00",
        "2026-03-31T08:00:00+02:00",
    ]


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        (every("Tuesday").at("3PM"), every("tue").at(time(15))),
        (every(" mon-fri ").at(" 3:05 P.M. "), every("Weekdays").at("15:05")),
        (every("Fri - Mon"), every("sat, sundays,mon,fri")),
        (cron("\t0  2\t* * monday, Fri\r\n"), cron("0 2 * * 1,5")),
        (cron("0 0 ? january FRIL"), cron("0 0 * 1 5L")),
        (cron(" @Daily "), cron("0 0 * * *")),
        (cron("@EVERY 1h 30m"), every(minutes=90)),
        (cron("@every 300"), every(timedelta(minutes=5))),
        (every(hours=1, minutes=0).in_zone(" europe/berlin"), every(3600).in_zone(BERLIN)),
    ],
)
def test_spelling_does_not_matter(typed, clean):
    assert typed == clean


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: cron("61 * * * *"), "minute '61'"),
        (lambda: cron("* * * *"), "five fields"),
        (lambda: cron("0 0 30 2 *"), "day-of-month '30'"),
        (lambda: cron("0 0 */31 2 MON#5"), "ever matches"),
        (lambda: cron("0 0 12 ? * 2"), "use a name"),
        (lambda: cron("@every soon"), "'soon'"),
        (lambda: every("funday"), "'funday'"),
        (lambda: every(months=1), "months"),
        (lambda: every(minutes=-1), "minutes"),
        (lambda: every(days=1).at("3"), "'3'"),
        (lambda: every(days=1).at("25:00"), "'25:00'"),
        (lambda: every("mon-fri").plus(days=1), "reaches"),
        (lambda: every(60).repeating(seconds=30, extra=2), "reach"),
        (lambda: cron("0,10 * * * *").repeating(minutes=5, extra=2), "reach"),
        (lambda: every(1).in_zone("Mars/Olympus"), "Mars/Olympus"),
        (lambda: every(1).starting("tomorrow"), "aware datetime, not 'tomorrow'"),
        (lambda: every(1).limit(1) | every(2), "limit"),
        (lambda: once(datetime(2026, 1, 1)), "time zone"),  # noqa: DTZ001
        (lambda: every(1).upcoming(datetime(2026, 1, 1)), "after"),  # noqa: DTZ001
    ],
)
def test_a_mistake_is_named(make, named):
    with pytest.raises(TimeoutMapError, match=named):
        make()


PIECES = [*"0123456789*/,-#?LW:@. ", " ", " * ", "MON", "feb", "pm", "@every ", "٣", "\0"]


@settings(max_examples=500)
@given(st.lists(st.lists(st.sampled_from(PIECES), min_size=1, max_size=3).map("".join), max_size=6))
def test_random_text_gives_a_schedule_or_our_error(words):
    for parse in cron, every, every(days=1).at, lambda text: cron(f"{text} * * *"):
        try:
            schedule = parse(" ".join(words))
        except TimeoutMapError:
            continue
        assert times(schedule, count=1)


def test_words():
    schedule = every("mon-fri").at("7:40").repeating(minutes=10, extra=5) | cron("0 2 1 * *")
    assert str(schedule.limit(3)) == (
        "every weekday at 07:40, then 5 more, 10 minutes apart; "
        "and at 02:00 on the first day of every month, 3 times at most"
    )
    assert (
        str(every(hours=1).plus(90).in_zone("UTC")) == "every hour, plus 1 minute 30 seconds (UTC)"
    )
    assert str(once(START)) == "once, at 2026-03-01 12:00:00 UTC"
    assert "11th, the 22nd, and the 31st" in str(cron("0 0 11,22,31 * *"))


def test_a_schedule_ends_with_the_calendar():
    times = list(every(weeks=5000).upcoming(datetime(2025, 1, 1, tzinfo=UTC)))
    assert 9900 < times[-1].year <= 9999
