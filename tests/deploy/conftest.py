"""Starts real servers on loopback, and talks to each of their workers."""

import contextlib
import fcntl
import os
import signal
import subprocess
import sys
from http.client import HTTPConnection
from pathlib import Path

import pytest
from support import PATIENCE, free_port, is_listening, wait_until

HERE = Path(__file__).parent


class Server:
    """A command that listens on `port`, and whatever processes it starts."""

    def __init__(self, command, port, folder, env):
        self.port, self.folder = port, folder
        for name in "journal", "gate":
            (folder / name).touch()
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        with open(folder / "output", "w") as output:
            self.process = subprocess.Popen(
                command,
                cwd=folder,
                env={**os.environ, "PATH": path, "PYTHONUNBUFFERED": "1", **env},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # so that `kill` reaches the workers, and nothing else
            )

    def output(self):
        return (self.folder / "output").read_text()

    def notes(self, what):
        """Return the process id and the detail of each such line in the journal."""
        lines = (self.folder / "journal").read_text().split("\n")[:-1]
        rows = (line.split(" ", 2) for line in lines)
        return [(int(pid), detail) for pid, kind, detail in rows if kind == what]

    def wait_until(self, condition):
        def check():
            assert self.process.poll() is None, "the server has ended"
            return condition()

        return wait_until(check)

    def get(self, path):
        with self._send(path) as connection:
            return self._read(connection)

    def ask_workers(self, path, count):
        """Send a request to each of `count` workers of `site_app`, and return their process ids."""
        with contextlib.ExitStack() as stack:
            # The kernel may give every request to one worker, so keep each busy until all have one.
            with open(self.folder / "gate") as gate:
                fcntl.flock(gate, fcntl.LOCK_EX)
                connections = [self._send_and_hold(path, stack) for _ in range(count)]
            pids = {int(self._read(connection)) for connection in connections}
        assert len(pids) == count
        return pids

    def stop(self):
        """Stop the server as an operator would. It must end by itself, and without complaint."""
        self.process.terminate()
        self.process.wait(PATIENCE)
        for complaint in "Traceback", "Exception ignored", "Fatal", "SIGKILL", "NO MERCY":
            assert complaint not in self.output()

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def _send(self, path):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        connection.request("GET", path, headers={"Connection": "close"})
        return contextlib.closing(connection)

    def _send_and_hold(self, path, stack):
        before = len(self.notes("request"))
        connection = stack.enter_context(self._send(path))
        self.wait_until(lambda: len(self.notes("request")) > before)
        return connection

    def _read(self, connection):
        with connection.getresponse() as response:
            assert response.status == 200
            return response.read().decode()


@pytest.fixture
def start_server(tmp_path):
    """Runs a command in `tmp_path`, with a free port in place of `$PORT`, until it listens."""
    servers = []

    def start_server(command, **env):
        port = free_port()
        command = [str(word).replace("$PORT", str(port)) for word in command]
        servers.append(server := Server(command, port, tmp_path, env))
        server.wait_until(lambda: is_listening(port))
        return server

    yield start_server
    for server in servers:
        server.kill()
        print(server.output()[-5000:])  # pytest shows this if the test has failed


@pytest.fixture(scope="session")
def frozen(tmp_path_factory):
    """The path of `frozen_app`, frozen with no options."""
    folder = tmp_path_factory.mktemp("frozen")
    built = subprocess.run(
        [sys.executable, "-m", "PyInstaller", HERE / "frozen_app.py"],
        cwd=folder,
        env={**os.environ, "PYINSTALLER_CONFIG_DIR": str(folder)},
        capture_output=True,
        text=True,
    )
    assert built.returncode == 0, built.stderr
    return folder / "dist" / "frozen_app" / "frozen_app"
