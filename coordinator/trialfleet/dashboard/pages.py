"""The pages for people. Each is whole without a script, which only fetches it again to keep it current."""

import time
from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from urllib.parse import parse_qsl, quote

from markupsafe import Markup

from trialfleet.dashboard import status
from trialfleet.dashboard.actions import Form
from trialfleet.dashboard.comparing import MAX_COMPARED, compared
from trialfleet.dashboard.evaluation import render_evaluation
from trialfleet.dashboard.runs import FollowedRun, NotFound, version_of
from trialfleet.dashboard.site import Handler
from trialfleet.dashboard.views import VIEWS, View, render_view, views_of
from trialfleet.fleet.overview import fleet_overview
from trialfleet.ledger.records import ACTIVE, RunRow, State
from trialfleet.report.data import ReportData
from trialfleet.report.evaluations import IN_PROGRESS
from trialfleet.report.selection import EVERYTHING, Selection
from trialfleet.results.conversations import open_questions, state_words, steering
from trialfleet_broker.redis import RedisBroker
from trialfleet_broker.urls import masked
from trialfleet_core.designs.evolve.lineage import open_reviews
from trialfleet_core.digests import Json
from trialfleet_core.errors import BadInput, Unreachable

PAGE_SECONDS = 1.3
"""How long a page waits for what it shows. After that it is sent without, and the browser asks again."""
_REFRESH_SECONDS = 0.4
"""How much of that it waits for a run's newest records, if it has older ones."""
_AGE_SECONDS = 10
_PRELOAD_SECONDS, _LARGE_RUN = 600, 10_000
_RUNS_ON_A_PAGE = 100


class RunsPage(Handler):
    async def get(self) -> None:
        self.finish(await self.off_loop(self._render))

    def _render(self) -> str:
        runs, text = self.site.runs, self.get_query_argument("q", "")
        every = sorted(
            runs.rows(), key=lambda row: (row.state not in ACTIVE, -(row.last_run_at or row.created_at))
        )
        found = [row for row in every if text.casefold() in f"{row.id} {row.state}".casefold()]
        page = Selection.parse([("page", self.get_query_argument("page", "1"))]).page
        rows = found[(page - 1) * _RUNS_ON_A_PAGE :][:_RUNS_ON_A_PAGE]
        return self.page(
            "runs.html",
            rows=rows,
            summaries=runs.recent_summaries(rows, PAGE_SECONDS) if rows else {},
            states=Counter(row.state for row in every),
            text=text,
            page=page,
            has_more=len(found) > page * _RUNS_ON_A_PAGE,
            ledger=masked(runs.settings().ledger),
            status=status,
        )


def view_body(
    followed: FollowedRun, key: object, render: Callable[[ReportData], Markup], seconds: float = PAGE_SECONDS
) -> tuple[ReportData | None, Markup | None]:
    """The run and what `render` makes of it, as far as they are there within `seconds`."""
    deadline = time.monotonic() + seconds
    run = followed.recent(_REFRESH_SECONDS) or followed.recent(deadline - time.monotonic())
    if run is None:
        return None, None
    # An active run's views say how long things have taken, so they age even while nothing is recorded.
    age = int(time.time() / _AGE_SECONDS) if run.history.row.state in ACTIVE else None
    version = version_of(run.history.row), age
    return run, followed.views[key].get(version, lambda: render(run), deadline - time.monotonic())


def preload(followed: FollowedRun) -> None:
    """Read a run, and if it is large, draw its views, before anybody asks."""
    if (run := followed.recent(_PRELOAD_SECONDS)) and len(run.table) > _LARGE_RUN:
        for view in views_of(run):
            draw = partial(render_view, view, selection=EVERYTHING)
            view_body(followed, (view.name, EVERYTHING), draw, _PRELOAD_SECONDS)


