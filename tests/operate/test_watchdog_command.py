"""The `watchdog` commands, and `watch` on a watchdog, as processes."""

import json
import os
import pty
from datetime import datetime, timedelta

import pytest
from support import free_port, wait_until

from timeoutmap import Presence
from timeoutmap.shared import SharedTimeoutMap
from timeoutmap.viewer import StoreView
from timeoutmap.watchdog import FeedLost, Health, Watchdog

NASTY = "<b>[red]$(touch owned)\x1b[2J\nup"
ESCAPED = r"<b>[red]$(touch owned)\x1b[2J\nup"


@pytest.fixture
def dog(cli, sqlite_url):
    cli.use(sqlite_url)
    with Watchdog(1000, store=sqlite_url, name="default") as dog:
        yield dog


def listed(cli):
    return {each["key"]: each for each in json.loads(cli("watchdog", "list", "--json"))}


def test_set_changes_only_what_it_is_given_and_prints_all(cli, sqlite_url):
    cli.use(sqlite_url)
    cli("watchdog", "set", "--timeout", "1h", "--remind-every", "4h", "--feed-timeout", "5m")
    printed = cli("watchdog", "set", "--feed-timeout", " OFF", "--learn", "--pauses", "Forgive")
    assert printed.splitlines() == [
        "timeout: 1 hour",
        "late-after: off",
        "learn: on",
        "remind-every: 4 hours",
        "feed-timeout: off",
        "pauses: forgive",
    ]
    assert cli("watchdog", "set") == printed


def test_each_command_reaches_the_store(cli, store):
    cli.use(store)
    cli("watchdog", "expect", "a", "b", "c", "d", "--timeout", "1h")
    cli("watchdog", "beat", "b", "unknown")
    cli("watchdog", "fail", "c", "--reason", "disk full")
    cli("watchdog", "forget", "d")
    keys = listed(cli)
    healths = {key: each["health"] for key, each in keys.items()}
    assert healths == {"a": "new", "b": "up", "c": "down", "unknown": "up"}
    assert keys["unknown"]["timeout"] == 3600
    with StoreView(store) as view:
        assert view.map("default").pauses == "count"


def test_expect_takes_a_schedule_and_leaves_the_options_alone(cli, dog):
    cli("watchdog", "expect", "a", "--timeout", "1h", "--cron", "0 2 * * *", "--tz", "Asia/Tokyo")
    cli("watchdog", "beat", "b")
    keys = listed(cli)
    assert f"{datetime.fromisoformat(keys['a']['deadline']):%H:%M %Z}" == "18:00 UTC"
    assert keys["b"]["timeout"] == 1000


def test_a_snooze_begins_and_ends_and_a_number_finds_an_integer_key(cli, dog):
    dog.heartbeat(7)
    dog.flush()
    cli("watchdog", "snooze", "7", "--for", "3h")
    header, row = cli("watchdog", "list").splitlines()
    assert header == "Key\tHealth\tLast seen\tTimeout\tDeadline\tSnooze ends\tReason"
    assert cli("watchdog", "list", "--health", "down") == ""
    assert row.startswith("7\tup\t")
    assert row.endswith("\tin 3 h\t")
    for end in "0", "0 min", "off":
        dog.snooze(7, 3600)
        dog.flush()
        cli("watchdog", "snooze", "7", "--for", end)
        assert dog.get(7).snoozed_until is None


def test_a_terminal_gets_the_end_of_a_reason_and_hears_of_a_lost_feed(cli, sqlite_url):
    with Watchdog(1000, feed_timeout=0.01, store=sqlite_url, pauses="count") as dog:
        dog.fail("backup", "copying\nfull")
        assert FeedLost() in dog.events(initial=True)
    screen, terminal = pty.openpty()
    lister = cli.start("watchdog", "list", "--store", sqlite_url, stdout=terminal)
    assert "the feed is lost" in lister.communicate()[1]
    table = os.read(screen, 65_536)
    assert (b"full" in table, b"copying" in table) == (True, False)
    for descriptor in screen, terminal:
        os.close(descriptor)


def test_expect_reads_keys_from_its_input_and_skips_a_bad_line(cli, dog):
    lines = b"\xef\xbb\xbfa\r\n\r\n b c \n\xff\n" + "é".encode() * 900 + b"\nd"
    status, _, errors = cli.run("watchdog", "expect", "--timeout", "1h", input=lines)
    assert (status, "line 4" in errors, "line 5" in errors) == (1, True, True)
    assert list(listed(cli)) == ["a", "b c", "d"]


def test_a_key_can_be_late_and_a_started_one_has_its_max_duration(cli, dog):
    cli("watchdog", "expect", "a", "--timeout", "5m", "--max-duration", "3h")
    cli("watchdog", "start", "a")
    job = dog.get("a")
    assert abs(job.deadline - job.started - timedelta(hours=3)) < timedelta(seconds=1)
    cli("watchdog", "expect", "b", "--timeout", "1h", "--late-after", "1ms")
    assert dog.get("b").health is Health.LATE


