"""The `command` evaluator."""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from trialfleet_core.digests import digest, encode
from trialfleet_core.errors import BadInput, Fault, FaultKind
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_workers.plugins.context import Slot
from trialfleet_workers.sandboxes.workspace import File

SCORE = """echo '{"score": 1}'"""
CONFIRMED = {"design": {"confirm": {}}}
KINDS = ["process", "bubblewrap", "podman"]


def fault_of(evaluate, **fields):
    with pytest.raises(Fault) as caught:
        evaluate(**fields)
    return caught.value


def test_the_program_gets_parameters_and_seed_and_gives_metrics_and_notes(bound):
    evaluate = bound("""cat >&2; echo '{"score": 2.5, "notes": "fine", "status": "failed", "other": 1}'""")
    assert evaluate() == Outcome("ok", {"score": 2.5}, "fine")
    assert json.loads(evaluate.context.attachments["stderr"]) == {"params": {"x": 2}, "seed": 7}


@pytest.mark.parametrize("isolation", KINDS)
def test_each_evaluation_has_its_own_copy_of_the_files_and_the_worker_says_what_it_used(bound, isolation):
    script = """echo "{\\"score\\": $(cat data/n)}"; echo 99 >data/n"""
    evaluate = bound(script, files=["data/**"], write={"data/n": "5"}, isolation=isolation)
    assert [evaluate().metrics, evaluate().metrics] == [{"score": 5}] * 2
    manifest = {"data/n": {"digest": digest(b"5"), "executable": False}}
    assert evaluate.context.observed["files"] == digest(encode(manifest))
    assert evaluate.context.observed["isolation"] == isolation
    assert evaluate.traits.confined == (isolation != "process")
    assert list(evaluate.context.attachments) == ["stdout"]


def test_the_last_line_counts_after_progress_bars_earlier_json_and_a_huge_log(bound):
    evaluate = bound(
        """echo first; echo '{"score": 9}'; head -c 40M /dev/zero | tr '\\0' x
        printf '\\n\\377 50%%\\r100%%\\r{"score": 1}\\r\\n\\n  \\n'"""
    )
    assert evaluate().metrics == {"score": 1}
    kept = evaluate.context.attachments["stdout"]
    assert kept.startswith(b"first") and b'{"score": 1}' in kept and len(kept) < 70_000


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("""echo '{"score": NaN}'""", "nan, not a finite number"),
        ("""echo '{"score": -Infinity}'""", "inf, not a finite number"),
        ("""echo '{"score": "1"}'""", "not a finite number"),
        ("""echo '{"score": true}'""", "not a finite number"),
        ("""echo '{"other": 1}'""", '"score" is missing'),
        (f"{SCORE}; echo done", "not a JSON object: done"),
        ("echo 3", "not a JSON object"),
        ("head -c 100000 /dev/zero | tr '\\0' '['", "not a JSON object"),
        ("head -c 17M /dev/zero", "longer than 16 MB"),
        ("true", "printed nothing"),
        (f"{SCORE}; echo oops >&2; exit 137", "exited with 137: oops"),
        (f"{SCORE}; kill -SEGV $$", "ended by SIGSEGV"),
    ],
)
def test_a_failure_has_its_reason_and_no_number(bound, script, reason):
    outcome = bound(script)()
    assert (outcome.status, outcome.metrics) == ("failed", {})
    assert reason in outcome.reason


def test_a_number_printed_before_a_timeout_is_not_kept(bound):
    outcome = bound(f"{SCORE}; while :; do :; done", timeout=0.2)()
    assert outcome == Outcome("timeout", reason="the program passed its timeout of 0.2 s")


def test_the_memory_limit_is_a_failure_that_names_it(bound):
    outcome = bound([sys.executable, "-c", "b'x' * 2**27"], memory="0.0625 GiB")()
    assert outcome == Outcome("failed", reason="the program passed its memory limit of 64 MB")


