"""What `StoreView` says of jobs, and how keys and errors are shown."""

from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
from support import wait_until

from timeoutmap import Retry
from timeoutmap._core.masking import masked
from timeoutmap._display import key_text
from timeoutmap._stores import open_store
from timeoutmap._stores.protocols import Record, Swap
from timeoutmap.schedule import Scheduler, cron, every, once
from timeoutmap.viewer import StoreView


def test_jobs_are_paged_and_their_trouble_is_found_wherever_it_is(store):
    def send(token):
        raise OSError(f"{token} was refused by https://me:hunter2@example.org/")

    with closing(open_store(store)) as opened:
        damaged = Record("zy", "1", None, "task", "{")
        opened.records("jobs:default").swap([Swap("zy", "", damaged)])
    jobs = Scheduler(store=store, tz="Asia/Tokyo", on_error=lambda *_: None)
    with jobs, StoreView(store) as view:
        for n in range(510):
            jobs.add(f"job-{n}", cron("0 2 1 1 *"), "elsewhere")
        jobs.add("zz", once(0), send, params={"token": "s3cret"}, retry=Retry(2, delay=600))
        failing = wait_until(lambda: (job := view.job("default", "zz")).retry_at and job)
        overview, first = view.overview(), view.job_page(limit=500)
        second = view.job_page(position=first.next, limit=500)
        assert [job.id for job in view.job_page(state="failing").jobs] == ["zz"]
        assert view.job_page(search="JOB-50").total == 11
    assert [(each.kind, each.examples) for each in overview.trouble] == [
        ("jobs_failing", ("zz",)),
        ("jobs_unreadable", ("zy",)),
    ]
    assert (len(first.jobs), len(second.jobs), second.next, second.total) == (500, 12, "", 512)
    assert (first.jobs[0].zone, first.jobs[0].next_run.hour) == ("Asia/Tokyo", 2)
    assert second.jobs[-2].states == ("unreadable",)
    assert timedelta(minutes=9) < failing.retry_at - datetime.now(UTC) < timedelta(minutes=11)
    assert failing.last_error == "OSError: *** was refused by https://me:***@example.org/"
    assert [(run.outcome, run.error) for run in failing.history] == [("failed", failing.last_error)]
    assert "s3cret" not in repr(failing)
    assert "hunter2" not in repr(failing)


def test_an_error_stays_masked_when_the_params_change(sqlite_url):
    def send(key, url):
        jobs.update("a", params={"key": "new", "url": ""})
        raise OSError(f"{key} was refused by {url}")

    params = {"key": "s3cret", "url": "db://me:hunter2@host"}
    jobs = Scheduler(store=sqlite_url, driver="manual", on_error=lambda *_: None)
    with jobs, StoreView(sqlite_url) as view:
        jobs.add("a", every(1000).starting(0), send, params=params)
        wait_until(jobs.run_pending)
        assert jobs.get("a").last_error == "OSError: s3cret was refused by db://me:***@host"
        for job in view.job("default", "a"), *view.jobs():
            assert job.last_error == job.history[0].error == "OSError: *** was refused by ***"


@pytest.mark.parametrize(
    ("text", "params", "shown"),
    [
        ("redis://:p@ss/word@host:1/0 is down", None, "redis://:***@host:1/0 is down"),
        ("a://u:p@h,b://v:q@i", None, "a://u:***@h,b://v:***@i"),
        ("no route to http://host:8080/a", None, "no route to http://host:8080/a"),
        ("cut at amqp://me:hunt", None, "cut at amqp://me:***"),
        ("db://h?password=x&a=1 password='a b'", None, "db://h?password=***&a=1 password=***"),
        ("user 7 of 1700", {"token": 7, "secret": True, "pwd": ""}, "user *** of 1700"),
        ("HTTP 500 from ops.org", {"limit": 500, "to": "ops"}, "HTTP 500 from ops.org"),
        ("1234567 12345678", {"a": "1234567", "b": 12345678}, "1234567 12345678"),
        ("ann or ann@x.org", {"db_password": ["ann"], "to": "ann@x.org"}, "*** or ***"),
        ("{'password': 'x', 'n': 1}", None, "{'password': ***, 'n': 1}"),
        ("{'password': 'x'} failed", None, "{'password': ***} failed"),
        ("login(token='x', n=1) pwd=***,x", None, "login(token=***, n=1) pwd=***"),
        ("password: x\nuser: me", None, "password: ***\nuser: me"),
        ("no password:\nretrying", None, "no password:\nretrying"),
        (r'{"API-Key":"a\"b c"} pwd = b"x', None, '{"API-Key":***} pwd = ***'),
        (r'"{\"token\": \"a b\"}"', None, r'"{\"token\": ***}"'),
        ("Authorization: Bearer abc", None, "Authorization: ***"),
        ("'a\\nb c' a%0Ab+c", {"deep": [{"secret": "a\nb c"}]}, "'***' ***"),
        ("cut at a-very-long-se", {"k": "a-very-long-secret"}, "cut at ***"),
        ("db://me:hunter2@h", {"token": "db://"}, "***me:***@h"),
    ],
)
def test_masking(text, params, shown):
    assert masked(text, params) == shown
    assert masked(shown) == shown  # a stored error is masked again when it is shown


def test_keys_that_differ_look_different():
    for spelt in "می\u200cروم", "👩\u200d💻", "a b":
        assert key_text(spelt) == spelt
    keys = "a ", " a", "a  b", "a\u200db", "a\u00a0b"
    assert list(map(key_text, keys)) == ["a␣", "␣a", "a␣␣b", "a\\u200db", "a\\xa0b"]
