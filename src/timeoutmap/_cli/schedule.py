"""`timeoutmap schedule`: stored jobs, without writing Python."""

import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import Any

import click

from .._core.duration_text import parse_duration
from .._core.errors import InvalidValue
from .._display import printable, relative
from ..schedule import Job, Schedule, Scheduler, UnknownJob, every
from ..schedule._calendar.walltime import local_zone
from ..viewer import JobInfo, RunInfo, StoreView
from ..viewer._view import check_job_set, jobs_with_params
from . import common
from .common import DurationType, json_option, name_option, store_option

_LISTED = (
    "id task schedule states next_run retry_at last_run last_error "
    "paused running overdue runs missed"
)


def _job_options(command: Callable[..., None]) -> Callable[..., None]:
    options = [
        click.option("--cron", metavar="EXPR", help="Such as '0 2 * * MON-FRI' or @daily."),
        click.option("--every", "period", type=DurationType(), help="Such as 30s, 5m or 1h30m."),
        click.option("--tz", metavar="ZONE", help="Such as Europe/Berlin."),
        click.option("--param", multiple=True, metavar="K=V", help="V is JSON, or else text."),
        store_option,
        name_option,
    ]
    for option in reversed(options):
        command = option(command)
    return command


def _schedule(cron: str | None, period: timedelta | None) -> Schedule | None:
    if cron is None:
        return every(period) if period else None
    if period:
        raise click.UsageError("pass --cron or --every, not both")
    return common.cron_schedule(cron)


def _params(pairs: tuple[str, ...]) -> dict[str, Any]:
    params = {}
    for pair in pairs:
        name, found, text = pair.partition("=")
        if not (found and name.strip()):
            raise click.UsageError(f"--param must be like name=value, not {pair!r}")
        params[name.strip()] = text
        with suppress(ValueError, RecursionError):
            params[name.strip()] = json.loads(text, parse_constant=str)
    return params


@contextmanager
def _view(name: str) -> Iterator[StoreView]:
    """Open the store, which must have a set of jobs of that name."""
    with common.open_view() as view:
        check_job_set(view, name)
        yield view


@contextmanager
def _scheduler(name: str, create: bool = False) -> Iterator[Scheduler]:
    """It is never started, so it runs nothing."""
    with (
        nullcontext() if create else _view(name),
        closing(Scheduler(store=common.store_url(), name=name, driver="manual")) as jobs,
    ):
        yield jobs


def _say(verb: str, job: Job) -> None:
    line = f"{verb} {printable(job.id)}: {job.schedule}"
    if job.next_run and not job.paused:
        line += f"; next at {job.next_run:%Y-%m-%d %H:%M:%S %Z}"
    print(line)


@click.group()
@store_option
def schedule() -> None:
    """Add, change and list stored jobs. Your workers run them.

    \b
    Example:
      timeoutmap schedule list --store sqlite:///jobs.db
    """


@schedule.command()
@click.argument("id")
@click.argument("task")
@_job_options
def add(id: str, task: str, tz: str | None, param: tuple[str, ...], name: str, **when: Any) -> None:
    """Add or replace a job that runs TASK, which a worker registers with @jobs.task.

    \b
    Example:
      timeoutmap schedule add nightly report --cron '0 2 * * *' --tz Europe/Berlin --param to=ops
    """
    plan, params = _schedule(**when), _params(param)
    if plan is None:
        raise click.UsageError("pass --cron EXPR or --every DURATION")
    plan = plan if tz is None else plan.in_zone(tz)
    with _scheduler(name, create=True) as jobs:
        # An `add` that is the same as the last one keeps any edits made since, so undo those.
        jobs.add(id, plan, task, params=params)
        _say("added", jobs.update(id, plan, params=params))


@schedule.command()
@click.argument("id")
@_job_options
def update(id: str, tz: str | None, param: tuple[str, ...], name: str, **when: Any) -> None:
    """Change a job's schedule, zone or parameters. What isn't named stays.

    \b
    Example:
      timeoutmap schedule update nightly --cron '30 3 * * *'
    """
    plan, params = _schedule(**when), _params(param)
    if not (plan or params or tz):
        raise click.UsageError("pass what to change: --cron, --every, --tz or --param")
    with _scheduler(name) as jobs:
        if (job := jobs.get(id)) is None:
            raise UnknownJob(id)
        plan = (plan or job.schedule).in_zone(tz) if tz else plan
        _say("updated", jobs.update(id, plan, params=job.params | params))


