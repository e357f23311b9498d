"""A psycopg connection that does its own waiting.

psycopg would wait for a frozen server for ever. It also chooses how to wait when it is imported, so
if gevent patches the process later, each query and each connect blocks every greenlet. This module
makes a new selector for each wait instead.

It uses three things that psycopg doesn't document: the generators that `Connection.wait` is given,
`conninfo_attempts` and `timeout_from_conninfo`. Check these on each new psycopg.
"""

import select
import selectors
from selectors import EVENT_READ, EVENT_WRITE
from time import monotonic
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_attempts, make_conninfo, timeout_from_conninfo
from psycopg.pq import ConnStatus, PGconn, PollingStatus
from psycopg.pq.abc import PGconn as AnyPGconn

PATIENCE_SECONDS = 2  # the least that libpq takes for connecting

# Ctrl-C doesn't end a wait on Windows, or when another thread gets the signal, so waits are short.
_INTERVAL_SECONDS = 0.1


class TooSlow(psycopg.OperationalError):
    pass


class Connection(psycopg.Connection[Any]):
    patience_seconds: float = PATIENCE_SECONDS

    def wait(self, gen: Any, *args: Any, **options: Any) -> Any:
        """Run one of psycopg's generators, which yields the events that it needs of the socket.

        After Ctrl-C the caller must close the connection. psycopg would first ask the server to
        cancel the query, which takes seconds if the server is out of reach.
        """
        try:
            wanted = next(gen)
            # Only silence counts, since a long reply may take a while on a narrow link.
            while ready := _wait(self.pgconn.socket, wanted, monotonic() + self.patience_seconds):
                wanted = gen.send(ready)
        except StopIteration as done:
            return done.value
        raise TooSlow("the server did not answer in time")


def connect(settings: dict[str, Any]) -> Connection:
    """Try each address in turn, as `psycopg.connect` does. That has no hook for its waiting."""
    seconds = timeout_from_conninfo(settings)
    failures = []
    for attempt in conninfo_attempts(settings):
        try:
            db = Connection(_shake_hands(make_conninfo("", **attempt), monotonic() + seconds))
        except psycopg.OperationalError as error:
            failures.append(str(error))
        else:
            db.autocommit, db.prepare_threshold = True, None
            return db
    raise psycopg.OperationalError("; ".join(dict.fromkeys(failures)))


def _shake_hands(conninfo: str, deadline: float) -> AnyPGconn:
    """Connect to one address, by the steps that libpq's manual gives for `PQconnectStart`."""
    pgconn = PGconn.connect_start(conninfo.encode())
    try:
        status: int = PollingStatus.WRITING
        while status != PollingStatus.OK:
            if status == PollingStatus.FAILED or pgconn.status == ConnStatus.BAD:
                raise psycopg.OperationalError(f"connection failed: {pgconn.get_error_message()}")
            wanted = EVENT_READ if status == PollingStatus.READING else EVENT_WRITE
            if not _wait(pgconn.socket, wanted, deadline):
                raise psycopg.OperationalError("connection timeout expired")
            status = pgconn.connect_poll()
        pgconn.nonblocking = 1
    except BaseException:
        pgconn.finish()
        raise
    return pgconn


def _wait(socket: int, wanted: int, deadline: float) -> int:
    """Return the events that a socket is ready for, or 0 if it is silent past the deadline.

    The socket is asked before the clock, so that a pause of this process isn't blamed on the
    server. A broken socket counts as ready, and libpq then finds out what is wrong with it.
    """
    # `select.select` refuses descriptors from 1024 on, except on Windows, which has no `poll`.
    kind = selectors.PollSelector if hasattr(select, "poll") else selectors.SelectSelector
    with kind() as selector:
        selector.register(socket, wanted)
        while not (ready := selector.select(_INTERVAL_SECONDS)):
            if monotonic() >= deadline:
                return 0
    _, events = ready[-1]  # gevent may report one socket twice
    return events
