"""The async search of a repository, through the real protocol in virtual time."""

import json
import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.playing import planned
from support.repos import evolving
from support.virtual_evolution import VirtualEvolution
from trialfleet_core.designs.evolve.lineage import ancestry, tips
from trialfleet_core.designs.interface import Searched
from trialfleet_core.designs.registry import design_of
from trialfleet_core.errors import BadInput
from trialfleet_workers.proposers.merging import merge_lines

KNOBS = "abcdef"


def knobs(text):
    return {name: int(value) for name, value in (line.split("=") for line in text.split())}


def written(values):
    return "".join(f"{name}={value}\n" for name, value in values.items())


def nudge(text, told, seed):
    draw, values = random.Random(seed), knobs(text)
    name, step = draw.choice(list(values)), draw.choice([-2, -1, 1, 2])
    return f"{name} {step:+}", written(values | {name: values[name] + step})


def total(text, seed):
    values = knobs(text)
    cases = {name: {"score": value} for name, value in values.items()}
    return {
        "score": sum(values.values()),
        "spread": max(values.values()) - min(values.values()),
        "cases": cases,
    }


@pytest.fixture
def search(desk):
    tables = evolving(
        desk, "", files={"knobs.txt": written(dict.fromkeys(KNOBS, 0))}, design={"kind": "async"}
    )

    def make(mutate=nudge, score=total, slots=1, timing=0, evolve=(), seed=1, metrics=(), **design):
        own = {
            "design": tables["design"] | {"evaluations": 30, "retests": 0, "controls": 0} | design,
            "evolve": tables["evolve"] | dict(evolve),
            "metrics": {"score": "max", **dict(metrics)},
        }
        study = planned(desk.folder, **tables | own, seed=seed, forecaster=None)
        return VirtualEvolution(study, mutate, score, slots, timing)

    return make


def noisy(text, seed):
    return total(text, seed) | {"score": sum(knobs(text).values()) + random.Random(seed).gauss(0, 0.4)}


POPULATIONS = [{}, {"parents": "pareto"}, {"parents": "archive", "features": ["spread"], "cells": 4}]


@pytest.mark.parametrize("evolve", POPULATIONS)
def test_restarts_lose_nothing_and_a_reader_reaches_the_same_conclusion(search, evolve):
    dice = random.Random(1)
    run = search(nudge, noisy, 4, evolve=evolve, metrics={"spread": {}}, retests=6, controls=8, sample=4)
    run.run(lambda one: dice.random() < 0.04 and one.restart())
    assert len(run.candidates) == 30 and all(one.decision for one in run.candidates)
    assert max(Counter(task.key for task in run.played.tasks).values()) == 1
    assert run.findings["verdict"]["comparisons"][0]["n"] > 0
    read = design_of(run.plan).conclude(run.read_picks, Searched([], facts={"stopped_by": "evaluations"}))
    assert json.loads(json.dumps(read)) | {"results": []} == run.findings
    assert run.findings["best"]["versus_baseline"]["better"]


def test_with_one_slot_the_result_depends_on_the_seed_alone(search):
    runs = [search(nudge, noisy, timing=n, retests=3, controls=6, sample=3).run() for n in range(2)]
    assert runs[0].findings["result_digest"] == runs[1].findings["result_digest"]


def test_a_free_slot_starts_a_proposal_at_once(search):
    busy = []
    run = search(slots=4).run(
        lambda one: (
            one.protocol.idle and len(one.played.of("propose")) < 30 and busy.append(len(one._running))
        )
    )
    assert set(busy[busy.index(4) :]) == {4} and len(run.played.of("propose")) == 30


def test_a_proposer_with_one_idea_does_not_use_up_the_candidates_while_that_is_measured(search):
    run = search(step_a, slots=3, evaluations=20)
    run.evaluation_seconds = 1000, 1000
    assert run.run().findings["best"]["metrics"]["score"] >= 3


def test_siblings_that_give_one_tree_have_it_measured_once(search):
    run = search(step_a, slots=3, evaluations=3)
    run.evaluation_seconds = 1000, 1000
    whys = [one.why for one in run.run().candidates if not one.key]
    assert whys == ["this tree has been tried already"] * 2
    assert len({one.option.id for one in run.candidates}) == 1


def gain_then_lose(text, told, seed):
    """A few gains, and then so many losses that the incumbent is measured again."""
    values = knobs(text)
    return "step", written(values | ({"a": values["a"] + 1} if values["a"] < 2 else {"b": -1 - seed}))


