"""What a store must do: atomic steps, and no more. Times are milliseconds on the store's clock.

Keys and values are ASCII text without tabs or line ends (see `codec`); "" is no value. Any step may
be repeated by a client that lost the reply, and must then do no harm and give the same answer.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol, TypeAlias

from .._core.errors import IncompatibleStore, StoreUnavailable

FORMAT = 1
PATIENCE_SECONDS = 1.5
BATCH = 1000
BATCH_BYTES = 2_000_000

LOG_EVENTS = 250_000
"""The log keeps this many events, or four for each key at the map's peak if that is more."""

LOG_BYTES, LOG_GRACE_MS = 64_000_000, 600_000
"""Big values mustn't fill the store: beyond this size, the log drops what is older than this."""

Mode: TypeAlias = Literal["always", "if-present", "if-absent"]


class Terms(NamedTuple):
    """What all users of a map must agree on."""

    kind: str  # "map" or "presence"
    pauses: str


class Beat(NamedTuple):
    """What a heartbeat says beside its key. An empty field is left as it was."""

    value: str = ""
    timeout: int = 0
    seen_at: int = 0


class Row(NamedTuple):
    """A key is present up to and including its `deadline`, since the clock is rounded down."""

    key: str
    deadline: int  # in the map's time, which is wall time less the forgiven pauses
    seen: int  # in wall time
    value: str


class Revision(NamedTuple):
    """Replace a key's value if it is still `old`. An empty value stands for an absent key."""

    key: str
    old: str
    new: str
    deadline: int
    logged: bool


class Entry(NamedTuple):
    """One step's events, a line each: kind, key, seen and value, separated by tabs.

    The events have consecutive ids, up to `last`. Ids start from the clock, so they don't repeat
    after a loss. A reader whose cursor is not the next entry's `previous` has missed something.
    """

    previous: int
    last: int
    total: int  # the events logged so far
    text: str


class Summary(NamedTuple):
    terms: Terms
    wall: int
    now: int
    last: int
    total: int
    live: int
    joins: int
    timeouts: int
    removals: int
    stalls: int


class Swept(NamedTuple):
    due: list[str]
    last: int
    wait: int | None  # until the next deadline


class StoreFull(StoreUnavailable):
    """The store refreshed the keys that it had, and has no room for those in `refused`."""

    refused: Collection[str] = ()


class Keys(Protocol):
    """One map: keys with deadlines, and a log.

    A step that writes creates the map if need be, and lets its time run on for `max_advance_ms`.
    """

    def summary(self) -> Summary | None: ...

    def get(self, keys: Sequence[str]) -> tuple[int, int, list[Row]]:
        """Return the map's time, the wall time, and the keys' rows, overdue or not."""

    def scan(self, position: str, limit: int) -> tuple[int, list[Row], str]:
        """Return the map's time, about `limit` rows, and where to go on. "" starts and ends."""

    def log(self, after: int) -> tuple[int, list[Entry]]:
        """Return the log's last id, and some of the entries that end after `after`."""

    def tail(self, count: int) -> list[Entry]:
        """Return the last entries, newest first."""

    def write(
        self, beats: Mapping[str, Beat | None], mode: Mode, timeout: int, max_advance_ms: int
    ) -> list[str | None]:
        """Record heartbeats. Unless `mode` is "always", return the old values; `None` if absent."""

    def take(self, keys: Sequence[str], max_advance_ms: int) -> list[Row]:
        """Remove keys, and return the rows of those that were present."""

    def sweep(self, max_advance_ms: int) -> Swept:
        """Find a batch of overdue keys. Time them out, unless this is presence."""

    def revise(self, revisions: Sequence[Revision], max_advance_ms: int) -> list[bool]: ...


class Record(NamedTuple):
    id: str
    version: str  # a random token, so a writer can recognise its own write
    wake: int | None
    task: str
    body: str


class Swap(NamedTuple):
    """Replace or delete a record if its version is still `expected`. "" expects no record."""

    id: str
    expected: str
    new: Record | None


class Records(Protocol):
    """One set of versioned records, each with a wake time. Reads also return the store's time."""

    def get(self, ids: Sequence[str]) -> tuple[int, list[Record]]: ...

    def scan(self, position: str) -> tuple[list[Record], str]:
        """Return some records, and where to go on. "" starts and ends."""

    def due(
        self, skip: Collection[str], limit: int, now: int | None
    ) -> tuple[int, list[Record], int | None]:
        """Return the earliest due records whose task is not in `skip`, and the next wake time.

        `now` stands in for the store's time under a manual clock.
        """

    def swap(self, swaps: Sequence[Swap]) -> list[bool]: ...


class Store(Protocol):
    label: str
    """Says which store this is, without a password."""

    gather_seconds: float
    """How long heartbeats should wait for others to share a step with."""

    def keys(self, name: str, terms: Terms | None) -> Keys:
        """Return a map. Without `terms`, it can only be read."""

    def records(self, space: str) -> Records: ...

    def names(self) -> tuple[list[str], list[str]]:
        """Return the names of the maps, and of the sets of records."""

    def close(self) -> None:
        """Let go of connections. The next step opens them again."""


def newer_format(label: str, found: object) -> IncompatibleStore:
    return IncompatibleStore(
        f"{label} holds format {found}, and this version of timeoutmap reads format {FORMAT}; "
        "upgrade timeoutmap"
    )


def other_terms(name: str, stored: Terms, asked: Terms) -> IncompatibleStore:
    if stored.kind != asked.kind:
        return IncompatibleStore(
            f"{name!r} is stored as a {stored.kind}, not a {asked.kind}; choose another name"
        )
    return IncompatibleStore(
        f"{name!r} is stored with pauses={stored.pauses!r}, not pauses={asked.pauses!r}; "
        "pass the same, or choose another name"
    )
