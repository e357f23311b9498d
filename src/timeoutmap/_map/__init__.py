"""The map in one process."""

from .public import TimeoutMap

__all__ = ["TimeoutMap"]
