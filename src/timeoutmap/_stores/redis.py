"""Redis or Valkey as a store. Each step is one Lua call on keys that share a hash tag."""

import hashlib
import inspect
import json
import re
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from importlib.resources import files
from typing import Any
from urllib.parse import quote, urlsplit

import redis
from redis import exceptions
from redis.backoff import NoBackoff
from redis.retry import Retry

from .._core.errors import IncompatibleStore, InvalidType, InvalidValue, StoreUnavailable
from . import has_stray_at, protocols, redact
from .codec import dumps
from .protocols import (
    PATIENCE_SECONDS,
    Beat,
    Entry,
    Mode,
    Record,
    Revision,
    Row,
    StoreFull,
    Summary,
    Swap,
    Swept,
    Terms,
    newer_format,
    other_terms,
)

# A script says what it may do. A full server still runs the last two.
_GROWS, _SHRINKS, _READS = "", "flags=allow-oom", "flags=no-writes"
_CONSTANTS = "FORMAT", "BATCH", "BATCH_BYTES", "LOG_EVENTS", "LOG_BYTES", "LOG_GRACE_MS"
_NAMES = "timeoutmap:names"


def from_url(url: str, create: bool) -> "RedisStore":
    url, label = re.sub("^valkey", "redis", url), redact(url)

    def connect(kind: Any) -> Any:
        # redis-py's own defaults can wait for a minute. We retry at a higher level.
        limits = dict.fromkeys(["socket_timeout", "socket_connect_timeout"], PATIENCE_SECONDS)
        # Its pool refuses the hundred-and-first thread, where it should grow.
        return kind.from_url(url, retry=Retry(NoBackoff(), 0), max_connections=1 << 30, **limits)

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
    return RedisStore(client, label, connect)


def from_client(client: Any) -> "RedisStore":
    if not hasattr(client, "evalsha") or inspect.iscoroutinefunction(client.execute_command):
        raise InvalidType("store must be a synchronous redis.Redis or redis.RedisCluster")
    return RedisStore(client, "the Redis client's server", None)


@cache
def _script(name: str, flags: str, constants: tuple[tuple[str, int], ...]) -> tuple[str, str]:
    head = [f"local {constant} = {value}" for constant, value in constants]
    body = files(__package__).joinpath(f"{name}.lua").read_text("utf-8")
    source = "\n".join([f"#!lua {flags}".strip(), *head, body])
    return source, hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()


def _as_text(reply: Any) -> Any:
    if isinstance(reply, list | set):
        return [_as_text(each) for each in reply]
    return reply.decode(errors="replace") if isinstance(reply, bytes) else reply


