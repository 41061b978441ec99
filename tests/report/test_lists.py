"""The report's lists: the ranking, failures, the Pareto front and the effects of parameters."""

import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.reports import MadeUp, pick
from trialfleet.ledger.records import AttemptState
from trialfleet.report.columns import Column, short_forms
from trialfleet.report.data import ReportData
from trialfleet.report.page import render, section_names
from trialfleet.report.sections.parameters import influences
from trialfleet.report.selection import Selection
from trialfleet.results.failures import group_failures
from trialfleet.results.presentation.interface import interval_text
from trialfleet.results.text import number, signed
from trialfleet_core.errors import BadInput, FaultKind
from trialfleet_core.protocol.messages import TaskError
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.study.spec import Metric

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")


def sample(real, *pairs, **plan):
    return MadeUp(real, [pick(0, 0, None, params, outcome) for params, outcome in pairs], **plan)


def column(page, table, place):
    return page.locator(f"{table} tbody tr > :nth-child({place})").all_inner_texts()


def test_ties_are_ranked_and_every_failed_option_has_its_own_error(real, shown):
    codes = [401] * 4 + [429] * 3 + [500] * 7
    reasons = [f"exited with 1: HTTP error: status {code}" for code in codes]
    reasons += [f"exited with 1: diverged at step {n}" for n in range(14)]
    failed = [({"x": f"bad{n}"}, Outcome("failed", reason=why)) for n, why in enumerate(reasons)]
    history = sample(real, *(({"x": f"good{n}"}, min(n, 3)) for n in range(15)), *failed)
    died = [TaskError(key, FaultKind.TRANSIENT, "its worker died") for key in "ab"]
    history.attempts[0] = replace(history.attempts[0], state=AttemptState.LOST, task_errors=died)
    page = shown(history)

    assert column(page, "#ranking", 1) == ["=1"] * 12 and "12 tie for first" in page.inner_text("#ranking")
    assert "best" in column(page, "#ranking", 2)[0]
    assert column(page, "#ranking", 4)[0] == history.findings["best"]["params"]["x"]
    causes = page.locator("#failures .causes li").all_inner_texts()
    assert [int(text.split()[0]) for text in causes] == [14, 7, 4, 3, 1]
    for n, why in enumerate(reasons):
        [cause] = [text for text in causes if f"x = bad{n}\n" in text + "\n"]
        assert why + "\n" in cause + "\n"
    assert "lost" in causes[-1] and "passing" not in page.inner_text("#failures")


@pytest.mark.parametrize(
    "line",
    ["Error code: {} - no", "HTTP/1.1 {}", "{} Client Error", "[Errno {}] no", "{{'status_code': {}}}"],
)
def test_error_codes_are_different_causes(line):
    messages = [f"exited with 1: {line.format(code)}" for code in (401, 503, 503)]
    assert [one.times for one in group_failures(("failed", one, {}) for one in messages)] == [2, 1]


def test_long_prompts_on_the_front_can_be_told_apart_and_dots_lead_to_their_rows(real, shown):
    prompts = [f"{'You are careful. ' * length}Answer in style {n}." for length in (5, 90) for n in range(3)]
    pairs = [({"prompt": text}, Outcome("ok", {"score": n, "cost": n})) for n, text in enumerate(prompts)]
    pairs.append(({"prompt": "poor"}, Outcome("ok", {"score": 0, "cost": 9})))
    metrics = (Metric(name="score", goal="max"), Metric(name="cost", goal="min"))
    page = shown(sample(real, *pairs, metrics=metrics))
    assert all(text in page.inner_text("#pareto table") for text in prompts)
    assert len(set(column(page, "#evaluations", 5))) == 7
    assert "use the first metric, score, alone" in page.inner_text(".lead")
    targets = page.locator("#pareto .plot a").evaluate_all("all => all.map(a => a.getAttribute('href'))")
    assert len(targets) == 7 and all(page.locator(f"tr{target}").count() == 1 for target in targets)
    page.locator("#pareto a[href='#front-2']").click()
    assert prompts[1] in page.inner_text("tr:target")


