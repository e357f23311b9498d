"""`timeoutmap watchdog`: the keys that ought to be there, from a shell script."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import Any

import click

from .._display import exactly, last_line, relative
from .._stores.codec import encode_key
from ..schedule._calendar import timetable_of
from ..viewer import KeyInfo, OutageInfo
from ..watchdog import Watchdog
from ..watchdog._settings import IfNew, as_said
from ..watchdog._stored.finding import stored_options
from . import common
from .common import DurationType, json_option, name_option, pauses_option, store_option
from .keys import find_map, list_all, search_option
from .listen import listen

_HEALTHS = click.Choice(["down", "late", "new", "up"], case_sensitive=False)

_keys_argument = click.argument("given", metavar="KEY...", nargs=-1, required=True)


class _DurationOrOff(DurationType):
    """`off` and zero mean the same, which is none at all."""

    def convert(self, value: Any, param: Any, ctx: Any) -> timedelta:
        if re.fullmatch(r"off|0+\s*[a-z]*", value.strip().lower()):
            return timedelta(0)
        return super().convert(value, param, ctx)


def open_watchdog(name: str, create_with: timedelta | None = None, **options: Any) -> Watchdog[Any]:
    """Join the watchdog of that name. If there is none, `create_with` is a new one's timeout."""
    if create_with is not None:
        # No process need be running when commands look after it, so its time mustn't stop.
        options = {"timeout": IfNew(create_with), "pauses": IfNew("count"), **options}
    return Watchdog(store=common.store_url(), name=name, **options)


@contextmanager
def _writing(
    name: str,
    given: tuple[str, ...],
    must_exist: bool = False,
    create_with: timedelta | None = None,
) -> Iterator[tuple[Watchdog[Any], list[Any]]]:
    """Yield the watchdog and the keys that are meant. The block ends once the store has it all."""
    common.refuse_blank(given)
    for text in given:
        encode_key(text)  # so that a key that is too long changes and creates nothing
    with open_watchdog(name, create_with) as dog:
        keys = [_key_meant(dog, text) for text in given]
        if must_exist and (absent := [key for key in keys if dog.get(key) is None]):
            raise common.no_such_keys(name, absent)
        yield dog, keys
        dog.flush()  # `close` alone would only log a failure


def _key_meant(dog: Watchdog[Any], text: str) -> object:
    """Return the key that an argument names. A number means the integer if only that is watched."""
    readings = common.readings(text)
    if len(readings) == 1:  # there is no need to ask the store
        return text
    return next((key for key in readings if dog.get(key) is not None), text)


@click.group(commands=[listen])
@store_option
def watchdog() -> None:
    """Expect keys, report for them, and list what is down. `watch` follows the alarms.

    \b
    Example:
      timeoutmap watchdog list --name jobs --store sqlite:///app.db
    """


@watchdog.command("set")
@click.option("--timeout", type=DurationType(), help="The silence after which a key is down.")
@click.option("--late-after", type=_DurationOrOff(), help="The silence after which it is late.")
@click.option("--remind-every", type=_DurationOrOff(), help="How often an alarm is repeated.")
@click.option("--feed-timeout", type=_DurationOrOff(), help="The silence of all keys at once.")
@click.option("--learn/--no-learn", default=None, help="Learn each key's timeout from its gaps.")
@pauses_option("Whether the time in which no process has it open counts as silence.")
@store_option
@name_option
def set_options(name: str, **given: Any) -> None:
    """Change the options that are given, and print them all. `off` turns one off.

    If there is no such watchdog, --timeout creates one that counts pauses.

    \b
    Example:
      timeoutmap watchdog set --remind-every 4h --feed-timeout off --name fleet
    """
    if options := {option: value or None for option, value in given.items() if value is not None}:
        with open_watchdog(name, given["timeout"], **options) as dog:
            dog.flush()
    for option, value in stored_options(common.store_url(), name)._asdict().items():
        click.echo(f"{option.replace('_', '-')}: {as_said(value)}")


