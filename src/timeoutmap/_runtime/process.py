"""The two things that happen to a whole process: it forks, and it exits."""

import atexit
import concurrent.futures.thread  # noqa: F401 (its exit hook must be older than ours, to run later)
import os
import sys
import threading
import weakref
from typing import Any, Protocol

# A lock that stays taken for this long is stuck in a user's `__hash__` or finalizer.
_FORK_PATIENCE_SECONDS = 2


class Resident(Protocol):
    _lock: "threading.RLock"

    def _before_fork(self) -> None: ...

    def _after_fork(self) -> None: ...


class Finisher(Protocol):
    def before_exit(self) -> None: ...


_residents = weakref.WeakValueDictionary[int, Resident]()
_finishers = weakref.WeakValueDictionary[int, Finisher]()
_forking = threading.local()
_main_returned = False


def register(resident: Resident) -> None:
    _residents[id(resident)] = resident


def finish_at_exit(finisher: Finisher) -> None:
    """Give work that may outlive its map a last turn. A forked child doesn't inherit it."""
    _finishers[id(finisher)] = finisher


def is_ending() -> bool:
    """Return whether nothing but our own workers keeps the process from exiting."""
    return _main_returned and all(
        thread.daemon or thread is threading.main_thread() or thread.name.startswith("timeoutmap-")
        for thread in threading.enumerate()
    )


def _alive(members: "weakref.WeakValueDictionary[int, Any]") -> list[Any]:
    return [member for ref in members.valuerefs() if (member := ref()) is not None]


def _hold_locks() -> None:
    # The child then starts from whole tables, whatever other threads were doing.
    _forking.locks = []
    for resident in _alive(_residents):
        if resident._lock.acquire(timeout=_FORK_PATIENCE_SECONDS):
            _forking.locks.append(resident._lock)
            resident._before_fork()


def _release_locks() -> None:
    while _forking.locks:
        _forking.locks.pop().release()


def _start_child() -> None:
    global _main_returned
    _main_returned, _forking.locks = False, []
    _finishers.clear()
    for resident in _alive(_residents):
        resident._after_fork()


def _note_return() -> None:
    global _main_returned
    _main_returned = True
    # A child of `multiprocessing` may end without `atexit`.
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process() and is_ending():
        _exit()


@atexit.register
def _exit() -> None:
    for finisher in _alive(_finishers):
        finisher.before_exit()


# `atexit` comes only after non-daemon threads have been joined. This is what the pool itself uses.
threading._register_atexit(_note_return)  # type: ignore[attr-defined]
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_hold_locks, after_in_parent=_release_locks, after_in_child=_start_child
    )
