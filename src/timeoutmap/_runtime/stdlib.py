"""Every private API of the standard library that we use. Check these on each new Python."""

import concurrent.futures.thread
import threading
from collections.abc import Callable
from functools import partial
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


def size_of(executor: concurrent.futures.ThreadPoolExecutor) -> int:
    """Return how many threads an executor may have."""
    return executor._max_workers


def end_quietly() -> None:
    """Let the calling thread end without a traceback, though `threading` has lost track of it.

    That happens under gevent: a patch gives a running thread a new id, and a greenlet lives on in
    a forked child, whose table of threads has been cleared.
    """
    thread: Any = threading.current_thread()
    thread._delete = partial(threading._active.pop, thread.ident, None)  # type: ignore[attr-defined]


def allow_unfinished(task: Any) -> None:
    """Keep asyncio from logging that a task was destroyed before it had finished."""
    task._log_destroy_pending = False
