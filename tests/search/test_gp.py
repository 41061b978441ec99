import math
import subprocess
import sys
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from scipy.optimize import approx_fprime

from support.plugins import pinning_for
from support.search import allocate, forecast, grid, observe
from trialfleet_core.protocol.forecasts import Forecast
from trialfleet_core.space.options import Option
from trialfleet_core.study.spec import Metric
from trialfleet_workers.forecasters.gp import GaussianProcess, ensemble, model
from trialfleet_workers.forecasters.gp.features import features_of
from trialfleet_workers.forecasters.gp.regression import NegativeLogPosterior
from trialfleet_workers.forecasters.random import Random

PLANE = grid({"x": list(range(12)), "y": list(range(12)), "mode": ["a", "b", "c"]})


def bowl(x, y, mode):
    return -((x - 7) ** 2) - (y - 4) ** 2 + 15 * (mode == "b")


def medians(options, expected, name):
    """The mean p50 at each value of one parameter."""
    values = np.array([one.params[name] for one in options], dtype=object)
    return {value: expected.quantiles[values == value, 0, 1].mean() for value in set(values)}


def agreement(options, expected, measure):
    return np.corrcoef(expected.quantiles[:, 0, 1], [measure(**one.params) for one in options])[0, 1]


@pytest.mark.parametrize("goal", ["max", "min"])
def test_it_learns_numbers_and_categories_in_the_metrics_own_units(goal):
    evidence = observe(PLANE.sample(40, 1), bowl)
    expected = forecast(PLANE.listed, evidence, [Metric(name="score", goal=goal)])
    truth = np.array([bowl(**one.params) for one in PLANE.listed])
    assert np.abs(expected.quantiles[:, 0, 1] - truth).mean() < 0.25 * truth.std()


def test_about_four_noisy_outcomes_in_five_fall_between_p10_and_p90():
    rng, inside = np.random.default_rng(0), []
    for seed in range(8):
        evidence = observe(PLANE.sample(40, seed), lambda **params: bowl(**params) + rng.normal(0, 6))
        low, _, high = forecast(PLANE.listed, evidence).quantiles[:, 0].T
        fresh = [bowl(**one.params) for one in PLANE.listed] + rng.normal(0, 6, len(low))
        inside.append(np.mean((low <= fresh) & (fresh <= high)))
    assert 0.7 < np.mean(inside) < 0.9


def test_a_trend_is_forecast_past_the_best_value_seen():
    space = grid({"x": list(range(20))})
    evidence = observe([Option.of({"x": x}) for x in range(0, 16, 2)], lambda x: x)
    assert forecast(space.listed, evidence).quantiles[:, 0, 2].max() > 16


def test_one_extremely_bad_value_does_not_hide_the_other_differences():
    sample = PLANE.sample(40, 1)
    worst = min(sample, key=lambda one: bowl(**one.params)).params
    evidence = observe(sample, lambda **params: -1e12 if params == worst else bowl(**params))
    best = list(PLANE.listed)[forecast(PLANE.listed, evidence).quantiles[:, 0, 1].argmax()]
    assert bowl(**best.params) >= 12


def test_it_learns_where_options_fail():
    evidence = observe(PLANE.sample(40, 1), lambda x, y, mode: None if mode == "c" or x > 8 else y)
    fails = np.array([one.params["mode"] == "c" or one.params["x"] > 8 for one in PLANE.listed])
    success = forecast(PLANE.listed, evidence).success
    assert success[fails].mean() < 0.2 < 0.8 < success[~fails].mean()


@pytest.mark.parametrize(("unit", "offset"), [(1e-300, 0), (1e300, 0), (1e-3, 1e6)])
def test_units_do_not_change_the_picks(unit, offset):
    def picks(measure):
        evidence = observe(PLANE.sample(20, 2), measure)
        return allocate(PLANE.listed, forecast(PLANE.listed, evidence), evidence)

    assert picks(lambda **params: bowl(**params) * unit + offset) == picks(bowl)


