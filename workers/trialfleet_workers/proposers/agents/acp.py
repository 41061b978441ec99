"""The `acp` proposer: any agent that speaks the Agent Client Protocol."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

from trialfleet_core.errors import BadInput
from trialfleet_core.protocol.plan import Traits
from trialfleet_workers.plugins.pinning import Pinning
from trialfleet_workers.programs.program import Command
from trialfleet_workers.proposers.agents.proposer import AgentProposer, Session
from trialfleet_workers.proposers.agents.turns import Agent


class AcpProposer(AgentProposer):
    version = "1"

    command: Command

    def arguments(self) -> Sequence[str]:
        return self.command

    def bind(self, pinning: Pinning) -> Traits:
        traits = super().bind(pinning)
        if not self.sandbox.takes_pipes:
            raise BadInput(f'[{pinning.place}] isolation = "{self.isolation}" cannot talk to an agent')
        if self._is_online and (self._has_own_key or "gateway" not in traits.data):
            pinning.warnings.append(
                f"[{pinning.place}] is unmetered: no cap or [budget] limits what the agent spends with its "
                "own key; to limit it, give it a model in [gateway.models]"
            )
        if not self._is_online and (remote := [name for name, one in self.mcp.items() if one.url]):
            raise BadInput(f"[{pinning.place}.mcp.{remote[0]}] url needs [{pinning.place}] network = true")
        return traits

    @property
    def _is_online(self) -> bool:
        return bool(self.network) or not self.sandbox.confines

    @property
    def _has_own_key(self) -> bool:
        return any(name.endswith("_API_KEY") for name in self.passed_variables)

    def is_unmetered(self, session: Session) -> bool:
        if session.gateway is None:
            return self._is_online or self._has_own_key or bool(session.conversation.progress.costs)
        return self._is_online and (self._has_own_key or not session.gateway.metrics["model_calls"])

    def start_agent(self, session: Session) -> AbstractContextManager[Agent]:
        from trialfleet_workers.proposers.agents.acp_agent import started  # the library is slow to import

        invocation = replace(session.invocation, command=self.command)
        return started(
            session, session.gateway.attach(invocation) if session.gateway else invocation, self.mcp
        )
