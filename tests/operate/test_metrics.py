"""The collectors, and the guide's alert rules, as Prometheus's own tool sees them."""

import json
import re
import subprocess

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from support import ROOT, free_port, program

from timeoutmap import Presence, TimeoutMap
from timeoutmap.metrics import StatsCollector, StoreCollector
from timeoutmap.schedule import Scheduler, every, once
from timeoutmap.shared import SharedTimeoutMap
from timeoutmap.viewer import StoreView
from timeoutmap.watchdog import Watchdog

RULES = re.findall(r"(?s)```yaml\n(.*?)```", (ROOT / "docs/metrics.md").read_text("utf-8"))[0]


def promtool(*args, text=None):
    done = subprocess.run([program("promtool"), *args], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def scrape(*collectors):
    registry = CollectorRegistry()
    for collector in collectors:
        registry.register(collector)
    promtool("check", "metrics", text=(text := generate_latest(registry).decode()))
    return text


def test_collectors_share_a_registry(manual_clock):
    chat, dog = Presence(clock=manual_clock), Watchdog(10, clock=manual_clock)
    chat.heartbeat("ann", away=True)
    dog.fail("pump", "stuck")
    first = StatsCollector({"m": TimeoutMap(10), "chat": chat})
    second = StatsCollector({"dog": dog, "jobs": Scheduler(), "chat": chat})
    text = scrape(first, second)
    assert text.count("# TYPE timeoutmap_keys ") == 1
    assert text.count('timeoutmap_users{name="chat",status="away"} 1.0') == 1
    assert 'timeoutmap_watched_keys{health="down",name="dog"} 1.0' in text
    assert 'timeoutmap_watched_keys{health="late",name="dog"} 0.0' in text
    assert 'name="m"' not in scrape(second)


def test_a_store_has_all_that_the_alert_rules_name(store, stack):
    chat = stack.enter_context(Presence(store=store, name="chat"))
    dog = stack.enter_context(Watchdog(1000, store=store, name="dog"))
    m = stack.enter_context(SharedTimeoutMap(1000, store=store, name="m", pauses="count"))
    stack.enter_context(Scheduler(store=store)).add("a", every(1000), "task")
    m.on_timeout(print, group="pager")
    chat.heartbeat("ann")
    dog.fail("pump", "stuck")
    chat.flush()
    dog.flush()
    view = stack.enter_context(StoreView(store))
    text = scrape(StoreCollector(view), StatsCollector({"own": TimeoutMap(1)}))
    for line in [
        'timeoutmap_jobs{name="default",state="failing"} 0.0',
        'timeoutmap_users{name="chat",status="online"} 1.0',
        'timeoutmap_joins_total{name="chat"} 1.0',
        'timeoutmap_watched_keys{health="down",name="dog"} 1.0',
        'timeoutmap_trouble{kind="down",name="dog"} 1.0',
        'timeoutmap_trouble{kind="down",name="m"} 0.0',
    ]:
        assert line in text
    for name in re.findall(r"timeoutmap_\w+", RULES):
        assert f"\n{name}" in text


def test_a_store_that_is_not_there(sqlite_url):
    assert "timeoutmap_store_up 0.0" in scrape(StoreCollector(StoreView(sqlite_url)))


def test_one_store_hides_no_trouble_of_another(tmp_path, stack):
    collectors = []
    for file in "well", "unwell", "missing":
        url = f"sqlite:///{tmp_path / file}"
        if file != "missing":
            with Watchdog(1000, store=url, pauses="count") as dog:
                dog.fail("pump", "dry") if file == "unwell" else dog.heartbeat("pump")
        collectors.append(StoreCollector(stack.enter_context(StoreView(url))))
    text = scrape(*collectors)
    assert "timeoutmap_store_up 0.0" in text
    assert 'timeoutmap_watched_keys{health="down",name="default"} 1.0' in text


def test_the_alert_rules(tmp_path):
    (path := tmp_path / "rules.yml").write_text(RULES)
    promtool("check", "rules", path)


@pytest.mark.parametrize(
    ("series", "fires"),
    [
        ({'up{job="timeoutmap"}': 0}, True),
        ({'up{job="another name"}': 0}, True),
        ({'up{job="timeoutmap"}': 1, "timeoutmap_store_up": 1}, False),
    ],
)
def test_a_rule_fires_if_the_page_is_not_scraped(tmp_path, series, fires):
    (tmp_path / "rules.yml").write_text(RULES)
    firing = 'group(ALERTS{alertname="TimeoutmapNotScraped", alertstate="firing"})'
    check = {"expr": firing, "eval_time": "3m", "exp_samples": [{"value": 1}] if fires else []}
    inputs = [{"series": name, "values": f"{value}+0x5"} for name, value in series.items()]
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}
    (path := tmp_path / "test.yml").write_text(
        json.dumps({"rule_files": ["rules.yml"], "tests": [test]})
    )
    promtool("test", "rules", path)


def test_the_stats_of_each_source_and_one_that_is_down(manual_clock):
    m, jobs = TimeoutMap(10, clock=manual_clock), Scheduler(clock=manual_clock).start()
    nowhere = f"redis://127.0.0.1:{free_port()}"
    down = SharedTimeoutMap(1000, store=nowhere, name="m", pauses="count")
    registry = CollectorRegistry()
    registry.register(StatsCollector({"m": m, "chat": Presence(), "jobs": jobs, "down": down}))
    m.insert_or_update_many(["a", "b"])
    jobs.add("a", once(1), int)
    manual_clock.advance(10)
    value = registry.get_sample_value
    assert value("timeoutmap_timeouts_total", {"name": "m"}) == 2
    assert (
        value("timeoutmap_keys", {"name": "chat"}) == value("timeoutmap_up", {"name": "down"}) == 0
    )
    assert value("timeoutmap_scheduler_runs_total", {"name": "jobs"}) == 1
    down.close()
