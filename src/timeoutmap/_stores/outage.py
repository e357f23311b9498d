"""What a link knows of its store's health."""

from collections.abc import Callable
from time import monotonic

from .._core.errors import StoreUnavailable, TimeoutMapError
from .._core.logger import log

_PROBE_SECONDS = 0.25


class Outage:
    """One failed call proves little, since a connection may have been cut. So it is followed at
    once by a probe, and if that fails too, the outage is known. Calls then raise without waiting,
    and the link does nothing but probe until the store is back.
    """

    def __init__(self, label: str, probe: Callable[[], object] | None) -> None:
        self._label, self._probe = label, probe
        self.forget()

    def forget(self) -> None:
        self.is_logged = False
        self._probe_at: float | None = None
        self._message: str | None = None

    @property
    def probe_at(self) -> float | None:
        """When to probe next, if the store is in doubt."""
        return self._probe_at if self._probe else None

    @property
    def is_known(self) -> bool:
        return bool(self._message and self._probe)

    def refuse_if_known(self) -> None:
        if (message := self._message) and self._probe:
            raise StoreUnavailable(message)

    def suspect(self) -> bool:
        """Note a failed call, and return whether that is reason for a probe."""
        if is_news := bool(self._probe and not self._probe_at):
            self._probe_at = monotonic()
        return is_news

    def probe_if_due(self) -> None:
        probe, began = self._probe, monotonic()
        if probe is None or self._probe_at is None or self._probe_at > began:
            return
        try:
            probe()
        except StoreUnavailable as error:
            self.log(error)
            self._message, self._probe_at = str(error), began + _PROBE_SECONDS
            return
        except TimeoutMapError:
            pass  # it has answered, if only with a refusal
        self._message = self._probe_at = None

    def stop_probing(self) -> None:
        """Let each call find out for itself from now on, as the last ones before a close must."""
        self._probe = None

    def log(self, error: Exception) -> None:
        if not self.is_logged:  # once an outage
            log.warning("%s; trying again", error, exc_info=not isinstance(error, TimeoutMapError))
        self.is_logged = True

    def log_recovery(self) -> None:
        if self.is_logged:
            log.info("%s is back", self._label)
        self.is_logged = False