@pytest.mark.parametrize("ending", ["exit 75", "kill -KILL $$", "kill -TERM $$"])
def test_an_outage_or_a_kill_is_tried_again_and_is_never_a_score(bound, ending):
    evaluate = bound(f"{SCORE}; {ending}")
    assert fault_of(evaluate).kind is FaultKind.TRANSIENT
    assert evaluate.context.attachments["stdout"]


def test_a_task_that_is_already_stopped_starts_nothing(bound, tmp_path):
    (stop := threading.Event()).set()
    assert fault_of(bound(f"touch {tmp_path}/ran"), stop=stop).kind is FaultKind.STOPPED
    assert not (tmp_path / "ran").exists()


def test_threads_evaluate_side_by_side_without_mixing_results(bound):
    evaluate = bound(["echo", '{"score":{seed}}'])

    def score(seed):
        request = replace(evaluate.request(), seed=seed)
        return evaluate.evaluator.evaluate(request, evaluate.fresh_context()).metrics["score"]

    descriptors = len(os.listdir("/proc/self/fd"))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(score, range(60))) == list(range(60))
    assert len(os.listdir("/proc/self/fd")) <= descriptors + 4


def test_a_fork_of_the_worker_does_not_keep_a_dead_workers_program_alive(sleepers, until, tmp_path):
    script = f"""
import os, pathlib, sys
from trialfleet_workers.sandboxes.interface import Launch
from trialfleet_workers.sandboxes.process import Process
from trialfleet_workers.sandboxes.workspace import workspace_in
with workspace_in(pathlib.Path(sys.argv[1])) as workspace:
    Process().run(Launch(["true"], workspace))
    if not os.fork():
        os.read(0, 1)
        os._exit(0)
    Process().run(Launch({sleepers.command.split()}, workspace))"""
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], stdin=subprocess.PIPE) as worker:
        sleepers.wait_for(1)
        worker.kill()
        until(lambda: not sleepers.alive())


def test_values_fill_placeholders_and_each_stays_one_argument(bound):
    params = {"Batch Size": 8, "on": True, "text": "a b; {on} $(x)", "blank": None, "rate": 1e-05}
    given = ["-b={batch  size}", "{on}", "{text}", "{blank}", "{rate}", "{seed}", '{"a":{on}}', "{{on}}", 3]
    literal = ["{print}", "{ print $1 }", '{"a": {"b": 1}}', "${on}", "print(f'{y}')", "{}", "a{2,3}"]
    evaluate = bound(["printf", "%s\n", *given, *literal], params)
    evaluate()
    filled = ["-b=8", "true", "a b; {on} $(x)", "", "1e-05", "7", '{"a":true}', "{on}", "3"]
    assert evaluate.context.attachments["stdout"].decode().splitlines() == filled + literal
    assert evaluate.pinning.warnings == []


def test_a_value_that_no_argument_can_hold_pauses_the_run(bound):
    assert "cannot start" in str(fault_of(bound(["echo", "{x}"], {"x": "a\0b"})))


