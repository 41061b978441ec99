"""Steps that programs report while they run, and stopping a program that is pruned."""

import json
import sys
import threading
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.study.prune import Prune
from trialfleet_workers.evaluators.step_reader import StepReader
from trialfleet_workers.evaluators.values import Reduction
from trialfleet_workers.sandboxes.interface import Cause, Launch
from trialfleet_workers.sandboxes.output import Mask, Output
from trialfleet_workers.sandboxes.process import Process
from trialfleet_workers.sandboxes.workspace import workspace_in

KINDS = ["process", "bubblewrap", "podman"]
PRUNE = Prune(grace=2)
EPOCHS = Prune(grace=2, pattern=r"epoch (?P<step>\d+) lr (?P<lr>\S+) score: (?P<value>\S+)")

# Perl buffers its output as C does. It saves slowly, so its shell script has long been dead by then.
NEVER_FLUSHES = """
$SIG{TERM} = sub { select(undef, undef, undef, 0.2); print STDERR "saved\\n"; exit 1 };
print "{\\"step\\": $_, \\"score\\": 0.$_}\\n" for 1..2;
sleep 300;
"""
GENERATOR = """
def train(params):
    try:
        for epoch in range(1, 5):
            print("epoch", epoch)
            yield {"score": [1, 5, 3, 2][epoch - 1], "val": {"loss": epoch}}
    finally:
        print("saved")
"""


def pruned_at(step, evaluate, **fields):
    """Evaluate as if the coordinator pruned it as soon as it saw `step`."""
    context = evaluate.fresh_context(**{"prune": PRUNE, **fields})
    report = context.report_step

    def report_and_prune(number, values):
        report(number, values)
        if number == step:
            context.pruned.set()

    context.report_step = report_and_prune
    return evaluate.evaluator.evaluate(evaluate.request(), context)


def printing(*lines):
    return ["printf", "%s\n", *(line if isinstance(line, str) else json.dumps(line) for line in lines)]


@pytest.mark.parametrize("isolation", KINDS)
def test_a_script_that_never_flushes_is_pruned_live_and_can_save(bound, isolation):
    files = {"train.pl": NEVER_FLUSHES, "run.sh": "perl train.pl; echo went on >&2"}
    evaluate = bound(["sh", "run.sh"], files=list(files), write=files, isolation=isolation, timeout=100)
    assert pruned_at(2, evaluate) == Outcome("pruned")
    assert evaluate.context.step_log.steps == [{"step": 1, "score": 0.1}, {"step": 2, "score": 0.2}]
    assert evaluate.context.attachments["stderr"] == b"saved\n"


