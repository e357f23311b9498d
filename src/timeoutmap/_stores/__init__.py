"""SQLite, Redis and PostgreSQL behind two small protocols: keys with a log, and records."""

import re
from collections.abc import Callable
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
            from .redis.store import from_client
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
    return _import_opener(scheme)(f"{scheme}://{rest}", create)


def redact(url: str) -> str:
    """Return a URL without its credentials or its query, even if they aren't properly escaped."""
    found = re.fullmatch(r"\s*([\w+.-]+://)?(.*)", url, re.DOTALL)
    assert found
    before, _, query = found[2].partition("?")
    place = "..." if "@" in query or "=" in before else before.rpartition("@")[2]
    # If the host was left out, then what stands in the place of a port is the password.
    place = re.sub(r"(?s)^([^/:\[]*):(?!\d+(?:[/,]|$)).*", r"\1:...", place)
    return f"{found[1] or ''}{place}"


def bad_url(url: str, problem: str) -> InvalidValue:
    """Return the error for a URL. A driver's own text won't do, as it may quote the password."""
    return InvalidValue(f"{redact(url)} {problem}")


def check_escaping(url: str) -> None:
    """Refuse a URL whose host part was cut short by a `/`, `?` or `#` in the password."""
    place, rest = re.findall(r"(?s)://([^/?#]*)(.*)", url)[0]
    if "@" in (rest if ":" in place and "@" not in place else rest.partition("?")[0]):
        raise bad_url(
            url,
            "has an @ after its host; percent-encode any / ? # or @ in a password or an option",
        )


def check_options(url: str, is_usable: Callable[[str], bool]) -> None:
    """Refuse a URL unless each `name=value` in its query is usable, and name those that aren't."""
    bad = [each for each in url.partition("?")[2].split("&") if each and not is_usable(each)]
    # A piece that isn't like an option may be the rest of a password with an & in it.
    names = [found[1] for each in bad if (found := re.match(r"([\w.-]+)=", each))]
    if names:
        listed = ", ".join(map(repr, names))
        raise bad_url(url, f"has options that are unknown, or whose values are wrong: {listed}")
    if bad:
        raise bad_url(url, "has an option that isn't name=value; percent-encode any & in a value")


def _import_opener(scheme: str) -> Callable[[str, bool], Store]:
    # A store's driver is optional and slow to import, so it is imported on first use. These are
    # plain statements because a freezer such as PyInstaller can't follow a computed module name.
    kind = {"sqlite": "sqlite", "postgresql": "postgres"}.get(scheme, "redis")
    if kind == "sqlite":
        from .sqlite import from_url as open_sqlite

        return open_sqlite
    with needs_extra(kind):
        if kind == "redis":
            from .redis.store import from_url as open_redis

            return open_redis
        from .postgres.store import from_url as open_postgres

        return open_postgres
