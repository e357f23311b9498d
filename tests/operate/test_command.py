"""The command, as a process."""

import json
import os
import pty
import signal
from contextlib import closing
from datetime import datetime

import pytest
from support import free_port, run_python, wait_until

from timeoutmap._cli import root
from timeoutmap._stores import open_store
from timeoutmap._stores.protocols import Record, Swap
from timeoutmap.schedule import Scheduler, every
from timeoutmap.shared import SharedTimeoutMap

WATCH = "watch", "--timeout", "200ms"
NASTY = "<b>[red]$(touch owned)\x1b[2J"


def test_watch_prints_joins_and_waits_for_the_timeouts(cli):
    assert cli(*WATCH, input=b"a\nb\n") == "joined a\njoined b\ntimeout a\ntimeout b\n"
    events = list(map(json.loads, cli(*WATCH, "--json", input=b"a").splitlines()))
    assert [(each["event"], each["key"]) for each in events] == [("joined", "a"), ("timeout", "a")]
    assert datetime.fromisoformat(events[1]["last_seen"]).tzinfo
    assert cli(*WATCH) == ""


def test_input_as_people_save_it(cli):
    saved = "\ufeff a \r\n\r\n\tb\r\ufeffzoë\n \nlast".encode()
    assert cli(*WATCH, input=saved).splitlines()[:4] == [
        f"joined {key}" for key in ("a", "b", "zoë", "last")
    ]


def test_a_bad_line_is_reported_by_number_and_the_rest_go_on(cli):
    lines = [b"a", b"caf\xe9", b"x" * 200_000, b"y" * 1000, b"b"]
    status, output, errors = cli.run(*WATCH, input=b"\n".join(lines))
    assert (status, output.count("joined")) == (0, 3)
    assert errors.splitlines() == [
        "timeoutmap: skipped line 2: it is not UTF-8 text",
        "timeoutmap: skipped line 3: it is longer than 1,000 characters",
    ]


def test_lines_are_whole_and_counted_across_reads(cli):
    many = "".join(f"key-{number % 7}\r\n" for number in range(50_000)).encode()
    status, output, errors = cli.run("watch", "--timeout", "1", input=many + b"\xff\r")
    assert (status, errors) == (0, "timeoutmap: skipped line 50001: it is not UTF-8 text\n")
    assert {line.split()[1] for line in output.splitlines()} == {f"key-{n}" for n in range(7)}


def test_a_line_that_ends_in_a_carriage_return_counts_at_once(cli):
    process = cli.start(*WATCH)
    print("a", end="\r", file=process.stdin, flush=True)
    assert process.stdout.readline() == "joined a\n"


def test_a_key_stays_text_in_the_terminal_and_the_shell(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    output = cli(*WATCH, "--exec", 'printf %s "$TIMEOUTMAP_KEY" > got', input=NASTY.encode())
    assert ("\x1b" in output, "\\x1b[2J" in output) == (False, True)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"got": NASTY}


def test_a_terminal_gets_a_live_table(cli):
    screen, terminal = pty.openpty()
    process, seen = cli.start(*WATCH, stdout=terminal), bytearray()
    process.stdin.write(NASTY + "\n")
    process.stdin.close()
    wait_until(lambda: (seen.extend(os.read(screen, 65_536)), b"timed out" in seen)[1])
    assert (b"<b>[red]" in seen, b"\x1b[2J" in seen, process.wait()) == (True, False, 0)
    for descriptor in screen, terminal:
        os.close(descriptor)


@pytest.mark.parametrize("how", ["Ctrl-C", "closed pipe"])
def test_it_ends_quietly(cli, how):
    process = cli.start("watch", "--timeout", "1h")
    print("a", file=process.stdin, flush=True)
    assert process.stdout.readline() == "joined a\n"
    if how == "Ctrl-C":
        process.send_signal(signal.SIGINT)
    else:
        process.stdout.close()
        print("b", file=process.stdin, flush=True)
    assert (process.wait(), process.stderr.read().strip()) == (130 * (how == "Ctrl-C"), "")


