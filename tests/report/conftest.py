import pytest

from support.desk import Desk
from support.reports import chromium, opened
from trialfleet.report.page import render


@pytest.fixture(scope="module")
def browser():
    """Not for the whole session: Playwright keeps an event loop running, which would upset other tests."""
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    page = browser.new_page(offline=True)
    yield page
    page.close()


@pytest.fixture
def report(desk, page):
    """Write a run's report with the command, and open it."""

    def report(run="small"):
        desk.call("report", run, "-o", "report.html")
        return opened(page, desk.folder / "report.html")

    return report


@pytest.fixture
def shown(tmp_path, page):
    def shown(history):
        (path := tmp_path / "report.html").write_text(render(history), encoding="utf-8")
        return opened(page, path)

    return shown


@pytest.fixture(scope="session")
def real(tmp_path_factory):
    """The history of a small finished run of three arms, which maximises `score`."""
    desk = Desk(tmp_path_factory.mktemp("real"))
    with desk.history(desk.run()["run"]) as history:
        yield history
