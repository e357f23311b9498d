"""Which keys a dict can look up without running Python code.

Under the GIL, CPython switches threads, runs signal handlers and collects garbage only at a call,
a backward jump or the making of a container. So a stretch of code with none of these is atomic,
provided that the keys it looks up are plain, and that no debugger traces it. Stepping an iterator
that is written in C is not a call in this sense, which is how such a stretch reads the clock.
"""

import sys
import sysconfig
from collections.abc import Hashable
from typing import Any

_HAS_GIL = sys.implementation.name == "cpython" and not sysconfig.get_config_var("Py_GIL_DISABLED")


def plain_types() -> set[type]:
    """Return the types that a table can start with as plain: none, if nothing is atomic here."""
    atomic = _HAS_GIL and not has_debugger()
    return {str, int, bytes, float, bool, type(None)} if atomic else set()


def has_debugger() -> bool:
    """Return whether there is one of those that `sys.gettrace` doesn't show."""
    monitoring = getattr(sys, "monitoring", None)  # from Python 3.12 on
    return bool(monitoring and monitoring.get_tool(monitoring.DEBUGGER_ID))


def all_plain(plain: set[type], parts: Any) -> bool:
    for part in parts:
        if type(part) not in plain:
            return False
    return str in plain  # whether there are any, without a call


def note_key(plain: set[type], key: Hashable) -> None:
    """Update `plain` for a key that enters the table and whose type is not in it.

    One key that isn't plain empties it for good, since any lookup may compare with that key.
    """
    kind = type(key)
    if isinstance(key, tuple) and (kind.__hash__, kind.__eq__) == (tuple.__hash__, tuple.__eq__):
        for part in key:
            if type(part) not in plain:
                note_key(plain, part)
    elif plain and (kind.__hash__, kind.__eq__) == (object.__hash__, object.__eq__):
        plain.add(kind)
    else:
        plain.clear()