def test_only_the_confirmation_has_sealed_files_and_no_proposal_follows_it(desk):
    files = {"knobs.txt": written(dict.fromkeys(KNOBS, 0)), "holdout/bonus.txt": "100"}
    design = {"kind": "async", "evaluations": 30, "retests": 2, "controls": 0}
    tables = evolving(desk, "", files=files, evaluator={"sealed": ["holdout/**"]}, design=design)
    study = planned(desk.folder, **tables, forecaster=None)
    tasks = VirtualEvolution(study, gain_then_lose, total, slots=3).run().played.tasks
    first = next(n for n, task in enumerate(tasks) if task.job.plugin.sealed)
    assert {task.phase for task in tasks[:first]} >= {"propose", "evaluate", "retest"}
    assert {task.phase for task in tasks[first:]} == {"confirm"}


def test_gains_that_were_made_side_by_side_are_merged_without_a_proposer(search):
    moves = iter("ab")

    def once_each(text, told, seed):
        name = next(moves, None)
        return f"raise {name}", written(knobs(text) | {name: 1}) if name else text

    run = search(once_each, slots=2, evaluations=8).run()
    [best] = tips(run.read_picks, run.plan.metrics)
    assert best.outcome.metrics["score"] == 2 and best.name not in run.told
    assert {one.hypothesis for one in ancestry(best, run.read_picks)[:2]} == {"raise a", "raise b"}


def test_a_conflict_goes_to_the_proposer_with_the_second_parents_diff(search):
    values = iter([1, 2])
    run = search(
        lambda text, *_: ("set a", written(knobs(text) | {"a": next(values, 0)})), slots=2, evaluations=8
    )
    [second] = [told["second_parent"] for told in run.run().told.values() if "second_parent" in told]
    assert second["conflicts"] == ["knobs.txt"] and "-a=0\n+a=1\n" in second["diff"]


lines = st.lists(st.integers(0, 2), min_size=6, max_size=6)


@given(lines, lines)
def test_lines_merge_unless_both_parents_gave_one_different_values(ours, theirs):
    base, left, right = (
        written(dict(zip(KNOBS, one, strict=True))).encode() for one in ([0] * 6, ours, theirs)
    )
    pairs = list(zip(ours, theirs, strict=True))
    both = written({name: a or b for name, (a, b) in zip(KNOBS, pairs, strict=True)}).encode()
    assert merge_lines(base, left, right) == (None if any(a and b and a != b for a, b in pairs) else both)


def test_insertions_at_one_place_and_a_missing_line_end_are_conflicts():
    assert merge_lines(b"a\nb\n", b"x\na\nb\n", b"a\nb\ny\n") == b"x\na\nb\ny\n"
    assert merge_lines(b"a\nb\n", b"a\nx\nb\n", b"a\ny\nb\n") is None
    assert merge_lines(b"a\nb\n", b"a\nc", b"a\nb\nd\n") is None


def valley(text, seed):
    """`a` must pass through worse values to reach a better one."""
    a = knobs(text)["a"]
    return {"score": 10 if a == 4 else -abs(a), "spread": a, "cases": {"far": {"score": a}}}


def step_a(text, told, seed):
    return "step", written(knobs(text) | {"a": min(knobs(text)["a"] + 1, 4)})


@pytest.mark.parametrize(("evolve", "best"), [*zip(POPULATIONS, [0, 10, 10], strict=True)])
def test_only_a_population_crosses_a_valley(search, evolve, best):
    run = search(step_a, valley, evolve=evolve, metrics={"spread": {}}, stop_at=10, evaluations=40).run()
    assert run.findings["best"]["metrics"]["score"] == best
    assert run.findings["stopped_by"] == ("stop_at" if best else "evaluations")


def test_a_pareto_population_keeps_what_is_best_on_some_case(search):
    def two_nudges(text, told, seed):
        return nudge(nudge(text, told, seed)[1], told, seed + 1)

    run = search(two_nudges, evolve={"parents": "pareto"}, evaluations=40).run()
    top = dict.fromkeys(KNOBS, 0)
    for one in (one for one in run.candidates if one.outcome):
        scores = one.outcome.case_scores
        assert one.decision == "keep" or not any(scores[name] > top[name] for name in KNOBS)
        top = {name: max(top[name], scores[name]) for name in KNOBS}
    assert any(one.decision == "keep" and not one.best_number for one in run.candidates)


