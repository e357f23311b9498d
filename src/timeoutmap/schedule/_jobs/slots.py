"""Walking over the slots that have piled up, of which there may be millions."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import TypeAlias

After: TypeAlias = Callable[[int], int | None]
"""Returns the first slot after a time, in microseconds."""

_COUNTED = 1000


def first_slots(after: After, slot_us: int, bound_us: int) -> list[int]:
    """Return `slot_us` and the slots that follow it up to `bound_us`, but 1,000 more at most."""
    return list(islice(_walk(after, slot_us, bound_us), _COUNTED + 1))


def last_slot(after: After, slot_us: int, bound_us: int) -> tuple[int, int]:
    """Return the last slot up to `bound_us`, and about how many lie before it from `slot_us` on."""
    slots = first_slots(after, slot_us, bound_us)
    if len(slots) <= _COUNTED:
        return slots[-1], len(slots) - 1
    # Bisect. Invariant: `low` is a slot, and none lies in (high, bound_us].
    low, high = slots[-1], bound_us
    while low < high:
        found = after(middle := (low + high) // 2)
        low, high = (low, middle) if found is None or found > bound_us else (found, high)
    return low, round((low - slot_us) * _COUNTED / (slots[-1] - slot_us))


def _walk(after: After, slot_us: int | None, bound_us: int) -> Iterator[int]:
    while slot_us is not None and slot_us <= bound_us:
        yield slot_us
        slot_us = after(slot_us)
