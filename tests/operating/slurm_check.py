"""`trialfleet slurm` on a real Slurm. `make test-slurm` runs these."""

import signal
import stat

import psutil
import pytest

from support.desk import Desk
from support.servers import RedisServer, wait_for
from support.slurm import SlurmCluster
from support.trainings import training
from trialfleet_core.errors import FaultKind

PASSWORDS = {"broker": "canary-of-the-broker", "ledger": "canary-of-the-ledger"}
ONE = {"kind": "async", "evaluations": 1, "sample": 1}
# Each start adds 1 to the checkpoint. The third ends, and the others wait to be interrupted.
TRAIN = """
n=$(($(cat last.ckpt || echo 0) + 1))
echo $n > last.ckpt; echo "{\\"step\\": $n, \\"score\\": $n}"
touch FOLDER/start$n
[ $n = 3 ] || sleep 600
echo "{\\"score\\": $n}"
"""


@pytest.fixture(scope="module")
def cluster():
    with SlurmCluster() as cluster:
        yield cluster


@pytest.fixture
def site(cluster, tmp_path, postgres):
    ledger = postgres.new_database().replace("test@", f"test:{PASSWORDS['ledger']}@")
    with RedisServer("--requirepass", PASSWORDS["broker"]) as redis:
        broker = redis.url.replace("//", f"//:{PASSWORDS['broker']}@")
        desk = Desk(tmp_path / "my site 100%j", ledger=ledger, broker=broker, lease_seconds=30)
        desk.env["SLURM_CONF"] = cluster.env["SLURM_CONF"]
        desk.start("coordinator")
        yield desk
        for process in desk.processes:
            print(process.err)
        desk.close()
        cluster.cancel_all()
        print(*(log.read_text() for log in desk.folder.rglob("*.log")))


def slurm(site, *flags):
    return site.start("slurm", "--poll-seconds", 0.5, *flags)


def submit(site, sample, **evaluator):
    site.shut_gate(after=0)
    site.call(
        "submit", site.study(design={"sample": sample, "rounds": 0}, evaluator=site.program(**evaluator))
    )


def errors(site):
    with site.history("small") as history:
        return [error.kind for attempt in history.attempts for error in attempt.task_errors]


def test_the_cluster_listens_on_loopback_alone(cluster):
    sockets = [one for daemon in cluster.daemons for one in psutil.Process(daemon.pid).net_connections()]
    assert {one.laddr.ip for one in sockets if one.status == "LISTEN"} == {"127.0.0.1"}


def test_jobs_follow_demand_up_to_the_limit_and_hold_no_password(cluster, site):
    scaler = slurm(site, "--max-jobs", 2, "--exit-when-idle", 3, "--", "--comment", "mine", "--export=ALL")
    wait_for(lambda: "0 slots wanted" in scaler.err)
    assert not cluster.jobs()
    submit(site, 6)
    wait_for(lambda: len(site.starts()) == 2, "two jobs to evaluate")
    assert cluster.run("squeue", "-h", "-o", "%T %k").splitlines() == ["RUNNING mine"] * 2
    assert "already serving" in slurm(site).finish(code=2).err

    stored = [path for part in ("state", "spool") for path in (cluster.folder / part).rglob("*")]
    shown = [path.read_bytes().decode(errors="replace") for path in stored if path.is_file()]
    assert any("trialfleet worker" in text for text in shown)
    program = psutil.Process(site.starts()[0][1])
    in_job = [one for one in program.parents() if "worker" in one.cmdline()]
    shown += [scaler.err, cluster.run("scontrol", "show", "jobs"), *(str(one.cmdline()) for one in in_job)]
    shown += [path.read_text() for path in site.folder.glob(".trialfleet/slurm/*/*.*")]
    assert not [text for text in shown if "canary" in text]
    assert PASSWORDS["ledger"] not in str(in_job[-1].environ())
    (secret,) = site.folder.glob(".trialfleet/slurm/*/broker")
    assert stat.S_IMODE(secret.stat().st_mode) == 0o600

    site.open_gate()
    site.call("wait", "small", "--timeout", 120)
    wait_for(lambda: not cluster.jobs(), "idle jobs to end")
    assert scaler.err.count("Submitted job") == 2 and len(site.starts()) == 6
    scaler.signal(signal.SIGTERM)
    scaler.finish()
    assert not secret.exists()


