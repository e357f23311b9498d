"""A rule's states in memory."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from .._core.clock import Timeline
from .._core.deadlines import INDEXES, Deadlines
from .._core.durations import NEVER
from .._core.errors import InvalidValue
from .._core.events import Stats
from .._map.pacer import Pacer
from .._map.sweeper import Sweeper, check_backlog, check_room, left_to_parent
from .._runtime.listeners import Batch, Callback, Subscription
from .._runtime.runtime import Runtime
from .._runtime.waiting import Waiter
from .._runtime.windows import Gathering
from . import Announcer, Input, News, Setup, V

R = TypeVar("R")
S = TypeVar("S")


class Outcome(NamedTuple, Generic[S]):
    state: S | None  # `None` if nothing is left to keep
    due: int  # when time alone next changes the state
    news: News
    timed_out: bool  # whether the key has timed out
    affected: Sequence[Hashable] = ()  # other keys that must now be brought up to date


class Rule(Protocol[S]):
    """One key's behaviour in memory. It reads no clock, and its times are nanoseconds."""

    shortest_ns: int
    longest_ns: int
    """The range of its usual timers, which sets the pace of the polls. A step may widen it."""

    signs_of_life: frozenset[Any]
    """The calls that make their key live."""

    beginnings: frozenset[Any]
    """The calls that could give events without end, and so are refused while too many wait."""

    def step(self, key: Hashable, state: S | None, input: Input | None, now: int) -> Outcome[S]:
        """Bring a key up to `now`, and then take any input. This may change `state` in place."""

    def refresh(self, state: S, heartbeat: Input, now: int) -> bool:
        """Take a heartbeat if all it does is put a deadline off, and return whether that was so.

        No timer is due.
        """

    def held(self) -> Iterable[Hashable]:
        """Return the keys that may be waiting for a wall time, and so need a step after a pause."""

    def describe(self, key: Hashable, state: S) -> Any:
        """Return what a caller who looks the key up is told."""

    def snapshot_detail(self, key: Hashable, state: S) -> Any:
        """Return what a snapshot says of a key that changes too often for the view to keep it."""

    def mend(self, key: Hashable, state: S, now: int) -> list[Any]:
        """Make a state whole after a step was cut short. Return the events that lead to it."""


class StateTable(Generic[S]):
    """Each key's state is its value, and its stamp is never after the state's next timer.

    The methods are steps.
    """

    def __init__(
        self,
        runtime: Runtime[Any],
        rule: Rule[S],
        announcer: Announcer,
        deadlines: Deadlines[Hashable, S],
        pacer: Pacer,
        max_keys: int,
    ) -> None:
        self.deadlines, self.pacer = deadlines, pacer
        self._runtime, self._rule, self._max_keys = runtime, rule, max_keys
        self._announcer, self._view = announcer, announcer.view
        # Keys of the rule's own. Any other key's step may change them, and they may give events
        # even if no key is live.
        self._own_keys: list[Hashable] = []
        # The key to mend if the step is cut short, and the input that it was taking.
        self._changing: tuple[Hashable, Input | None] | None = None

    def write(self, key: Hashable, input: Input) -> None:
        self.bring_up_to_date((key,), now := self.pacer.timeline.now())
        if input[0] in self._rule.signs_of_life:
            self._adopt(key)
            if not self._view.is_live(key):
                check_room(self, now, self._max_keys)
        if input[0] in self._rule.beginnings:
            check_backlog(self._runtime, self._max_keys)
        self._step(key, input, now)

    def beat(self, key: Hashable, input: Input) -> None:
        """A heartbeat that only puts a deadline off counts however many events await callbacks."""
        pacer, now = self.pacer, self.pacer.timeline.now()
        self.bring_up_to_date((key,), now)
        state = self.deadlines.values.get(key)
        if state is None or not self._rule.refresh(state, input, now):
            self.write(key, input)
            return
        self._adopt(key)
        if pacer.calm_until <= now < self.deadlines.index.earliest:
            pacer.update()

    def _adopt(self, key: Hashable) -> None:
        """In a forked child, a key's events are the parent's to issue until the child writes."""
        if inherited := self.deadlines.inherited:
            inherited.difference_update((key, *self._own_keys))

    def bring_up_to_date(self, keys: Iterable[Hashable], now: int) -> None:
        stamps = self.deadlines.stamps
        for key in [key for key in keys if stamps.get(key, NEVER) <= now]:
            self._step(key, None, now)

    def _step(self, key: Hashable, input: Input | None, now: int) -> None:
        deadlines, self._changing = self.deadlines, (key, input)
        silently, was_empty = key in left_to_parent(self._runtime, deadlines), not self._view
        rule, paced_for_ns = self._rule, self._rule.shortest_ns
        state, due, news, timed_out, affected = rule.step(
            key, deadlines.values.get(key), input, now
        )
        if state is not None:
            deadlines.values[key] = state
            deadlines.set(key, due, now)
            if due - now < paced_for_ns:  # then the poller may not be in time for it
                self.pacer.hasten(due, now)
            else:
                self.pacer.note_deadline(due)
        elif key in deadlines.stamps:
            deadlines.discard(key)
        self._announcer.announce(news, timed_out, silently)
        if silently and not (self._view.is_live(key) or key in self._own_keys):
            deadlines.inherited.discard(key)
        if was_empty == bool(self._view) and not self._own_keys:
            self._runtime.keep_alive(owes=was_empty)
        self._changing = None
        for other in affected:
            self._step(other, None, now)

    def begin_with(self, key: Hashable) -> None:
        self._own_keys.append(key)
        self._step(key, None, self.pacer.timeline.now())
        self._runtime.keep_alive(owes=True)

    # The `Table` protocol.

    def population(self) -> int:
        return len(self._view)

    def expire(self, keys: list[Hashable], now: int) -> int:
        before = self._announcer.timeouts
        for key in keys:
            self._step(key, None, now)
        return self._announcer.timeouts - before

    def describe(self, topics: tuple[Hashable, ...]) -> Batch[Any]:
        rule, states = self._rule, self.deadlines.values
        return self._view.describe(topics, lambda key: rule.snapshot_detail(key, states[key]))

    def after_pause(self) -> None:
        now = self.pacer.timeline.now()
        for key in self._rule.held():
            self.deadlines.set(key, now, now)
            self.pacer.note_deadline(now)

    def repair(self) -> None:
        if self._changing:
            self._mend(*self._changing)
        for key in self._own_keys:
            self._mend(key, None)
        self._runtime.keep_alive(owes=bool(self._own_keys or self._view))

    def _mend(self, key: Hashable, input: Input | None) -> None:
        state, now = self.deadlines.values.get(key), self.pacer.timeline.now()
        history = [] if state is None else self._rule.mend(key, state, now)
        # A key that has gone by a caller's word was removed, and didn't time out.
        timed_out = not history and input is None and self._view.is_live(key)
        self._announcer.announce(self._view.correct(key, history), timed_out)
        self._step(key, None, now)


