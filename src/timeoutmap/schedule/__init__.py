"""Recurring jobs: readable intervals and cron, durable, and run once across a cluster."""

from .._core.errors import UnknownJob
from .._core.naming import adopt_public_names as _adopt_public_names
from .._core.retry import Retry
from ._calendar.schedule import Schedule, cron, every, once
from ._calendar.timetable import Timetable
from ._jobs.job import Job, PastRun
from ._jobs.run import Claim, Run, current_run
from ._jobs.runs import SchedulerStats
from ._jobs.state import State
from ._scheduler import JobOptions, Scheduler

__all__ = [
    "Job",
    "PastRun",
    "Retry",
    "Run",
    "Schedule",
    "Scheduler",
    "SchedulerStats",
    "UnknownJob",
    "cron",
    "current_run",
    "every",
    "once",
]

_adopt_public_names(globals(), Claim, JobOptions, State, Timetable)
