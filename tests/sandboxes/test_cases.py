import json
import random
from dataclasses import replace

import pytest

from trialfleet_core.digests import encode
from trialfleet_core.protocol.cases import MAX_CASES, Case, clipped
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_workers.evaluators.function_call import plain
from trialfleet_workers.evaluators.values import flattened


def measured(reply, names=("score",)):
    return Outcome.measured(flattened(reply), names, reply.get("notes"))


def test_a_program_returns_cases_beside_its_metrics_with_secrets_masked(bound, monkeypatch):
    monkeypatch.setenv("MADE_UP_TOKEN", "canary-0123456789")
    cases = {
        "a.b": {"score": 1, "notes": "canary-0123456789 worked"},
        "c": {"score": False},
        "d": {"score": None},
    }
    outcome = bound(
        ["echo", json.dumps({"score": 0.5, "cases": cases}, indent=0).replace("\n", " ")],
        env=["MADE_UP_TOKEN"],
    )()
    assert outcome.case_scores == {"a.b": 1.0, "c": 0.0}
    assert outcome.cases["d"] == Case(None)
    assert outcome.cases["a.b"].notes.endswith(" worked") and b"canary" not in encode(outcome.to_json())
    assert set(outcome.other_values) == {"wall_seconds"}
    assert Outcome.from_json(json.loads(encode(outcome.to_json()))) == outcome


def test_a_function_may_give_bare_scores_and_numbers_as_ids():
    assert measured(plain({"score": 1, "cases": {7: 0.25, 8: True}}, ["score"])).case_scores == {
        "7": 0.25,
        "8": 1,
    }


@pytest.mark.parametrize("value", [120, "search", {"kind": "easy"}, {}, [1, 2]])
def test_another_value_named_cases_is_no_table_of_cases(value):
    outcome = measured({"score": 1, "cases": value})
    assert (outcome.status, outcome.cases) == ("ok", {})
    assert "cases" not in outcome.to_json()


def test_a_metric_may_still_be_nested_under_cases():
    assert measured({"cases": {"passed": 3}}, ["cases.passed"]).metrics == {"cases.passed": 3}


def test_too_many_cases_are_refused_with_the_limit():
    outcome = measured({"score": 1, "cases": dict.fromkeys(range(MAX_CASES + 1), 1)})
    assert outcome.status == "failed" and f"{MAX_CASES:,}" in outcome.reason


def test_long_ids_that_differ_in_the_middle_stay_apart():
    cases = {f"{'a' * 500}{middle}{'z' * 500}": middle for middle in range(3)}
    assert sorted(measured({"score": 1, "cases": cases}).case_scores.values()) == [0, 1, 2]


def test_a_long_note_is_kept_whole():
    assert measured({"score": 1, "notes": (notes := "line\n" * 3600)}).notes == notes


def test_shortened_text_fits_keeps_both_ends_and_counts_what_is_missing():
    rng = random.Random(1)
    for _ in range(300):
        text, limit = "<" + "x" * rng.randrange(5000) + ">", rng.randrange(60, 3000)
        short = clipped(text, limit)
        assert len(short) <= limit and (short[0], short[-1]) == ("<", ">")
        missing = len(text) - 2 - short.count("x")
        assert short == text if len(text) <= limit else f" {missing:,} characters left out" in short


@pytest.mark.parametrize(
    ("cases", "status", "starts"),
    [({"a": 0}, "pruned", 1), ({"a": 1}, "ok", 2), ({"a": 0, "b": 1}, "ok", 1), ({"b": 0}, "ok", 2)],
    ids=["worse", "as good", "it ignores only", "it lacks the case"],
)
def test_the_full_evaluation_follows_a_first_stage_only_if_it_is_needed(
    bound, tmp_path, cases, status, starts
):
    evaluate = bound(f"cat >> {tmp_path}/starts; echo '{json.dumps({'score': 1, 'cases': cases})}'")
    request = replace(evaluate.request(), first_stage={"cases": {"a": 1}})
    assert evaluate.evaluator.evaluate(request, evaluate.fresh_context()).status == status
    given = [json.loads(line).get("only") for line in (tmp_path / "starts").read_text().splitlines()]
    assert given == [["a"], None][:starts]


@pytest.mark.parametrize("correct", [True, False])
def test_shinkaevolves_results_are_read(bound, correct):
    metrics = {"combined_score": 2, "public": {"n": 26}, "private": {"key": 7}, "text_feedback": "Spread out"}
    files = {"m": json.dumps(metrics, indent=4), "c": json.dumps({"correct": correct, "error": "overlap"})}
    outcome = bound(
        "mkdir results; cp m results/metrics.json; cp c results/correct.json",
        tables={"metrics": {"combined_score": "max"}},
        write=files,
        files=[*files],
        metrics_file="results/metrics.json",
    )()
    if correct:
        assert (outcome.metrics, outcome.notes) == ({"combined_score": 2}, "Spread out\nn: 26")
    else:
        assert (outcome.status, outcome.metrics) == ("failed", {}) and outcome.reason.endswith(": overlap")
