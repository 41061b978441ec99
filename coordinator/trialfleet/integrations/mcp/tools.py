"""The tools. Their docstrings and annotations are what an agent reads."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

import anyio
from anyio.to_thread import run_sync
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import Field

from trialfleet.fleet.settings import Settings
from trialfleet.integrations.mcp import answers, changes
from trialfleet.ledger.records import ACTIVE, RunRow
from trialfleet.ledger.store import Ledger
from trialfleet.planning.earlier import EarlierRuns, Flags
from trialfleet.planning.planner import Planned, plan_file
from trialfleet.results.branch import update_branch
from trialfleet.results.conversations import open_questions
from trialfleet.results.history import History
from trialfleet.results.logs import Selection, log_lines
from trialfleet.scheduler import reviews, running, steering
from trialfleet_core.errors import BadInput, TrialfleetError

MAX_WAIT_SECONDS = 50
"""Clients commonly give up on a call after a minute."""
_POLL_SECONDS = 0.2

_Name = Annotated[str, Field(max_length=4096, pattern=r"^[^\x00]*$")]
Study = Annotated[
    _Name, Field(description="The path of a study's TOML file, absolute or from the server's folder.")
]
Run = Annotated[_Name, Field(description="A run's id, or a study's name for its most recently started run.")]
Offset = Annotated[int, Field(ge=0, description="The `next_offset` of the page before.")]
Fresh = Annotated[bool, Field(description="Async design: keep no results of the study's last run.")]
KeepResults = Annotated[bool, Field(description="Async design: keep them although the evaluator changed.")]
RetryFailed = Annotated[bool, Field(description="Async design: measure failed options again.")]


@contextmanager
def _as_tool_error() -> Iterator[None]:
    """The SDK shows the client the message of a `ToolError` only."""
    try:
        yield
    except (TrialfleetError, OSError) as error:
        raise ToolError(str(error)[: answers.MAX_BYTES]) from None


class Tools:
    def __init__(self, ledger: Ledger, settings: Settings) -> None:
        self._ledger, self._settings = ledger, settings

    def check(
        self,
        study: Study,
        fresh: Fresh = False,
        keep_results: KeepResults = False,
        retry_failed: RetryFailed = False,
    ) -> dict[str, Any]:
        """Validate a study, and show how it is read and the most that it can cost. Runs nothing."""
        with _as_tool_error():
            return answers.checked(self._plan(study, Flags(fresh, keep_results, retry_failed)))

    def submit(
        self,
        study: Study,
        fresh: Fresh = False,
        keep_results: KeepResults = False,
        retry_failed: RetryFailed = False,
    ) -> dict[str, Any]:
        """Start a study's run and return at once. It executes the study's programs and pays for its models.

        Submitting the same study again continues its run if that is paused or cancelled, and repeats no work.
        """
        with _as_tool_error():
            planned = self._plan(study, Flags(fresh, keep_results, retry_failed))
            warnings = list(planned.warnings)
            row = running.submit(self._ledger, planned, warnings.append)
            return answers.fitted({**answers.progress(row), "warnings": warnings})

    def status(self, run: Run | None = None) -> dict[str, Any]:
        """Show a run's state, best option, verdict and cost. With no run, list the latest runs."""
        with _as_tool_error():
            if run is None:
                return answers.listing(self._ledger.runs())
            return answers.summary(self._history(run))

    async def wait(
        self,
        run: Run,
        seconds: Annotated[
            float, Field(ge=0, description=f"More than {MAX_WAIT_SECONDS} is treated as {MAX_WAIT_SECONDS}.")
        ] = 20,
    ) -> dict[str, Any]:
        """Wait until a run finishes, pauses, fails or is cancelled; `wait` is then "done".

        If the time is up first, `wait` is "pending". That is not an error: the run goes on, so call again.
        If an agent is waiting for an `answer`, this returns at once, with its `questions`.
        """
        with _as_tool_error():
            row = await run_sync(self._ledger.run, run)
            with anyio.move_on_after(min(seconds, MAX_WAIT_SECONDS)):
                while row.state in ACTIVE and not await run_sync(self._questions, row):
                    await anyio.sleep(_POLL_SECONDS)
                    row = await run_sync(self._ledger.run, row.id, abandon_on_cancel=True)
            if row.state in ACTIVE:
                asked = {"questions": found} if (found := await run_sync(self._questions, row)) else {}
                return {"wait": "pending", **answers.fitted(answers.progress(row) | asked)}
            # Its coordinator may be on a machine without the repository.
            await run_sync(update_branch, self._ledger, row.id)
            return {"wait": "done", **await run_sync(answers.summary, History(self._ledger, row))}

    def results(
        self,
        run: Run,
        order: Literal["best", "picked"] = "best",
        limit: Annotated[int, Field(ge=1, le=answers.MAX_ROWS)] = 20,
        offset: Offset = 0,
    ) -> dict[str, Any]:
        """Give a page of a run's evaluations so far: best first by the first metric, or as they were picked.

        With noisy measurements the top row is probably too good, since it is the best of many.
        `status` gives the option that the run itself chose as best.
        """
        with _as_tool_error():
            return answers.page(self._history(run), order == "best", offset, limit)

    def logs(
        self,
        run: Run,
        option: Annotated[_Name | None, Field(description="Only the evaluations of this option.")] = None,
        failed: Annotated[bool, Field(description="Only what failed or timed out.")] = False,
        calls: Annotated[
            bool, Field(description="Also every model call, with its prompt and reply.")
        ] = False,
        offset: Offset = 0,
    ) -> dict[str, Any]:
        """Give a page of programs' output, agents' conversations, and attempts that failed."""
        with _as_tool_error():
            lines = log_lines(history := self._history(run), Selection(failed, option, calls))
            return answers.text_page(history, (f"{line}\n" for line in lines), offset)

    def diff(self, run: Run, candidate: _Name | None = None, offset: Offset = 0) -> dict[str, Any]:
        """Give a page of one candidate's patch, or with no candidate of the kept patches, oldest first.

        `results` and the `reviews` of `status` name the candidates.
        """
        with _as_tool_error():
            return answers.text_page(
                history := self._history(run), changes.patches(history, candidate), offset
            )

    def steer(
        self,
        run: Run,
        text: str,
        now: Annotated[bool, Field(description="Interrupt the agents' present turns.")] = False,
    ) -> dict[str, Any]:
        """Queue a message for the run's running agents and every later proposal. It is recorded."""
        with _as_tool_error():
            return steering.steer(self._ledger, self._ledger.run(run), text, now)

    def answer(
        self, run: Run, question: Annotated[_Name, Field(description="The `id` of the question.")], text: str
    ) -> dict[str, Any]:
        """Answer one of the `questions` that `status` lists. One for permission takes "allow" or "refuse"."""
        with _as_tool_error():
            return answers.fitted(steering.answer(self._ledger, self._ledger.run(run), question, text))

    def approve(
        self,
        run: Run,
        candidate: Annotated[_Name | None, Field(description="One of the `reviews` of `status`.")] = None,
        none: Annotated[bool, Field(description="Decline every candidate.")] = False,
    ) -> dict[str, Any]:
        """Keep a candidate that awaits review, with those that it was built on, and decline the others.

        Read it with `diff` first. The run then goes on, so call `wait`.
        """
        with _as_tool_error():
            if (candidate is not None) == none:
                raise BadInput("give either a candidate, or none = true to decline them all")
            reviews.settle(self._ledger, history := self._history(run), candidate)
            return answers.fitted(answers.progress(self._ledger.run(history.row.id)))

    def finish(self, run: Run) -> dict[str, Any]:
        """End an async search: pick no more, let running evaluations end, confirm and conclude."""
        with _as_tool_error():
            row = self._ledger.run(run)
            running.finish(self._ledger, row)
            return answers.fitted(answers.progress(self._ledger.run(row.id)))

    def cancel(self, run: Run) -> dict[str, Any]:
        """Stop a run and its programs. Finished results are kept, and `submit` continues it."""
        with _as_tool_error():
            row = running.cancel(self._ledger, self._settings, self._ledger.run(run).id)
            return answers.fitted(answers.progress(row))

    def _questions(self, row: RunRow) -> list[dict[str, Any]]:
        """A run with an open question always has a reason for waiting, which is cheaper to read."""
        return open_questions(History(self._ledger, row)) if row.held_up else []

    def _plan(self, study: str, flags: Flags) -> Planned:
        return plan_file(Path(study), EarlierRuns(self._ledger), flags)

    def _history(self, run: str) -> History:
        return History(self._ledger, self._ledger.run(run))
