"""Writes that wait for the store, merged by key."""

import threading
from collections.abc import Callable, Iterator
from typing import Generic, Protocol, TypeVar

from .._core.errors import Closed, MapFull
from .._stores.protocols import BATCH, BATCH_BYTES, StoreFull, Swept

W = TypeVar("W")


class Writes(Protocol[W]):
    """One kind of write, and how the store takes it."""

    def merge(self, older: W, newer: W) -> W: ...

    def check_room(self, waiting: W) -> None:
        """Raise `MapFull` if no more may wait for one key."""

    def weigh(self, write: W) -> int:
        """Return about how many bytes it adds to a batch."""

    def deliver(self, writes: dict[str, W]) -> None:
        """Hand one batch to the store, and delete from it what has arrived."""

    def sweep(self) -> Swept:
        """Deal with a batch of the keys that are due."""


class Outbox(Generic[W]):
    """Any thread may `add`. The link's user may `send`, and a failure loses nothing."""

    def __init__(self, writes: Writes[W], limit: int, wake: Callable[[], object]) -> None:
        self.sealed = False
        self._writes, self._limit, self._wake = writes, limit, wake
        self.after_fork()

    def after_fork(self) -> None:
        """The parent sends what was buffered."""
        self._lock = threading.RLock()
        self._waiting: dict[str, W] = {}
        self._sending: dict[str, W] = {}

    def __bool__(self) -> bool:
        with self._lock:
            return bool(self._waiting or self._sending)

    def add(self, key: str, write: W) -> None:
        with self._lock:
            waiting = self._waiting
            if self.sealed:
                raise Closed("this map is closed")
            if key in waiting:
                self._writes.check_room(waiting[key])
                waiting[key] = self._writes.merge(waiting[key], write)
                return
            if len(waiting) + len(self._sending) >= self._limit and key not in self._sending:
                raise MapFull(f"max_keys is {self._limit}, and that many keys await the store")
            if not waiting:
                self._wake()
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
                    self._writes.deliver(batch)
                except StoreFull as error:  # other batches may hold keys that it has room for
                    full = error
                on_progress()
        finally:
            unsent = {key: write for batch in batches for key, write in batch.items()}
            with self._lock:
                newer, self._waiting, self._sending = self._waiting, unsent, {}
                for key, write in newer.items():
                    unsent[key] = self._writes.merge(unsent[key], write) if key in unsent else write
        if full:
            raise full

    def _batches(self) -> Iterator[dict[str, W]]:
        batch: dict[str, W] = {}
        weight = 0
        for key, write in self._sending.items():
            batch[key] = write
            if len(batch) == BATCH or (
                write and (weight := weight + self._writes.weigh(write)) > BATCH_BYTES
            ):
                yield batch
                batch, weight = {}, 0
        if batch:
            yield batch
