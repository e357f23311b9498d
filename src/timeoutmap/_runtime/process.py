"""The two things that happen to a whole process: it forks, and it exits."""

import atexit
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from . import stdlib

THREAD_PREFIX = "timeoutmap-"

# A lock that stays taken for this long is stuck in a user's `__hash__` or finalizer.
_FORK_PATIENCE_SECONDS = 2


class Resident(Protocol):
    """Something that a forked child must not use as it finds it."""

    def before_fork(self) -> "threading.RLock":
        """Return the lock to hold across the fork, so that the child starts from whole state."""

    def on_fork_locked(self) -> None:
        """Let go of what must not cross the fork. The lock is held."""

    def after_fork(self) -> None:
        """Start afresh in the child. If the fork called no hook, neither of the others has run."""


class Finisher(Protocol):
    def before_exit(self, final: bool) -> None:
        """Finish the work in hand. Unless `final`, the program's exit hooks may add more."""


kept_alive: dict[int, object] = {}
"""The objects that owe someone an event, so that their users need no reference to them."""

_residents = weakref.WeakValueDictionary[int, Resident]()
_finishers = weakref.WeakValueDictionary[int, Finisher]()
_held_across_fork: dict[int, list["threading.RLock"]] = {}  # by the thread that forks
_child_starts: dict[int, "threading.RLock"] = {}  # by process id
_pid, _parent_pid = os.getpid(), os.getppid()
_main_returned = False


def register(resident: Resident) -> None:
    notice_fork()  # or what is new in a child would later be taken for its parent's
    _residents[id(resident)] = resident


def finish_at_exit(finisher: Finisher) -> None:
    """Give work that may outlive its map a last chance. A forked child doesn't inherit it."""
    _finishers[id(finisher)] = finisher


def notice_fork() -> None:
    """Start afresh if this process has been forked by C code that calls no hook, as uWSGI does."""
    if os.getpid() != _pid:
        _start_child()


def may_fork_unnoticed() -> bool:
    """Return whether this is a uWSGI master, any call in which may be its worker's first."""
    if "uwsgi" not in sys.builtin_module_names and "uwsgi" not in sys.modules:
        return False
    return getattr(__import__("uwsgi"), "worker_id", lambda: None)() == 0


def is_hooked() -> bool:
    """In `after_fork`, return whether the fork called its hooks, and so has only just happened."""
    return bool(_held_across_fork)


def is_orphan() -> bool:
    """Return whether the process that this one was forked from has exited."""
    return os.getppid() != _parent_pid


def new_thread(name: str, function: Callable[..., object], *args: object) -> threading.Thread:
    """Make a thread of ours. Under gevent it is a greenlet, and so lives on in a forked child."""

    def run() -> None:
        stdlib.end_quietly()
        function(*args)

    return threading.Thread(None, run, THREAD_PREFIX + name, daemon=True)


def start_thread(thread: threading.Thread) -> None:
    """Start a thread of ours, whose every round begins with `keep_clear_of_fork`."""
    if may_fork_unnoticed():
        from . import uwsgi_master

        uwsgi_master.start_thread(thread)
    else:
        thread.start()


def keep_clear_of_fork() -> None:
    """Sleep for a while if uWSGI is about to fork, and can't be made to call the hooks."""
    if may_fork_unnoticed():
        from . import uwsgi_master

        uwsgi_master.keep_clear_of_fork()


def is_ending() -> bool:
    """Return whether nothing but daemon threads, such as ours, is left of the program."""
    return _main_returned and all(
        thread.daemon or thread is threading.main_thread() for thread in threading.enumerate()
    )


def alive(members: "weakref.WeakValueDictionary[int, Any]") -> list[Any]:
    """Return the values. Unlike a walk, this is safe while other threads add more."""
    return [member for ref in members.valuerefs() if (member := ref()) is not None]


def _hold_locks() -> None:
    notice_fork()
    held = _held_across_fork[threading.get_ident()] = []
    for resident in alive(_residents):
        if (lock := resident.before_fork()).acquire(timeout=_FORK_PATIENCE_SECONDS):
            held.append(lock)
            resident.on_fork_locked()


def _release_locks() -> None:
    for lock in _held_across_fork.pop(threading.get_ident(), ()):
        lock.release()


def _start_child() -> None:
    global _main_returned, _parent_pid, _pid
    # Without a hook, several of the child's threads may notice at once, and all must wait for one.
    pid, mine = os.getpid(), threading.RLock()
    with mine:
        if (first := _child_starts.setdefault(pid, mine)) is mine:
            _main_returned, _parent_pid = False, _pid
            _finishers.clear()
            stdlib.forget_executor_threads(THREAD_PREFIX)
            for resident in alive(_residents):
                resident.after_fork()
            _held_across_fork.clear()
            _child_starts.pop(_pid, None)  # a later process may be given the parent's id
            _pid = pid
    with first:
        pass


def _note_return() -> None:
    global _main_returned
    notice_fork()
    _main_returned = True
    if is_ending():
        # A child of `multiprocessing` may end without `atexit`.
        multiprocessing = sys.modules.get("multiprocessing")
        _finish(final=bool(multiprocessing and multiprocessing.parent_process()))


def _finish(final: bool) -> None:
    notice_fork()
    for finisher in alive(_finishers):
        finisher.before_exit(final)


atexit.register(_finish, final=True)
stdlib.on_main_return(_note_return)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_hold_locks, after_in_parent=_release_locks, after_in_child=_start_child
    )
