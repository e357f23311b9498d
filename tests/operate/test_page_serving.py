"""The status page's JSON, what it refuses and keeps to itself, and serving it under a path."""

import pytest
from pages import expect, follow, get, get_json, search, serving, shared
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Mount, Route

from timeoutmap import Presence
from timeoutmap.schedule import Scheduler, cron
from timeoutmap.web import create_app


def test_the_json(sqlite_url, serve):
    with shared(sqlite_url) as m, Presence(store=sqlite_url, name="chat") as chat:
        m["a"] = m[b"b"] = "a secret"
        chat.heartbeat("ann")
        chat.set_info("ann", "a secret")
    with Scheduler(store=sqlite_url, tz="UTC") as jobs:
        jobs.add("report", cron("0 2 * * *"), "send", params={"to": "a secret"})
    url = serve(sqlite_url)

    chat, m = get_json(url, "/api/maps")
    names = "name kind pauses keys joins timeouts removals stalls groups events"
    assert set(names.split()) < {*m}
    assert {each["key"] for each in m["page"]["keys"]} == {"a", "b'b'"}
    assert chat["page"]["keys"][0]["status"] == "online"
    assert [each["name"] for each in get_json(url, "/api/maps?status=online")] == ["chat"]
    assert get_json(url, "/api/maps?map=chat&status=away")[0]["page"] == {"keys": [], "next": ""}
    [event] = get_json(url, "/api/events?map=m&event=joined&q=a")["events"]
    assert (event["event"], event["key"]) == ("joined", "a")

    [job] = get_json(url, "/api/schedules?job=report")
    names = "set id task schedule next_run last_run last_error paused running overdue runs missed"
    assert set(names.split()) < {*job}
    assert get_json(url, "/api/schedules?state=failing") == []
    assert get_json(url, "/api/overview")["job_sets"][0]["jobs"] == 1
    assert 'timeoutmap_keys{name="m"} 2.0' in get(url, "/metrics")[1]

    for path in "/?map=m", "/?map=chat", "/schedules?job=report", "/api/maps", "/api/schedules":
        assert "secret" not in get(url, path)[1]


def test_it_is_read_only_and_refuses_what_makes_no_sense(store, serve):
    with shared(store) as m:
        m["a"] = None
    url = serve(store)
    assert [get(url, "/", Host="other.example")[0], get(url, "/", "POST")[0]] == [400, 405]
    for query in "map=nope", "map=%00", "map=m&status=odd", "map=m&position=%00":
        assert get(url, f"/?{query}")[0] == get(url, f"/api/maps?{query}")[0] == 404
    for query in "job=nope", "set=nope", "job=%00", "set=default&state=odd":
        assert get(url, f"/schedules?{query}")[0] == get(url, f"/api/schedules?{query}")[0] == 404
    for query in "map=m&event=all&position=odd", "map=m&event=odd", "map=m&event=down":
        assert get(url, f"/?{query}")[0] == get(url, f"/api/events?{query}")[0] == 404
    assert get(url, "/api/events")[0] == 404
    for query in "q=%00", "q=%ff", "q=" + "(" * 3000:
        assert get(url, f"/?{query}")[0] == 200


def test_the_password_of_the_store_is_never_shown(own_redis, serve):
    own_redis.command("CONFIG", "SET", "requirepass", "hunter2")
    url = serve(own_redis.url.replace("://", "://:hunter2@"))
    answers = [get(url, "/"), get(url, "/?map=nope")]
    own_redis.kill()
    answers += [get(url, "/"), get(url, "/api/overview")]
    assert [status for status, _ in answers] == [200, 404, 503, 503]
    assert "hunter2" not in str(answers)


def check_under_a_path(page, url):
    page.goto(url + "/ops/")
    expect(page.locator("header")).to_have_css("display", "flex")
    expect(page.locator("#age")).to_contain_text("Updated")
    search(page, "boil")
    expect(page.locator(".keys .name")).to_have_text(["boiler"])
    follow(page, "Schedules")
    expect(page.locator("main")).to_contain_text("no jobs")
    assert page.url == url + "/ops/schedules"


def test_it_can_be_mounted(sqlite_url, stack, page):
    app = Starlette(routes=[Mount("/ops", create_app(sqlite_url))])
    with shared(sqlite_url) as m:
        m["boiler"] = None
    check_under_a_path(page, stack.enter_context(serving(app)))


def test_the_command_serves_it_behind_a_proxy(cli, sqlite_url, stack, page):
    def forward(request):
        path = request.path_params["path"]
        status, body = get(behind, f"/{path}?{request.url.query}")
        kind = {"js": "javascript", "css": "css"}.get(path.rpartition(".")[2], "html")
        return Response(body, status, media_type=f"text/{kind}")

    with shared(sqlite_url) as m:
        m["boiler"] = None
    server = cli.start("web", "--port", "0", "--root-path", "ops/", "--store", sqlite_url)
    behind = server.stdout.readline().split()[-1]
    assert behind.startswith("http://127.0.0.1:")
    proxy = Starlette(routes=[Route("/ops/{path:path}", forward)])
    check_under_a_path(page, stack.enter_context(serving(proxy)))


@pytest.mark.parametrize("path", ["https://ops.example.org/status", "/a/../b"])
def test_a_root_path_is_only_a_path(cli, sqlite_url, path):
    status, _, errors = cli.run("web", "--root-path", path, "--store", sqlite_url)
    assert (status, "such as /status" in errors) == (2, True)
