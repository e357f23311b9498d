"""Keeping the passwords of URLs out of the page, its links and its JSON.

Any key, name or id may be a URL. So all text is masked on its way out, and what a link then names
by its masked form is looked up on its way back in.
"""

import hmac
import secrets
from collections.abc import Callable, Iterable
from dataclasses import fields, is_dataclass, replace
from typing import Any

from .._core.errors import InvalidValue
from .._core.logger import MASK, masked_urls
from .._display import key_text, masked_key

_POSITIONS_KEPT = 1000
_salt = secrets.token_bytes()
_positions: dict[str, str] = {}  # by their stand-ins, the latest last


def concealed(data: Any, field: str = "") -> Any:
    """Return a copy of a view's records, or of lists and dicts of them, that is fit to be sent."""
    if field == "next":
        return _stand_in(data)
    if is_dataclass(data) and not isinstance(data, type):
        names = [each.name for each in fields(data)]
        return replace(data, **{name: concealed(getattr(data, name), name) for name in names})
    if isinstance(data, dict):
        return {concealed(name): concealed(each) for name, each in data.items()}
    return type(data)(map(concealed, data)) if type(data) in (list, tuple) else masked_key(data)


def revealed(shown: Any, candidates: Callable[[], Iterable[Any]]) -> Any:
    """Return the key, name or id that a link means. Only a masked one needs the `candidates`."""
    if MASK not in (text := key_text(shown)):
        return shown
    found = {each for each in candidates() if masked_key(each) == shown}
    if len(found) > 1:
        raise InvalidValue(f"several keys or names are shown as {text}; give the whole one")
    return found.pop() if found else shown


def real_position(position: str) -> str:
    """Return what a stand-in stands for, if this process still knows."""
    return _positions.get(position, position)


def _stand_in(position: str) -> str:
    """A position may hold its page's last key, and wouldn't lead to the next page if masked."""
    global _positions
    if masked_urls(position) == position:
        return position
    # A view refuses a NUL, so a stand-in that has been forgotten gets a clear error.
    stand_in = "\0" + hmac.digest(_salt, position.encode(errors="replace"), "sha256").hex()
    _positions = dict([*list(_positions.items())[-_POSITIONS_KEPT:], (stand_in, position)])
    return stand_in
