"""Opens a listening socket inside a sandbox's network namespace, for the worker to accept from outside.

A socket stays in the namespace in which it was made, so the sandbox needs neither a network nor a relay.
This runs in the supervisor, which has one thread and so may fork. It imports only the standard library.
"""

import ctypes
import errno
import fcntl
import os
import socket

LOOPBACK = "127.0.0.1"
BACKLOG = 1024

_NS_GET_USERNS = 0xB701


def send_listener(pid: int, port: int, worker: socket.socket) -> int:
    """Listen on `port` in the network of process `pid`, and send the socket. Return 0 or an error number."""
    if (child := os.fork()) == 0:  # A process cannot leave a user namespace again.
        code = errno.EIO
        try:
            _join_network(pid)
            listener = socket.create_server((LOOPBACK, port), backlog=BACKLOG)
            socket.send_fds(worker, [b"\n"], [listener.fileno()])
            code = 0
        except OSError as error:
            code = error.errno or code
        finally:
            os._exit(code)
    return abs(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


def _join_network(pid: int) -> None:
    network = _open_as_owner(pid)
    # Joining a network needs privileges in the user namespace that owns it, which joining that one gives.
    owner = fcntl.ioctl(network, _NS_GET_USERNS)
    is_ours = os.path.samestat(os.fstat(owner), os.stat("/proc/self/ns/user"))
    libc = ctypes.CDLL(None, use_errno=True)
    for namespace in (network,) if is_ours else (owner, network):
        if libc.setns(namespace, 0):
            raise OSError(ctypes.get_errno(), "setns")


def _open_as_owner(pid: int) -> int:
    """In a container, root usually lacks the capability to inspect the processes of other users."""
    path = f"/proc/{pid}/ns/net"
    if os.geteuid() != 0:
        return os.open(path, os.O_RDONLY)
    process = os.stat(f"/proc/{pid}")
    os.setegid(process.st_gid)
    os.seteuid(process.st_uid)
    network = os.open(path, os.O_RDONLY)
    os.seteuid(0)
    return network
