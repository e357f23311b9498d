"""What a map reports."""

from abc import ABC
from dataclasses import dataclass
from datetime import datetime
from types import GenericAlias
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, final

from typing_extensions import TypeVar

from .durations import to_datetime

K = TypeVar("K", default=Any)
V = TypeVar("V", default=Any)
K_co = TypeVar("K_co", default=Any, covariant=True)
V_co = TypeVar("V_co", default=Any, covariant=True)


class KeyEvent(Generic[K_co, V_co]):
    # Not a frozen dataclass, which takes three times as long to make: a mass expiry makes millions.
    __slots__ = ("_id", "_key", "_seen", "_value")
    __match_args__ = ("key", "value")

    def __init__(
        self, key: K_co, value: V_co | None = None, _seen: int | None = None, _id: int | None = None
    ) -> None:
        self._key = key
        self._value: Any = value
        self._seen = _seen
        self._id = _id

    @property
    def key(self) -> K_co:
        return self._key

    @property
    def value(self) -> V_co:
        """The key's value; `None` if it was never given one."""
        value: V_co = self._value
        return value

    @property
    def last_seen(self) -> datetime:
        """The key's last heartbeat, in UTC. Only an event that a map issued has one."""
        if self._seen is None:
            raise AttributeError(f"{self!r} has no last_seen, since no map issued it")
        return to_datetime(self._seen)

    @property
    def id(self) -> int | None:
        """A shared map's number for the event: rising, and the same in every process and repeat."""
        return self._id

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, KeyEvent) or type(other) is not type(self):
            return NotImplemented
        return (self._key, self._value) == (other._key, other._value)

    def __hash__(self) -> int:
        # Without the value, which need not be hashable.
        return hash((type(self), self._key))

    def __repr__(self) -> str:
        value = "" if self._value is None else f", {self._value!r}"
        return f"{type(self).__name__}({self._key!r}{value})"


@final
class Joined(KeyEvent[K_co, V_co]):
    """A key that was absent had a heartbeat."""

    __slots__ = ()


@final
class TimeOut(KeyEvent[K_co, V_co]):
    """A key was silent for its whole timeout, and left."""

    __slots__ = ()


@final
class Removed(KeyEvent[K_co, V_co]):
    """A key was taken out before its deadline."""

    __slots__ = ()


@final
@dataclass(frozen=True, slots=True)
class Gap:
    """This reader missed events. What it has built from the earlier ones is out of date."""


if TYPE_CHECKING:
    Event: TypeAlias = Joined[K, V] | TimeOut[K, V] | Removed[K, V] | Gap
else:
    # A real union can take type arguments or work in `isinstance`, but not both.
    class Event(ABC):  # noqa: B024
        """`Joined | TimeOut | Removed | Gap`."""

        __class_getitem__ = classmethod(GenericAlias)

    Event.register(KeyEvent)
    Event.register(Gap)


@dataclass(frozen=True, slots=True)
class Stats:
    """`keys` and `backlog` are as of now; the others count from the map's creation."""

    keys: int
    joins: int
    timeouts: int
    removals: int
    backlog: int
    """Events whose callbacks have not finished."""
    callback_errors: int
    stalls: int
    """Pauses of this process that were forgiven."""


def name_after(package: str, *classes: type) -> None:
    """Have tracebacks and pickles give errors and events the names by which users import them.

    A pickle then outlives a move of the private module. No other class is renamed, because
    `inspect.getsource` can't find one that is.
    """
    for each in classes:
        each.__module__ = package
