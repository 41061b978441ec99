"""The `command` evaluator: any program that prints its metrics."""

import os
import re
from collections.abc import Sequence

from trialfleet_core.digests import Json
from trialfleet_core.study.pinned import Manifest
from trialfleet_workers.evaluators.program import ProgramEvaluator
from trialfleet_workers.plugins.interfaces import EvaluateRequest
from trialfleet_workers.plugins.pinning import Pinning
from trialfleet_workers.programs import placeholders
from trialfleet_workers.programs.program import Command
from trialfleet_workers.programs.unpinned import named_scripts

_PARSER = re.compile(rb"^\s*(?:import|from) (?:argparse|click|typer|fire|hydra|absl)\b", re.MULTILINE)


class CommandEvaluator(ProgramEvaluator):
    version = "1"

    command: Command

    def arguments(self) -> Sequence[str]:
        return self.command

    def bind_settings(self, manifest: Manifest, pinning: Pinning) -> Json:
        key = f"[{pinning.place}] command"
        pinning.warnings += placeholders.check(self.command, pinning.columns, key)
        if unused := self._unused_parameters(manifest, pinning):
            listed = ", ".join(f'"{name}"' for name in unused[:10]) + ", ..." * (len(unused) > 10)
            pinning.warnings.append(
                f"{key} never uses the parameter{'s' * (len(unused) > 1)} {listed}; add an argument such as "
                f'"--{unused[0]}={{{unused[0]}}}", unless the program reads its standard input'
            )
        return placeholders.conditional_data(pinning.columns)

    def _unused_parameters(self, manifest: Manifest, pinning: Pinning) -> list[str]:
        """A command with no placeholders is taken to read its standard input, unless it parses arguments."""
        names = [column.name for column in pinning.columns]
        unused = placeholders.unused(self.command, names)
        named = {os.path.basename(name) for name in named_scripts(self.command)}
        scripts = [
            pinning.blobs[manifest[name]["digest"]] for name in manifest if os.path.basename(name) in named
        ]
        if len(unused) < len(names):
            # A boolean that switches others on and off shows in their arguments. Any other value does not.
            parents = {name for column in pinning.columns for name in column.when or ()}
            switches = parents & {one.name for one in pinning.columns if set(map(type, one.levels)) == {bool}}
            return [name for name in unused if name not in switches]
        return unused if any(_PARSER.search(text) and b"stdin" not in text for text in scripts) else []

    def command_for(self, request: EvaluateRequest, data: Json, out: str) -> Sequence[str]:
        return placeholders.for_option(self.command, request.option.params, request.seed, data, out)