class RunPage(Handler):
    async def get(self, run: str, name: str) -> None:
        if (view := VIEWS.get(name)) is None:
            raise NotFound(f'a run has no view "{name:.60}"')
        query = [
            pair for pair in parse_qsl(self.request.query, keep_blank_values=True) if pair[0] != "answer"
        ]
        selection = Selection.parse(query) if view.filters else EVERYTHING
        self.finish(await self.off_loop(self._view, run, view, selection))

    def _view(self, reference: str, view: View, selection: Selection) -> str:
        row = self.site.runs.row(reference)
        try:
            found = view_body(
                self.site.runs.followed(row),
                (view.name, selection),
                lambda run: render_view(view, run, selection),
            )
        except BadInput as error:
            self.set_status(400)
            run = self.site.runs.followed(row).recent(0)
            return self.framed(row, run, None, view, EVERYTHING, mistake=str(error))
        return self.framed(row, *found, view, selection)

    def framed(
        self,
        row: RunRow,
        run: ReportData | None,
        body: Markup | None,
        view: View,
        selection: Selection = EVERYTHING,
        mistake: str | None = None,
    ) -> str:
        in_progress = int(run.table.having(run.table.status, IN_PROGRESS).sum()) if run else 0
        paused = run and run.plan.evolve and row.state == State.PAUSED
        return self.page(
            "run.html",
            row=row,
            run=run,
            body=body,
            view=view,
            views=views_of(run),
            query=selection.on_page(1) if selection.narrows or selection.sort else "",
            mistake=mistake,
            answer=self.site.answers.get(self.get_query_argument("answer", "")),
            bar=status.progress_bar(row, run.summary if run else None, in_progress),
            reviews=open_reviews(run.history.picks, run.plan.metrics) if run and paused else [],
            questions=open_questions(run.history) if run and run.plan.evolve else [],
            steering=steering(run.history) if run and view.name == "agents" else [],
            state_words=state_words,
            status=status,
        )


class EvaluationPageHandler(RunPage):
    async def get(self, run: str, name: str) -> None:
        self.finish(await self.off_loop(self._evaluation, run, name))

    def _evaluation(self, reference: str, name: str) -> str:
        row = self.site.runs.row(reference)
        found = view_body(self.site.runs.followed(row), name, lambda run: render_evaluation(run, name))
        return self.framed(row, *found, VIEWS["evaluations"])


class WithSlash(Handler):
    """Relative links need a folder's address to end in a slash."""

    def get(self) -> None:
        query = f"?{self.request.query}" * bool(self.request.query)
        self.redirect(f"./{self.request.path.rpartition('/')[2]}/{query}")


class ActionHandler(Handler):
    async def post(self, run: str, action: str) -> None:
        upload = next(iter(self.request.files.get("file", ())), None)
        fields = {name: self.get_body_argument(name, strip=False) for name in self.request.body_arguments}
        form, site = Form(fields, (upload.filename, upload.body) if upload else None), self.site
        answer = await self.off_loop(lambda: site.actions.do(action, site.runs.row(run), form))
        view = {"tell": "sheet", "steer": "agents", "answer": "agents"}.get(action, "")
        self.redirect(
            f"{self.root}runs/{quote(answer.run)}/{view}?answer={site.remember(answer)}", status=303
        )


class ComparePage(Handler):
    async def get(self) -> None:
        names = list(dict.fromkeys(self.get_query_arguments("run")))
        if not 2 <= len(names) <= MAX_COMPARED:
            raise BadInput(f"tick from 2 to {MAX_COMPARED} runs in the list to compare them")
        self.finish(await self.off_loop(self._render, names))

    def _render(self, names: list[str]) -> str:
        runs = self.site.runs
        rows = list({(row := runs.row(name)).id: row for name in names}.values())
        content = self.site.shared_views[tuple(row.id for row in rows)].get(
            list(map(version_of, rows)),
            lambda: compared([runs.followed(row).now() for row in rows]),
            PAGE_SECONDS,
        )
        return self.page("compare.html", runs=rows, content=content)


class FleetPage(Handler):
    async def get(self) -> None:
        self.finish(await self.off_loop(self._render))

    def _render(self) -> str:
        runs = self.site.runs
        rows, url = runs.rows(), runs.settings().broker
        fleet = url and self.site.shared_views["fleet"].get(
            time.time(), lambda: _fleet(url, rows), PAGE_SECONDS
        )
        active = [row for row in rows if row.state in ACTIVE]
        return self.page("fleet.html", has_broker=bool(url), fleet=fleet, active=active)


@cache
def _broker(url: str) -> RedisBroker:
    return RedisBroker(url)


def _fleet(url: str, rows: list[RunRow]) -> Json:
    try:
        return fleet_overview(_broker(url), rows)
    except (Unreachable, BadInput) as error:
        return {"error": str(error)}
