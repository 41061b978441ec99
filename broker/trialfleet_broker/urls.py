"""Broker URLs: what is accepted, and how one is shown."""

import re
from urllib.parse import parse_qsl, urlencode, urlsplit

from trialfleet_core.errors import BadInput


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
    if parts.scheme == "redis":
        return url
    return parts._replace(
        query=urlencode({"ssl_cert_reqs": "required", **dict(parse_qsl(parts.query))})
    ).geturl()
