"""One map across processes and hosts, on SQLite or Redis."""

from ._map import SharedTimeoutMap

__all__ = ["SharedTimeoutMap"]
