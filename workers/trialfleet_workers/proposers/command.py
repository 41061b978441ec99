"""The `command` proposer: any program that edits the files around it and says why."""

import os
import posixpath
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from trialfleet_core.digests import digest
from trialfleet_core.evolve.decisions import Decision, Ruling
from trialfleet_core.files import Manifest
from trialfleet_core.plan import Traits
from trialfleet_core.usage import Usage
from trialfleet_workers.context import Context
from trialfleet_workers.gateway.session import serving
from trialfleet_workers.gateway.settings import most_spent, with_gateway
from trialfleet_workers.pinning import Pinning
from trialfleet_workers.programs.program import Call, Command, Program
from trialfleet_workers.programs.results import NoReply, Result
from trialfleet_workers.proposers.interface import Draft, Proposer, ProposeRequest
from trialfleet_workers.sandboxes.workspace import Contents, File, Unreadable

# Running or checking code leaves these behind. They are dropped, so nothing in them is ever measured.
_BY_PRODUCTS = frozenset({"__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache"})


class CommandProposer(Program, Proposer):
    version = "1"

    command: Command

    def arguments(self) -> Sequence[str]:
        return self.command

    def bind(self, pinning: Pinning) -> Traits:
        return with_gateway(super().bind(pinning), self, pinning)

    def worst_case(self, request: Any, context: Context) -> Usage:
        return most_spent(context.data)

    def estimate(self, traits: Traits, pinning: Pinning) -> Usage:
        return most_spent(traits.data)

    def propose(self, request: ProposeRequest, context: Context) -> Draft:
        own = {name: file for name, file in self.pinned(context).items() if name not in request.changes}
        call = Call(self.command, {"seed": request.seed, **request.briefing()}, files=own | request.files)
        if "gateway" not in context.data:
            return self._draft(call, context)
        with serving(context, request.seed) as gateway:
            return self._draft(replace(call, sockets=gateway.sockets), gateway.context)

    def _draft(self, call: Call, context: Context) -> Draft:
        with self.ran(call, context) as (result, workspace):
            try:
                hypothesis = _hypothesis(result)
            except NoReply as problem:
                return Draft("", ruling=Ruling(Decision.CRASH, f"the proposer gave no proposal: {problem}"))
            try:
                return Draft(hypothesis, _edits(call.files or {}, workspace.read_back(), result))
            except Unreadable as problem:
                return Draft(hypothesis, ruling=Ruling(Decision.INVALID, result.mask.text(str(problem))))


def _hypothesis(result: Result) -> str:
    if failure := result.failure:
        raise NoReply(failure)
    if not isinstance(hypothesis := result.reply().get("hypothesis"), str):
        raise NoReply('its last line has no "hypothesis"')
    return result.mask.text(hypothesis)


def _edits(given: Manifest, left: Contents, result: Result) -> dict[str, File | None]:
    """What differs from what the proposer was given. A link to a file of the tree becomes a copy of it."""
    files = dict(left.files)
    if special := [name for name in left.special if not _by_product(name)]:
        raise Unreadable(f"it leaves {special[0]!r:.200}, which is not a file")
    for name, target in left.links.items():
        reached = left.files.get(posixpath.normpath(posixpath.join(posixpath.dirname(name), target)))
        if reached is None:
            raise Unreadable(f"it leaves the link {name!r:.200}, which leads outside the tree's files")
        files[name] = reached
    edits: dict[str, File | None] = {name: None for name in given if name not in files}
    for name, file in files.items():
        if given.get(name) != {
            "digest": digest(file.data),
            "executable": file.executable,
        } and not _by_product(name):
            if any(result.mask.data(data) != data for data in (file.data, os.fsencode(name))):
                raise Unreadable(f"it writes a secret from its environment into {name!r:.200}")
            edits[name] = file
    return edits


def _by_product(name: str) -> bool:
    return not _BY_PRODUCTS.isdisjoint(name.split("/"))