def test_keys_and_following_a_shared_map(cli, store):
    cli.use(store)
    with SharedTimeoutMap(1000, store=store, name="m", pauses="forgive") as m:
        m.insert_or_update(("a", 1))
    follower = cli.start("watch", "--name", "m")
    assert follower.stdout.readline() == "joined ('a', 1)\n"
    cli("keys", "beat", "--name", "m", "--timeout", "1h30m", input=b"b\nc\n")
    cli("keys", "remove", "c", "--name", "m")
    cli("keys", "beat", "d", "--name", "m", "--timeout", "0.05")
    heard = [follower.stdout.readline().strip() for _ in range(5)]
    assert heard == ["joined b", "joined c", "removed c", "joined d", "timeout d"]
    listed = json.loads(cli("keys", "list", "--name", "m", "--json"))
    assert [each["key"] for each in listed] == [["a", 1], "b"]
    assert listed[1]["remaining"] == pytest.approx(5400, abs=60)
    assert cli("keys", "list", "--name", "m").splitlines()[1].endswith("\t90 min")
    assert cli(*WATCH, "--name", "new", input=b"x") == "joined x\ntimeout x\n"


def test_exec_hears_what_fell_due_before_the_watcher_began(cli, sqlite_url):
    cli.use(sqlite_url)
    cli("keys", "beat", "old", "--timeout", "0.3", "--name", "m")
    wait_until(lambda: not cli("keys", "list", "--name", "m"))
    watcher = cli.start(
        "watch", "--name", "m", "--json", "--exec", 'echo "$TIMEOUTMAP_KEY is gone"'
    )
    assert watcher.stderr.readline() == "old is gone\n"


