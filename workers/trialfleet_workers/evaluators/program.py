"""What the evaluators that run a program share: its files, its input, and running it."""

import os
import re
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from glob import escape

from pydantic import Field

from trialfleet_core.digests import Json
from trialfleet_core.errors import BadInput
from trialfleet_core.protocol.outcomes import WALL_SECONDS, Outcome
from trialfleet_core.protocol.plan import Traits
from trialfleet_core.protocol.trees import changed
from trialfleet_core.protocol.usage import Usage
from trialfleet_core.study.artifacts import OutputPatterns
from trialfleet_core.study.git import read_tree
from trialfleet_core.study.lfs import pointer_warnings
from trialfleet_core.study.pinned import Manifest
from trialfleet_core.study.sections import Section
from trialfleet_workers.evaluators.live_output import LiveOutput
from trialfleet_workers.evaluators.reporting import EMPTY, OUT_VARIABLE, SCORER, ReportingProgram
from trialfleet_workers.evaluators.resuming import checkpointed
from trialfleet_workers.evaluators.scorer.binding import bind_with_scorer
from trialfleet_workers.evaluators.scorer.program import scorer_of
from trialfleet_workers.evaluators.step_reader import StepReader
from trialfleet_workers.gateway.binding import max_gateway_usage, with_gateway
from trialfleet_workers.plugins.context import Context
from trialfleet_workers.plugins.interfaces import EvaluateRequest, Evaluator
from trialfleet_workers.plugins.pinning import Pinning
from trialfleet_workers.programs.first_stage import settled_by_first_stage
from trialfleet_workers.programs.local_paths import LocalPaths, absolute
from trialfleet_workers.programs.program import Invocation
from trialfleet_workers.programs.results import ProgramResult
from trialfleet_workers.programs.unpinned import named_scripts
from trialfleet_workers.sandboxes.workspace import Workspace

# These keep a program that finds a terminal from drawing in it, or from waiting for a key.
_PLAIN_TERMINAL = {"TERM": "dumb", "NO_COLOR": "1", "PAGER": "cat"}
_GIT_REMEDY = "a commit holds only the pointer, so put the real file under files or mounts"
_EVOLVE_REMEDY = (
    "a commit holds only the pointer, so put the real file under mounts, or commit it without LFS"
)


class Git(Section):
    repo: str = Field(min_length=1)
    commit: str = Field(min_length=1)


class ProgramEvaluator(ReportingProgram, Evaluator):
    git: Git | None = None
    cwd: str | None = Field(None, pattern=r"^[^\x00]+$")
    terminal: bool | None = None
    artifacts: OutputPatterns = ()
    checkpoint: OutputPatterns = ()

    @abstractmethod
    def command_for(self, request: EvaluateRequest, data: Json, out: str) -> Sequence[str]:
        """`data` is what `bind` put in the traits, and `out` is the output folder as the program sees it."""

    def bind(self, pinning: Pinning) -> Traits:
        bind_alone = partial(super().bind, pinning)
        traits = bind_alone() if pinning.study.scorer is None else bind_with_scorer(self, pinning, bind_alone)
        traits = with_gateway(traits, self, pinning)
        return traits.model_copy(update={"stores_files": bool(self.artifacts or self.checkpoint)})

    def prepare(self, context: Context) -> Json:
        prepared = super().prepare(context)
        if scorer := scorer_of(context.data):
            return prepared | {SCORER: scorer.prepare(scorer.own_context(context))}
        return prepared

    def worst_case(self, request: object, context: Context) -> Usage:
        return max_gateway_usage(context.data)

    def estimate(self, traits: Traits, pinning: Pinning) -> Usage:
        return max_gateway_usage(traits.data)

    def evaluate(self, request: EvaluateRequest, context: Context) -> Outcome:
        if "gateway" not in context.data:
            call = self.invocation(request, context)
            settled = settled_by_first_stage(self.measure, call, request, context)
            return settled or self.measure(call, request, context)
        from trialfleet_workers.gateway.evaluation import through_gateway

        return through_gateway(self.measure, self.invocation(request, context), request, context)

    def measure(self, invocation: Invocation, request: EvaluateRequest, context: Context) -> Outcome:
        """Like `evaluate`, for an invocation that the caller has given other files, variables or sockets."""
        own, unsealed = context, context
        if scorer := scorer_of(context.data):
            scorer.require_worker(context)
            own = replace(context, prepared={k: v for k, v in context.prepared.items() if k != SCORER})
            unsealed = replace(own, sealed={})
        with self.workspace(invocation, unsealed) as workspace:
            self.remove_stale_results(out := workspace.work)
            reader = self.step_reader(workspace, invocation, request, context)
            env = {**self._default_variables(invocation, request), **invocation.env}
            env[OUT_VARIABLE] = self.seen_as(workspace)
            result = self._run_from_checkpoint(workspace, replace(invocation, env=env), reader, own)
            if context.pruned.is_set():
                outcome = Outcome("pruned")
            else:
                self.require_start(result, invocation)
                as_written = replace(request, metrics=context.as_written(request.metrics))
                if scorer and not result.failure:
                    outcome = scorer.score(invocation, result, out, as_written, context)
                else:
                    outcome = self.outcome(result, as_written, reader, out)
            if context.storage and (notes := context.storage.keep_artifacts(out, self.artifacts)):
                where = f"; with cwd, give the program {{out}} or ${OUT_VARIABLE}" * bool(self.cwd)
                context.observed["artifacts"] = result.mask.text("; ".join(notes[:5]))[:1000] + where
            return outcome

    def _run_from_checkpoint(
        self, workspace: Workspace, invocation: Invocation, reader: StepReader, context: Context
    ) -> ProgramResult:
        # A scorer has not checked the program's steps, so they are recorded only if they are acted on.
        reads_steps = SCORER not in context.data or self.needs_live_steps(context)

        def on_lines(stream: str, lines: bytes) -> None:
            live.add(stream, lines)
            if reads_steps:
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
        has_sealed = self.sealed or context.data.get(SCORER, {}).get("has_sealed")
        cases = {"cases": request.cases} if has_sealed else {}
        return Invocation(
            partial(self.command_for, request, context.data),
            {"params": dict(request.option.params), "seed": request.seed, **cases},
            files=changed(self.pinned(context), request.changes) if request.changes else None,
            patterns={name: re.compile(text, re.MULTILINE) for name, text in self.patterns.items()},
            sealed=request.cases == "sealed",
            terminate=context.pruned,
            terminal=self.needs_live_steps(context) if self.terminal is None else self.terminal,
        )

    def where_to_write(self) -> str:
        return f"; with cwd, give the program {{out}} or ${OUT_VARIABLE} as its path" * bool(self.cwd)

    def pin(self, pinning: Pinning) -> Manifest:
        self.check_patterns(pinning)
        self._check_cwd(pinning)
        if self.sealed:
            self.seal(self.sealed, pinning)
        committed, listed, start = self._committed(pinning), super().pin(pinning), pinning.starting_tree()
        manifest = committed | listed | start
        from_git = {name: file for name, file in committed.items() if name not in listed}
        pinning.warnings += pointer_warnings(from_git, pinning.blobs, f"[{pinning.place}] git", _GIT_REMEDY)
        pinning.warnings += pointer_warnings(start, pinning.blobs, "[evolve] repo", _EVOLVE_REMEDY)
        sealed_names = {file["digest"]: name for name, file in pinning.sealed.items()}
        for name, file in manifest.items():
            if file["digest"] in sealed_names and file["digest"] != EMPTY:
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
