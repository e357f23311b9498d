"""What the shared queries need of SQLite and of PostgreSQL."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol, TypeVar

R = TypeVar("R")

COLUMNS = {
    "timeoutmap_map": "map, meta",
    "timeoutmap_deadline": "map, key, look_at, deadline, seen, beat, timeout, born, valued, timed",
    "timeoutmap_value": "map, key, value",
    "timeoutmap_removal": "map, key, made",
    "timeoutmap_tag": "map, key, tag",
    "timeoutmap_log": "map, previous, last, total, text",
}
RECORDS = "timeoutmap_record_v3"


class Access(Enum):
    READ = auto()
    WRITE = auto()
    DURABLE_WRITE = auto()  # one that a power cut must not undo


class Query(NamedTuple):
    """SQL with `?` for each argument, and with these names in braces for what dialects differ in.

    `{clock}` is the wall time in microseconds. The column `key` has a key as it is indexed, and
    `{given}` is an argument in the same form, while `{key}` is the key in full. `{among}` takes a
    map's name and a JSON list, and says that the row has one of those keys. `{size}` is the
    function that gives the length of a text. `{first_look}` is that field of a map's `meta`.
    """

    sql: str
    args: Sequence[object] = ()
    most_bytes: int = 0
    """If set, rows aren't wanted once their last column, called `text`, has come to this much."""


class Transaction(Protocol):
    def fetch(self, *queries: Query) -> Sequence[list[Any]]:
        """Return each query's rows, in one round trip. A reading transaction fetches only once."""

    # These three may wait for the next `fetch`, or for the commit.

    def execute(self, query: Query) -> None: ...

    def put(self, table: str, name: str, rows: Sequence[Sequence[object]]) -> None:
        """Insert or replace a map's rows. Each has the table's `COLUMNS` after the first."""

    def put_off(self, name: str, rows: Sequence[tuple[str, int, int, int]]) -> None:
        """Give keys that have a row their new `deadline`, `seen` and `beat`. No index changes."""


class Database(Protocol):
    def transact(self, step: Callable[[Transaction], R], access: Access, name: str) -> R:
        """Run a step on one map. Writers take turns, and a reader sees one moment."""
