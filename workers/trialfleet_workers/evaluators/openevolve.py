"""The `openevolve` evaluator: a file that defines `evaluate(program_path)`."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pydantic import Field

from trialfleet_core.digests import Json
from trialfleet_core.errors import BadInput, suggestion
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.protocol.trees import matches
from trialfleet_core.study.pinned import Manifest
from trialfleet_workers.evaluators.python import InterpretedEvaluator
from trialfleet_workers.evaluators.step_reader import StepReader
from trialfleet_workers.plugins.context import Context
from trialfleet_workers.plugins.interfaces import EvaluateRequest
from trialfleet_workers.plugins.pinning import Pinning
from trialfleet_workers.programs.program import Invocation
from trialfleet_workers.programs.results import InvalidReply, ProgramResult


class MetricsOnlyEvaluator(InterpretedEvaluator):
    """The first version, which calls only `evaluate` and does not read its artifacts."""

    version = "1"

    file: str = Field("evaluator.py", pattern=r"^([^/:]+/)*[^/:.]+\.py$")
    program: str | None = None

    @property
    def target(self) -> str:
        return f"{self.file}:evaluate"

    def bind_settings(self, manifest: Manifest, pinning: Pinning) -> Json:
        if pinning.study.evolve is None:
            raise BadInput(f'[{pinning.place}] kind = "openevolve" measures a program, so it needs [evolve]')
        editable = [name for name in manifest if matches(name, pinning.study.evolve.editable)]
        if self.program is None and len(editable) != 1:
            raise BadInput(
                f'[{pinning.place}] needs the key "program", as {len(editable)} files are editable'
            )
        if (program := self.program or editable[0]) not in manifest:
            raise BadInput(
                f'[{pinning.place}] program: there is no "{program}"{suggestion(program, editable)}'
            )
        return {**super().bind_settings(manifest, pinning), "program": program}


class OpenEvolveEvaluator(MetricsOnlyEvaluator):
    version = "2"
    earlier_versions = (MetricsOnlyEvaluator,)

    cascade: tuple[float, ...] = (0.5, 0.75, 0.9)
    """The score that each stage needs. These are OpenEvolve's defaults."""

    def invocation(self, request: EvaluateRequest, context: Context) -> Invocation:
        """A stage's threshold is lowered to the parent's score, so that a poor start can still improve."""
        call, parents = super().invocation(request, context), (request.first_stage or {}).get("stages", ())
        bars = [min(pair) for pair in zip(self.cascade, parents, strict=False)]
        settings = {
            "cascade": bool(self.cascade),
            "bars": bars,
            "metrics": self.metrics_in_reply(request.metrics),
        }
        return replace(call, input={**call.input, "openevolve": settings})

    def reply(self, result: ProgramResult, request: EvaluateRequest) -> Json:
        returned = super().reply(result, request)
        values = returned.get("values")
        notes = {"notes": returned["notes"]} if returned.get("notes") else {}
        return (values if isinstance(values, dict) else {}) | notes

    def outcome(
        self, result: ProgramResult, request: EvaluateRequest, reader: StepReader, out: Path
    ) -> Outcome:
        """The score of an early stage is not comparable with a full one, so it never becomes a metric."""
        outcome = super().outcome(result, request, reader, out)
        if request.first_stage and not result.failure:
            with suppress(InvalidReply):
                if reason := super().reply(result, request).get("stopped"):
                    return Outcome("pruned", {}, outcome.notes, result.mask.text(str(reason))[:200])
        return outcome
