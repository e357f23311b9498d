"""Users and roles with the least that they need, and with less."""

import re
from importlib.resources import files

import psycopg
import pytest
from older import code_of
from servers import redis_cluster
from support import run_python, wait_until

from timeoutmap import StoreUnavailable
from timeoutmap._stores.redis import server as redis_scripts
from timeoutmap.schedule import Scheduler, every
from timeoutmap.viewer import StoreView

READER = "%R~timeoutmap:* +@read +eval_ro +evalsha_ro +time"
WRITER = "~timeoutmap:* +@read +@write -@dangerous +eval +evalsha +time"
SMALLEST_WRITER = (
    "~timeoutmap:* +eval +evalsha +time +exists +get +set +unlink +sadd +smembers +hget +hmget "
    "+hgetall +hlen +hscan +hstrlen +hset +hdel +zcard +zcount +zmscore +zrange +zrangebyscore "
    "+zadd +zrem +zremrangebyrank +xrange +xrevrange +xadd +xdel +zrangebylex +zlexcount"
)
IN_A_CLUSTER = "+cluster|slots +command"


def work(connect, url):
    with connect(url) as m, Scheduler(store=url) as jobs:
        heard = []
        m.on_timeout(heard.append, group="g")
        m.update(a=1, b=2)
        del m["b"]
        m.insert_or_update("c", timeout=0.05)
        wait_until(lambda: heard)
        for id in "jk":
            jobs.add(id, every(1000), "task")
        jobs.pause("j")
        jobs.remove("k")


def look(url):
    with StoreView(url) as view:
        assert [(m.name, m.keys, len(m.groups)) for m in view.maps()] == [("m", 1, 1)]
        assert [each.key for each in view.keys("m", "a").keys] == ["a"]
        assert view.events("m")[0].event == "timeout"
        assert (view.job_sets(), [job.id for job in view.jobs()]) == (["default"], ["j"])


def user(server, rules, name="app"):
    server.command("ACL", "SETUSER", name, "reset", "on", ">hunter2", *rules.split())
    return server.url.replace("://", f"://{name}:hunter2@")


@pytest.mark.parametrize("rules", [WRITER, SMALLEST_WRITER])
def test_the_acls_are_enough(connect, own_redis, rules):
    work(connect, user(own_redis, rules))
    look(user(own_redis, READER, "reader"))


def test_the_acls_are_enough_in_a_cluster(connect, tmp_path):
    with redis_cluster(tmp_path) as nodes:
        writers = [user(node, f"{SMALLEST_WRITER} {IN_A_CLUSTER}") for node in nodes]
        readers = [user(node, f"{READER} {IN_A_CLUSTER}", "reader") for node in nodes]
        work(connect, writers[0])
        look(readers[0])


def test_every_command_of_the_scripts_is_checked(redis_server):
    scripts = [each for each in files(redis_scripts.__package__).iterdir() if ".lua" in each.name]
    words = {word for each in scripts for word in re.findall("'([A-Z]+)'", each.read_text("utf-8"))}
    commands = {name.decode().upper() for name in redis_server.command("COMMAND LIST")}
    checked = re.findall("[A-Z]+", f"{redis_scripts._TO_READ} {redis_scripts._TO_WRITE}")
    assert words & commands <= set(checked)


@pytest.mark.parametrize("command", ["eval", "evalsha", "time", "xadd", "hdel", "sadd"])
def test_a_missing_command_is_named_and_nothing_is_written(connect, own_redis, command):
    m = connect(user(own_redis, f"{WRITER} -{command}"))
    with pytest.raises(StoreUnavailable, match=rf"\b{command}\b") as caught:
        m["a"] = 1
    assert "hunter2" not in str(caught.value)
    assert own_redis.command("DBSIZE") == 0


def test_a_reader_is_told_what_it_lacks(connect, own_redis):
    work(connect, own_redis.url)
    with pytest.raises(StoreUnavailable, match="eval_ro"):
        look(user(own_redis, "~* +@read"))
    with pytest.raises(StoreUnavailable, match=r"needs \+time on"):
        look(user(own_redis, f"{READER} -time"))


@pytest.fixture
def admin(postgres_url):
    """Runs SQL as the superuser. The roles `app` and `other` begin with USAGE on the schema."""
    with psycopg.connect(postgres_url, autocommit=True) as db:
        db.execute("CREATE ROLE app LOGIN; CREATE ROLE other LOGIN")
        db.execute("GRANT USAGE ON SCHEMA public TO app, other")
        yield db.execute
        db.execute("DROP OWNED BY app, other; DROP ROLE app, other")


