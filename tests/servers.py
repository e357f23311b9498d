"""Real servers on loopback, started by the tests."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
from pathlib import Path

from support import free_port, program, wait_until


class RedisServer:
    def __init__(self, folder, *options):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self._command = [program("redis-server"), "--bind", "127.0.0.1", "--port", str(self.port)]
        self._command += ["--dir", str(folder), "--save", "", *options]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exc_info):
        self.kill()

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        wait_until(self._answers)

    def kill(self):
        self.process.kill()
        self.process.wait()

    @contextlib.contextmanager
    def killed(self):
        self.kill()
        yield
        self.start()

    @contextlib.contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        yield
        self.process.send_signal(signal.SIGCONT)

    def command(self, *args):
        import redis

        with redis.Redis.from_url(self.url) as client:
            return client.execute_command(*args)

    def _answers(self):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)) as s:
            s.sendall(b"PING\r\n")
            return s.recv(64).startswith((b"+PONG", b"-NOAUTH"))


@contextlib.contextmanager
def redis_cluster(folder):
    with contextlib.ExitStack() as stack:
        nodes, buses = [], [free_port() for _ in range(3)]
        for number, bus in enumerate(buses):
            options = f"--cluster-enabled yes --cluster-port {bus} --cluster-config-file {number}"
            nodes.append(node := stack.enter_context(RedisServer(folder, *options.split())))
            slots = 16384 * number // 3, 16384 * (number + 1) // 3 - 1
            node.command("CLUSTER", "ADDSLOTSRANGE", *slots)
            node.command("CLUSTER", "MEET", "127.0.0.1", nodes[0].port, buses[0])
        wait_until(lambda: all("state:ok" in str(n.command("CLUSTER", "INFO")) for n in nodes))
        yield nodes


class PostgresServer:
    def __init__(self, *options):
        self._options = options
        self._bin = (
            Path(program("initdb", *Path("/usr/lib/postgresql").glob("*/bin"))).resolve().parent
        )
        self.port = free_port()
        self.url = f"postgresql://tests@127.0.0.1:{self.port}/postgres"

    def __enter__(self):
        self._folder = tempfile.mkdtemp()
        self._as = {"cwd": self._folder, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            shutil.chown(self._folder, "nobody")
            self._as["user"] = "nobody"
        options = "-D", "data", "-U", "tests", "-A", "trust", "-EUTF8", "--locale=C", "--no-sync"
        subprocess.run([self._bin / "initdb", *options], check=True, **self._as)
        self.start()
        return self

    def __exit__(self, *exc_info):
        self.kill()
        shutil.rmtree(self._folder)

    def start(self):
        options = ["-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", "", *self._options]
        self.process = subprocess.Popen([self._bin / "postgres", *options], **self._as)
        wait_until(self._answers)

    def _answers(self):
        from psycopg import pq

        return pq.PGconn.ping(self.url.encode()) == pq.Ping.OK

    def kill(self):
        self.process.send_signal(signal.SIGQUIT)  # no shutdown work, and its children go too
        self.process.wait()

    killed = RedisServer.killed

    def restart_as_standby(self):
        """Keep the data and answer reads, like a replica that is cut off from its primary."""
        with self.killed():
            Path(self._folder, "data", "standby.signal").touch()

    @contextlib.contextmanager
    def frozen(self):
        """Stop the server and then its children, since each connection has a process."""
        self.process.send_signal(signal.SIGSTOP)
        children = _children_of(self.process.pid)
        try:
            _signal_all(children, signal.SIGSTOP)
            yield
        finally:
            _signal_all([*children, self.process.pid], signal.SIGCONT)

    def wipe(self):
        import psycopg

        with psycopg.connect(self.url) as db:
            db.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")


def _children_of(pid):
    children = []
    for path in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):  # it has ended
            if f"\nPPid:\t{pid}\n" in path.read_text(errors="replace"):
                children.append(int(path.parent.name))
    return children


def _signal_all(pids, number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


class LossyProxy:
    """Passes calls on to Redis. While `lose` says so, it hangs up in place of replying."""

    def __init__(self, port):
        self.lose, self.lost = lambda request: False, 0
        self.target, self._listener = port, socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._relay, args=[client], daemon=True).start()

    def _relay(self, client):
        import select

        server = socket.create_connection(("127.0.0.1", self.target))
        with client, server, contextlib.suppress(OSError):
            request = b""
            while True:
                source = select.select([client, server], [], [])[0][0]
                if not (data := source.recv(1 << 20)):
                    return
                if source is client:
                    request += data
                    server.sendall(data)
                elif not data.startswith(b"-") and self.lose(request):
                    self.lost += 1
                    return
                else:
                    request = b""
                    client.sendall(data)
