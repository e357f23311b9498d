"""Schedules as values: their times, their words, and what they refuse.

The vectors of cron agree between several libraries, or follow Debian's cron(8). Those of
intervals come from the Rust crate clokwerk 0.4, corrected where it loses a slot.
"""

import json
import operator
import os
import random
from datetime import UTC, datetime, time, timedelta, timezone, tzinfo
from functools import cache, reduce
from importlib.resources import files
from itertools import islice, takewhile
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
from cronsim import CronSim
from hypothesis import given, settings
from hypothesis import strategies as st
from support import START, at, run_python

from timeoutmap import TimeoutMapError
from timeoutmap._core.duration_text import parse_duration
from timeoutmap.schedule import Schedule, Scheduler, cron, every, once
from timeoutmap.schedule._calendar import timetable_of
from timeoutmap.schedule._calendar.timetable import Timetable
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


@cache
def minutes_around(change, zone):
    """Return each real minute, with its wall time and the wall times that are first seen at it."""
    minutes, latest = [], None
    for step in range(-6 * 60, 7 * 60):
        instant = change + step * MINUTE
        wall = instant.astimezone(zone).replace(tzinfo=None, fold=0)
        latest = latest or wall
        unseen = [latest + n * MINUTE for n in range(1, (wall - latest) // MINUTE + 1)]
        latest = max(latest, wall)
        minutes.append((instant, wall, unseen))
    return minutes


def by_the_minute(matches, fixed, minutes, start, end):
    """Walk real minutes, as a cron daemon does."""
    for instant, wall, unseen in minutes:
        if start < instant <= end and any(map(matches, unseen if fixed else [wall])):
            yield instant


class Foreign(tzinfo):
    """A zone of another library. As in dateutil, `fold` has no effect on a skipped time."""

    def __init__(self, zone):
        self.zone_info = zone

    def utcoffset(self, moment):
        naive = moment.replace(tzinfo=None)
        early, late = (self.zone_info.utcoffset(naive.replace(fold=fold)) for fold in (0, 1))
        return late if early < late or moment.fold else early

    def dst(self, moment):
        return None

    def fromutc(self, moment):
        return moment.replace(tzinfo=UTC).astimezone(self.zone_info).replace(tzinfo=self)


class Foldless(Foreign):
    """A zone from before PEP 495, which can't tell the two passes of an hour apart."""

    def fromutc(self, moment):
        return super().fromutc(moment).replace(fold=0)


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
@pytest.mark.parametrize("kind", [None, Foreign, Foldless])
def test_random_cases_agree_with_a_model_across_clock_changes(name, changes, kind):
    dice, zone = random.Random(name), ZoneInfo(name)
    for _ in range(40 if kind else 150):  # only the finding of offsets differs, and it is slow
        schedule, matches, fixed = random_case(dice)
        change = datetime.fromisoformat(dice.choice(changes))
        start = change + dice.randrange(-150, 90) * MINUTE
        end = start + timedelta(hours=5)
        after = start.astimezone(kind(zone) if kind else zone)
        start = after.astimezone(UTC)  # a foldless zone has moved it to the first pass
        found = (each.astimezone(UTC) for each in schedule.upcoming(after))
        expected = list(by_the_minute(matches, fixed, minutes_around(change, zone), start, end))
        assert list(takewhile(end.__ge__, found)) == expected, (schedule, start)


def test_a_zone_that_cannot_convert_is_refused():
    class Halfway(Foreign):
        fromutc = tzinfo.fromutc

    with pytest.raises(TimeoutMapError, match="use a ZoneInfo"):
        every(60).upcoming(datetime(2026, 1, 1, tzinfo=Halfway(BERLIN)))


def test_random_lines_agree_with_cronsims_own_walk():
    dice = random.Random(0)
    choices = [
        "0 * */20 5,59 59",
        "0 * */7 10-12 0,59",
        "0 * */5 9-17 23",
        "* * 1,15 L LW 29 31 */10",
        "* * 2 1,12 */5",
        "* * 1-5 0 7 5L 1#5 */2",
    ]
    for _ in range(400):
        line = " ".join(dice.choice(each.split()) for each in choices)
        after = START + timedelta(seconds=dice.uniform(0, 1e8))
        if " 31 2 " not in line and (expected := list(islice(CronSim(line, after), 5))):
            assert list(islice(cron(line).upcoming(after), 5)) == expected, (line, after)


@pytest.mark.parametrize(
    "line", ["0 0 0/1 * * ?", "0 0-23 * * *", "0 */1 * * *", "0 0-11,12-23 * * *", "0 5-4 * * *"]
)
def test_every_way_to_write_every_hour_follows_the_clock(line, sqlite_url):
    for start in datetime(2026, 3, 29, tzinfo=BERLIN), datetime(2026, 10, 25, tzinfo=BERLIN):
        assert times(cron(line), start, 5) == times(every(hours=1), start, 5)
    with Scheduler(store=sqlite_url) as jobs:
        jobs.add("needs no zone", cron(line), "task")


def test_each_at_adds_a_time():
    day = every("day")
    assert day.at("9:30").at("17:30") == day.at("9:30") | day.at("17:30")
    assert day.at("9:30").at("9:30 am") == day.at("9:30")
    mixed = (every("mon").at("9:00") | every("tue")).in_zone("UTC").limit(4).at("17:00").plus(60)
    assert [each[8:16] for each in times(mixed, count=9)] == [
        "02T09:01",
        "02T17:01",
        "03T17:01",
        "09T09:01",
    ]


@pytest.mark.parametrize(
    ("zone", "same"),
    [
        (ZoneInfo("UTC"), "UTC"),
        (ZoneInfo("Etc/UTC"), "UTC"),
        ("etc/utc", UTC),
        (timezone(timedelta(0), "Z"), "UTC"),
        (timezone(timedelta(hours=1), "CET"), timezone(timedelta(hours=1))),
        (ZoneInfo.no_cache("Europe/Berlin"), "Europe/Berlin"),
    ],
)
def test_a_zone_is_one_declaration_however_it_is_given(zone, same, sqlite_url):
    schedule = every(days=1).in_zone(zone)
    assert schedule == every(days=1).in_zone(same)
    assert times(schedule)
    clock = ManualClock(START)
    jobs = Scheduler(store=sqlite_url, clock=clock)
    jobs.add("job", schedule.limit(1), lambda n: None, params={"n": 1})
    clock.jump(86_400)
    assert jobs.run_pending() == 1
    assert jobs.add("job", schedule.limit(1), lambda n: None, params={"n": 2}).next_run is None
    jobs.close()


def test_a_zone_that_no_other_process_could_find_is_refused():
    with files("tzdata").joinpath("zoneinfo/Asia/Tokyo").open("rb") as file:
        zone = ZoneInfo.from_file(file, key="local")
    with pytest.raises(TimeoutMapError, match="unknown time zone 'local'"):
        every(days=1).in_zone(zone)


@pytest.mark.parametrize(
    ("setting", "offsets"),
    [
        ("UTC0", ["+00:00", "+00:00"]),
        (":JST-9", ["+09:00", "+09:00"]),
        ("<-0330>3:30", ["-03:30", "-03:30"]),
        ("CET-1CEST,M3.5.0,M10.5.0/3", ["+01:00", "+02:00"]),
        ("Nowhere", None),
        ("Europe", None),
    ],
)
def test_a_local_zone_that_is_spelt_out(setting, offsets):
    program = """
        from datetime import UTC, datetime
        from timeoutmap import InvalidValue
        from timeoutmap.schedule import Scheduler, every
        from timeoutmap.testing import ManualClock
        try:
            for month in 1, 7:
                jobs = Scheduler(clock=ManualClock(datetime(2026, month, 1, tzinfo=UTC)))
                print(jobs.add("job", every("day").at("9:00"), int).next_run.isoformat()[11:])
        except InvalidValue as error:
            print(error)
    """
    refusal = [f"the local time zone is unknown (TZ is {setting!r}); name a zone"]
    expected = [f"09:00:00{offset}" for offset in offsets] if offsets else refusal
    assert run_python(program, env={**os.environ, "TZ": setting}) == expected


@pytest.mark.parametrize("text", ["1M", "6 M", "1d1M", "1M2h"])
def test_a_capital_m_may_be_months(text):
    with pytest.raises(TimeoutMapError, match="minutes or months"):
        parse_duration("--every", text)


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
        (cron("@EVERY 1H30M"), cron("@every 89M60S")),
        (cron("@every 5MIN"), cron("@every 300000MS")),
        (cron("CRON_TZ=Europe/Berlin 0 9 * * 1-5"), cron("0 9 * * 1-5").in_zone(BERLIN)),
        (cron('tz = "europe/berlin"\r\n@daily'), cron("@daily").in_zone(BERLIN)),
        (cron("0 9 * * MON Europe/Berlin"), cron("0 9 * * 1").in_zone(BERLIN)),
        (cron("0 9 * * * TZ=Etc/GMT-3"), cron("0 9 * * * Etc/GMT-3")),
        (cron("TZ=UTC 0 9 * * * utc"), cron("0 9 * * *").in_zone(UTC)),
        (cron("@every 2 hours Japan"), every(hours=2).in_zone("Japan")),
        (cron("0 15 10 ? * MON-FRI *"), cron("0 15 10 * * 1-5")),
        (cron("0 15 10 * * ? * UTC"), cron("0 15 10 * * *").in_zone(UTC)),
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
        (lambda: cron("0 0 12 * * 2 *"), "use a name"),
        (lambda: cron("0 0 31 2,4 *"), "never run"),
        (lambda: cron("@never"), "never run"),
        (lambda: cron("0 0 0 1 1 ? 2099"), "year '2099'"),
        (lambda: cron("0 0 0 1 1 ? 2026-2030/2 UTC"), "year '2026-2030/2'"),
        (lambda: cron("0 12 * * ? *"), "leave the year out"),
        (lambda: cron("0 12 * * * 2030"), "leave the year out"),
        (lambda: cron("0 9 * * * Europe/Berln"), "unknown time zone 'Europe/Berln'"),
        (lambda: cron("CRON_TZ=Berlin 0 9 * * *"), "unknown time zone 'Berlin'"),
        (lambda: cron("0 9 * * * PST"), "'PST' .* nor a zone"),
        (lambda: cron("0 0 9 * * * PST"), "or in a zone"),
        (lambda: cron("TZ=UTC 0 9 * * * Japan"), "more than one zone"),
        (lambda: cron("TZ=UTC"), "five fields"),
        (lambda: cron("@every 1M"), "minutes or months"),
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
PIECES += ["TZ=", "UTC"]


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
