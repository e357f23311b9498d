"""What a runner needs of a rule."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

from .._runtime.bus import Batch

S = TypeVar("S")

Input: TypeAlias = tuple[Any, ...]
"""What a caller has said about a key. Only the rule knows what it means."""

News: TypeAlias = list[tuple[Any, tuple[Hashable, ...]]]
"""Events, each with the topics whose listeners hear it."""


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

    def step(self, key: Hashable, state: S | None, input: Input | None, now: int) -> Outcome[S]:
        """Bring a key up to `now`, and then take any input. This may change `state` in place."""

    def refresh(self, state: S, first: Any, second: Any, now: int) -> bool:
        """Take a heartbeat if all it does is put a deadline off, and return whether that was so.

        No timer is due. A heartbeat has two details, whose meaning is the rule's.
        """

    def heartbeat(self, first: Any, second: Any) -> Input:
        """Return any other heartbeat as an input."""

    def seen_ns(self, state: S) -> int:
        """Return the wall time of a live key's last sign of life."""

    def is_sign_of_life(self, input: Input) -> bool:
        """Return whether an input makes its key live."""

    def begins_something(self, input: Input) -> bool:
        """Return whether inputs like this one could give events without end."""

    def mend(self, key: Hashable, state: S, now: int) -> list[Any]:
        """Make a state whole after a step was cut short. Return the events that lead to it."""


class View(Protocol):
    """What the events add up to, such as who is in which room. It answers the reads."""

    def apply(self, event: Any) -> None: ...

    def is_live(self, key: Hashable) -> bool: ...

    def __len__(self) -> int:
        """Return how many keys are live."""

    def describe(
        self, topics: tuple[Hashable, ...], seen_ns: Callable[[Hashable], int]
    ) -> Batch[Any]:
        """Return the events that lead from nothing to the present state of some topics.

        `seen_ns` gives the wall time of a live key's last sign of life.
        """

    def correct(self, key: Hashable, history: list[Any]) -> News:
        """Return the news that makes the view of a key what `history` leads to from nothing."""