@watchdog.command()
@click.argument("given", metavar="[KEY]...", nargs=-1)
@click.option(
    "--timeout",
    type=DurationType(),
    required=True,
    help="The silence after which a key is down; with --cron, the grace after a slot.",
)
@click.option("--late-after", type=DurationType(), help="The shorter silence that makes it late.")
@click.option(
    "--max-duration",
    type=DurationType(),
    help="How long a run may take after its start.  [default: the timeout]",
)
@click.option("--cron", metavar="EXPR", help="When it reports, such as '0 2 * * *' or @daily.")
@click.option("--tz", metavar="ZONE", help="The zone of --cron, such as Europe/Berlin.")
@store_option
@name_option
def expect(
    given: tuple[str, ...],
    timeout: timedelta,
    late_after: timedelta | None,
    max_duration: timedelta | None,
    cron: str | None,
    tz: str | None,
    name: str,
) -> int:
    """Watch each KEY, or each line of standard input, so that an alarm comes if it never reports.

    For a key that is watched, this replaces its settings. If there is no such watchdog, this
    creates one that counts pauses, with --timeout as its default.

    \b
    Example:
      timeoutmap watchdog expect backup --cron '0 2 * * *' --tz UTC --timeout 1h --name jobs
    """
    # Mistakes are found here, before anything is created.
    if late_after and late_after >= timeout:
        raise click.UsageError("--late-after must be less than --timeout")
    plan = None if cron is None else common.cron_schedule(cron)
    if tz is not None:
        if plan is None:
            raise click.UsageError("--tz needs --cron")
        plan = plan.in_zone(tz)
    if plan is not None and timetable_of(plan).needs_zone:
        raise click.UsageError(
            "--cron needs a zone, since hosts may differ: pass --tz, such as UTC"
        )
    given, refused = (given, 0) if given else _keys_from_input()
    with _writing(name, given, create_with=timeout) as (dog, keys):
        for key in keys:
            dog.expect(
                key,
                timeout=timeout,
                late_after=late_after,
                schedule=plan,
                max_duration=max_duration,
            )
    return 1 if refused else 0


def _keys_from_input() -> tuple[tuple[str, ...], int]:
    """Return the keys, and how many lines were skipped."""
    keys = []

    def take(key: str) -> None:
        encode_key(key)  # one that is too long is skipped, like any other bad line
        keys.append(key)

    refused = common.feed_lines(take).refused
    if not keys:  # whatever should have listed them has failed, and nothing would be watched
        raise click.UsageError("no keys: name them, or give one on each line of standard input")
    return tuple(keys), refused


@watchdog.command()
@click.argument("given", metavar="KEY")
@store_option
@name_option
def start(given: str, name: str) -> None:
    """Report that a run of KEY has begun. It then has its --max-duration to `beat` or `fail`.

    \b
    Example:
      timeoutmap watchdog start backup --name jobs
    """
    with _writing(name, (given,), must_exist=True) as (dog, [key]):
        dog.start(key)


@watchdog.command()
@_keys_argument
@store_option
@name_option
def beat(given: tuple[str, ...], name: str) -> None:
    """Send a heartbeat for each KEY. One that is unknown is watched from now on.

    \b
    Example:
      backup.sh && timeoutmap watchdog beat backup --name jobs
    """
    with _writing(name, given) as (dog, keys):
        for key in keys:
            dog.heartbeat(key)


@watchdog.command()
@click.argument("given", metavar="KEY")
@click.option("--reason", metavar="TEXT", required=True, help="What the alarm is to say.")
@store_option
@name_option
def fail(given: str, reason: str, name: str) -> None:
    """Report that KEY is down, without waiting for its timeout.

    \b
    Example:
      backup.sh || timeoutmap watchdog fail backup --reason "status $?" --name jobs
    """
    with _writing(name, (given,)) as (dog, [key]):
        dog.fail(key, reason)


@watchdog.command()
@click.argument("given", metavar="[KEY]...", nargs=-1)
@click.option("--all", "is_all", is_flag=True, help="Every key, present and future, and the feed.")
@click.option(
    "--for", "duration", type=_DurationOrOff(), required=True, help="Such as 1h; 0 ends a snooze."
)
@store_option
@name_option
def snooze(given: tuple[str, ...], is_all: bool, duration: timedelta, name: str) -> None:
    """Hold back the alarms for each KEY. One that is still due at the end comes then.

    \b
    Example:
      timeoutmap watchdog snooze pump --for 2h --name fleet
    """
    if bool(given) == is_all:
        raise click.UsageError("either name the keys to snooze, or pass --all")
    with _writing(name, given, must_exist=True) as (dog, keys):
        if is_all:
            dog.snooze_all(duration)
        for key in keys:
            dog.snooze(key, duration)


