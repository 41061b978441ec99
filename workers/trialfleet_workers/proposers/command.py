"""The `command` proposer: a program that edits the files in its working folder and prints a hypothesis."""

import os
import posixpath
from collections.abc import Mapping, Sequence
from typing import Any

from trialfleet_core.designs.evolve.decisions import Decision, Ruling
from trialfleet_core.errors import BadInput
from trialfleet_core.protocol.plan import Traits
from trialfleet_core.protocol.usage import Usage
from trialfleet_core.study.pinned import Manifest
from trialfleet_workers.gateway.settings import max_gateway_usage, with_gateway
from trialfleet_workers.plugins.context import Context
from trialfleet_workers.plugins.pinning import Pinning
from trialfleet_workers.programs.program import Command, Invocation, Program
from trialfleet_workers.programs.results import InvalidReply, ProgramResult
from trialfleet_workers.proposers.interface import Draft, Proposer, ProposeRequest, pinned
from trialfleet_workers.sandboxes.output import Mask
from trialfleet_workers.sandboxes.workspace import Contents, File, UnusableFiles

# Running or checking code creates these folders. Their contents are left out of the patch.
_CACHE_FOLDERS = frozenset({"__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache"})


class CommandProposer(Program, Proposer):
    version = "1"

    command: Command

    def arguments(self) -> Sequence[str]:
        return self.command

    def bind(self, pinning: Pinning) -> Traits:
        if relative := self.relative_mounts:  # Its link would count as one of the proposer's edits.
            raise BadInput(f'[{pinning.place}] mounts has "{relative[0]}", but must have absolute paths')
        return with_gateway(super().bind(pinning), self, pinning)

    def worst_case(self, request: Any, context: Context) -> Usage:
        return max_gateway_usage(context.data)

    def estimate(self, traits: Traits, pinning: Pinning) -> Usage:
        return max_gateway_usage(traits.data)

    def propose(self, request: ProposeRequest, context: Context) -> Draft:
        own = {name: file for name, file in self.pinned(context).items() if name not in request.changes}
        call = Invocation(
            self.command, {"seed": request.seed, **request.briefing()}, files=own | request.files
        )
        if "gateway" not in context.data:
            return self._draft(call, context)
        from trialfleet_workers.gateway.session import serving  # imports Tornado, which is slow

        with serving(context, request.seed) as gateway:
            return self._draft(gateway.attach(call), gateway.context)

    def _draft(self, call: Invocation, context: Context) -> Draft:
        with self.run_and_keep_workspace(call, context) as (result, workspace):
            try:
                hypothesis = _hypothesis(result)
            except InvalidReply as problem:
                return Draft("", ruling=Ruling(Decision.CRASH, f"the proposer gave no proposal: {problem}"))
            try:
                edits = _edits(call.files or {}, _files(workspace.read_back(), result.mask))
                self._refuse_secrets(edits, call.files or {}, context, result.mask)
            except UnusableFiles as problem:
                return Draft(hypothesis, ruling=Ruling(Decision.INVALID, str(problem)))
            return Draft(hypothesis, edits)

    def _refuse_secrets(
        self, edits: Mapping[str, File | None], given: Manifest, context: Context, mask: Mask
    ) -> None:
        """Refuse an edit that adds a secret to a file. A value that the file already had is allowed."""
        variables = (*self.passed_variables, *context.secrets)
        secrets = [Mask([os.environ.get(variable, "")]) for variable in variables]
        for name, file in edits.items():
            old = os.fsencode(name) + b"\0" + context.blob(given[name]["digest"]) if name in given else b""
            new = os.fsencode(name) + b"\0" + file.data if file else b""
            if any(secret.data(new) != new and secret.data(old) == old for secret in secrets):
                raise UnusableFiles(f"it writes a secret from its environment into {_quoted(name, mask)}")


def _hypothesis(result: ProgramResult) -> str:
    if failure := result.failure:
        raise InvalidReply(failure)
    if not isinstance(hypothesis := result.reply().get("hypothesis"), str):
        raise InvalidReply('its last line has no "hypothesis"')
    return result.mask.text(hypothesis)


def _files(left: Contents, mask: Mask) -> dict[str, File]:
    """The files in the proposer's folder after it ran. A link to one of them is replaced by a copy."""
    files = dict(left.files)
    if special := [name for name in left.special if not _in_cache_folder(name)]:
        raise UnusableFiles(f"it leaves {_quoted(special[0], mask)}, which is not a file")
    for name, target in left.links.items():
        if reached := left.files.get(posixpath.normpath(posixpath.join(posixpath.dirname(name), target))):
            files[name] = reached
        elif not _in_cache_folder(name):
            raise UnusableFiles(
                f"it leaves the link {_quoted(name, mask)}, which leads outside the tree's files"
            )
    return files


def _edits(given: Manifest, files: Mapping[str, File]) -> dict[str, File | None]:
    names = (name for name in {*given, *files} if not _in_cache_folder(name))
    return {name: files.get(name) for name in sorted(names) if pinned(files.get(name)) != given.get(name)}


def _quoted(name: str, mask: Mask) -> str:
    """Secrets are masked before the name is shortened, because the mask cannot find half of a secret."""
    return f"{mask.text(name)!r:.200}"


def _in_cache_folder(name: str) -> bool:
    return not _CACHE_FOLDERS.isdisjoint(name.split("/"))
