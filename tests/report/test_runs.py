"""Reports of real runs, written by the command and opened in Chromium."""

import shlex
import sys

from support.model_server import ModelServer, learner, prompt_of
from support.reports import cells, sections
from support.servers import wait_for

NAMES = ["<script>alert(1)</script>", "=1+1", "$(x)", "$x^2$", '"><img src=x>', "$\\frac{$ 漢字 {{7*7}}"]


def test_a_finished_run_gives_its_answer_then_pictures_then_a_command_that_verifies(desk, report):
    summary = desk.run(forecaster={"kind": "gp"}, design={"replicates": 6, "sample": 8})
    page = report()
    assert sections(page) == [
        "answer",
        "progress",
        "ranking",
        "arms",
        "calibration",
        "parameters",
        "parallel",
        "slots",
        "timeline",
        "failures",
        "evaluations",
        "record",
    ]
    answer = page.inner_text("#answer")
    assert summary["verdict"]["result"] == "helps"
    assert "Yes, it helps" in answer and "No baseline" in answer and "120 evaluations" in answer
    assert float(page.inner_text(".metrics dd")) == summary["best"]["metrics"]["score"]
    assert page.locator(".best .pairs dd").all_inner_texts() == [
        str(v) for v in summary["best"]["params"].values()
    ]
    for row in summary["verdict"]["comparisons"]:
        effect, _, p = cells(page, ".tests")[f"memory against {row['against']}"]
        assert (effect, p) == (f"{row['effect']:+.2f}", f"{row['p']:.2g}")
    assert list(cells(page, "#coverage")) == ["memory", "placebo", "neutral"]
    assert page.locator("#arms figure").first.locator("use").count() == 6
    assert (
        page.locator("section:has(figure)").count()
        == page.locator("section:has(figure):has(.caption)").count()
    )
    program, *arguments = shlex.split(page.inner_text("#record pre"))
    assert program == "trialfleet" and summary["head"] in arguments
    assert "verifies" in desk.call(*arguments).out


def test_a_hundred_replicates_without_an_effect_are_not_promised_a_verdict(desk, report):
    desk.run(design={"replicates": 100, "rounds": 1})
    page = report()
    assert "Inconclusive" in page.inner_text("#answer")
    assert "about zero" in page.inner_text("#settling")
    assert page.locator("#arms figure").first.locator("use").count() == 100


def test_one_replicate_is_untested_and_has_no_p_value(shown, real):
    page = shown(real)
    assert "Untested" in page.inner_text("#answer")
    assert "may be luck" in page.inner_text("#arms")
    assert not page.locator(".tests").count()


def test_the_page_forbids_scripts_and_requests(shown, real):
    page = shown(real)
    assert not page.locator("script, [style], [src]").count()
    refused = page.evaluate("""() => new Promise(done => {
        const seen = new Set();
        document.addEventListener('securitypolicyviolation', event => {
            if (seen.add(event.effectiveDirective).size == 2) done([...seen].sort());
        });
        document.body.append(Object.assign(document.createElement('script'), {text: 'window.ran = 1'}));
        document.body.append(Object.assign(new Image(), {src: 'beside.png'}));
        if (window.ran) done('the script ran');
    })""")
    assert refused == ["img-src", "script-src-elem"]


def test_a_queued_run_says_what_it_waits_for(desk, report):
    desk.call("submit", desk.study())
    page = report()
    assert sections(page) == ["answer", "record"]
    assert "no coordinator has taken it yet" in page.inner_text(".notice")
    assert "Nothing has been measured yet" in page.inner_text("#answer")


def test_a_running_run_shows_progress_and_withholds_its_verdict(desk, report):
    desk.shut_gate(after=16)
    study = desk.study(
        evaluator=desk.program(), design={"replicates": 2, "sample": 2, "batch": 1, "rounds": 3}
    )
    run = desk.call("submit", study, "--json").json["run"]
    desk.start("run", study, "--workers", 1)
    wait_for(lambda: desk.row(run).evaluations == 16)
    page = report()
    assert "running, with 16 of 22 evaluations" in page.inner_text(".notice")
    assert "Not yet known" in page.inner_text("#answer")
    assert {"progress", "arms"} <= set(sections(page))
    assert not page.locator(".tests").count()
    desk.open_gate()


def test_a_run_paused_by_failures_alone_groups_them_by_cause(desk, report):
    ending = 'sys.exit(f"no luck at {x}, {y}" if x % 2 else 3)'
    desk.run(evaluator=desk.program(ending), design={"sample": 8}, code=3)
    page = report()
    assert "nothing succeeded in the sample" in page.inner_text(".notice")
    assert "No option has succeeded" in page.inner_text("#answer")
    assert "progress" not in sections(page)
    odd = sum(line["params"]["x"] % 2 for line in desk.export("small"))
    causes = {"luck" in text: int(text.split()[0]) for text in page.locator(".causes li").all_inner_texts()}
    assert causes == {True: odd, False: 8 - odd}


