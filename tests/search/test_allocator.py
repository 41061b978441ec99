from functools import reduce

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.search import allocate, forecast, grid, observe, search
from trialfleet_core.errors import BadInput
from trialfleet_core.protocol.forecasts import Forecast
from trialfleet_core.space.options import Option
from trialfleet_core.stats.pareto import hypervolume, pareto_rows
from trialfleet_core.study.spec import Metric
from trialfleet_workers.allocators.distribution import SplitNormal
from trialfleet_workers.allocators.improvement import ExpectedImprovement
from trialfleet_workers.allocators.region import UndominatedRegion

LINE = grid({"x": list(range(100))}).listed
FIVE_SEEN = observe([Option.of({"x": -1})], lambda x: 5)
TWO = (Metric(name="a", goal="max"), Metric(name="b", goal="max"))


def forecast_of(quantiles, success=lambda x: 1, options=LINE):
    """A forecast given as functions of x."""
    xs = [one.params["x"] for one in options]
    table = np.array([quantiles(x) for x in xs], dtype=float).reshape(len(xs), -1, 3)
    return Forecast(np.array([success(x) for x in xs], dtype=float), table)


def picked(expected, evidence=FIVE_SEEN, options=LINE, **keys):
    return [one.params["x"] for one in allocate(options, expected, evidence, **keys)]


def test_without_evidence_every_option_is_about_equally_likely():
    flat = forecast(LINE, [])
    counts = np.bincount([x for seed in range(400) for x in picked(flat, [], seed=seed)], minlength=100)
    assert ((counts - 20) ** 2 / 20).sum() < 150  # chi-squared with 99 degrees of freedom, at 0.001


def test_ties_break_by_seed_and_never_by_row_order():
    def picks(options, seed):
        return picked(forecast_of(lambda x: (0, 1, 2 + x % 2), options=options), options=options, seed=seed)

    assert picks(LINE, 1) == picks(LINE.take(range(99, -1, -1)), 1) != picks(LINE, 2)


@pytest.mark.parametrize(("goal", "wanted"), [("max", [99, 98, 97]), ("min", [0, 1, 2])])
@pytest.mark.parametrize("evidence", [[], FIVE_SEEN, observe([Option.of({"x": -1})], lambda x: 1e4)])
def test_forecasts_without_spread_are_taken_in_order_even_if_none_beats_the_best(goal, wanted, evidence):
    metrics = [Metric(name="score", goal=goal)]
    assert picked(forecast_of(lambda x: (x, x, x)), evidence, metrics=metrics, batch=3) == wanted


def test_risk_trades_a_sure_gain_against_an_uncertain_larger_one():
    expected = forecast_of(lambda x: {1: (5.9, 6, 6.1), 2: (-6, 4, 14)}.get(x, (0, 0, 0)))
    assert [picked(expected, batch=1, risk=risk) for risk in (0, 0.2, 1)] == [[1], [1], [2]]


def test_diversity_spends_part_of_a_batch_on_a_second_peak():
    def two_peaks(x):
        middle = max(4 - abs(x - 20) / 50, 3.8 - abs(x - 80) / 50)
        return middle - 2, middle, middle + 2

    assert sorted(picked(forecast_of(two_peaks), batch=3, diversity=0)) == [19, 20, 21]
    assert max(picked(forecast_of(two_peaks), batch=3)) > 70


def test_a_pending_pick_sends_the_next_one_to_a_second_peak():
    def two_peaks(x):
        middle = max(4 - abs(x - 20) / 50, 3.8 - abs(x - 80) / 50)
        return middle - 2, middle, middle + 2

    expected, pending = forecast_of(two_peaks), [Option.of({"x": 20.5})]
    assert picked(expected, batch=1) == picked(expected, batch=1, pending=pending, diversity=0) == [20]
    assert picked(expected, batch=1, pending=pending)[0] > 70


@pytest.mark.parametrize("count", [8, 64])
def test_picks_made_one_at_a_time_spread_as_a_batch_does(count):
    def spacing(picks):
        points = np.array([list(one.params.values()) for one in picks])
        return np.sort(np.linalg.norm(points[:, None] - points, axis=2))[:, 1].mean()

    space = grid({name: {"min": 0.0, "max": 1.0} for name in "xyz"})
    evidence = observe(space.sample(8, 1), lambda x, y, z: np.sin(7 * x) + np.cos(6 * y) * z)
    options = space.draw(500, 1, [one.option for one in evidence], [])
    expected, pending = forecast(options, evidence), []
    for _ in range(count):
        rows = options.rows_without([one.id for one in pending])
        pending += allocate(options.take(rows), expected.take(rows), evidence, batch=1, pending=pending)
    assert spacing(pending) > 0.8 * spacing(allocate(options, expected, evidence, batch=count))
    assert spacing(pending) > 1.3 * spacing(allocate(options, expected, evidence, batch=count, diversity=0))


def test_a_likely_failure_is_passed_over():
    expected = forecast_of(lambda x: (x - 5, x, x + 5), success=lambda x: 0.01 if x > 60 else 1)
    assert picked(expected, batch=1) == [60]


def test_if_everything_is_sure_to_fail_the_best_is_still_first():
    assert picked(forecast_of(lambda x: (x, x, x), success=lambda x: 0), batch=1) == [99]


@pytest.mark.parametrize("limit", [{"goal": "min", "at_most": 40}, {"goal": "max", "at_most": 40}])
@pytest.mark.parametrize("seen", [{"a": 0, "b": 0}, {"a": 500, "b": 500}])
def test_picks_meet_limits_whether_or_not_anything_seen_does(limit, seen):
    metrics = [TWO[0], Metric(name="b", **limit)]
    evidence = observe([Option.of({"x": -1})], lambda x: seen)
    assert (
        max(picked(forecast_of(lambda x: [(x - 1, x, x + 1)] * 2), evidence, metrics=metrics, batch=1)) <= 40
    )


