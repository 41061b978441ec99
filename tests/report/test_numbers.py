"""The figures that the report works out for itself."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.reports import MadeUp, candidate, pick
from trialfleet.report.data import ReportData
from trialfleet.report.sample_size import advice, replicates_needed
from trialfleet.report.scales import Scale
from trialfleet.report.sections.calibration import Calibration, records
from trialfleet.report.sections.parameters import influences
from trialfleet.report.sections.progress import best_so_far
from trialfleet.report.sections.timeline import busy, without_pauses
from trialfleet.results.failures import group_failures
from trialfleet_core.designs.evolve.candidates import Retest
from trialfleet_core.designs.evolve.design import EvolveDesign
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.stats.inference import ALPHA, sign_flip
from trialfleet_core.study.spec import Metric

SPREAD = np.array([-1.5, -1, -0.5, -0.1, 0.1, 0.5, 1, 1.5]) / 10


def test_the_replicates_advised_give_a_verdict_about_four_times_in_five():
    needed = replicates_needed([SPREAD + 0.085] * 2)
    trials = np.random.default_rng(1).normal(0.085, SPREAD.std(ddof=1), (300, 2, needed))
    settled = np.mean([all(sign_flip(leads).p_greater <= ALPHA for leads in trial) for trial in trials])
    assert 0.75 < settled < 0.92


@given(st.floats(0.02, 1), st.floats(0.02, 1))
def test_a_smaller_effect_never_needs_fewer_replicates(a, b):
    small, large = (replicates_needed([SPREAD + effect] * 2) for effect in sorted((a, b)))
    assert small >= large > len(SPREAD)


@pytest.mark.parametrize(
    ("placebo", "neutral", "words"),
    [
        (0.05, 0.2, "replicates would show that memory helps"),
        (-0.05, -0.2, "replicates would show that memory harms"),
        (0.01, 0.2, "against placebo is about zero"),
        (0.05, -0.05, "ahead of placebo but behind neutral"),
    ],
)
def test_a_number_is_promised_only_for_effects_that_agree(placebo, neutral, words):
    assert words in advice({"placebo": SPREAD + placebo, "neutral": SPREAD + neutral})[0]


def test_best_so_far_is_the_median_climb_from_the_sample_within_limits(real):
    lanes = [[9, 8, -1, 2], [7, 9, 3, Outcome("failed")], [5, 6, 6, 4]]
    picks = [
        pick(replicate, round, "memory" if round else None, {"x": round}, outcome)
        for replicate, lane in enumerate(lanes)
        for round, outcome in enumerate(lane)
    ]
    metrics = (Metric(name="score", goal="min", at_least=0),)
    curve = best_so_far(ReportData(MadeUp(real, picks, metrics=metrics)))["memory"]
    assert (curve.x.tolist(), curve.median.tolist()) == ([1, 2, 3, 4], [7, 7, 5, 3])
    assert (curve.better <= curve.median).all() and (curve.median <= curve.worse).all()


def test_a_proposal_that_was_not_kept_is_never_the_best_so_far(real):
    picks = [pick(0, 0, None, {"x": 0}, 1)]
    picks += [candidate(1, {"x": x}, x, word) for x, word in ((9, "reject"), (2, "keep"))]
    picks[-1].retest = Retest(2, {"score": 2.0}, {"score": 1.0}, 1.0, [1.0, 1.0])
    history = MadeUp(real, picks)
    history.design = EvolveDesign(history.plan)
    assert best_so_far(ReportData(history))["memory"].median.tolist() == [1, 1, 2]


def test_coverage_pairs_each_pick_with_its_own_forecast(desk):
    run = desk.run(forecaster={"kind": "gp"}, design={"arms": ["memory"], "batch": 4})["run"]
    with desk.history(run) as history:
        told = {
            (one.position.round, f"{option:016x}"): quantiles[0].tolist()
            for one in history.forecasts()
            for option, quantiles in zip(one.ids.tolist(), one.forecast.quantiles, strict=True)
        }
        pairs = [(told[p.round, p.option.id], p.outcome.metrics["score"]) for p in history.picks if p.arm]
        record = records(ReportData(history))["memory"]
    assert sorted(zip(record.quantiles[:, 0].tolist(), record.outcomes[:, 0], strict=True)) == sorted(pairs)
    assert record.coverage == [np.mean([low <= score <= high for (low, _, high), score in pairs])]


def test_an_outcome_at_the_end_of_its_range_is_covered_despite_single_precision():
    quantiles = np.float32([[[0.1, 0.5, 0.7]]] * 4).astype(float)
    assert Calibration(quantiles, np.array([[0.1], [0.7], [0.09], [0.71]])).coverage == [0.5]


def test_many_levels_do_not_make_a_parameter_matter(real):
    rng = np.random.default_rng(1)
    options = [{"rate": rng.random(), "noise": f"n{n % 80}", "id": f"i{n}"} for n in range(400)]
    picks = [pick(0, 0, None, params, -abs(params["rate"] - 0.5)) for params in options]
    shares = {one.name: one.share for one in influences(ReportData(MadeUp(real, picks)))}
    assert list(shares) == ["rate", "noise"]
    assert shares["rate"] > 0.8 and shares["noise"] < 0.1


def test_causes_differ_by_exit_code_and_not_by_the_numbers_that_they_quote():
    messages = [
        "exited with 1: step 12 diverged",
        "exited with 1: step 3e4 diverged",
        "exited with 2: step 1 diverged",
    ]
    found = group_failures([("failed", message, {"rate": 9, "x": n}) for n, message in enumerate(messages)])
    assert [(cause.times, cause.shared) for cause in found] == [(2, {"rate": 9}), (1, {})]


@given(st.lists(st.tuples(st.integers(0, 1000), st.integers(1, 100)), min_size=1, max_size=30))
def test_the_timeline_keeps_all_the_work_and_cuts_only_silence(attempts):
    given = np.array([(start, start + length) for start, length in attempts], dtype=float)
    spans, cut = without_pauses(given)
    edges = np.linspace(0, spans.max(), 13)
    assert busy(spans, edges) @ np.diff(edges) == pytest.approx(sum(length for _, length in attempts))
    assert spans.max() + cut == np.ptp(given)


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=9))
def test_a_scale_places_every_value_and_never_repeats_a_label(values):
    scale = Scale.around(values)
    places, labels = scale.place(sorted(values)), [label for _, label in scale.ticks(6)]
    assert 0 <= places[0] <= places[-1] <= 1
    assert len(set(labels)) == len(labels) > 0
