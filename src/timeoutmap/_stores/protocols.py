"""What a store must do: atomic steps, and no more. Times are milliseconds unless named.

Keys and values are ASCII text without tabs or line ends (see `codec`); "" is no value. Any step may
be repeated by a client that lost the reply, and must then do no harm and give the same answer.

A *stamp* says when a write was made, in microseconds on the map's own clock. That is the store's
wall clock, plus any steps by which it was set back, so that stamps never go back.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, Protocol, TypeAlias

from .._core.clock import Clock
from .._core.errors import IncompatibleStore, InvalidValue, StoreUnavailable

FORMAT = 3
PATIENCE_SECONDS = 1.5
BATCH = 1000
BATCH_BYTES = 2_000_000

LOG_EVENTS = 250_000
"""The log keeps this many events, or four for each key at the map's peak if that is more."""

LOG_BYTES, LOG_GRACE_MS = 64_000_000, 600_000
"""Big values mustn't fill the store: beyond this size, the log drops what is older than this."""

REMEMBERED_MS = 600_000
"""How long a removal is remembered, so that an older write can't undo it."""

PAUSES_KEPT = 16
"""How many forgiven pauses a map knows, for the heartbeats that have waited through them."""

IDLE_AFTER_MS = 60_000
"""A map is idle while no deadline is this near."""

FAR = 1 << 50
"""A deadline, or a span, that never comes to an end."""

OWN_SPAN = -1
"""As a refresh's span, it stands for each row's own. The refresh misses a row that has none."""

LATE_MS = 1500
"""A batch that took longer than this to arrive is refused. Its sender has given up, or has the
store's clock wrong, and in either case sends again what still matters."""

TRANSIT_MS = 250
"""A heartbeat this young counts even if its timeout is shorter, since it has only been sent."""

CLAIM_MS = 200
"""How long a batch of due keys is left to the process that found it, with one more for each key."""

# The kinds of operation. A `BEAT` counts from its stamp, and has no answer. The others have a
# caller who waits for them, and count from their arrival. `USE` is a `GET` and a `TOUCH` in one.
BEAT, SET, TOUCH, USE, SET_IF_ABSENT, GET, REMOVE, FORGET = "BSTUIGRF"

READS_VALUE = {USE, SET_IF_ABSENT, GET, REMOVE}
"""Only these have the key's value in their answer, so that a heartbeat's cost is free of it."""


class Terms(NamedTuple):
    """What all users of a map must agree on."""

    kind: str  # "map", or the name of a rule
    pauses: str
    insists: bool = True  # if not, `pauses` is only for a map that has yet to be created

    def accepts(self, stored: "Terms") -> bool:
        return self.kind == stored.kind and (self.pauses == stored.pauses or not self.insists)


class Pace(NamedTuple):
    """How far a write lets a map's time run, if the map forgives pauses.

    Time may run `lead` past the oldest heartbeat that the writer may have heard and not yet sent,
    and then stands until another write lets it go on. So a pause, an outage, a blocked event loop
    and an overload all stop it in the same way. A sweep that finds the map idle lets it run for
    `idle` more, so that polls seldom need to write; any other write takes that back.
    """

    lead: int = 0
    heard_us: int = 0  # the stamp of that heartbeat, or zero for the time of the write's arrival
    longest: int = 0  # of the timeouts that the writer knows, for the limit on forgiveness
    idle: int = 0


class Detail(NamedTuple):
    """What a write says beside its key. An empty field is left as it was."""

    value: str = ""
    valued_us: int = 0  # the value's stamp, which is earlier than the write's if they were merged
    timeout: int = 0
    timed_us: int = 0
    seen_at: int = 0
    if_value: str = ""  # the call passes over a key with another value. Having none is "null".


Operation: TypeAlias = tuple[str, str, int, Detail | None]
"""A kind, a key, a stamp and any detail. `FORGET` has no key: it counts as a removal of all."""


class Row(NamedTuple):
    """A key is present until `StoreTime.due_at` of its `deadline`."""

    key: str
    deadline: int  # in the map's time, which is wall time less the forgiven pauses
    seen: int  # in wall time
    value: str


