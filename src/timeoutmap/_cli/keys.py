"""`timeoutmap keys`: a shared map from a shell script."""

from datetime import timedelta
from functools import partial
from typing import Any

import click

from .._core.errors import InvalidValue
from .._display import relative, roughly
from .._stores.protocols import StoreMissing
from ..shared import SharedTimeoutMap
from ..viewer import KeyInfo, MapInfo
from ..viewer._view import no_such_map
from . import common
from .common import DurationType, feed_lines, json_option, name_option, pauses_option, store_option

search_option = click.option(
    "--search", metavar="TEXT", default="", help="List only the keys that contain this."
)

_ADVICE = {
    "watchdog": "use `timeoutmap watchdog`",
    "presence": "`timeoutmap keys list` shows its users",
}


def find_map(name: str, may_be_new: bool, wanted: str = "map") -> MapInfo | None:
    """Return what is stored under a name. Unless it `may_be_new`, there must be something."""
    try:
        with common.open_view() as view:
            stored = view.map(name)
            if not (stored or may_be_new):
                raise no_such_map(view, name, wanted)
            return stored
    except (InvalidValue, StoreMissing):
        if may_be_new:  # opening the map then makes the store, or says what is wrong with it
            return None
        raise


def _check_kind(stored: MapInfo | None, *kinds: str) -> None:
    if stored and stored.kind not in kinds:
        advice = _ADVICE.get(stored.kind, "a newer version may have made it")
        raise click.ClickException(f"{stored.name!r} is a {stored.kind}, not a map; {advice}")


def open_map(
    name: str, stored: MapInfo | None, timeout: timedelta | None = None, pauses: str | None = None
) -> SharedTimeoutMap[Any]:
    """Join a map on its own terms, or create it. `stored` is what `find_map` has returned."""
    _check_kind(stored, "map")
    terms: Any = pauses or (stored.pauses if stored else "count")
    # A command that has no timeout sends no heartbeats, so any will do.
    return SharedTimeoutMap(timeout or 30, store=common.store_url(), name=name, pauses=terms)


@click.group()
@store_option
def keys() -> None:
    """Write to a shared map, or list it.

    \b
    Example:
      timeoutmap keys beat backup --timeout 25h --store sqlite:///app.db
    """


@keys.command()
@click.argument("given", metavar="[KEY]...", nargs=-1)
@click.option("--timeout", type=DurationType(), required=True, help="Such as 30s, 5m or 1h30m.")
@store_option
@name_option
@pauses_option("For a map that is new.  [default: count]")
def beat(given: tuple[str, ...], timeout: timedelta, name: str, pauses: str | None) -> int:
    """Send a heartbeat for each KEY, or without any, for each line of standard input.

    \b
    Example:
      timeoutmap keys beat pump boiler --timeout 5m --name devices
    """
    common.refuse_blank(given)
    with open_map(name, find_map(name, may_be_new=True), timeout, pauses) as shared:
        send = partial(shared.insert_or_update, timeout=timeout)
        for key in given:
            send(key)
        refused = 0 if given else feed_lines(send).refused
        shared.flush()
    return 1 if refused else 0


def list_all(name: str, search: str, status: str | None) -> list[KeyInfo]:
    """Return the keys on all of a view's pages, in the order of their text."""
    found: dict[object, KeyInfo] = {}  # a key whose status changes meanwhile may come twice
    position = None
    with common.open_view() as view:
        while position != "":
            page = view.keys(name, search, position or "", 1000, status=status or "")
            found |= {each.key: each for each in page.keys}
            position = page.next
    return sorted(found.values(), key=lambda each: str(each.key))


@keys.command("list")
@click.option("--status", help="For a map, overdue; for a presence, online, away or offline.")
@search_option
@store_option
@name_option
@json_option
def list_keys(status: str | None, search: str, name: str, in_json: bool) -> None:
    """List the present keys, with when each was last seen and its time left.

    \b
    Example:
      timeoutmap keys list --name devices --status overdue
    """
    _check_kind(info := find_map(name, may_be_new=False), "map", "presence")
    found = list_all(name, search, status)
    if in_json:
        fields = "key", "last_seen", "remaining", "status"
        common.print_json([common.pick(each, fields) for each in found])
    else:
        rows = ((k.key, relative(k.last_seen), k.status or roughly(k.remaining)) for k in found)
        last = "Status" if info and info.kind == "presence" else "Time left"
        common.print_rows(["Key", "Last seen", last], rows)


@keys.command()
@click.argument("given", metavar="KEY...", nargs=-1, required=True)
@store_option
@name_option
def remove(given: tuple[str, ...], name: str) -> None:
    """Take keys out, without a timeout.

    \b
    Example:
      timeoutmap keys remove pump --name devices
    """
    with open_map(name, find_map(name, may_be_new=False)) as shared:
        if absent := [key for key in given if not any(map(shared.remove, common.readings(key)))]:
            raise common.no_such_keys(name, absent)
