"""What the evaluators that run a program share: its files, its input, and reading its metrics."""

import json
import re
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path

from pydantic import Field, field_validator

from trialfleet_core.digests import Json, digest
from trialfleet_core.errors import BadInput, suggestion
from trialfleet_core.protocol.outcomes import WALL_SECONDS, Outcome
from trialfleet_core.protocol.plan import Traits
from trialfleet_core.protocol.trees import changed
from trialfleet_core.protocol.usage import Usage
from trialfleet_core.study.git import read_tree
from trialfleet_core.study.lfs import pointer_warnings
from trialfleet_core.study.pinned import Manifest
from trialfleet_core.study.sections import Section
from trialfleet_core.study.spec import Names
from trialfleet_workers.gateway.settings import max_gateway_usage, with_gateway
from trialfleet_workers.plugins.context import Context
from trialfleet_workers.plugins.interfaces import EvaluateRequest, Evaluator
from trialfleet_workers.plugins.pinning import Pinning
from trialfleet_workers.programs.program import Invocation, Program
from trialfleet_workers.programs.results import InvalidReply, ProgramResult
from trialfleet_workers.sandboxes.excerpts import Rank
from trialfleet_workers.sandboxes.interface import Cause

_EMPTY = digest(b"")  # An empty file, such as __init__.py, reveals nothing even if it is sealed.
_GIT_REMEDY = "a commit holds only the pointer, so put the real file under files or mounts"
_EVOLVE_REMEDY = (
    "a commit holds only the pointer, so put the real file under mounts, or commit it without LFS"
)


class Git(Section):
    repo: str = Field(min_length=1)
    commit: str = Field(min_length=1)


