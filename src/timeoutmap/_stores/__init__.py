"""SQLite, Redis and PostgreSQL behind two small protocols: keys with a log, and records."""

import re
from collections.abc import Callable

from .._core.errors import InvalidType, InvalidValue
from .._core.extras import needs_extra
from .protocols import Store

_SCHEMES = {
    "sqlite": "sqlite",
    **dict.fromkeys(["redis", "rediss", "valkey", "valkeys", "unix"], "redis"),
    **dict.fromkeys(["postgresql", "postgres"], "postgres"),
}
_EXAMPLES = "sqlite:///path.db, redis://host/0 or postgresql://host/db"


def open_store(store: object, create: bool = True) -> Store:
    """Return the store for a URL or a redis-py client. Nothing connects yet."""
    if not isinstance(store, str):
        if not any(kind.__module__.startswith("redis.") for kind in type(store).__mro__):
            raise InvalidType(
                f"store must be a URL, such as {_EXAMPLES}, or a redis-py client, "
                f"not a {type(store).__name__}"
            )
        with needs_extra("redis"):
            from .redis.store import from_client
        return from_client(store, create)
    scheme, found, rest = store.strip().partition("://")
    scheme = re.sub(
        r"^(sqlite|postgres(?:ql)?)\+\w+$", r"\1", scheme.lower()
    )  # SQLAlchemy's driver
    if not found:
        raise InvalidValue(f"store must be a URL such as {_EXAMPLES}, not {redact(store)!r}")
    if scheme not in _SCHEMES:
        raise InvalidValue(
            f"the scheme of {redact(store)!r} is unknown; store must be a URL such as {_EXAMPLES}"
        )
    return _import_opener(_SCHEMES[scheme])(f"{scheme}://{rest}", create)


def redact(url: str) -> str:
    """Return a URL without its credentials or its query, even if they aren't properly escaped."""
    found = re.fullmatch(r"\s*([\w+.-]+://)?(.*)", url, re.DOTALL)
    assert found
    before, _, query = found[2].partition("?")
    place = "..." if "@" in query or "=" in before else before.rpartition("@")[2]
    return f"{found[1] or ''}{place}"


def has_stray_at(url: str) -> bool:
    """Whether a `/`, `?` or `#` in the password has cut a URL's host part short."""
    place, rest = re.findall(r"(?s)://([^/?#]*)(.*)", url)[0]
    return "@" in (rest if ":" in place and "@" not in place else rest.partition("?")[0])


def _import_opener(kind: str) -> Callable[[str, bool], Store]:
    # A store's driver is optional and slow to import, so it is imported on first use. These are
    # plain statements because a freezer such as PyInstaller can't follow a computed module name.
    if kind == "sqlite":
        from .sqlite import from_url as open_sqlite

        return open_sqlite
    with needs_extra(kind):
        if kind == "redis":
            from .redis.store import from_url as open_redis

            return open_redis
        from .postgres.store import from_url as open_postgres

        return open_postgres
