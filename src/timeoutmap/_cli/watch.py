"""`timeoutmap watch`: heartbeats in, joins and timeouts out; or a watchdog's events."""

import json
import logging
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from itertools import islice
from typing import Any

import click
from click.core import ParameterSource

from .._core.errors import StoreUnavailable, one_of
from .._core.events import Event, Gap, Joined, Removed, TimeOut
from .._core.extras import needs_extra
from .._core.logger import log, masked_urls
from .._core.masking import masked
from .._display import as_json, printable, relative, roughly
from .._map import TimeoutMap
from .._map.pacer import Pauses
from .._runtime.listeners import Stream
from .._stores.log import refuse_gaps
from ..watchdog import Down, FeedLost, FeedRestored, Late, Recovered, Watchdog
from ..watchdog._watchdog import subscribe_from_alarms
from . import common
from .common import DurationType, feed_lines, json_option, pauses_option, store_option
from .keys import find_map, open_map
from .notify import Notifier, notify_option, once_store_is_up, wait_option
from .watchdog import open_watchdog

_MAP_WORDS: dict[type, str] = {Joined: "joined", TimeOut: "timeout", Removed: "removed"}
_WATCHDOG_WORDS: dict[type, str] = {
    Late: "late",
    Down: "down",
    Recovered: "recovered",
    FeedLost: "feed_lost",
    FeedRestored: "feed_restored",
}
_WORDS = _MAP_WORDS | _WATCHDOG_WORDS
_BACKLOG = 10_000_000

# No variable can hold a NUL or half a surrogate pair, and the alarm must still go out. The
# surrogates that are left out here stand for bytes, and become those again.
_UNFIT = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")

_encode = json.JSONEncoder(default=as_json).encode


class _CommandFailed(Exception):
    """Has a group try the command again. The user has been told why already."""


