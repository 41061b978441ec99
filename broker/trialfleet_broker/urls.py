"""Checking a broker's URL, and showing one without its password."""

import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

from trialfleet_core.errors import BadInput

_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_TLS_OPTIONS = (*_TLS_FILES, "ssl_cert_reqs", "ssl_check_hostname")
_SENTINEL_SCHEMES = {"sentinel": "redis", "sentinels": "rediss"}
_SENTINEL_OPTIONS = ("master_name", "sentinel_username", "sentinel_password")
_SENTINEL_PORT = 26379


def masked(url: str) -> str:
    """A broker's or ledger's URL without its password, even if the URL is malformed."""
    url = re.sub(r"(?i)(password=)[^&]*", r"\1***", url)
    return re.sub(r"^((?:[\w+]+:/+)?+[^:/]*:).*@", r"\1***@", url, flags=re.DOTALL)


def broker_url(url: str) -> str:
    """Check a Redis URL. Under TLS the server's certificate is verified unless the URL says otherwise."""
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("redis", "rediss") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or not re.fullmatch(r"/?\d*", parts.path):
        raise BadInput(
            f"the broker {masked(url)} is not a Redis URL such as redis://:password@host:6379/0 "
            "(rediss:// for TLS, sentinel:// for failover; percent-encode any of / ? # @ in a password)"
        )
    options = dict(parse_qsl(parts.query))
    for name, value in options.items():
        if parts.scheme == "redis" or name not in _TLS_OPTIONS:
            raise BadInput(
                f"the broker {masked(url)} has an option that cannot be used; a password goes before an @, "
                f"a database after a /, and only rediss:// takes options: {', '.join(_TLS_OPTIONS)}"
            )
        if name in _TLS_FILES and not Path(value).is_file():
            raise BadInput(f"the broker's {name} names {value}, which is not a file")
    if parts.scheme == "redis":
        return url
    return parts._replace(query=urlencode({"ssl_cert_reqs": "required", **options}, safe="/")).geturl()


@dataclass(frozen=True, repr=False)
class SentinelUrl:
    sentinels: list[str]
    """A Redis URL for each Sentinel."""
    master_name: str
    primary: str
    """A Redis URL with the primary's user, password, database and TLS options, and a Sentinel's address."""


def sentinel_url(url: str) -> SentinelUrl | None:
    """Check a `sentinel://` URL, or return `None` if it is of another kind.

    Addresses are separated by commas or, as in Celery, each has a whole URL and those are joined by ";".
    """
    if not (scheme := _SENTINEL_SCHEMES.get(url.partition("://")[0].lower())):
        return None
    try:
        urls = [urlsplit(one) for one in re.split(r";(?=sentinels?://)", url.rstrip(";"))]
        hosts = [urlsplit(f"//{host}") for one in urls for host in one.netloc.rpartition("@")[2].split(",")]
        addresses = [host.netloc if host.port else f"{host.netloc}:{_SENTINEL_PORT}" for host in hosts]
        valid = all(host.hostname and host.port != 0 for host in hosts)
    except ValueError:
        valid = False
    if not valid or not all(re.fullmatch(r"/?\d*", one.path) for one in urls):
        raise BadInput(
            f"the broker {masked(url)} is not a Sentinel URL such as "
            "sentinel://:password@host1:26379,host2:26379/0?master_name=mymaster "
            "(sentinels:// for TLS; percent-encode any of / ? # @ in a password)"
        )
    options = {name: value for one in urls for name, value in parse_qsl(one.query.replace("+", "%2B"))}
    allowed = (*_SENTINEL_OPTIONS, *(_TLS_OPTIONS if scheme == "rediss" else ()))
    if not options.keys() <= set(allowed):
        raise BadInput(f"the broker {masked(url)} has an option other than {', '.join(allowed)}")
    master_name, user, password = (options.pop(name, "") for name in _SENTINEL_OPTIONS)

    def redis_url(login: str, address: str, path: str) -> str:
        return broker_url(f"{scheme}://{login}{address}{path}{'?' * bool(options)}{urlencode(options)}")

    own_login = f"{quote(user, safe='')}:{quote(password, safe='')}@" if password else ""
    login = "".join(urls[0].netloc.rpartition("@")[:2])
    return SentinelUrl(
        [redis_url(own_login, address, "") for address in addresses],
        master_name or "mymaster",
        redis_url(login, addresses[0], max(one.path for one in urls)),
    )
