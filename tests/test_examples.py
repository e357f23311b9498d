"""The examples, and the code in the README and the docs, run as a user would run them."""

import os
import re
import subprocess
import sys

import pytest
from support import ROOT, program, run_python, run_quietly, running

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


def test_watchdog():
    alarm, rest = run_example("watchdog.py")
    assert re.fullmatch(r"pump has been silent since [\d:]+ UTC, at 4.1 bar", alarm)
    assert rest == "still reporting: {'boiler': '61 °C'}"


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


def test_dead_mans_switch(sqlite_url):
    with running(
        example("dead_mans_switch.py", sqlite_url, "watch"), stdout=subprocess.PIPE
    ) as pager:
        assert pager.stdout.readline() == "watching\n"
        run_example("dead_mans_switch.py", sqlite_url, "done", "--cron=@every 1s", "--grace=0.1")
        assert pager.stdout.read().startswith("no database backup since")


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
