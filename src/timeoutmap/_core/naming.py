"""Showing public classes under the names by which users import them."""

from typing import Any


def adopt_public_names(namespace: dict[str, Any]) -> None:
    """Have help, tracebacks and pickles name a package, and not the private module behind it."""
    for name in namespace["__all__"]:
        if "._" in getattr(namespace[name], "__module__", ""):
            namespace[name].__module__ = namespace["__name__"]
