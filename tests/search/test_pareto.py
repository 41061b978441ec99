from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trialfleet_core.stats.pareto import hypervolume, pareto_rows

small_points = st.integers(1, 4).flatmap(
    lambda width: st.lists(st.tuples(*[st.integers(-1, 4)] * width), min_size=1, max_size=12)
)


def undominated(points):
    return [
        row for row, one in enumerate(points) if not ((points >= one).all(1) & (points > one).any(1)).any()
    ]


@given(small_points)
def test_pareto_rows_are_those_that_nothing_dominates(points):
    assert pareto_rows(points).tolist() == undominated(np.array(points))


@pytest.mark.parametrize("width", [2, 3, 4, 5])
def test_a_large_front_with_ties_is_found_exactly(width):
    rng = np.random.default_rng(width)
    points = rng.integers(0, 600 if width == 2 else 40, (1500, width))
    points[:, 0] = rng.integers(0, 3, len(points)) - points[:, 1:].sum(axis=1)
    assert pareto_rows(points).tolist() == undominated(points)


def test_a_hundred_thousand_points_can_all_be_on_the_front():
    points = np.random.default_rng(0).integers(0, 10**6, (100_000, 3))
    points[:, 0] = -points[:, 1:].sum(axis=1)
    assert len(pareto_rows(points)) == 100_000


@given(small_points)
def test_hypervolume_counts_the_dominated_unit_cubes(points):
    width = len(points[0])
    cubes = sum((np.array(points) > corner).all(axis=1).any() for corner in product(range(4), repeat=width))
    assert hypervolume(points, [0] * width) == pytest.approx(cubes)


def test_no_points_have_no_front_and_no_volume():
    assert pareto_rows([]).tolist() == []
    assert hypervolume([], [0, 0]) == 0