def test_concurrent_proposers_are_told_of_each_other_and_get_different_work(search):
    told = list(search(slots=3).run().told.values())
    assert [len(one["siblings"]) for one in told[:3]] == [0, 1, 2]
    assert max(len(one["siblings"]) for one in told) == 2
    assert len({tuple(one["focus"]) for one in told[:3]}) == 3
    assert told[2]["siblings"][0] == {"hypothesis": None, "parent": None, "focus": told[0]["focus"]}
    assert any(sibling["hypothesis"] for one in told for sibling in one["siblings"])
    assert len({json.dumps(one["examples"]) for one in told[-3:]}) == 3


def test_a_comparison_has_one_parent_and_differs_only_in_feedback(search):
    run = search(slots=3, controls=4, sample=5).run()
    members = [one for one in run.candidates if one.comparison == 1]
    assert sorted(one.arm for one in members) == ["memory"] * 3 + ["neutral", "placebo"]
    assert len({one.parent for one in members}) == 1
    seeds = {task.key[:12]: task.args["seed"] for task in run.played.of("propose")}
    for control in (one for one in members if one.arm != "memory"):
        [twin] = [one for one in members if one.arm == "memory" and seeds[one.name] == seeds[control.name]]
        true, shown = run.told[twin.name], run.told[control.name]
        assert shown["best"] == true["best"] and shown["history"] != true["history"]
        if control.arm == "neutral":
            assert not any(shown.get(key) for key in ("history", "examples", "focus", "cases"))
        else:
            assert [one["diff"] for one in shown["history"]] == [one["diff"] for one in true["history"]]


def test_a_proposer_that_ignores_feedback_is_not_found_to_learn(search):
    verdict = search(slots=4, evaluations=90, controls=30).run().findings["verdict"]
    assert verdict["result"] == "inconclusive" and all(row["n"] >= 10 for row in verdict["comparisons"])


def test_a_proposer_that_learns_from_feedback_is_found_to(search):
    def raise_the_worst(text, told, seed):
        draw, values, cases = random.Random(seed), knobs(text), told.get("cases")
        name = min(cases, key=lambda one: cases[one]["score"]) if cases else draw.choice(KNOBS)
        return name, written(values | {name: values[name] + draw.randint(1000, 2000)})

    def diminishing(text, seed):
        return total(text, seed) | {"score": -sum(2 ** (-value / 500) for value in knobs(text).values())}

    run = search(raise_the_worst, diminishing, evaluations=100, controls=40).run()
    assert run.findings["verdict"]["result"] == "helps"


def test_finishing_measures_and_retests_what_has_been_paid_for(search):
    def finish(run):
        if len(run.played.of("propose")) == 3:
            run.config = run.config.model_copy(update={"finish": True})

    def raise_a(text, told, seed):
        return "raise a", written(knobs(text) | {"a": seed})

    run = search(raise_a, slots=3, retests=3).run(finish)
    assert run.findings["stopped_by"] == "finish" and len(run.candidates) == 3
    assert run.findings["best"]["metrics"]["score"] == max(
        one.outcome.metrics["score"] for one in run.candidates
    )
    assert tips(run.read_picks, run.plan.metrics)[0].retest.n == 3


def test_patience_counts_candidates_without_a_new_best(search):
    run = search(score=lambda *_: {"score": 0}, patience=7).run()
    assert run.findings["stopped_by"] == "patience" and len(run.candidates) == 7


ROUNDS = {"kind": "rounds"}


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"evolve": {"parents": "pareto"}, "design": ROUNDS}, 'parents = "pareto", which needs .* "async"'),
        (
            {"memory": {"runs": ["a"]}, "design": ROUNDS},
            r'\[memory\] with \[evolve\], which needs .* "async"',
        ),
        ({"evolve": {"parents": "archive"}}, "needs features"),
        ({"evolve": {"parents": "archive", "features": ["lines"]}}, "add lines = {} there"),
        ({"evolve": POPULATIONS[2], "design": {"first_stage": 2}}, "would stop the worse trees"),
        ({"design": {"plateau": 2}}, "set patience"),
        ({"memory": {"file": "old.csv"}}, 'can only have "runs"'),
        ({"prune": {"grace": 1}}, "first_stage stops candidates early"),
    ],
)
def test_keys_that_cannot_apply_are_refused(tables, message):
    evolve, design = (
        {"editable": "a", **tables.get("evolve", {})},
        {"kind": "async", **tables.get("design", {})},
    )
    with pytest.raises(BadInput, match=message):
        planned(**tables | {"evolve": evolve, "design": design}, options=None, proposer={"kind": "llm"})
