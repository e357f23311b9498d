"""A page of keys, for any kind of map."""

from .._stores.protocols import BATCH
from ._kinds import MapReader
from ._records import KeyInfo, KeyPage
from ._search import Search

_MOST_SEARCHED = 100_000


def key_page(reader: MapReader, search: Search, status: str, position: str, limit: int) -> KeyPage:
    """Take steps until the page is full. A step is given whole or not at all, so none repeats."""
    found: list[KeyInfo] = []
    # An exact match leads the first page, wherever it is, and so is left out when it is reached.
    if search.exact and not position:
        found += reader.describe(search.exact, status)
    given = set(search.exact)  # a scan of Redis may also repeat a key
    looked, size = 0, min(limit, BATCH)
    while True:
        room = max(limit - len(found), 1)
        stored, following = reader.step(status, position, size)
        matches = [key for key in stored if search.matches(key) and key not in given]
        described = reader.describe(matches, status) if matches else []
        if len(described) > room and size > room:
            # Redis can't resume in the middle of a step, so take a shorter one from the same place.
            size = max(size * room // len(described), room)
            continue
        found += described
        given.update(matches)
        looked, position, size = looked + size, following, min(2 * size, BATCH)
        if not position or len(found) >= limit or looked >= _MOST_SEARCHED:
            return KeyPage(found, position)
