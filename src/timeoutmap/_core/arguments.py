"""Checks for the plain arguments that several classes take."""

import inspect
from collections.abc import Callable, Collection, Sequence

from .errors import InvalidType, InvalidValue


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    """Return the choice that `value` spells, whatever its case and surrounding spaces."""
    if isinstance(value, str) and (choice := value.strip().lower()) in choices:
        return choice
    raise InvalidValue(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def whole_number(name: str, value: object, least: int = 1) -> int:
    if not isinstance(value, int) or isinstance(value, bool):
        raise InvalidType(f"{name} must be a whole number, not {value!r}")
    if value < least:
        raise InvalidValue(f"{name} must be at least {least}, not {value!r}")
    return value


def check_takes(name: str, callback: Callable[..., object], arguments: Sequence[str]) -> None:
    """Refuse a callback that would fail only when its first event, perhaps an alarm, is due."""
    try:
        signature = inspect.signature(callback, follow_wrapped=False)
    except (ValueError, TypeError):  # some built-in functions have none
        return
    try:
        signature.bind(*arguments)
    except TypeError:
        shown = getattr(callback, "__qualname__", type(callback).__name__)
        takes = ", ".join(signature.parameters)  # without defaults, which may hold secrets
        raise InvalidType(
            f"{name} is called with ({', '.join(arguments)}), but {shown} takes ({takes})"
        ) from None
