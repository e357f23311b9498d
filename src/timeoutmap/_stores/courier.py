"""The thread that talks to a store, so that no poller, loop or heartbeat has to wait for it."""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from time import monotonic, sleep

from .._core.errors import InvalidCall, StoreUnavailable, TimeoutMapError
from .._runtime import process
from .._runtime.delivery import log
from .._runtime.signal import Mailbox
from .protocols import PATIENCE_SECONDS, Store

_EXIT_SECONDS = 2
_PARTING_SECONDS = 5


def if_alive(method: Callable[[], object]) -> Callable[[], object]:
    """Return a function that calls `method`, unless its object has been dropped."""
    weak = weakref.WeakMethod(method)
    return lambda: (alive := weak()) and alive()


class Courier:
    """Calls `work` again and again, as soon as its result says or `wake` asks.

    It holds `work`'s object weakly. When that is dropped or stops it, and at exit, it calls
    `last_words`, which must not hold that object either.
    """

    def __init__(
        self, store: Store, work: Callable[[], float], last_words: Iterable[Callable[[], object]]
    ) -> None:
        self._store, self._last_words = store, last_words
        self._requests = requests = Mailbox[float]()
        self._work = weakref.WeakMethod(work, lambda _: requests.put(0))
        self._thread: threading.Thread | None = None
        self._door = threading.RLock()
        self._stopping = False
        self._lock = threading.RLock()
        self._inside: set[int] = set()
        self._progress = monotonic()
        self._failure: tuple[float, str] | None = None
        self.retry_seconds = 0.05

    def start(self) -> None:
        with self._door:
            if self._thread is None and not self._stopping:
                self._thread = threading.Thread(None, self._run, "timeoutmap-store", daemon=True)
                self._thread.start()
                process.finish_at_exit(self)

    def wake(self, after: float = 0) -> None:
        """Ask for a round of work. This never blocks."""
        self._requests.put(after)

    def stop(self, seconds: float | None = 0) -> bool:
        """End the thread, and return whether that took at most `seconds`."""
        self._stopping = True
        self.wake()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(seconds)
            return not self._thread.is_alive()
        return True

    def part(self, seconds: float | None) -> None:
        """End the thread and let go of the store, or raise `TimeoutError` after `seconds`."""
        # With a caller's client that has no timeouts, the thread may be stuck for good.
        if self.stop(_PARTING_SECONDS if seconds is None else seconds):
            self._leave()
        elif seconds is not None:
            raise TimeoutError(f"{self._store.label} has yet to answer")

    def before_exit(self) -> None:
        self.stop(_EXIT_SECONDS)

    def is_inside(self) -> bool:
        """Whether the caller, a finalizer or a signal handler, has interrupted a store call."""
        return threading.get_ident() in self._inside

    @contextmanager
    def visit(self) -> Iterator[None]:
        """Wrap a caller's use of the store."""
        if self.is_inside():
            raise InvalidCall("a finalizer or a signal handler can't wait for the store")
        with self._door:
            self._inside.add(threading.get_ident())
        try:
            yield
        finally:
            self._leave()

    def _leave(self) -> None:
        # Once we have stopped, the last one out lets go of the connections.
        with self._door:
            self._inside.discard(threading.get_ident())
            if self._stopping and not self._inside:
                self._store.close()

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Wrap work that must stay in order. Callers don't queue up behind a store that is down."""
        began = monotonic()
        while not self._lock.acquire(timeout=0.05):
            self._refuse_after_failure(began)
            if monotonic() > max(began, self._progress) + PATIENCE_SECONDS + 0.3:
                raise StoreUnavailable(f"{self._store.label} is not answering")
        try:
            self._refuse_after_failure(began + 0.05)
            yield
            self._progress = monotonic()
        except StoreUnavailable as error:
            self._failure = monotonic(), str(error)
            raise
        finally:
            self._lock.release()

    @property
    def is_running(self) -> bool:
        return bool(self._thread and self._thread.is_alive())

    def note_progress(self) -> None:
        self._progress = monotonic()

    def _refuse_after_failure(self, since: float) -> None:
        if self._failure and self._failure[0] > since:
            raise StoreUnavailable(self._failure[1])

    def _run(self) -> None:
        self._inside.add(threading.get_ident())
        trouble = ""
        while not self._stopping and (work := self._work()):
            try:
                delay = work()
                if trouble:
                    log.info("%s is back", self._store.label)
                trouble = ""
            except Exception as error:
                if not trouble:  # once an outage
                    ours = isinstance(error, TimeoutMapError)
                    log.warning("%s; trying again", error, exc_info=not ours)
                delay, trouble = self.retry_seconds, str(error) or repr(error)
            del work
            if trouble:
                sleep(delay)
            self._wait(0 if trouble else delay)
        try:
            with self.turn():
                for word in self._last_words:
                    word()
        except TimeoutMapError as error:
            log.warning("the last writes were not sent: %s", error)
        self._stopping = True
        self._leave()

    def _wait(self, delay: float) -> None:
        ends = monotonic() + delay
        while requests := self._requests.take(ends - monotonic()):
            ends = min(ends, monotonic() + min(requests))
