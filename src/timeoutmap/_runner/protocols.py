"""What a runner needs of a rule."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

from .._runtime.bus import Batch

if TYPE_CHECKING:
    from .._sharing.outbox import Writes
    from .._sharing.steps import Steps

S = TypeVar("S")

Input: TypeAlias = tuple[Any, ...]
"""What a caller has said about a key. Only the rule knows what it means."""

News: TypeAlias = list[tuple[Any, tuple[Hashable, ...]]]
"""Events, each with the topics whose listeners hear it. Those of the topic `None` hear all."""


class Outcome(NamedTuple, Generic[S]):
    state: S
    due: int  # when time alone next changes the state. If that has come, the key is forgotten.
    news: News
    timed_out: bool  # whether the key has stopped being live because it fell silent


class Rule(Protocol[S]):
    """One key's behaviour. It reads no clock, and knows nothing of other keys."""

    shortest: int
    longest: int
    """The range of its timers, which sets the pace of the polls."""

    def step(self, key: Hashable, state: S | None, input: Input | None, now: int) -> Outcome[S]:
        """Bring a key up to `now`, and then take any input. This may change `state` in place."""

    def refresh(self, state: S, input: Input, now: int) -> bool:
        """Take an input if all it does is put a deadline off, and return whether that was so."""

    def is_sign_of_life(self, input: Input) -> bool:
        """Return whether an input makes its key live."""

    def mend(self, key: Hashable, state: S, now: int) -> list[Any]:
        """Make a state whole after a step was cut short. Return the events that lead to it."""


class View(Protocol):
    """What the events add up to, such as who is in which room. It answers the reads."""

    def apply(self, event: Any) -> None: ...

    def is_live(self, key: Hashable) -> bool: ...

    def __len__(self) -> int:
        """Return how many keys are live."""

    def describe(self, topics: tuple[Hashable, ...]) -> Batch[Any]:
        """Return the events that lead from nothing to the present state of some topics."""

    def correct(self, key: Hashable, history: list[Any]) -> News:
        """Return the news that makes the view of a key what `history` leads to from nothing."""


class Change(NamedTuple):
    """What a stored state says to a process that follows the log."""

    details: Any  # what reads need beyond the view; false if there is nothing to keep
    news: News
    timed_out: bool


class StoredRule(Protocol):
    """A rule whose states are text in a store."""

    def writes(self, steps: "Steps") -> "Writes[Any]": ...

    def encode_input(self, input: Input) -> Any:
        """Return a write for the outbox, or refuse what can't be stored."""

    def latest(self, key: Hashable, text: str) -> Change:
        """Return the change that led to a state."""

    def history(self, key: Hashable, text: str) -> Change:
        """Return a change that leads from nothing to a state."""
