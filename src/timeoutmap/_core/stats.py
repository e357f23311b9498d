"""The record that `stats()` returns."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Stats:
    """`keys` and `backlog` are as of now; the others count from the map's creation."""

    keys: int
    joins: int
    timeouts: int
    removals: int
    backlog: int
    """Events whose callbacks have not finished."""
    callback_errors: int
    stalls: int
    """Pauses of this process that were forgiven."""
