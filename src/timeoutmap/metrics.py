"""Counts for Prometheus. This needs the extra `prometheus`."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any, Protocol

from ._core.errors import StoreUnavailable
from ._core.extras import needs_extra
from ._core.stats import Stats

with needs_extra("prometheus"):
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
    from prometheus_client.registry import Collector

__all__ = ["StatsCollector"]

_GAUGES = {
    "keys": "Keys that are present",
    "backlog": "Events that callbacks have yet to finish",
    "running": "Runs that are under way",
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


class _HasStats(Protocol):
    def stats(self) -> Any: ...


class StatsCollector(Collector):
    """Exports the `stats()` of maps, presences and schedulers. The only label is `name`."""

    def __init__(self, sources: Mapping[str, _HasStats]) -> None:
        self._sources = sources

    def describe(self) -> list[Metric]:
        """Return nothing, so that registering asks no store."""
        return []

    def collect(self) -> Iterator[Metric]:
        """Ask each source for its stats."""
        up = GaugeMetricFamily("timeoutmap_up", "Whether its stats could be read", labels=["name"])
        families: dict[str, GaugeMetricFamily | CounterMetricFamily] = {}
        for name, source in list(self._sources.items()):
            try:
                stats = source.stats()
            except StoreUnavailable:
                up.add_metric([name], 0)
                continue
            up.add_metric([name], 1)
            prefix = "timeoutmap_" if isinstance(stats, Stats) else "timeoutmap_scheduler_"
            for field, value in asdict(stats).items():
                kind = GaugeMetricFamily if field in _GAUGES else CounterMetricFamily
                family = kind(prefix + field, (_GAUGES | _COUNTERS)[field], labels=["name"])
                families.setdefault(field, family).add_metric([name], float(value))
        yield up
        yield from families.values()
