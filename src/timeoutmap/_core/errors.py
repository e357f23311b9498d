"""The library's errors. Those for a caller's mistake are also the built-in error of that kind."""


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
