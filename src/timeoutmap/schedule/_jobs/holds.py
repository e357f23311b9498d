"""Which of the processes that declare a job has the say. These rules read no clock and no store."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

_DEAD_KEPT = 5


class Hold(NamedTuple):
    """A started process's claim that its declaration should stand. The greatest is the newest."""

    since_us: int
    holder: str
    joined: int  # the registry's serial when the holder was last entered there


IsLive: TypeAlias = Callable[[Hold], bool]


def without(holds: tuple[Hold, ...], holder: str) -> tuple[Hold, ...]:
    return tuple(each for each in holds if each.holder != holder)


def with_hold(holds: tuple[Hold, ...], hold: Hold, is_live: IsLive) -> tuple[Hold, ...]:
    if not holds:
        return (hold,)
    # A process that was only frozen comes back, and takes the lack of its hold for a `remove`.
    # So the last few holds of those that seem dead are kept.
    others = without(holds, hold.holder)
    dropped = [each for each in others if not is_live(each)][:-_DEAD_KEPT]
    return tuple(sorted({hold, *others}.difference(dropped)))
