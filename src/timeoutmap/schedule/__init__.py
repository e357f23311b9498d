"""Recurring jobs: readable intervals and cron, durable, and run once across a cluster."""

from .._core.errors import UnknownJob
from .._core.naming import adopt_public_names as _adopt_public_names
from .._core.retry import Retry
from ._job import Job, PastRun
from ._run import Claim, Run, current_run
from ._runs import SchedulerStats
from ._schedule import Schedule, cron, every, once
from ._scheduler import JobOptions, Scheduler
from ._state import State
from ._timetable import Timetable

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
