"""Keys and values as stored: compact JSON in ASCII, which has no tab or line end. Never pickle."""

import json
from json.encoder import encode_basestring_ascii
from typing import Any

from .._core.errors import InvalidType, InvalidValue, brief

LONGEST_KEY = 4096
LONGEST_VALUE = 1_000_000
LONGEST_NAME = 200

DEEPEST = 100
"""How deep a key or a value may nest. Whoever decodes it later recurses as deep, on top of a stack
of their own, so this has to stay far below the interpreter's limit."""

dumps = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


def encode_key(key: object, what: str = "key") -> str:
    """Equal keys give the same text, and unequal ones never do."""
    if type(key) is str and len(key) <= LONGEST_KEY:
        text = encode_basestring_ascii(key)
    elif type(key) is int and key.bit_length() <= 64:
        text = str(key)
    else:
        data = _as_json(key, what, depth=0)
        try:
            text = dumps(data)
        except ValueError:  # an enormous integer
            text = "x" * (LONGEST_KEY + 1)
    if len(text) > LONGEST_KEY:
        raise InvalidValue(f"a stored {what} is limited to {LONGEST_KEY:,} characters of JSON")
    return text


def _as_json(key: object, what: str, depth: int) -> object:
    if isinstance(key, str | int) and not isinstance(key, bool):
        return key
    if isinstance(key, bytes):
        return {"hex": key.hex()}
    if isinstance(key, tuple):
        if depth == DEEPEST:
            raise InvalidValue(f"a stored {what} is limited to {DEEPEST} levels of nesting")
        return [_as_json(part, what, depth + 1) for part in key]
    raise InvalidType(
        f"a stored {what} must be a str, int, bytes or a tuple of those, "
        f"not the {type(key).__name__} {brief(key)}"
    )


def decode_key(text: str) -> Any:
    if not text:
        raise ValueError("a key can't be empty")
    if text.isdigit():
        return int(text)
    return data if type(data := decode_value(text)) is str else _from_json(data)


def _from_json(data: Any) -> Any:
    if isinstance(data, list):
        return tuple(map(_from_json, data))
    return bytes.fromhex(data["hex"]) if isinstance(data, dict) else data


def encode_value(value: object, what: str = "value") -> str:
    try:
        text = dumps(value) if _room_after(value, LONGEST_VALUE, depth=0) >= 0 else None
    except TypeError as error:
        raise InvalidType(f"{what} must be JSON, not {brief(value)}: {error}") from None
    except ValueError as error:
        raise InvalidValue(f"{what} must be JSON: {error}") from None
    if text is None or len(text) > LONGEST_VALUE:
        raise InvalidValue(
            f"{what} is limited to {LONGEST_VALUE:,} characters of JSON; "
            "store it elsewhere, and a reference to it here"
        )
    return text


def _room_after(value: object, room: int, depth: int) -> int:
    """Take off the least that `value` needs, and stop once `room` is gone: it may be endless."""
    if isinstance(value, str):
        return room - len(value) - 2
    if isinstance(value, dict):
        for key in value:
            # JSON would make it a string without a word, and `{1: x, "1": y}` would lose an entry.
            if not isinstance(key, str):
                raise TypeError(f"the dict key {brief(key)} is not a str")
        value = [*value, *value.values()]
    if isinstance(value, list | tuple):
        if depth == DEEPEST:
            raise ValueError(f"it holds itself, or is nested too deep (over {DEEPEST} levels)")
        for each in value:
            if (room := _room_after(each, room, depth + 1)) < 0:
                break
    return room - 1


def decode_value(text: str) -> Any:
    if text[:1] == '"' == text[-1:] and "\\" not in text:
        return text[1:-1]
    return json.loads(text) if text else None


UNREADABLE = ValueError, TypeError, LookupError, RecursionError
"""What decoding raises for text that we didn't write."""


def check_name(what: str, name: object) -> str:
    """Check the name of a map, a group, a job or a task."""
    if not isinstance(name, str):
        raise InvalidType(f"{what} must be a str, not {name!r}")
    if not (name.strip() and len(name) <= LONGEST_NAME and _is_storable(name)):
        raise InvalidValue(
            f"{what} must be 1 to {LONGEST_NAME} characters, not blank and without a NUL, "
            f"not {brief(name)}"
        )
    return name


def _is_storable(name: str) -> bool:
    return name.isprintable() or not any(c == "\0" or "\ud800" <= c <= "\udfff" for c in name)
