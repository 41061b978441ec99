"""What every sandbox is given, and what it gives back."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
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


@dataclass(frozen=True)
class Limits:
    """`None` is a limit that was not asked for. One that was is enforced, or the program is not started."""

    seconds: float = 600
    memory_bytes: int | None = None
    disk_bytes: int | None = None
    processes: int | None = None
    cpus: float | None = None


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
    """Unix sockets of the worker, each by the variable that tells the program where it is."""
    mounts: Sequence[str] = ()
    network: bool = False
    gpu: str | None = None
    prepared: Json = field(default_factory=dict)
    stop: Event = field(default_factory=Event)


class Cause(StrEnum):
    """Why a program ended: by itself, or at one of its limits."""

    EXIT = "exit"
    SIGNAL = "signal"
    TIME = "time"
    MEMORY = "memory"
    DISK = "disk"
    PROCESSES = "processes"
    OUTPUT = "output"


@dataclass(frozen=True)
class Ending:
    cause: Cause
    seconds: float
    number: int = 0
    """The exit code or the signal."""


class Sandbox(ABC):
    """A way to start, confine and stop programs. It holds no state, and never falls back on another."""

    confines: ClassVar[bool]
    uses_image: ClassVar[bool] = False
    shows: ClassVar[Sequence[str]] = ()
    """The worker's folders that a confined program sees without asking."""

    def prepare(self, image: str | None, stop: Event) -> Json:
        """What must stay fixed for a run. It returns as `Launch.prepared`, and is recorded with results."""
        return {}

    @abstractmethod
    def run(self, launch: Launch) -> Ending:
        """Run the program and leave no process behind. A sandbox that fails, or is stopped, is a `Fault`."""

    @abstractmethod
    def examine(self) -> str:
        """Say what works on this machine, or raise `Unavailable`."""
