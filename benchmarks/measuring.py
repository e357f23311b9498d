"""Measures that are not the time of a call."""

import gc
import tracemalloc


def bytes_held(build):
    """Return how much of Python's heap the result of `build` holds."""
    tracemalloc.start()
    try:
        held = build()  # noqa: F841
        gc.collect()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def percentile(values, rank):
    return sorted(values)[min(int(len(values) * rank / 100), len(values) - 1)]


def label(count):
    return f"{count // 10**6}M" if count >= 10**6 else f"{count // 1000}k"
