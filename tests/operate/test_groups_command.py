"""`timeoutmap groups remove`, and a process that joins while it works."""

import itertools
from contextlib import closing

import pytest

from timeoutmap import Retry
from timeoutmap._stores import open_store
from timeoutmap.shared import SharedTimeoutMap
from timeoutmap.shared._groups import remove_group
from timeoutmap.shared._groups.parked import parked_spaces
from timeoutmap.viewer import StoreView
from timeoutmap.watchdog import Watchdog

LATER = Retry(attempts=5, delay=100)


def fail(event):
    raise ConnectionError("the pager is down")


def open_map(url, **options):
    options |= {"retry": LATER, "on_error": lambda *_: None}
    return SharedTimeoutMap(1000, store=url, name="m", pauses="count", **options)


def groups_of(url):
    with StoreView(url) as view:
        return {group.name: group.retrying for group in view.map("m").groups}


def count_records(url, group):
    with closing(open_store(url)) as store:
        return [len(store.records(space).scan("")[0]) for space in parked_spaces("m", group)]


def test_a_retired_group_goes_with_all_that_waits_for_it(cli, store):
    with open_map(store) as m:
        m.subscribe(fail, group="old")
        m.subscribe(fail, group="kept")
        m.insert_or_update_many(range(1100))  # more than a page
    assert groups_of(store) == {"kept": 1100, "old": 1100}
    assert cli("groups", "remove", "old", "--name", "m", "--store", store) == ""
    assert (groups_of(store), count_records(store, "old")) == ({"kept": 1100}, [0, 0])
    assert all(count_records(store, "kept"))


def test_a_refusal_names_its_cause_and_changes_nothing(cli, sqlite_url):
    cli.use(sqlite_url)
    with open_map(sqlite_url, lease=1000) as m:
        m.subscribe(fail, group="pager")
        m["a"] = 1
        m.flush()
        for group, name, words in [
            ("pager", "m", "'pager' has a handler"),
            ("Pager", "m", "no group 'Pager'; it has 'pager'"),
            ("pager", "typo", "no map 'typo'; it has the map 'm'"),
        ]:
            status, _, errors = cli.run("groups", "remove", group, "--name", name)
            assert (status, errors.count("\n"), words in errors) == (1, 1, True)
        with closing(open_store(sqlite_url)) as store:
            assert not remove_group(store, "m", "pager")
    assert (groups_of(sqlite_url), count_records(sqlite_url, "pager")) == ({"pager": 1}, [1, 1])


@pytest.mark.parametrize("step", range(10))
def test_a_process_that_joins_before_any_step_loses_no_alarm(sqlite_url, manual_clock, step):
    def run_pager(page, key=None):
        options = {"retry": LATER, "on_error": lambda error, _: errors.add(type(error))}
        with Watchdog(1000, store=sqlite_url, name="m", clock=manual_clock, **options) as dog:
            dog.on_alarm(page, group="pager")
            if key:
                dog.fail(key, "it broke")
            manual_clock.advance(0 if key else 500)

    def run_after_a_join(*args):
        if next(steps) == step:
            run_pager(fail, "new")
        return run(*args)

    errors, paged, steps = set(), [], itertools.count()
    run_pager(fail, "old")
    with closing(open_store(sqlite_url)) as store:
        run, store.run = store.run, run_after_a_join
        is_removed = remove_group(store, "m", "pager")
    assert next(steps) > step or is_removed
    assert is_removed == (step in (0, 9))  # the process has come and gone before it, or never came
    run_pager(lambda event: paged.append(event.key))
    assert (set(paged), errors) == ({"old"} if step == 9 else {"old", "new"}, {ConnectionError})


def test_a_process_that_stood_by_is_told_what_its_group_has_lost(sqlite_url, manual_clock, caplog):
    with open_map(sqlite_url, clock=manual_clock) as standby:
        with open_map(sqlite_url, clock=manual_clock) as holder:
            holder.subscribe(fail, group="pager")
            holder["a"] = 1
            manual_clock.advance(1)
            standby.subscribe(fail, group="pager")
        with closing(open_store(sqlite_url)) as store:
            assert remove_group(store, "m", "pager")
        manual_clock.advance(1)
    assert caplog.text.count("'pager' was removed or lost, with 1 parked event") == 1
