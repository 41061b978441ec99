"""Probes that show whether a container really gets a limit.

Podman can list a cgroup controller, accept a limit and still not apply it, as it does without root under the
`cgroupfs` manager. So a probe starts a container with an unusual limit, and reads that limit back from the
container's own cgroup.
"""

from dataclasses import dataclass

from trialfleet_workers.sandboxes.interface import Limits

# Only the shell's built-in commands are used, because an image needs nothing but /bin/sh.
_SCRIPT = 'for file; do read -r value rest <"/sys/fs/cgroup/$file" && echo "$value"; done'


@dataclass(frozen=True)
class Probe:
    controller: str
    limits: Limits
    files: tuple[str, str]
    """Where the limit is shown under cgroup v2, and under cgroup v1."""
    expected: int

    @property
    def command(self) -> list[str]:
        return ["/bin/sh", "-c", _SCRIPT, "probe", *self.files]

    def passed(self, printed: str) -> bool:
        return str(self.expected) in printed.split()


PROBES = {
    "memory": Probe(
        "memory", Limits(memory_bytes=123 << 20), ("memory.max", "memory/memory.limit_in_bytes"), 123 << 20
    ),
    # The quota is in microseconds of each period of 100 ms.
    "cpus": Probe("cpu", Limits(cpus=0.75), ("cpu.max", "cpu/cpu.cfs_quota_us"), 75_000),
    # The container's limit includes one process for the launcher.
    "max_processes": Probe("pids", Limits(processes=122), ("pids.max", "pids/pids.max"), 123),
}
"""By the study key of the limit."""
