"""What a job's state notes of its attempts. The fields are stored by their position."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from ..._core.masking import masked

_KEPT = 20


class Attempt(NamedTuple):
    """A slot that has been begun and isn't done."""

    slot_us: int
    number: int = 0
    failures: int = 0
    deaths: int = 0
    token: str = ""  # of the run that is under way, if one is
    until_us: int | None = None  # when its lease ends, or else when to try again
    claimed_us: int = 0
    request: int = 0  # which of the job's `run_now` requests this is, if it is one


class RunResult(NamedTuple):
    """How an attempt ended. Its times count from the claim, so that no two clocks are compared."""

    error: str | None
    started_after_us: int = 0
    finished_after_us: int = 0
    is_cut_short: bool = False  # it stopped for the loss of its lease, so the slot isn't done
    masked_error: str | None = None  # without the run's params, which the job may later lose

    def masking(self, params: object) -> "RunResult":
        return self._replace(masked_error=masked(self.error, params)) if self.error else self


class PastAttempt(NamedTuple):
    """An attempt that has ended."""

    slot_us: int
    number: int
    started_us: int
    finished_us: int
    error: str | None
    is_manual: bool


def with_attempt(history: str, attempt: Attempt, result: RunResult) -> str:
    """Return a history with one more attempt.

    A history is text, a line for each attempt and the newest first. A stored job is decoded and
    encoded twice for each run, and one string costs far less there than twenty records would.
    """
    if history.count("\n") >= _KEPT:
        history = history[: history.rindex("\n", 0, -1) + 1]
    error, shown = result.error, result.masked_error
    errors = json.dumps([error, shown] if shown and shown != error else [error]) if error else ""
    claimed_us = attempt.claimed_us or attempt.slot_us  # format 1 didn't note it
    late_us = claimed_us + result.started_after_us - attempt.slot_us
    took_us = result.finished_after_us - result.started_after_us
    numbers = f"{attempt.slot_us} {attempt.number} {late_us} {took_us} {attempt.request}"
    return f"{numbers} {errors}\n{history}"


def past_attempts(history: str) -> Iterator[PastAttempt]:
    for line in history.splitlines():
        *numbers, errors = line.split(" ", 5)
        slot_us, number, late_us, took_us, request = map(int, numbers)
        times = slot_us + late_us, slot_us + late_us + took_us
        yield PastAttempt(
            slot_us, number, *times, json.loads(errors)[0] if errors else None, request > 0
        )


def masked_errors(last: str | None, history: str, params: object) -> tuple[str | None, str]:
    """Return a last error and a history that show neither these params nor their runs' own.

    A failed attempt's line ends in a JSON list. That has the error, and then, if it differs, the
    error as it was masked with the params of that run.
    """
    lines, shown = history.split("\n"), dict[str, str]()
    for at, line in enumerate(lines):
        numbers, bracket, rest = line.partition("[")
        if bracket:
            errors = json.loads(bracket + rest)
            shown[errors[0]] = masked(errors[-1], params)
            lines[at] = numbers + json.dumps([shown[errors[0]]])
    return last and (shown.get(last) or masked(last, params)), "\n".join(lines)
