"""Showing public classes under the names by which users import them."""

from typing import Any


def adopt_public_names(namespace: dict[str, Any], *mentioned: type) -> None:
    """Have help, tracebacks and pickles name a package, and not the private module behind it.

    `mentioned` are the other classes that help names, as bases or in signatures.
    """
    for thing in *map(namespace.get, namespace["__all__"]), *mentioned:
        if "._" in getattr(thing, "__module__", ""):
            thing.__module__ = namespace["__name__"]
