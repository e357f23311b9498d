"""The inputs of a stored person. Most are a method of `Transition`, and its arguments."""

from collections.abc import Iterable
from typing import Any

from ..._engine import Input
from .._rules import Transition

RECONNECT = "reconnect"
"""Connects a device unless it is connected. Its arguments: the device, `away` and `is_idle`."""

REPLAY = "replay"
"""Wraps an input that has been stored before. Its arguments: the stamp it had, and the input."""


def sign_of(input: Input) -> tuple[Any] | None:
    """Return the device that an input is a sign of life from, if it is one.

    The device comes in a tuple, since the unnamed one is `None`.
    """
    if input[0] in (Transition.heartbeat, Transition.activity, RECONNECT):
        return (input[1],)
    return (input[2],) if input[0] in (Transition.join, Transition.typing) else None


def latest_signs(inputs: Iterable[tuple[int, Input]]) -> dict[Any, int]:
    """Return the stamp of each device's latest sign of life."""
    latest: dict[Any, int] = {}
    for made_us, input in inputs:
        if sign := sign_of(input):
            latest[sign[0]] = max(made_us, latest.get(sign[0], 0))
    return latest


def unwrapped(input: Input) -> Input:
    inner: Input = input[2] if input[0] is REPLAY else input
    return inner
