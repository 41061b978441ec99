from dataclasses import replace

import numpy as np
import pytest

from support.search import SCORE, forecast, grid, observe
from trialfleet_core.protocol.forecasts import Forecast
from trialfleet_core.study.spec import Metric
from trialfleet_workers.allocators.improvement import ExpectedImprovement
from trialfleet_workers.allocators.shortlist import shortlist
from trialfleet_workers.plugins.interfaces import AllocateRequest

CUBE = grid({name: list(range(9)) for name in "xyz"})
TWO = (*SCORE, Metric(name="cost", goal="min"))
LIMITED = (*SCORE, Metric(name="cost", goal="min", at_most=6))


def measure(x, y, z):
    return None if z == 8 else {"score": x + y - abs(z - 4), "cost": x + y + z % 2}


def request(metrics=SCORE, seen=20, pending=7, batch=1, seed=1, measure=measure):
    sample = CUBE.sample(seen + pending, seed)
    evidence = observe(sample[:seen], measure)
    options = CUBE.listed.take(CUBE.listed.rows_without([one.id for one in sample]))
    expected = forecast(options, evidence, metrics)
    return AllocateRequest(options, expected, evidence, metrics, batch, seed, sample[seen:])


def only(whole, rows):
    return replace(whole, options=whole.options.take(rows), forecast=whole.forecast.take(rows))


def picks(asked, **settings):
    return [one.id for one in asked.options.take(ExpectedImprovement(**settings).allocate(asked, None))]


@pytest.mark.parametrize("metrics", [SCORE, TWO, LIMITED], ids=["one", "two", "limited"])
@pytest.mark.parametrize(("pending", "batch"), [(0, 1), (7, 1), (63, 3), (7, 30)])
def test_it_holds_the_batch_that_the_whole_forecast_gives(metrics, pending, batch):
    whole = request(metrics, pending=pending, batch=batch)
    rows = shortlist(whole, batch + 4)
    assert rows == sorted(set(rows)) and len(rows) == batch + 4
    assert set(picks(whole)) <= {one.id for one in whole.options.take(rows)}


@pytest.mark.parametrize("settings", [{}, {"risk": 0}, {"risk": 3, "diversity": 0}])
@pytest.mark.parametrize("seed", range(3))
def test_with_one_metric_the_allocator_picks_from_it_what_it_would_from_everything(seed, settings):
    whole = request(seed=seed, batch=3)
    assert picks(only(whole, shortlist(whole, 24)), **settings) == picks(whole, **settings)


@pytest.mark.parametrize("measure", [measure, lambda **_: None, lambda **_: 1], ids=["some", "fail", "equal"])
@pytest.mark.parametrize("seen", [0, 1, 20])
def test_it_depends_on_the_seed_and_not_on_row_order(seen, measure):
    def kept(asked):
        return set(asked.options.ids[shortlist(asked, 20)].tolist())

    whole = request(seen=seen, measure=measure)
    backwards = only(whole, range(len(whole.options))[::-1])
    assert kept(whole) == kept(backwards) != kept(replace(whole, seed=2))


def test_without_evidence_a_pick_from_it_is_uniform():
    options = CUBE.listed.take(range(100))
    whole = AllocateRequest(options, forecast(options, []), [], SCORE, 1, 0, list(CUBE.listed.take([200])))
    asked = [replace(whole, seed=seed) for seed in range(2000)]
    _, counts = np.unique([picks(only(one, shortlist(one, 8))) for one in asked], return_counts=True)
    assert len(counts) == 100
    assert ((counts - 20) ** 2 / 20).sum() < 150  # chi-squared with 99 degrees of freedom, at 0.001


def test_it_keeps_the_one_option_that_is_likely_to_succeed():
    whole = request()
    worst = int(whole.forecast.quantiles[:, 0, 1].argmin())
    success = (np.arange(len(whole.options)) == worst).astype(float)
    assert worst in shortlist(replace(whole, forecast=Forecast(success, whole.forecast.quantiles)), 4)


def test_its_size_is_between_the_batch_and_every_option():
    whole = only(request(batch=9), range(12))
    assert [len(shortlist(whole, size)) for size in (1, 9, 11, 12, 99)] == [9, 9, 11, 12, 12]
