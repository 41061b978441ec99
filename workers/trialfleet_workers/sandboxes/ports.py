"""Giving a program a loopback port on which the worker accepts connections."""

import socket

from trialfleet_core.errors import Fault
from trialfleet_workers.sandboxes.interface import Launch
from trialfleet_workers.sandboxes.namespace_listener import BACKLOG, LOOPBACK

PRIVATE_PORT = 28471
"""The port in a sandbox that has its own network. It is fixed, so that a configuration file can name it."""


def open_port(launch: Launch, private_network: bool) -> tuple[int | None, dict[str, str]]:
    """Return the port that the supervisor must open inside the sandbox, if any, and the variables to set.

    The variables may hold a key, so they must not appear on a command line.
    """
    if launch.port is None:
        return None, {}
    if private_network:
        return PRIVATE_PORT, launch.port.variables(f"http://{LOOPBACK}:{PRIVATE_PORT}")
    try:
        listener = socket.create_server((LOOPBACK, 0), backlog=BACKLOG)
    except OSError as error:
        raise Fault(f"the worker could not listen on a loopback port: {error.strerror}") from None
    address = f"http://{LOOPBACK}:{listener.getsockname()[1]}"
    launch.port.serve(listener, True)
    return None, launch.port.variables(address)
