"""The URLs that people already have in their settings."""

import socket
import subprocess
import traceback

import psycopg
import pytest
from servers import RedisServer
from support import free_port, program, wait_until

from timeoutmap import InvalidValue, StoreUnavailable
from timeoutmap._stores.postgres.settings import read_settings


@pytest.mark.parametrize(
    "form",
    [
        "postgres://tests:p%40ss%2F@{}/postgres?sslmode=disable",
        "postgresql+psycopg://tests@{}/postgres",
        "postgresql+asyncpg://tests@{}/postgres?application_name=site&connect_timeout=10",
        "db+postgresql://tests@{}/postgres",
        "postgis://tests@{}/postgres",
        "jdbc:postgresql://{}/postgres?user=tests&password=x",
        '"postgresql://tests@{}/postgres"\r\n',
        "postgresql+psycopg://tests@/postgres?host={}",
        "PostgreSQL://tests@/postgres?host={0}&host={0}",
        "postgresql://tests@/postgres?host={0},{0}",
    ],
)
def test_a_postgres_url_works(connect, postgres_url, postgres_server, form):
    connect(form.format(f"127.0.0.1:{postgres_server.port}"))["a"] = 1
    assert connect(postgres_url)["a"] == 1


@pytest.mark.parametrize(
    "options",
    [
        "-c+search_path%3Dapp",
        "-c+search_path=app",
        "-c%20search_path=app",
        "-c search_path=app",
        "-csearch_path%3Dapp",
        "--search_path%3Dapp+--timezone%3DEtc%2FGMT%2B1",
        "-c+timezone%3DUTC+-c+search_path%3Dapp%2C%5C+public",
        "-c%20search_path%3Dapp%20-c%20timezone%3DEtc/GMT+1",
    ],
)
def test_a_search_path_is_followed(connect, postgres_url, options):
    with psycopg.connect(postgres_url, autocommit=True) as db:
        db.execute("CREATE SCHEMA app")
        try:
            with connect(f"{postgres_url}?options={options}") as m:
                m["a"] = 1
            assert db.execute("SELECT count(*) FROM app.timeoutmap_map").fetchone() == (1,)
        finally:
            db.execute("DROP SCHEMA app CASCADE")


def test_the_second_host_is_tried_if_the_first_is_down(connect, postgres_url, postgres_server):
    with socket.socket() as down:
        down.bind(("127.0.0.1", 0))
        ports = down.getsockname()[1], postgres_server.port
        hosts = "&".join(f"host=127.0.0.1%3A{port}" for port in ports)
        connect(f"postgresql://tests@/postgres?{hosts}")["a"] = 1
    assert connect(postgres_url)["a"] == 1


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        ("/?host=a:1&host=b", {"host": "a,b", "port": "1,"}),
        ("c:3/?host=a:1&host=b", {"host": "a,b", "port": "1,3"}),
        ("/?host=a&host=b&port=1", {"host": "a,b", "port": "1"}),
        ("/?host=a&port=1&host=b&port=2", {"host": "a,b", "port": "1,2"}),
        ("/?host=a:1,%20b:2", {"host": "a,b", "port": "1,2"}),
        ("/?host=[::1]:1&host=[::2]&host=::3", {"host": "::1,::2,::3", "port": "1,,"}),
        ("/?host=/cloudsql/project:region:1", {"host": "/cloudsql/project:region:1"}),
        ("/?password=a+b", {"password": "a+b"}),
    ],
)
def test_what_a_postgres_url_means(rest, expected):
    assert read_settings(f"postgresql://{rest}") == expected


@pytest.mark.parametrize(
    "form",
    [
        "redis://{}",
        "'redis://{}/0'",
        "valkey://{}/0/",
        "redis://:@{}/?db=0&",
        "redis://{}/0?decode_responses=True&health_check_interval=30&retry_on_timeout=true",
        "redis://{}/0?protocol=3",
    ],
)
def test_a_redis_url_works(connect, redis_url, redis_server, form):
    connect(form.format(f"127.0.0.1:{redis_server.port}"))["a"] = 1
    assert connect(redis_url)["a"] == 1


@pytest.mark.parametrize("scheme", ["sqlite+pysqlite", "sqlite+aiosqlite", "db+sqlite"])
def test_a_sqlite_url_works(connect, sqlite_url, scheme):
    connect(sqlite_url.replace("sqlite", scheme, 1))["a"] = 1
    assert connect(sqlite_url)["a"] == 1


@pytest.mark.parametrize("form", ["unix://{}?db=3", "redis+socket://{}?virtual_host=3"])
def test_a_socket(connect, tmp_path, form):
    with RedisServer(tmp_path, "--unixsocket", f"{tmp_path}/s") as server:
        with connect(form.format(f"{tmp_path}/s")) as m:
            m["a"] = 1
        with connect(server.url.replace("/0", "/3")) as m:
            assert m["a"] == 1