def role(url, name="app"):
    return url.replace("tests@", f"{name}:hunter2@")


def refusal(url):
    with pytest.raises(StoreUnavailable) as caught, Scheduler(store=url) as jobs:
        jobs.add("j", every(1000), "task")
    assert "hunter2" not in str(caught.value)
    return str(caught.value)


def tables(admin):
    return {name for (name,) in admin("SELECT tablename FROM pg_tables WHERE schemaname='public'")}


def test_the_grants_are_enough(connect, postgres_url, admin):
    admin("GRANT CREATE ON SCHEMA public TO other")
    with connect(role(postgres_url, "other")) as m:
        assert not m
    admin("GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO app")
    admin("REVOKE INSERT, UPDATE, DELETE ON timeoutmap_format FROM app")
    work(connect, role(postgres_url))
    admin("REVOKE INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public FROM app")
    look(role(postgres_url))


def test_a_role_that_may_not_create(postgres_url, admin):
    assert re.search("make its tables.*schema public.*CREATE", refusal(role(postgres_url)))
    assert not tables(admin)


def test_a_schema_that_may_not_be_used_does_not_look_empty(connect, postgres_url, admin):
    work(connect, postgres_url)
    admin("REVOKE USAGE ON SCHEMA public FROM app")
    assert "USAGE" in refusal(role(postgres_url))
    with pytest.raises(StoreUnavailable, match="USAGE"):
        look(role(postgres_url))


def test_a_missing_grant_is_spelt_out(connect, postgres_url, admin):
    work(connect, postgres_url)
    with pytest.raises(StoreUnavailable, match="GRANT SELECT ON timeoutmap_format, timeoutmap_map"):
        look(role(postgres_url))
    admin("GRANT ALL ON ALL TABLES IN SCHEMA public TO app")
    admin("REVOKE DELETE ON timeoutmap_value FROM app")
    with pytest.raises(StoreUnavailable, match=r"GRANT DELETE ON timeoutmap_value TO app$"):
        connect(role(postgres_url))["new"] = 1
    look(postgres_url)


def test_an_upgrade_needs_the_owner_and_then_new_grants(connect, postgres_url, admin):
    admin("""
        GRANT CREATE ON SCHEMA public TO app, other;
        SET ROLE other;
        CREATE TABLE timeoutmap_format AS SELECT 1 AS format;
        CREATE TABLE timeoutmap_records (
            space text COLLATE "C", id text COLLATE "C", version text NOT NULL, wake bigint,
            task text NOT NULL, body text NOT NULL, PRIMARY KEY (space, id));
        GRANT ALL ON timeoutmap_format, timeoutmap_records TO app;
        RESET ROLE""")
    assert re.search("upgrade.*must be owner of table", refusal(role(postgres_url)))
    admin("REVOKE CREATE ON SCHEMA public FROM other")
    assert re.search("upgrade.*schema public.*CREATE", refusal(role(postgres_url, "other")))
    assert tables(admin) == {"timeoutmap_format", "timeoutmap_records"}

    admin("GRANT CREATE ON SCHEMA public TO other")
    with connect(role(postgres_url, "other")) as m:
        assert not m
    why, _, grant = refusal(role(postgres_url)).partition("run: ")
    assert "the upgrade to format 3 made new tables" in why
    admin(grant)
    work(connect, role(postgres_url))


@pytest.mark.parametrize("upgrader", ["other", "tests"], ids=["owner", "superuser"])
@pytest.mark.parametrize("grantee", ["app", "PUBLIC"])
def test_grants_on_format_2_outlast_the_upgrade(connect, postgres_url, admin, upgrader, grantee):
    program = """
    import sys
    from timeoutmap.shared import SharedTimeoutMap
    with SharedTimeoutMap(1000, store=sys.argv[1], name="m", pauses="count") as m:
        m["a"] = 0
    """
    admin("GRANT CREATE ON SCHEMA public TO other")
    run_python(program, role(postgres_url, "other"), **code_of(2))
    admin(f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {grantee}")
    assert re.search("upgrade.*must be owner of table", refusal(role(postgres_url)))

    with connect(role(postgres_url, upgrader)) as m:
        assert m["a"] == 0
    work(connect, role(postgres_url))
    look(role(postgres_url, "other"))
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        admin("SET ROLE app; TRUNCATE timeoutmap_value")
