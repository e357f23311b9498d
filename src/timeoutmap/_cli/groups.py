"""`timeoutmap groups`: the groups of a shared map, a presence or a watchdog."""

from contextlib import closing

import click

from .._stores import open_store
from ..shared._groups import remove_group
from . import common
from .common import name_option, store_option
from .keys import find_map


@click.group()
@store_option
def groups() -> None:
    """Manage the groups that handle events.

    \b
    Example:
      timeoutmap groups remove pager --name devices --store sqlite:///app.db
    """


@groups.command()
@click.argument("group")
@store_option
@name_option
def remove(group: str, name: str) -> None:
    """Delete a retired GROUP, with all the events that wait for it.

    \b
    Example:
      timeoutmap groups remove pager --name devices
    """
    # Look first, since a store that is opened for writing is also upgraded.
    info = find_map(name, may_be_new=False)
    found = {each.name: each for each in info.groups} if info else {}
    if group not in found:
        listed = ", ".join(map(repr, found)) or "none"
        raise click.ClickException(f"{name!r} has no group {group!r}; it has {listed}")
    if found[group].active:
        raise click.ClickException(
            f"the group {group!r} has a handler; stop it, or if it has died, wait for its lease"
        )
    with closing(open_store(common.store_url())) as store:
        if not remove_group(store, name, group):
            raise click.ClickException(
                f"the group {group!r} stays, since another process has just begun to use it; "
                "some of the events that waited for a retry may have been deleted"
            )
