"""What the commands that keep running share: `--notify`, and bearing with a store that is down."""

import hashlib
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import click

from .._core.errors import Closed, StoreUnavailable
from .._core.extras import needs_extra
from .._core.logger import masked_urls
from ..watchdog import Watchdog
from . import common

R = TypeVar("R")

DOWN_SECONDS = 60
_CHECK_SECONDS = 1

notify_option = click.option(
    "--notify",
    metavar="URL",
    envvar="TIMEOUTMAP_NOTIFY",
    help="Send a watchdog's digests to this Apprise URL.  [default: $TIMEOUTMAP_NOTIFY]",
)
wait_option = click.option(
    "--wait",
    type=common.DurationType(),
    default="10s",
    show_default=True,
    help="How long a digest gathers events.",
)


class NotSent(Exception):
    pass


class Notifier:
    """Sends messages to an Apprise URL. That holds secrets, so no message or error may show it."""

    def __init__(self, url: str, name: str) -> None:
        with needs_extra("notify"):
            import apprise

        self._services, self._name = apprise.Apprise(), name
        if not self._services.add(url := url.strip()):
            raise click.UsageError(
                "--notify needs an Apprise URL, such as ntfys://host/topic or json://host/path"
            )
        self._group = f"notify-{hashlib.sha256(url.encode()).hexdigest()[:12]}"
        self._down_since: float | None = None
        self._has_said_down = False

    def follow(self, dog: Watchdog[Any], group: str | None, wait: timedelta) -> None:
        group = self._group if group is None else group
        once_store_is_up(lambda: dog.on_digest(self._send, wait=wait, group=group), self)
        threading.Thread(target=self._mind_store, args=[dog], daemon=True).start()

    def note_store(self, error: StoreUnavailable | None) -> None:
        """No alarm can come while the store is down, so that is an alarm of its own."""
        now = time.monotonic()
        self._down_since = (self._down_since or now) if error else None
        is_long = now - (self._down_since or now) >= DOWN_SECONDS
        is_down = error is not None and (is_long or self._has_said_down)
        if is_down != self._has_said_down:
            down = f"The store is down, so no alarm can be raised. {error}"
            with suppress(NotSent):  # the next check tries again
                self._send(down if is_down else "The store is back.")
                self._has_said_down = is_down

    def _mind_store(self, dog: Watchdog[Any]) -> None:
        with suppress(Closed):
            while True:
                try:
                    dog.get("")
                    self.note_store(None)
                except StoreUnavailable as error:
                    self.note_store(error)
                time.sleep(_CHECK_SECONDS)

    def _send(self, message: object) -> None:
        # As plain text, which Apprise escapes for a service that takes markup.
        title = f"Watchdog {masked_urls(self._name)}"
        if not self._services.notify(str(message), title, body_format="text"):
            raise NotSent("the service that --notify names did not take a message")


def once_store_is_up(call: Callable[[], R], notifier: Notifier | None) -> R:
    has_complained = False
    while True:
        try:
            return call()
        except StoreUnavailable as error:
            if not has_complained:
                common.complain(f"{error}; waiting for it")
            has_complained = True
            if notifier:
                notifier.note_store(error)
        time.sleep(_CHECK_SECONDS)
