"""Deleting a group that is retired."""

import secrets

from ..._stores.protocols import Store, Swap
from .lease import as_new, group_space
from .parked import parked_spaces


def remove_group(store: Store, name: str, group: str) -> bool:
    """Delete a group and all that waits for it. Stop, and return `False`, if a process takes it.

    This takes many swaps, and a process may join between any two. It then claims the group's
    record, which goes last, and so keeps its place in the log. A page is deleted only if the record
    was still unclaimed after the page was read, so nothing that the newcomer parks is touched. The
    queues go before their events, so that it finds none with a hole.
    """
    groups = store.records(group_space(name))
    now_ms, found = groups.get([group])
    if not found:
        return True
    if (found[0].wake or 0) > now_ms:
        return False
    # A newcomer then begins with the alarms that stand, in place of any that are deleted below.
    ours = as_new(found[0])._replace(version=secrets.token_hex(8), task="")
    if not all(groups.swap([Swap(group, found[0].version, ours)])):
        return False
    for records in map(store.records, parked_spaces(name, group)):
        position = None
        while position != "":
            page, position = records.scan(position or "")
            if [each.version for each in groups.get([group])[1]] != [ours.version]:
                return False
            if page and not all(records.swap([Swap(r.id, r.version, None) for r in set(page)])):
                return False
    return all(groups.swap([Swap(group, ours.version, None)]))
