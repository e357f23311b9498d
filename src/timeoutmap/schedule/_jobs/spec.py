"""What a job is to do: everything that `add` takes, checked."""

import hashlib
import inspect
import json
from collections.abc import Callable, Mapping
from datetime import UTC, datetime, tzinfo
from functools import lru_cache
from types import FunctionType, MappingProxyType
from typing import Any, NamedTuple

from ..._core.errors import InvalidType, InvalidValue, one_of
from ..._core.masking import masked
from ..._core.retry import Retry, delays_us
from ..._stores.codec import decode_value, dumps, encode_value
from .._calendar import Schedule, timetable_of
from .._calendar.timetable import Timetable
from .._calendar.walltime import (
    SECOND_US,
    in_zone,
    local_zone,
    span_us,
    zone_from_json,
    zone_to_json,
)

NOTHING: Mapping[str, Any] = MappingProxyType({})


class Spec(NamedTuple):
    timetable: Timetable
    zone: tzinfo  # for the rules that name none
    task: str
    is_function: bool  # whether the task was given as one. Such a job stays when it has ended.
    params: Mapping[str, Any] = NOTHING
    headers: Mapping[str, Any] = NOTHING
    catch_up: str = "latest"
    grace_us: int | None = None
    overlap: bool = False
    retry: Retry | None = None
    max_duration_us: int | None = None

    @property
    def is_reminder(self) -> bool:
        return not self.is_function and self.timetable.is_once

    def local_time(self, instant_us: int) -> datetime:
        """Return an instant in the zone in which users see this job's times."""
        return in_zone(instant_us, self.timetable.shown_in(self.zone))

    def changed(self, options: dict[str, Any]) -> "Spec":
        return self._replace(**check_options(**options))

    def encode(self) -> str:
        """Return JSON that leaves out what is unset, and ends with the zone."""
        data: dict[str, Any] = {"task": self.task, "is_function": self.is_function}
        options = {
            "params": dict(sorted(self.params.items())),
            "headers": dict(sorted(self.headers.items())),
            "grace": self.grace_us,
            "retry": self.retry and _retry_to_json(self.retry),
            "max_duration": self.max_duration_us,
        }
        data |= {name: value for name, value in options.items() if value}
        data["catch_up"], data["schedule"] = self.catch_up, self.timetable.to_json()
        data["zone"] = zone_to_json(self.zone)
        return dumps(data)

    @classmethod
    def decode(cls, text: str) -> "Spec":
        data = json.loads(text)
        data["timetable"] = Timetable.from_json(data.pop("schedule"))
        data["zone"] = zone_from_json(data["zone"])
        data["grace_us"] = data.pop("grace", None)
        data["max_duration_us"] = data.pop("max_duration", None)
        data["retry"] = Retry(*data["retry"]) if "retry" in data else None
        return cls(**data)


def default_zone(timetable: Timetable) -> tzinfo:
    try:
        return local_zone()
    except InvalidValue:
        if timetable.needs_zone:
            raise
        return UTC


def fingerprint_of(spec: str, with_zone: bool) -> str:
    """Return what stands for a declaration. A local zone is left out, since hosts may differ."""
    text = spec if with_zone else spec.rpartition(",")[0]  # the zone is encoded last
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _retry_to_json(retry: Retry) -> list[Any]:
    delay_us, most_us = delays_us(retry)
    return [retry.attempts, delay_us / SECOND_US, retry.factor, most_us and most_us / SECOND_US]


@lru_cache(maxsize=1024)
def _shared(timetable: Timetable) -> Timetable:
    """A job for each user often has the same schedule, and its own copy would double its size."""
    return timetable


def check_options(**options: Any) -> dict[str, Any]:
    """Turn a caller's options into a `Spec`'s fields."""
    checked = {}
    for name, value in options.items():
        if name in ("params", "headers"):
            value = NOTHING if value is None else _json_object(name, value)
        elif name in ("grace", "max_duration"):
            name, value = f"{name}_us", None if value is None else span_us(name, value)
        elif name == "catch_up":
            value = one_of(name, value, ("latest", "all"))
        elif name not in _KINDS:
            raise InvalidType(f"a job has no option {name!r} that can be changed")
        elif not isinstance(value, _KINDS[name][0]):
            raise InvalidType(f"{name} must be {_KINDS[name][1]}, not {value!r}")
        elif name == "schedule":
            name, value = "timetable", _shared(timetable_of(value))
        checked[name] = value
    return checked


_KINDS: dict[str, tuple[Any, str]] = {
    "schedule": (Schedule, "made by every(), cron() or once()"),
    "overlap": (bool, "True or False"),
    "retry": (Retry | None, "a Retry"),
}


def _json_object(name: str, value: object) -> dict[str, Any]:
    if type(value) is not dict and not isinstance(value, Mapping):
        raise InvalidType(f"{name} must be a dict, not a {type(value).__name__}")
    if _is_plain(copy := dict(value)):
        return copy
    try:
        return dict(decode_value(encode_value(copy, name)))  # shares nothing with `value`
    except InvalidType as error:  # it quotes the params
        raise InvalidType(masked(str(error))) from None


def _is_plain(data: dict[Any, object]) -> bool:
    """Return whether this is so small and flat that JSON, which is slow, would give it back."""
    for key, value in data.items():
        is_short = type(value) is str and len(value) < 1000
        is_small = type(value) is int and value.bit_length() <= 64
        if not (type(key) is str and len(key) < 1000 and (is_short or is_small)):
            return False
    return len(data) < 20


_fitting: set[object] = set()
"""The shapes of the calls that are known to fit."""


def check_params(function: Callable[..., object], params: Mapping[str, Any]) -> None:
    # `inspect.signature` takes longer than all the rest of adding a job. For a plain function or
    # method, the answer depends only on its code, its number of defaults, whether it is bound, and
    # the params' names. So remember that shape, which keeps no closure or instance alive.
    plain, shape = getattr(function, "__func__", function), None
    if type(plain) is FunctionType and not plain.__dict__ and not plain.__kwdefaults__:
        shape = plain.__code__, len(plain.__defaults__ or ()), plain is function, *params
    if shape not in _fitting:
        _bind(function, params)
        if shape and len(_fitting) < 10_000:
            _fitting.add(shape)


def params_fit(function: Callable[..., object], params: Mapping[str, Any]) -> bool:
    try:
        check_params(function, params)
    except InvalidType:
        return False
    return True


def _bind(function: Callable[..., object], params: Mapping[str, Any]) -> None:
    name = getattr(function, "__qualname__", repr(function))
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise InvalidType(f"{name} can't be a task: it yields, so a call wouldn't run its body")
    try:
        signature = inspect.signature(function)
    except ValueError:  # some built-in functions have none
        return
    try:
        signature.bind(**params)
    except TypeError as error:
        raise InvalidType(f"the params {list(params)} don't fit {name}: {error}") from None
