"""What a job's state notes of its attempts. The fields are stored by their position."""

from typing import NamedTuple, TypeAlias

HISTORY = 20


class Attempt(NamedTuple):
    """A slot that has been begun and isn't done."""

    slot_us: int
    number: int = 0
    failures: int = 0
    deaths: int = 0
    token: str = ""  # of the run that is under way, if one is
    until_us: int | None = None  # when its lease ends, or else when to try again
    claimed_us: int = 0
    request: int = 0  # which of the job's `run_now` requests this is, if it is one


class Outcome(NamedTuple):
    """How an attempt ended. Its times count from the claim, so that no two clocks are compared."""

    error: str | None
    started_after_us: int = 0
    finished_after_us: int = 0
    is_cut_short: bool = False  # it stopped for the loss of its lease, so the slot isn't done


Entry: TypeAlias = tuple[int, int, int, int, str | None, bool]
"""An ended attempt: its slot, its number, its start and end, its error, and if it was by hand.

It is no class of its own, since each claim of a stored job would have to make twenty of them.
"""
