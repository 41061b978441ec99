"""Evidence that was inherited from before a metric was added, and so lacks it."""

import random

import numpy as np
import pytest

from support.search import SCORE, allocate, forecast, grid, observe
from trialfleet_core.study.spec import Metric
from trialfleet_workers.allocators.batch import _MAX_OBSERVED, Ranker, _best_observed
from trialfleet_workers.allocators.improvement import ExpectedImprovement
from trialfleet_workers.allocators.shortlist import shortlist
from trialfleet_workers.forecasters.command import CommandForecaster
from trialfleet_workers.forecasters.evidence import metric_table
from trialfleet_workers.forecasters.gp import GaussianProcess
from trialfleet_workers.forecasters.llm import LanguageModel
from trialfleet_workers.forecasters.llm.fitting import fit_evidence
from trialfleet_workers.forecasters.llm.prompts import evidence_rows
from trialfleet_workers.forecasters.random import Random
from trialfleet_workers.plugins.interfaces import AllocateRequest

PLANE = grid({"x": list(range(20)), "y": list(range(20))})
COST, LIMITED = Metric(name="cost", goal="min"), Metric(name="cost", goal="min", at_most=12)
ADDED = {
    "second": (*SCORE, COST),
    "first": (COST, *SCORE),
    "limited": (*SCORE, LIMITED),
    "far limit": (*SCORE, Metric(name="cost", goal="max", at_least=1e6)),
}


def before(x, y):
    return {"score": -((x - 13) ** 2) - (y - 5) ** 2}


def after(x, y):
    return {**before(x, y), "cost": y}


def inherited(old, new):
    """The eligible options, and `old` observations without the cost followed by `new` with it."""
    sample = PLANE.sample(old + new, 1)
    options = PLANE.listed.take(PLANE.listed.rows_without([one.id for one in sample]))
    return options, observe(sample[:old], before) + observe(sample[old:], after)


@pytest.mark.parametrize("plugin", [GaussianProcess, Random, LanguageModel, ExpectedImprovement])
def test_built_in_plugins_are_shown_such_evidence(plugin):
    assert plugin.takes_unknown_metrics


def test_a_program_is_shown_such_evidence_only_if_the_study_says_so():
    assert not CommandForecaster(command=["guess"]).takes_unknown_metrics
    assert CommandForecaster(command=["guess"], unknown_metrics=True).takes_unknown_metrics


@pytest.mark.parametrize("forecaster", [GaussianProcess(), Random()], ids=["gp", "random"])
def test_each_metric_is_forecast_from_the_observations_that_have_it(forecaster):
    options, evidence = inherited(25, 8)
    both = forecast(options, evidence, (COST, *SCORE), forecaster)
    cost = forecast(options, evidence[25:], (COST,), forecaster)
    score = forecast(options, evidence, SCORE, forecaster)
    assert np.array_equal(both.quantiles, np.hstack([cost.quantiles, score.quantiles]))
    assert np.array_equal(both.success, score.success)


@pytest.mark.parametrize("new", [0, 1])
@pytest.mark.parametrize("metrics", ADDED.values(), ids=ADDED)
def test_the_old_metric_still_guides_the_picks(metrics, new):
    options, evidence = inherited(30, new)
    expected = forecast(options, evidence, metrics)
    picks = allocate(options, expected, evidence, metrics, batch=3)
    good = np.quantile([before(**one.params)["score"] for one in options], 0.85)
    assert all(before(**one.params)["score"] >= good for one in picks)
    rows = shortlist(AllocateRequest(options, expected, evidence, metrics, 3, 1), 20)
    assert {one.id for one in picks} <= {one.id for one in options.take(rows)}


def test_an_outcome_that_is_not_known_to_meet_a_limit_is_not_the_one_to_beat():
    options, evidence = inherited(30, 0)

    def front(metrics):
        request = AllocateRequest(options, forecast(options, evidence, metrics), evidence, metrics, 1, 1)
        return Ranker(request, np.arange(len(options)))._incumbents.front

    assert len(front((*SCORE, LIMITED))) == 0
    assert len(front((*SCORE, COST))) == 1


@pytest.mark.parametrize("metrics", ADDED.values(), ids=ADDED)
def test_long_evidence_is_cut_in_the_order_of_standing(metrics):
    options, evidence = inherited(100, 100)
    random.Random(1).shuffle(evidence)
    request = AllocateRequest(options, None, evidence, metrics, 1, 1)
    ranked = sorted(evidence, key=lambda one: one.outcome.standing(metrics))
    kept = _best_observed(request, metric_table(evidence, metrics))
    assert kept == [one.option for one in ranked[-_MAX_OBSERVED:]]


def test_a_model_is_shown_the_metrics_that_are_known():
    _, evidence = inherited(20, 20)
    rows = evidence_rows(fit_evidence(evidence, (COST, *SCORE), 2000, 1))
    assert len(rows) < len(evidence)
    assert {tuple(row["metrics"]) for row in rows} == {("score",), ("score", "cost")}
