"""Listening sockets, and what to say when one cannot be had."""

import errno
import os
import socket
from contextlib import suppress

from trialfleet_core.errors import BadInput

LOOPBACK = "127.0.0.1"


def refusal(address: str, port: int, flag: str, error: OSError) -> BadInput:
    if error.errno == errno.EADDRINUSE:
        return BadInput(f"port {port} is in use on {address}; choose another with {flag}")
    cause = error.strerror if isinstance(error, socket.gaierror) else os.strerror(error.errno or 0)
    return BadInput(f"cannot listen on port {port} of {address}: {cause}")


def free_port(wanted: int = 0) -> int:
    """A port of loopback that was free a moment ago: the one wanted, or any. Raises `OSError`."""
    with socket.create_server((LOOPBACK, wanted)) as probe:
        return int(probe.getsockname()[1])


def accepts(port: int) -> bool:
    with suppress(OSError), socket.create_connection((LOOPBACK, port), timeout=1):
        return True
    return False