def test_python_does_not_buffer_its_steps_even_in_a_study_that_does_not_prune(bound, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    script = """import time; print('{"step": 1, "score": 1}'); time.sleep(300)"""
    evaluate = bound([sys.executable, "-S", "-c", script], timeout=100)
    assert pruned_at(1, evaluate, prune=None) == Outcome("pruned")
    assert evaluate.context.observed["seconds"] < 100


def test_an_evaluation_that_is_pruned_before_its_sandbox_has_started_is_no_fault(bound):
    evaluate = bound("sleep 300", isolation="bubblewrap")
    (context := evaluate.fresh_context()).pruned.set()
    assert evaluate.evaluator.evaluate(evaluate.request(), context) == Outcome("pruned")


def terminated(script, tmp_path, grace_seconds):
    """Run a shell script, and ask it to end once it has printed a line."""
    terminate = threading.Event()
    stdout = Output(on_lines=lambda _: terminate.set())
    with workspace_in(tmp_path) as workspace:
        how = {"stdout": stdout, "terminate": terminate, "grace_seconds": grace_seconds}
        return Process().run(Launch(["sh", "-c", script], workspace, **how)), stdout.text()


def test_a_program_that_ignores_sigterm_is_killed_after_its_grace(tmp_path, sleepers):
    ending, _ = terminated(f"trap '' TERM; echo ready; {sleepers.command}", tmp_path, 0.1)
    assert ending.cause is Cause.TERMINATED
    assert not sleepers.alive()


def test_a_programs_children_live_on_while_it_saves(tmp_path, sleepers):
    save = "sleep 0.1; grep -c State:.S /proc/$child/status; exit"
    _, printed = terminated(
        f"{sleepers.command} & child=$!; trap '{save}' TERM; echo ready; wait", tmp_path, 100
    )
    assert printed == "ready\n1\n"
    assert not sleepers.alive()


def test_a_request_that_comes_too_late_does_not_reach_the_next_program(tmp_path):
    for _ in range(20):
        terminated("echo done", tmp_path, 100)
        assert terminated("exit 3", tmp_path, 100)[0].cause in (Cause.EXIT, Cause.TERMINATED)
    with workspace_in(tmp_path) as workspace:
        assert Process().run(Launch(["sleep", "0.1"], workspace)).cause is Cause.EXIT


@pytest.mark.parametrize("isolation", KINDS)
def test_a_pruned_generator_makes_no_further_step_and_runs_its_finally(bound, isolation):
    evaluate = bound(function="f:train", write={"f.py": GENERATOR}, isolation=isolation)
    assert pruned_at(2, evaluate) == Outcome("pruned")
    assert evaluate.context.attachments["stderr"] == b"epoch 1\nepoch 2\nsaved\n"
    assert evaluate.context.step_log.steps[-1] == {"step": 2, "score": 5, "val.loss": 2}


def test_a_generators_result_is_its_last_yield_or_what_it_returns_or_its_best(bound):
    evaluate = bound(function="f:train", write={"f.py": GENERATOR})
    assert evaluate(prune=PRUNE).metrics == {"score": 2}
    assert evaluate.context.observed["seconds"] < 30
    assert evaluate(reduce={"score": "max"}).metrics == {"score": 5}
    evaluate = bound(function="g:train", write={"g.py": "def train(x):\n yield 1\n yield [2]\n return 7"})
    assert evaluate().metrics == {"score": 7}
    assert evaluate.context.step_log.steps == [{"step": 1, "score": 1}, {"step": 2, "score": 2}]


def test_the_prune_pattern_gives_steps_and_the_result_from_either_stream_despite_colours(bound):
    evaluate = bound(
        r"""printf 'epoch 1 lr 0.1 score: \033[1m3\033[0m\nepoch 2 lr 0.1 score: nan\r' >&2
        printf 'epoch 3 lr 0.01 score: 2\n' >&2; echo finished"""
    )
    assert evaluate(prune=EPOCHS).metrics == {"score": 2}
    steps = [(one["step"], one["lr"], one["score"]) for one in evaluate.context.step_log.steps]
    assert steps == [(1, 0.1, 3), (2, 0.1, None), (3, 0.01, 2)]
    assert evaluate(prune=EPOCHS, reduce={"score": "max"}).metrics == {"score": 3}


def test_the_last_line_is_the_result_unless_the_metric_has_a_reduce(bound):
    steps = [{"step": 1, "score": 4}, {"step": 2, "score": 1}, {"step": 3, "score": 2}]
    evaluate = bound(printing(*steps, {"score": 3}))
    assert evaluate().metrics == {"score": 3}
    assert [evaluate(reduce={"score": how}).metrics["score"] for how in ("last", "min", "max")] == [3, 1, 4]
    evaluate = bound(printing(*steps, "diverged"))
    assert 'give it reduce = "last"' in evaluate().reason
    assert evaluate(reduce={"score": "last"}).metrics == {"score": 2}


def test_a_crash_after_good_steps_is_a_failure(bound):
    outcome = bound("""echo '{"step": 1, "score": 1}'; exit 1""")(reduce={"score": "max"})
    assert (outcome.status, outcome.metrics) == ("failed", {})


def test_reduce_applies_to_the_matches_of_a_pattern(bound):
    evaluate = bound("echo s=2 s=1; echo s=nan; echo s=3; echo s=0 >&2", patterns={"score": r"s=(\S+)"})
    assert [evaluate(reduce={"score": how}).metrics["score"] for how in ("last", "min", "max")] == [3, 1, 3]


@given(st.lists(st.floats() | st.integers() | st.sampled_from([None, "text", True]), min_size=1))
def test_min_is_the_lowest_finite_number_wherever_the_others_stand(values):
    reduction = Reduction({"a": "min"})
    for value in values:
        reduction.add({"a": value})
    finite = [one for one in values if type(one) in (int, float) and abs(one) < float("inf")]
    if finite:
        assert reduction.values == {"a": min(finite)}
    else:
        assert Outcome.measured(reduction.values, ["a"]).status == "failed"


def test_lines_that_only_resemble_steps_are_ignored_and_secrets_in_names_are_masked(bound, monkeypatch):
    monkeypatch.setenv("TOKEN", "canary-value")
    odd = ['{"step": "one", "score": 9}', '{"step": 1, ', '["step"]', 'said {"step": 1, "score": 9}']
    evaluate = bound(printing(*odd, {"step": 2, "score": 1, "canary-value": 5}), env=["TOKEN"])
    evaluate()
    assert evaluate.context.step_log.steps == [{"step": 2, "score": 1, "************": 5}]


def test_memory_does_not_grow_with_the_number_of_steps(bound):
    evaluate = bound("true")
    context = evaluate.fresh_context(reduce={"score": "min"})
    reader = StepReader(evaluate.request(), context, {}, Mask())

    def read(steps):
        for step in steps:
            reader.read("stdout", b'{"step": %d, "score": %d}' % (step, abs(step - 12_345)))

    read(range(10_000))
    tracemalloc.start()
    read(range(10_000, 20_000))
    grown = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert grown < 300_000
    assert reader.steps.values == {"score": 0}
