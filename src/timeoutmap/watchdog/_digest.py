"""A burst of alarms and all-clears, and the message that tells a person of it."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from typing import Any, Generic

from .._core.events import K_co
from .._core.masking import masked
from .._display import printable, roughly
from ._events import Down, FeedLost, FeedRestored, Recovered

_LONGEST_MESSAGE = 2000
_LONGEST_KEY, _LONGEST_REASON = 100, 300


@dataclass(frozen=True, slots=True)
class Digest(Generic[K_co]):
    """The alarms and all-clears of one window, in order. `down` keys were down when it was `made`.

    `str` gives a plain message of up to 2,000 characters, with secrets masked.
    """

    events: tuple[Down[K_co] | Recovered[K_co] | FeedLost | FeedRestored, ...]
    down: int
    made: datetime = field(default_factory=partial(datetime.now, UTC), compare=False, kw_only=True)
    _lane: Hashable = field(default=None, compare=False, repr=False, kw_only=True)

    def __str__(self) -> str:
        counts = Counter(map(_headline, self.events))
        parts = [f"{count} {what}" if is_key else what for (is_key, what), count in counts.items()]
        text = f"{', '.join(parts) or 'no news'}; {self.down} down now"
        for shown, event in enumerate(self.events):
            line, rest = f"\n{self._line(event)}", f"\nand {len(self.events) - shown} more"
            if len(text) + len(line) + len(rest) > _LONGEST_MESSAGE:
                return text + rest
            text += line
        return text

    def _line(self, event: Any) -> str:
        if isinstance(event, FeedRestored):
            return f"The feed is back after {roughly(event.silent_for.total_seconds())} of silence"
        still = "still " if getattr(event, "reminder", 0) else ""
        if isinstance(event, FeedLost):
            return f"The feed is {still}lost: {self._silence(event.last_seen)}"
        key = _harmless(event.key)
        key = key if len(key) <= _LONGEST_KEY else f"{key[:_LONGEST_KEY]}…"
        if isinstance(event, Recovered):
            return f"{key} recovered after {roughly(event.down_for.total_seconds())} down"
        if event.reason is not None:
            why = _harmless(event.reason.strip()) or "it failed"
            # The end of a job's output is what has the error.
            why = why if len(why) <= _LONGEST_REASON else f"…{why[-_LONGEST_REASON:]}"
        elif event.started:
            why = f"it started {self._since(event.started)} ago, and has not finished"
        else:
            why = self._silence(event.last_seen)
        return f"{key} is {still}down: {why}"

    def _silence(self, last_seen: datetime | None) -> str:
        return f"nothing heard for {self._since(last_seen)}" if last_seen else "never heard from"

    def _since(self, moment: datetime) -> str:
        return roughly(max((self.made - moment).total_seconds(), 0))


def lane_of(event: object) -> Hashable:
    """Each callback's digests have a lane of their own, so one that hangs holds up no other."""
    return event._lane if isinstance(event, Digest) else getattr(event, "key", None)  # noqa: SLF001


def _headline(event: object) -> tuple[bool, str]:
    """Return whether an event is of a key, and the words under which it is counted."""
    if isinstance(event, Down):
        return True, "still down" if event.reminder else "went down"
    if isinstance(event, Recovered):
        return True, "recovered"
    return False, "feed lost" if isinstance(event, FeedLost) else "feed restored"


def _harmless(value: object) -> str:
    """Secrets are masked first, since an escape or a cut could hide their shape."""
    return printable(masked(value if isinstance(value, str) else repr(value)))