@click.command()
@click.option("--timeout", type=DurationType(), help="Such as 30s, 5m or 1h30m.")
@json_option
@click.option(
    "--exec", "command", metavar="CMD", help="A shell command to run on each timeout or alarm."
)
@click.option(
    "--on",
    metavar="EVENT",
    multiple=True,
    help="Run CMD on this event instead, such as down or recovered. It can be repeated.",
)
@notify_option
@wait_option
@store_option
@click.option("--name", help="Follow this shared map or watchdog.")
@click.option(
    "--group",
    help="Act in one watcher of this group, try again after a failure, and resume on a restart.",
)
@pauses_option("For a map that is new.  [default: count if it is shared, or else forgive]")
def watch(
    timeout: timedelta | None,
    in_json: bool,
    command: str | None,
    on: tuple[str, ...],
    notify: str | None,
    wait: timedelta,
    name: str | None,
    group: str | None,
    pauses: Pauses | None,
) -> None:
    """Take each line of standard input as a heartbeat, and print joins and timeouts.

    At the end of the input it waits for the keys that are left. A line is UTF-8, of 1,000
    characters at most. CMD gets the key only as $TIMEOUTMAP_KEY.

    With --store or --name it follows a shared map, and needs --timeout only to read input.
    With --group, a CMD that fails is tried 20 times in about an hour, even across restarts.

    On a watchdog it prints each event, beginning with those that stand. CMD runs on each alarm,
    and also gets $TIMEOUTMAP_EVENT (such as down or feed_lost) and $TIMEOUTMAP_REASON.

    \b
    Examples:
      tail -f app.log | stdbuf -oL cut -d' ' -f1 | timeoutmap watch --timeout 30s
      timeoutmap watch --name devices --exec 'logger -- "$TIMEOUTMAP_KEY is silent"'
    """
    context = click.get_current_context()
    shared = name is not None or bool(context.meta.get("store"))
    if not (shared or timeout):
        raise click.UsageError("pass --timeout, such as --timeout 30s, or --name for a shared map")
    if "" in (command, notify):  # as from a variable that isn't set, and no alarm would go out
        raise click.UsageError("--exec and --notify can't be empty")
    if group is not None and not (shared and (command or notify)):
        raise click.UsageError("--group needs --exec or --notify, and a shared map or a watchdog")
    if on and not command:
        raise click.UsageError("--on needs --exec")
    name = "default" if name is None else name
    notifier = Notifier(notify, name) if notify and shared and not timeout else None
    find = partial(find_map, name, bool(timeout), "map or watchdog")
    stored = once_store_is_up(find, notifier) if shared else None
    is_watchdog = stored is not None and stored.kind == "watchdog"
    if not is_watchdog and context.get_parameter_source("notify") is ParameterSource.COMMANDLINE:
        raise click.UsageError("--notify needs a watchdog")
    known = (_WATCHDOG_WORDS if is_watchdog else _MAP_WORDS).values()
    usual = {"down", "feed_lost"} if is_watchdog else {"timeout"}
    words = {one_of("--on", word.replace("-", "_"), known) for word in on} or usual
    keys: Any
    if is_watchdog:
        if timeout or pauses:
            raise click.UsageError(
                f"{name!r} is a watchdog, which takes no --timeout or --pauses; "
                "send its heartbeats with `timeoutmap watchdog beat`"
            )
        keys = once_store_is_up(partial(open_watchdog, name), notifier)
    elif shared:
        keys = open_map(name, stored, timeout, pauses)
    else:
        assert timeout
        keys = TimeoutMap(timeout, pauses=pauses or "forgive")
    failures: list[Exception] = []
    try:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the terminal is restored
        if command:
            # Its output would break the table, or the lines of JSON.
            run = partial(_execute, command, in_json or sys.stdout.isatty())
            once_store_is_up(partial(_run_on, keys, words, run, group), notifier)
            log.addFilter(_is_news)
        if notifier and is_watchdog:  # a group has one place in the log, which is the command's
            notifier.follow(keys, None if command else group, wait)
        events = once_store_is_up(partial(keys.events, True, _BACKLOG), notifier)
        common.show_warnings()
        if timeout:
            threading.Thread(
                target=_read, args=(keys, timeout if shared else None, failures), daemon=True
            ).start()
        if in_json:
            _print_lines(events, _alarm_as_json if is_watchdog else _as_json)
        elif sys.stdout.isatty() and not is_watchdog:
            _show_table(events, keys)
        else:
            _print_lines(events, _as_text)
    except BaseException:
        with suppress(TimeoutError):
            keys.close(0.5)
        raise
    keys.close()
    if failures:
        raise failures[0]


def _read(keys: Any, shared_timeout: timedelta | None, failures: list[Exception]) -> None:
    """Feed the input to the map, wait for its keys to go, and close the map to end the command.

    A shared map is given the timeout with each heartbeat, since its keys may have had others.
    """
    try:
        if shared_timeout:
            last = feed_lines(partial(keys.insert_or_update, timeout=shared_timeout)).last_key
            if last is None:  # there was no input, so go on following what others write
                return
            # Of the keys that we wrote, the last has the latest deadline.
            while True:
                with suppress(StoreUnavailable):
                    if last not in keys:
                        break
                time.sleep(0.02)
        else:
            feed_lines(keys.insert_or_update, keys.insert_or_update_many)
            while keys:
                time.sleep(0.02)
    except Exception as error:
        failures.append(error)
    keys.close()


def _run_on(keys: Any, words: set[str], run: Callable[[Any], object], group: str | None) -> None:
    callback = partial(refuse_gaps, lambda event: _WORDS[type(event)] in words and run(event))
    options = {} if isinstance(keys, TimeoutMap) else {"group": group}
    if words == {"timeout"}:  # which spares the workers all the joins
        keys.on_timeout(run, **options)
    elif not isinstance(keys, Watchdog):
        keys.subscribe(callback, **options)
    elif group is None:
        # Opening it polls, so an overdue key may be down before any callback is added.
        keys.subscribe(lambda e: isinstance(e, Gap) or callback(e), initial=True, group=None)
    else:
        subscribe_from_alarms(keys, callback, group)


