"""What version 2 of `gp` adds. `test_gp.py` has what any version must do."""

import numpy as np
import pytest
from scipy.optimize import approx_fprime

from support.search import SCORE, forecast, grid, observe
from trialfleet_core.study.spec import Metric
from trialfleet_workers.forecasters.gp import averaging, regression
from trialfleet_workers.forecasters.gp.encoding import encoded
from trialfleet_workers.forecasters.gp.ensemble import deciles
from trialfleet_workers.forecasters.gp.forecaster import GaussianProcessV1
from trialfleet_workers.forecasters.gp.kernel import Kernel
from trialfleet_workers.forecasters.gp.langevin import sample
from trialfleet_workers.forecasters.gp.posterior import Posterior
from trialfleet_workers.forecasters.gp.warp_family import WarpFamily
from trialfleet_workers.plugins.registry import find

MIXED = grid({"x": {"min": 0, "max": 1}, "dose": [None, 1, 2, 3], "on": [0, 1], "mode": list("abc")})
LINE = grid({"x": list(range(30))}).listed


def error(options, expected, measure):
    return np.median(np.abs(expected.quantiles[:, 0, 1] - [measure(**one.params) for one in options]))


def test_a_few_switches_that_multiply_and_interact_are_found_among_forty():
    def seconds(s0, s1, s2, s3, s4, **_):
        return 3**s0 * 1.5**s1 * 2 ** (s2 * s3) * 1.2**s4

    space = grid({f"s{index}": [0, 1] for index in range(40)})
    options, metrics = space.draw(300, 9, [], []), [Metric(name="score", goal="min")]
    first, second = [], []
    for seed in range(3):
        evidence = observe(space.sample(35, seed), seconds)
        first.append(error(options, forecast(options, evidence, metrics, GaussianProcessV1()), seconds))
        second.append(error(options, forecast(options, evidence, metrics), seconds))
    assert np.mean(second) < min(0.15, np.mean(first) / 1.5)


def test_effects_that_add_up_are_not_distorted_by_one_much_larger():
    def total(large, **small):
        return 40 * large + sum(
            (index + 1) * on for index, on in enumerate(dict(sorted(small.items())).values())
        )

    space = grid({name: [0, 1] for name in ("large", *"abcdefgh")})
    assert error(space.listed, forecast(space.listed, observe(space.sample(25, 1), total)), total) < 0.6


def test_a_target_is_forecast_in_its_own_units():
    evidence = observe(LINE.take(range(12)), lambda x: 4 + x / 5)
    expected = forecast(LINE, evidence, [Metric(name="score", target=7.4)])
    assert error(LINE, expected, lambda x: 4 + x / 5) < 0.02


def test_a_row_with_extra_noise_counts_for_less():
    seen = list(LINE)[:8]
    measured = np.array([one.params["x"] for one in seen], np.float64)
    measured[0] = np.median(measured) + 3
    features, doubt = encoded(LINE, seen), np.zeros(8)
    trusted = deciles(features, SCORE[0], measured, doubt, 1)[0, 1]
    doubt[0] = 100
    doubted = deciles(features, SCORE[0], measured, doubt, 1)[0, 1]
    assert abs(doubted - seen[0].params["x"]) < abs(trusted - seen[0].params["x"]) / 2


def test_a_missing_number_is_equally_far_from_every_value():
    options = grid({"dose": [None, 1, 2, 3, 4, 5]}).listed
    (feature,) = encoded(options, [])
    from_missing = feature.squared_distances(np.arange(1), np.arange(6))[0]
    assert from_missing == pytest.approx([0, *[0.25] * 5])