class LocalRunner(Generic[S, V]):
    """The `RuleRunner` in memory."""

    def __init__(
        self,
        runtime: Runtime[Any],
        make_rule: Callable[[Timeline], Rule[S]],
        view: V,
        setup: Setup,
    ) -> None:
        self.view = view
        self._runtime, self._lock = runtime, runtime.lock
        self._announcer = Announcer(runtime, view)
        self._deadlines = deadlines = Deadlines[Hashable, S](INDEXES[setup.index]())

        def timers() -> tuple[int, int]:
            return rule.shortest_ns, rule.longest_ns

        self._pacer = pacer = Pacer(
            runtime, deadlines, timers, setup.frequency, setup.pauses, checks_inherited=True
        )
        self._rule = rule = make_rule(pacer.timeline)
        self._refresh = rule.refresh
        self._table = StateTable(runtime, rule, self._announcer, deadlines, pacer, setup.max_keys)
        self._sweeper = Sweeper(runtime, self._table)
        self.is_calm = self._sweeper.is_calm

    def begin_with(self, key: Hashable) -> None:
        """Give a key of the rule's own its first timer. Unlike a write, this starts nothing."""
        self._lock.run(self._table.begin_with, key)

    def heartbeat(self, key: Hashable, input: Input) -> None:
        lock = self._lock
        if not (lock.busy or lock.queued):
            # `lock.run` would cost as much as all the rest. `StateLock` gives the rules for this.
            mutex = lock.mutex
            try:
                lock.busy = True
                mutex.acquire()
                lock.busy = True
                pacer, refresh, deadlines = self._pacer, self._refresh, self._deadlines
                read, state = pacer.read, deadlines.values.get(key)
                if deadlines.inherited and key in deadlines.inherited:
                    state = None  # it has to be adopted first
                if state is not None and (now := read()) < pacer.calm_until:
                    if pacer.timeline.lost_ns:
                        now -= pacer.timeline.lost_ns
                    if refresh(state, input, now):
                        return
            finally:
                lock.busy = False
                try:
                    mutex.release()
                except RuntimeError:  # Ctrl-C came before the lock did
                    lock.busy = True
                if lock.deferred:
                    lock.run_deferred()
        self._write(self._table.beat, key, input)

    def write(self, key: Hashable, input: Input) -> None:
        self._write(self._table.write, key, input)

    def _write(self, step: Callable[..., None], *args: Any) -> None:
        hash(args)  # fail now, not halfway through the rule
        if self._pacer.timeline.is_waiting:
            self._pacer.attend()
        self._runtime.write(step, args)

    def read(self, keys: Callable[[], Iterable[Hashable]] | None, answer: Callable[[], R]) -> R:
        """The keys' timers fire first."""
        if keys is None:
            self._sweeper.catch_up_now()
        elif self._pacer.timeline.is_waiting:
            self._pacer.attend()
        found = self._lock.run(self._answer, keys, answer)
        return found[0] if found else answer()

    def _answer(
        self, keys: Callable[[], Iterable[Hashable]] | None, answer: Callable[[], R]
    ) -> tuple[R]:
        if keys and self._pacer.read() >= self._pacer.calm_until:
            self._table.bring_up_to_date(keys(), self._pacer.timeline.now())
        return (answer(),)

    def read_state(self, key: Hashable, answer: Callable[[S | None], R]) -> R:
        return self.read(lambda: [key], lambda: answer(self._deadlines.values.get(key)))

    async def look_up(self, keys: list[Any], waiter: Waiter, *, insist: bool) -> dict[Any, Any]:
        def describe() -> dict[Any, Any]:
            states = self._deadlines.values
            return {key: self._rule.describe(key, states[key]) for key in keys if key in states}

        return self.read(lambda: keys, describe)

    async def catch_up(self, waiter: Waiter) -> None:
        self._sweeper.catch_up_now()

    def join_group(
        self,
        name: str,
        callback: Callback,
        *,
        catches_up: bool = False,
        gathering: Gathering | None = None,
    ) -> Subscription:
        raise InvalidValue("a group is for several processes, and so needs a store; pass store=")

    def sweep(self) -> int:
        return self._runtime.sweep()

    def stats(self) -> Stats:
        return self.read(None, lambda: self._announcer.stats(self._pacer.timeline.stalls))
