"""The command `slurm`."""

import shlex
import signal
import threading
import time
from typing import Annotated
from urllib.parse import urlsplit

import typer

from trialfleet.cli.arguments import BrokerUrl, LeaseSeconds, LedgerUrl
from trialfleet.cli.fleet import Allow, Pool, Pools, Queues, queues_of, sandbox_kinds
from trialfleet.cli.terminal import Exit, say, show
from trialfleet_core.errors import BadInput


def slurm(
    sbatch: Annotated[
        list[str] | None,
        typer.Argument(metavar="-- SBATCH_OPTION", help="Given to sbatch for each job."),
    ] = None,
    max_jobs: Annotated[
        int, typer.Option(min=1, max=10_000, help="The most jobs at once, pending ones included.")
    ] = 4,
    concurrency: Annotated[
        int | None, typer.Option(min=1, max=1024, help="Slots in each job. Default: 1.")
    ] = None,
    gpus_per_job: Annotated[
        int | None, typer.Option(min=1, max=1024, help="Ask for this many GPUs, and give each its own slot.")
    ] = None,
    pool: Pools = None,
    queue: Queues = None,
    allow: Allow = None,
    setup: Annotated[
        list[str] | None,
        typer.Option(metavar="COMMAND", help="A line of Bash to run before the worker; may be repeated."),
    ] = None,
    exit_when_idle: Annotated[
        float, typer.Option(min=1, metavar="SECONDS", help="A job ends after this long without a task.")
    ] = 60,
    poll_seconds: Annotated[float, typer.Option(min=0.1, max=3600, help="How often Slurm is asked.")] = 10,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the sbatch command and the script, and submit nothing.")
    ] = False,
    ledger: LedgerUrl = None,
    broker: BrokerUrl = None,
    lease_seconds: LeaseSeconds = None,
) -> None:
    """Keep as many Slurm jobs of workers as the runs need.

    Ctrl-C or SIGTERM ends its jobs, which first hand their tasks back. For example:

    trialfleet slurm --max-jobs 8 --gpus-per-job 1 -- --partition=gpu --time=4:00:00
    """
    from trialfleet.fleet.access import is_loopback
    from trialfleet.fleet.settings import Settings
    from trialfleet.fleet.slurm.jobs import Jobs, check_options, require_slurm
    from trialfleet.fleet.slurm.scaling import Scaler
    from trialfleet.fleet.slurm.script import JobFolder, WorkerJob
    from trialfleet.fleet.waiting import await_broker, await_ledger
    from trialfleet_broker.redis import RedisBroker

    settings = Settings.given(ledger, broker, lease_seconds)
    url = settings.require_broker()
    if gpus_per_job and concurrency not in (None, gpus_per_job):
        raise BadInput("--gpus-per-job gives each GPU one slot, so leave out --concurrency")
    check_options(sbatch or [])
    lists = {"pool": [one.value for one in pool or Pool], "queue": queue or [], "allow": sandbox_kinds(allow)}
    flags = [f"--{name}={value}" for name, values in lists.items() for value in values]
    flags += [f"--exit-when-idle={exit_when_idle:g}", f"--lease-seconds={settings.lease_seconds:g}"]
    job = WorkerJob(
        queues_of(pool, queue), gpus_per_job or concurrency or 1, bool(gpus_per_job), flags, setup or []
    )
    folder = JobFolder(RedisBroker(url).name, job)
    options = folder.sbatch_options(sbatch or [])
    if dry_run:
        return show(f"{shlex.join(['sbatch', *options, str(folder.script)])}\n\n{folder.script_text()}")
    require_slurm()
    if is_loopback(urlsplit(url).hostname or ""):
        say(
            "warning: the broker's address is this machine's loopback, which jobs on other nodes cannot reach"
        )
    with folder.opened(url):
        jobs = Jobs(folder.script, options, [url, settings.ledger])
        jobs.check()
        remote = await_broker(url, say)
        with await_ledger(settings.ledger, say) as store:
            scaler = Scaler(jobs, job, max_jobs, poll_seconds, _log, folder.log_summary)
            stop, impatient, received = _on_signals()
            say(
                f"Serving {', '.join(job.queues)} with up to {max_jobs} Slurm jobs. Their logs: {folder.path}"
            )
            try:
                scaler.serve(store, remote, stop)
            finally:
                scaler.end_jobs(impatient)
    raise typer.Exit(Exit.INTERRUPTED if received[0] == signal.SIGINT else Exit.DONE)


def _on_signals() -> tuple[threading.Event, threading.Event, list[int]]:
    """Events for the first and the second Ctrl-C or SIGTERM, and the signals that came."""
    first, second, received = threading.Event(), threading.Event(), list[int]()

    def handle(number: int, _: object) -> None:
        received.append(number)
        (second if first.is_set() else first).set()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handle)
    return first, second, received


def _log(text: str) -> None:
    say(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}")
