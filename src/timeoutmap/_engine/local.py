"""A rule's states in memory."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, Generic, TypeVar

from .._core.clock import Timeline
from .._core.deadlines import INDEXES, Deadlines, IndexName
from .._core.durations import NEVER, Duration
from .._core.errors import one_of, whole_number
from .._core.events import Stats
from .._map.pacer import Pacer, Pauses
from .._map.sweeper import Sweeper, check_backlog, check_room
from .._runtime.bus import Batch
from .._runtime.runtime import Runtime
from .announcer import Announcer
from .rule import Input, Rule, S, View

R = TypeVar("R")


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
        if self._rule.is_sign_of_life(input):
            self._adopt(key)
            if not self._view.is_live(key):
                check_room(self, now, self._max_keys)
        if self._rule.begins_something(input):
            check_backlog(self._runtime, self._max_keys)
        self._step(key, input, now)

    def beat(self, key: Hashable, first: Any, second: Any) -> None:
        pacer, now = self.pacer, self.pacer.timeline.now()
        self.bring_up_to_date((key,), now)
        state = self.deadlines.values.get(key)
        if state is None or not self._rule.refresh(state, first, second, now):
            self.write(key, self._rule.heartbeat(first, second))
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
        silently, was_empty = key in deadlines.inherited, not self._view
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
        return self._view.describe(topics, lambda key: rule.seen_ns(states[key]))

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


class LocalRunner(Generic[S]):
    __slots__ = (
        "_announcer",
        "_deadlines",
        "_lock",
        "_pacer",
        "_refresh",
        "_runtime",
        "_sweeper",
        "_table",
        "is_calm",
        "view",
        "wall_ns",
    )

    def __init__(
        self,
        runtime: Runtime[Any],
        make_rule: Callable[[Timeline], Rule[S]],
        view: View,
        *,
        frequency: Duration | None,
        index: IndexName,
        pauses: Pauses,
        max_keys: int,
    ) -> None:
        self.view = view
        self._runtime, self._lock = runtime, runtime.lock
        self._announcer = Announcer(runtime, view)
        deadlines = Deadlines[Hashable, S](INDEXES[one_of("index", index, INDEXES)]())

        def timers() -> tuple[int, int]:
            return rule.shortest_ns, rule.longest_ns

        self._pacer = Pacer(runtime, deadlines, timers, frequency, pauses, checks_inherited=True)
        self.wall_ns = self._pacer.timeline.wall
        rule = make_rule(self._pacer.timeline)
        self._deadlines, self._refresh = deadlines, rule.refresh
        max_keys = whole_number("max_keys", max_keys)
        self._table = StateTable(runtime, rule, self._announcer, deadlines, self._pacer, max_keys)
        self._sweeper = Sweeper(runtime, self._table)
        self.is_calm = self._sweeper.is_calm

    @property
    def states(self) -> dict[Hashable, S]:
        """Only an answer that is given to `read` may look at these."""
        return self._deadlines.values

    def begin_with(self, key: Hashable) -> None:
        """Give a key of the rule's own its first timer. Unlike a write, this starts nothing."""
        self._lock.run(self._table.begin_with, key)

    def heartbeat(self, key: Hashable, first: Any, second: Any) -> None:
        """Take a heartbeat, which most often only puts a deadline off."""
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
                    if refresh(state, first, second, now):
                        return
            finally:
                lock.busy = False
                try:
                    mutex.release()
                except RuntimeError:  # Ctrl-C came before the lock did
                    lock.busy = True
                if lock.deferred:
                    lock.run_deferred()
        self._write(self._table.beat, key, first, second)

    def write(self, key: Hashable, input: Input) -> None:
        self._write(self._table.write, key, input)

    def _write(self, step: Callable[..., None], *args: Any) -> None:
        hash(args)  # fail now, not halfway through the rule
        if self._pacer.timeline.is_waiting:
            self._pacer.attend()
        self._runtime.write(step, args)

    def read(self, keys: Callable[[], Iterable[Hashable]] | None, answer: Callable[[], R]) -> R:
        """Return the answer to a question about some keys, or all, once their timers have fired."""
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

    def read_states(self, keys: list[Hashable], answer: Callable[[S | None], R]) -> list[R]:
        deadlines = self._deadlines
        return self.read(lambda: keys, lambda: [answer(deadlines.values.get(k)) for k in keys])

    def sweep(self) -> int:
        return self._runtime.sweep()

    def stats(self) -> Stats:
        return self.read(None, lambda: self._announcer.stats(self._pacer.timeline.stalls))
