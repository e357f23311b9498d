"""Recurring jobs: readable intervals and cron, durable, and run once across a cluster."""

from .._core.events import name_after as _name_after
from .._core.retry import Retry
from ._calendar import Schedule, cron, every, once
from ._jobs.runs import SchedulerStats
from ._jobs.views import Job, PastRun, Run, UnknownJob, current_run
from ._scheduler import Scheduler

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

_name_after(__name__, UnknownJob)
