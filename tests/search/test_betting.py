import json
import math
import random
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trialfleet_core.stats.betting import EProcess

shares = st.lists(st.sampled_from([0, 1 / 6, 1 / 3, 0.5, 2 / 3, 5 / 6, 1]), max_size=40)


def e_value(values):
    return sum(math.prod(1 + stake * (2 * x - 1) for x in values) for stake in (0.5, 0.75, 0.95)) / 3


def test_no_values_are_no_evidence():
    test = EProcess()
    assert (test.n, test.e_value, test.p, test.effect, test.interval) == (0, 1, 1, 0, (-0.5, 0.5))
    assert not test.decided


def test_six_straight_wins_decide_and_five_do_not():
    assert not EProcess.of([1] * 5).decided
    assert EProcess.of([1] * 6).greater and not EProcess.of([1] * 6).less
    assert EProcess.of([0] * 6).less


@given(shares)
def test_it_is_the_mean_wealth_of_three_bettors_and_p_follows_its_peak(values):
    test, mirror = EProcess.of(values), EProcess.of(1 - x for x in values)
    assert test.e_value == pytest.approx(e_value(values))
    assert test.p == pytest.approx(1 / max(e_value(values[:n]) for n in range(len(values) + 1)))
    assert (test.mirror_e_value, test.mirror_p) == (mirror.e_value, mirror.p)
    assert test.effect == pytest.approx(sum(x - 0.5 for x in values) / max(len(values), 1))


@given(shares)
def test_the_interval_holds_the_effect_and_agrees_with_the_test(values):
    test = EProcess.of(values)
    low, high = test.interval
    assert -0.5 <= low <= test.effect <= high <= 0.5 and low < high
    assert test.greater or low < 0
    assert test.less or high > 0
    if test.e_value >= 20:
        assert low >= 0


def test_a_decision_and_its_interval_outlast_a_later_loss():
    test = EProcess.of([1] * 6 + [0])
    assert test.e_value < 20 and test.greater and test.interval[0] > 0


def test_values_that_reverse_leave_an_interval_around_their_mean():
    test = EProcess.of([1] * 15 + [0] * 200)
    assert test.greater and test.interval[0] < test.effect < test.interval[1]


def test_a_fair_coin_has_an_expected_e_value_of_exactly_one():
    tests = [EProcess.of(values) for values in product([0, 1], repeat=8)]
    assert sum(test.e_value for test in tests) / len(tests) == pytest.approx(1)


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng, test: rng.randrange(2),
        lambda rng, test: rng.randrange(4) / 3,
        lambda rng, test: 1 if rng.random() < 1 / 3 else 0.25,
        lambda rng, test: rng.randrange(2) if test.e_value < 11 else rng.choice([0.3, 0.7]),
    ],
    ids=["coin", "rank among four", "skewed", "depends on the past"],
)
def test_looking_after_every_value_finds_a_false_effect_at_most_one_time_in_twenty(draw):
    rng, runs, found = random.Random(1), 1000, 0
    for _ in range(runs):
        test = EProcess()
        while test.n < 40 and not test.greater and test.e_value > 1e-3:
            test = test.after(draw(rng, test))
        found += test.greater
    assert 0 < found <= 0.05 * runs + 2 * math.sqrt(0.05 * 0.95 * runs)


@pytest.mark.parametrize("mean", [0.2, 0.5, 0.85])
def test_the_interval_covers_the_true_effect_at_every_look_nine_times_in_ten(mean):
    rng, covered = random.Random(2), 0
    for _ in range(60):
        values = [float(rng.random() < mean) for _ in range(24)]
        intervals = [EProcess.of(values[:n]).interval for n in (6, 12, 24)]
        covered += all(low <= mean - 0.5 <= high for low, high in intervals)
    assert covered >= 54


def test_very_long_runs_stay_finite():
    test = EProcess.of([1] * 1500)
    json.dumps([test.e_value, test.mirror_e_value, test.interval], allow_nan=False)
    assert test.p > 0 and 0.49 < test.interval[0] < test.interval[1] == 0.5


@pytest.mark.parametrize("value", [-0.1, 1.1, math.nan])
def test_a_value_outside_zero_to_one_is_refused(value):
    with pytest.raises(ValueError, match="between 0 and 1"):
        EProcess().after(value)
