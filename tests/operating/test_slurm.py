"""The decisions of `trialfleet slurm`. `make test-slurm` runs it on a real Slurm."""

import os
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trialfleet.fleet.slurm.jobs import Job, Jobs
from trialfleet.fleet.slurm.scaling import Scaler, jobs_needed
from trialfleet.fleet.slurm.script import JobFolder, WorkerJob
from trialfleet_broker.interface import Member

JOB = WorkerJob(["forecast", "evaluate"], 2, False, [], [])
BROKER = "redis://:canary@127.0.0.1:1/0"


class ListedJobs:
    def __init__(self):
        self.states = {}

    def listed(self):
        return [Job(job, state, "None") for job, state in self.states.items()]

    def submit(self):
        self.states[job := str(len(self.states))] = "PENDING"
        return job

    def cancel(self, jobs, *_):
        assert all(self.states[job.id] == "PENDING" for job in jobs)
        self.states |= {job.id: "CANCELLED" for job in jobs}

    def having(self, *states):
        return [job for job, state in self.states.items() if state in states]


@given(
    st.lists(st.tuples(st.integers(0, 14), st.sampled_from(["RUNNING", "PREEMPTED", "TIMEOUT", "PENDING"])))
)
def test_jobs_settle_at_the_demand_and_never_pass_the_limit(events):
    scaler = Scaler(jobs := ListedJobs(), JOB, 5, 1, lambda _: None, str)
    for wanted, state in events:
        for _ in range(3):
            scaler.poll({"evaluate": wanted, "evaluate.other": 9}, [])
            assert len(jobs.having("PENDING", "RUNNING")) <= 5
        live = jobs.having("PENDING", "RUNNING")
        assert len(live) == max(min(-(-wanted // 2), 5), len(jobs.having("RUNNING")))
        if live and (state != "PENDING" or jobs.states[live[wanted % len(live)]] == "PENDING"):
            jobs.states[live[wanted % len(live)]] = state


def test_other_workers_cover_the_demand_of_their_own_queues_alone():
    members = [Member("ours", JOB.queues, 2), Member("desk", ["forecast"], 8), Member("box", ["evaluate"], 3)]
    assert jobs_needed({"forecast": 4, "evaluate": 10}, members, JOB, running=1) == 4


def test_a_dry_run_shows_a_valid_script_without_the_password(desk):
    flags = ("--gpus-per-job", 2, "--setup", "module load cuda", "--broker", BROKER)
    command, _, script = desk.call("slurm", "--dry-run", *flags, "--", "-p", "a b").out.partition("\n\n")
    assert "--gres=gpu:2 -p 'a b'" in command and "\nmodule load cuda\n" in script
    assert "canary" not in command + script and not (desk.folder / ".trialfleet").exists()
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)


@pytest.mark.parametrize(
    ("limit", "seconds"),
    [("--time=1", 10), ("-t 00:04:00", 20), ("-t6:00", 30), ("--time=1:01:00", 90), ("-t 1-0", 90)],
)
def test_a_short_time_limit_gets_a_short_warning(desk, limit, seconds):
    assert f"USR1@{seconds} " in desk.call("slurm", "--dry-run", "--broker", BROKER, "--", *limit.split()).out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--", "--array=1-9"], "--max-jobs"),
        (["--", "--time=1", "job.sh"], "not an option of sbatch"),
        (["--", "--exclusive", "job.sh"], "not an option of sbatch"),
        (["--", "-pgpu", "job.sh"], "not an option of sbatch"),
        (["--gpus-per-job", 2, "--concurrency", 3], "leave out --concurrency"),
        ([], "sbatch is not on PATH"),
    ],
)
def test_wrong_flags_are_refused(desk, flags, message):
    desk.env["PATH"] = str(desk.folder)
    desk.write("job.sh", "#!/bin/sh")
    assert message in desk.call("slurm", "--broker", BROKER, *flags, code=2).err


def test_slurm_gets_no_password_and_cancels_no_job_of_another_script_or_user(tmp_path, monkeypatch):
    listing = "1|RUNNING|None|/ours.sh\\n2|RUNNING|None|/theirs.sh\\n"
    anothers = f"case $* in *--user={os.getuid()}\\ *) ;; *) echo '3|RUNNING|None|/ours.sh';; esac"
    for name, body in {
        "squeue": f"printf '{listing}'; {anothers}",
        "scancel": 'echo "$@"; export -p',
    }.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{{ {body}; }} {'>$0.log' * (name == 'scancel')}")
        (tmp_path / name).chmod(0o700)
    secret = {"REDIS_URL": BROKER, "trialfleet_ledger": "canary", "PGPASSWORD": "canary"}
    monkeypatch.setattr(os, "environ", secret | {"PATH": str(tmp_path), "DATA": "/data/ledger.db"})
    jobs = Jobs("/ours.sh", [], [BROKER, "ledger.db"])
    jobs.cancel([])
    assert not (tmp_path / "scancel.log").exists()
    jobs.cancel(jobs.listed())
    arguments, _, environment = (tmp_path / "scancel.log").read_text().partition("\n")
    assert arguments == "--quiet 1" and "DATA=" in environment and "canary" not in environment


def test_the_password_is_in_one_private_file_and_only_while_jobs_are_served(tmp_path, monkeypatch):
    def holding_it():
        return [path for path in folder.path.iterdir() if "canary" in path.read_text()]

    monkeypatch.chdir(tmp_path)
    with (folder := JobFolder("broker", JOB)).opened(BROKER):
        [secret] = holding_it()
        assert secret != folder.script and not secret.stat().st_mode & 0o077
    assert not holding_it()