def _by_id(command: Callable[..., None]) -> click.Command:
    return schedule.command()(click.argument("id")(store_option(name_option(command))))


@_by_id
def pause(id: str, name: str) -> None:
    """Begin no more runs of a job until it is resumed.

    \b
    Example:
      timeoutmap schedule pause nightly
    """
    with _scheduler(name) as jobs:
        _say("paused", jobs.pause(id))


@_by_id
def resume(id: str, name: str) -> None:
    """End a pause. The slots that fell within it are skipped.

    \b
    Example:
      timeoutmap schedule resume nightly
    """
    with _scheduler(name) as jobs:
        _say("resumed", jobs.resume(id))


@_by_id
def run(id: str, name: str) -> None:
    """Ask your workers for one extra run of a job, even if it is paused.

    \b
    Example:
      timeoutmap schedule run nightly
    """
    with _scheduler(name) as jobs:
        _say("asked for a run of", jobs.run_now(id))


@_by_id
@click.option("--limit", type=click.IntRange(1), default=20, show_default=True)
@json_option
def history(id: str, name: str, limit: int, in_json: bool) -> None:
    """List a job's last attempts, newest first.

    \b
    Example:
      timeoutmap schedule history nightly
    """
    with _view(name) as view:
        job = view.job(name, id)
    if job is None:
        raise UnknownJob(id)
    if in_json:
        fields = "slot", "attempt", "started", "finished", "error", "manual"
        common.print_json([common.pick(run, fields) for run in job.history[:limit]])
    else:
        rows = map(_attempt_row, job.history[:limit])
        common.print_rows(["Slot", "Attempt", "Started", "Took", "Cause", "Result"], rows)


def _attempt_row(past: RunInfo) -> list[str]:
    return [
        f"{past.slot:%Y-%m-%d %H:%M:%S %Z}",
        str(past.attempt),
        f"{past.started:%Y-%m-%d %H:%M:%S %Z}",
        f"{past.duration:.3f} s",
        "manual" if past.manual else "schedule",
        past.error or "ok",
    ]


@_by_id
def remove(id: str, name: str) -> None:
    """Delete a job.

    \b
    Example:
      timeoutmap schedule remove nightly
    """
    with _scheduler(name) as jobs:
        if not jobs.remove(id):
            raise UnknownJob(id)
    print(f"removed {printable(id)}")


@schedule.command("list")
@store_option
@name_option
@json_option
def list_jobs(name: str, in_json: bool) -> None:
    """List the jobs, with their state and their next and last runs.

    \b
    Example:
      timeoutmap schedule list --json
    """
    with _view(name) as view:
        if in_json:
            jobs, fields = jobs_with_params(view, name), _LISTED.split()
            common.print_json([common.pick(job, fields) | {"params": p} for job, p in jobs])
        else:
            headings = ["Job", "Task", "Schedule", "State", "Next", "Last", "Last error"]
            common.print_rows(headings, map(_row, view.job_page(name, limit=sys.maxsize).jobs))


def _row(job: JobInfo) -> list[str]:
    states = ", ".join(job.states).replace("overdue", "overdue, unclaimed")
    times = relative(None if job.paused else job.retry_at or job.next_run), relative(job.last_run)
    return [job.id, job.task, job.schedule, states, *times, job.last_error or ""]


@schedule.command("next")
@click.argument("expression", metavar="EXPR")
@click.option("--tz", metavar="ZONE", help="Such as Europe/Berlin.  [default: local]")
@click.option("--count", type=click.IntRange(1, 10_000), default=5, show_default=True)
@json_option
def next_times(expression: str, tz: str | None, count: int, in_json: bool) -> None:
    """Say a cron expression, or a period such as 5m, in words, with its next times.

    \b
    Example:
      timeoutmap schedule next '0 9 * * MON-FRI' --tz America/New_York
    """
    try:
        plan = every(parse_duration("a period", expression))
    except InvalidValue:
        if re.fullmatch(r"\s*\d\w*\s*", expression):  # one word can only be meant as a period
            raise
        plan = common.cron_schedule(expression)
    plan = plan if tz is None else plan.in_zone(tz)
    now = datetime.now(UTC).astimezone(UTC if tz else local_zone())
    times = list(islice(plan.upcoming(now), count))
    if in_json:
        common.print_json({"schedule": str(plan), "next": times})
    else:
        print(plan)
        for time in times:
            print(f"{time.isoformat(' ')}  {time:%a}  {relative(time)}")
