"""Opening Redis, by a URL or with a caller's client."""

import inspect
import re
from typing import Any
from urllib.parse import urlsplit

import redis
from redis import exceptions
from redis.backoff import NoBackoff
from redis.retry import Retry

from ..._core.errors import InvalidType, InvalidValue
from .. import has_stray_at, redact
from ..protocols import PATIENCE_SECONDS, Terms
from .keys import RedisKeys
from .records import RedisRecords
from .server import Server


def from_url(url: str, create: bool) -> "RedisStore":
    url, label = re.sub("^valkey", "redis", url), redact(url)

    def connect(kind: Any, **options: Any) -> Any:
        # redis-py's own defaults can wait for a minute. We retry at a higher level.
        limits = dict.fromkeys(["socket_timeout", "socket_connect_timeout"], PATIENCE_SECONDS)
        # Its pool refuses the hundred-and-first thread, where it should grow.
        options |= {"retry": Retry(NoBackoff(), 0), "max_connections": 1 << 30}
        return kind.from_url(url, **limits, **options)

    try:
        parts = urlsplit(url)
        if has_stray_at(url) or not (url.startswith("unix") or re.fullmatch(r"/?\d*", parts.path)):
            raise ValueError
        client = connect(redis.Redis)
        client.connection_pool.make_connection()  # fails now for an unknown option
    except (ValueError, TypeError, exceptions.RedisError):
        # Their text may quote the password.
        raise InvalidValue(
            f"{label} is not like redis://user:password@host:6379/0; "
            "check its port and options, and percent-encode the password"
        ) from None
    return RedisStore(Server(client, label, connect, looks_only=not create))


def from_client(client: Any, create: bool) -> "RedisStore":
    if not hasattr(client, "evalsha") or inspect.iscoroutinefunction(client.execute_command):
        raise InvalidType("store must be a synchronous redis.Redis or redis.RedisCluster")
    return RedisStore(Server(client, "the Redis client's server", None, looks_only=not create))


class RedisStore:
    gather_seconds = 0.002
    tick_us = 1

    def __init__(self, server: Server) -> None:
        self.label, self._server = server.label, server

    @property
    def owed_since(self) -> float | None:
        return self._server.owed_since

    def keys(self, name: str, terms: Terms | None) -> RedisKeys:
        return RedisKeys(self._server, name, terms)

    def records(self, space: str, durable: bool = True) -> RedisRecords:
        return RedisRecords(self._server, space)

    def names(self) -> tuple[list[str], list[str]]:
        names = [each.partition(":") for each in self._server.names()]
        maps, spaces = ([n for k, _, n in names if k == kind] for kind in ("keys", "records"))
        return sorted(maps), sorted(spaces)

    def close(self) -> None:
        self._server.close()
