"""Every private API of the standard library that we use. Check these on each new Python."""

import threading
from collections.abc import Callable
from typing import Any


def is_owned(lock: Any) -> bool:
    """Return whether the calling thread holds an `RLock`. `threading.Condition` asks the same."""
    owned: bool = lock._is_owned()
    return owned


def on_main_return(function: Callable[[], object]) -> None:
    """Call a function before the other threads are joined, as `ThreadPoolExecutor` does."""
    threading._register_atexit(function)  # type: ignore[attr-defined]


def refile_current_thread(thread: threading.Thread) -> None:
    """Move the calling thread to its present id in `threading`'s table, if it is in there."""
    active = threading._active  # type: ignore[attr-defined]
    if active.get(thread.ident) is thread:
        active[threading.get_ident()] = active.pop(thread.ident)


def allow_unfinished(task: Any) -> None:
    """Keep asyncio from logging that a task was destroyed before it had finished."""
    task._log_destroy_pending = False
