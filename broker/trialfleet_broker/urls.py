"""Checking a broker's URL, and showing one without its password."""

import re
from pathlib import Path
from urllib.parse import parse_qsl, urlencode, urlsplit

from trialfleet_core.errors import BadInput

_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_TLS_OPTIONS = (*_TLS_FILES, "ssl_cert_reqs", "ssl_check_hostname")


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
            "(rediss:// for TLS; percent-encode any of / ? # @ in a password)"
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
