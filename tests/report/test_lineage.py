"""The report of a run that evolves a repository."""

from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from support.reports import MadeUp, pick, sections
from support.repos import by_turn, candidates, evolving
from trialfleet.report.data import ReportData
from trialfleet.report.page import render
from trialfleet.report.scales import Scale
from trialfleet.report.sections import lineage
from trialfleet.report.sections.changes import read_diff
from trialfleet_core.designs.evolve.decisions import Decision, Ruling
from trialfleet_core.designs.evolve.lineage import lineages

HOSTILE = "</pre><script>alert(1)</script><img src=x>\u202e"


def test_keeps_are_shown_with_their_evidence_and_diffs_and_stay_text(desk, report):
    moves = [
        f"save(value=2); write('extra/note', {HOSTILE!r}); said = {HOSTILE!r}",
        "save(value=0)",
        "write('README')",
        "sys.exit('it broke')",
        "save(crash=1); said = 'a bad idea'",
        "save(value=5); said = 'a good idea'",
    ]
    summary = desk.run(**evolving(desk, by_turn(*moves), design={"rounds": len(moves)}))
    run = summary["run"]
    page = report()
    assert sections(page) == [
        "answer",
        "lineage",
        "changes",
        "slots",
        "timeline",
        "failures",
        "evaluations",
        "record",
    ]
    answer = page.inner_text("#answer")
    assert f"trialfleet/{run}" in answer and "beat the starting tree?\n\nYes" in answer
    assert f"{summary['evaluations_paid']} evaluations" in answer and "16 measured gains" in answer
    told = " ".join(page.inner_text("#lineage").split())
    for words in ("3 of 6 candidates scored", "2 × keep", "1 × invalid it changes 'README'", "it broke"):  # noqa: RUF001
        assert words in told
    first, second = page.locator("#keeps .change").all_inner_texts()
    assert first.count(HOSTILE[:-1] + "\\u202e") == 2 and page.locator("script, img").count() == 0
    assert "a good idea" in second and "score from 2 to 5" in second and "-value=2\n+value=5" in second
    failures = page.inner_text("#failures")
    assert "change = a bad idea" in failures and "1 candidate crashed in the proposer" in failures
    assert "tree = " not in page.inner_text("body")
    with desk.history(run) as history:
        held = lineage.incumbent(ReportData(history), *lineages(history.picks))
    assert held.tolist() == [1, 2, 2, 2, 2, 2, 5]


def test_a_gain_that_awaits_review_is_not_shown_as_the_best(desk, report):
    metrics = {"score": "max", "size": {"goal": "min", "at_most": 5}}
    run = desk.run(code=3, **evolving(desk, "save(value=9, size=10)", metrics=metrics))["run"]
    page = report()
    assert page.locator(".metrics dd").all_inner_texts() == ["1", "1"] and page.locator("#keeps").count() == 0
    review = page.inner_text("#reviews")
    assert candidates(desk, run)[0]["candidate"] in review and "+size=10" in review
    assert "none, the starting tree" in page.inner_text("#pareto")


def test_arms_are_compared_and_proposals_that_were_passed_over_are_counted(desk, report):
    design = {"arms": ["memory", "placebo", "neutral"], "proposals": 2, "retests": 2}
    design["confirm"] = {"top": 1, "repeats": 2}
    desk.run(**evolving(desk, "save(value=request['seed'] % 1000 + 2)", design=design))
    page = report()
    assert {"progress", "lineage", "arms", "calibration"} < set(sections(page))
    told = " ".join(page.inner_text("#lineage").split())
    assert "one of 3 lineages" in told
    assert "3 × reject the forecaster chose others" in told  # noqa: RUF001


def test_a_run_that_has_not_begun_or_is_within_a_round_has_a_report(desk, report):
    study = evolving(desk, "save(value=2)")
    desk.run(code=3, budget={"evaluations": 0}, **study)
    assert "lineage" not in sections(report())
    desk.run(code=3, budget={"evaluations": 1}, **study)
    assert "still to be measured" in report().inner_text("#lineage")


def test_a_long_night_gives_a_page_of_bounded_size(desk, shown):
    agent = "save(value=2); write('extra/long', ('<' * 900 + '\\n') * 900); said = '&' * 4000"
    with desk.history(desk.run(**evolving(desk, agent))["run"]) as real:
        start, keep = real.picks[:2]

        def night(count):
            picks, parent = [start], None
            for n in range(1, count + 1):
                made = pick(0, n, "memory", {"tree": str(n)}, n)
                one = replace(
                    keep,
                    round=n,
                    option=made.option,
                    key=made.key,
                    outcome=made.outcome,
                    name=str(n),
                    parent=parent,
                )
                one.retest = replace(keep.retest, metrics={"score": n}, gain=n)
                if n % 5:
                    one.decide(Ruling(Decision.INVALID, f"reason {n}"))
                else:
                    parent = str(n)
                picks.append(one)
            return MadeUp(real, picks)

        page = shown(night(1000))
        assert "200 kept changes lead" in page.inner_text("#keeps") and page.locator(".change").count() == 30
        assert "794 rarer reasons" in page.inner_text("#lineage")
        assert len(render(night(5000))) < 1.1 * len(page.content().encode()) < 2_500_000


def test_one_broken_candidate_does_not_flatten_the_picture():
    scale = Scale.without_worst(np.array([4.0] * 10 + [5.5] * 9 + [1e9]), -1, keep=np.array([5.0, 4.0]))
    assert scale.ends[0] < 4 and 5.5 < scale.ends[1] < 6


@given(st.lists(st.tuples(st.sampled_from("+- "), st.sampled_from(["-- sql", "++", "diff x", "@@", ""]))))
def test_a_diff_counts_lines_whatever_they_begin_with(body):
    heading = "diff --git a/x b/x\n--- a/x\n+++ b/x\n@@ -1 +1 @@\n"
    diff = read_diff((heading + "".join(f"{sign}{text}\n" for sign, text in body)) * 2)
    signs = [sign for sign, _ in body] * 2
    assert (diff.added, diff.removed) == (signs.count("+"), signs.count("-"))
    assert len(diff.lines) + diff.left_out == 8 + len(signs)