class Part(NamedTuple):
    """A row that belongs to another key's state. An empty value deletes it.

    A refresh or another writer may have moved the row's `seen` on since it was read. A part that
    gives `seen_before` doesn't undo that. If the stored `seen` is no longer that, and is later than
    the part's, the row keeps it and lives for `span` from then, even one that was to be deleted.
    """

    key: str
    value: str = ""
    deadline: int = FAR
    seen: int = 0
    span: int = 0  # for a refresh by `OWN_SPAN`. It is stored only along with `seen_before`.
    seen_before: int | None = None


class Revision(NamedTuple):
    """If a key's value is still `old`, replace it and do the rest. "" stands for an absent key."""

    key: str
    old: str
    new: str
    deadline: int
    line: str  # what to log with the key, if anything
    parts: Sequence[Part] = ()
    removals: Sequence[tuple[str, int]] = ()  # keys, each with the stamp to remember
    old_tag: str = ""
    new_tag: str = ""  # a word by which keys are counted and listed, such as a status
    counted: Sequence[str] = ()  # which of "joins", "timeouts" and "removals" go up by one
    further_lines: Sequence[str] = ()  # what to log straight after `line`
    pauses: str = ""  # the map's, from now on


class StoreTime(NamedTuple):
    now: int  # the map's time
    wall: int
    clock_us: int
    forgiven: Sequence[Sequence[int]]  # the start and the end of its last few pauses
    rounding: int = 1  # zero under a caller's clock, which is taken for exact

    def due_at(self, deadline: int) -> int:
        """A store's clock is rounded down, so a row lives through its deadline's millisecond."""
        return deadline + self.rounding

    def since(self, wall: int) -> int:
        """Return how much of the map's time has passed since a wall time."""
        passed = self.wall - wall
        for start, end in reversed(self.forgiven):
            if end <= wall:
                break
            passed -= end - max(start, wall)
        return passed


class Found(NamedTuple):
    time: StoreTime
    rows: dict[str, Row]  # overdue or not
    removals: dict[str, int]


class Refresh(NamedTuple):
    """Let some rows live for `span` from a stamp."""

    made_us: int
    span: int
    keys: list[str]
    seen_at: int = 0  # an earlier wall time to count from


