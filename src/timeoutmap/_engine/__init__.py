"""Runs a pure rule for each key, in memory or on a store. `Presence` and `Watchdog` use it."""

from .rule import Input, News, Outcome, Rule, View

__all__ = ["Input", "News", "Outcome", "Rule", "View"]
