"""What the two maps have in common: a mapping whose keys may leave at any moment."""

from abc import abstractmethod
from collections.abc import (
    Callable,
    Collection,
    ItemsView,
    Iterable,
    Iterator,
    KeysView,
    MutableMapping,
    ValuesView,
)
from enum import Enum
from typing import Any, Final, TypeVar, overload

from .._core.errors import InvalidType, MapFull, brief
from .._core.events import K, V
from .._runtime.runtime import Runtime, Service

T = TypeVar("T")


class Unset(Enum):
    KEEP = "<keep>"

    def __repr__(self) -> str:
        return self.value


KEEP: Final = Unset.KEEP


def beat_in_chunks(
    keys: Iterable[K],
    size: int,
    take_many: Callable[[list[K]], tuple[int, list[K]]],
    take: Callable[[K], bool | None],
) -> int:
    """Record a batch, and return how many joined. The first refusal is raised after the rest count.

    `take_many` returns how many of a chunk joined, and the keys that it leaves to `take`.
    """
    if isinstance(keys, str | bytes | bytearray):
        raise InvalidType(f"keys must be a collection of keys, not the single key {brief(keys)}")
    taken: Iterable[tuple[int, Iterable[K]]]
    if isinstance(keys, Collection):
        taken = map(take_many, in_chunks(keys, size))
    else:  # a generator may wait for its next key, and those that it has given mustn't wait too
        taken = take_many([]), (0, keys)
    joined, refusal = 0, None
    try:
        for count, others in taken:
            joined += count
            for key in others:
                try:
                    if take(key):
                        joined += 1
                except (MapFull, TypeError, ValueError) as error:
                    refusal = refusal or error
        if refusal:
            raise refusal
    finally:
        del refusal  # its traceback holds this frame, and that cycle would hold the map
    return joined


def in_chunks(keys: Collection[K], size: int) -> Iterator[list[K]]:
    """Split keys into lists. There is at least one, so that an empty batch is a write too."""
    listed = keys if type(keys) is list else list(keys)
    return (listed[start : start + size] for start in range(0, len(listed) or 1, size))


class ExpiringMapping(MutableMapping[K, V]):
    """Each call asks once and each walk is of one snapshot, so no key can leave in between."""

    __slots__ = ("_runtime",)

    _runtime: Runtime[Any]

    flush, aflush, close, aclose = Service.flush, Service.aflush, Service.close, Service.aclose
    __enter__, __exit__ = Service.__enter__, Service.__exit__
    __aenter__, __aexit__ = Service.__aenter__, Service.__aexit__
    __reduce__ = Service.__reduce__

    def sweep(self) -> int:
        """Time out what is due now, and return how many that was.

        Under the manual driver or a manual clock, this also runs the callbacks that are waiting.
        """
        return self._runtime.sweep()

    @abstractmethod
    def _items(self) -> Iterator[tuple[K, V]]: ...

    @abstractmethod
    def _get(self, key: K, default: Any, touch: bool) -> Any: ...

    @abstractmethod
    def _pop(self, key: K, default: Any) -> Any: ...

    @overload
    def get(self, key: K, /, *, touch: bool = False) -> V | None: ...
    @overload
    def get(self, key: K, /, default: V | T, *, touch: bool = False) -> V | T: ...
    def get(self, key: K, default: Any = None, *, touch: bool = False) -> Any:
        """Return a key's value, or `default` if it is absent.

        With `touch`, a present key is refreshed in the same step, as a session should be.
        """
        return self._get(key, default, touch)

    def __getitem__(self, key: K) -> V:
        if (value := self._get(key, KEEP, False)) is KEEP:
            raise KeyError(key)
        found: V = value
        return found

    @overload
    def pop(self, key: K, /) -> V: ...
    @overload
    def pop(self, key: K, /, default: V | T) -> V | T: ...
    def pop(self, key: K, default: Any = KEEP) -> Any:
        """Remove a key and return its value. If it is absent, give `default` or KeyError."""
        if (value := self._pop(key, default)) is KEEP:
            raise KeyError(key)
        return value

    def __delitem__(self, key: K) -> None:
        self.pop(key)

    def keys(self) -> KeysView[K]:
        """Return a view of the keys."""
        return SnapshotKeys(self)

    def items(self) -> ItemsView[K, V]:
        """Return a view of the keys with their values."""
        return SnapshotItems(self)

    def values(self) -> ValuesView[V]:
        """Return a view of the values."""
        return SnapshotValues(self)


# The standard views would look each key up again, and take their snapshot only at the first key.


class SnapshotKeys(KeysView[K]):
    _mapping: ExpiringMapping[K, Any]

    def __iter__(self) -> Iterator[K]:
        return iter(self._mapping)


class SnapshotItems(ItemsView[K, V]):
    _mapping: ExpiringMapping[K, V]

    def __iter__(self) -> Iterator[tuple[K, V]]:
        return self._mapping._items()  # noqa: SLF001


class SnapshotValues(ValuesView[V]):
    _mapping: ExpiringMapping[Any, V]

    def __iter__(self) -> Iterator[V]:
        return (value for _, value in self._mapping._items())  # noqa: SLF001

    def __contains__(self, value: object) -> bool:
        return any(each is value or each == value for each in self)