class ProgramEvaluator(Program, Evaluator):
    patterns: dict[str, str] = {}
    sealed: Names = ()
    git: Git | None = None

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

    @abstractmethod
    def command_for(self, request: EvaluateRequest, context: Context) -> Sequence[str]: ...

    def bind(self, pinning: Pinning) -> Traits:
        return with_gateway(super().bind(pinning), self, pinning)

    def worst_case(self, request: object, context: Context) -> Usage:
        return max_gateway_usage(context.data)

    def estimate(self, traits: Traits, pinning: Pinning) -> Usage:
        return max_gateway_usage(traits.data)

    def evaluate(self, request: EvaluateRequest, context: Context) -> Outcome:
        if "gateway" not in context.data:
            return self.measure(self.invocation(request, context), request, context)
        from trialfleet_workers.gateway.evaluation import through_gateway

        return through_gateway(self.measure, self.invocation(request, context), request, context)

    def measure(self, invocation: Invocation, request: EvaluateRequest, context: Context) -> Outcome:
        """Like `evaluate`, for an invocation that the caller has given other files, variables or sockets."""
        return self.outcome(self.run(invocation, context), request)

    def invocation(self, request: EvaluateRequest, context: Context) -> Invocation:
        cases = {"cases": request.cases} if self.sealed else {}
        return Invocation(
            self.command_for(request, context),
            {"params": dict(request.option.params), "seed": request.seed, **cases},
            files=changed(self.pinned(context), request.changes) if request.changes else None,
            patterns={name: re.compile(text, re.MULTILINE) for name, text in self.patterns.items()},
            sealed=request.cases == "sealed",
        )

    def outcome(self, result: ProgramResult, request: EvaluateRequest) -> Outcome:
        """Read each metric from the worker's clock, its pattern, or else the last line of output."""
        if failure := result.failure:
            return Outcome("timeout" if result.ending.cause is Cause.TIME else "failed", reason=failure)
        try:
            reply = self.reply(result, request)
        except InvalidReply as problem:
            if self.metrics_in_reply(request.metrics):
                return Outcome("failed", reason=str(problem))
            reply = {}
        found = result.stderr.matches | result.stdout.matches
        if unmatched := [name for name in self.patterns if name not in found]:
            message = f'no line of output matches the pattern for "{unmatched[0]}"'
            return Outcome("failed", reason=result.explain(message, Rank.SUSPECT))
        values = reply | {name: _number(text) for name, text in found.items()}
        values[WALL_SECONDS] = result.ending.seconds
        if result.sealed and (absent := [name for name in request.metrics if name not in values]):
            return Outcome("failed", reason=f'the metric "{absent[0]}" is missing')
        # Of the other keys, only numbers are kept, and nothing of a sealed evaluation.
        others = () if result.sealed else (key for key in values if key not in request.metrics)
        safe: Json = {result.mask.text(key): values[key] for key in others}
        safe |= {name: _masked_metric(values[name], result) for name in request.metrics if name in values}
        notes = None if result.sealed or reply.get("notes") is None else _text(reply["notes"], result)
        return Outcome.measured(safe, request.metrics, notes)

    def reply(self, result: ProgramResult, request: EvaluateRequest) -> Json:
        return result.reply()

    def metrics_in_reply(self, metrics: Sequence[str]) -> list[str]:
        """The metrics that the program must put in its reply."""
        return [name for name in metrics if name != WALL_SECONDS and name not in self.patterns]

    def pin(self, pinning: Pinning) -> Manifest:
        self._check_patterns(pinning)
        if self.sealed:
            self._seal(pinning)
        committed, listed, start = self._committed(pinning), super().pin(pinning), pinning.starting_tree()
        manifest = committed | listed | start
        from_git = {name: file for name, file in committed.items() if name not in listed}
        pinning.warnings += pointer_warnings(from_git, pinning.blobs, f"[{pinning.place}] git", _GIT_REMEDY)
        pinning.warnings += pointer_warnings(start, pinning.blobs, "[evolve] repo", _EVOLVE_REMEDY)
        sealed_names = {file["digest"]: name for name, file in pinning.sealed.items()}
        for name, file in manifest.items():
            if file["digest"] in sealed_names and file["digest"] != _EMPTY:
                raise BadInput(
                    f'[{pinning.place}] "{name}" has the same contents as the sealed file '
                    f'"{sealed_names[file["digest"]]}", so the search would see it; seal or remove it'
                )
        return manifest

    def _check_patterns(self, pinning: Pinning) -> None:
        for name in self.patterns:
            if name == WALL_SECONDS:
                raise BadInput(f"[{pinning.place}] patterns cannot give {name}, which the worker measures")
            if name not in pinning.study.metrics:
                hint = suggestion(name, pinning.study.metrics)
                raise BadInput(f'[{pinning.place}] patterns has "{name}", which is not in [metrics]{hint}')

    def _seal(self, pinning: Pinning) -> None:
        key = f"[{pinning.place}] sealed"
        if not self.sandbox.confines:
            raise BadInput(f'{key} needs a sandbox that confines: set isolation = "bubblewrap" or "podman"')
        if pinning.study.design.confirm is None:
            raise BadInput(f"{key} needs [design] confirm, as only its final measurements use these files")
        for name, link in pinning.seal(self.sealed).items():
            path = link.resolve()
            if pinning.sealed[name]["digest"] != _EMPTY:
                pinning.answers.add(path)
            for seen in (*self.mounts, *self.sandbox.shows):
                if path.is_relative_to(Path(seen).resolve()):
                    raise BadInput(f'{key}: "{name}" is under {seen}, which every program sees; move it')

    def _committed(self, pinning: Pinning) -> Manifest:
        if self.git is None:
            return {}
        key = f"[{pinning.place}] git"
        tree = read_tree(
            self.git.repo, self.git.commit, pinning.folder, pinning.keep, key, without=pinning.sealed
        )
        if tree.left_out:
            pinning.warnings.append(
                f"{key} leaves out submodules, and links that lead to no file of the commit: "
                + ", ".join(tree.left_out[:10])
            )
        return tree.files


def _number(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def _masked_metric(value: object, result: ProgramResult) -> object:
    """Hide secrets and sealed text in a value that is not a number, since the failure's reason quotes it."""
    if value is None or isinstance(value, int | float):
        return value
    return "text" if result.sealed else _text(value, result)


def _text(value: object, result: ProgramResult) -> str:
    return result.mask.text(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
