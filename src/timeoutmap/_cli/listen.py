"""`timeoutmap watchdog listen`: take pings, raise the alarms, and send them on."""

import signal
import threading
from contextlib import ExitStack, suppress
from datetime import timedelta
from functools import cache
from typing import Any

import click

from .._core.errors import StoreUnavailable, TimeoutMapError
from ..watchdog import Watchdog
from . import common
from .common import name_option, pauses_option, store_option
from .notify import Notifier, notify_option, once_store_is_up, wait_option
from .web import host_option, serve


@click.command()
@click.option("--port", type=click.IntRange(0, 65_535), required=True)
@host_option
@notify_option
@wait_option
@click.option("--group", help="The digests' group.  [default: named by a hash of the URL]")
@pauses_option("Whether the time in which no process can take pings counts as silence.", "forgive")
@store_option
@name_option
def listen(
    port: int,
    host: str,
    notify: str | None,
    wait: timedelta,
    group: str | None,
    pauses: Any,
    name: str,
) -> None:
    """Take pings over HTTP, for hosts that have only curl, and keep the watchdog running.

    `watchdog url` prints a key's own URL. /ping/KEY, /start/KEY and /fail/KEY work too, with
    $TIMEOUTMAP_TOKEN as `Authorization: Bearer`. The body of a failure is its reason.

    \b
    Example:
      timeoutmap watchdog listen --port 8081 --notify "$APPRISE_URL" --name jobs
    """
    token = common.ping_token()
    if group is not None and not notify:
        raise click.UsageError("--group needs --notify")
    from ..web._ping import ping_app

    store, notifier = common.store_url(), None if notify is None else Notifier(notify, name)
    stack, opening, failures = ExitStack(), threading.Lock(), list[TimeoutMapError]()
    open_once = cache(lambda: stack.enter_context(Watchdog(store=store, name=name, pauses=pauses)))

    def open_watchdog() -> Watchdog[Any]:
        """The pings and the alarms share one, since each would hold a copy of every key."""
        with opening:
            return open_once()

    def keep_watch() -> None:
        """This may have to wait for the store. Meanwhile pings get 503, and clients try again."""
        try:
            dog = once_store_is_up(open_watchdog, notifier)
            if notifier:
                notifier.follow(dog, group, wait)
        except TimeoutMapError as error:  # an outage will pass, but a wrong name won't
            failures.append(error)
            signal.raise_signal(signal.SIGTERM)

    def stop(*_: object) -> None:
        """The server passes the signal on once it has stopped. The watchdog has yet to close."""
        raise failures[0] if failures else SystemExit(143)

    app = ping_app(open_watchdog, name, token)
    signal.signal(signal.SIGTERM, stop)
    common.show_warnings()
    with stack:
        with suppress(StoreUnavailable):  # so that a mistake ends the command before it serves
            open_watchdog()
        threading.Thread(target=keep_watch, daemon=True).start()
        serve(app, host, port, "Taking pings at")
