"""A few seeds of `make bench-verdict`. They reveal a gross bias; a slight one takes the benchmark."""

import pytest

from support.false_findings import REAL_EFFECT, SCENARIOS, WITH_PRUNING, count_findings
from support.planted_biases import PLANTED


def test_helps_is_rare_when_evidence_cannot_help():
    cells = {
        (name, slots): count_findings(scenario, slots, range(2))
        for name, scenario in SCENARIOS.items()
        for slots in (1, 8, 64)
    }
    searches = sum(counts.searches for counts in cells.values())
    assert sum(counts.helps for counts in cells.values()) <= 0.05 * searches, cells
    for (name, _), counts in cells.items():
        # Otherwise there would be nothing to find: the arms must be compared, and on different picks.
        assert counts.comparisons >= 10 * counts.searches
        assert counts.control_evaluations >= 15 * counts.searches or name == "good prior"


def test_helps_is_rare_with_pruning_too():
    cells = [count_findings(scenario, 8, range(2)) for scenario in WITH_PRUNING.values()]
    assert sum(counts.helps for counts in cells) <= 0.05 * sum(counts.searches for counts in cells)
    assert sum(counts.pruned for counts in cells) >= 10 * len(cells)
    assert all(counts.comparisons >= 10 * counts.searches for counts in cells)


@pytest.mark.parametrize("bias", ["ties counted as wins", "control picks started first"])
def test_a_planted_bias_is_revealed(bias):
    patch, scenario, slots = PLANTED[bias]
    with patch():
        assert count_findings(scenario, slots, range(6)).helps >= 2


def test_a_real_effect_is_found():
    assert count_findings(REAL_EFFECT, 8, range(10)).helps >= 2