def test_likely_mistakes_in_a_command_are_warned_of(bound):
    evaluate = bound(
        ["sh", "run.sh", "--in=./data", "a {levl}"], {"level": 1}, write={"run.sh": "", "data": ""}
    )
    assert ['"run.sh"' in one or '"data"' in one for one in evaluate.pinning.warnings] == [True, True, False]
    assert 'did you mean "level"' in evaluate.pinning.warnings[2]
    assert bound(["sh", "./run.sh"], files="run.sh").pinning.warnings == []


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"command": ["echo", "--x={levl}"], "params": {"level": 1}}, 'did you mean "level"'),
        ({"command": []}, "must be a list of arguments"),
        ({"isolation": "bubblewarp"}, 'did you mean "bubblewrap"'),
        ({"isolation": "podman", "image": None}, 'needs the key "image"'),
        ({"isolation": "podman", "image": "--privileged"}, "image"),
        ({"image": "python"}, 'image needs isolation = "podman"'),
        ({"network": False}, "network = false needs"),
        ({"memory": 512}, "with its unit"),
        ({"memory": "2MB"}, "at least"),
        ({"timeout": 0}, "timeout"),
        ({"env": ["TOKEN=hunter2"]}, "only names"),
        ({"env": {"TOKEN": ["hunter2"]}}, "text or a number"),
        ({"mounts": ["../data"]}, "absolute path"),
        ({"cwd": ".", "isolation": "bubblewrap"}, 'cwd needs isolation = "process"'),
        ({"metrics_file": "../metrics.json"}, "inside the output folder"),
        ({"command": ["echo", "{flag:x}"]}, "are not true and false"),
        ({"command": ["echo", "{flag:amq}"], "params": {"amp": True}}, "is not a parameter"),
        ({"files": ["../x"]}, "inside the folder"),
        ({"patterns": {"scor": "(.)"}}, 'did you mean "score"'),
        ({"patterns": {"score": "("}}, "not valid"),
        ({"patterns": {"score": "x"}}, "one group"),
        ({"sealed": "held", "tables": CONFIRMED}, "needs a sandbox that confines"),
        ({"sealed": "held", "isolation": "bubblewrap"}, "needs [design] confirm"),
        (
            {"sealed": "held", "files": "copy", "isolation": "bubblewrap", "tables": CONFIRMED},
            "same contents",
        ),
    ],
)
def test_bad_keys_are_refused_when_the_study_is_bound(bound, keys, message):
    with pytest.raises(BadInput) as caught:
        bound(**{"command": ["true"], "write": {"held": "x", "copy": "x"}, **keys})
    assert str(caught.value).startswith("[evaluator]")
    assert message in str(caught.value)
    assert "hunter2" not in str(caught.value)


def test_what_a_worker_lacks_or_refuses_pauses_the_run_with_the_remedy(bound, tmp_path):
    faults = {
        "--allow process": fault_of(bound(SCORE), slot=Slot(tmp_path, allow=["podman"])),
        "set it where the worker starts": fault_of(bound(SCORE, env=["NOT_SET_ANYWHERE"])),
        "put the data there": fault_of(bound(SCORE, mounts=[f"{tmp_path}/absent"])),
        "mount a folder inside it": fault_of(bound(SCORE, mounts=[str(tmp_path)], isolation="bubblewrap")),
    }
    assert all(fault.kind is FaultKind.FATAL and remedy in str(fault) for remedy, fault in faults.items())


@pytest.mark.parametrize(
    ("tables", "hidden"),
    [
        ({}, set()),
        ({"forecaster": {"kind": "llm"}}, {"OPENAI_API_KEY"}),
        ({"gateway": {"models": {"m": {"api_key_env": "OWN_KEY"}}}}, {"OPENAI_API_KEY", "OWN_KEY"}),
        ({"arms": {"a": {"forecaster": {"kind": "other", "api_key_env": "OWN_KEY"}}}}, {"OWN_KEY"}),
    ],
)
def test_a_process_inherits_all_but_the_fleets_settings_and_the_studys_keys(
    bound, monkeypatch, tables, hidden
):
    names = {"OPENAI_API_KEY", "OWN_KEY", "ORDINARY"}
    for name in (*names, "TRIALFLEET_BROKER", "CELERY_BROKER_URL"):
        monkeypatch.setenv(name, "marked")
    evaluate = bound("env | grep -E '=(marked|[*]+)$' | cut -d= -f1", tables=tables)
    evaluate()
    assert set(evaluate.context.attachments["stdout"].decode().split()) == names - hidden


