"""Running threads in a uWSGI master. Only such a process loads this.

uWSGI imports the program in its master, and by default forks workers without telling Python.
A worker then hangs if a thread of the master held the GIL, or a lock in SQLite, at that moment.
"""

import threading
import time
from typing import Any

_CLEARANCE_SECONDS = 0.5
_HOOKS_OPTION = "py-call-uwsgi-fork-hooks"
_OLDEST_WITH_HOOKS = 2, 0, 27
# With the hooks on, uWSGI runs a mule, or loads a mounted app, without the GIL, and crashes.
_CLASHING_OPTIONS = {"mule", "mules", "farm", "mount"}

_server: Any = __import__("uwsgi")  # built into the server, so no tool should look for it
_hooks_turned_on = False


def start_thread(thread: threading.Thread) -> None:
    """Start a thread, with the hooks on if they can be."""
    if _is_about_to_fork_unsafely() and threading.current_thread() is threading.main_thread():
        _turn_on_fork_hooks()
    thread.start()
    if _is_about_to_fork_unsafely():
        time.sleep(_CLEARANCE_SECONDS / 10)  # for it to reach `keep_clear_of_fork`


def keep_clear_of_fork() -> None:
    """uWSGI forks straight after the import, so this makes a hung worker less likely, no more."""
    if _is_about_to_fork_unsafely():
        time.sleep(_CLEARANCE_SECONDS)


def _is_about_to_fork_unsafely() -> bool:
    """Return whether the first workers have yet to be forked, and no hook will be called."""
    if _hooks_turned_on or _HOOKS_OPTION in _server.opt:
        return False
    return not (_server.masterpid() and _server.workers()[0]["pid"])


def _turn_on_fork_hooks() -> None:
    """Have uWSGI take the GIL and call Python's hooks at each fork.

    uWSGI first looks at that option when the main thread has imported the program. Python has no
    call that sets one, so this uses the function with which uWSGI reads its command line.
    """
    global _hooks_turned_on
    if _server.version_info >= _OLDEST_WITH_HOOKS and _CLASHING_OPTIONS.isdisjoint(_server.opt):
        try:
            import ctypes

            set_option = ctypes.PyDLL(None).uwsgi_manage_opt
        except (ImportError, AttributeError):  # Python or uWSGI was built without it
            return
        _hooks_turned_on = bool(set_option(_HOOKS_OPTION.encode(), None))
