"""`Records.due` for every store: finding our due records among any number of others'.

A store lists the records that have a wake time in two orders: by that time, and by task and then
time. Usually the first few by time are the answer. But a process that is down leaves its due
records at the front, and there may be 100,000 of them. In the order by task, one seek passes all
the records of a task; that is slow instead if there are very many tasks, due or not.

We can't tell beforehand which way is shorter, so we try each with a budget, and raise the budget
until one of them finishes. The cost is thus in proportion to the lesser of the two.
"""

from collections.abc import Collection, Sequence
from heapq import nsmallest
from typing import Protocol

from .protocols import Record

_FIRST_LOOK = 200
_ROWS_PER_SEEK = 4  # about how many rows can be read in order for the cost of one seek


class WakeIndex(Protocol):
    def get(self, ids: Sequence[str]) -> tuple[int, list[Record]]: ...

    def earliest(self, limit: int, now: int | None) -> tuple[int, list[Record], int | None]:
        """Do what `Records.due` does when there is nothing to skip."""

    def by_wake(self, limit: int, now: int) -> list[tuple[str, str]]:
        """Return the task and id of the earliest due records, in order."""

    def tasks(self, limit: int) -> list[tuple[int, str]]:
        """Return the first wake time and the name of each task, whether it is due or not."""

    def by_task(self, tasks: Sequence[str], limit: int, now: int) -> list[tuple[int, str]]:
        """Return the wake time and id of the earliest due records, up to `limit` for each task."""


def find_due(
    index: WakeIndex, skip: Collection[str], limit: int, now: int | None
) -> tuple[int, list[Record], int | None]:
    asked = min(limit, _FIRST_LOOK) if skip else limit
    now, records, next_wake = index.earliest(asked, now)
    skipped = set(skip)
    ours = [record for record in records if record.task not in skipped]
    if len(records) < asked or len(ours) == limit:
        return now, ours, next_wake
    ids = _search(index, skipped, limit, now)
    found = {record.id: record for record in index.get(ids)[1]} if ids else {}
    ours = [r for r in map(found.get, ids) if r and r.wake is not None and r.wake <= now]
    # If another process took some between our reads, more may be due behind them.
    return now, ours, next_wake if len(ours) == len(ids) else now


def _search(index: WakeIndex, skipped: set[str], limit: int, now: int) -> list[str]:
    # Many tasks have a single record, so the first budget allows for one of each that we skip.
    budget = limit + len(skipped) + _FIRST_LOOK
    while True:
        rows = index.by_wake(budget, now)
        ids = [id for task, id in rows if task not in skipped]
        if len(ids) >= limit or len(rows) < budget:
            return ids[:limit]
        seeks = len(skipped) + budget // _ROWS_PER_SEEK
        if len(tasks := index.tasks(seeks)) < seeks:
            due = [(wake, task) for wake, task in tasks if wake <= now and task not in skipped]
            return _merge(index, nsmallest(limit, due), limit, now)
        budget *= 4


def _merge(index: WakeIndex, tasks: list[tuple[int, str]], limit: int, now: int) -> list[str]:
    """Return the ids of the earliest records of `tasks`, which are in the order of their first."""
    # Reading `limit` records of every task would be quadratic. So begin with a few tasks: once they
    # have given enough, only what is earlier than the last of those can still matter.
    found: list[tuple[int, str]] = []
    count, latest = 4, now
    while names := [task for wake, task in tasks[:count] if wake <= latest]:
        found = sorted(found + index.by_task(names, limit, latest))[:limit]
        if len(found) == limit:
            latest = found[-1][0] - 1
        tasks, count = tasks[count:], count * 2
    return [id for _, id in found]
