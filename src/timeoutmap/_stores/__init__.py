"""SQLite, Redis and PostgreSQL behind two small protocols: keys with a log, and records."""

import re
from typing import Any, Protocol, TypeAlias

from .._core.errors import InvalidType, InvalidValue
from .._core.extras import needs_extra
from .protocols import Store

_SCHEMES = {
    "sqlite": "sqlite",
    **dict.fromkeys(["redis", "valkey"], "redis"),
    **dict.fromkeys(["rediss", "valkeys"], "rediss"),
    **dict.fromkeys(["unix", "redis+socket"], "unix"),
    **dict.fromkeys(["postgresql", "postgres", "postgis", "pgsql", "psql"], "postgresql"),
}
# JDBC and Celery put a word before a database's scheme, and SQLAlchemy puts its driver after.
_DECORATED = r"^(?:jdbc:|db\+|sqla\+)?(sqlite|postgres(?:ql)?)(?:\+\w+)?$"
_EXAMPLES = "sqlite:///path.db, redis://host/0 or postgresql://host/db"


class RedisClient(Protocol):
    """A redis-py client, described so that the type holds where redis-py isn't installed."""

    def execute_command(self, *args: Any, **options: Any) -> Any: ...


StoreAddress: TypeAlias = str | RedisClient


def open_store(store: object, create: bool = True) -> Store:
    """Return the store for a URL or a redis-py client. Nothing connects yet."""
    if not isinstance(store, str):
        if not any(kind.__module__.startswith("redis.") for kind in type(store).__mro__):
            raise InvalidType(
                f"store must be a URL, such as {_EXAMPLES}, or a redis-py client, "
                f"not a {type(store).__name__}"
            )
        with needs_extra("redis"):
            from .redis import from_client
        return from_client(store, create)
    # Docker's --env-file, for one, leaves the quotes round a value.
    url = re.sub(r"""(?s)^(["'])(.*)\1$""", r"\2", store.strip())
    if not (found := re.fullmatch(r"(?is)((?:jdbc:)?[\w+.-]+)://(.*)", url)):
        # Without a scheme there is no telling which part is a password, so only a path is shown.
        shown = f", not {url!r}" if re.fullmatch(r"[\w./~-]*", url) else ""
        raise InvalidValue(
            f"store must be a URL that begins with a scheme, such as {_EXAMPLES}{shown}"
        )
    given, rest = found[1].lower(), found[2]
    if "sentinel" in given:
        raise InvalidValue(
            f"store can't be a {given}:// URL; pass the client redis.Sentinel(...).master_for(name)"
        )
    if not (scheme := _SCHEMES.get(re.sub(_DECORATED, r"\1", given))):
        raise InvalidValue(
            f"the scheme {given!r} is unknown; store must be a URL such as {_EXAMPLES}"
        )
    return _open_url(scheme, f"{scheme}://{rest}", create)


def _open_url(scheme: str, url: str, create: bool) -> Store:
    # A store's driver is optional and slow to import, so it is imported on first use. These are
    # plain statements because a freezer such as PyInstaller can't follow a computed module name.
    if scheme == "sqlite":
        from .sqlite import from_url as open_sqlite

        return open_sqlite(url, create)
    if scheme == "postgresql":
        with needs_extra("postgres"):
            from .postgres import from_url as open_postgres
        return open_postgres(url, create)
    with needs_extra("redis"):
        from .redis import from_url as open_redis
    return open_redis(url, create)