def test_a_value_exactly_on_its_limit_meets_it():
    metrics = [Metric(name="score", goal="max", at_most=70)]
    assert picked(Forecast.decode(forecast_of(lambda x: (x, x, x)).encode()), metrics=metrics, batch=1) == [
        70
    ]


def test_several_metrics_fill_the_gaps_in_the_front():
    evidence = observe([Option.of({"x": x}) for x in (0, 10, 60, 99)], lambda x: {"a": x, "b": 99 - x})
    expected = forecast_of(lambda x: [(x, x, x), (99 - x,) * 3])
    first, second = picked(expected, evidence, metrics=TWO, batch=2)
    assert 25 < first < 45
    assert 70 < second < 90


def test_the_knee_beats_a_tiny_gain_at_either_end_of_a_skewed_front():
    seen = [(-3, 1), (-4, 2), (-5, 3), (-6, 4), (-7, 5), (-1000, 30), (-50_000, 1)]
    evidence = observe(
        [Option.of({"x": -1 - n}) for n in range(7)], lambda x: dict(zip("ab", seen[-1 - x], strict=True))
    )
    offered = {1: (-20, 18), 2: (-1, 4.5), 3: (-900, 31)}
    expected = forecast_of(lambda x: [[value] * 3 for value in offered.get(x, (-100, 2))])
    assert picked(expected, evidence, metrics=TWO, batch=1) == [1]


def test_a_poor_option_is_not_picked_for_its_huge_spread_in_a_skewed_metric():
    evidence = observe([Option.of({"x": -x}) for x in range(1, 10)], lambda x: -(3.0**-x))
    expected = forecast_of(lambda x: (-9, -4, -2) if x == 7 else (-20_000, -3000, -100))
    assert picked(expected, evidence, batch=1) == [7]


@given(st.integers(1, 4), st.integers(0, 10**6))
def test_the_gain_of_a_certain_outcome_is_its_gain_in_hypervolume(width, seed):
    rng = np.random.default_rng(seed)
    front, points = rng.integers(0, 6, (2, 6, width)).astype(float)
    corner, infinite = np.zeros(width), np.full(width, np.inf)
    certain = SplitNormal(points, *np.full((2, 6, width), 1e-12))
    wanted = [hypervolume([*front, point], corner) - hypervolume(front, corner) for point in points]
    whole = UndominatedRegion(
        corner[None], infinite[None], infinite, 999, lambda low, high: np.ones(len(low))
    )
    assert reduce(UndominatedRegion.without_dominated_by, front, whole).expected_gain(
        certain
    ) == pytest.approx(wanted, abs=1e-6)


def test_expected_excess_agrees_with_simulation_for_a_lopsided_forecast():
    normal = np.random.default_rng(0).normal(size=400_000)
    outcomes, bars = 1 + normal * np.where(normal < 0, 3, 0.5), np.array([-4, 0.5, 1, 1.7])
    simulated = np.maximum(outcomes[:, None] - bars, 0).mean(axis=0)
    assert SplitNormal(*np.array([[[1]], [[3]], [[0.5]]])).expected_excess(0, bars)[0] == pytest.approx(
        simulated, rel=0.02
    )


@pytest.mark.parametrize("width", [1, 3, 32])
def test_a_large_batch_of_many_options_and_metrics_prefers_the_better_ones(width):
    options, rng = grid({"x": list(range(5000))}).listed, np.random.default_rng(0)
    metrics = [Metric(name=str(index), goal="max") for index in range(width)]
    evidence = observe(options.take(range(200)), lambda x: {one.name: rng.random() for one in metrics})
    expected = forecast_of(lambda x: [np.array([-0.3, 0, 0.3]) + x / 5000] * width, options=options)
    assert min(picked(expected, evidence, options, metrics=metrics, batch=600)) > 4000


@pytest.mark.parametrize("settings", [{"risk": -1}, {"diversity": 2}, {"rsik": 1}])
def test_bad_settings_are_refused(settings):
    with pytest.raises(BadInput, match=r"risk|diversity"):
        ExpectedImprovement.parse(settings, "allocator")


def test_a_search_closes_in_on_the_optimum_of_ranges():
    space = grid({"x": {"min": -5, "max": 5}, "y": {"min": -5, "max": 5}, "mode": ["a", "b", "c"]})
    evidence = search(
        space, lambda x, y, mode: -((x - 1.234) ** 2) - (y + 2) ** 2 - 3 * (mode != "c"), rounds=8
    )
    assert max(one.outcome.metrics["score"] for one in evidence) > -0.02


def test_a_search_does_not_keep_chasing_a_trend_into_failures():
    space = grid({"x": list(range(20)), "y": list(range(20))})
    evidence = search(space, lambda x, y: None if x > 12 else x - abs(y - 8) / 2)
    assert max(one.outcome.metrics.get("score", 0) for one in evidence) == 12
    assert sum(one.outcome.status != "ok" for one in evidence[10:]) <= 18  # of 30, beside a cliff


def test_a_search_with_two_metrics_finds_most_of_the_front():
    def trade(x, y, z):
        loss = abs(y - 3) + abs(z - 6)
        return {"a": x - loss, "b": 9 - x - loss}

    space = grid({name: list(range(10)) for name in "xyz"})
    points = np.array([list(one.outcome.metrics.values()) for one in search(space, trade, TWO, rounds=8)])
    assert (points[pareto_rows(points)].sum(axis=1) == 9).sum() >= 8
