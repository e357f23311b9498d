import os
import subprocess
import sysconfig
from pathlib import Path

import pytest
from support import PATIENCE, running


class Command:
    """The installed `timeoutmap` command."""

    path = Path(sysconfig.get_path("scripts"), "timeoutmap")

    def __init__(self, stack):
        self._stack = stack
        self.env = {name: text for name, text in os.environ.items() if name != "TIMEOUTMAP_STORE"}

    def use(self, store):
        self.env["TIMEOUTMAP_STORE"] = store

    def run(self, *args, input=b""):
        command = [self.path, *args]
        done = subprocess.run(
            command, input=input, capture_output=True, env=self.env, timeout=PATIENCE
        )
        return done.returncode, done.stdout.decode(), done.stderr.decode()

    def __call__(self, *args, **options):
        status, output, errors = self.run(*args, **options)
        assert (status, errors) == (0, "")
        return output

    def start(self, *args, **options):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        return self._stack.enter_context(
            running([self.path, *args], env=self.env, **pipes | options)
        )


@pytest.fixture
def cli(stack):
    return Command(stack)


@pytest.fixture
def serve(stack):
    """Serves the status page of a store, and returns its URL."""
    from pages import serving

    from timeoutmap.web import create_app

    return lambda store: stack.enter_context(serving(create_app(store)))


@pytest.fixture
def page(browser, stack):
    """A browser's tab, which must throw no error. It closes before the servers of `stack` do."""
    errors = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert errors == []
