"""The library's errors, and the checks of plain arguments that raise them.

An error for a caller's mistake is also the built-in error of that kind.
"""

import inspect
import reprlib
from collections.abc import Callable, Collection, Sequence

from .logger import masked_urls

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = _BRIEF.maxlong = 120


def brief(value: object) -> str:
    """Quote a caller's value in a message, however large it is."""
    if isinstance(value, int) and value.bit_length() > 1000:
        return "an enormous number"  # which `repr` may refuse to spell
    return _BRIEF.repr(value)


class TimeoutMapError(Exception):
    """The base of every error that this library defines."""

    def __str__(self) -> str:
        return masked_urls(super().__str__())  # it may quote any argument, key or name


class InvalidValue(TimeoutMapError, ValueError):
    """An argument has the right type, and a value that can't be used."""


class InvalidType(TimeoutMapError, TypeError):
    """An argument has the wrong type."""


class InvalidCall(TimeoutMapError, RuntimeError):
    """The call can't be made from here, as `flush` can't from a callback."""


class Closed(InvalidCall):
    """A write, or a new subscription, came after `close`."""


class MapFull(TimeoutMapError):
    """A new key was refused: the live keys, or the undelivered events, number `max_keys`."""


class StoreUnavailable(TimeoutMapError, ConnectionError):
    """The store didn't answer in time, or refused the work. A write may or may not have landed."""


class IncompatibleStore(InvalidValue):
    """The store holds something else: another program's data, a newer format, other settings."""


class DataLost(TimeoutMapError):
    """Given to `on_error`: a store lost data, a log outran its reader, or an entry is corrupt."""


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    """Return the choice that `value` spells, whatever its case and surrounding spaces."""
    if isinstance(value, str) and (choice := value.strip().lower()) in choices:
        return choice
    raise InvalidValue(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def whole_number(name: str, value: object, least: int = 1) -> int:
    if not isinstance(value, int) or isinstance(value, bool):
        raise InvalidType(f"{name} must be a whole number, not {value!r}")
    if value < least:
        raise InvalidValue(f"{name} must be at least {least}, not {value!r}")
    return value


def check_takes(name: str, callback: Callable[..., object], arguments: Sequence[str]) -> None:
    """Refuse a callback that would fail only when its first event, perhaps an alarm, is due."""
    try:
        signature = inspect.signature(callback, follow_wrapped=False)
    except (ValueError, TypeError):  # some built-in functions have none
        return
    try:
        signature.bind(*arguments)
    except TypeError:
        shown = getattr(callback, "__qualname__", type(callback).__name__)
        takes = ", ".join(signature.parameters)  # without defaults, which may hold secrets
        raise InvalidType(
            f"{name} is called with ({', '.join(arguments)}), but {shown} takes ({takes})"
        ) from None
