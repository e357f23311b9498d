"""When each thing about a stored person was last set or ended."""

from typing import Any

from ..._engine.stored_rule import Case
from .layout import split_value


class Ledger:
    """The stamps that the store has, overlaid with those of the calls that a visit has taken.

    It also lists what those calls and the due timers have touched. Nothing else can have changed,
    so nothing else is compared afterwards, however many rooms and devices the person has.

    A device has several part names, one for each flag. Here it goes by the plain one.
    """

    def __init__(self, case: Case) -> None:
        self._case = case
        self.stamps: dict[str, int] = {}  # of the parts that this visit has set
        self.removals: dict[str, int] = {}  # of the ends that this visit has taken
        self.seen: dict[str, int] = {}  # the wall times of the timers that it has started
        self.devices: dict[Any, None] = {}
        self.holds: dict[tuple[Any, Any], None] = {}
        self.typing: dict[Any, None] = {}

    def set_at(self, name: str) -> int:
        return self.stamps.get(name) or split_value(self._case.known.parts.get(name, "0"))[0]

    def ended_at(self, *names: str) -> int:
        """Return the stamp of the latest removal that has one of these names."""
        return max(self.removals.get(name) or self._case.removals.get(name, 0) for name in names)

    def seen_in_store(self, *names: str) -> int:
        """Return the wall time of the latest refresh of these parts. A refresh leaves no stamp."""
        rows = self._case.rows
        seen = max(rows[name].seen if name in rows else 0 for name in names)
        return seen if seen <= self._case.time.wall else 0  # or the store's clock was set back

    def note_timer(self, name: str, made_us: int, seen: int) -> None:
        self.stamps[name], self.seen[name] = made_us, seen

    def note_end(self, name: str, made_us: int) -> None:
        if made_us > self.ended_at(name):
            self.removals[name] = made_us
