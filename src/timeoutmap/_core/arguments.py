"""Checks for the plain arguments that several classes take."""

from collections.abc import Collection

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