class RedisStore:
    gather_seconds = 0.002

    def __init__(self, client: Any, label: str, connect: Callable[[Any], Any] | None) -> None:
        self.label = label
        self._client, self._connect = client, connect
        self._may_be_cluster = bool(connect)
        self._constants = tuple((name, getattr(protocols, name)) for name in _CONSTANTS)
        self._births: dict[str, object] = {}

    def keys(self, name: str, terms: Terms | None) -> "RedisKeys":
        return RedisKeys(self, name, terms)

    def records(self, space: str) -> "RedisRecords":
        return RedisRecords(self, space)

    def names(self) -> tuple[list[str], list[str]]:
        names = [each.partition(":") for each in self._ask(lambda client: client.smembers(_NAMES))]
        maps, spaces = ([n for k, _, n in names if k == kind] for kind in ("keys", "records"))
        return sorted(maps), sorted(spaces)

    def close(self) -> None:
        if self._connect:  # a caller's client is theirs to close
            self._client.close()

    def run(self, script: str, name: str, parts: list[str], flags: str, *args: object) -> Any:
        source, digest = _script(script, flags, self._constants)
        keys = [f"timeoutmap:{script}:{{{quote(name, safe=':')}}}:{part}" for part in parts]

        def evaluate(client: Any) -> Any:
            try:
                return client.evalsha(digest, len(keys), *keys, *args)
            except exceptions.NoScriptError:
                return client.eval(source, len(keys), *keys, *args)

        status, *reply = self._ask(evaluate)
        if status == "format":
            raise newer_format(f"{name!r} in {self.label}", reply[0])
        if status == "terms":
            raise other_terms(name, Terms(*reply), Terms(*map(str, args[1:3])))
        answer, born = reply
        # The list of names lies in another slot of a cluster, so it can't be part of the step.
        if flags != _READS and born and self._births.get(keys[0]) != born:
            try:
                self._ask(lambda client: client.sadd(_NAMES, f"{script}:{name}"))
            except StoreUnavailable:
                return answer  # the step itself is done, and the next one tries again
            self._births[keys[0]] = born
        return answer

    def _find_client(self) -> Any:
        if self._may_be_cluster and self._connect:
            node = self._client
            try:
                node.exists("timeoutmap:{a}", "timeoutmap:{b}")  # only a cluster refuses this
            except exceptions.ClusterCrossSlotError:
                self._client = self._connect(redis.RedisCluster)
                self._hang_up(node)
            self._may_be_cluster = False
        return self._client

    def _hang_up(self, client: Any) -> None:
        if self._connect and isinstance(client, redis.Redis):
            client.connection_pool.disconnect(inuse_connections=False)

    def _ask(self, request: Callable[[Any], Any]) -> Any:
        try:
            try:
                return _as_text(request(self._find_client()))
            except exceptions.ReadOnlyError:  # after a failover, the address leads elsewhere
                self._hang_up(self._client)
                return _as_text(request(self._client))
        except exceptions.OutOfMemoryError as error:
            raise StoreFull(f"{self.label} is full; raise its maxmemory") from error
        except (exceptions.RedisError, exceptions.RedisClusterException, OSError) as error:
            if "WRONGTYPE" in str(error):
                problem = "holds other data under timeoutmap's keys; choose another name"
            elif "Error compiling script" in str(error):
                problem = "is too old; timeoutmap needs Redis 7 or later, or Valkey"
            else:
                # For a command that it doesn't know, a server quotes the arguments: even AUTH's.
                cause = str(error).partition(", with args")[0]
                raise StoreUnavailable(f"{self.label} failed: {cause}") from None
            raise IncompatibleStore(f"{self.label} {problem}") from error


def _lines(text: str) -> list[str]:
    return text.split("\n") if text else []


def _rows(text: str) -> list[Row]:
    fields = (line.split("\t", 3) for line in _lines(text))
    return [Row(key, int(deadline), int(seen), value) for key, deadline, seen, value in fields]


def _entries(reply: list[Any]) -> list[Entry]:
    return [Entry(int(before), int(last), int(total), text) for before, last, total, text in reply]