@pytest.mark.parametrize("count", [40, 4200], ids=["double", "single"])
def test_averaged_predictions_are_the_mixture_of_each_kernels_own(count):
    rng = np.random.default_rng(0)
    features, scores = encoded(MIXED.draw(count, 1, [], []), MIXED.sample(20, 1)), rng.normal(size=20)
    kernels = [Kernel.at(features, rng.normal(size=7)) for _ in range(3)]
    means, variances = np.stack([regression.predict(one, features, scores) for one in kernels], axis=1)
    noises = np.array([[one.noise] * 20 for one in kernels])
    mean, variance = averaging.predict(kernels, noises, features, scores)
    assert mean == pytest.approx(means.mean(axis=0), abs=1e-3)
    assert variance == pytest.approx(variances.mean(axis=0) + means.var(axis=0), abs=1e-3)


@pytest.mark.parametrize("distinct", [1, 3, 15])
def test_the_gradient_of_the_posterior_matches_finite_differences(distinct):
    rng = np.random.default_rng(0)
    values = np.resize(rng.lognormal(size=distinct), 15)
    features = encoded(MIXED.draw(10, 1, [], []), MIXED.sample(15, 1))
    posterior = Posterior(features, WarpFamily.of(values), values, rng.random(15) / 10)
    point = rng.normal(size=posterior.size)
    numeric = approx_fprime(point, lambda at: posterior(at)[0], 1e-6)
    assert posterior(point)[1] == pytest.approx(numeric, rel=1e-3, abs=1e-3)


def test_the_chain_samples_narrow_and_wide_coordinates_of_a_known_density():
    class Normal:
        size, mean, std = 3, np.array([2, -1, 0.5]), np.array([0.1, 0.5, 1])

        def __call__(self, point):
            shift = (point - self.mean) / self.std
            return shift @ shift / 2, shift / self.std

    points = np.array(sample(Normal(), 3000, 1000, seed=1))
    assert (points.mean(axis=0) - Normal.mean) / Normal.std == pytest.approx(0, abs=0.2)
    assert points.std(axis=0) == pytest.approx(Normal.std, rel=0.25)


def test_runs_that_began_with_version_1_still_get_it():
    assert find("forecaster", "gp").version == "2"
    assert find("forecaster", "gp", "1") is GaussianProcessV1


def test_a_parameter_is_learned_from_the_options_in_which_it_is_active():
    def score(optimiser, rate, momentum=None):
        return rate + (0.5 if momentum is None else momentum)

    momentum = {"min": 0, "max": 1, "when": {"optimiser": "sgd"}}
    space = grid({"optimiser": ["adam", "sgd"], "rate": {"min": 0, "max": 1}, "momentum": momentum})
    options = space.draw(200, 2, [], [])
    assert error(options, forecast(options, observe(space.sample(20, 1), score)), score) < 0.03


@pytest.mark.parametrize(
    ("lists", "measure"),
    [
        (
            [[2**width] * depth for width in range(3, 10) for depth in range(1, 6)],
            lambda x: len(x) + np.log(x[0]),
        ),
        (
            [[a for n, a in enumerate("abcde") if bits >> n & 1] for bits in range(32)],
            lambda x: 3 * ("c" in x),
        ),
    ],
    ids=["numbers", "names"],
)
def test_lists_tell_about_lists_not_yet_tried(lists, measure):
    space = grid({"x": lists})
    evidence = observe(space.sample(14, 1), measure)
    untried = space.listed.take(space.listed.rows_without([one.option.id for one in evidence]))
    truth = [measure(**one.params) for one in untried]
    assert np.corrcoef(forecast(untried, evidence).quantiles[:, 0, 1], truth)[0, 1] > 0.9


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "lists",
    [[[1], [1.0, 1], [], "none"], [[[1]], [[2]], [[1], 2]], [[1, 2, 3, 4], [1, 3, 2, 4], [1, 1, 6, 4]]],
)
def test_odd_lists_give_a_valid_forecast(lists):
    options = grid({"x": lists, "y": [1, 2]}).listed
    expected = forecast(options, observe(options.take(range(4)), lambda x, y: len(x) + y))
    assert not expected.flat
