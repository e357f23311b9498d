"""The two things that happen to a whole process: it forks, and it exits."""

import atexit
import os
import threading
import weakref
from typing import Protocol

# A lock that stays taken for this long is stuck in a user's `__hash__` or finalizer.
_FORK_PATIENCE_SECONDS = 2


class Resident(Protocol):
    _lock: "threading.RLock"

    def _after_fork(self) -> None: ...

    def _before_exit(self) -> None: ...


_residents: weakref.WeakValueDictionary[int, Resident] = weakref.WeakValueDictionary()
_forking = threading.local()


def register(resident: Resident) -> None:
    _residents[id(resident)] = resident


def _everyone() -> list[Resident]:
    return [resident for ref in _residents.valuerefs() if (resident := ref()) is not None]


def _hold_locks() -> None:
    # The child then starts from whole tables, whatever other threads were doing.
    locks = [resident._lock for resident in _everyone()]
    _forking.locks = [lock for lock in locks if lock.acquire(timeout=_FORK_PATIENCE_SECONDS)]


def _release_locks() -> None:
    while _forking.locks:
        _forking.locks.pop().release()


def _start_child() -> None:
    _forking.locks = []
    for resident in _everyone():
        resident._after_fork()


@atexit.register
def _exit() -> None:
    for resident in _everyone():
        resident._before_exit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_hold_locks, after_in_parent=_release_locks, after_in_child=_start_child
    )
