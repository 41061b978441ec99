"""The base of proposers that run a program in a copy of the tree, and take what it leaves as the edit."""

import os
import posixpath
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from trialfleet_core.designs.evolve.decisions import Decision, Ruling
from trialfleet_core.digests import Json
from trialfleet_core.errors import BadInput, Fault
from trialfleet_core.protocol.plan import Traits
from trialfleet_core.protocol.usage import Usage
from trialfleet_core.study.pinned import Manifest
from trialfleet_workers.gateway.binding import max_gateway_usage, with_gateway
from trialfleet_workers.plugins.context import Context
from trialfleet_workers.plugins.pinning import Pinning
from trialfleet_workers.programs.program import Program
from trialfleet_workers.proposers.interface import Draft, Proposer, ProposeRequest, pinned
from trialfleet_workers.proposers.protection import IGNORES_ABOVE_KEY, will_restore
from trialfleet_workers.sandboxes.output import Mask
from trialfleet_workers.sandboxes.workspace import Contents, File, UnusableFiles, Workspace

# Running or checking code creates these folders. Their contents are left out of the patch.
_CACHE_FOLDERS = frozenset({"__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache"})


class TreeProposer(Program, Proposer):
    has_agent_defaults: ClassVar[bool] = True
    """Whether the gateway's caps default to what a coding agent needs."""

    instructions: str = ""

    def bind(self, pinning: Pinning) -> Traits:
        if relative := self.relative_mounts:  # Its link would count as one of the proposer's edits.
            raise BadInput(f'[{pinning.place}] mounts has "{relative[0]}", but must have absolute paths')
        models = self.gateway_models(pinning)
        return with_gateway(super().bind(pinning), self, pinning, models, agent=self.has_agent_defaults)

    def gateway_models(self, pinning: Pinning) -> Json:
        """Tables of models, by name, that its gateway serves beside those of `[gateway]`."""
        return {}

    def worst_case(self, request: Any, context: Context) -> Usage:
        return max_gateway_usage(context.data)

    def estimate(self, traits: Traits, pinning: Pinning) -> Usage:
        return max_gateway_usage(traits.data)

    def tree_files(self, request: ProposeRequest, context: Context) -> Manifest:
        """The tree to improve, and the proposer's own pinned files."""
        own = {name: file for name, file in self.pinned(context).items() if name not in request.changes}
        return own | request.files

    def add_git(self, workspace: Workspace) -> None:
        """The user's history may hold hidden files, so the proposer gets one new commit of what it sees."""
        from trialfleet_workers.proposers.git_folder import commit_all  # imports Dulwich, which is slow

        try:
            commit_all(workspace.work)
        except OSError as error:
            raise Fault(f"cannot write .git under {workspace.root.parent}: {error.strerror}") from None

    def draft(
        self,
        hypothesis: str,
        workspace: Workspace,
        given: Manifest,
        context: Context,
        stopped: str | None = None,
    ) -> Draft:
        """What the program left, once it has ended. For `stopped`, see `Draft`."""
        try:
            edits = self.edits(workspace, given, context)
        except UnusableFiles as problem:
            return Draft(hypothesis, ruling=Ruling(Decision.INVALID, str(problem)), stopped=stopped)
        return Draft(hypothesis, edits, stopped=stopped)

    def edits(self, workspace: Workspace, given: Manifest, context: Context) -> dict[str, File | None]:
        """Raises `UnusableFiles` if the work folder holds something that a patch cannot."""
        from trialfleet_workers.proposers.git_folder import IgnoredFiles

        ignored = IgnoredFiles(workspace.work, given, context.data["evolve"].get(IGNORES_ABOVE_KEY, ()))
        left, mask = workspace.read_back(ignored), self.mask(context)
        files = _files(_without_restored_links(left, context), mask)
        names = sorted(name for name in {*given, *files} if not _in_cache_folder(name))
        edits = {name: files.get(name) for name in names if pinned(files.get(name)) != given.get(name)}
        self._refuse_secrets(edits, given, context)
        return edits

    def _refuse_secrets(self, edits: Mapping[str, File | None], given: Manifest, context: Context) -> None:
        """Refuse an edit that adds a secret to a file. A value that the file already had is allowed."""
        variables = (*self.passed_variables, *context.secrets)
        secrets = [Mask([os.environ.get(variable, "")]) for variable in variables]
        for name, file in edits.items():
            old = os.fsencode(name) + b"\0" + context.blob(given[name]["digest"]) if name in given else b""
            new = os.fsencode(name) + b"\0" + file.data if file else b""
            if any(secret.data(new) != new and secret.data(old) == old for secret in secrets):
                quoted = _quoted(name, self.mask(context))
                raise UnusableFiles(f"it writes a secret from its environment into {quoted}")


def _without_restored_links(left: Contents, context: Context) -> Contents:
    """A link or pipe in a place that is restored anyway does not void the patch."""
    links = {name: target for name, target in left.links.items() if not will_restore(name, context)}
    special = [name for name in left.special if not will_restore(name, context)]
    return replace(left, links=links, special=special)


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
                f"it leaves the link {_quoted(name, mask)}, which leads outside the tree, or not to a file"
            )
    return files


def _quoted(name: str, mask: Mask) -> str:
    """Secrets are masked before the name is shortened, because the mask cannot find half of a secret."""
    return f"{mask.text(name)!r:.200}"


def _in_cache_folder(name: str) -> bool:
    return not _CACHE_FOLDERS.isdisjoint(name.split("/"))
