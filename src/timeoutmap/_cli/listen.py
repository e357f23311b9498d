"""`timeoutmap watchdog listen`: take pings, raise the alarms, and send them on."""

import signal
import threading
from contextlib import ExitStack, suppress
from datetime import timedelta
from typing import Any

import click

from .._core.errors import StoreUnavailable, TimeoutMapError
from . import common
from .common import name_option, store_option
from .notify import Notifier, notify_option, once_store_is_up, wait_option
from .web import host_option, serve


@click.command()
@click.option("--port", type=click.IntRange(0, 65_535), required=True)
@host_option
@notify_option
@wait_option
@click.option("--group", help="The digests' group.  [default: named by a hash of the URL]")
@click.option(
    "--pauses",
    type=click.Choice(["forgive", "count"], case_sensitive=False),
    default="forgive",
    show_default=True,
    help="Whether the time in which no process can take pings counts as silence.",
)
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
    from ..watchdog import Watchdog
    from ..web import create_ping_app

    store, notifier = common.store_url(), Notifier(notify, name) if notify else None
    app, failures = create_ping_app(store, name, token=token), list[TimeoutMapError]()

    def open_watchdog() -> Watchdog[Any]:
        return stack.enter_context(Watchdog[Any](store=store, name=name, pauses=pauses))

    def keep_watch(dog: Watchdog[Any] | None) -> None:
        """This may have to wait for the store. Meanwhile pings get 503, and clients try again."""
        try:
            dog = dog or once_store_is_up(open_watchdog, notifier)
            if notifier:
                notifier.follow(dog, group, wait)
        except TimeoutMapError as error:  # an outage will pass, but a wrong name won't
            failures.append(error)
            signal.raise_signal(signal.SIGTERM)

    def stop(*_: object) -> None:
        """The server passes the signal on once it has stopped. The watchdog has yet to close."""
        raise failures[0] if failures else SystemExit(143)

    signal.signal(signal.SIGTERM, stop)
    common.show_warnings()
    with ExitStack() as stack:
        dog = None
        with suppress(StoreUnavailable):
            dog = open_watchdog()
        threading.Thread(target=keep_watch, args=[dog], daemon=True).start()
        serve(app, host, port, "Taking pings at")
