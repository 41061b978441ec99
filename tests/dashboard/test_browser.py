"""The dashboard in Chromium. One server and one browser serve all these tests."""

import csv
import io
import re

import pytest
from playwright.sync_api import expect

from support.dashboard import Dashboard
from support.desk import Desk
from support.model_server import ModelServer, learner
from support.reports import SPILLING, chromium
from support.repos import evolving
from support.servers import wait_for

HOSTILE = "<img src=x onerror=alert(1)>"
TRAINING = f"""
print({HOSTILE!r}, file=sys.stderr)
if x == 3: sys.exit("no luck with " + y)
for step in range(1, 5):
    print(json.dumps({{"step": step, "score": step - x}}), flush=True)
open("model.html", "w").write({HOSTILE!r})
print(json.dumps({{"score": 4 - x, "cost": len(y) - x}}))
"""


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    desk = Desk(tmp_path_factory.mktemp("desk"))
    desk.run(
        name="trained",
        options={"grid": {"x": [0, 1, 2, 3], "y": ["plain", HOSTILE]}},
        metrics={"score": "max", "cost": "min"},
        evaluator=desk.program(TRAINING, artifacts=["model.html"]),
        design={"kind": "async", "parallel": 1, "sample": 8, "evaluations": 8},
        prune={"grace": 2, "factor": 2},
    )
    yield desk
    desk.close()


@pytest.fixture(scope="module")
def site(desk):
    return Dashboard(desk)


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=120_000)
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, site):
    """It insists that no page complains, asks another host, or makes the server raise."""
    page, complaints = browser.new_page(base_url=site.url, viewport={"width": 1200, "height": 1400}), []
    page.set_default_timeout(120_000)
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda what: complaints.append(str(what)))
    page.on("request", lambda request: request.url.startswith(site.url) or complaints.append(request.url))
    yield page
    page.close()
    assert complaints == [] and "Traceback" not in site.process.err


def visit(page, path):
    page.goto(path)
    expect(page.locator("[aria-busy]")).to_have_count(0)


def act(page, name):
    """By keyboard: open the action, and confirm it."""
    page.locator(f"#{name} summary").press("Enter")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    page.wait_for_selector("#answer-notice.good")


def test_every_view_has_an_address_fits_a_phone_and_keeps_text_as_text(page, desk, site):
    desk.run(name="other")
    visit(page, "/runs/trained")
    views = page.locator(".tabs a").evaluate_all("all => all.map(one => one.href)")
    assert [view.rpartition("/")[2] for view in views] == [
        *(
            "",
            "evaluations",
            "curves",
            "parameters",
            "pareto",
            "verdict",
            "forecasts",
            "timeline",
            "failures",
            "record",
        )
    ]
    page.set_viewport_size({"width": 340, "height": 700})
    for path in (*views, "/", "/fleet", "/compare?run=trained&run=other"):
        visit(page, path)
        assert page.evaluate(SPILLING) == [] and not page.locator("main img").count(), path
    assert page.locator(".sides-of-runs thead th").count() == 2 and page.locator("figure").count() == 1
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light
    assert f"no luck with {HOSTILE}".replace("<", "&lt;")[:20] in site.page("/runs/trained/failures")
    assert site.get("/runs/trained/nothing").status == site.get("/runs/nobody/").status == 404
    wait_for(lambda: "is a number" in site.get("/runs/trained/evaluations?params.x=many").text)


def test_the_table_sorts_and_filters_and_the_pictures_are_linked_to_it(page, desk):
    lines, rows = desk.export("trained"), page.locator("#evaluations tbody tr")
    visit(page, "/runs/trained/parameters")
    page.locator("#evaluations th a", has_text="#").first.press("Enter")
    expect(rows.locator("th")).to_have_text([f"#{n}" for n in range(1, 9)])
    assert page.evaluate("document.activeElement.parentElement.ariaSort") == "ascending"

    box = page.locator("#parallel .plot > svg").bounding_box()
    page.mouse.move(box["x"] + box["width"] / 8, box["y"] + box["height"] / 2)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] / 8, box["y"] + box["height"], steps=2)
    page.mouse.up()
    expect(rows).to_have_count(4)
    assert page.locator("#parallel [data-id]").count() == 4
    page.select_option("[name=column]", "params.y")
    page.fill("[name=value]", HOSTILE)
    page.press("[name=value]", "Enter")
    expect(rows).to_have_count(2)
    rows.first.hover()
    expect(page.locator("#parallel .lit")).to_have_count(1)
    page.click(".tabs a:text('Curves')")
    expect(rows).to_have_count(2)

    visit(page, "/runs/trained/curves")
    assert any(line["status"] == "pruned" for line in lines) and "pruned" in page.inner_text(
        "#curves .legend"
    )
    visit(page, "/runs/trained/pareto")
    page.locator("#pareto .plot a").last.hover()
    expect(page.locator("#tip")).to_contain_text("score = ")
    page.locator("#pareto .plot a").last.click()
    expect(page.locator("#logs")).to_contain_text(HOSTILE)
    assert page.locator("#steps figure").count() == page.locator("#attempts tbody tr").count() == 1
    with page.expect_download() as download:
        page.click("#artifacts a")
    assert download.value.suggested_filename == "model.html" and download.value.path().read_text() == HOSTILE
    with desk.history("trained") as history:
        assert page.request.get(f"{page.url}/file?digest={history.row.plan}").status == 404