def test_snooze_takes_several_keys_or_all(cli, dog):
    def snoozed():
        return [key for key, each in listed(cli).items() if each["snoozed_until"]]

    cli("watchdog", "expect", "a", "b", "c", "--timeout", "1h")
    cli("watchdog", "snooze", "a", "b", "--for", "1h")
    assert snoozed() == ["a", "b"]
    cli("watchdog", "snooze", "--all", "--for", "1h")
    cli("watchdog", "beat", "d")
    assert snoozed() == ["a", "b", "c", "d"]


def test_history_lists_a_keys_outages(cli, dog):
    dog.expect("fine")
    for step in "copying\n50%\rno disk", None, "no \x1b[2Jpower":
        dog.fail(7, step) if step else dog.heartbeat(7)
        dog.flush()
    newer, older = json.loads(cli("watchdog", "history", "7", "--json"))
    assert (list(newer), newer["ended"]) == (["began", "ended", "reason"], None)
    assert older["began"] <= older["ended"] <= newer["began"]
    rows = [line.split("\t") for line in cli("watchdog", "history", "7").splitlines()]
    assert [row[3] for row in rows] == ["Reason", r"no \x1b[2Jpower", "no disk"]
    assert rows[1][1] == "still down"
    assert cli("watchdog", "history", "fine", "--json") == "[]\n"


def test_a_write_that_the_store_refuses_is_a_failure(cli, own_redis):
    cli.use(own_redis.url)
    cli("watchdog", "expect", "a", "--timeout", "1h")
    own_redis.command("CONFIG", "SET", "maxmemory", "1")
    status, _, errors = cli.run("watchdog", "beat", "b")
    assert (status, errors.count("\n"), list(listed(cli))) == (1, 1, ["a"])


def test_watch_prints_what_stands_and_what_follows_as_text(cli, dog):
    dog.fail(NASTY, NASTY)
    dog.flush()
    watcher = cli.start("watch", "--name", "default")
    assert watcher.stdout.readline() == f"down {ESCAPED}: {ESCAPED}\n"
    key, health, *_, reason = cli("watchdog", "list").splitlines()[1].split("\t")
    assert (key, health, reason) == (ESCAPED, "down", ESCAPED)
    dog.heartbeat(NASTY)
    assert watcher.stdout.readline() == f"recovered {ESCAPED}\n"
    dog.expect("b", timeout=0.2, late_after=0.05)
    assert [watcher.stdout.readline() for _ in range(2)] == ["late b\n", "down b\n"]