def test_what_holds_at_one_of_three_listed_numbers_is_expected_to_hold_at_the_next():
    options = grid({"heat": [90, 105, 120], "kind": list("abcdef")}).listed
    worth = dict(zip("abcdef", range(6), strict=True))
    evidence = observe([one for one in options if one.params["heat"] == 90], lambda heat, kind: worth[kind])
    next_up = options.take([row for row, one in enumerate(options) if one.params["heat"] == 105])
    assert np.ptp(forecast(next_up, evidence).quantiles[:, 0, 1]) > 3.5


def test_a_missing_number_is_a_level_of_its_own():
    space = grid({"dose": [None, 1, 2, 3, 4, 5], "other": list(range(6))})
    evidence = observe(space.sample(18, 1), lambda dose, other: 9 if dose is None else dose)
    by_dose = medians(space.listed, forecast(space.listed, evidence), "dose")
    assert by_dose == pytest.approx({None: 9, 1: 1, 2: 2, 3: 3, 4: 4, 5: 5}, abs=0.5)


def test_a_log_range_is_modelled_on_its_log_scale():
    def peak(rate):
        return -((math.log10(rate) + 6) ** 2)

    space = grid({"rate": {"min": 1e-8, "max": 1, "log": True}})
    drawn = space.draw(200, 1, [], [])
    assert agreement(drawn, forecast(drawn, observe(space.sample(10, 1), peak)), peak) > 0.95


def test_wording_that_helped_is_expected_to_help_in_prompts_not_yet_tried():
    def marks(prompt):
        return 3 * ("step by step" in prompt) - 2 * ("one word" in prompt)

    parts = [("", text) for text in ("Think step by step.", "Use one word.", "Be kind.", "Cite.", "你好")]
    space = grid({"prompt": [" ".join(("Answer.", *some)) for some in product(*parts)]}, text="prompt")
    evidence = observe(space.sample(14, 1), marks)
    untried = space.listed.take(space.listed.rows_without([one.option.id for one in evidence]))
    assert agreement(untried, forecast(untried, evidence), marks) > 0.8


@pytest.mark.parametrize("width", [2, 20])
def test_descriptors_tell_about_levels_not_yet_tried(width):
    space, rng = grid({"ligand": [f"L{index:02}" for index in range(40)]}), np.random.default_rng(0)
    bulk = dict(zip(space.columns[0].levels, rng.random(40), strict=True))
    table = tuple((7.0, *(size * 1e6 + rng.normal(0, 5e4, width - 1))) for size in bulk.values())
    space = space.with_columns([replace(space.columns[0], descriptors=table)])
    evidence = observe(space.sample(12, 1), lambda ligand: bulk[ligand])
    untried = space.listed.take(space.listed.rows_without([one.option.id for one in evidence]))
    assert agreement(untried, forecast(untried, evidence), lambda ligand: bulk[ligand]) > 0.8


def test_repeats_that_disagree_widen_the_forecast():
    def width(scatter):
        sample = PLANE.sample(15, 1)
        evidence = [
            one
            for sign in (1, -1)
            for one in observe(sample, lambda sign=sign, **params: bowl(**params) + sign * scatter)
        ]
        measured = PLANE.listed.take([list(PLANE.listed).index(one) for one in sample])
        return np.median(np.ptp(forecast(measured, evidence).quantiles, axis=2))

    assert width(0) < 5 < 15 < width(10)


values = st.sampled_from([None, True, 1, 2.5, -1e300, "a", "b", "new words"])
numbers = st.sampled_from([0, 1, 5e-324]) | st.floats(allow_nan=False, allow_infinity=False)
ODD = grid({"n": [None, 1, 2], "two": [1, 2], "c": ["a", True], "t": ["a", "b c"], "k": 1}, text="t").listed


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("forecaster", [GaussianProcess(), Random()], ids=["gp", "random"])
@settings(max_examples=40, phases=[Phase.generate])  # shrinking a failure takes minutes
@given(
    st.lists(st.tuples(st.tuples(*[values] * 5), st.none() | st.tuples(numbers, numbers)), max_size=8),
    st.integers(1, len(ODD)),
)
def test_any_evidence_gives_a_valid_forecast_and_distinct_picks(forecaster, rows, batch):
    metrics = [Metric(name="a", goal="max"), Metric(name="b", goal="min", at_most=1)]
    evidence = []
    for params, result in rows:
        option = Option.of(dict(zip(["N", "two", "c", "t", "k"], params, strict=True)))
        evidence += observe([option], lambda r=result, **_: r and dict(zip("ab", r, strict=True)))
    for some in (metrics[:1], metrics):
        assert len(allocate(ODD, forecast(ODD, evidence, some, forecaster), evidence, some, batch)) == batch


