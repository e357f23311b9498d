"""Opening Redis, by a URL or with a caller's client."""

import inspect
import re
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import redis
from redis import exceptions
from redis.backoff import NoBackoff
from redis.retry import Retry

from ..._core.clock import Clock
from ..._core.errors import InvalidType
from ..protocols import PATIENCE_SECONDS, Terms
from ..urls import bad_url, check_escaping, check_options, redact
from .server import Server
from .steps import RedisKeys, RedisRecords


def from_url(url: str, create: bool) -> "RedisStore":
    _check_address(url)
    address, _, query = url.partition("?")
    check_options(
        url, lambda option: "=" in option and _is_usable(f"{address}?{_translate(option)}")
    )
    connect = partial(_connect, f"{address}?{'&'.join(map(_translate, query.split('&')))}")
    return RedisStore(Server(connect(redis.Redis), redact(url), connect, looks_only=not create))


def _check_address(url: str) -> None:
    check_escaping(url)
    try:
        parts = urlsplit(url)
    except ValueError:
        raise bad_url(url, "has a bad host, or a password that you must percent-encode") from None
    if parts.scheme == "unix":
        if parts.hostname or not parts.path:
            raise bad_url(url, "needs the socket's whole path, as in unix:///run/redis.sock")
        return
    try:
        _ = parts.port
    except ValueError:
        raise bad_url(url, "has a port that isn't a number up to 65535") from None
    if not re.fullmatch(r"/?[0-9]*/?", parts.path):
        raise bad_url(url, "has a database that isn't a number, as in redis://host:6379/0")


def _translate(option: str) -> str:
    """Return an option, which may be in Celery's spelling, as redis-py is to get it."""
    match option.partition("="):
        case "virtual_host", _, number:
            return f"db={number}"
        case "ssl_cert_reqs", _, level:
            return f"ssl_cert_reqs={level.lower().removeprefix('ssl.').removeprefix('cert_')}"
        case "max_connections", _, _:
            return ""  # the pool would count each of our reconnections, and then refuse for good
    return option


def _is_usable(url: str) -> bool:
    try:
        _connect(url, redis.Redis).connection_pool.make_connection()  # which doesn't connect yet
    except (ValueError, TypeError, AttributeError, exceptions.RedisError):
        return False
    return True


def _connect(url: str, kind: Any, **options: Any) -> Any:
    # redis-py's own defaults can wait for a minute. We retry at a higher level.
    limits = dict.fromkeys(["socket_timeout", "socket_connect_timeout"], PATIENCE_SECONDS)
    # Its pool refuses the hundred-and-first thread, where it should grow.
    options |= {"retry": Retry(NoBackoff(), 0), "max_connections": 1 << 30}
    return kind.from_url(url, **limits, **options)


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

    def keys(self, name: str, terms: Terms | None, clock: Clock | None = None) -> RedisKeys:
        return RedisKeys(self._server, name, terms, clock)

    def records(self, space: str, durable: bool = True) -> RedisRecords:
        return RedisRecords(self._server, space)

    def names(self) -> tuple[list[str], list[str]]:
        names = [each.partition(":") for each in self._server.names()]
        maps, spaces = ([n for k, _, n in names if k == kind] for kind in ("keys", "records"))
        return sorted(maps), sorted(spaces)

    def close(self) -> None:
        self._server.close()
