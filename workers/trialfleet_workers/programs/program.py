"""The base of every plug-in that runs a user's program."""

import json
import os
import re
import signal
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator

from trialfleet_core.digests import Json, digest, encode
from trialfleet_core.errors import Fault, FaultKind
from trialfleet_core.protocol.plan import Traits
from trialfleet_core.study.pinned import Manifest
from trialfleet_core.study.spec import Names
from trialfleet_workers.plugins.context import Context
from trialfleet_workers.plugins.interfaces import Plugin
from trialfleet_workers.plugins.pinning import Pinning
from trialfleet_workers.programs.confinement import Confinement
from trialfleet_workers.programs.results import ProgramResult
from trialfleet_workers.sandboxes.interface import Cause, Launch
from trialfleet_workers.sandboxes.launcher import WORK
from trialfleet_workers.sandboxes.output import MAX_LINE_BYTES, Mask, Output
from trialfleet_workers.sandboxes.workspace import File, Workspace, workspace_in

RETRY_EXIT_CODE = 75
MAX_KILLED_ATTEMPTS = 2


def _arguments(value: object) -> object:
    if isinstance(value, str) or not value:
        raise ValueError('must be a list of arguments, such as ["python3", "bench.py"]; there is no shell')
    if not isinstance(value, list | tuple):
        return value
    if value[0] == "" or any(isinstance(item, str) and "\0" in item for item in value):
        raise ValueError("must begin with the name of a program, and hold no NUL character")
    return [json.dumps(item) if isinstance(item, int | float) else item for item in value]


Command = Annotated[tuple[str, ...], BeforeValidator(_arguments)]


@dataclass(frozen=True)
class Invocation:
    """The command, input and files for one run of a program."""

    command: Sequence[str]
    input: Json
    files: Manifest | None = None
    """If given, these files replace those that were pinned when the study was bound."""
    written: Mapping[str, File] = field(default_factory=dict)
    """Extra files, given by content instead of digest. They replace pinned files of the same name."""
    env: Mapping[str, str] = field(default_factory=dict)
    sockets: Mapping[str, Path] = field(default_factory=dict)
    """Listening Unix sockets (see `socket_path`), keyed by the variable that gives the program their path."""
    patterns: Mapping[str, re.Pattern[str]] = field(default_factory=dict)
    max_line_bytes: int = MAX_LINE_BYTES
    sealed: bool = False
    """Whether to add `context.sealed` to the files. If so, none of the program's output is recorded."""


