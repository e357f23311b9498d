"""One map across processes and hosts, on SQLite, Redis or PostgreSQL."""

from ._map import SharedTimeoutMap

__all__ = ["SharedTimeoutMap"]
