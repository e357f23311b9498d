"""Finding our due records among any number of others', on every store.

A store lists the records that have a wake time in two orders: by that time, and by task and then
time. Usually the first few by time are the answer. But a process that is down leaves its due
records at the front, and there may be 100,000 of them. In the order by task, one seek for each of
our own tasks finds ours; that is slow instead if we have very many tasks.

So we read on by time, but never more rows than we have tasks. The cost is thus in proportion to
the lesser of the two, and has a bound that the records of others don't move.
"""

from collections.abc import Collection
from heapq import nsmallest

from .protocols import BATCH, Record, Records


def find_due(
    records: Records, tasks: Collection[str], limit: int, now: int | None
) -> tuple[int, list[Record], int | None]:
    """Do what `Records.earliest` does, for only the records of `tasks`."""
    now, earliest, next_wake = records.earliest(limit, now)
    ours = [record for record in earliest if record.task in tasks]
    if len(earliest) < limit or len(ours) == limit:
        return now, ours, next_wake
    ids = _search(records, tasks, limit, now)
    ours = still_due(records, ids, now)[1] if ids else []
    # If another process took some between our reads, more may be due behind them.
    return now, ours, next_wake if len(ours) == len(ids) else now


def still_due(records: Records, ids: list[str], now: int | None) -> tuple[int, list[Record]]:
    """Return the time, and those of some records that are due, in the order of `ids`."""
    store_now, found = records.get(ids)
    now = store_now if now is None else now
    due = {record.id: record for record in found if record.wake is not None and record.wake <= now}
    return now, [due[id] for id in ids if id in due]


def _search(records: Records, tasks: Collection[str], limit: int, now: int) -> list[str]:
    budget = limit
    while (budget := 4 * budget) < len(tasks):
        rows = records.by_wake(budget, now)
        ids = [id for task, id in rows if task in tasks]
        if len(ids) >= limit or len(rows) < budget:
            return ids[:limit]
    names, firsts = list(tasks), []
    for start in range(0, len(names), BATCH):
        firsts += records.by_task(names[start : start + BATCH], 1, now)
    return _merge(records, nsmallest(limit, firsts), limit, now)


def _merge(records: Records, firsts: list[tuple[int, str, str]], limit: int, now: int) -> list[str]:
    """Return the ids of the earliest records of some tasks, given the first of each in order."""
    # Reading `limit` records of every task would be quadratic. So begin with a few tasks: once they
    # have given enough, only what is earlier than the last of those can still matter.
    found: list[tuple[int, str, str]] = []
    count, latest = 4, now
    while names := [task for wake, task, _ in firsts[:count] if wake <= latest]:
        found = sorted(found + records.by_task(names, limit, latest))[:limit]
        if len(found) == limit:
            latest = found[-1][0] - 1
        firsts, count = firsts[count:], count * 2
    return [id for _, _, id in found]
