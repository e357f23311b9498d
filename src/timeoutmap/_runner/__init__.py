"""Runs a pure rule for each key, in memory or on a store. `Presence` is one such rule."""

from .protocols import Input, News, Outcome, Rule, View

__all__ = ["Input", "News", "Outcome", "Rule", "View"]
