"""What needs attention, and the words for it."""

from collections.abc import Callable, Iterator
from typing import Any

from ._records import GroupInfo, MapInfo, Trouble

EXAMPLES = 5

_JOB_WORDS = {"failing": "failing", "overdue": "overdue, unclaimed", "unreadable": "unreadable"}


def _are(count: int, noun: str) -> str:
    return f"1 {noun} is" if count == 1 else f"{count:,} {noun}s are"


def map_trouble(
    info: MapInfo,
    keys_with: Callable[[str], list[Any]],
    keys_retried: Callable[[GroupInfo], list[Any]],
) -> Iterator[Trouble]:
    """The callables give a few keys that have a status, and a few that a group is retrying."""
    name = info.name
    if info.feed_lost_since:
        message = "The feed is lost: no key at all is heard"
        yield Trouble("feed_lost", name, message, 1, since=info.feed_lost_since)
    for status in "down", "late":
        if count := info.counts.get(status):
            message = f"{_are(count, 'key')} {status}"
            yield Trouble(status, name, message, count, tuple(keys_with(status)))
    if (since := info.overdue_since) and (count := info.counts.get("overdue")):
        message = f"{_are(count, 'key')} overdue, as nothing polls"
        yield Trouble("overdue", name, message, count, tuple(keys_with("overdue")), since)
    # Without keys, nothing that is shown could be out of date.
    if info.stopped_since and info.keys:
        message = f"Nothing polls this {info.kind}, so its time has stopped"
        yield Trouble("stopped", name, message, info.keys, since=info.stopped_since)
    elif info.overdue_since and info.keys and "overdue" not in info.counts:
        message = f"Nothing polls this {info.kind}, so its events aren't issued"
        yield Trouble("unpolled", name, message, info.keys, since=info.overdue_since)
    for group in info.groups:
        if not group.active:
            message = f"No process handles this group, and {_are(group.lag, 'event')} waiting"
            yield Trouble("no_handler", name, message, group.lag, group=group.name)
        if group.retrying:
            message = f"{_are(group.retrying, 'event')} waiting for a retry"
            examples = tuple(keys_retried(group))
            yield Trouble("retrying", name, message, group.retrying, examples, group=group.name)


def job_trouble(name: str, ids_by_state: dict[str, list[str]]) -> Iterator[Trouble]:
    for state, words in _JOB_WORDS.items():
        if ids := ids_by_state[state]:
            message = f"{_are(len(ids), 'job')} {words}"
            yield Trouble(f"jobs_{state}", name, message, len(ids), tuple(ids[:EXAMPLES]))
