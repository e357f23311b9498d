"""One map across processes and hosts, on SQLite, Redis or PostgreSQL."""

from .._core.naming import adopt_public_names as _adopt_public_names
from ._map import SharedTimeoutMap

__all__ = ["SharedTimeoutMap"]

_adopt_public_names(globals())
