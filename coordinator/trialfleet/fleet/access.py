"""Who may reach a web server of the fleet: this machine alone, unless the server has a login."""

import ipaddress
import re

from trialfleet_core.errors import BadInput


def check_access(service: str, address: str, auth: str | None) -> None:
    """`service` is the server's name, such as "Flower". Its login is in TRIALFLEET_<SERVICE>_AUTH."""
    variable = f"TRIALFLEET_{service.upper()}_AUTH"
    if auth is not None and not re.fullmatch(r"[ -9;-~]+:[ -~]+", auth):
        raise BadInput(f"--auth or {variable} must be USER:PASSWORD, both in ASCII and not empty")
    if auth is None and not is_loopback(address):
        raise BadInput(
            f'{service.capitalize()} on "{address}" could be reached from other machines, so it needs '
            f"a login; set {variable} or --auth to USER:PASSWORD"
        )


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
