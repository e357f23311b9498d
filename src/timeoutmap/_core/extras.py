"""Saying which extra to install when one of its packages is missing."""

from collections.abc import Iterator
from contextlib import contextmanager

from .errors import TimeoutMapError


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