def _is_news(record: logging.LogRecord) -> bool:
    """Keep a command's failure out of the log, since `_execute` has already reported it."""
    return not (record.exc_info and isinstance(record.exc_info[1], _CommandFailed))


def _execute(command: str, to_stderr: bool, event: Any) -> None:
    key = event.key if isinstance(event.key, str) else repr(event.key)
    subject = "the feed" if event.key is None else repr(masked_urls(key))
    facts = {
        "TIMEOUTMAP_KEY": "" if event.key is None else key,
        "TIMEOUTMAP_EVENT": _WORDS[type(event)],
        "TIMEOUTMAP_REASON": _reason(event) or "",
    }
    environment = os.environ | {name: _UNFIT.sub("?", text) for name, text in facts.items()}
    try:
        done = subprocess.run(
            command,
            shell=True,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE if to_stderr else None,
            errors="replace",
        )
    except (OSError, ValueError) as error:
        common.complain(f"--exec could not run for {subject}: {error}")
        raise _CommandFailed from None
    for line in (done.stdout or "").splitlines():
        print(printable(line), file=sys.stderr)
    if done.returncode not in (0, -signal.SIGINT):
        common.complain(f"--exec ended with status {done.returncode} for {subject}")
    if done.returncode:
        raise _CommandFailed


def _reason(event: object) -> str | None:
    """Return an alarm's reason without its passwords. Nothing else here may read it."""
    reason: str | None = getattr(event, "reason", None)
    return reason and masked(reason)


def _as_text(event: Any) -> str:
    line = _WORDS[type(event)] + ("" if event.key is None else f" {printable(event.key)}")
    if reminder := getattr(event, "reminder", 0):
        line += f" (reminder {reminder})"
    return f"{line}: {printable(reason)}" if (reason := _reason(event)) else line


def _as_json(event: Any, **more: object) -> str:
    seen = event.last_seen and event.last_seen.isoformat()
    return _encode({"event": _WORDS[type(event)], "key": event.key, "last_seen": seen, **more})


def _alarm_as_json(event: Any) -> str:
    return _as_json(event, reason=_reason(event), reminder=getattr(event, "reminder", None))


def _print_lines(events: Stream[Event], as_line: Callable[[Any], str]) -> None:
    for event in events:
        if isinstance(event, Gap):
            common.complain("events were missed; what stands now follows")
            continue
        sys.stdout.write(as_line(event) + "\n")
        if not events.backlog:
            sys.stdout.flush()


def _show_table(events: Iterable[Event], keys: Any) -> None:
    """Show the keys that changed last, as many as fit."""
    latest: dict[Any, Any] = {}

    def row(event: Any) -> tuple[object, ...]:
        if isinstance(event, Joined):
            with suppress(KeyError, StoreUnavailable):
                seen, left = keys.last_seen(event.key), keys.remaining(event.key)
                return event.key, "present", relative(seen), roughly(left)
        state = "timed out" if isinstance(event, TimeOut) else "gone"
        return event.key, state, relative(event.last_seen), ""

    def render() -> Any:
        room = max(shutil.get_terminal_size().lines - 3, 1)
        # Rich calls this on a thread of its own, so read from a copy.
        rows = list(map(row, islice(reversed(latest.copy().values()), room)))
        made = common.table(["Key", "State", "Last seen", "Time left"], rows)
        for line, (_, state, *_) in zip(made.rows, rows, strict=True):
            line.style = "green" if state == "present" else "red"
        return made

    with needs_extra("cli"):
        from rich.live import Live

    with Live(get_renderable=render):
        for event in events:
            if isinstance(event, Gap):
                latest.clear()
                continue
            latest.pop(event.key, None)
            latest[event.key] = event
            if len(latest) > 2000:
                latest = dict(list(latest.items())[-1000:])
