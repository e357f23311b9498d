"""Trying a compare-and-set again when another process has got in between."""

import random
from collections.abc import Callable
from time import monotonic, sleep
from typing import TypeVar

from .._core.errors import StoreUnavailable
from .protocols import PATIENCE_SECONDS

R = TypeVar("R")


class LostRace(StoreUnavailable):
    """The store answers, but has refused a write."""

    def __init__(self, message: str, versions: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.versions = versions or {}  # of the records that weren't written, as read, by id


def persist(attempt: Callable[[], R], seconds: float = PATIENCE_SECONDS) -> R:
    """Repeat an attempt that loses races, for `seconds` at most.

    While the versions change, others are getting through, and our turn will come. If they stay the
    same, a record is locked, so we give up as soon as we would on a store that doesn't answer.
    """
    began = changed = monotonic()
    ends, versions = began + seconds, dict[str, str]()
    while True:
        try:
            return attempt()
        except LostRace as lost:
            now = monotonic()
            if lost.versions != versions:
                changed, versions = now, lost.versions
            if now >= min(ends, changed + PATIENCE_SECONDS):
                raise
        # Rivals stay in step unless their pauses differ by about as much as an attempt takes.
        sleep(random.random() * min(max(now - began, 0.005), 1))
        began = monotonic()