def test_tls_with_a_certificate_that_is_not_checked(connect, tmp_path):
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    command = [program("openssl"), *request.split(), "-keyout", "key", "-out", "cert"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    port = free_port()
    options = f"--tls-port {port} --tls-cert-file cert --tls-key-file key --tls-auth-clients no"
    with RedisServer(tmp_path, *options.split()):
        for level in "none", "CERT_NONE":
            with connect(f"rediss://127.0.0.1:{port}/0?ssl_cert_reqs={level}") as m:
                m[level] = 1
        with pytest.raises(StoreUnavailable, match="certificate"):
            len(connect(f"rediss://127.0.0.1:{port}/0?ssl_cert_reqs=CERT_REQUIRED"))


def test_a_limit_on_connections_does_not_limit_reconnections(connect, redis_url, redis_server):
    m = connect(f"{redis_url}?max_connections=2")
    for number in range(4):
        m["a"] = number
        wait_until(lambda: redis_server.command("CLIENT", "KILL", "TYPE", "normal"))


@pytest.mark.parametrize(
    ("url", "part"),
    [
        ("", "begins with a scheme"),
        ("data/store.db", "'data/store.db'"),
        ("sqlite3:db/development.sqlite3", "sqlite:///path.db"),
        ("me:hunter2@127.0.0.1/db", "begins with a scheme"),
        ("DATABASE_URL=postgres://me:hunter2@127.0.0.1/db", "begins with a scheme"),
        ("127.0.0.1:6380,password=hunter2,ssl=True", "begins with a scheme"),
        ("amqp://me:hunter2@127.0.0.1//", "scheme 'amqp'"),
        ("jdbc:mysql://127.0.0.1/db?password=hunter2", "scheme 'jdbc:mysql'"),
        ("sentinel://:hunter2@127.0.0.1:1;sentinel://:hunter2@127.0.0.1:2", "master_for"),
        ("redis+sentinel://:hunter2@127.0.0.1:1/main/0", "master_for"),
        ("sqlite:///a.db?timeout=30", "'timeout'"),
        ("sqlite:///:memory:", "is a file"),
        ("sqlite:///.", "is a folder"),
        ("redis://:hunter2@127.0.0.1:99999/0", "port"),
        ("redis://me:hunter2", "port"),
        ("redis://:hunter2@127.0.0.1:1/cache", "database"),
        ("redis://:hunter2@127.0.0.1:1/-1", "database"),
        ("redis://:hunter2@127.0.0.1:1?db=one", "'db'"),
        ("redis://:hunter2@127.0.0.1:1/0?ssl_cert_reqs=none", "'ssl_cert_reqs'"),
        ("rediss://:hunter2@127.0.0.1:1/0?ssl_cert_reqs=maybe", "'ssl_cert_reqs'"),
        ("redis://127.0.0.1:1?client_class=x&password=hunter2&pool=5", "'client_class', 'pool'"),
        ("redis://127.0.0.1:1?password=a&hunter2", "percent-encode"),
        ("redis://:hunter2#a@127.0.0.1:1", "percent-encode"),
        ("redis://:a?hunter2=b@127.0.0.1:1", "percent-encode"),
        ("redis://:[hunter2@127.0.0.1:1", "percent-encode"),
        ("redis+socket://redis.sock", "whole path"),
        (
            "postgres://me:hunter2@127.0.0.1:1/db?pool=5&sslmode=require&schema=a",
            "'pool', 'schema'",
        ),
        ("jdbc:postgresql://127.0.0.1:1/db?password=hunter2&currentSchema=a", "'currentSchema'"),
        ("postgres://me:hunter2@127.0.0.1:port/db", "port"),
        ("postgres://me:hunter2@127.0.0.1:99999/db", "port"),
        ("postgres://me:hunter2/db", "port"),
        ("postgres://me:hunter2@/db?host=127.0.0.1:port", "port"),
        ("postgres://me:hunter2@/db?host=127.0.0.1:1;127.0.0.1:2", "port"),
        ("postgres://me:hunter2@127.0.0.1:1/db?options", "name=value"),
        ("postgres://me:hunter2@127.0.0.1/db?port=99999", "port"),
        ("postgres://me:hunter2@/db?host=127.0.0.1:1&port=2", "both"),
        ("postgres://me:hunter2@/db?host=127.0.0.1&port=1,2", "2 ports for 1 host"),
        ("postgres://me:hunter2@127.0.0.1:1/db?Host=127.0.0.1", "'Host'"),
        ("postgres://me:hunter2@127.0.0.1:1/db?connect_timeout=10s", "'connect_timeout'"),
        ("postgres://me:hunter2%zz@127.0.0.1:1/db", "percent-encode"),
        ("postgres://me:a@b:hunter2@127.0.0.1:1/db", "percent-encode"),
        ("postgres://127.0.0.1:1/db?password=a&hunter2", "percent-encode"),
        ("postgres://me:hunter2@127.0.0.1:1/db?sslmode=require&&", "spare &"),
    ],
)
def test_the_part_at_fault_is_named(connect, tmp_path, monkeypatch, url, part):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InvalidValue) as caught:
        connect(url)
    assert part in str(caught.value)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("old", "new", "part"),
    [
        ("/postgres", "/postgres?sslmode=no-verify", "sslmode"),
        ("/postgres", "/postgres?sslmode=require", "SSL"),
        ("/postgres", "/postgres?options=search_path%3Dapp", "search_path=app"),
        ("/postgres", "/typo", '"typo" does not exist'),
        ("tests:", "typo:", '"typo" does not exist'),
    ],
)
def test_what_only_connecting_shows_is_named(connect, postgres_url, caplog, old, new, part):
    with pytest.raises(StoreUnavailable, match=part) as caught:
        len(connect(postgres_url.replace("@", ":hunter2@").replace(old, new)))
    assert "hunter2" not in f"{caught.value} {caplog.text}"


def test_a_database_that_redis_lacks_does_not_become_the_first(connect, redis_url, redis_server):
    m = connect(redis_url.replace("/0", "/99"))
    for _ in range(3):
        with pytest.raises(StoreUnavailable, match="DB index"):
            m["a"] = 1
    assert redis_server.command("DBSIZE") == 0