def test_a_group_gets_the_standing_alarm_as_text_and_retries(cli, dog, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dog.fail(NASTY, f"{NASTY}\0")
    dog.flush()
    say = 'printf "%s|" "$TIMEOUTMAP_EVENT" "$TIMEOUTMAP_KEY" "$TIMEOUTMAP_REASON"'
    command = f"test -e up && {say} > part && mv part got"
    watcher = cli.start("watch", "--name", "default", "--json", "--group", "g", "--exec", command)
    assert json.loads(watcher.stdout.readline()) == {
        "event": "down",
        "key": NASTY,
        "last_seen": None,
        "reason": f"{NASTY}\0",
        "reminder": 0,
    }
    assert "--exec ended with status 1" in watcher.stderr.readline()
    (tmp_path / "up").touch()
    wait_until((tmp_path / "got").exists)
    assert (tmp_path / "got").read_text() == f"down|{NASTY}|{NASTY}?|"
    assert not (tmp_path / "owned").exists()


@pytest.mark.parametrize("group", [(), ("--group", "g")])
def test_exec_and_its_complaint_pass_on_no_password(cli, sqlite_url, group):
    cli.use(sqlite_url)
    with Watchdog(1000, store=sqlite_url, name="w") as dog:
        dog.fail("amqp://app:hunter2@queue", "no redis://app:hunter2@cache/0, token=hunter2")
    command = 'echo "$TIMEOUTMAP_REASON" >&2; false'
    watcher = cli.start("watch", "--name", "w", *group, "--exec", command)
    assert watcher.stderr.readline() == "no redis://app:***@cache/0, token=***\n"
    assert watcher.stderr.readline().endswith("status 1 for 'amqp://app:***@queue'\n")


def test_exec_runs_for_a_key_that_no_variable_can_hold(cli, dog):
    dog.fail("a\0b\ud800", "dry")
    dog.flush()
    watcher = cli.start("watch", "--name", "default", "--exec", 'echo "$TIMEOUTMAP_KEY" >&2')
    assert watcher.stderr.readline() == "a?b?\n"


def test_exec_runs_on_a_standing_or_new_lost_feed_and_not_on_a_recovery(cli, sqlite_url):
    cli.use(sqlite_url)
    with Watchdog(1000, feed_timeout=0.3, store=sqlite_url, name="w") as dog:
        assert next(dog.events(initial=True)) == FeedLost()
        command = 'echo "$TIMEOUTMAP_EVENT [$TIMEOUTMAP_KEY]" >&2'
        watcher = cli.start("watch", "--name", "w", "--exec", command)
        assert watcher.stdout.readline() == "feed_lost\n"
        assert watcher.stderr.readline() == "feed_lost []\n"
        dog.heartbeat("a")
        assert watcher.stdout.readline() == "feed_restored\n"
        assert watcher.stderr.readline() == "feed_lost []\n"


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("watchdog beat a --name typo", "'default'"),
        ("watchdog list --name m", "'m'"),
        ("watchdog list --store {store}x", "store.dbx"),
        ("watchdog expect a --timeout 1 --cron @daily --store {store}x", "--tz"),
        ("watchdog expect a --timeout 1 --tz UTC", "--cron"),
        ("watchdog expect {long} --timeout 1 --store {store}x", "4,096"),
        ("watchdog expect a --timeout 1 --late-after 1 --store {store}x", "--late-after"),
        ("watchdog expect --timeout 1 --store {store}x", "no keys"),
        ("watchdog expect a --timeout 1 --cron 0|2|*|*|*|dump|-phunter2", "leave the command out"),
        ("watchdog expect a --timeout 1 --cron 0|2|*|*|*|/bin/job", "give '0 2 * * *'"),
        ("watchdog expect a --timeout 1 --cron @daily|A=1|job", "give '@daily'"),
        ("watchdog expect a --timeout 1 --cron 0|2|*|*|*|Europe/Olso", "Europe/Olso"),
        ("watchdog expect a --timeout 1 --cron 0|0|25|*|*|mon", "hour"),
        ("schedule next 0|2|*|*|1-5|root|job", "leave the command out"),
        ("watchdog start nope", "no key 'nope'"),
        ("watchdog history nope", "no key 'nope'"),
        ("watchdog history a --name m", "'m'"),
        ("watchdog url a", "TIMEOUTMAP_TOKEN"),
        ("watchdog snooze --for 1h", "--all"),
        ("watchdog snooze a --all --for 1h", "--all"),
        ("watchdog beat |", "blank"),
        ("watchdog snooze nope --for 1h", "no key 'nope'"),
        ("watchdog forget a nope", "no key 'nope'"),
        ("watchdog beat a --store redis://:hunter2@127.0.0.1:{port}", "127.0.0.1"),
        ("watch --name default --timeout 1", "watchdog beat"),
        ("watch --name p", "is a presence"),
        ("keys list", "is a watchdog"),
        ("keys beat a --timeout 1", "is a watchdog"),
        ("keys remove a --name p", "is a presence"),
    ],
)
def test_a_mistake_gives_one_line_and_changes_nothing(cli, dog, sqlite_url, tmp_path, line, named):
    dog.expect("a")
    dog.flush()
    Presence(store=sqlite_url, name="p").close()
    SharedTimeoutMap(1, store=sqlite_url, name="m", pauses="count").close()
    args = line.format(store=sqlite_url, port=free_port(), long="x" * 5000).split()
    status, output, errors = cli.run(*(each.replace("|", " ") for each in args))
    assert (status > 0, output, errors.count("\n")) == (True, "", 1)
    assert (named in errors, "hunter2" in errors) == (True, False)
    assert dog.get("a").health is Health.NEW
    assert not (tmp_path / "store.dbx").exists()


def test_listings_only_look_and_can_be_filtered(cli, sqlite_url):
    cli.use(sqlite_url)
    cli("watchdog", "expect", "fine", "--timeout", "1h")
    cli("watchdog", "expect", "pump", "fan", "--timeout", "0.5")
    cli("keys", "beat", "old", "--timeout", "0.5", "--name", "m")
    overdue = wait_until(lambda: cli("keys", "list", "--name", "m", "--status", "overdue"))
    assert overdue.split("\t")[::2] == ["old", "overdue\n"]
    _, row = cli("watchdog", "list", "--health", "Down", "--search", "PU").splitlines()
    assert row.startswith("pump\tdown")
    with StoreView(sqlite_url) as view:
        assert "pump" not in [each.key for each in view.events("default")]


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_watch_prints_no_password(cli, dog, options):
    dog.fail("pump", "no route to mqtt://me:hunter2@broker")
    dog.flush()
    watcher = cli.start("watch", "--name", "default", *options)
    assert "mqtt://me:***@broker" in watcher.stdout.readline()


def test_watch_says_what_there_is_to_follow(cli, dog):
    errors = cli.run("watch", "--name", "typo")[2]
    assert errors.endswith("has no map or watchdog 'typo'; it has the watchdog 'default'\n")
