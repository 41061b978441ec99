"""The `command` evaluator: any program that prints its metrics."""

from collections.abc import Sequence

from trialfleet_core.digests import Json
from trialfleet_core.study.pinned import Manifest
from trialfleet_workers.evaluators.program import ProgramEvaluator
from trialfleet_workers.plugins.context import Context
from trialfleet_workers.plugins.interfaces import EvaluateRequest
from trialfleet_workers.plugins.pinning import Pinning
from trialfleet_workers.programs import placeholders
from trialfleet_workers.programs.program import Command


class CommandEvaluator(ProgramEvaluator):
    version = "1"

    command: Command

    def arguments(self) -> Sequence[str]:
        return self.command

    def bind_settings(self, manifest: Manifest, pinning: Pinning) -> Json:
        names = [*(column.name for column in pinning.columns), "seed"]
        pinning.warnings += placeholders.check(self.command, names, f"[{pinning.place}] command")
        return {}

    def command_for(self, request: EvaluateRequest, context: Context) -> Sequence[str]:
        return placeholders.fill(self.command, {"seed": request.seed, **request.option.params})
