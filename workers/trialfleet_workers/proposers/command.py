"""The `command` proposer: a program that edits the files in its working folder and prints a hypothesis."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import ClassVar

from pydantic import Field

from trialfleet_core.designs.evolve.decisions import Decision, Ruling
from trialfleet_core.study.pinned import Manifest
from trialfleet_workers.plugins.context import Context
from trialfleet_workers.programs.program import Command, Invocation
from trialfleet_workers.programs.results import InvalidReply, ProgramResult
from trialfleet_workers.proposers.interface import Draft, ProposeRequest
from trialfleet_workers.proposers.work_tree import TreeProposer
from trialfleet_workers.sandboxes.workspace import Workspace


class _Command(TreeProposer):
    command: Command

    def arguments(self) -> Sequence[str]:
        return self.command

    def propose(self, request: ProposeRequest, context: Context) -> Draft:
        told = {"seed": request.seed, **request.briefing()}
        told |= {"instructions": self.instructions} if self.instructions else {}
        call = Invocation(self.command, told, files=self.tree_files(request, context))
        if "gateway" not in context.data:
            return self._run(call, context, lambda: None)
        from trialfleet_workers.gateway.session import serving  # imports Tornado, which is slow

        with serving(context, request.seed) as gateway:
            return self._run(gateway.attach(call), gateway.context, lambda: gateway.capped)

    def _run(self, call: Invocation, context: Context, capped: Callable[[], str | None]) -> Draft:
        with self.workspace(call, context) as workspace:
            self.add_git(workspace)
            result = self.run_in(workspace, call, context)
            stopped = capped() or (result.limit and f"its {result.limit}")
            try:
                hypothesis = _hypothesis(result)
            except InvalidReply as problem:
                crash = Ruling(Decision.CRASH, f"the proposer gave no proposal: {problem}")
                return self._unfinished(crash, workspace, call.files or {}, context, stopped)
            return self.draft(hypothesis, workspace, call.files or {}, context, stopped)

    def _unfinished(
        self, crash: Ruling, workspace: Workspace, given: Manifest, context: Context, stopped: str | None
    ) -> Draft:
        """After a crash the patch is recorded, but it is measured only if a limit ended the program."""
        draft = self.draft("", workspace, given, context, stopped)
        return draft if stopped else replace(draft, ruling=crash)


class CommandProposerV1(_Command):
    """It makes no `.git`, reads no `.gitignore`, and keeps nothing of a program that did not finish."""

    version = "1"
    has_agent_defaults = False

    def add_git(self, workspace: Workspace) -> None:
        pass

    def ignored(self, workspace: Workspace, given: Manifest) -> Callable[[str, bool], bool]:
        return lambda name, is_folder: False

    def draft(
        self,
        hypothesis: str,
        workspace: Workspace,
        given: Manifest,
        context: Context,
        stopped: str | None = None,
    ) -> Draft:
        return super().draft(hypothesis, workspace, given, context)

    def _unfinished(
        self, crash: Ruling, workspace: Workspace, given: Manifest, context: Context, stopped: str | None
    ) -> Draft:
        return Draft("", ruling=crash)


class CommandProposer(_Command):
    version = "2"
    earlier_versions: ClassVar = (CommandProposerV1,)

    timeout: float = Field(1800, gt=0, le=366 * 86400)


def _hypothesis(result: ProgramResult) -> str:
    if failure := result.failure:
        raise InvalidReply(failure)
    if not isinstance(hypothesis := result.reply().get("hypothesis"), str):
        raise InvalidReply('its last line has no "hypothesis"')
    return result.mask.text(hypothesis)
