"""The `openevolve` evaluator: a file that defines `evaluate(program_path)`."""

from pydantic import Field

from trialfleet_core.digests import Json
from trialfleet_core.errors import BadInput, suggestion
from trialfleet_core.protocol.trees import matches
from trialfleet_core.study.pinned import Manifest
from trialfleet_workers.evaluators.python import InterpretedEvaluator
from trialfleet_workers.plugins.pinning import Pinning


class OpenEvolveEvaluator(InterpretedEvaluator):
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
