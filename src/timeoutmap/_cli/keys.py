"""`timeoutmap keys`: a shared map from a shell script."""

from contextlib import suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import click

from .._core.errors import InvalidValue
from .._display import relative, roughly
from .._stores.protocols import StoreMissing
from . import common
from .common import DurationType, json_option, name_option, pauses_option, store_option
from .lines import feed_lines

if TYPE_CHECKING:
    from ..shared import SharedTimeoutMap
    from ..viewer import MapInfo

_ADVICE = {
    "watchdog": "use `timeoutmap watchdog`",
    "presence": "`timeoutmap keys list` shows its users",
}


def find_map(name: str, may_be_new: bool) -> "MapInfo | None":
    """Return what is stored under a name. Unless it `may_be_new`, there must be something."""
    from ..viewer import StoreView

    with (
        suppress(*[InvalidValue, StoreMissing] * may_be_new),
        StoreView(common.store_url()) as view,
    ):
        if (stored := view.map(name)) is None and not may_be_new:
            view.keys(name, limit=1)  # raises, and says which maps there are
        return stored
    return None


def _check_kind(stored: "MapInfo | None", *kinds: str) -> None:
    if stored and stored.kind not in kinds:
        advice = _ADVICE.get(stored.kind, "a newer version may have made it")
        raise click.ClickException(f"{stored.name!r} is a {stored.kind}, not a map; {advice}")


def open_map(name: str, timeout: timedelta | None, pauses: str | None) -> "SharedTimeoutMap[Any]":
    """Join a map on its own terms. Only a writer, who has a `timeout`, may create it."""
    from ..shared import SharedTimeoutMap

    url, stored = common.store_url(), find_map(name, may_be_new=bool(timeout))
    _check_kind(stored, "map")
    terms: Any = pauses or (stored.pauses if stored else "count")
    return SharedTimeoutMap(timeout or 30, store=url, name=name, pauses=terms)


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
@pauses_option
def beat(given: tuple[str, ...], timeout: timedelta, name: str, pauses: str | None) -> int:
    """Send a heartbeat for each KEY, or without any, for each line of standard input.

    \b
    Example:
      timeoutmap keys beat pump boiler --timeout 5m --name devices
    """
    common.refuse_blank(given)
    with open_map(name, timeout, pauses) as shared:
        for key in given:
            shared.insert_or_update(key, timeout=timeout)
        refused = (
            not given and feed_lines(lambda key: shared.insert_or_update(key, timeout=timeout))[1]
        )
        shared.flush()
    return int(bool(refused))


@keys.command("list")
@store_option
@name_option
@json_option
def list_keys(name: str, in_json: bool) -> None:
    """List the present keys, with when each was last seen and its time left.

    \b
    Example:
      timeoutmap keys list --name devices --json
    """
    from ..viewer import StoreView

    found: dict[object, Any] = {}
    position = None
    with StoreView(common.store_url()) as view:
        _check_kind(view.map(name), "map", "presence")
        while position != "":
            page = view.keys(name, position=position or "", limit=1000)
            found |= {each.key: each for each in page.keys}
            position = page.next
    ordered = sorted(found.values(), key=lambda each: str(each.key))
    if in_json:
        common.print_json(ordered)
    else:
        rows = ((k.key, relative(k.last_seen), k.status or roughly(k.remaining)) for k in ordered)
        common.print_rows(["Key", "Last seen", "Time left"], rows)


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
    with open_map(name, None, None) as shared:
        if absent := [key for key in given if not any(map(shared.remove, common.readings(key)))]:
            raise common.no_such_keys(name, absent)