@pytest.mark.parametrize(
    "script",
    [
        'echo "{\\"score\\": 1, \\"notes\\": \\"$TOKEN\\"}"',
        'echo "{\\"score\\": [\\"$TOKEN\\"]}"',
        'echo "$TOKEN"',
        'echo "$TOKEN" >&2; exit 1',
    ],
)
def test_the_values_of_env_are_masked_wherever_they_would_be_stored(bound, monkeypatch, script):
    monkeypatch.setenv("TOKEN", "hunter2" * 60)
    evaluate = bound(script, env=["TOKEN"], isolation="bubblewrap")
    for stored in (repr(evaluate()), repr(evaluate.context.attachments)):
        assert "****" in stored and "hunter" not in stored


def test_patterns_take_the_last_match_and_the_worker_takes_the_time(bound):
    metrics = {"loss": "min", "logged": "max", "score": "max", "wall_seconds": "min"}
    evaluate = bound(
        """echo 'loss: 9'; echo 'loss: 3 loss: 2e-1'; seq 100000; echo 'loss: 8 logged 4' >&2; sleep 0.1
        echo '{"score": 1, "loss": 0, "wall_seconds": 0}'""",
        patterns={"loss": r"loss: (\S+)", "logged": r"logged (\d+)$"},
        tables={"metrics": metrics},
    )
    measured = dict(evaluate().metrics)
    assert measured.pop("wall_seconds") >= 0.1
    assert measured == {"loss": 0.2, "logged": 4, "score": 1}


@pytest.mark.parametrize(
    ("printed", "reason"), [("s=4", None), ("s=nan", "finite"), ("s=n/a", "'n/a'"), ("other", "no line")]
)
def test_a_program_that_prints_only_text_needs_no_json(bound, printed, reason):
    outcome = bound(["echo", printed], patterns={"score": r"s=(\S+)"})()
    assert reason in outcome.reason if reason else outcome.metrics == {"score": 4}


@pytest.mark.parametrize("isolation", KINDS[1:])
def test_sealed_files_are_there_only_for_sealed_cases_and_only_metrics_come_back(bound, isolation):
    script = """cat >&2; cat held/* >&2; echo "{\\"score\\": $(ls held | wc -l), \\"notes\\": \\"n\\"}" """
    files = {"held/a": "the answer", "open": "x"}
    evaluate = bound(script, files="*", sealed="held/**", write=files, isolation=isolation, tables=CONFIRMED)
    assert b"the answer" not in evaluate.pinning.blobs.values()
    assert evaluate() == Outcome("ok", {"score": 0}, "n")
    assert b'"cases": "search"' in evaluate.context.attachments["stderr"]
    assert evaluate("sealed") == Outcome("ok", {"score": 1})
    assert evaluate.context.attachments == {}


@pytest.mark.parametrize(
    "script",
    ["cat held", "cat held >&2; exit 1", "cat held >&2; exit 75", 'echo "{\\"score\\": \\"$(cat held)\\"}"'],
)
def test_a_failure_on_sealed_cases_quotes_nothing_of_the_program(bound, script):
    evaluate = bound(
        script, sealed="held", write={"held": "answer"}, isolation="bubblewrap", tables=CONFIRMED
    )
    try:
        said = evaluate("sealed").reason
    except Fault as fault:
        said = str(fault)
    assert "answer" not in said


def test_sealed_files_may_not_be_under_a_mount(bound, folder):
    with pytest.raises(BadInput, match="which every program sees"):
        bound(
            SCORE, sealed="a", write={"a": "x"}, mounts=str(folder), isolation="bubblewrap", tables=CONFIRMED
        )


def test_files_can_be_given_at_call_time_and_read_back_afterwards(bound):
    evaluate = bound("cat a b >c", files="pinned", write={"pinned": "1"})
    context = evaluate.fresh_context()
    files = {"a": evaluate.evaluator.pinned(context)["pinned"]}
    call = replace(
        evaluate.evaluator.invocation(evaluate.request(), context), files=files, written={"b": File(b"2")}
    )
    with evaluate.evaluator.run_and_keep_workspace(call, context) as (result, workspace):
        assert result.failure is None
        assert workspace.read_back().files == {"a": File(b"1"), "b": File(b"2"), "c": File(b"12")}
    assert not workspace.root.exists()
