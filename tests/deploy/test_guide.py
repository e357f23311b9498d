"""The files and commands of docs/deploy.md, run as they stand there.

Blocks that need a framework are fenced as `py`, so that `test_examples` leaves them to these tests.
"""

import re

import pytest
from support import ROOT, is_listening

GUIDE = (ROOT / "docs" / "deploy.md").read_text(encoding="utf-8")
FILES = dict(re.findall(r"(?s)```py(?:thon)?\n# (\S+\.py)\n(.*?)```", GUIDE))
COMMANDS = "".join(re.findall(r"(?s)```sh\n(.*?)```", GUIDE)).splitlines()
RELOADERS = [command for command in COMMANDS if re.search("--reload|runserver", command)]

# The parts of a Django project that the guide takes for granted.
DJANGO_PROJECT = {
    "manage.py": """
import os
from django.core.management import execute_from_command_line
os.environ["DJANGO_SETTINGS_MODULE"] = "mysite.settings"
execute_from_command_line()
""",
    "mysite/settings.py": """
SECRET_KEY = "for tests"
ALLOWED_HOSTS = ["127.0.0.1"]
ROOT_URLCONF = "mysite.urls"
WSGI_APPLICATION = "mysite.wsgi.application"
""",
    "mysite/urls.py": """
from django.http import HttpResponse
from django.urls import path
import tracking
def beat(request, device):
    tracking.devices.insert_or_update(device)
    return HttpResponse("ok")
urlpatterns = [path("beat/<device>", beat)]
""",
}


def short_name(command):
    return "-".join(re.findall(r"^\w+|gevent|runserver|(?<=--)(?:pre|re)load", command))


@pytest.fixture
def site(command, tmp_path, start_server):
    (tmp_path / "mysite").mkdir()
    for name, code in (FILES | DJANGO_PROJECT).items():
        (tmp_path / name).write_text(code)
    return start_server(
        command.replace("8000", "$PORT").split(),
        GUNICORN_CMD_ARGS="--no-control-socket",  # it would be made in the user's home
    )


def wait_for_output(site, text):
    site.wait_until(lambda: text in site.output())


def check_that_a_device_is_counted_and_reported(site):
    wait_for_output(site, "devices online: 0")

    def beat_and_look():
        assert "ok" in site.get("/beat/pump")
        return "devices online: 1" in site.output()

    site.wait_until(beat_and_look)
    wait_for_output(site, "pump is silent")


def test_each_block_that_test_examples_leaves_out_is_a_file_here():
    assert GUIDE.count("```py\n") == len(FILES.keys() - {"tracking.py"})
    assert len(RELOADERS) == 3


@pytest.mark.parametrize("command", [c for c in COMMANDS if c not in RELOADERS], ids=short_name)
def test_a_server_runs_the_job_and_alerts_once(site):
    check_that_a_device_is_counted_and_reported(site)
    site.stop()
    assert site.output().count("pump is silent") == 1


@pytest.mark.parametrize("command", RELOADERS, ids=short_name)
def test_a_reloader_leaves_no_old_code_running(site):
    check_that_a_device_is_counted_and_reported(site)
    edited = FILES["tracking.py"].replace("is silent", "has gone").replace("online:", "present:")
    (site.folder / "tracking.py").write_text(edited)
    wait_for_output(site, "devices present:")
    site.wait_until(lambda: is_listening(site.port))
    site.get("/beat/fan")
    wait_for_output(site, "fan has gone")
    assert "online:" not in site.output().partition("devices present:")[2]
