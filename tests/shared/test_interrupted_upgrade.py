"""An upgrade from format 1 that is cut short is finished by the next writer."""

import contextlib
import itertools
import os
import subprocess

import pytest
from relay import LOST, Relay
from support import ROOT, run_python

from timeoutmap import Presence, StoreUnavailable

FORMAT_1 = "8329268"
USERS = 250  # which take several steps to rewrite

FILL = f"""
    import sys
    from timeoutmap import Presence
    with Presence(1000, store=sys.argv[1]) as chat:
        for user in range({USERS}):
            chat.join("x", user, device="tab")
        chat.flush()
"""


def test_the_link_is_cut_at_one_request_after_another(redis_url, tmp_path, stack):
    archive = subprocess.run(["git", "archive", FORMAT_1, "src"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"the commit {FORMAT_1} is not here")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=tmp_path, check=True)
    run_python(FILL, redis_url, env={**os.environ, "PYTHONPATH": str(tmp_path / "src")})
    relay, rewrites = stack.enter_context(Relay(redis_url)), set()

    def opens_within(allowed):
        requests = itertools.count()

        def fate(request):
            if next(requests) >= allowed:
                return LOST
            if b"upgraded" in request:
                rewrites.add(allowed)
            return None

        with (
            relay.fated(fate),
            contextlib.suppress(StoreUnavailable),
            contextlib.closing(Presence(1000, store=relay.url)) as chat,
        ):
            return chat.users()

    assert any(map(opens_within, range(100)))
    assert len(rewrites) > 1, "no writer was cut off between two steps"
    with Presence(1000, store=redis_url) as chat:
        assert chat.members("x") == dict.fromkeys(range(USERS), "online")
        assert all(chat.devices(user) == {"tab"} for user in range(USERS))
