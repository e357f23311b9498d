"""The shared map's buffered writes."""

from collections.abc import Iterable

from .._stores.protocols import Beat, Keys, StoreFull, Swept

_KEPT_APART = 4


class Heartbeats:
    """Each key's heartbeats, in order. None at all stands for one plain heartbeat."""

    def __init__(self, keys: Keys, timeout_ms: int, max_advance_ms: int) -> None:
        self._keys, self._timeout_ms, self._max_advance_ms = keys, timeout_ms, max_advance_ms

    def merge(self, older: tuple[Beat, ...], newer: tuple[Beat, ...]) -> tuple[Beat, ...]:
        if not (older or newer):
            return ()
        beats = list(older or [Beat()])
        for new in newer or [Beat()]:
            last = beats[-1]
            if 0 < new.seen_at < last.seen_at:
                continue
            # Only the store can tell whether a dated heartbeat is stale, so it keeps its place.
            if (last.seen_at or new.seen_at) and len(beats) < _KEPT_APART:
                beats.append(new)
            else:
                beats[-1] = Beat(new.value or last.value, new.timeout or last.timeout, new.seen_at)
        return tuple(beats)

    def check_room(self, waiting: tuple[Beat, ...]) -> None:
        pass

    def weigh(self, write: tuple[Beat, ...]) -> int:
        return len(write[0].value)

    def deliver(self, writes: dict[str, tuple[Beat, ...]]) -> None:
        while writes:
            firsts = {key: beats[0] if beats else None for key, beats in writes.items()}
            try:
                self._keys.write(firsts, "always", self._timeout_ms, self._max_advance_ms)
            except StoreFull as error:
                self._tick_off(writes, writes.keys() - set(error.refused))
                raise
            self._tick_off(writes, firsts)

    def sweep(self) -> Swept:
        return self._keys.sweep(self._max_advance_ms)

    @staticmethod
    def _tick_off(writes: dict[str, tuple[Beat, ...]], keys: Iterable[str]) -> None:
        for key in keys:
            if rest := writes.pop(key)[1:]:
                writes[key] = rest
