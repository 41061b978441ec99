"""Finding free ports, and explaining why a port cannot be listened on."""

import errno
import os
import socket
from contextlib import suppress

from trialfleet_core.errors import BadInput

LOOPBACK = "127.0.0.1"


def listen_error(address: str, port: int, flag: str, error: OSError) -> BadInput:
    if error.errno == errno.EADDRINUSE:
        return BadInput(f"port {port} is in use on {address}; choose another with {flag}")
    cause = error.strerror if isinstance(error, socket.gaierror) else os.strerror(error.errno or 0)
    return BadInput(f"cannot listen on port {port} of {address}: {cause}")


def free_port(wanted: int = 0) -> int:
    """Return `wanted`, or any port if that is 0, if it is free on loopback. Raises `OSError`."""
    with socket.create_server((LOOPBACK, wanted)) as probe:
        return int(probe.getsockname()[1])


def accepts(port: int) -> bool:
    with suppress(OSError), socket.create_connection((LOOPBACK, port), timeout=1):
        return True
    return False
