"""A service with a key table and a clock: it notices the deadlines that pass."""

from abc import abstractmethod
from collections.abc import Iterator
from concurrent.futures import Executor
from time import perf_counter, sleep
from typing import Generic, Literal, TypeAlias, TypeVar

from .._core.arguments import one_of, whole_number
from .._core.clock import Clock, SystemClock, WakingClock, check_clock
from .._core.durations import MILLISECOND, NEVER, SECOND, Duration, nanoseconds
from .._core.errors import MapFull
from .._core.index import INDEXES
from .._core.stats import Stats
from .._core.table import KeyTable
from .._core.timeline import Timeline
from . import process
from .delivery import log
from .listeners import E, Listener
from .service import DriverName, ErrorHandler, Service
from .turns import BREATH_SECONDS

K = TypeVar("K")
V = TypeVar("V")

IndexName: TypeAlias = Literal["sorted", "scan"]
Pauses: TypeAlias = Literal["forgive", "count"]

CHUNK = 1000
"""How many keys one step handles: about a millisecond under the lock."""

_POLL_SECONDS = 0.001


class Engine(Service[E], Generic[K, V, E]):
    """`_gate` is the reading of the clock up to which a call may skip the lock.

    It is the horizon while all is ordinary, and zero otherwise: before the first write, after
    `close`, while a step is put off, and while keys from before a `fork` remain.
    """

    __slots__ = (
        "_forgives",
        "_frequency",
        "_gate",
        "_max_keys",
        "_next_poll",
        "_removals",
        "_table",
        "_time",
        "_timeouts",
    )

    def __init__(
        self,
        timeout: int,
        *,
        frequency: Duration | None,
        index: IndexName,
        driver: DriverName,
        executor: Executor | None,
        pauses: Pauses,
        max_keys: int,
        on_error: ErrorHandler | None,
        clock: Clock | None,
    ) -> None:
        check_clock(clock)
        super().__init__(driver, executor, on_error, has_poller=not (clock and clock.manual))
        self._frequency = 2 * SECOND if frequency is None else nanoseconds("frequency", frequency)
        self._max_keys = whole_number("max_keys", max_keys)
        forgive = one_of("pauses", pauses, ("forgive", "count")) == "forgive"
        self._forgives = forgive and self._has_poller
        self._table = KeyTable[K, V](timeout, INDEXES[one_of("index", index, INDEXES)]())
        self._time = Timeline(clock or (WakingClock() if self._forgives else SystemClock()))
        self._gate = self._next_poll = 0
        self._timeouts = self._removals = 0
        if clock:
            clock.lead(self)
        process.register(self)

    @abstractmethod
    def _lapse(self, keys: list[K], now: int) -> int:
        """Pop or keep each of these keys, which are due. Return how many timeouts that gave."""

    @abstractmethod
    def _shortest_timeout(self) -> int:
        """Return what sets the poller's pace: it polls ten times in this time."""

    def stats(self) -> Stats:
        """Return the counts as of now."""
        self._catch_up()
        return self._look(self._counts)

    def _counts(self) -> Stats:
        return Stats(
            keys=self._population(),
            joins=self._joins(),
            timeouts=self._timeouts,
            removals=self._removals,
            backlog=self._delivery.backlog,
            callback_errors=self._delivery.errors,
            stalls=self._time.stalls,
        )

    def _population(self) -> int:
        return len(self._table.stamps)

    def _joins(self) -> int:
        return len(self._table.stamps) + self._table.departures

    def _make_room(self, now: int) -> None:
        """Raise `MapFull` unless there is room for one more key."""
        while self._population() >= self._max_keys and self._table.index.earliest <= now:
            self._expire(now)
        if self._population() >= self._max_keys:
            raise MapFull(f"max_keys is {self._max_keys}, and that many keys are live")
        if self._delivery.backlog >= self._max_keys:
            raise MapFull(f"max_keys is {self._max_keys}, and that many events await callbacks")

    def _send_snapshot(self, listener: Listener) -> None:
        now = self._time.now()
        while listener._describe and self._table.index.earliest <= now:
            self._expire(now)
        super()._send_snapshot(listener)

    def _listen(self, listener: Listener) -> None:
        if listener._describe:
            self._catch_up()  # in short steps, which leaves little for the one above
        super()._listen(listener)

    # Expiry.

    def _next_due(self) -> int:
        return NEVER if self._closed else self._table.index.earliest

    def _keep_up(self) -> bool:
        self._catch_up()
        return self._lend_thread()

    def _expire(self, now: int) -> int:
        # Finding a key overdue and removing it are one locked step, so a racing heartbeat either
        # saves the key or adds it afresh.
        keys = self._table.due(now, CHUNK)
        return self._lapse(keys, now) if keys else 0

    def _repair(self) -> None:
        super()._repair()
        self._table.reindex()  # keys that were in hand, or half filed, would never come up

    def _settle(self) -> Iterator[int]:
        now = self._time.now()
        while (count := self._step(self._settle_some, (now,))) is not None:
            yield count

    def _settle_some(self, now: int) -> int | None:
        if self._table.index.earliest <= now:
            return self._expire(now)
        if self._closed:
            self._end_streams()
        elif not self._has_poller:
            self._time.extend(NEVER)
            self._set_gate()
        return None

    # Polling.

    def _pace(self) -> tuple[int, int]:
        """Return the time between polls, and how far time may run on after one."""
        tenth = self._shortest_timeout() // 10
        period = max(min(self._frequency, tenth), MILLISECOND)
        # The slack tells a stall from a poll that is merely late, as on any busy host.
        slack = min(max(tenth, 10 * MILLISECOND), SECOND)
        return period, period + slack if self._forgives else NEVER

    def _poll(self) -> float | None:
        ends = perf_counter() + _POLL_SECONDS
        try:
            while (delay := self._step(self._poll_once)) == BREATH_SECONDS:
                if perf_counter() > ends:
                    break
        except Exception:
            log.exception("a poll failed, and will be tried again")
            return 0.1
        return delay

    def _poll_once(self) -> float | None:
        period, leash = self._pace()
        if not self._closed:
            self._time.extend(leash)
        now = self._time.now()
        if self._table.index.earliest <= now:
            self._expire(now)
        self._set_gate()
        index = self._table.index
        # A scan that has just ended would always find reason for the next.
        if index.earliest <= (now if index.punctual or self._closed else -NEVER):
            self._next_poll = now
            return BREATH_SECONDS
        if self._closed:
            self._end_streams()
            return None
        if index.punctual:
            period = min(period, max(index.earliest - now, MILLISECOND))
        self._next_poll = now + period
        return period / SECOND

    def _let_poller_in(self) -> None:
        """Call this without the lock, if time `is_waiting`.

        A thread that drops the GIL only for instants, as a loop over a file does, can keep it from
        all others for good. Time would then stand still.
        """
        if self._driver_name == "thread" and not self._closed:
            sleep(BREATH_SECONDS)

    def _hasten(self, deadline: int, now: int) -> None:
        """See that the poller is in time for a deadline or a timeout that it didn't plan for."""
        if self._has_poller:
            period, leash = self._pace()
            self._time.shorten(leash)
            self._set_gate()
            if self._table.index.punctual:
                period = min(period, deadline - now)
            if now + period < self._next_poll:
                self._next_poll = now
                self._driver.wake()

    def _set_gate(self) -> None:
        ordinary = self._open and not self._later and not self._table.inherited
        self._gate = self._time.horizon if ordinary else 0

    def _on_deferral(self) -> None:
        self._set_gate()

    def _on_start(self) -> None:
        self._time.extend(self._pace()[1])
        self._set_gate()

    def _on_close(self) -> None:
        self._gate = 0
        self._time.shorten(0)

    def _after_fork(self) -> None:
        super()._after_fork()
        self._gate = 0
        if not self._closed:
            self._time.extend(NEVER)
        # Put off, since most children never touch the map.
        self._later.appendleft((self._inherit, (), False))

    def _inherit(self) -> None:
        self._table.inherited = set(self._table.stamps)
