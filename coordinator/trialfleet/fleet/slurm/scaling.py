"""Keeping as many worker jobs as demand needs."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from trialfleet.fleet.demand import slots_wanted
from trialfleet.fleet.slurm.jobs import Job, Jobs
from trialfleet.fleet.slurm.script import WorkerJob
from trialfleet.ledger.store import Ledger
from trialfleet.results.text import count
from trialfleet_broker.interface import Broker, Member, slots_serving
from trialfleet_core.errors import TrialfleetError, Unreachable

_SURPLUS_POLLS = 3
"""A pending job is cancelled only if it is surplus this many times in a row, as it loses its place."""
_MAX_BACKOFF_SECONDS = 600
_FAILURES_AT_START = 3
_HAND_BACK_SECONDS = 60


def jobs_needed(wanted: Mapping[str, int], members: Sequence[Member], job: WorkerJob, running: int) -> int:
    """Enough for the demand that other workers leave. `running` of the `members` are our own jobs."""
    others = {queue: max(slots_serving(queue, members) - running * job.slots, 0) for queue in job.queues}
    return -(-sum(max(wanted.get(queue, 0) - others[queue], 0) for queue in job.queues) // job.slots)


class Scaler:
    """It submits jobs and cancels pending ones. A running job ends by itself once it is idle."""

    def __init__(
        self,
        jobs: Jobs,
        job: WorkerJob,
        max_jobs: int,
        poll_seconds: float,
        say: Callable[[str], None],
        log_summary: Callable[[str], str],
    ) -> None:
        self._jobs, self._job, self._max_jobs, self._poll_seconds = jobs, job, max_jobs, poll_seconds
        self._say, self._log_summary = say, log_summary
        self._live = {one.id for one in jobs.listed() if not one.ended}
        self._surplus_polls = self._failures = 0
        self._any_worked = False
        self._submit_at = 0.0
        self._last_said: dict[str, str] = {}

    def serve(self, ledger: Ledger, broker: Broker, stop: threading.Event) -> None:
        """While the ledger, the broker or Slurm does not answer, jobs are left as they are."""
        while not stop.is_set():
            try:
                self.poll(slots_wanted(ledger.runs(active=True)), broker.members())
                self._last_said.pop("trouble", None)
            except Unreachable as error:
                self._say_once("trouble", f"Waiting: {error}")
            stop.wait(self._poll_seconds)

    def poll(self, wanted: Mapping[str, int], members: Sequence[Member]) -> None:
        slots = sum(wanted.get(queue, 0) for queue in self._job.queues)
        live = self._update_live() if slots or self._live else []  # Slurm is spared needless requests
        running = sum(one.state == "RUNNING" for one in live)
        pending = [one for one in live if one.state == "PENDING"]
        needed = jobs_needed(wanted, members, self._job, running)
        useful = sum(one.state not in ("SUSPENDED", "COMPLETING") for one in live)
        missing = min(needed - useful, self._max_jobs - len(live))
        self._say_once("state", f"{count(slots, 'slot')} wanted; {_described(live)}")
        self._surplus_polls = self._surplus_polls + 1 if missing < 0 and pending else 0
        if self._surplus_polls >= _SURPLUS_POLLS:
            newest = sorted(pending, key=lambda one: (len(one.id), one.id))[missing:]
            self._jobs.cancel(newest, "--state=PENDING")
        elif missing > 0 and time.monotonic() >= self._submit_at:
            for _ in range(1 if self._failures and not running else missing):
                self._live.add(job := self._jobs.submit())
                self._say(f"Submitted job {job}")

    def end_jobs(self, impatient: threading.Event) -> None:
        """Cancel pending jobs, and give running ones time to save their checkpoints and hand tasks back."""
        if not (live := [one for one in self._jobs.listed() if not one.ended]):
            return
        self._say(f"Ending {count(len(live), 'job')}, which hand their tasks back. Ctrl-C does not wait")
        with suppress(Unreachable):  # a job may have changed its state meanwhile
            self._jobs.cancel([one for one in live if one.state == "PENDING"])
        with suppress(Unreachable):
            self._jobs.cancel([one for one in live if one.state == "RUNNING"], "--batch", "--signal=USR1")
        deadline = time.monotonic() + _HAND_BACK_SECONDS
        while live and time.monotonic() < deadline and not impatient.wait(min(self._poll_seconds, 2)):
            live = [one for one in self._jobs.listed() if not one.ended]
        self._jobs.cancel(live)

    def _update_live(self) -> list[Job]:
        listed = self._jobs.listed()
        live = [one for one in listed if not one.ended]
        ended = [one for one in listed if one.ended and one.id in self._live]
        self._live = {one.id for one in live}
        for one in ended:
            cause = f": {self._log_summary(one.id)}" if one.failed else ""
            self._say(f"Job {one.id} ended as {one.state}{cause}")
        if any(not one.failed and one.state != "CANCELLED" for one in ended):
            self._any_worked, self._failures, self._submit_at = True, 0, 0
        elif any(one.failed for one in ended):
            self._failures += 1
            wait = min(self._poll_seconds * 2 ** min(self._failures, 20), _MAX_BACKOFF_SECONDS)
            self._submit_at = time.monotonic() + wait
            if self._failures >= _FAILURES_AT_START and not (self._any_worked or live):
                raise TrialfleetError("every worker job has failed, for the reasons above")
        return live

    def _say_once(self, topic: str, text: str) -> None:
        if text != self._last_said.get(topic):
            self._say(text)
        self._last_said[topic] = text


def _described(jobs: Sequence[Job]) -> str:
    states = Counter(
        one.state.lower() + f" ({one.reason})" * (one.state == "PENDING" and one.reason != "None")
        for one in jobs
    )
    return "jobs: " + (", ".join(f"{n} {state}" for state, n in sorted(states.items())) or "none")
