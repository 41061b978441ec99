"""The lifecycle of a proposal that an agent makes, whatever kind of agent it is."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial
from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from trialfleet_core.digests import encode
from trialfleet_core.protocol.plan import Traits
from trialfleet_workers.plugins.context import Context
from trialfleet_workers.plugins.pinning import Pinning
from trialfleet_workers.programs.program import Invocation
from trialfleet_workers.programs.results import ProgramResult
from trialfleet_workers.proposers.agents.checkpoints import Checkpoints
from trialfleet_workers.proposers.agents.conversation import MAX_QUESTIONS, Conversation, Progress
from trialfleet_workers.proposers.agents.own_tools import Check, Tool, ToolError, ask_tool
from trialfleet_workers.proposers.agents.settings import AgentSettings
from trialfleet_workers.proposers.agents.turns import Agent, hold
from trialfleet_workers.proposers.interface import Draft, ProposeRequest
from trialfleet_workers.proposers.work_tree import TreeProposer
from trialfleet_workers.sandboxes.workspace import File, UnusableFiles, Workspace, workspace_in

if TYPE_CHECKING:
    from trialfleet_workers.gateway.session import Gateway

ABANDON_SECONDS = 5
"""How long a model call may go on after its conversation has ended."""
_ENDING_SECONDS = 300
"""The sandbox's own timeout is this much later than the conversation's, so that an agent can be stopped."""
_CAUSE_CHARACTERS = 400
_XDG = {"CONFIG": ".config", "DATA": ".local/share", "STATE": ".local/state", "CACHE": ".cache"}


@dataclass(frozen=True)
class Session:
    """What one attempt gives to its agent."""

    conversation: Conversation
    context: Context
    gateway: "Gateway | None"
    workspace: Workspace
    invocation: Invocation
    """It has the files and the variables for any program of the agent, and no command."""
    folder: str
    home: str
    """The paths of its working folder and its home folder, inside its sandbox."""
    tools: Mapping[str, Tool]
    run: Callable[[Invocation], ProgramResult]
    """Runs a program in the workspace, for as long as the conversation may last."""


class AgentProposer(AgentSettings, TreeProposer):
    limit_keys: ClassVar = (*TreeProposer.limit_keys, "turns", "repeats", "answer_timeout")

    timeout: float = Field(3600, gt=0, le=366 * 86400)

    @abstractmethod
    def start_agent(self, session: Session) -> AbstractContextManager[Agent]: ...

    def is_unmetered(self, session: Session) -> bool:
        """Whether the agent may have called a model that the gateway did not count."""
        return False

    def bind(self, pinning: Pinning) -> Traits:
        traits = super().bind(pinning)
        changes = {
            "data": traits.data | ({"check_notes": pinning.study.design.notes} if self.checks else {}),
            "metered": traits.metered or self.checks > 0,
            "checks": self.checks,
            "stores_files": self.checkpoints,
        }
        return traits.model_copy(update=changes)

    def propose(self, request: ProposeRequest, context: Context) -> Draft:
        files = self.tree_files(request, context)
        with self.workspace(invocation := Invocation((), {}, files=files), context) as workspace:
            self.add_git(workspace)
            checkpoints = Checkpoints(workspace, context.storage, self.mask(context))
            with _gateway(context, request.seed, checkpoints) as gateway:
                inner = gateway.context if gateway else context
                conversation = Conversation(
                    self,
                    self.timeout,
                    inner,
                    checkpoints,
                    self.mask(context),
                    lambda: gateway.capped if gateway else None,
                )
                self._hold(
                    self._session(request, conversation, inner, gateway, workspace, invocation), request
                )
            context.steering = conversation.progress.steering
            stopped = conversation.stopped and conversation.stopped.partition("\n")[0][:_CAUSE_CHARACTERS]
            return self.draft(conversation.progress.last_message.strip(), workspace, files, context, stopped)

    def _hold(self, session: Session, request: ProposeRequest) -> None:
        conversation = session.conversation
        try:
            with conversation.watched():
                hold(conversation, partial(self.start_agent, session), self, self.instructions, request)
            if conversation.stopped:
                conversation.record("stopped", conversation.stopped)
        finally:
            _note(conversation.progress, session.context, self.is_unmetered(session))

    def _session(
        self,
        request: ProposeRequest,
        conversation: Conversation,
        context: Context,
        gateway: "Gateway | None",
        workspace: Workspace,
        invocation: Invocation,
    ) -> Session:
        tools = {"ask": ask_tool(conversation)} if self.questions == "ask" else {}
        if self.checks:
            present = partial(self._present_draft, conversation.checkpoints, request, context)
            tools["check"] = Check(self, request, context, conversation, present).tool
        home = "/tmp" if self.sandbox.confines else str(workspace.tmp)
        invocation = replace(invocation, env=self._variables(home, request, context))
        places = (self.seen_as(workspace), home)
        run = partial(self.lasting.run_in, workspace, context=context)
        return Session(conversation, context, gateway, workspace, invocation, *places, tools, run)

    @property
    def lasting(self) -> "AgentProposer":
        """The same, with a timeout that lets a program run for the whole conversation."""
        waiting = self.answer_timeout * MAX_QUESTIONS if "ask" in (self.permissions, self.questions) else 0
        return self.model_copy(update={"timeout": self.timeout + waiting + _ENDING_SECONDS})

    def _variables(self, home: str, request: ProposeRequest, context: Context) -> dict[str, str]:
        """An agent gets a home of its own even if it is not confined, because checkpoints keep its home."""
        given = {*self.passed_variables, *self.literal_variables}
        variables = {"TRIALFLEET_SEED": str(request.seed)}
        variables |= {"TRACEPARENT": context.traceparent} if context.traceparent else {}
        if not self.sandbox.confines and "HOME" not in given:
            variables |= {"HOME": home} | {f"XDG_{kind}_HOME": f"{home}/{to}" for kind, to in _XDG.items()}
        return {name: value for name, value in variables.items() if name not in given}

    def _present_draft(self, checkpoints: Checkpoints, request: ProposeRequest, context: Context) -> Draft:
        """The agent is still running, so the draft is read from a copy that it cannot change."""
        files = self.tree_files(request, context)
        start = {name: File(context.blob(one["digest"]), one["executable"]) for name, one in files.items()}
        try:
            tree = checkpoints.tree(start)
        except (UnusableFiles, OSError) as problem:
            raise ToolError(f"The tree cannot be read: {problem}") from None
        with workspace_in(context.slot.scratch) as copy:
            for name, file in tree.files.items():
                copy.write(name, file)
            for name, target in tree.links.items():
                copy.link(name, target)
            return self.draft("", copy, files, replace(context, observed={}))


@contextmanager
def _gateway(context: Context, seed: int, checkpoints: Checkpoints) -> Iterator["Gateway | None"]:
    """Each paid call is in the journal before the agent has its reply, so no attempt pays for it again."""
    if "gateway" not in context.data:
        yield None
        return
    from trialfleet_workers.gateway.session import serving  # imports Tornado, which is slow

    with serving(context, seed) as gateway:
        gateway.resume(checkpoints.recorded("call"))
        gateway.on_call = lambda call: None if call["error"] else checkpoints.record("call", call)
        try:
            yield gateway
        finally:
            gateway.abandon(ABANDON_SECONDS)


def _note(progress: Progress, context: Context, unmetered: bool) -> None:
    """Record the conversation with the result, or with the attempt if that ends in a fault."""
    context.attachments["transcript"] = encode(progress.events)
    context.observed.update(conversation=progress.id, turns=progress.turns)
    context.observed["seconds"] = round(progress.seconds, 3)
    if unmetered:
        costs: dict[str, Decimal] = defaultdict(Decimal)
        for currency, amount in progress.costs.values():
            costs[currency] += Decimal(amount)
        reported = {currency: f"{amount.normalize():f}" for currency, amount in costs.items()}
        context.observed |= {"unmetered": True, "reported_cost": reported}