class Entry(NamedTuple):
    """One step's events, a line each: kind, key, seen and value, separated by tabs.

    The events have consecutive ids, up to `last`. They start from the step's stamp, since the map's
    clock runs on even while the wall clock is behind. So a step after a loss of data doesn't repeat
    the ids of a lost one, and a reader whose cursor is not the next entry's `previous` can tell
    that it has missed something.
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
    clock_us: int
    tags: dict[str, int]  # how many keys have each
    overdue: int  # the rows that aren't `live`
    horizon: int  # the wall time at which the map's time stops, if it forgives pauses
    is_pausing: bool  # whether pauses keep coming, and so count in part


class Swept(NamedTuple):
    due: list[str]
    last: int
    wait: int | None  # until the next deadline, or less
    clock_us: int
    is_pausing: bool
    stalls: int


OVERTAKEN = Row("", 0, 0, "")
"""The answer to a call whose work a later-stamped value or removal has undone already. The batch's
further calls on that key get it too, and are left out, so that they can be sent again in order."""


class Applied(NamedTuple):
    clock_us: int
    now: int  # the map's time
    answers: list[Row | None] | None
    """For each operation but a `BEAT`, the row that it found. `None` if the batch was too late."""
    no_room: Collection[int] = ()
    """The places in the batch of the new keys that a full store refused."""


class StoreFull(StoreUnavailable):
    """The store works, but has no room for anything new."""


class NoSuchFile(InvalidValue):
    """A SQLite store can't be opened, since its file or its folder isn't there."""

    label = ""


class StoreMissing(StoreUnavailable):
    """The same, to one who only looks and can wait for a writer to make it."""


class Keys(Protocol):
    """One map: keys with deadlines, and a log.

    A step that writes creates the map if need be, and lets its time run on as its `Pace` says.
    """

    def probe(self) -> None:
        """Raise `StoreUnavailable` unless the map would take a write now. Change nothing."""

    def summary(self) -> Summary | None: ...

    def get(self, keys: Sequence[str]) -> tuple[int, int, list[Row]]:
        """Return the map's time, the wall time, and the keys' rows, overdue or not."""

    def scan(self, position: str, limit: int, values: bool = True) -> tuple[int, list[Row], str]:
        """Return the map's time, about `limit` rows, and where to go on. "" starts and ends."""

    def values(self, position: str) -> tuple[Iterable[tuple[str, str]], str]:
        """Scan a rule's rows, which all have a value, for only their keys and values."""

    def by_deadline(self, start: int, end: int, skip: int, limit: int) -> list[Row]:
        """Return rows that are due from `start` until before `end`, in order, without values."""

    def log(self, after: int) -> tuple[int, list[Entry]]:
        """Return the log's last id, and some of the entries that end after `after`."""

    def tail(self, count: int, last: int) -> list[Entry]:
        """Return up to `count` entries that end at or before the id `last`, newest first."""

    def apply(
        self, operations: Sequence[Operation], sent_us: int, timeout: int, pace: Pace
    ) -> Applied:
        """Take operations, each in the place that its stamp gives it."""

    # A rule runner's keys have states, which only it can change. These are its steps.

    def look(self, keys: Sequence[str], removals: Sequence[str]) -> Found: ...

    def refresh(
        self, refreshes: Sequence[Refresh], sent_us: int, pace: Pace
    ) -> tuple[int, set[str] | None]:
        """Put deadlines off. Return the map's clock, and the keys that it missed.

        It misses a key that is absent or overdue. A batch that is too late does nothing, and
        gets `None` for the keys.
        """

    def revise(self, revisions: Sequence[Revision], pace: Pace) -> list[bool]: ...

    def tagged(self, tag: str, after: str, limit: int) -> list[str]:
        """Return the next keys that have a tag, in order."""

    def sweep(self, pace: Pace, claims: bool = False) -> Swept:
        """Find a batch of overdue keys. Time them out, unless they have states.

        Those are the caller's to decide. If it `claims` them, other sweeps that claim find nothing
        until the first of the batch has been decided, or `CLAIM_MS` have passed. That only saves
        work: `revise` is what keeps a key from being decided twice.
        """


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

    def earliest(self, limit: int, now: int | None) -> tuple[int, list[Record], int | None]:
        """Return the earliest due records, and the next wake time.

        `now` stands in for the store's time under a manual clock.
        """

    def by_wake(self, limit: int, now: int) -> list[tuple[str, str]]:
        """Return the task and id of the earliest due records, in order."""

    def by_task(self, tasks: Sequence[str], limit: int, now: int) -> list[tuple[int, str, str]]:
        """Return the wake time, task and id of the earliest due records, `limit` for each task."""

    def swap(self, swaps: Sequence[Swap]) -> list[bool]: ...


class Store(Protocol):
    label: str
    """Says which store this is, without a password."""

    gather_seconds: float
    """How long heartbeats should wait for others to share a step with."""

    @property
    def owed_since(self) -> float | None:
        """The monotonic time of the first question since its last answer, if there has been one."""

    tick_us: int
    """How far its clock rounds down."""

    def keys(self, name: str, terms: Terms | None, clock: Clock | None = None) -> Keys:
        """Return a map. Without `terms`, it can only be read. `clock` stands in for the store's."""

    def records(self, space: str, durable: bool = True) -> Records:
        """Return a set of records. Unless `durable`, a power cut may undo their last writes."""

    def names(self) -> tuple[list[str], list[str]]:
        """Return the names of the maps, and of the sets of records."""

    def close(self) -> None:
        """Let go of connections. The next step opens them again."""


def wall_us_of(clock: Clock) -> int:
    return (clock.origin() + clock.read()) // 1000


def newer_format(label: str, found: object) -> IncompatibleStore:
    return IncompatibleStore(
        f"{label} holds format {found}, and this version of timeoutmap reads up to {FORMAT}; "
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
