"""What an evaluator's program and a scorer share: sealed files, and reading metrics from what it reports."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

from pydantic import Field, field_validator

from trialfleet_core.digests import Json, digest
from trialfleet_core.errors import BadInput, suggestion
from trialfleet_core.protocol.cases import CASES, clipped, is_case_table, read_cases
from trialfleet_core.protocol.outcomes import MAX_NOTES, WALL_SECONDS, Outcome
from trialfleet_core.study.sections import Names
from trialfleet_workers.evaluators import metrics_file, shinka
from trialfleet_workers.evaluators.step_reader import StepReader
from trialfleet_workers.evaluators.values import as_number, flattened
from trialfleet_workers.plugins.interfaces import EvaluateRequest
from trialfleet_workers.plugins.pinning import Pinning
from trialfleet_workers.programs.program import Program
from trialfleet_workers.programs.results import InvalidReply, ProgramResult
from trialfleet_workers.programs.unpinned import named_scripts
from trialfleet_workers.sandboxes.excerpts import Rank
from trialfleet_workers.sandboxes.interface import Cause

OUT_VARIABLE = "TRIALFLEET_OUT"
SCORER = "scorer"
"""The scorer's table in the study, and its key in the evaluator's `Traits.data` and in what was prepared."""
EMPTY = digest(b"")  # An empty file, such as __init__.py, reveals nothing even if it is sealed.


class ReportingProgram(Program):
    patterns: dict[str, str] = {}
    sealed: Names = ()
    metrics_file: str | None = Field(None, pattern=r"^[^\x00]+$")

    @field_validator("metrics_file")
    @classmethod
    def _inside_output_folder(cls, name: str | None) -> str | None:
        name = name and os.path.normpath(name.removeprefix("{out}/"))
        if name and name.split("/")[0] in ("", ".", ".."):
            raise ValueError('must be a path inside the output folder, such as "metrics.json"')
        return name

    @field_validator("patterns")
    @classmethod
    def _one_group_each(cls, patterns: dict[str, str]) -> dict[str, str]:
        for name, pattern in patterns.items():
            try:
                groups = re.compile(pattern).groups
            except (re.error, OverflowError, RecursionError) as error:
                raise ValueError(f'has a pattern for "{name}" that is not valid: {error}') from None
            if groups != 1:
                raise ValueError(f"needs one group around the number for \"{name}\", as in 'loss: (\\S+)'")
        return patterns

    def own_scripts(self) -> Sequence[str]:
        """The pinned files without which the program cannot start."""
        return named_scripts(self.arguments())

    def remove_stale_results(self, out: Path) -> None:
        for name in filter(None, (self.metrics_file, shinka.verdict_file(self.metrics_file or ""))):
            metrics_file.remove_stale(out, name)

    def outcome(
        self, result: ProgramResult, request: EvaluateRequest, reader: StepReader, out: Path
    ) -> Outcome:
        """Read each metric from the worker's clock, its pattern, the metrics file, or else the output."""
        if failure := result.failure:
            return Outcome("timeout" if result.ending.cause is Cause.TIME else "failed", reason=failure)
        try:
            reply = self._reported(result, request, reader, out)
        except InvalidReply as problem:
            return Outcome("failed", reason=str(problem))
        found: Json = {}
        for stream, output in (("stderr", result.stderr), ("stdout", result.stdout)):
            found |= {name: as_number(text) for name, text in output.matches.items()}
            found |= reader.matches[stream].values
        if unmatched := [name for name in self.patterns if name not in found]:
            message = f'no line of output matches the pattern for "{unmatched[0]}"'
            return Outcome("failed", reason=result.explain(message, Rank.SUSPECT))
        values = reply | found
        values[WALL_SECONDS] = result.ending.seconds
        if result.sealed and (absent := [name for name in request.metrics if name not in values]):
            return Outcome("failed", reason=f'the metric "{absent[0]}" is missing')
        # Of the other keys, nothing of a sealed evaluation is kept.
        others = () if result.sealed else (key for key in values if key not in request.metrics)
        safe: Json = {result.mask.text(key): _masked(values[key], result) for key in others}
        safe |= {name: _masked(values[name], result) for name in request.metrics if name in values}
        if CASES in safe and is_case_table(values[CASES]):
            safe[CASES] = read_cases(values[CASES], result.mask.text)
        notes = None if result.sealed or reply.get("notes") is None else _text(reply["notes"], result)
        return Outcome.measured(safe, request.metrics, notes)

    def _reported(
        self, result: ProgramResult, request: EvaluateRequest, reader: StepReader, out: Path
    ) -> Json:
        """The values in the last line and the metrics file, and those reduced over the steps."""
        try:
            reply, problem = flattened(self.reply(result, request)), None
        except InvalidReply as error:
            reply, problem = {}, error
        # A program that resumes after its last step has nothing left to report.
        reply |= {name: value for name, value in reader.resumed_values.items() if reply.get(name) is None}
        values = reader.steps.applied_to(reply)
        if self.metrics_file:
            if (in_file := metrics_file.read(out, self.metrics_file, reader.steps)) is None:
                where = self.where_to_write()
                message = (
                    f'the program left no metrics_file "{self.metrics_file}" in its output folder{where}'
                )
                raise InvalidReply(result.explain(message, Rank.SUSPECT))
            if wrong := shinka.error_in(out, self.metrics_file):
                detail = "" if result.sealed else f": {clipped(result.mask.text(wrong), MAX_NOTES)}"
                raise InvalidReply(f"{shinka.VERDICT_FILE} says that the program is not correct{detail}")
            feedback = {"notes": notes} if (notes := shinka.notes_in(in_file)) else {}
            return feedback | values | in_file | reader.steps.values
        if problem and (
            absent := [one for one in self.metrics_in_reply(request.metrics) if one not in values]
        ):
            if absent[0] in reader.last_values:
                first, newline, rest = str(problem).partition("\n")
                hint = f'to take "{absent[0]}" from the steps, give it reduce = "last" in [metrics]'
                raise InvalidReply(f"{first}; {hint}{newline}{rest}")
            raise problem
        return values

    def reply(self, result: ProgramResult, request: EvaluateRequest) -> Json:
        return result.reply()

    def metrics_in_reply(self, metrics: Sequence[str]) -> list[str]:
        """The metrics that the program must put in its reply."""
        return [name for name in metrics if name != WALL_SECONDS and name not in self.patterns]

    def check_patterns(self, pinning: Pinning) -> None:
        for name in self.patterns:
            if name == WALL_SECONDS:
                raise BadInput(f"[{pinning.place}] patterns cannot give {name}, which the worker measures")
            if name not in pinning.study.metrics:
                hint = suggestion(name, pinning.study.metrics)
                raise BadInput(f'[{pinning.place}] patterns has "{name}", which is not in [metrics]{hint}')

    def seal(self, patterns: Sequence[str], pinning: Pinning) -> None:
        key = f"[{pinning.place}] sealed"
        if not self.sandbox.confines:
            raise BadInput(
                f'{key} needs a sandbox that confines: set [evaluator] isolation = "bubblewrap" or "podman"'
            )
        if pinning.study.design.confirm is None:
            raise BadInput(f"{key} needs [design] confirm, as only its final measurements use these files")
        for name, link in pinning.seal(patterns).items():
            path = link.resolve()
            if pinning.sealed[name]["digest"] != EMPTY:
                pinning.answers.add(path)
            for seen in (*self.mounts, *self.sandbox.shows):
                if path.is_relative_to((pinning.folder / seen).resolve()):
                    raise BadInput(f'{key}: "{name}" is under {seen}, which every program sees; move it')

    def where_to_write(self) -> str:
        """Advice to add when the program has left no metrics file."""
        return ""


def _masked(value: object, result: ProgramResult) -> object:
    """Hide secrets and sealed text in a value that is not a number, since it may be stored or quoted."""
    if value is None or isinstance(value, int | float):
        return value
    return "text" if result.sealed else _text(value, result)


def _text(value: object, result: ProgramResult) -> str:
    return result.mask.text(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
