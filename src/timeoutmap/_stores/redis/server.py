"""Running scripts on Redis: on a node, a cluster or a caller's client."""

import hashlib
import socket
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from importlib.resources import files
from os import getpid
from threading import RLock, get_native_id
from time import monotonic
from typing import Any
from urllib.parse import quote

import redis
from redis import exceptions

from ..._core.clock import FREE_PAUSES
from ..._core.errors import IncompatibleStore, StoreUnavailable
from .. import protocols
from ..protocols import StoreFull, Terms, newer_format, other_terms

# A script says what it may do. A full server still runs the last two.
GROWS, SHRINKS, READS = "", "flags=allow-oom", "flags=no-writes"

_CONSTANTS = (
    "FORMAT CLAIM_MS BATCH BATCH_BYTES LOG_EVENTS LOG_BYTES LOG_GRACE_MS "
    "REMEMBERED_MS PAUSES_KEPT LATE_MS TRANSIT_MS OWN_SPAN IDLE_AFTER_MS FAR"
)
_NAMES = "timeoutmap:names"

# The commands that a user needs, each with a number of arguments that it takes.
_TO_READ = (
    "TIME:0 EXISTS:1 SMEMBERS:1 HGET:2 HMGET:2 HLEN:1 HSCAN:2 ZCARD:1 ZCOUNT:3 ZMSCORE:2 "
    "ZRANGEBYSCORE:3 ZRANGEBYLEX:3 ZLEXCOUNT:3 XRANGE:3 XREVRANGE:3"
)
_TO_WRITE = (
    "GET:1 SET:2 UNLINK:1 SADD:2 HGETALL:1 HSTRLEN:2 HSET:3 HDEL:2 ZRANGE:3 "
    "ZADD:3 ZREM:2 ZREMRANGEBYRANK:3 XADD:4 XDEL:2"
)
_FIND_REFUSED = """#!lua flags=no-writes
local refused = {}
for command, count in string.gmatch(ARGV[1], '(%u+):(%d)') do
  local args = {(command == 'SADD' or command == 'SMEMBERS') and ARGV[2] or KEYS[1], '0', '0', '0'}
  if not redis.acl_check_cmd(command, unpack(args, 1, tonumber(count))) then
    refused[#refused + 1] = '+' .. string.lower(command)
  end
end
return table.concat(refused, ' ')"""


def key_names(kind: str, name: str, *parts: str) -> tuple[str, ...]:
    return tuple(f"timeoutmap:{kind}:{{{quote(name, safe=':')}}}:{part}" for part in parts)


def split_lines(text: str) -> list[str]:
    return text.split("\n") if text else []


@cache
def _script(parts: tuple[str, ...], flags: str, constants: str) -> tuple[str, str]:
    folder = files(__name__.rpartition(".")[0])
    bodies = [folder.joinpath(f"{part}.lua").read_text("utf-8") for part in parts]
    source = "\n".join([f"#!lua {flags}".strip(), constants, *bodies])
    return source, hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()


def _as_text(reply: Any) -> Any:
    if type(reply) is bytes:
        return reply.decode(errors="replace")
    return [_as_text(each) for each in reply] if isinstance(reply, list | set) else reply


def _packed(args: Iterable[object]) -> bytes:
    texts = [str(arg).encode() for arg in args]
    return b"".join([b"$%d\r\n%b\r\n" % (len(text), text) for text in texts])


# Most of a command is the same each time, and packing that anew would take as long as sending it.
_packed_once = lru_cache(1024)(_packed)


def _socket_owner() -> int | None:
    """Return the thread that a socket made now would be tied to, or None if any may use it.

    A socket from before gevent's patch blocks every greenlet, and one from after it works only in
    the thread that made it. Our own thread is another one, if it was started before the patch.
    """
    return None if socket.socket.__module__ == "socket" else get_native_id()


@cache
def _connection_class(base: type, socket_class: type) -> type:
    """Return one subclass for each class of socket.

    redis-py shares a TLS context among the connections of a class, and a context from before
    gevent's patch raises `TypeError` after it.
    """
    return type(base.__name__, (base,), {})


def _unlock_inherited_pools(client: Any) -> None:
    """Before redis-py 8.2, a pool that was locked at a fork may stay locked in the child."""
    is_cluster = isinstance(client, redis.RedisCluster)
    for each in [node.redis_connection for node in client.get_nodes()] if is_cluster else [client]:
        pool: Any = getattr(each, "connection_pool", None)
        if getattr(pool, "pid", getpid()) != getpid():  # the child has yet to use it
            pool._lock = RLock()  # noqa: SLF001


class _Node:
    """Connections of our own to one server.

    They skip the client's pool, which takes as long as a round trip on loopback, and whose lock a
    forked child can find taken.
    """

    def __init__(self, client: Any) -> None:
        self._pool = client.connection_pool
        self._base_class = self._pool.connection_class
        self._idle: dict[int | None, list[Any]] = {}  # by the owner of their sockets
        self._pid = getpid()

    def __call__(self, usual: tuple[object, ...], args: Sequence[object]) -> Any:
        if self._pid != getpid():
            self._idle, self._pid = {}, getpid()
        idle = self._idle.setdefault(_socket_owner(), [])
        command = [b"*%d\r\n%b%b" % (len(usual) + len(args), _packed_once(usual), _packed(args))]
        while True:
            try:
                connection, is_old = idle.pop(), True
            except IndexError:
                connection, is_old = self._connect(), False
            try:
                connection.send_packed_command(command)
                reply = connection.read_response()
            except (exceptions.ConnectionError, exceptions.ReadOnlyError):
                # The server may have hung up, or after a failover its address leads elsewhere.
                connection.disconnect()
                if not is_old:
                    raise
            except exceptions.ResponseError:
                idle.append(connection)
                raise
            except BaseException:
                connection.disconnect()
                raise
            else:
                idle.append(connection)
                return reply

    def _connect(self) -> Any:
        self._pool.connection_class = _connection_class(self._base_class, socket.socket)
        return self._pool.make_connection()

    def close(self) -> None:
        for idle in list(self._idle.values()):
            with suppress(IndexError):
                while True:
                    idle.pop().disconnect()


