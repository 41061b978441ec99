import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from trialfleet_core.stats.inference import difference_interval, holm, mean_interval, sign_flip

tenths = st.lists(st.integers(-10, 10).map(lambda n: n / 10), min_size=5, max_size=10)


def scipy_p(values, alternative, resamples=np.inf):
    how = {"permutation_type": "samples", "alternative": alternative, "n_resamples": resamples, "rng": 0}
    return stats.permutation_test((np.array(values),), np.sum, **how).pvalue


@given(st.lists(st.integers(-8, 8).map(lambda n: n / 8), min_size=2, max_size=10))
def test_sign_flip_agrees_with_scipy_ties_included(values):
    test = sign_flip(values)
    assert test.p_greater == pytest.approx(scipy_p(values, "greater"))
    assert test.p_less == pytest.approx(scipy_p(values, "less"))


def test_drawn_flips_agree_with_scipy_within_sampling_error():
    values = np.random.default_rng(1).normal(0.2, 1, 40).tolist()
    assert sign_flip(values).p_greater == pytest.approx(scipy_p(values, "greater", 50_000), abs=0.01)


def test_flips_that_tie_only_up_to_rounding_count_toward_p():
    assert sign_flip([0.1, 0.2, -0.3, 1, 1]).p_greater == sign_flip([1, 2, -3, 10, 10]).p_greater


@given(tenths)
def test_the_interval_is_the_shifts_that_the_test_does_not_reject(values):
    low, high = sign_flip(values).interval

    def shifted(shift):
        return sign_flip([value - shift for value in values])

    assert shifted(low - 1e-6).p_greater <= 0.05 < shifted(low + 1e-6).p_greater
    assert shifted(high + 1e-6).p_less <= 0.05 < shifted(high - 1e-6).p_less


def test_four_pairs_give_no_interval():
    assert sign_flip([1, 1, 1, 1]).interval is None


def test_holm_corrects_by_rank_and_keeps_order():
    assert holm([0.04, 0.01, 0.03, 0.9]) == pytest.approx([0.09, 0.04, 0.09, 0.9])


@pytest.mark.parametrize("seed", range(5))
def test_intervals_of_means_agree_with_scipy(seed):
    rng = random.Random(seed)
    a, b = [rng.gauss(1, 3) for _ in range(5)], [rng.gauss(0, 1) for _ in range(8)]
    assert mean_interval(a) == pytest.approx(stats.ttest_1samp(a, 0).confidence_interval(0.9))
    assert difference_interval(a, b) == pytest.approx(
        stats.ttest_ind(a, b, equal_var=False).confidence_interval(0.9)
    )
