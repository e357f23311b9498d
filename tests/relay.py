"""Faults between a client and its store: a relay on loopback, or for SQLite the write lock."""

import contextlib
import os
import queue
import random
import signal
import socket
import sqlite3
import threading
import time
from urllib.parse import urlsplit

from support import PATIENCE, outlast, wait_until

from timeoutmap import StoreUnavailable

LOST = "the connection is cut before the server has the request"
UNANSWERED = "the connection is cut once the server has the request"
LATE = "the client waits in vain, and the server gets the request at `deliver_late`"
CUT_AND_LATE = "the connection is cut, and the server gets the request at `deliver_late`"
REPEATED = "the request passes, and Redis gets it again at `deliver_late`"


def way_to(url):
    """Return a context manager with a `url` for the same store, and `held` and `down` for it."""
    return WriteLock(url) if url.startswith("sqlite") else Relay(url)


def eventually(call, *args):
    """Repeat a call until the store is there for it, and return its result."""

    def attempt():
        with contextlib.suppress(StoreUnavailable):
            return [call(*args)]

    return wait_until(attempt, PATIENCE / 2)[0]


def freeze(process):
    process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)


def thaw(process):
    process.send_signal(signal.SIGCONT)


@contextlib.contextmanager
def stopped(process):
    freeze(process)
    yield
    thaw(process)


def make_trouble(ways, writers, until, seed=1):
    """Until a wall time, freeze the writers, and delay, cut and repeat what they send."""
    dice, relays = random.Random(seed), [way for way in ways if isinstance(way, Relay)]
    with contextlib.ExitStack() as fates:
        for number, relay in enumerate(relays):
            choices = [LOST, UNANSWERED, CUT_AND_LATE, CUT_AND_LATE, *[None] * 150]
            choices += [REPEATED] * 30 * relay.url.startswith("redis")
            own = random.Random(seed + number)
            fates.enter_context(relay.fated(lambda _, own=own, among=choices: own.choice(among)))
        while time.time() < until:
            way, writer = dice.choice(list(zip(ways, writers, strict=True)))
            faults = [stopped(writer), way.held(), *([way.held("replies")] if relays else [])]
            with dice.choice(faults):
                outlast(dice.uniform(0.02, 0.2))
            outlast(dice.uniform(0, 0.1))
            for relay in relays:
                if dice.random() < 0.5 or not relay.url.startswith("redis"):
                    relay.deliver_late()


class WriteLock(contextlib.AbstractContextManager):
    """Unlike a relay, this holds up every writer of the store, and no reader."""

    def __init__(self, url):
        self.url = url

    def __exit__(self, *exc_info):
        pass

    @contextlib.contextmanager
    def held(self):
        path = self.url.removeprefix("sqlite:///")
        with contextlib.closing(sqlite3.connect(path, PATIENCE, isolation_level=None)) as db:
            db.execute("BEGIN IMMEDIATE")
            yield

    down = held


class Relay(contextlib.AbstractContextManager):
    """Passes TCP on to Redis or PostgreSQL.

    `latency` is the seconds each way, and `bytes_a_second` narrows the way to the server. `fate` is
    asked about each request, and may answer with one of the constants above.
    `trips` counts the times that a client has begun to speak.
    """

    def __init__(self, url):
        self.latency, self.fate, self.trips = 0, lambda request: None, 0
        self.bytes_a_second = None
        self._target = "127.0.0.1", urlsplit(url).port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = url.replace(f":{self._target[1]}", f":{self._listener.getsockname()[1]}")
        self._open = {"requests": threading.Event(), "replies": threading.Event()}
        for gate in self._open.values():
            gate.set()
        self._sockets, self._late = set(), []
        self._acceptor = _start(self._accept)

    def __exit__(self, *exc_info):
        _hang_up(self._listener)
        self._acceptor.join(PATIENCE)
        self._listener.close()
        self.cut()
        for server, _ in self._late:
            if server:
                server.close()
        wait_until(lambda: not self._sockets)

    @contextlib.contextmanager
    def held(self, direction="requests"):
        """A partition. What it held arrives afterwards, even if its sender has given up."""
        self._open[direction].clear()
        try:
            yield
        finally:
            self._open[direction].set()

    @contextlib.contextmanager
    def fated(self, fate):
        before, self.fate = self.fate, fate
        try:
            yield
        finally:
            self.fate = before

    def down(self):
        return self.fated(lambda request: LOST)

    def cut(self):
        for each in self._sockets.copy():
            _hang_up(each)

    def deliver_late(self):
        """Send what `fate` kept back, wait until the server is done with it, and count it."""
        late = [self._late.pop(0) for _ in range(len(self._late))]
        servers = [server or socket.create_connection(self._target) for server, _ in late]
        for server, (_, request) in zip(servers, late, strict=True):
            with contextlib.suppress(OSError):
                server.sendall(request)
                server.shutdown(socket.SHUT_WR)
        for server in servers:
            server.settimeout(2)  # it may be waiting for a lock that a partition holds
            with server, contextlib.suppress(OSError):
                while server.recv(1 << 16):
                    pass
        return len(late)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                self._sockets.add(client)
                _start(self._serve, client)

    def _serve(self, client):
        with client, contextlib.suppress(OSError), socket.socket() as server:
            server.connect(self._target)
            for each in client, server:
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._converse(client, server)
        self._sockets.discard(client)

    def _converse(self, client, server):
        answered, over = threading.Event(), threading.Event()
        answered.set()

        def pass_replies():
            with contextlib.suppress(OSError):
                for reply in self._arrivals(server, "replies"):
                    answered.set()
                    if not over.is_set():
                        client.sendall(reply)
            _hang_up(client)

        _start(pass_replies)
        kept_back = False
        try:
            for request in self._arrivals(client, "requests"):
                if over.is_set():
                    continue
                self.trips += answered.is_set()
                answered.clear()
                if (fate := self.fate(request)) not in (None, REPEATED):
                    over.set()
                if fate == REPEATED:
                    self._late.append((None, request))
                if fate in (LATE, CUT_AND_LATE):
                    self._late.append((server.dup(), request))
                    kept_back = True
                elif fate != LOST:
                    server.sendall(request)
                if fate in (LOST, UNANSWERED, CUT_AND_LATE):
                    _hang_up(client)
        finally:
            if not kept_back:
                _hang_up(server, socket.SHUT_WR)

    def _arrivals(self, source, direction):
        """Yield what a socket sends, when it would reach the other end."""
        packets = queue.SimpleQueue()

        def read():
            with contextlib.suppress(OSError):
                while data := source.recv(1 << 14 if self.bytes_a_second else 1 << 20):
                    packets.put((time.monotonic() + self.latency, data))
            packets.put(None)

        _start(read)
        for due, data in iter(packets.get, None):
            if (early := due - time.monotonic()) > 0:
                time.sleep(early)
            if (rate := self.bytes_a_second) and direction == "requests":
                time.sleep(len(data) / rate)
            self._open[direction].wait()
            yield data


def _start(function, *args):
    thread = threading.Thread(target=function, args=args, daemon=True)
    thread.start()
    return thread


def _hang_up(connection, how=socket.SHUT_RDWR):
    with contextlib.suppress(OSError):
        connection.shutdown(how)
