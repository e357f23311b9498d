"""Counts for Prometheus. This needs the extra `prometheus`."""

import inspect
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from typing import Any, Protocol

from ._core.errors import StoreUnavailable, TimeoutMapError
from ._core.events import Stats
from ._core.extras import needs_extra
from ._core.logger import masked_urls
from .presence import Presence, Status
from .viewer import StoreView
from .viewer._records import TROUBLE_KINDS
from .watchdog import Watchdog
from .watchdog._watchdog import count_by_health

with needs_extra("prometheus"):
    from prometheus_client.core import Metric
    from prometheus_client.registry import Collector

__all__ = ["StatsCollector", "StoreCollector"]

_GAUGES = {
    "up": "Whether its stats could be read",
    "keys": "Keys that are present",
    "backlog": "Events that callbacks have yet to finish",
    "running": "Runs that are under way",
    "watched_keys": "A watchdog's keys, by health",
    "users": "A presence's users, by status",
    "overdue_keys": "Keys that are past their deadline, and have yet to be timed out",
    "group_lag": "Events that a group has yet to finish",
    "group_lost": "Events that a group has given up, until a day passes without a loss",
    "store_up": "Whether the store answered",
    "jobs": "Stored jobs",
    "trouble": "Whether something of this kind needs attention",
}
_COUNTERS = {
    "joins": "Keys that joined",
    "timeouts": "Keys that timed out",
    "removals": "Keys that were removed",
    "callback_errors": "Callbacks that raised",
    "stalls": "Pauses that were forgiven",
    "runs": "Attempts that have ended",
    "failures": "Attempts that failed",
    "missed": "Slots that were dropped",
    "store_errors": "Failures of the store",
}
_BY_STATUS = {"watchdog": ("watched_keys", "health"), "presence": ("users", "status")}

_Labels = tuple[tuple[str, str], ...]


class HasStats(Protocol):
    def stats(self) -> Any: ...


class _Families:
    """One scrape. The text format allows each family once, and each series once.

    A series that comes twice keeps its worse value, so that one store can't hide another's trouble.
    """

    def __init__(self) -> None:
        self._values: dict[tuple[str, str], dict[_Labels, float]] = {}  # by prefix and field

    def add(self, field: str, value: float, prefix: str = "timeoutmap_", **labels: str) -> None:
        values = self._values.setdefault((prefix, field), {})
        series = tuple((label, masked_urls(text)) for label, text in labels.items())
        worse = min if field in ("up", "store_up") else max
        values[series] = worse(value, values.get(series, value))

    def metrics(self) -> Iterator[Metric]:
        for (prefix, field), values in self._values.items():
            kind, suffix = ("gauge", "") if field in _GAUGES else ("counter", "_total")
            metric = Metric(prefix + field, (_GAUGES | _COUNTERS)[field], kind)
            for series, value in values.items():
                metric.add_sample(metric.name + suffix, dict(series), float(value))
            yield metric

    def add_stats(self, name: str, stats: Any) -> None:
        self.add("up", 1, name=name)
        prefix = "timeoutmap_" if isinstance(stats, Stats) else "timeoutmap_scheduler_"
        for field, value in asdict(stats).items():
            self.add(field, value, prefix, name=name)

    def add_counts(self, name: str, kind: str, counts: Mapping[str, int]) -> None:
        field, label = _BY_STATUS[kind]
        for status, count in counts.items():
            self.add(field, count, name=name, **{label: status})


class _Collector(Collector):
    def describe(self) -> list[Metric]:
        """Return nothing, so that registering asks no store."""
        return []

    def collect(self) -> Iterable[Metric]:
        """Return the metrics. The first of our collectors in a registry gives those of them all."""
        # A registry puts its collectors' families one after another, so two collectors would each
        # write "# TYPE timeoutmap_keys", which is invalid. It doesn't tell a collector who is
        # asking, and a collector may be in several, so the calling frame is the only way to know.
        frame = inspect.currentframe()
        caller = frame.f_back.f_locals.get("self") if frame and frame.f_back else None
        del frame  # a frame that holds itself waits for the garbage collector
        registered = list(getattr(caller, "_collector_to_names", ()))
        peers = registered if self in registered else [self]
        ours = [each for each in peers if isinstance(each, _Collector)]
        families = _Families()
        for collector in ours if ours[0] is self else ():
            collector._add_to(families)  # noqa: SLF001
        return list(families.metrics())

    def _add_to(self, families: _Families) -> None:
        raise NotImplementedError


class StatsCollector(_Collector):
    """Exports the `stats()` of this process's maps, presences, watchdogs and schedulers."""

    def __init__(self, sources: Mapping[str, HasStats]) -> None:
        self._sources = sources

    def _add_to(self, families: _Families) -> None:
        for name, source in list(self._sources.items()):
            try:
                stats, by_status = source.stats(), _count_by_status(source)
            except StoreUnavailable:
                families.add("up", 0, name=name)
                continue
            families.add_stats(name, stats)
            if by_status:
                families.add_counts(name, *by_status)


def _count_by_status(source: object) -> tuple[str, dict[str, int]] | None:
    if isinstance(source, Watchdog):
        return "watchdog", {health.value: n for health, n in count_by_health(source).items()}
    if isinstance(source, Presence):
        statuses = Counter(source.users().values())
        return "presence", {each.value: statuses[each] for each in (Status.ONLINE, Status.AWAY)}
    return None


class StoreCollector(_Collector):
    """Exports a view's `overview()`. This is what the status page serves as /metrics."""

    def __init__(self, view: StoreView) -> None:
        self._view = view

    def _add_to(self, families: _Families) -> None:
        try:
            overview = self._view.overview()
        except TimeoutMapError:
            families.add("store_up", 0)
            return
        families.add("store_up", 1)
        for info in overview.maps:
            families.add_stats(info.name, info.stats())
            if info.kind in _BY_STATUS:
                families.add_counts(info.name, info.kind, info.counts)
            else:
                families.add("overdue_keys", info.counts["overdue"], name=info.name)
            for group in info.groups:
                families.add("group_lag", group.lag, name=info.name, group=group.name)
                families.add("group_lost", group.lost, name=info.name, group=group.name)
        for jobs in overview.job_sets:
            for state, count in jobs.counts.items():
                families.add("jobs", count, name=jobs.name, state=state)
        found = {(each.name, each.kind) for each in overview.trouble}
        for kind in TROUBLE_KINDS:
            for each in overview.job_sets if kind.startswith("jobs_") else overview.maps:
                families.add("trouble", (each.name, kind) in found, name=each.name, kind=kind)