def test_one_arm_and_no_rounds_show_the_sample(desk, report):
    desk.run(design={"arms": ["memory"], "rounds": 0, "sample": 12})
    page = report()
    assert sections(page) == [
        "answer",
        "progress",
        "ranking",
        "parameters",
        "parallel",
        "slots",
        "timeline",
        "failures",
        "evaluations",
        "record",
    ]
    assert page.inner_text("#progress .legend") == "sample"


def test_names_stay_text_in_every_section(desk, report):
    metrics = {NAMES[0]: "max", NAMES[3]: {"goal": "min", "at_most": 5}}
    ending = f"""
    if y == 0: sys.exit(x)
    print(json.dumps({{{NAMES[0]!r}: y + len(x), {NAMES[3]!r}: y}}))
    """
    grid = {"x": [*NAMES, "\u202eturned" + "W" * 300], "y": [0, 1, 2], NAMES[5]: [True, False]}
    design = {"sample": 20, "rounds": 1, "arms": ["memory"]}
    desk.run(options={"grid": grid}, metrics=metrics, evaluator=desk.program(ending), design=design)
    page = report()
    assert not page.locator("script, img").count()
    assert all(name in page.inner_text("#parameters") for name in NAMES)
    assert f"{NAMES[0]} against {NAMES[3]}" in page.inner_text("#pareto figcaption")
    assert any(name in page.inner_text("#failures") for name in NAMES)
    assert "\\u202eturned" in page.inner_text("#answer") and "\u202e" not in page.content()


def test_a_confirmed_winner_stands_beside_its_baseline_and_sealed_scores(desk, report):
    desk.write("holdout/cases", "1")
    desk.write(
        "bench.py",
        """
        import json, sys
        request = json.load(sys.stdin)
        score = request["params"]["x"] - 50 * (request["cases"] == "sealed")
        print(json.dumps({"score": score + request["seed"] % 9 / 99}))
        """,
    )
    command = {"kind": "command", "command": [sys.executable, "-S", "bench.py"], "files": ["bench.py"]}
    best = desk.run(
        options={"grid": {"x": {"min": 1.0, "max": 100.0}}, "baseline": {"x": 1.0}},
        evaluator=command | {"sealed": ["holdout/**"], "isolation": "bubblewrap"},
        design={"arms": ["memory"], "sample": 10, "rounds": 0, "confirm": {"top": 1, "repeats": 2}},
    )["best"]
    page = report()
    assert page.locator(".replies .headline").first.inner_text() == "Yes"
    assert "It beats the baseline" in page.inner_text("#answer")
    sides = (best["search_metrics"], best["metrics"], best["versus_baseline"]["metrics"])
    assert cells(page, ".sides") == {"score": [f"{side['score']:.6g}" for side in sides]}
    assert " to " in page.locator("#parameters tbody th").first.inner_text()


def test_models_get_cards_and_a_leaderboard_with_cost_and_corrected_p_values(desk, report):
    def script(request):
        answer = learner(request)
        for card in answer["cards"] if prompt_of(request)["task"] == "reflect" else ():
            card["text"] = card["text"][:-1] + ', "note": "<script>alert(1)</script>"}'
        return answer

    with ModelServer(script) as server:
        model = {"kind": "llm", "model": "m", "base_url": server.url, "price": {"input": 3, "output": 15}}
        summary = desk.run(
            options={"grid": {"x": [0, 1, 2, 3], "y": [0, 1, 2]}},
            arms={"model": {"forecaster": model}},
            design={"replicates": 5, "rounds": 1},
        )
    page = report()
    spent = summary["spent_by_arm"]["model"]
    assert cells(page, "#leaderboard")["model"][-4:] == [
        str(spent["model_calls"]),
        f"{spent['tokens']:,}",
        f"${spent['usd']}",
        "0",
    ]
    pairs = {
        f"{row['arm']} against {row['against']}": f"{row['p']:.2g}" for row in summary["verdict"]["pairs"]
    }
    assert {pair: row[-1] for pair, row in cells(page, "details .tests").items()} == pairs
    assert f"${summary['spent']['usd']}" in page.inner_text("#answer")
    assert NAMES[0] in page.inner_text("#cards blockquote")


def test_the_file_is_named_after_the_run_and_kept_when_the_run_is_unknown(desk):
    run = desk.call("submit", desk.study(), "--json").json["run"]
    desk.call("report", "small")
    written = (desk.folder / f"{run}.html").read_bytes()
    assert 'no run "large"' in desk.call("report", "large", "-o", f"{run}.html", code=2).err
    assert (desk.folder / f"{run}.html").read_bytes() == written
    assert "nowhere/report.html" in desk.call("report", "small", "-o", "nowhere/report.html", code=2).err
