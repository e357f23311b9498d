"""How often, and after what waits, something that failed is tried again."""

from dataclasses import dataclass

from .durations import LONGEST_NS, MICROSECOND_NS, Duration, nanoseconds
from .errors import InvalidType, InvalidValue, whole_number


@dataclass(frozen=True, slots=True)
class Retry:
    """Try again after a failure. `attempts` includes the first.

        Retry(attempts=5, delay=10)  # it waits 10, 20, 40 and 80 seconds

    The first wait is `delay`. Each one after it is `factor` times longer, up to `max_delay`.
    """

    attempts: int = 3
    delay: Duration = 1
    factor: float = 2
    max_delay: Duration | None = None

    def __post_init__(self) -> None:
        whole_number("attempts", self.attempts)
        if type(self.factor) not in (int, float) or not 1 <= self.factor <= 1000:
            raise InvalidValue(f"factor must be a number from 1 to 1000, not {self.factor!r}")
        delays_us(self)


def delays_us(retry: Retry) -> tuple[int, int | None]:
    """Check `delay` and `max_delay`, and return them rounded up to microseconds."""
    most = retry.max_delay
    most_us = None if most is None else -(-nanoseconds("max_delay", most) // MICROSECOND_NS)
    return -(-nanoseconds("delay", retry.delay, zero=True) // MICROSECOND_NS), most_us


def wait_us(retry: Retry, failures: int) -> int:
    """Return the wait that follows this many failures, from 1. The caller minds `attempts`."""
    delay_us, most_us = delays_us(retry)
    try:
        grown_us = delay_us * float(retry.factor) ** (failures - 1)
    except OverflowError:
        grown_us = float("inf") if delay_us else 0
    return round(min(grown_us, most_us or LONGEST_NS // MICROSECOND_NS))


DEFAULT_RETRY = Retry(attempts=20, delay=1, max_delay=300)
"""For a group's callback. The attempts span about an hour."""


def check_retry(retry: object) -> Retry:
    if not isinstance(retry, Retry):
        raise InvalidType(
            f"retry must be a timeoutmap.Retry, not {retry!r}; "
            "pass Retry(attempts=1) to try each event only once"
        )
    return retry
