"""Views of a map whose keys may leave at any moment: each walk is of one snapshot."""

from collections.abc import ItemsView, Iterator, KeysView, ValuesView
from typing import Any, Protocol

from ._core.events import K, V


class _Source(Protocol):
    def __iter__(self) -> Iterator[Any]: ...

    def _items(self) -> Iterator[tuple[Any, Any]]: ...


class Keys(KeysView[K]):
    _mapping: _Source

    def __iter__(self) -> Iterator[K]:
        return iter(self._mapping)


class Items(ItemsView[K, V]):
    _mapping: _Source

    def __iter__(self) -> Iterator[tuple[K, V]]:
        return self._mapping._items()


class Values(ValuesView[V]):
    _mapping: _Source

    def __iter__(self) -> Iterator[V]:
        return (value for _, value in self._mapping._items())

    def __contains__(self, value: object) -> bool:
        return any(each is value or each == value for each in self)
