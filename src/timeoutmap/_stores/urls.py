"""Refusing a store's URL in words that name the mistake, and never the password."""

import re
from collections.abc import Callable

from .._core.errors import InvalidValue


def redact(url: str) -> str:
    """Return a URL without its credentials or its query, even if they aren't properly escaped."""
    found = re.fullmatch(r"\s*([\w+.-]+://)?(.*)", url, re.DOTALL)
    assert found
    before, _, query = found[2].partition("?")
    place = "..." if "@" in query or "=" in before else before.rpartition("@")[2]
    # If the host was left out, then what stands in the place of a port is the password.
    place = re.sub(r"(?s)^([^/:\[]*):(?!\d+(?:[/,]|$)).*", r"\1:...", place)
    return f"{found[1] or ''}{place}"


def bad_url(url: str, problem: str) -> InvalidValue:
    """Return the error for a URL. A driver's own text won't do, as it may quote the password."""
    return InvalidValue(f"{redact(url)} {problem}")


def check_escaping(url: str) -> None:
    """Refuse a URL whose host part was cut short by a `/`, `?` or `#` in the password."""
    place, rest = re.findall(r"(?s)://([^/?#]*)(.*)", url)[0]
    if "@" in (rest if ":" in place and "@" not in place else rest.partition("?")[0]):
        raise bad_url(
            url,
            "has an @ after its host; percent-encode any / ? # or @ in a password or an option",
        )


def check_options(url: str, is_usable: Callable[[str], bool]) -> None:
    """Refuse a URL unless each `name=value` in its query is usable, and name those that aren't."""
    bad = [each for each in url.partition("?")[2].split("&") if each and not is_usable(each)]
    # A piece that isn't like an option may be the rest of a password with an & in it.
    names = [found[1] for each in bad if (found := re.match(r"([\w.-]+)=", each))]
    if names:
        listed = ", ".join(map(repr, names))
        raise bad_url(url, f"has options that are unknown, or whose values are wrong: {listed}")
    if bad:
        raise bad_url(url, "has an option that isn't name=value; percent-encode any & in a value")
