"""Every private API of the standard library that we use. Check these on each new Python."""

import concurrent.futures.thread
import threading
from collections.abc import Callable
from typing import Any


def is_owned(lock: Any) -> bool:
    """Return whether the calling thread holds an `RLock`. `threading.Condition` asks the same."""
    owned: bool = lock._is_owned()
    return owned


def on_main_return(function: Callable[[], object]) -> None:
    """Call a function before the other threads are joined, and before executors shut down."""
    # The latest runs first, and the executors' own was added by the import above.
    threading._register_atexit(function)  # type: ignore[attr-defined]


def forget_executor_threads(prefix: str) -> None:
    """Keep a forked child's exit from joining the parent's workers that have such a name.

    One of them may be the thread that forked, which can't join itself.
    """
    workers: Any = concurrent.futures.thread._threads_queues
    for thread in list(workers):
        if thread.name.startswith(prefix):
            del workers[thread]


def refile_current_thread(thread: threading.Thread) -> None:
    """Move the calling thread to its present id in `threading`'s table, if it is in there."""
    active = threading._active  # type: ignore[attr-defined]
    if active.get(thread.ident) is thread:
        active[threading.get_ident()] = active.pop(thread.ident)


def allow_unfinished(task: Any) -> None:
    """Keep asyncio from logging that a task was destroyed before it had finished."""
    task._log_destroy_pending = False
