"""`get(key, touch=True)` on a store."""

from datetime import UTC, datetime, timedelta

import pytest


@pytest.mark.parametrize("value", [{"user": "ann"}, None])
def test_get_refreshes_a_present_key_for_everyone_only_when_told_to(connect, store, value):
    writer, reader = connect(store), connect(store)
    writer.insert_or_update("a", value, 500, seen_at=datetime.now(UTC) - timedelta(seconds=200))
    writer.flush()
    assert reader.get("a", "default", touch=False) == value
    assert writer.remaining("a") < 301
    assert reader.get("a", "default", touch=True) == value
    assert 400 < writer.remaining("a") <= 500
    assert (writer["a"], writer.stats().joins) == (value, 1)


def test_a_touching_get_neither_adds_nor_revives_a_key(connect, store):
    m = connect(store)
    m["removed"] = 1
    m.remove("removed")
    assert (m.get("removed", touch=True), m.get("unknown", default=0, touch=True)) == (None, 0)
    assert list(m) == []