def test_a_run_is_followed_live_and_can_be_cancelled_resumed_and_finished(page, desk):
    design = {"kind": "async", "parallel": 1, "sample": 4}
    study = desk.study(name="live", evaluator=desk.program(), design=design)
    desk.shut_gate(after=len(desk.starts()) + 2)
    visit(page, "/")
    page.check("[value^=trained]")
    desk.call("submit", study)
    expect(page.locator("tr[id^=run-live]")).to_contain_text("no coordinator has taken it yet")
    assert page.locator(":checked").get_attribute("value").startswith("trained")

    page.click("tr[id^=run-live] a")
    running = desk.start("run", study)
    expect(page.locator(".wide-tile")).to_contain_text(re.compile("2 ok.*1 in progress"))
    act(page, "cancel")
    running.finish(None)
    assert desk.row("live").state == "cancelled"
    act(page, "resume")
    expect(page.locator("#running tbody tr")).to_have_count(1)
    act(page, "finish")
    desk.open_gate()
    expect(page.locator("h1 .state")).to_have_text("finished")


def test_a_lab_sheet_is_downloaded_and_told(page, desk):
    design = {"kind": "async", "parallel": 3, "sample": 6}
    desk.run(name="lab", evaluator={"kind": "manual"}, design=design, code=3)
    visit(page, "/runs/lab/sheet")
    with page.expect_download() as download:
        page.click("text=CSV sheet")
    ids = [row["id"] for row in csv.DictReader(io.StringIO(download.value.path().read_text("utf-8-sig")))]

    def upload(score):
        sheet = f"id,score\n{ids[0]},{score}\n".encode()
        page.set_input_files("[type=file]", {"name": "plate.csv", "mimeType": "text/csv", "buffer": sheet})
        page.click("#tell button")

    upload("lots")
    expect(page.locator("#answer-notice.bad")).to_contain_text(re.compile("plate.csv.*Nothing was recorded"))
    upload(7)
    expect(page.locator("#answer-notice.good")).to_contain_text("Took 1 new result")
    expect(page.locator("#tiles")).to_contain_text("1 ok")
    expect(page.locator("#sheet")).not_to_contain_text(ids[0])


def test_a_change_is_read_and_approved(page, desk):
    metrics = {"score": "max", "size": {"goal": "min", "at_most": 5}}
    desk.run(code=3, **evolving(desk, "save(value=9, size=10)", metrics=metrics) | {"name": "evolved"})
    visit(page, "/runs/evolved/changes")
    page.click("#approve a")
    expect(page.locator("#change .diff")).to_contain_text("+size=10")
    page.go_back()
    page.locator("#approve [type=radio]").first.check()
    page.click("#approve button")
    expect(page.locator("h1 .state")).to_have_text("finished")
    assert [line["decision"] for line in desk.export("evolved") if line.get("approved")] == ["keep"]


def test_a_pick_shows_the_model_calls_that_led_to_it(desk, site):
    with ModelServer(learner) as server:
        model = {"kind": "llm", "model": "m", "base_url": server.url, "price": {"input": 3, "output": 15}}
        design = {"kind": "async", "parallel": 1, "sample": 2, "evaluations": 3}
        desk.run(name="asked", options={"grid": {"x": [0, 1], "y": [0, 1]}}, forecaster=model, design=design)
    listing = site.page("/runs/asked/evaluations?origin=memory")
    text = site.page("/runs/asked/" + re.search(r'href="(evaluations/\w+)"', listing)[1])
    assert "by the forecast task before this pick" in text and "<small>reply</small>" in text
    assert "model call" in text.partition('id="tabs"')[0]
