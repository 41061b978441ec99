"""What the evaluators that run a program share: its files, its input, and reading its metrics."""

import json
import os
import re
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from glob import escape
from pathlib import Path

from pydantic import Field, field_validator

from trialfleet_core.digests import Json, digest
from trialfleet_core.errors import BadInput, suggestion
from trialfleet_core.protocol.cases import CASES, is_case_table, read_cases
from trialfleet_core.protocol.outcomes import WALL_SECONDS, Outcome
from trialfleet_core.protocol.plan import Traits
from trialfleet_core.protocol.trees import changed
from trialfleet_core.protocol.usage import Usage
from trialfleet_core.study.artifacts import OutputPatterns
from trialfleet_core.study.git import read_tree
from trialfleet_core.study.lfs import pointer_warnings
from trialfleet_core.study.pinned import Manifest
from trialfleet_core.study.sections import Section
from trialfleet_core.study.spec import Names
from trialfleet_workers.evaluators import metrics_file
from trialfleet_workers.evaluators.live_output import LiveOutput
from trialfleet_workers.evaluators.resuming import checkpointed
from trialfleet_workers.evaluators.step_reader import StepReader
from trialfleet_workers.evaluators.values import as_number, flattened
from trialfleet_workers.gateway.settings import max_gateway_usage, with_gateway
from trialfleet_workers.plugins.context import Context
from trialfleet_workers.plugins.interfaces import EvaluateRequest, Evaluator
from trialfleet_workers.plugins.pinning import Pinning
from trialfleet_workers.programs.local_paths import LocalPaths, absolute
from trialfleet_workers.programs.program import Invocation, Program
from trialfleet_workers.programs.results import InvalidReply, ProgramResult
from trialfleet_workers.programs.unpinned import named_scripts
from trialfleet_workers.sandboxes.excerpts import Rank
from trialfleet_workers.sandboxes.interface import Cause
from trialfleet_workers.sandboxes.workspace import Workspace

