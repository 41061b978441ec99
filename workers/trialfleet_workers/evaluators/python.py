"""The `python` evaluator: a function, called in a child process."""

import os
import re
import sys
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from glob import escape
from importlib.resources import files
from importlib.util import find_spec
from pathlib import PurePosixPath
from typing import NamedTuple

from pydantic import Field, field_validator

from trialfleet_core.digests import Json
from trialfleet_core.errors import BadInput, suggestion
from trialfleet_core.study.pinned import Manifest
from trialfleet_core.study.prune import MAX_STEP
from trialfleet_workers.evaluators.program import ProgramEvaluator
from trialfleet_workers.evaluators.step_reader import StepReader
from trialfleet_workers.plugins.context import Context
from trialfleet_workers.plugins.interfaces import EvaluateRequest
from trialfleet_workers.plugins.pinning import Pinning
from trialfleet_workers.programs.local_paths import absolute
from trialfleet_workers.programs.program import Invocation
from trialfleet_workers.programs.results import InvalidReply, ProgramResult
from trialfleet_workers.sandboxes.faults import cannot_start
from trialfleet_workers.sandboxes.workspace import Workspace

_DOTTED = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"
_FILE = re.compile(rf"((?:[^/:\0]+/)*)([^/:.\0]+)\.py:({_DOTTED})")
_MODULE = re.compile(rf"()({_DOTTED}):({_DOTTED})")


class Target(NamedTuple):
    folder: str
    module: str
    name: str

    @property
    def sources(self) -> list[str]:
        """The files that may define the module."""
        path = PurePosixPath(self.folder, *self.module.split("."))
        return [f"{path}.py", f"{path}/__init__.py"]

    @property
    def packages(self) -> list[str]:
        """The `__init__.py` files of the module's parent packages, which may not exist."""
        parts = self.module.split(".")
        return [str(PurePosixPath(self.folder, *parts[:n], "__init__.py")) for n in range(1, len(parts))]


def _target(function: str) -> Target:
    if not (found := _FILE.fullmatch(function) or _MODULE.fullmatch(function)):
        raise ValueError('must name a module or file and a function in it, such as "train:objective"')
    return Target(found[1] or ".", found[2], found[3])


@cache
def _child() -> str:
    return files("trialfleet_workers.evaluators").joinpath("python_child.py").read_text()


