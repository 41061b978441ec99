"""The interface that every sandbox implements."""

import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from threading import Event
from typing import ClassVar

from trialfleet_core.digests import Json
from trialfleet_workers.sandboxes.output import Output
from trialfleet_workers.sandboxes.workspace import Workspace

DEFAULT_DISK_BYTES = 4 * 2**30
DEFAULT_PROCESSES = 4096
GRACE_SECONDS = 10


@dataclass(frozen=True)
class Limits:
    """`None` means no limit. A sandbox that cannot enforce a limit must refuse to start the program."""

    seconds: float = 600
    memory_bytes: int | None = None
    disk_bytes: int | None = None
    processes: int | None = None
    cpus: float | None = None


@dataclass(frozen=True)
class Port:
    """A server in the worker that the program reaches on a loopback port, even without a network."""

    serve: Callable[[socket.socket, bool], None]
    """Takes over a listening socket. The flag says whether other programs of the machine can reach it."""
    variables: Callable[[str], dict[str, str]]
    """Gives the program's variables from the server's address. They must appear on no command line."""


@dataclass(frozen=True)
class Launch:
    """One run of a program."""

    command: Sequence[str]
    workspace: Workspace
    stdin: bytes = b""
    stdout: Output = field(default_factory=Output)
    stderr: Output = field(default_factory=Output)
    limits: Limits = Limits()
    env: Mapping[str, str] = field(default_factory=dict)
    """Variables to set. They may show in the machine's list of processes."""
    passed: Sequence[str] = ()
    """Variables whose values come from the worker, and appear on no command line."""
    withheld: Sequence[str] = ()
    """Variables that the program must not inherit, even if it inherits the rest."""
    sockets: Mapping[str, Path] = field(default_factory=dict)
    """Unix sockets of the worker, keyed by the environment variable that gives the program their path."""
    mounts: Sequence[str] = ()
    network: bool = False
    gpu: str | None = None
    prepared: Json = field(default_factory=dict)
    stop: Event = field(default_factory=Event)
    terminate: Event = field(default_factory=Event)
    """Once it is set, the program gets SIGTERM, and `grace_seconds` in which to end before it is killed."""
    grace_seconds: float = GRACE_SECONDS
    terminal: bool = False
    """Whether standard output is a terminal, to which programs write each line at once."""
    cwd: str | None = None
    """A folder to start in instead of the workspace. Only `process` isolation is given one."""
    port: Port | None = None
    pipes: tuple[int, int] | None = None
    """Descriptors to give the program as standard input and output, in place of `stdin` and `stdout`.

    The caller keeps them open until `run` returns, and talks to the program through their other ends.
    """


class Cause(StrEnum):
    """Why a program ended: by itself, at one of its limits, or because `Launch.terminate` was set."""

    EXIT = "exit"
    SIGNAL = "signal"
    TIME = "time"
    MEMORY = "memory"
    DISK = "disk"
    PROCESSES = "processes"
    OUTPUT = "output"
    TERMINATED = "terminated"


@dataclass(frozen=True)
class Ending:
    cause: Cause
    seconds: float
    number: int = 0
    """The exit code or the signal."""


class Sandbox(ABC):
    """A way to start, confine and stop programs. It has no state and never falls back to another sandbox."""

    confines: ClassVar[bool]
    uses_image: ClassVar[bool] = False
    takes_pipes: ClassVar[bool] = False
    """Whether it honours `Launch.pipes`."""
    shows: ClassVar[Sequence[str]] = ()
    """The worker's folders that every confined program can read, even without `mounts`."""

    def prepare(self, image: str | None, stop: Event) -> Json:
        """Resolve whatever must stay fixed for a whole run, such as an image's id.

        The result is passed back as `Launch.prepared`, and is recorded with each result.
        """
        return {}

    @abstractmethod
    def run(self, launch: Launch) -> Ending:
        """Run the program and leave no process behind. Raise `Fault` if the sandbox fails or is stopped."""

    @abstractmethod
    def examine(self) -> str:
        """Say what works on this machine, or raise `Unavailable`."""