class RedisKeys:
    def __init__(self, store: RedisStore, name: str, terms: Terms | None) -> None:
        self._store, self._name, self._terms = store, name, terms or ("", "")

    def _run(
        self, step: str, *args: object, flags: str = _READS, max_advance_ms: int | str = ""
    ) -> Any:
        parts = ["meta", "due", "seen", "own", "values", "log"]
        if step == "take":
            parts.append(f"reply:{secrets.token_hex(8)}")
        return self._store.run(
            "keys", self._name, parts, flags, step, *self._terms, max_advance_ms, *args
        )

    def summary(self) -> Summary | None:
        reply = self._run("summary")
        return Summary(Terms(*reply[:2]), *reply[2:]) if reply else None

    def get(self, keys: Sequence[str]) -> tuple[int, int, list[Row]]:
        now, wall, text = self._run("get", "\n".join(keys))
        return now, wall, _rows(text)

    def scan(self, position: str, limit: int) -> tuple[int, list[Row], str]:
        if not re.fullmatch(r"[0-9]{0,19}", position):
            raise InvalidValue(f"{position!r} is not a position in {self._name!r}")
        now, text, position = self._run("scan", position or 0, limit)
        return now, _rows(text), "" if position == "0" else position

    def log(self, after: int) -> tuple[int, list[Entry]]:
        last, entries = self._run("log", after)
        return last, _entries(entries)

    def tail(self, count: int) -> list[Entry]:
        return _entries(self._run("tail", count))

    def write(
        self, beats: Mapping[str, Beat | None], mode: Mode, timeout: int, max_advance_ms: int
    ) -> list[str | None]:
        details = [f"{key}\t{b.value}\t{b.timeout}\t{b.seen_at}" for key, b in beats.items() if b]
        args = "\n".join(beats), "\n".join(details), mode, timeout
        flags = _SHRINKS if mode == "if-present" else _GROWS
        try:
            reply = self._run("write", *args, flags=flags, max_advance_ms=max_advance_ms)
        except StoreFull as error:
            if mode == "always":  # a full server must not make the keys that it has look silent
                answers = zip(
                    beats, self.write(beats, "if-present", timeout, max_advance_ms), strict=True
                )
                error.refused = [key for key, old in answers if old is None]
            raise
        return [line[1:] if line[0] == "=" else None for line in _lines(reply)]

    def take(self, keys: Sequence[str], max_advance_ms: int) -> list[Row]:
        return _rows(
            self._run("take", "\n".join(keys), flags=_SHRINKS, max_advance_ms=max_advance_ms)
        )

    def sweep(self, max_advance_ms: int) -> Swept:
        due, last, wait = self._run("sweep", flags=_SHRINKS, max_advance_ms=max_advance_ms)
        return Swept(_lines(due), last, int(wait) if wait else None)

    def revise(self, revisions: Sequence[Revision], max_advance_ms: int) -> list[bool]:
        lines = [f"{r.key}\t{r.old}\t{r.new}\t{r.deadline}\t{r.logged:d}" for r in revisions]
        return list(
            map(
                bool,
                self._run(
                    "revise", "\n".join(lines), flags=_SHRINKS, max_advance_ms=max_advance_ms
                ),
            )
        )


def _records(text: str) -> list[Record]:
    fields = (line.split("\t", 4) for line in _lines(text))
    return [
        Record(json.loads(id), version, int(wake) if wake else None, json.loads(task), body)
        for id, version, wake, task, body in fields
    ]


class RedisRecords:
    def __init__(self, store: RedisStore, space: str) -> None:
        self._store, self._space = store, space

    def _run(self, flags: str, *args: object) -> Any:
        return self._store.run("records", self._space, ["meta", "all", "wakes"], flags, *args)

    def get(self, ids: Sequence[str]) -> tuple[int, list[Record]]:
        now, text = self._run(_READS, "get", "\n".join(map(dumps, ids)))
        return now, _records(text)

    def scan(self, position: str) -> tuple[list[Record], str]:
        text, position = self._run(_READS, "scan", position or 0)
        return _records(text), "" if position == "0" else position

    def due(
        self, skip: Collection[str], limit: int, now: int | None
    ) -> tuple[int, list[Record], int | None]:
        time, text, wake = self._run(_SHRINKS, "due", "\n".join(map(dumps, skip)), limit, now or "")
        return time, _records(text), int(wake) if wake else None

    def swap(self, swaps: Sequence[Swap]) -> list[bool]:
        lines = []
        for id, expected, new in swaps:
            wake = "" if new is None or new.wake is None else new.wake
            text = f"{new.version}\t{wake}\t{dumps(new.task)}\t{new.body}" if new else ""
            lines.append(f"{dumps(id)}\t{expected}\t{text}")
        flags = _SHRINKS if any(swap.expected for swap in swaps) else _GROWS
        return list(map(bool, self._run(flags, "swap", "\n".join(lines))))
