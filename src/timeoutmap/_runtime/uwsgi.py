"""uWSGI imports the program in its master, and by default forks workers without telling Python.

A worker then hangs if a thread of the master held the GIL, or a lock in SQLite, at that moment.
"""

import sys
import threading
from typing import Any

_HOOKS_OPTION = "py-call-uwsgi-fork-hooks"
_OLDEST_WITH_HOOKS = 2, 0, 27
# With the hooks on, uWSGI runs a mule, or loads a mounted app, without the GIL, and crashes.
_CLASHING_OPTIONS = {"mule", "mules", "farm", "mount"}

_hooks_turned_on = False


def is_master() -> bool:
    """Return whether this is a process of uWSGI's that isn't a worker."""
    if "uwsgi" not in sys.builtin_module_names and "uwsgi" not in sys.modules:
        return False
    return getattr(_server(), "worker_id", lambda: None)() == 0


def is_about_to_fork_unsafely() -> bool:
    """Return whether the first workers have yet to be forked, and no hook will be called."""
    if _hooks_turned_on or not is_master() or _HOOKS_OPTION in (server := _server()).opt:
        return False
    return not (server.masterpid() and server.workers()[0]["pid"])


def turn_on_fork_hooks() -> None:
    """Have uWSGI take the GIL and call Python's hooks at each fork, if it isn't too late to ask.

    uWSGI first looks at that option when the main thread has imported the program. Python has no
    call that sets one, so this uses the function with which uWSGI reads its command line.
    """
    global _hooks_turned_on
    if not is_about_to_fork_unsafely() or threading.current_thread() is not threading.main_thread():
        return
    server = _server()
    if server.version_info >= _OLDEST_WITH_HOOKS and _CLASHING_OPTIONS.isdisjoint(server.opt):
        try:
            import ctypes

            set_option = ctypes.PyDLL(None).uwsgi_manage_opt
        except (ImportError, AttributeError):  # Python or uWSGI was built without it
            return
        _hooks_turned_on = bool(set_option(_HOOKS_OPTION.encode(), None))


def _server() -> Any:
    return __import__("uwsgi")
