"""Reports of made-up runs: very large ones, and ones with odd values."""

import cProfile
import pstats
import re
import sys

import matplotlib
import pytest

from support.reports import MadeUp, candidate, many_picks, pick
from trialfleet.report.page import render
from trialfleet_core.study.spec import MAX_ARMS, Metric

ARMS = ["memory", "placebo", "neutral"]
METRICS = (Metric(name="score", goal="max"), Metric(name="cost", goal="min", at_most=3))

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")


def test_past_a_thousand_evaluations_the_page_grows_little_and_the_work_is_linear(real):
    sizes, calls = [], []
    for batch in (30, 90):
        history = MadeUp(real, many_picks(ARMS, ["score", "cost"], 1, 14, batch), metrics=METRICS)
        with cProfile.Profile() as profile:
            sizes.append(len(render(history).encode()))
        calls.append(pstats.Stats(profile).total_calls)
    assert sizes[1] < 1.3 * sizes[0] < 1_500_000
    assert calls[1] < 3.3 * calls[0]


def test_many_arms_with_full_pictures_stay_far_under_ten_megabytes_and_open(real, shown):
    names = [f"{'model' * 12}-{number}" for number in range(8)]
    arms = tuple(real.plan.arms[0].model_copy(update={"name": name}) for name in names)
    page = shown(MadeUp(real, many_picks(names, ["score"], 2, 3, 50), arms=arms))
    assert page.locator("#leaderboard tbody tr").count() == len(arms)
    assert page.locator("#timeline figure").count() == 12
    assert len(page.content().encode()) / len(arms) * MAX_ARMS < 5_000_000


@pytest.mark.parametrize(
    "scores",
    [
        [7],
        [0],
        [sys.float_info.max, -sys.float_info.max, 1],
        [sys.float_info.max, 1, 2],
        [5e-324, 0],
        [1e12, 1e12 + 1],
    ],
)
def test_any_finite_scores_can_be_drawn(real, scores):
    places = [(0, None), *((1, arm) for arm in ARMS)] * 5
    picks = [pick(0, *place, {"x": n, "y": n % 2}, scores[n % len(scores)]) for n, place in enumerate(places)]
    page = render(MadeUp(real, picks))
    assert "<use" in page.partition('id="progress"')[2].partition("</figure>")[0]
    assert not re.search(r"\b(nan|inf)\b", page.partition("<main>")[2])


def test_proposed_options_need_no_space_and_may_have_no_outcome(real, shown):
    picks = [pick(0, 0, None, {}, 1)]
    picks += [candidate(n, {"patch": f"p{n}"}, n, "keep") for n in range(1, 15)]
    picks += [candidate(15, {"patch": "bad"}, None, "invalid")]
    page = shown(MadeUp(real, picks, space=None, catalogue=None, arms=real.plan.arms[:1]))
    assert page.inner_text(".metrics dd") == "14"
    assert not page.locator("#parameters").count()


def test_rendering_leaves_matplotlib_alone_and_gives_the_same_page_whatever_its_settings(real):
    before, page = matplotlib.rcParams.copy(), render(real)
    assert all(matplotlib.rcParams[key] == before[key] for key in before if key != "backend")

    with matplotlib.rc_context(
        {"text.usetex": True, "savefig.bbox": "tight", "lines.marker": "x", "figure.dpi": 300}
    ):
        assert render(real) == page
