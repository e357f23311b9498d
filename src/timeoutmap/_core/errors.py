"""The library's errors. Those for a caller's mistake are also the built-in error of that kind."""

import reprlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = _BRIEF.maxlong = 120


def brief(value: object) -> str:
    """Quote a caller's value in a message, however large it is."""
    if isinstance(value, int) and value.bit_length() > sys.float_info.max_exp:
        return "an enormous number"  # which `repr` may refuse to spell
    return _BRIEF.repr(value)


class TimeoutMapError(Exception):
    """The base of every error that this library defines."""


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


class UnknownJob(TimeoutMapError, KeyError):
    """No job has this id."""

    def __str__(self) -> str:
        return f"there is no job {self.args[0]!r}"


class MissingExtra(TimeoutMapError, ImportError):
    pass


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap the imports that `extra` provides."""
    try:
        yield
    except MissingExtra:
        raise
    except ImportError as error:
        missing = error.name or "a package"
        raise MissingExtra(f"this needs {missing}: pip install 'timeoutmap[{extra}]'") from error
