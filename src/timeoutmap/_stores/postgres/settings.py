"""Reading a URL as libpq's settings. SQLAlchemy and JDBC spell a few of them in other ways."""

import re
from typing import Any
from urllib.parse import quote

import psycopg
from psycopg.conninfo import conninfo_to_dict, timeout_from_conninfo

from ..urls import bad_url, check_escaping, check_options


def read_settings(url: str) -> dict[str, Any]:
    check_escaping(url)
    address, _, query = url.partition("?")
    settings = _parse(address)
    if settings is None or "@" in f"{settings.get('host')}{settings.get('port')}":
        raise bad_url(url, "has a bad host, or a % @ or space that you must percent-encode")
    check_options(url, lambda option: _read_option(option) is not None)
    options = query.removesuffix("&").split("&") if query else []
    if not all(options):
        raise bad_url(url, "has an empty option; remove the spare &")
    # libpq would keep only the last of several hosts or ports.
    lists: dict[str, list[str]] = {"host": [], "port": []}
    for option in options:
        for name, value in (_read_option(option) or {}).items():
            if name in lists:
                lists[name] += map(str.strip, value.split(","))
            else:
                settings[name] = value
    if lists["host"]:
        hosts, ports = zip(*map(_split_port, lists["host"]), strict=True)
        settings["host"] = ",".join(hosts)
        if any(ports) and lists["port"]:
            raise bad_url(url, "has both host=name:port and port=; use one of them")
        if any(ports):
            lists["port"] = [port or settings.get("port", "") for port in ports]
    if lists["port"]:
        settings["port"] = ",".join(lists["port"])
    _check_ports(url, settings)
    return settings


def _parse(url: str) -> dict[str, Any] | None:
    try:
        settings = conninfo_to_dict(url)
        timeout_from_conninfo({"connect_timeout": settings.get("connect_timeout", 0)})
    except (psycopg.Error, UnicodeError, OverflowError):
        return None
    return settings


def _read_option(option: str) -> dict[str, Any] | None:
    """Return the setting that a `name=value` gives, or `None` if it can't work."""
    if option.startswith("options="):
        switches = option.removeprefix("options=")
        # SQLAlchemy writes a space as +, which to libpq is a plus sign, as in Etc/GMT+1. Beside a
        # switch such as -c it can only be a space, and then the URL's other ones are too.
        if re.search(r"^-\w\+|\+-", switches):
            switches = switches.replace("+", " ")
        option = f"options={quote(switches, safe='%', errors='surrogateescape')}"
    return _parse(f"postgresql://?{option}")


def _split_port(host: str) -> tuple[str, str]:
    """A colon in a socket's path, or in an IPv6 address without brackets, begins no port."""
    if found := re.fullmatch(r"\[(.*)\](?::(.*))?", host):
        return found[1], found[2] or ""
    if host.startswith(("/", "@")) or re.match("(?i)[0-9a-f]*:[0-9a-f]*:", host):
        return host, ""
    name, _, port = host.partition(":")
    return name, port


def _check_ports(url: str, settings: dict[str, Any]) -> None:
    ports = [port.strip() for port in settings.get("port", "").split(",")]
    if not all(re.fullmatch("[0-9]{1,5}", port) and int(port) <= 65535 for port in ports if port):
        raise bad_url(url, "has a port that isn't a number up to 65535")
    hosts = settings.get("host") or settings.get("hostaddr")
    if hosts and len(ports) not in (1, count := hosts.count(",") + 1):
        raise bad_url(url, f"has {len(ports)} ports for {count} host(s)")