def test_an_evaluation_outlives_a_time_limit_and_a_preemption_at_no_retry(cluster, site):
    keys = {"artifacts": None, "checkpoint": ["last.ckpt"]}
    script = TRAIN.replace("FOLDER", f"'{site.folder}'")
    site.call("submit", site.study(**training(site, script, 2, ONE, keys)))
    scaler = slurm(site, "--max-jobs", 1, "--", "--time=10")
    wait_for((site.folder / "start1").exists, "the first start")
    (first,) = cluster.jobs()
    cluster.run("scontrol", "update", f"JobId={first}", "TimeLimit=1")
    wait_for((site.folder / "start2").exists, "the second start", 180)
    assert f"Job {first} ended as COMPLETED" in scaler.err

    wait_for(lambda: list(site.folder.glob(".trialfleet/artifacts/**/2/1.json")), "the second checkpoint")
    cluster.run("sbatch", "--partition=urgent", "--cpus-per-task=4", "--wrap=sleep 1")
    summary = site.call("wait", "small", "--json", "--timeout", 120).json
    assert summary["best"]["metrics"] == {"score": 3} and "ended as PREEMPTED" in scaler.err
    assert errors(site) == [FaultKind.STOPPED] * 2
    site.call("verify", "small")


def test_each_slot_has_a_gpu_and_a_successor_ends_these_jobs_and_no_other(cluster, site):
    stranger = cluster.run("sbatch", "--parsable", "--job-name=trialfleet", "--wrap=sleep 600").strip()
    submit(site, 6, queue="gpu")
    flags = ("--max-jobs", 2, "--gpus-per-job", 2, "--queue", "gpu")
    scaler = slurm(site, *flags)
    wait_for(lambda: len(site.starts()) == 2, "both GPUs to be used")
    gpus = [psutil.Process(pid).environ()["CUDA_VISIBLE_DEVICES"] for _, pid in site.starts()]
    assert sorted(gpus) == ["0", "1"]
    before = cluster.jobs()
    assert sorted(before.values()) == ["PENDING", "RUNNING", "RUNNING"]

    scaler.kill()
    successor = slurm(site, *flags)
    wait_for(lambda: "1 running" in successor.err, "the jobs to be found")
    successor.signal(signal.SIGINT)
    assert "Submitted" not in successor.finish(code=130).err
    assert cluster.jobs() == {stranger: "RUNNING"}
    wait_for(lambda: errors(site).count(FaultKind.STOPPED) >= 2, "the tasks to be handed back")


def test_pending_jobs_are_cancelled_when_the_demand_is_gone(cluster, site):
    stranger = cluster.run("sbatch", "--parsable", "--partition=closed", "--wrap=true").strip()
    submit(site, 3)
    scaler = slurm(site, "--concurrency", 2, "--", "-p", "closed")
    wait_for(lambda: "2 pending (PartitionDown)" in scaler.err, "the reason to be shown")
    site.call("cancel", "small")
    wait_for(lambda: cluster.jobs() == {stranger: "PENDING"}, "the pending jobs to be cancelled")


def test_mistakes_are_reported_with_their_cause(cluster, site):
    assert "invalid partition" in slurm(site, "--", "--partition=gup").finish(code=2).err
    submit(site, 1)
    failed = slurm(site, "--setup", "no-such-module load").finish(code=1).err
    assert "no-such-module: command not found" in failed and failed.count("Submitted job") == 3