@given(st.sets(st.lists(st.sampled_from(["a" * 30, "b" * 30, "c", " "]), max_size=6).map("".join)))
def test_short_forms_are_short_and_all_differ(texts):
    labels = short_forms(sorted(texts))
    assert len(set(labels)) == len(texts) and all(len(label) < 70 for label in labels)


def test_effects_have_counts_and_are_in_the_order_of_their_medians(real):
    """Most options of "risky" fail, so by rank it is last although its median is the highest."""
    scores = {"risky": [9, 9, None, None, None], "good": [5, 6, 7, 8, 8, 8], "poor": [1, 2, 3], None: [4]}
    pairs = [
        ({"n": str(n), "layers": [n % 2]} | ({"ligand": name} if name else {}), score or Outcome("failed"))
        for name, own in scores.items()
        for n, score in enumerate(own)
    ]
    history = sample(real, *pairs)
    found = {one.name: one.levels for one in influences(ReportData(history))}
    assert [(one.label, one.succeeded, one.failed, one.quartiles[1]) for one in found["ligand"]] == [
        ("risky", 2, 3, 9),
        ("good", 6, 0, 7.5),
        ("(not set)", 1, 0, 4),
        ("poor", 3, 0, 2),
    ]
    assert {one.label for one in found["layers"]} == {"[0]", "[1]"}
    assert ">2*<" in render(history, only=["parameters"])


def test_a_target_is_ranked_by_distance_and_a_pruned_evaluation_is_no_failure(real, shown):
    steps = [{"step": n, "ph": 9 - n / 10} for n in (1, 2, 3)]
    pairs = [({"x": x}, Outcome("ok", {"ph": x}, steps=steps)) for x in (7.3, 7.5, 9.0, 2.0)]
    pairs.append(({"x": 1}, Outcome("pruned", steps=steps[:2])))
    page = shown(sample(real, *pairs, metrics=(Metric(name="ph", target=7.4),)))
    assert "lowest distance of ph from 7.4" in page.inner_text(".lead")
    assert column(page, "#ranking", 1) == ["=1", "=1", "3", "4"]
    assert page.locator("#curves .legend li").all_inner_texts() == ["the best", "pruned", "completed"]
    assert "No evaluation failed" in page.inner_text("#failures")


def test_no_zero_has_a_sign_and_no_interval_lacks_a_width():
    assert (signed(-0.004), signed(0.3), number(-0.0)) == ("0.00", "+0.30", "0")
    assert interval_text([0.5, 0.5]) == "none (no spread)" and interval_text([-0.001, 0.2]) == "0.00 to +0.20"


def test_one_section_can_be_had_alone(real):
    assert "ranking" in section_names(real)
    assert re.findall(r'<section id="(\w+)', render(real, only=["ranking"])) == ["ranking"]


def test_a_selection_filters_sorts_and_names_a_wrong_column(real):
    pairs = [({"kind": "ab"[n % 2], "rate": n / 10}, n) for n in range(8)]
    table = ReportData(sample(real, *pairs, ({"kind": "c"}, Outcome("failed", reason="No Luck")))).table

    def rows(*query):
        return Selection.parse(query).ordered(table).tolist()

    assert rows() == [7, 6, 5, 4, 3, 2, 1, 0, 8]
    assert rows(("params.rate", "0.2..0.5"), ("params.kind", "a"), ("sort", "number")) == [2, 4]
    assert rows(("params.kind", "b"), ("params.kind", "c"), ("sort", "-params.rate")) == [7, 5, 3, 1, 8]
    assert rows(("q", "no luck")) == rows(("params.rate", "")) == rows(("status", "failed")) == [8]
    assert rows(("column", "metrics.score"), ("is", "<="), ("value", "1")) == [1, 0]
    with pytest.raises(BadInput, match=r'did you mean "params\.rate"'):
        rows(("params.rat", "1"))
    with pytest.raises(BadInput, match="is a number"):
        rows(("params.rate", "fast"))


@given(st.lists(st.none() | st.text(max_size=3) | st.booleans() | st.lists(st.integers(0, 1), max_size=2)))
def test_each_level_has_its_own_token(values):
    made = Column.of("key", "name", values)
    assert np.isnan(made.values).tolist() == [value is None for value in values]
    assert len(made.codes) == len(made.levels or ()) and "" not in made.codes