class InterpretedEvaluator(ProgramEvaluator):
    python: str | None = Field(None, pattern=r"^[^\x00]+$")

    @property
    @abstractmethod
    def target(self) -> str:
        """The function to call, as "module:name" or "file.py:name"."""

    def patterns_to_pin(self, pinning: Pinning) -> Sequence[str]:
        target = _target(self.target)
        own = self._beside_study(target.sources + target.packages, pinning)
        own = [name for name in own if (pinning.folder / name).is_file()]
        return [*self.files, *(() if self.git else map(escape, own))]

    def own_scripts(self) -> Sequence[str]:
        return _target(self.target).sources

    def _beside_study(self, names: list[str], pinning: Pinning) -> list[str]:
        """The module's files as paths from the study's folder. With `cwd`, it is imported from there."""
        if self.cwd is None:
            return names
        paths = (os.path.relpath(pinning.folder / self.cwd / name, pinning.folder) for name in names)
        return [path for path in paths if not path.startswith("../")]

    def arguments(self) -> Sequence[str]:
        """In an image, a relative path to an interpreter is treated as the program of a command is."""
        return [self.python] if self.python and self.sandbox.uses_image else []

    def bind_settings(self, manifest: Manifest, pinning: Pinning) -> Json:
        self._require_module(manifest, pinning)
        if self.python and "/" in self.python and not self.sandbox.uses_image:
            return {"python": absolute(pinning.folder, self.python)}
        return {}

    def _require_module(self, manifest: Manifest, pinning: Pinning) -> None:
        target = _target(self.target)
        for source in (sources := self._beside_study(target.sources, pinning)):
            if source in manifest:
                _require_name(target, source, pinning.blobs[manifest[source]["digest"]], pinning.place)
                return
        if not sources:  # `cwd` is elsewhere, and may be only on the workers.
            return
        is_ours = self.python is None and not self.sandbox.uses_image
        if _FILE.fullmatch(self.target) or (is_ours and not _installed(target.module.partition(".")[0])):
            hint = suggestion(target.sources[0], sorted(path.name for path in pinning.folder.glob("*.py")))
            raise BadInput(f'[{pinning.place}] function: there is no file "{sources[0]}" to pin{hint}')

    def command_for(self, request: EvaluateRequest, data: Json, out: str) -> Sequence[str]:
        default = "python3" if self.sandbox.uses_image else sys.executable
        python = data.get("python") or self.python or default
        return [python, "-B", "-c", _child(), *_target(self.target), data.get("program", "")]

    def invocation(self, request: EvaluateRequest, context: Context) -> Invocation:
        invocation = super().invocation(request, context)
        return replace(invocation, input={**invocation.input, "rungs": _rungs(context)})

    def step_reader(
        self, workspace: Workspace, invocation: Invocation, request: EvaluateRequest, context: Context
    ) -> StepReader:
        """At a rung a generator waits until its standard input grows, so a pruned one wastes no step."""
        reader, rungs = super().step_reader(workspace, invocation, request, context), set(_rungs(context))
        names = self.metrics_in_reply(context.as_written(request.metrics))

        def decode(stream: str, line: Json) -> Json:
            return _named(line.get("yielded"), names) if stream == "stdout" else line

        def let_continue(step: float) -> None:
            if step in rungs and not context.should_prune():
                with workspace.input.open("ab") as file:
                    file.write(b"\n")

        reader.decode = decode
        reader.listeners.append(let_continue)
        return reader

    def require_start(self, result: ProgramResult, invocation: Invocation) -> None:
        """An import error pauses the run, unless the option has its own files, which may have caused it."""
        as_pinned = invocation.files is None and not invocation.written
        if as_pinned and result.stdout.last_line == b'{"unloadable": true}':
            remedy = "list the modules that it imports in files, or install them for its interpreter"
            raise cannot_start(self.target, result.explain_briefly("importing it failed"), remedy)

    def reply(self, result: ProgramResult, request: EvaluateRequest) -> Json:
        if not result.stdout.last_line:
            raise InvalidReply(result.explain("the function ended the process without returning"))
        returned = result.reply().get("returned")
        names = self.metrics_in_reply(request.metrics)
        if isinstance(returned, list) and len(returned) > len(names) > 0:
            raise InvalidReply(f"the function returned {len(returned):,} values for {', '.join(names)}")
        return _named(returned, names)


def _named(value: object, names: Sequence[str]) -> Json:
    """What a function gave, by name. A number or a list of numbers is in the order of the metrics."""
    if isinstance(value, dict):
        return value
    return dict(zip(names, value if isinstance(value, list) else [value], strict=False))


def _rungs(context: Context) -> list[int]:
    """The steps at which the evaluation is judged."""
    rungs = [context.prune.grace] if context.prune and not context.sealed else []
    while context.prune and rungs and rungs[-1] < MAX_STEP:
        rungs.append(context.prune.rung_after(rungs[-1]))
    return rungs


class PythonEvaluator(InterpretedEvaluator):
    version = "1"

    function: str

    @field_validator("function")
    @classmethod
    def _names_a_function(cls, function: str) -> str:
        _target(function)
        return function

    @property
    def target(self) -> str:
        return self.function


def _installed(module: str) -> bool:
    return module in sys.modules or find_spec(module) is not None


def _require_name(target: Target, source: str, data: bytes, place: str) -> None:
    """Catch a misspelt function without importing its module."""
    text, name = data.decode(errors="replace"), target.name.partition(".")[0]
    if not re.search(rf"\b{name}\b|import \*", text):
        hint = suggestion(name, re.findall(r"^def (\w+)", text, re.MULTILINE))
        raise BadInput(f'[{place}] function: {source} has no "{name}"{hint}')