def test_a_group_runs_a_failed_command_again(cli, sqlite_url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli.use(sqlite_url)
    command = 'test -e up && echo "$TIMEOUTMAP_KEY is gone"'
    watcher = cli.start(*WATCH, "--name", "m", "--json", "--group", "g", "--exec", command)
    print("a", file=watcher.stdin, flush=True)
    failure = "timeoutmap: --exec ended with status 1 for 'a'\n"
    assert watcher.stderr.readline() == failure
    (tmp_path / "up").touch()
    assert next(line for line in watcher.stderr if line != failure) == "a is gone\n"


def test_a_live_worker_runs_a_job_that_the_command_adds(cli, job_store):
    cli.use(job_store)
    runs, ticks = [], []
    with Scheduler(store=job_store) as worker:
        worker.task("greet")(lambda **params: runs.append(params))
        worker.add("tick", every(0.05), lambda: ticks.append(0))
        cli(
            "schedule",
            "add",
            "j",
            "greet",
            "--every",
            "100ms",
            "--param",
            "n=5",
            "--param",
            "to=007",
        )
        assert wait_until(lambda: runs)[0] == {"n": 5, "to": "007"}
        cli("schedule", "pause", "j")
        wait_until(lambda: not worker.get("j").running)
        runs.clear()
        ticks.clear()
        wait_until(lambda: len(ticks) > 8)
        assert runs == []
        cli("schedule", "update", "j", "--param", "n=6")
        cli("schedule", "resume", "j")
        assert wait_until(lambda: runs)[0] == {"n": 6, "to": "007"}
        cli("schedule", "remove", "j")
    assert [job["id"] for job in json.loads(cli("schedule", "list", "--json"))] == ["tick"]


def test_an_update_keeps_the_zone(cli, sqlite_url):
    cli.use(sqlite_url)
    cli("schedule", "add", NASTY, "report", "--cron", "@daily", "--tz", "asia/tokyo")
    assert cli("schedule", "update", NASTY, "--cron", "0 9 * * *").endswith("09:00:00 JST\n")
    cli.env["TZ"] = "Not/AZone"
    assert "(Asia/Tokyo)" in cli("schedule", "list")
    cli("schedule", "add", "b", "report", "--cron", "@daily", "--tz", "UTC")
    assert "Not/AZone" in cli.run("schedule", "next", "@daily")[2]
    assert "\x1b" not in cli("schedule", "list")


def test_adding_again_undoes_an_update(cli, sqlite_url):
    cli.use(sqlite_url)
    add = "schedule", "add", "j", "t", "--every", "5m", "--param", "n=1"
    cli(*add)
    cli("schedule", "update", "j", "--every", "6m", "--param", "n=2")
    cli(*add)
    [job] = json.loads(cli("schedule", "list", "--json"))
    assert (job["schedule"], job["params"]) == ("every 5 minutes", {"n": 1})


def test_a_job_is_run_by_hand_and_its_history_is_listed(cli, sqlite_url):
    cli.use(sqlite_url)
    with Scheduler(store=sqlite_url, on_error=lambda *_: None) as worker:
        worker.add("j", every(hours=1).starting(3600), lambda: 1 / 0)
        assert cli("schedule", "run", "j").startswith("asked for a run of j")
        wait_until(lambda: worker.history("j"))
    assert cli("schedule", "history", "j").endswith("manual\tZeroDivisionError: division by zero\n")
    [past] = json.loads(cli("schedule", "history", "j", "--json"))
    assert list(past) == ["slot", "attempt", "started", "finished", "error", "manual"]


def test_the_list_shows_each_job_and_no_secret(cli, sqlite_url):
    def send(url, token, to):
        raise OSError(f"{token} was refused by {url}")

    cli.use(sqlite_url)
    with Scheduler(store=sqlite_url, on_error=lambda *_: None) as worker:
        params = {"url": "db://me:hunter2@host", "token": "s3cret", "to": ["ops"]}
        worker.add("a", every(1000).starting(0), send, params=params)
        wait_until(lambda: worker.history("a"))
    with closing(open_store(sqlite_url)) as opened:
        opened.records("jobs:default").swap([Swap("b", "", Record("b", "1", None, "task", "{"))])
    failing, damaged = cli("schedule", "list").splitlines()
    assert failing.endswith("OSError: *** was refused by ***")
    assert "\tunreadable\t" in damaged
    job, unreadable = json.loads(cli("schedule", "list", "--json"))
    assert (unreadable["states"], unreadable["params"]) == (["unreadable"], None)
    assert job["last_error"] == "OSError: *** was refused by ***"
    assert job["params"] == {"url": "db://me:***@host", "token": "***", "to": ["ops"]}


def test_next_says_a_schedule_in_words(cli):
    words, *times = cli("schedule", "next", "0 9 * * mon", "--tz", "UTC").splitlines()
    assert (words, len(times)) == ("at 09:00 on Monday (UTC)", 5)
    assert all("09:00:00+00:00  Mon" in each for each in times)
    assert json.loads(cli("schedule", "next", "5m", "--json"))["schedule"] == "every 5 minutes"


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("watch --timeout 5x", "'5x'"),
        ("watch --timeout 0", "'0'"),
        ("watch", "--timeout"),
        ("schedule next 61|*|*|*|*", "minute '61'"),
        ("schedule add j t --cron @daily --store {store}", "--tz"),
        ("schedule add j t --every 1s --param x --store {store}", "'x'"),
        ("schedule pause nope --store {store}", "no job 'nope'"),
        ("schedule run nope --store {store}", "no job 'nope'"),
        ("schedule history nope --store {store}", "no job 'nope'"),
        ("schedule remove nope --store {store}", "no job 'nope'"),
        ("schedule list --name typo --store {store}", "no set of jobs 'typo'"),
        ("schedule pause a --name typo --store {store}", "no set of jobs 'typo'"),
        ("keys beat | --timeout 1 --store {store}", "blank"),
        ("keys list redis:/:hunter2|x@127.0.0.1", "extra argument"),
        ("schedule list", "TIMEOUTMAP_STORE"),
        ("keys list --name nope --store {store}", "no map 'nope'"),
        ("keys list --store {store}x", "store.dbx"),
        ("keys remove a --store {store}x", "store.dbx"),
        ("schedule pause a --store {store}x", "store.dbx"),
        ("keys beat a --timeout 1 --store redis://:hunter2@127.0.0.1:{port}", "127.0.0.1"),
        ("schedule list --store postgresql://me:hunter2@127.0.0.1:{port}/db", "127.0.0.1"),
        ("keys list redis://:hunter2@127.0.0.1", "extra argument"),
    ],
)
def test_a_mistake_gives_one_line(cli, sqlite_url, tmp_path, line, named):
    Scheduler(store=sqlite_url).close()
    args = line.format(store=sqlite_url, port=free_port()).split()
    status, output, errors = cli.run(*(each.replace("|", " ") for each in args))
    assert (status > 0, output, errors.count("\n")) == (True, "", 1)
    assert named in errors
    assert "hunter2" not in errors
    assert not (tmp_path / "store.dbx").exists()


def test_each_command_has_an_example():
    commands = [root]
    for command in commands:
        assert "Example" in command.help
        commands += getattr(command, "commands", {}).values()
    assert len(commands) == 31


def test_without_the_extra_it_says_what_to_install():
    program = """
        import sys
        sys.modules["click"] = None
        from timeoutmap.__main__ import main
        try:
            main()
        except SystemExit as end:
            print(end)
    """
    assert run_python(program) == ["timeoutmap: this needs click: pip install 'timeoutmap[cli]'"]