OUT_VARIABLE = "TRIALFLEET_OUT"
# These keep a program that finds a terminal from drawing in it, or from waiting for a key.
_PLAIN_TERMINAL = {"TERM": "dumb", "NO_COLOR": "1", "PAGER": "cat"}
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
    cwd: str | None = Field(None, pattern=r"^[^\x00]+$")
    metrics_file: str | None = Field(None, pattern=r"^[^\x00]+$")
    terminal: bool | None = None
    artifacts: OutputPatterns = ()
    checkpoint: OutputPatterns = ()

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

    @abstractmethod
    def command_for(self, request: EvaluateRequest, data: Json, out: str) -> Sequence[str]:
        """`data` is what `bind` put in the traits, and `out` is the output folder as the program sees it."""

    def bind(self, pinning: Pinning) -> Traits:
        traits = with_gateway(super().bind(pinning), self, pinning)
        return traits.model_copy(update={"stores_files": bool(self.artifacts or self.checkpoint)})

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
        with self.workspace(invocation, context) as workspace:
            out = workspace.work
            if self.metrics_file:
                metrics_file.remove_stale(out, self.metrics_file)
            reader = self.step_reader(workspace, invocation, request, context)
            env = {**self._default_variables(invocation, request), **invocation.env}
            env[OUT_VARIABLE] = self.seen_as(workspace)
            result = self._run_from_checkpoint(workspace, replace(invocation, env=env), reader, context)
            if context.pruned.is_set():
                outcome = Outcome("pruned")
            else:
                self.require_start(result, invocation)
                as_written = replace(request, metrics=context.as_written(request.metrics))
                outcome = self.outcome(result, as_written, reader, out)
            if context.storage and (notes := context.storage.keep_artifacts(out, self.artifacts)):
                where = f"; with cwd, give the program {{out}} or ${OUT_VARIABLE}" * bool(self.cwd)
                context.observed["artifacts"] = result.mask.text("; ".join(notes[:5]))[:1000] + where
            return outcome

    def _run_from_checkpoint(
        self, workspace: Workspace, invocation: Invocation, reader: StepReader, context: Context
    ) -> ProgramResult:
        def on_lines(stream: str, lines: bytes) -> None:
            live.add(stream, lines)
            reader.read(stream, lines)

        if context.storage and self.limits.disk_bytes:
            context.storage.max_bytes = self.limits.disk_bytes
        with (
            LiveOutput(context, [*self.passed_variables, *context.secrets]) as live,
            checkpointed(self.checkpoint, workspace.work, reader, context) as resumed,
        ):
            given = {**invocation.input, **({"steps_done": resumed.step} if resumed.step else {})}
            result = self.run_in(workspace, replace(invocation, input=given, on_lines=on_lines), context)
        return replace(result, ending=replace(result.ending, seconds=result.ending.seconds + resumed.seconds))

    def step_reader(
        self, workspace: Workspace, invocation: Invocation, request: EvaluateRequest, context: Context
    ) -> StepReader:
        return StepReader(request, context, invocation.patterns, self.mask(context))

    def needs_live_steps(self, context: Context) -> bool:
        """Whether anything is done at a step, so that a program's buffer must not hold it back."""
        return context.prune is not None or bool(self.checkpoint)

    def require_start(self, result: ProgramResult, invocation: Invocation) -> None:
        """Raise `Fault` if the result shows that no option could have been measured."""

    def _default_variables(self, invocation: Invocation, request: EvaluateRequest) -> dict[str, str]:
        """Unbuffered output is slower, so a program that is timed keeps its buffer unless it is needed."""
        defaults = dict(_PLAIN_TERMINAL) if invocation.terminal else {}
        if invocation.terminal or WALL_SECONDS not in request.metrics:
            defaults["PYTHONUNBUFFERED"] = "1"
        given = {*self.passed_variables, *self.literal_variables}
        return {name: value for name, value in defaults.items() if name not in given}

    def invocation(self, request: EvaluateRequest, context: Context) -> Invocation:
        cases = {"cases": request.cases} if self.sealed else {}
        return Invocation(
            partial(self.command_for, request, context.data),
            {"params": dict(request.option.params), "seed": request.seed, **cases},
            files=changed(self.pinned(context), request.changes) if request.changes else None,
            patterns={name: re.compile(text, re.MULTILINE) for name, text in self.patterns.items()},
            sealed=request.cases == "sealed",
            terminate=context.pruned,
            terminal=self.needs_live_steps(context) if self.terminal is None else self.terminal,
        )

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
                where = f"; with cwd, give the program {{out}} or ${OUT_VARIABLE} as its path" * bool(
                    self.cwd
                )
                message = (
                    f'the program left no metrics_file "{self.metrics_file}" in its output folder{where}'
                )
                raise InvalidReply(result.explain(message, Rank.SUSPECT))
            return values | in_file | reader.steps.values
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

    def pin(self, pinning: Pinning) -> Manifest:
        self._check_patterns(pinning)
        self._check_cwd(pinning)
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

    def patterns_to_pin(self, pinning: Pinning) -> Sequence[str]:
        """With `cwd`, pinned files only make an edit start a new run. That must hold for the script."""
        if self.cwd is None:
            return self.files
        paths = (absolute(pinning.folder / self.cwd, name) for name in named_scripts(self.arguments()))
        names = [os.path.relpath(path, pinning.folder) for path in paths if os.path.isfile(path)]
        return [*self.files, *(escape(name) for name in names if not name.startswith("../"))]

    def local_paths(self, manifest: Manifest, pinning: Pinning) -> LocalPaths:
        if self.cwd is None:
            return super().local_paths(manifest, pinning)
        return LocalPaths(cwd=absolute(pinning.folder, self.cwd))

    def _check_cwd(self, pinning: Pinning) -> None:
        if self.cwd is None:
            return
        key = f"[{pinning.place}] cwd"
        if self.isolation != "process":
            raise BadInput(
                f'{key} needs isolation = "process"; in a sandbox, remove cwd, list the code in files, and '
                'list the data in mounts, as in mounts = ["data"]'
            )
        if self.git or pinning.study.evolve:
            other = "git" if self.git else "[evolve]"
            raise BadInput(f"{key} cannot be used with {other}, whose files the program would not see")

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
                if path.is_relative_to((pinning.folder / seen).resolve()):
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


def _masked(value: object, result: ProgramResult) -> object:
    """Hide secrets and sealed text in a value that is not a number, since it may be stored or quoted."""
    if value is None or isinstance(value, int | float):
        return value
    return "text" if result.sealed else _text(value, result)


def _text(value: object, result: ProgramResult) -> str:
    return result.mask.text(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
