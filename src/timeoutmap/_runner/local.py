"""A rule's states in memory."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, Generic, TypeVar

from .._core.arguments import one_of, whole_number
from .._core.clock import Clock
from .._core.deadlines import Deadlines
from .._core.durations import Duration
from .._core.index import INDEXES, IndexName
from .._core.stats import Stats
from .._memory.pacer import Pacer, Pauses
from .._memory.sweeper import Sweeper, check_backlog, check_room
from .._runtime.bus import Batch
from .._runtime.runtime import Runtime
from .announcer import Announcer
from .protocols import Input, Rule, S, View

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
        self._changing: tuple[Hashable] | None = None  # the key to mend if the step is cut short

    def refresh(self, key: Hashable, input: Input) -> bool:
        """Take an input if all is calm and it only puts a deadline off. Return whether so."""
        pacer, state = self.pacer, self.deadlines.values.get(key)
        if state is None or (now := pacer.read()) >= pacer.calm_until:
            return False
        return self._rule.refresh(state, input, now - pacer.timeline.lost_ns)

    def write(self, key: Hashable, input: Input) -> None:
        now = self.pacer.timeline.now()
        self.bring_up_to_date([key], now)
        state = self.deadlines.values.get(key)
        if self._rule.is_sign_of_life(input):
            self.deadlines.inherited.discard(key)
            if state is not None and self._rule.refresh(state, input, now):
                self.pacer.update()
                return
            if not self._view.is_live(key):
                check_room(self, now, self._max_keys)
            # The other inputs only end what these began, so they can't make the backlog grow far.
            check_backlog(self._runtime, self._max_keys)
        self._step(key, input, now)

    def bring_up_to_date(self, keys: Iterable[Hashable], now: int) -> None:
        stamps = self.deadlines.stamps
        for key in [key for key in keys if stamps.get(key, now + 1) <= now]:
            self._step(key, None, now)

    def _step(self, key: Hashable, input: Input | None, now: int) -> None:
        deadlines, self._changing = self.deadlines, (key,)
        silently, was_empty = key in deadlines.inherited, not self._view
        state, due, news, timed_out = self._rule.step(key, deadlines.values.get(key), input, now)
        if due > now:
            deadlines.values[key] = state
            deadlines.set(key, due, now)
            self.pacer.note_deadline(due)
        elif key in deadlines.stamps:
            deadlines.discard([key])
        self._announcer.announce(news, timed_out, silently)
        if silently and not self._view.is_live(key):
            deadlines.inherited.discard(key)
        if was_empty == bool(self._view):
            self._runtime.keep_alive(owes=was_empty)
        self._changing = None

    # The `Table` protocol.

    def population(self) -> int:
        return len(self._view)

    def expire(self, keys: list[Hashable], now: int) -> int:
        before = self._announcer.timeouts
        for key in keys:
            self._step(key, None, now)
        return self._announcer.timeouts - before

    def describe(self, topics: tuple[Hashable, ...]) -> Batch[Any]:
        return self._view.describe(topics)

    def repair(self) -> None:
        if self._changing:
            (key,), now = self._changing, self.pacer.timeline.now()
            state = self.deadlines.values.get(key)
            history = [] if state is None else self._rule.mend(key, state, now)
            self._announcer.announce(self._view.correct(key, history), timed_out=True)
            self._step(key, None, now)


class LocalRunner(Generic[S]):
    def __init__(
        self,
        runtime: Runtime[Any],
        rule: Rule[S],
        view: View,
        *,
        frequency: Duration | None,
        index: IndexName,
        pauses: Pauses,
        max_keys: int,
        clock: Clock | None,
    ) -> None:
        self.view = view
        self._runtime, self._lock = runtime, runtime.lock
        self._announcer = Announcer(runtime, view)
        deadlines = Deadlines[Hashable, S](INDEXES[one_of("index", index, INDEXES)]())
        timers = rule.shortest, rule.longest  # so no new timer comes before the next poll
        self._pacer = Pacer(runtime, deadlines, lambda: timers, frequency, pauses, clock)
        max_keys = whole_number("max_keys", max_keys)
        self._table = StateTable(runtime, rule, self._announcer, deadlines, self._pacer, max_keys)
        self._sweeper = Sweeper(runtime, self._table, clock)

    def heartbeat(self, key: Hashable, input: Input) -> None:
        """Do what `write` does, for an input that most often only puts a deadline off."""
        if self._lock.busy or not self._lock.run(self._table.refresh, key, input):
            self.write(key, input)

    def write(self, key: Hashable, input: Input) -> None:
        hash((key, input))  # fail now, not halfway through the rule
        if self._pacer.timeline.is_waiting:
            self._pacer.attend()
        self._runtime.write(self._table.write, (key, input))

    def read(self, keys: Callable[[], Iterable[Hashable]] | None, answer: Callable[[], R]) -> R:
        """Return the answer to a question about some keys, or all, once their timers have fired."""
        if keys is None:
            self._sweeper.catch_up_now()
        found = self._lock.run(self._answer, keys, answer)
        return found[0] if found else answer()

    def _answer(
        self, keys: Callable[[], Iterable[Hashable]] | None, answer: Callable[[], R]
    ) -> tuple[R]:
        if keys and self._pacer.read() >= self._pacer.calm_until:
            self._table.bring_up_to_date(keys(), self._pacer.timeline.now())
        return (answer(),)

    def read_state(self, key: Hashable, answer: Callable[[S | None], R]) -> R:
        return self.read(lambda: [key], lambda: answer(self._table.deadlines.values.get(key)))

    def wall_ns(self, moment: int) -> int:
        """Return the wall time of a moment that the rule has noted."""
        return self._pacer.timeline.wall(moment)

    def sweep(self) -> int:
        return self._runtime.sweep()

    def stats(self) -> Stats:
        return self.read(None, lambda: self._announcer.stats(self._pacer.timeline.stalls))
