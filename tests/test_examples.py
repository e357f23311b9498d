"""The examples, and the code in the README and the docs, run as a user would run them."""

import os
import re
import subprocess
import sys

import pytest
from support import (
    ROOT,
    free_port,
    is_listening,
    outlast,
    program,
    run_python,
    run_quietly,
    running,
    wait_until,
)

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"```python\n(.*?)```(?:\s*```text\n(.*?)```)?", re.DOTALL)


def example(name, *args):
    return [sys.executable, ROOT / "examples" / name, *args]


def run_example(name, *args, **options):
    return run_quietly(example(name, *args), **options)


def test_contact_list():
    lines = run_example("contact_list.py")
    assert re.findall(r"(\w+) (is online|timed out|signed off)", "\n".join(lines))[3:] == [
        ("bea", "timed out"),
        ("bea", "is online"),
        ("cyd", "signed off"),
    ]
    assert lines[-1] == "Still online: alf, bea"
    assert "\033" not in "".join(lines)


def test_mqtt_fleet(sqlite_url, stack, tmp_path):
    publish = pytest.importorskip("paho.mqtt.publish")
    port, lines, said = free_port(), [], tmp_path / "said"
    (settings := tmp_path / "mosquitto.conf").write_text(
        f"listener {port} 127.0.0.1\nallow_anonymous true\nlog_dest none\n"
    )

    def start_broker():
        broker = stack.enter_context(running([program("mosquitto", "/usr/sbin"), "-c", settings]))
        wait_until(lambda: is_listening(port))
        return broker

    def send(*devices, retain=False):
        if messages := [(f"devices/{device}/state", "on", 0, retain) for device in devices]:
            publish.multiple(messages, "127.0.0.1", port)

    def expect_line(line, *sending):
        lines.append(line)
        wait_until(lambda: (send(*sending), said.read_text().count("\n") >= len(lines))[1])
        assert re.sub(r"[\d:]{8} UTC", "lately", said.read_text()).splitlines() == lines

    broker = start_broker()
    send("ghost", retain=True)
    options = f"--broker 127.0.0.1 --port {port} --timeout 2 --feed-timeout 1 --store {sqlite_url}"
    output = stack.enter_context(said.open("w"))
    stack.enter_context(running(example("mqtt_fleet.py", "ghost", *options.split()), stdout=output))
    expect_line("'ghost' is down; last heard: never", "pump", "fan", "boiler")
    expect_line("'fan' is down; last heard: lately", "pump", "boiler")
    not_reports = [("state", "Offline"), ("state", ""), ("status", "lost"), ("set", "on")]
    publish.multiple(
        [(f"devices/ghost/{topic}", text) for topic, text in not_reports], "127.0.0.1", port
    )
    expect_line("'fan' is back", "pump", "boiler", "fan")
    broker.kill()
    expect_line("no device is heard; check the broker")
    outlast(1.5)  # by now each device's own timeout is over
    start_broker()
    expect_line("devices are heard again", "pump", "boiler", "fan")


def test_sessions():
    assert run_example("sessions.py") == [
        "bob was logged out for being idle",
        "ann: 200 hello, ann",
        "bob: 401 please log in",
    ]


def test_heartbeat_client():
    assert run_example("heartbeat_client.py") == [
        "Joined('alf')",
        "TimeOut('alf') after 5 heartbeats",
    ]


def test_report_once():
    keys = [line.split()[0] for line in run_example("report_once.py")]
    assert len(keys) == len(set(keys)) == 3


def test_tk_chat():
    pytest.importorskip("tkinter")
    command = [program("Xvfb"), "-displayfd", "1", "-nolisten", "tcp"]
    with running(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as screen:
        display = f":{screen.stdout.readline().strip()}"
        lines = run_example("tk_chat.py", env={**os.environ, "DISPLAY": display})
        screen.terminate()  # so that it takes its socket away
        screen.wait()
    states = ["online", "typing…", "online", "away", "offline"]
    assert lines == ["ann is online", *(f"bob is {state}" for state in states)]


@pytest.mark.parametrize(
    ("code", "output"),
    [
        pytest.param(*block, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, block in enumerate(BLOCK.findall(page.read_text(encoding="utf-8")), 1)
    ],
)
def test_documented_code(code, output, tmp_path):
    """A block prints what the `text` block after it says, or nothing if there is none."""
    if "def test_" in code:
        (tmp_path / "test_it.py").write_text(code)
        code = "import pytest; raise SystemExit(pytest.main(['-p', 'no:terminal', 'test_it.py']))"
    assert run_python(code, cwd=tmp_path) == output.splitlines()