@pytest.mark.filterwarnings("error")
def test_quantiles_at_the_largest_finite_number_stay_finite_when_stored():
    largest = np.finfo(float).max
    for median in np.linspace(-0.9, 0.9, 19) * largest:
        made = Forecast(np.ones(1), np.array([[[-largest, median, largest]]]))
        stored = Forecast.decode(made.encode())
        stored.check(1, 1)
        assert stored.quantiles == pytest.approx(made.quantiles, rel=1e-6)


def test_a_constant_metric_is_forecast_as_that_constant():
    expected = forecast(PLANE.listed, observe(PLANE.sample(10, 1), lambda **_: 42))
    assert expected.quantiles[:, 0, 1] == pytest.approx(42, rel=0.2)


def test_the_same_request_gives_the_same_bytes():
    evidence = observe(PLANE.sample(200, 1), bowl)
    assert forecast(PLANE.listed, evidence).encode() == forecast(PLANE.listed, evidence).encode()


def test_much_evidence_is_cut_to_a_bounded_part_that_keeps_the_best(monkeypatch):
    used, predict = [], ensemble.predict
    monkeypatch.setattr(ensemble, "predict", lambda *given: used.append(given[3]) or predict(*given))
    space = grid({"x": list(range(100)), "y": list(range(100))})
    evidence = observe(space.listed, lambda x, y: -abs(x - 70) - abs(y - 20))
    expected = forecast(space.listed.take(range(300)), evidence)
    assert len(used[0]) == model.MAX_PREDICTING
    assert agreement(space.listed.take(range(300)), expected, lambda x, y: -abs(x - 70) - abs(y - 20)) > 0.98


def test_very_many_options_are_forecast_as_a_few_are():
    space = grid({"x": list(range(30)), "y": list(range(30)), "mode": list("abcdefghijklmnopqrstuvwx")})
    evidence = observe(space.sample(60, 1), bowl)
    few = forecast(space.listed.take(range(200)), evidence).quantiles
    assert forecast(space.listed, evidence).quantiles[:200] == pytest.approx(few, abs=0.02 * few.std())


def test_the_gradient_of_the_fit_matches_finite_differences():
    rng = np.random.default_rng(0)
    objective = NegativeLogPosterior(features_of(PLANE.listed, PLANE.sample(15, 1)), rng.normal(size=15))
    shifts = rng.normal(size=6)
    numeric = approx_fprime(shifts, lambda at: objective(at)[0], 1e-6)
    assert objective(shifts)[1] == pytest.approx(numeric, rel=1e-3, abs=1e-3)


def test_random_tells_no_option_from_another():
    expected = forecast(PLANE.listed, observe(PLANE.sample(40, 1), bowl), forecaster=Random())
    assert len(np.unique(expected.quantiles, axis=0)) == len(np.unique(expected.success)) == 1


def test_random_is_cheap_only_for_a_small_listed_space(tmp_path):
    large = grid({"x": list(range(100)), "y": list(range(100))}).listed
    traits = [Random().bind(pinning_for(tmp_path, listed)) for listed in (PLANE.listed, large, None)]
    assert [one.cheap for one in traits] == [True, False, False]


def test_loading_the_plug_ins_does_not_import_scipy():
    program = "import sys, trialfleet_workers.forecasters.gp, trialfleet_workers.allocators.improvement"
    check = subprocess.run([sys.executable, "-c", f"{program}; sys.exit('scipy' in sys.modules)"])
    assert check.returncode == 0
