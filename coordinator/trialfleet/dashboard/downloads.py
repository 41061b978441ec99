"""Files that the dashboard gives out. All are saved by the browser, and none is shown."""

import io
from collections.abc import Iterator
from contextlib import suppress

from tornado.iostream import StreamClosedError

from trialfleet.dashboard.evaluation import EvaluationPage
from trialfleet.dashboard.runs import NotFound
from trialfleet.dashboard.site import Handler
from trialfleet.lab.measurements import ManualRun
from trialfleet.report.page import render
from trialfleet.results.artifacts import files_of
from trialfleet.results.cases import case_table
from trialfleet.results.exports import evaluation_lines, flattened
from trialfleet_core.errors import BadInput, TrialfleetError
from trialfleet_core.tables.writer import write_table

RUN_FILES = ("report.html", "evaluations.csv", "cases.csv", "sheet.csv", "sheet.xlsx")


class RunFile(Handler):
    async def get(self, run: str, name: str) -> None:
        row = await self.off_loop(self.site.runs.row, run)
        body = await self.off_loop(self._contents, row.id, name)
        self.as_download(f"{row.id}-{name}")
        self.finish(body)

    def _contents(self, run: str, name: str) -> bytes:
        runs = self.site.runs
        if name.startswith("sheet"):
            return ManualRun(runs.ledger(), run).sheet("csv" if name == "sheet.csv" else "xlsx")
        history = runs.followed(runs.row(run)).history()
        if name == "report.html":
            return render(history).encode()
        if name == "cases.csv":
            names, rows = case_table(history)
        else:
            names, rows = flattened(history, evaluation_lines(history))
        write_table(rows, names, "csv", out := io.BytesIO())
        return out.getvalue()


class EvaluationFile(Handler):
    """An artifact, by its `name`, or a log or a patch, by its `digest`."""

    async def get(self, run: str, evaluation: str) -> None:
        name, pieces = await self.off_loop(self._open, run, evaluation)
        piece = await self.off_loop(next, pieces, None)
        self.as_download(name)
        try:
            while piece is not None:
                self.write(piece)
                await self.flush()
                piece = await self.off_loop(next, pieces, None)
        except (TrialfleetError, StreamClosedError):
            # Ending the reply in the ordinary way would pass off a part of a damaged file as the whole.
            with suppress(StreamClosedError):
                self.detach().close()

    def _open(self, run: str, evaluation: str) -> tuple[str, Iterator[bytes]]:
        runs = self.site.runs
        page = EvaluationPage(runs.followed(runs.row(run)).now(), evaluation)
        if digest := self.get_query_argument("digest", ""):
            if (found := next((one for one in page.attachments if one.digest == digest), None)) is None:
                raise NotFound("this evaluation recorded nothing with that digest")
            return f"{evaluation}-{found.name}.txt", iter([page.history.payload(digest)])
        if (files := files_of(page.history, page.evaluation)) is None:
            raise NotFound("this evaluation left no files")
        try:
            return (name := self.get_query_argument("name", strip=False)), files.read(name)
        except BadInput as error:
            raise NotFound(str(error)) from None