class Program(Confinement, Plugin):
    files: Names = ()

    def bind(self, pinning: Pinning) -> Traits:
        self.check_keys(pinning.place)
        manifest = self.pin(pinning)
        self._warn_of_unpinned(manifest, pinning)
        data = {"files": pinning.keep(encode(manifest))}
        data |= self.bind_settings(manifest, pinning)
        return Traits(data=data, prepares=self.sandbox.uses_image, confined=self.sandbox.confines)

    def pin(self, pinning: Pinning) -> Manifest:
        """Pin the files that are copied into the program's work folder."""
        return pinning.files(self.patterns_to_pin(pinning))

    def patterns_to_pin(self, pinning: Pinning) -> Sequence[str]:
        return self.files

    def bind_settings(self, manifest: Manifest, pinning: Pinning) -> Json:
        """Check a subclass's own keys, and return the values to add to `context.data`."""
        return {}

    def arguments(self) -> Sequence[str]:
        """The command as the study gives it."""
        return ()

    def prepare(self, context: Context) -> Json:
        self.check_worker(context.slot)
        return self.sandbox.prepare(self.image, context.stop)

    def pinned(self, context: Context) -> Manifest:
        manifest: Manifest = context.parsed(context.data["files"], json.loads)
        return manifest

    def run(self, invocation: Invocation, context: Context) -> ProgramResult:
        """Run the program once. Raise `Fault` if it is killed from outside or asks to be retried."""
        with self.run_and_keep_workspace(invocation, context) as (result, _):
            return result

    @contextmanager
    def run_and_keep_workspace(
        self, invocation: Invocation, context: Context
    ) -> Iterator[tuple[ProgramResult, Workspace]]:
        """Like `run`, but keep the work folder until the block ends, for `Workspace.read_back`."""
        self.check_worker(context.slot)
        with workspace_in(context.slot.scratch) as workspace:
            files = self._fill(workspace, invocation, context)
            prepared = context.prepared or self.sandbox.prepare(self.image, context.stop)
            context.observed |= {"isolation": self.isolation, "files": files, **prepared}
            if context.slot.gpu is not None:
                context.observed["gpu"] = context.slot.gpu
            result = self._launch(invocation, workspace, prepared, context)
            context.observed["seconds"] = round(result.ending.seconds, 6)
            _raise_if_retryable(result, invocation, context)
            yield result, workspace

    def _fill(self, workspace: Workspace, invocation: Invocation, context: Context) -> str:
        """Write the files, and return the digest of their manifest."""
        manifest = dict(self.pinned(context) if invocation.files is None else invocation.files)
        for name, file in invocation.written.items():
            manifest[name] = {"digest": digest(file.data), "executable": file.executable}
        sealed = context.sealed if invocation.sealed else {}
        for name, pinned in (manifest := manifest | sealed).items():
            if name in invocation.written and name not in sealed:
                workspace.write(name, invocation.written[name])
            else:
                workspace.write(name, File(context.blob(pinned["digest"]), pinned["executable"]))
        return digest(encode(manifest))

    def _launch(
        self, invocation: Invocation, workspace: Workspace, prepared: Json, context: Context
    ) -> ProgramResult:
        withheld = [name for name, denied in context.secrets.items() if denied]
        mask = Mask(os.environ.get(name, "") for name in (*self.env, *context.secrets))
        launch = Launch(
            invocation.command,
            workspace,
            stdin=json.dumps(invocation.input).encode() + b"\n",
            stdout=Output(mask, invocation.patterns, invocation.max_line_bytes),
            stderr=Output(mask, invocation.patterns),
            limits=self.limits,
            env=invocation.env,
            passed=self.env,
            withheld=withheld,
            sockets=invocation.sockets,
            mounts=self.mounts,
            network=bool(self.network),
            gpu=context.slot.gpu,
            prepared=prepared,
            stop=context.stop,
        )
        try:
            ending = self.sandbox.run(launch)
        finally:
            for name, output in (("stdout", launch.stdout), ("stderr", launch.stderr)):
                if output.size and not invocation.sealed:
                    context.attachments[name] = output.kept()
        folder = WORK if self.sandbox.confines else str(workspace.work)
        return ProgramResult(
            ending, launch.limits, launch.stdout, launch.stderr, mask, invocation.sealed, folder
        )

    def _warn_of_unpinned(self, manifest: Manifest, pinning: Pinning) -> None:
        for argument in self.arguments():
            name = os.path.normpath(argument.partition("=")[2] if argument.startswith("-") else argument)
            committed = pinning.start.files if pinning.start else {}
            known = name in manifest or name in committed or name in pinning.sealed or os.path.isabs(name)
            if not known and os.path.isfile(pinning.folder / name):
                pinning.warnings.append(
                    f'[{pinning.place}] command names "{name}", which is not pinned, so the program will '
                    "not find it; add it to files"
                )


def _raise_if_retryable(result: ProgramResult, invocation: Invocation, context: Context) -> None:
    """Raise `Fault` if the program asked to be retried or was killed from outside.

    A proposed tree or a proposer that is killed on every attempt counts as a crash in the end, so that one
    bad candidate cannot block the run.
    """
    cause, number = result.ending.cause, result.ending.number
    if cause is Cause.EXIT and number == RETRY_EXIT_CODE:
        raise Fault(
            result.explain_briefly(
                f"the program exited with {RETRY_EXIT_CODE}, which asks for another attempt"
            )
        )
    if cause is Cause.SIGNAL and number in (signal.SIGKILL, signal.SIGTERM):
        if invocation.files is not None and context.attempt >= MAX_KILLED_ATTEMPTS:
            return
        raise Fault(
            f"the program was ended from outside by {signal.Signals(number).name}; if the machine ran "
            "out of RAM, set a limit with the key memory, so that exceeding it counts as a failure",
            FaultKind.TRANSIENT if invocation.files is None else FaultKind.KILLED,
        )