@watchdog.command()
@_keys_argument
@store_option
@name_option
def forget(given: tuple[str, ...], name: str) -> None:
    """Stop watching each KEY. If one isn't watched, none is forgotten.

    \b
    Example:
      timeoutmap watchdog forget pump --name fleet
    """
    with _writing(name, given, must_exist=True) as (dog, keys):
        for key in keys:
            dog.forget(key)


@watchdog.command("list")
@click.option("--health", type=_HEALTHS, help="List only these.")
@search_option
@store_option
@name_option
@json_option
def list_watched(health: str | None, search: str, name: str, in_json: bool) -> None:
    """List the watched keys and their health as of now. This only looks, and raises no alarm.

    \b
    Example:
      timeoutmap watchdog list --name fleet --health down
    """
    stored_options(common.store_url(), name)  # this refuses a name that isn't a watchdog's
    found = list_all(name, search, health)
    if in_json:
        times = "since", "last_seen", "timeout", "deadline", "snoozed_until", "started"
        fields = *times, "reason", "schedule"
        common.print_json(
            [{"key": k.key, "health": k.status} | common.pick(k, fields) for k in found]
        )
    else:
        headings = ["Key", "Health", "Last seen", "Timeout", "Deadline", "Snooze ends", "Reason"]
        common.print_rows(headings, map(_row, found), header=True)
        info = find_map(name, may_be_new=False) if sys.stdout.isatty() else None
        if info and info.feed_lost_since:
            common.complain("the feed is lost: no key is heard, even one that is listed as up")


def _row(each: KeyInfo) -> list[object]:
    return [
        each.key,
        each.status,
        relative(each.last_seen),
        exactly(each.timeout or 0),
        relative(each.deadline),
        relative(each.snoozed_until),
        last_line(each.reason) if sys.stdout.isatty() else each.reason or "",
    ]


@watchdog.command()
@click.argument("given", metavar="KEY")
@store_option
@name_option
@json_option
def history(given: str, name: str, in_json: bool) -> None:
    """List the outages of KEY, newest first, as far back as the log goes. This only looks.

    \b
    Example:
      timeoutmap watchdog history pump --name fleet
    """
    stored_options(common.store_url(), name)  # this refuses a name that isn't a watchdog's
    readings = common.readings(given)
    with common.open_view() as view:
        first_page = view.keys(name, given, limit=len(readings)).keys  # exact matches lead it
        watched = [key for key in readings if any(each.key == key for each in first_page)]
        outages = view.outages(name, watched[0] if watched else given)
    if not (watched or outages):  # an empty list would say that a mistyped key has never been down
        raise common.no_such_keys(name, [given])
    if in_json:
        common.print_json(outages)
    else:
        headings = ["Began", "Ended", "Lasted", "Reason"]
        common.print_rows(headings, map(_outage_row, outages), header=True)


def _outage_row(outage: OutageInfo) -> list[object]:
    began, ended = (
        f"{time.astimezone():%Y-%m-%d %H:%M:%S %Z}" if time else "still down"
        for time in (outage.began, outage.ended)
    )
    lasted = (outage.ended or datetime.now(UTC)) - outage.began
    return [began, ended, exactly(lasted.total_seconds()), last_line(outage.reason)]


@watchdog.command()
@click.argument("key")
@store_option
@name_option
def url(key: str, name: str) -> None:
    """Print the path of KEY's own ping URL, for `listen` with this --name and $TIMEOUTMAP_TOKEN.

    A request to it is a heartbeat. Add /start, /fail or an exit status such as /$? to say more.

    \b
    Example:
      curl -fsS "http://localhost:8081$(timeoutmap watchdog url backup --name jobs)/start"
    """
    from ..web._ping import own_path

    common.refuse_blank([key])
    print(own_path(name, key, common.ping_token()))
