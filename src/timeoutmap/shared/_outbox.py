"""Writes that wait for the store, in the order in which they were made."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

from .._core.durations import NEVER
from .._core.errors import Closed, MapFull, StoreUnavailable
from .._runtime import stdlib
from .._stores.protocols import BATCH, BATCH_BYTES, StoreFull, Swept
from ._steps import Steps

W = TypeVar("W")

_PATIENT_SENDS = 20


@dataclass(eq=False, slots=True)
class Request:
    """An operation that has an answer. It is never merged with another."""

    kind: str
    key: str
    made_ns: int
    value: str = ""
    if_value: str = ""
    is_awaited: bool = True  # then its caller gets any error, and it isn't sent again
    wants_answer: bool = True  # then it is stamped afresh if a later write has overtaken it
    answer: Any = None
    is_answered: bool = False
    error: Exception | None = None


Slot: TypeAlias = str | Request
"""A key, which comes with its buffered write; or a request, which comes with `None`."""


class Writes(Protocol[W]):
    """One kind of write, and how the store takes it."""

    def merge(self, older: W, newer: W) -> W: ...

    def count(self, write: W) -> int:
        """Return how many writes had to be kept apart in this one."""

    def weigh(self, write: W) -> int:
        """Return about how many bytes it adds to a batch."""

    def deliver(self, batch: list[tuple[Any, W]]) -> None:
        """Hand one batch to the store, and leave in it only what has yet to arrive."""

    def hurry(self, batch: list[tuple[Any, W]]) -> None:
        """Like `deliver`, but do only what takes a single step."""

    def sweep(self, claims: bool = False) -> Swept:
        """Deal with a batch of the keys that are due. `claims` is as for `Keys.sweep`."""


class Outbox(Generic[W]):
    """Any thread may add to it, and the link's holder may `send`. A failure loses no heartbeat.

    A write is merged with its key's earlier ones, unless a request has come in between. So the
    outbox is a row of segments, and a request closes the one that is open. Everything goes out in
    that order, and the requests that are waiting share a round trip.
    """

    def __init__(
        self, writes: Writes[W], limit: int, steps: Steps, wake: Callable[[], object]
    ) -> None:
        self.sealed = False
        self._writes, self._limit, self._wake = writes, limit, wake
        self._lag, self._allowance, self._read_clock = steps.lag, steps.allowance, steps.clock.read
        self._first: deque[Callable[[], object]] = deque()
        self.after_fork()

    def after_fork(self) -> None:
        """The parent sends what was buffered."""
        self._lock = threading.RLock()
        self._open: dict[Any, Any] = {}
        self._closed: list[dict[Any, Any]] = []
        self._sending: list[dict[Any, Any]] = []
        self._held = 0  # about how many writes there are besides one for each key in `_open`
        self._nested_sends = 0
        self._lag.clear()

    def __bool__(self) -> bool:
        return bool(self._open or self._closed or self._sending or self._first)

    def count_unsent(self) -> int:
        """Count the writes that wait or are on their way. Merged ones count once."""
        with self._lock:
            return self._count([*self._sending, *self._closed, self._open])

    def _count(self, segments: list[dict[Any, Any]]) -> int:
        """Requests are left out if their callers wait, and so will hear of a failure."""
        return sum(
            not slot.is_awaited if write is None else self._writes.count(write)
            for segment in segments
            for slot, write in segment.items()
        )

    def is_in_use(self) -> bool:
        """Return whether the caller, a finalizer or a signal handler, has interrupted a change."""
        return stdlib.is_owned(self._lock)

    def add(self, key: str, write: W) -> None:
        with self._lock:
            waiting = self._open
            if self.sealed:
                raise Closed("this map is closed")
            if key in waiting:
                self._merge(key, write)
                return
            if len(waiting) + self._held >= self._limit:
                if not any(key in segment for segment in (*self._sending, *self._closed)):
                    raise MapFull(f"max_keys is {self._limit}, and that many keys await the store")
            elif not waiting:
                self._lag.note_write()
                self._wake()
            waiting[key] = write

    def ask(self, request: Request) -> None:
        with self._lock:
            if self._open:  # requests have segments of their own, so nothing merges across one
                self._closed += self._open, {}
                self._open, self._held = {}, self._held + len(self._open)
            elif not self._closed:
                self._closed.append({})
            self._closed[-1][request] = None

    def hold_for(self, step: Callable[[], object]) -> None:
        """Have the link's holder run a step, until it succeeds, before any later write goes out."""
        with self._lock:
            self._first.append(step)

    def seal(self) -> None:
        with self._lock:
            self.sealed = True

    def discard(self) -> None:
        """Give up on all that waits."""
        with self._lock:
            self._open, self._closed = {}, []
            self._first.clear()
            self._lag.clear()

    def send(self, is_nested: bool = False, is_hurried: bool = False) -> None:
        """Send all that waits. `is_nested` says that this comes in the middle of other work."""
        if is_nested and self._first:
            # A snapshot of a big map takes too long for heartbeats to wait for it.
            self._nested_sends += 1
            if self._nested_sends < _PATIENT_SENDS:
                return
        batches: list[list[tuple[Slot, Any]]] = []
        deliver, full = self._writes.hurry if is_hurried else self._writes.deliver, None
        oldest_ns = self._lag.oldest_ns
        try:
            while not self._take_all(is_nested):
                self._nested_sends = 0
                self._first[0]()
                self._first.popleft()
            batches = list(self._batches())
            for batch in batches:
                # What earlier batches have left behind must go on holding the map's time back.
                if batch is batches[-1] and not any(batches[:-1]):
                    self._lag.note_last_batch()
                began_ns = self._read_clock()
                try:
                    deliver(batch)
                except StoreFull as error:  # other batches may hold keys that it has room for
                    full = error
                except StoreUnavailable:
                    self._allowance.note_failure(began_ns)
                    raise
        except Exception as error:
            self._restore(batches, error, oldest_ns)
            raise
        finally:
            if self._sending:
                # What a whole send leaves has lost a race or found no room, and may go on doing so.
                # It mustn't hold the map's time back for good, so it counts as new.
                since_ns = oldest_ns if is_nested else NEVER
                self._restore(batches or list(self._batches()), None, since_ns)
        if full:
            raise full

    def _merge(self, key: str, write: W) -> None:
        older = self._open[key]
        before = self._writes.count(older)
        if before > 1 and len(self._open) + self._held >= self._limit:
            raise MapFull(f"max_keys is {self._limit}, and that many writes await the store")
        merged = self._open[key] = self._writes.merge(older, write)
        self._held += self._writes.count(merged) - before

    def _take_all(self, is_nested: bool) -> bool:
        with self._lock:
            if self._first and not is_nested:
                return False
            if self._open or self._closed:
                self._sending = [*self._closed, self._open]
                self._held += len(self._open)
                self._open, self._closed = {}, []
                self._lag.note_send()
            return True

    def _batches(self) -> Iterator[list[tuple[Slot, Any]]]:
        batch: list[tuple[Slot, Any]] = []
        weight, weigh = 0, self._writes.weigh
        most_writes, most_bytes = map(self._allowance.of, (BATCH, BATCH_BYTES))
        for segment in self._sending:
            for item in segment.items():
                batch.append(item)
                slot, write = item
                weight += len(slot.value) + len(slot.if_value) if write is None else weigh(write)
                if len(batch) == most_writes or weight > most_bytes:
                    yield batch
                    batch, weight = [], 0
        if batch:
            yield batch

    def _restore(
        self, batches: list[list[tuple[Slot, Any]]], error: Exception | None, since_ns: int
    ) -> None:
        """Put what wasn't sent back in front. After an `error`, fail the requests that wait."""
        with self._lock:
            unsent = [item for batch in batches for item in batch]
            self._sending = []
            self._lag.note_sent()
            if any(write is not None for _, write in unsent):
                self._lag.note_write(since_ns)
            if not (unsent or error):
                self._held = self._count(self._closed)
                return
            newer = [item for each in (*self._closed, self._open) for item in each.items()]
            self._open, self._closed = {}, []
            for slot, write in (*unsent, *newer):
                if isinstance(slot, str):
                    older = self._open.get(slot)
                    self._open[slot] = write if older is None else self._writes.merge(older, write)
                elif error and slot.is_awaited:
                    slot.error = error
                elif not slot.error:
                    self.ask(slot)
            self._held = self.count_unsent() - len(self._open)
