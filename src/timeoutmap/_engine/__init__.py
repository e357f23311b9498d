"""Runs a pure rule for each key, in memory or on a store. `Presence` and `Watchdog` use it.

They talk to a `RuleRunner`. That is a `LocalRunner`, which has the states and runs a `Rule` on
them, or a `StoredRunner`, which runs a `StoredRule` on the states in a store. Either way the rule's
news goes through an `Announcer`, which keeps the `View` that answers most reads.
"""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, TypeVar

from .._core.deadlines import INDEXES, IndexName
from .._core.durations import Duration, nanoseconds
from .._core.errors import one_of, whole_number
from .._core.events import Stats
from .._core.retry import Retry, check_retry
from .._runtime.listeners import Batch, Callback, Subscription
from .._runtime.runtime import Runtime
from .._runtime.waiting import Waiter
from .._runtime.windows import Gathering
from .._stores.codec import check_name

R = TypeVar("R")

Input: TypeAlias = tuple[Any, ...]
"""What a caller has said about a key: a call, and its arguments. Only the rule knows the calls."""

News: TypeAlias = list[tuple[Any, tuple[Hashable, ...]]]
"""Events, each with the topics whose listeners hear it."""


class View(Protocol):
    """What the events add up to, such as who is in which room. It answers the reads."""

    def apply(self, event: Any) -> None: ...

    def is_live(self, key: Hashable) -> bool: ...

    def __len__(self) -> int:
        """Return how many keys are live."""

    def describe(
        self, topics: tuple[Hashable, ...], detail_of: Callable[[Hashable], Any]
    ) -> Batch[Any]:
        """Return the events that lead from nothing to the present state of some topics.

        `detail_of` gives the rule's `snapshot_detail` of a key.
        """

    def correct(self, key: Hashable, history: list[Any]) -> News:
        """Return the news that makes the view of a key what `history` leads to from nothing."""


V = TypeVar("V", bound=View)
V_co = TypeVar("V_co", bound=View, covariant=True)


@dataclass(frozen=True)
class Setup:
    """The options that `Presence` and `Watchdog` hand on to their runner."""

    store: object
    name: str
    pauses: Any  # for a store, only if it doesn't have the map yet
    lease: Duration
    retry: Retry
    frequency: Duration | None
    index: IndexName
    max_keys: int

    def __post_init__(self) -> None:
        # A program's store may be optional, and a mistake should show both with it and without.
        check_name("name", self.name)
        nanoseconds("lease", self.lease)
        check_retry(self.retry)
        one_of("index", self.index, INDEXES)
        whole_number("max_keys", self.max_keys)


class RuleRunner(Protocol[V_co]):
    """A rule's states, wherever they are."""

    @property
    def view(self) -> V_co:
        """Look at it only within `read`, or once if `is_calm`."""

    def write(self, key: Hashable, input: Input) -> None: ...

    def heartbeat(self, key: Hashable, input: Input) -> None:
        """Do what `write` does, for an input that most often only puts a deadline off."""

    def is_calm(self) -> bool:
        """Return whether it is plain, without the lock, that the view is up to date."""

    def read(self, keys: Callable[[], Iterable[Hashable]] | None, answer: Callable[[], R]) -> R:
        """Return the answer to a question about some keys, or all. This takes no round trip."""

    def read_state(self, key: Hashable, answer: Callable[[Any], R]) -> R:
        """Do the same for one key's state, which is `None` or in the form that the rule has."""

    async def look_up(self, keys: list[Any], waiter: Waiter, *, insist: bool) -> dict[Any, Any]:
        """Return how the rule describes those of some keys that exist, as of this moment.

        That comes after our own writes. Unless we `insist`, it doesn't wait for those that keep
        losing a race with another process.
        """

    async def catch_up(self, waiter: Waiter) -> None:
        """Fire the timers that are due, and bring the view up to date."""

    def join_group(
        self,
        name: str,
        callback: Callback,
        *,
        catches_up: bool = False,
        gathering: Gathering | None = None,
    ) -> Subscription:
        """A group that `catches_up` begins with what stands, when it is new and after a gap."""

    def sweep(self) -> int: ...

    def stats(self) -> Stats: ...


class Announcer:
    """Keeps the view, counts the keys that come and go, and tells the listeners, in one step."""

    __slots__ = ("_joins", "_removals", "_runtime", "timeouts", "view")

    def __init__(self, runtime: Runtime[Any], view: View) -> None:
        self._runtime, self.view = runtime, view
        self._joins = self.timeouts = self._removals = 0

    def announce(self, news: News, timed_out: bool, silently: bool = False) -> None:
        view, bus = self.view, self._runtime.bus
        self.timeouts += timed_out and not silently
        for event, topics in news:
            before = len(view)
            view.apply(event)
            if silently:
                continue
            if (grown := len(view) - before) > 0:
                self._joins += 1
            elif grown:
                self._removals += not timed_out
            if bus.audiences and topics:
                bus.publish_across(topics, event)

    def stats(self, stalls: int) -> Stats:
        counts, delivery = (self._joins, self.timeouts, self._removals), self._runtime.delivery
        return Stats(len(self.view), *counts, delivery.backlog, self._runtime.caller.errors, stalls)
