"""Looking a watchdog up in a store, without changing anything."""

from contextlib import closing

from ..._core.errors import IncompatibleStore, InvalidValue
from ..._engine.stored_rule import Known
from ..._stores import StoreAddress, open_store
from ..._stores.codec import check_name
from ..._stores.protocols import Store
from .._settings import Options
from . import KIND
from .layout import FEED_KEY, decode_common


def stored_options(store: StoreAddress, name: str) -> Options:
    """Return a watchdog's options.

    Raises:
        InvalidValue: There is no such watchdog.
        IncompatibleStore: The name belongs to something else.
        StoreUnavailable: The store is down.
    """
    with closing(open_store(store, create=False)) as opened:
        keys = opened.keys(check_name("name", name), None)
        if summary := keys.summary():
            if summary.terms.kind != KIND:
                kind = summary.terms.kind
                raise IncompatibleStore(f"{name!r} is stored as a {kind}, not a {KIND}")
            for head in keys.get([FEED_KEY])[2]:
                if common := decode_common(Known(head.value).state):
                    return common.options._replace(pauses=summary.terms.pauses)
        others = ", ".join([repr(each) for each in _names(opened) if each != name][:10]) or "none"
        raise InvalidValue(
            f"{opened.label} has no watchdog {name!r}; it has {others}. A new one needs a timeout"
        )


def _names(store: Store) -> list[str]:
    summaries = {name: store.keys(name, None).summary() for name in store.names()[0]}
    return [name for name, each in summaries.items() if each and each.terms.kind == KIND]
