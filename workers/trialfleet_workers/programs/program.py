"""The base of every plug-in that runs a user's program."""

import json
import os
import re
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from threading import Event
from typing import Annotated, ClassVar

from pydantic import BeforeValidator

from trialfleet_core.digests import Json, digest, encode
from trialfleet_core.errors import Fault, FaultKind
from trialfleet_core.protocol.plan import Traits
from trialfleet_core.study.pinned import Manifest
from trialfleet_core.study.sections import Names
from trialfleet_workers.plugins.context import Context
from trialfleet_workers.plugins.interfaces import Plugin
from trialfleet_workers.plugins.pinning import Pinning
from trialfleet_workers.programs import unpinned
from trialfleet_workers.programs.confinement import Confinement
from trialfleet_workers.programs.local_paths import LocalPaths, absolute
from trialfleet_workers.programs.results import ProgramResult
from trialfleet_workers.sandboxes.interface import Cause, Launch, Port
from trialfleet_workers.sandboxes.interpreters import interpreter_for, is_in_virtualenv
from trialfleet_workers.sandboxes.launcher import WORK
from trialfleet_workers.sandboxes.output import MAX_LINE_BYTES, Mask, Output
from trialfleet_workers.sandboxes.workspace import File, Workspace, workspace_in

RETRY_EXIT_CODE = 75
MAX_KILLED_ATTEMPTS = 2
_LIMIT_KEYS = {
    Cause.TIME: "timeout",
    Cause.MEMORY: "memory",
    Cause.DISK: "disk",
    Cause.PROCESSES: "max_processes",
}


class RetryRequested(Fault):
    """The program ended by itself, and asked for another attempt."""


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

    command: Sequence[str] | Callable[[str], Sequence[str]]
    """The arguments, or a function that gives them from the path of the work folder."""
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
    on_lines: Callable[[str, bytes], None] = lambda stream, lines: None
    """Called with "stdout" or "stderr" and whole lines of that stream, as they arrive."""
    terminate: Event = field(default_factory=Event)
    terminal: bool = False
    port: Port | None = None
    pipes: tuple[int, int] | None = None
    """See `Launch`."""


