"""The `python` evaluator: a function, called in a child process."""

import os
import re
import sys
from abc import abstractmethod
from collections.abc import Sequence
from functools import cache
from glob import escape
from importlib.resources import files
from importlib.util import find_spec
from pathlib import PurePosixPath
from typing import NamedTuple

from pydantic import Field, field_validator

from trialfleet_core.digests import Json
from trialfleet_core.errors import BadInput, suggestion
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.study.pinned import Manifest
from trialfleet_workers.evaluators.program import ProgramEvaluator
from trialfleet_workers.plugins.context import Context
from trialfleet_workers.plugins.interfaces import EvaluateRequest
from trialfleet_workers.plugins.pinning import Pinning
from trialfleet_workers.programs.program import Invocation
from trialfleet_workers.programs.results import InvalidReply, ProgramResult
from trialfleet_workers.sandboxes.faults import cannot_start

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
        own = [name for name in target.sources + target.packages if (pinning.folder / name).is_file()]
        return [*self.files, *(() if self.git else map(escape, own))]

    def bind_settings(self, manifest: Manifest, pinning: Pinning) -> Json:
        self._require_module(manifest, pinning)
        if self.python and "/" in self.python and not self.sandbox.uses_image:
            # Symbolic links are not resolved, because a virtual environment's interpreter is one.
            return {"python": os.path.abspath(pinning.folder / self.python)}
        return {}

    def _require_module(self, manifest: Manifest, pinning: Pinning) -> None:
        target = _target(self.target)
        for source in target.sources:
            if source in manifest:
                _require_name(target, source, pinning.blobs[manifest[source]["digest"]], pinning.place)
                return
        is_ours = self.python is None and not self.sandbox.uses_image
        if _FILE.fullmatch(self.target) or (is_ours and not _installed(target.module.partition(".")[0])):
            hint = suggestion(target.sources[0], sorted(path.name for path in pinning.folder.glob("*.py")))
            raise BadInput(f'[{pinning.place}] function: there is no file "{target.sources[0]}" to pin{hint}')

    def command_for(self, request: EvaluateRequest, context: Context) -> Sequence[str]:
        default = "python3" if self.sandbox.uses_image else sys.executable
        python = context.data.get("python") or self.python or default
        return [python, "-B", "-c", _child(), *_target(self.target), context.data.get("program", "")]

    def measure(self, invocation: Invocation, request: EvaluateRequest, context: Context) -> Outcome:
        """An import error pauses the run, unless the option has its own files, which may have caused it."""
        result = self.run(invocation, context)
        as_pinned = invocation.files is None and not invocation.written
        if as_pinned and result.stdout.last_line == b'{"unloadable": true}':
            remedy = "list the modules that it imports in files, or install them for its interpreter"
            raise cannot_start(self.target, result.explain_briefly("importing it failed"), remedy)
        return self.outcome(result, request)

    def reply(self, result: ProgramResult, request: EvaluateRequest) -> Json:
        if not result.stdout.last_line:
            raise InvalidReply(result.explain("the function ended the process without returning"))
        returned = result.reply().get("returned")
        if isinstance(returned, dict):
            return returned
        numbers = returned if isinstance(returned, list) else [returned]
        names = self.metrics_in_reply(request.metrics)
        if len(numbers) > len(names) > 0:
            raise InvalidReply(f"the function returned {len(numbers):,} values for {', '.join(names)}")
        return dict(zip(names, numbers, strict=False))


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
