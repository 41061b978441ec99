"""The routes for programs. They always give a run exactly as it is."""

from trialfleet.dashboard.site import JsonHandler
from trialfleet.results.exports import evaluation_lines
from trialfleet_core.digests import Json
from trialfleet_core.errors import BadInput, Corrupt


class RunsApi(JsonHandler):
    async def get(self) -> None:
        runs = self.site.runs
        self.write_json(await self.off_loop(lambda: [runs.summarised(row).summary for row in runs.rows()]))


class RunApi(JsonHandler):
    async def get(self, run: str) -> None:
        runs = self.site.runs
        summary = await self.off_loop(lambda: runs.summarised(runs.row(run)).summary)
        if "error" in summary:
            raise Corrupt(summary["error"])
        self.write_json(summary)


class EvaluationsApi(JsonHandler):
    async def get(self, run: str) -> None:
        after = self.get_query_argument("after", "0")
        if not (after.isdecimal() and len(after) < 100):
            raise BadInput(f'after must be a whole number from 0, not "{after:.40}"')
        self.write_json(await self.off_loop(self._lines, run, int(after)))

    def _lines(self, run: str, after: int) -> list[Json]:
        runs = self.site.runs
        return evaluation_lines(runs.followed(runs.row(run)).history(), after)
