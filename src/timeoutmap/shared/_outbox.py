"""Writes that wait for the store, merged by key."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

from .._core.errors import Closed, MapFull
from .._stores.protocols import BATCH, BATCH_BYTES, Beat, Keys, StoreFull

W = TypeVar("W")

_KEPT_APART = 4


class Outbox(ABC, Generic[W]):
    """Any thread may `add`. One at a time may `send`, and a failure loses nothing."""

    wake: Callable[[], object]

    def __init__(self, limit: int) -> None:
        self.sealed = False
        self._limit = limit
        self._lock = threading.RLock()
        self._waiting: dict[str, W] = {}
        self._sending: dict[str, W] = {}

    @abstractmethod
    def _merge(self, older: W, newer: W) -> W: ...

    @abstractmethod
    def _deliver(self, writes: dict[str, W]) -> None:
        """Hand one batch to the store, and delete from it what has arrived."""

    def _weigh(self, write: W) -> int:
        return 0

    def __bool__(self) -> bool:
        with self._lock:
            return bool(self._waiting or self._sending)

    def add(self, key: str, write: W) -> None:
        with self._lock:
            waiting = self._waiting
            if self.sealed:
                raise Closed("this map is closed")
            if key in waiting:
                waiting[key] = self._merge(waiting[key], write)
                return
            if len(waiting) + len(self._sending) >= self._limit and key not in self._sending:
                raise MapFull(f"max_keys is {self._limit}, and that many keys await the store")
            if not waiting:
                self.wake()
            waiting[key] = write

    def seal(self) -> None:
        with self._lock:
            self.sealed = True

    def send(self, on_progress: Callable[[], object] = int) -> None:
        if not self._waiting:
            return
        with self._lock:
            self._sending, self._waiting = self._waiting, {}
        batches, full = list(self._batches()), None
        try:
            for batch in batches:
                try:
                    self._deliver(batch)
                except StoreFull as error:  # other batches may hold keys that it has room for
                    full = error
                on_progress()
        finally:
            unsent = {key: write for batch in batches for key, write in batch.items()}
            with self._lock:
                newer, self._waiting, self._sending = self._waiting, unsent, {}
                for key, write in newer.items():
                    unsent[key] = self._merge(unsent[key], write) if key in unsent else write
        if full:
            raise full

    def _batches(self) -> Iterator[dict[str, W]]:
        batch: dict[str, W] = {}
        weight = 0
        for key, write in self._sending.items():
            batch[key] = write
            if len(batch) == BATCH or (
                write and (weight := weight + self._weigh(write)) > BATCH_BYTES
            ):
                yield batch
                batch, weight = {}, 0
        if batch:
            yield batch


class Heartbeats(Outbox[tuple[Beat, ...]]):
    """Each key's heartbeats, in order. None at all stands for one plain heartbeat."""

    def __init__(self, limit: int, keys: Keys, timeout: int, leash: int) -> None:
        super().__init__(limit)
        self._keys, self._timeout, self._leash = keys, timeout, leash

    def _merge(self, older: tuple[Beat, ...], newer: tuple[Beat, ...]) -> tuple[Beat, ...]:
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

    def _weigh(self, write: tuple[Beat, ...]) -> int:
        return len(write[0].value)

    def _deliver(self, writes: dict[str, tuple[Beat, ...]]) -> None:
        while writes:
            firsts = {key: beats[0] if beats else None for key, beats in writes.items()}
            try:
                self._keys.write(firsts, "always", self._timeout, self._leash)
            except StoreFull as error:
                self._tick_off(writes, writes.keys() - set(error.refused))
                raise
            self._tick_off(writes, firsts)

    @staticmethod
    def _tick_off(writes: dict[str, tuple[Beat, ...]], keys: Iterable[str]) -> None:
        for key in keys:
            if rest := writes.pop(key)[1:]:
                writes[key] = rest
