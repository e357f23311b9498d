"""SQLite, Redis and PostgreSQL behind two small protocols: keys with a log, and records."""

import importlib
import re
from contextlib import nullcontext
from types import ModuleType
from typing import cast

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
        return cast(Store, _module("redis").from_client(store))
    scheme, found, rest = store.strip().partition("://")
    if not found or scheme.lower() not in _SCHEMES:
        raise InvalidValue(f"store must be a URL such as {_EXAMPLES}, not {redact(store)!r}")
    module = _module(_SCHEMES[scheme.lower()])
    return cast(Store, module.from_url(f"{scheme.lower()}://{rest}", create))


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


def _module(name: str) -> ModuleType:
    with nullcontext() if name == "sqlite" else needs_extra(name):
        return importlib.import_module(f"{__name__}.{name}")
