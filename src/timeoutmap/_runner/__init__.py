"""Runs a pure rule for each key, in memory or on a store. `Presence` is one such rule."""

from .protocols import News, Outcome, Rule, StoredRule, View

__all__ = ["News", "Outcome", "Rule", "StoredRule", "View"]