class Server:
    def __init__(
        self, client: Any, label: str, connect: Callable[..., Any] | None, looks_only: bool
    ) -> None:
        self.label = label
        self.owed_since: float | None = None
        self._client, self._connect = client, connect
        self._node = _Node(client) if connect else None
        self._may_be_cluster = bool(connect)
        self._suffix = "_RO" if looks_only else ""  # which a user who may only read can be allowed
        values = {name: getattr(protocols, name) for name in _CONSTANTS.split()}
        values["FREE_PAUSES"] = FREE_PAUSES
        self._constants = " ".join(f"local {name} = {value}" for name, value in values.items())
        self._is_permitted = False
        self._pid = 0  # of the process that last used the client
        self._births: dict[str, object] = {}

    def names(self) -> list[str]:
        names: list[str] = self._ask(("SMEMBERS", _NAMES), ())
        return names

    def close(self) -> None:
        if self._node:
            self._node.close()
        elif self._connect:  # a caller's client is theirs to close
            self._client.close()

    def run(
        self,
        script: tuple[str, ...],
        flags: str,
        name: str,
        keys: tuple[str, ...],
        args: Sequence[object],
        first_args: tuple[str, ...] = (),
    ) -> Any:
        """Run a script. `first_args` come before `args`, and are the same from call to call."""
        if not self._is_permitted:
            self._check_permissions(keys[0])
        source, digest = _script(script, flags, self._constants)
        usual = len(keys), *keys, *first_args
        try:
            reply = self._ask(("EVALSHA" + self._suffix, digest, *usual), args)
        except exceptions.NoScriptError:
            reply = self._ask(("EVAL" + self._suffix, source, *usual), args)
        if type(reply) is str:
            return reply
        status, *rest = reply
        if status == "format":
            raise newer_format(f"{name!r} in {self.label}", rest[0])
        if status == "terms":
            raise other_terms(name, Terms(*rest), Terms(first_args[1], first_args[2]))
        answer, born = rest
        # The list of names lies in another slot of a cluster, so it can't be part of the step.
        if flags != READS and born and self._births.get(keys[0]) != born:
            try:
                self._ask(("SADD", _NAMES), [f"{keys[0].split(':')[1]}:{name}"])
            except StoreUnavailable:
                return answer  # the step itself is done, and the next one tries again
            self._births[keys[0]] = born
        return answer

    def _check_permissions(self, key: str) -> None:
        # A script that is refused a command keeps its earlier writes, and Redis 7.0 doesn't say
        # which command it was. So ask before the first script, and again after any refusal.
        needed = _TO_READ if self._suffix else f"{_TO_READ} {_TO_WRITE}"
        if refused := self._ask(("EVAL" + self._suffix, _FIND_REFUSED, 1, key), (needed, _NAMES)):
            raise StoreUnavailable(
                f"{self.label} refuses this user; its ACL needs {refused} on ~timeoutmap:*"
            )
        self._is_permitted = True

    def _look_for_cluster(self, node: _Node, connect: Callable[..., Any]) -> None:
        try:
            node(("EXISTS", "timeoutmap:{a}", "timeoutmap:{b}"), ())  # only a cluster refuses this
        except exceptions.ResponseError as error:
            # Older versions of redis-py know this error's class only in a cluster's client.
            if not (
                isinstance(error, exceptions.ClusterCrossSlotError) or "CROSSSLOT" in str(error)
            ):
                raise
            # The address that we were given may outlive all the nodes that it first leads to.
            self._client, self._node = (
                connect(redis.RedisCluster, dynamic_startup_nodes=False),
                None,
            )
            node.close()
        self._may_be_cluster = False

    def _ask(self, usual: tuple[object, ...], args: Sequence[object]) -> Any:
        try:
            self.owed_since = self.owed_since or monotonic()
            if self._may_be_cluster and self._node and self._connect:
                self._look_for_cluster(self._node, self._connect)
            node = self._node
            if not node and self._pid != getpid():
                _unlock_inherited_pools(self._client)
                self._pid = getpid()
            reply = node(usual, args) if node else self._client.execute_command(*usual, *args)
            self.owed_since = None
            return _as_text(reply)
        except exceptions.NoScriptError:
            raise
        except exceptions.OutOfMemoryError as error:
            raise StoreFull(f"{self.label} is full; raise its maxmemory") from error
        except (exceptions.RedisError, exceptions.RedisClusterException, OSError) as error:
            if type(error) in (exceptions.ResponseError, exceptions.NoPermissionError):
                self._is_permitted = False
            if "WRONGTYPE" in str(error):
                problem = "holds other data under timeoutmap's keys; choose another name"
            elif "Error compiling script" in str(error):
                problem = "is too old; timeoutmap needs Redis 7 or later, or Valkey"
            else:
                # For a command that it doesn't know, a server quotes the arguments: even AUTH's.
                cause = str(error).partition(", with args")[0]
                raise StoreUnavailable(f"{self.label} failed: {cause}") from None
            raise IncompatibleStore(f"{self.label} {problem}") from error
