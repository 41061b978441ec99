"""The scorer's keys, and running it on the files that an evaluator's program has left."""

import os
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from pydantic import Field, model_validator

from trialfleet_core.digests import Json
from trialfleet_core.errors import Fault
from trialfleet_core.protocol.outcomes import WALL_SECONDS, Outcome
from trialfleet_core.protocol.steps import StepLog
from trialfleet_core.study.artifacts import OutputPatterns
from trialfleet_core.study.pinned import MAX_FILES, Manifest
from trialfleet_workers.artifacts.output_folder import OutputFolder
from trialfleet_workers.evaluators.reporting import OUT_VARIABLE, SCORER, ReportingProgram
from trialfleet_workers.evaluators.step_reader import StepReader
from trialfleet_workers.plugins.context import Context
from trialfleet_workers.plugins.interfaces import EvaluateRequest
from trialfleet_workers.plugins.live import LiveChannel
from trialfleet_workers.plugins.pinning import Pinning
from trialfleet_workers.programs import placeholders
from trialfleet_workers.programs.local_paths import LocalPaths
from trialfleet_workers.programs.program import Command, Invocation
from trialfleet_workers.programs.results import ProgramResult
from trialfleet_workers.sandboxes.interface import DEFAULT_DISK_BYTES
from trialfleet_workers.sandboxes.workspace import UnusableFiles

_EVALUATOR_KEYS = ("git", "cwd", "terminal", "artifacts", "checkpoint")


class Scorer(ReportingProgram):
    """It is part of the evaluator's job, so that a result always stands for both programs."""

    command: Command
    inputs: OutputPatterns = Field(max_length=1000)

    @model_validator(mode="before")
    @classmethod
    def _own_keys(cls, data: Any) -> Any:
        if isinstance(data, Mapping) and (stray := [key for key in _EVALUATOR_KEYS if key in data]):
            raise ValueError(f'has no key "{stray[0]}"; it belongs in [evaluator]')
        return data

    def arguments(self) -> Sequence[str]:
        return self.command

    def bind_settings(self, manifest: Manifest, pinning: Pinning) -> Json:
        pinning.warnings += placeholders.check(self.command, pinning.columns, f"[{SCORER}] command")
        return placeholders.conditional_data(pinning.columns)

    def own_context(self, context: Context) -> Context:
        """The scorer has its own files, image and records, and reports no steps."""
        return replace(
            context,
            data=context.data[SCORER],
            prepared=context.prepared.get(SCORER, {}),
            observed={},
            attachments={},
            storage=None,
            prune=None,
            step_log=StepLog(),
            channel=LiveChannel(),
        )

    def require_worker(self, context: Context) -> None:
        """Raise a `Fault` before the evaluator's program is paid for, if its outputs could not be scored."""
        self.check_worker(context.slot, LocalPaths.of(context.data[SCORER]))

    def score(
        self, ran: Invocation, ended: ProgramResult, out: Path, request: EvaluateRequest, context: Context
    ) -> Outcome:
        """Score what the evaluator's program left in `out`. Of what it printed, nothing is read."""
        own = self.own_context(context)
        given = {key: value for key, value in ran.input.items() if key in ("params", "seed", "cases", "only")}
        call = Invocation(
            lambda work: placeholders.for_option(
                self.command, request.option.params, request.seed, own.data, work
            ),
            given | {WALL_SECONDS: ended.ending.seconds},
            patterns={name: re.compile(text, re.MULTILINE) for name, text in self.patterns.items()},
            sealed=ran.sealed,
            # Naming the files makes a scorer that a candidate's outputs kill each time a crash, in the end.
            files=self.pinned(own) if request.changes else None,
            sockets=ran.sockets,
            port=ran.port,
        )
        try:
            with self.workspace(call, own) as workspace:
                try:
                    self._copy_inputs(
                        OutputFolder(out, self.disk or DEFAULT_DISK_BYTES), workspace.work, ended
                    )
                except UnusableFiles as problem:
                    return Outcome("failed", reason=str(problem))
                self.remove_stale_results(workspace.work)
                reader = StepReader(request, own, call.patterns, self.mask(own))
                call = replace(call, env={OUT_VARIABLE: self.seen_as(workspace)}, on_lines=reader.read)
                result = self.run_in(workspace, call, own)
                timed = replace(result, ending=replace(result.ending, seconds=ended.ending.seconds))
                outcome = self.outcome(timed, request, reader, workspace.work)
        finally:
            context.observed |= {f"{SCORER} {name}": value for name, value in own.observed.items()}
            context.attachments |= {f"{SCORER} {name}": data for name, data in own.attachments.items()}
        return replace(outcome, reason=outcome.reason and _of_scorer(outcome.reason))

    def _copy_inputs(self, source: OutputFolder, work: Path, ended: ProgramResult) -> None:
        """Inputs are regular files that cannot be run, and none replaces a file of the scorer's."""
        found = source.find(self.inputs, MAX_FILES)
        if missing := [pattern for pattern in found.unmatched if _is_literal(pattern)]:
            raise UnusableFiles(ended.explain(f'the program left no "{missing[0]}" for the scorer'))
        if found.left_out:
            # The program chose the name, and nothing that it says is kept from a sealed evaluation.
            detail = "" if ended.sealed else f": {ended.mask.text(found.left_out[0]):.400}"
            raise UnusableFiles(f"the program left a file that the scorer cannot be given{detail}")
        for name in found.files:
            path = work / name
            parents = [work / parent for parent in PurePosixPath(name).parents]
            if os.path.lexists(path) or any(one.is_symlink() or one.is_file() for one in parents):
                continue
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                with source.open(name) as file, path.open("xb") as copy:
                    shutil.copyfileobj(file, copy)
            except OSError as error:
                raise Fault(f"cannot copy the scorer's inputs to {work}: {error.strerror or error}") from None


def scorer_of(data: Json) -> Scorer | None:
    """The scorer of the evaluator that has this `Traits.data`, if the study has one."""
    return Scorer.parse(data[SCORER]["settings"], SCORER) if SCORER in data else None


def _is_literal(pattern: str) -> bool:
    return "*" not in pattern and "?" not in pattern


def _of_scorer(reason: str) -> str:
    if reason.startswith("the program"):
        return reason.replace("the program", "the scorer", 1)
    return f"in the scorer's reply, {reason}"
