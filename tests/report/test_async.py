"""Reports of runs of the async design."""

import random
import re

import numpy as np
import pytest

from support.desk import scored_with_later_cost
from support.reports import MadeUp, cells, sections
from support.servers import wait_for
from trialfleet.report.data import ReportData
from trialfleet.report.page import render
from trialfleet.report.sections.evidence import e_values
from trialfleet.report.sections.search import trace_of
from trialfleet_core.designs.asynchronous.picks import Pick
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.space.options import Option

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")


def design(**keys):
    return {"kind": "async", "parallel": 1, "sample": 4, **keys}


def legend(page, section):
    return page.locator(f"#{section} .legend li").all_inner_texts()


def test_a_finished_search_shows_its_verdict_its_progress_and_the_evidence(desk, report):
    rows = (f"{x},{y},{-((x - 9) ** 2) - (y - 12) ** 2}" for x in range(30) for y in range(30))
    desk.write("table.csv", "\n".join(["x,y,score", *rows]))
    summary = desk.run(
        options={"file": "table.csv"}, forecaster={"kind": "gp"}, design=design(sample=10, evaluations=70)
    )
    page = report()
    assert sections(page)[:7] == [
        "answer",
        "search",
        "ranking",
        "evidence",
        "calibration",
        "parameters",
        "parallel",
    ]
    answer = page.inner_text("#answer")
    assert "Yes, it helps" in answer and "does not show that the best result is better" in answer
    assert legend(page, "search") == ["best so far", "sample", "memory", "placebo", "neutral"]
    assert page.locator("#search use").count() == 70
    assert list(cells(page, "#coverage")) == ["memory", "placebo", "neutral"]
    with desk.history("small") as history:
        paths, trace = e_values(ReportData(history)), trace_of(ReportData(history))
    assert trace.best[-1] == summary["best"]["metrics"]["score"] and (np.diff(trace.best) >= 0).all()
    for row in summary["verdict"]["comparisons"]:
        n, e_value, effect, _, p = cells(page, "#evidence")[row["against"]]
        assert (int(n), e_value, effect) == (row["n"], f"{row['e_value']:.3g}", f"{row['effect']:+.2f}")
        path = paths[row["against"]][:, 0]
        assert (len(path), path[0], path[-1], p) == (row["n"] + 1, 1, row["e_value"], f"{1 / path.max():.2g}")


def test_an_active_search_with_no_limit_shows_the_verdict_so_far(desk, report):
    study = desk.study(evaluator=desk.program(), design=design())
    run = desk.call("submit", study, "--json").json["run"]
    assert "Not yet known" in report().inner_text("#answer")
    desk.shut_gate(after=14)
    desk.start("run", study)
    wait_for(lambda: desk.row(run).evaluations == 14)
    page = report()
    assert "running, with 14 evaluations made" in page.inner_text(".notice")
    assert "So far: inconclusive" in page.inner_text("#answer")
    assert list(cells(page, "#evidence")) == ["placebo", "neutral"]


def test_inherited_outcomes_outside_the_space_or_without_a_metric_are_never_the_best(desk, report):
    grid = {"x": list(range(8)), "y": [0, 1, 2]}
    evaluator = desk.program(scored_with_later_cost("x + y / 10", "x * y"))
    study = {"options": {"grid": grid}, "evaluator": evaluator}
    desk.run(**study, design=design(first=[{"x": 7, "y": 2}, {"x": 0, "y": 0}], evaluations=12))
    grid["x"].pop()
    desk.write("costs", "")
    summary = desk.run(**study, metrics={"score": "max", "cost": "min"}, design=design(evaluations=18))
    page = report()
    assert "evidence" not in sections(page) and "Untested" in page.inner_text("#answer")
    assert "6 evaluations" in page.inner_text("#answer") and "inherited 12 more" in page.inner_text("#answer")
    assert legend(page, "search") == ["best so far", "inherited", "memory"]
    assert "A ring cannot be the best" in page.inner_text("#search")
    assert "Left out: 12 options" in page.inner_text("#pareto")
    with desk.history("small") as history:
        trace = trace_of(ReportData(history))
    assert np.nanmax(trace.best) == summary["best"]["metrics"]["score"] < trace.values[0] == 7.2

    desk.run(**study, metrics={"cost": "min"}, design=design(evaluations=24))
    page = report()
    assert "Not drawn: 12 evaluations" in page.inner_text("#search")
    assert "of the 12 measured options" in page.inner_text("#parameters")
    assert not page.locator("#parameters .failed").count()


def test_a_search_in_which_nothing_succeeds_groups_reasons_by_their_first_line(desk, report):
    ending = 'print("detail", "abcdefgh"[x], file=sys.stderr); raise ValueError("no luck")'
    desk.run(evaluator=desk.program(ending), design=design(evaluations=20, failures=4), code=3)
    page = report()
    assert "Paused, with 4 of 20 evaluations" in page.inner_text(".notice")
    assert not {"search", "evidence"} & set(sections(page))
    [cause] = page.locator(".causes li").all()
    assert "no luck" in cause.locator(".verbatim").inner_text() and cause.locator(".member").count() == 4
    assert (
        "\n" not in cause.locator(".verbatim").inner_text()
        and "detail" in cause.locator("pre").first.inner_text()
    )


def test_a_lab_run_has_a_report_between_sheets(desk, report):
    desk.run(evaluator={"kind": "manual"}, design=design(parallel=4), code=3)
    assert "Nothing has been measured yet" in report().inner_text("#answer")
    ids = [line.split(",")[0] for line in desk.call("ask", "small").out.splitlines()[1:]]
    told = (f"{one},{score}" for one, score in zip(ids, (1, 3, "failed"), strict=False))
    desk.write("sheet.csv", "\n".join(["id,score", *told]))
    desk.call("tell", "small", "sheet.csv")
    page = report()
    assert page.inner_text(".metrics dd") == "3"
    assert legend(page, "search") == ["best so far", "sample", "failed"]


def test_the_page_stops_growing_and_shows_the_evidence_of_harm(desk):
    """The placebo's picks always win and the neutral arm's always tie, so only one control is decided."""

    def picks(total):
        rng, made = random.Random(1), []
        for n in range(total):
            arm = ("memory", "memory", "memory", "placebo", "neutral")[n % 5]
            outcome = Outcome("ok", {"score": 2.0 if arm == "placebo" else 1.0})
            one = Pick("evaluate", 0, n // 5 + 1, arm, Option.of({"x": rng.random()}), str(n), outcome)
            if n < 1000:
                one.comparison, one.control_of = n // 5 + 1, [arm] * (arm != "memory")
            made.append(one)
        return made

    with desk.history(desk.run(design=design(evaluations=6, controls=400))["run"]) as real:
        small, large = (render(MadeUp(real, picks(total))) for total in (2000, 6000))
    assert len(large) < 1.05 * len(small) < 1_000_000
    assert "memory is worse after 200 comparisons" in large and "e-value for harm" in large
    assert not re.search(r"\b(nan|inf)\b", large.partition("<main>")[2])
