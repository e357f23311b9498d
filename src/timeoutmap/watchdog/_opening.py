"""Joining a stored watchdog without changing its options, as commands and the ping server do."""

from contextlib import closing
from typing import Any

from .._core.durations import Duration
from .._core.errors import IncompatibleStore, InvalidValue
from .._stores import StoreAddress, open_store
from .._stores.codec import check_name
from .._stores.protocols import Store, Summary
from ._watchdog import KIND, Watchdog, _is_joining

_STAND_IN_SECONDS = 3600  # as the timeout, it counts only if the stored options are missing


def open_stored(
    store: StoreAddress, name: str, *, create_with: Duration | None = None, **options: Any
) -> Watchdog[Any]:
    """Return the watchdog of that name. If there is none, `create_with` is a new one's timeout.

    Raises:
        InvalidValue: There is none, and nothing was created.
        IncompatibleStore: The name belongs to something else.
        StoreUnavailable: The store is down.
    """
    summary = find_stored(store, name, may_be_new=create_with is not None)
    # No process of a watchdog that commands look after need be running, so its time mustn't stop.
    pauses: Any = summary.terms.pauses if summary else "count"
    token = _is_joining.set(True)
    try:
        timeout = _STAND_IN_SECONDS if create_with is None else create_with
        return Watchdog(timeout, store=store, name=name, pauses=pauses, **options)
    finally:
        _is_joining.reset(token)


def find_stored(store: StoreAddress, name: str, may_be_new: bool = False) -> Summary | None:
    """Return a watchdog's summary, or raise as `open_stored` does."""
    with closing(open_store(store, create=may_be_new)) as opened:
        summary = opened.keys(check_name("name", name), None).summary()
        if summary and summary.terms.kind != KIND:
            raise IncompatibleStore(f"{name!r} is stored as a {summary.terms.kind}, not a {KIND}")
        if not summary and not may_be_new:
            others = ", ".join(map(repr, _names(opened)[:10])) or "none"
            raise InvalidValue(f"{opened.label} has no watchdog {name!r}; it has {others}")
    return summary


def _names(store: Store) -> list[str]:
    summaries = {name: store.keys(name, None).summary() for name in store.names()[0]}
    return [name for name, each in summaries.items() if each and each.terms.kind == KIND]