class Program(Confinement, Plugin):
    limit_keys: ClassVar[tuple[str, ...]] = tuple(_LIMIT_KEYS.values())

    files: Names = ()

    def bind(self, pinning: Pinning) -> Traits:
        self.check_keys(pinning.place)
        data = self.data_for(self.pin(pinning), pinning)
        return Traits(data=data, prepares=self.sandbox.uses_image, confined=self.sandbox.confines)

    def data_for(self, manifest: Manifest, pinning: Pinning) -> Json:
        """Check the keys against these files, and return what tasks get as `context.data`."""
        paths = self.local_paths(manifest, pinning)
        pinning.warnings += self._warnings(manifest, paths, pinning)
        data = {"files": pinning.keep(encode(manifest)), **paths.as_data()}
        return data | self.bind_settings(manifest, pinning)

    def pin(self, pinning: Pinning) -> Manifest:
        """Pin the files that are copied into the program's work folder."""
        return pinning.files(self.patterns_to_pin(pinning), without=self.relative_mounts)

    def patterns_to_pin(self, pinning: Pinning) -> Sequence[str]:
        return self.files

    def local_paths(self, manifest: Manifest, pinning: Pinning) -> LocalPaths:
        links = {name: absolute(pinning.folder, name) for name in self.relative_mounts}
        program = self._virtualenv_program(pinning.folder)
        is_local = program and os.path.normpath(program) not in manifest
        return LocalPaths(links=links, program=absolute(pinning.folder, program) if is_local else None)

    def _virtualenv_program(self, folder: Path) -> str:
        """The command's program if it is given by a relative path into a virtual environment."""
        program = next(iter(self.arguments()), "")
        is_relative = "/" in program and not os.path.isabs(program)
        return program if is_relative and is_in_virtualenv(folder / program) else ""

    def bind_settings(self, manifest: Manifest, pinning: Pinning) -> Json:
        """Check a subclass's own keys, and return the values to add to `context.data`."""
        return {}

    def arguments(self) -> Sequence[str]:
        """The command as the study gives it."""
        return ()

    def prepare(self, context: Context) -> Json:
        self.check_worker(context.slot, LocalPaths.of(context.data))
        return self.sandbox.prepare(self.image, context.stop)

    def pinned(self, context: Context) -> Manifest:
        manifest: Manifest = context.parsed(context.data["files"], json.loads)
        return manifest

    def mask(self, context: Context) -> Mask:
        return Mask(os.environ.get(name, "") for name in (*self.passed_variables, *context.secrets))

    def run(self, invocation: Invocation, context: Context) -> ProgramResult:
        """Run the program once. Raise `Fault` if it is killed from outside or asks to be retried."""
        with self.run_and_keep_workspace(invocation, context) as (result, _):
            return result

    @contextmanager
    def run_and_keep_workspace(
        self, invocation: Invocation, context: Context
    ) -> Iterator[tuple[ProgramResult, Workspace]]:
        """Like `run`, but keep the work folder until the block ends, for `Workspace.read_back`."""
        with self.workspace(invocation, context) as workspace:
            yield self.run_in(workspace, invocation, context), workspace

    @contextmanager
    def workspace(self, invocation: Invocation, context: Context) -> Iterator[Workspace]:
        """A workspace that is ready for `run_in`. With `cwd` it is empty, and only takes the output."""
        paths = LocalPaths.of(context.data)
        self.check_worker(context.slot, paths)
        with workspace_in(context.slot.scratch) as workspace:
            if paths.cwd:
                context.observed["cwd"] = paths.cwd
            else:
                context.observed["files"] = self._fill(workspace, invocation, context)
                for name, target in paths.links.items():
                    workspace.link(name, target)
            yield workspace

    def run_in(self, workspace: Workspace, invocation: Invocation, context: Context) -> ProgramResult:
        prepared = context.prepared or self.sandbox.prepare(self.image, context.stop)
        context.observed |= {"isolation": self.isolation, **prepared}
        if context.slot.gpu is not None:
            context.observed["gpu"] = context.slot.gpu
        result = self._launch(invocation, workspace, prepared, context)
        context.observed["seconds"] = round(result.ending.seconds, 6)
        if result.ending.cause in _LIMIT_KEYS:
            context.limits_reached.add(_LIMIT_KEYS[result.ending.cause])
        if not invocation.terminate.is_set():
            _raise_if_retryable(result, invocation, context)
        return result

    def seen_as(self, workspace: Workspace) -> str:
        """The path by which the program knows its work folder."""
        return WORK if self.sandbox.confines else str(workspace.work)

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
        mask, paths, folder = self.mask(context), LocalPaths.of(context.data), self.seen_as(workspace)
        command = invocation.command(folder) if callable(invocation.command) else invocation.command
        mounts = self.mounted(paths)
        if paths.program:
            command = [paths.program, *command[1:]]
            mounts += interpreter_for(paths.program).paths if self.sandbox.uses_image else ()
        on_stdout, on_stderr = (partial(invocation.on_lines, stream) for stream in ("stdout", "stderr"))
        launch = Launch(
            command,
            workspace,
            stdin=json.dumps(invocation.input).encode() + b"\n",
            stdout=Output(mask, invocation.patterns, invocation.max_line_bytes, on_stdout),
            stderr=Output(mask, invocation.patterns, on_lines=on_stderr),
            limits=self.limits,
            env={**self.literal_variables, **invocation.env},
            passed=self.passed_variables,
            withheld=withheld,
            sockets=invocation.sockets,
            mounts=mounts,
            network=bool(self.network),
            gpu=context.slot.gpu,
            prepared=prepared,
            stop=context.stop,
            terminate=invocation.terminate,
            terminal=invocation.terminal,
            cwd=paths.cwd,
            pipes=invocation.pipes,
            port=invocation.port and self._unless_configured(invocation.port),
        )
        try:
            ending = self.sandbox.run(launch)
        finally:
            for name, output in (("stdout", launch.stdout), ("stderr", launch.stderr)):
                if output.size and not invocation.sealed:
                    context.attachments[name] = output.kept()
        return ProgramResult(
            ending, launch.limits, launch.stdout, launch.stderr, mask, invocation.sealed, folder
        )

    def _unless_configured(self, port: Port) -> Port:
        """If `env` names OPENAI_API_KEY, for example, none of the port's OPENAI_ variables is set."""
        given = {*self.passed_variables, *self.literal_variables}

        def variables(address: str) -> dict[str, str]:
            offered = port.variables(address)
            providers = tuple(name.partition("_")[0] for name in given.intersection(offered))
            return {name: value for name, value in offered.items() if not name.startswith(providers)}

        return replace(port, variables=variables)

    def _warnings(self, manifest: Manifest, paths: LocalPaths, pinning: Pinning) -> Iterator[str]:
        place = f"[{pinning.place}]"
        for name in self.secret_literals():
            yield (
                f"{place} env gives the value of {name}, which is stored with the run; if it is a secret, "
                f'set it on the workers and write env = ["{name}"]'
            )
        for key, path in (("cwd", paths.cwd), *(("mounts", one) for one in paths.links.values())):
            if path and not os.path.exists(path):
                yield f"{place} {key} names {path}, which is not on this machine; the workers must have it"
        if paths.cwd:
            return
        program = self._virtualenv_program(pinning.folder)
        if paths.program and self.sandbox.uses_image:
            yield (
                f'{place} "{program}" was built for this machine, so it works only in an image of the same '
                'system; otherwise install its packages in the image, and write "python3"'
            )
        elif program and not paths.program and not any(name.endswith("pyvenv.cfg") for name in manifest):
            yield f'{place} a copy of "{program}" does not find its packages; remove it from files'
        yield from unpinned.warnings(self.arguments()[bool(program) :], manifest, paths.links, pinning)


def _raise_if_retryable(result: ProgramResult, invocation: Invocation, context: Context) -> None:
    """Raise `Fault` if the program asked to be retried or was killed from outside.

    A proposed tree or a proposer that is killed on every attempt counts as a crash in the end, so that one
    bad candidate cannot block the run.
    """
    cause, number = result.ending.cause, result.ending.number
    if cause is Cause.EXIT and number == RETRY_EXIT_CODE:
        raise RetryRequested(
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
