"""The tools that trialfleet gives to any kind of agent: `check` and `ask`."""

import json
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace

from trialfleet_core.digests import Json, derive_seed, digest
from trialfleet_core.protocol.cases import clipped
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.protocol.trees import tree_option
from trialfleet_workers.plugins.context import Context
from trialfleet_workers.proposers.agents.conversation import Conversation
from trialfleet_workers.proposers.agents.settings import AgentSettings
from trialfleet_workers.proposers.interface import Draft, ProposeRequest
from trialfleet_workers.proposers.patches import candidate

MAX_RESULT_CHARACTERS = 20_000
NO_ANSWER = "Nobody answered. Use your own judgement."


class ToolError(Exception):
    """The agent is told the message, and goes on."""


@dataclass(frozen=True)
class Tool:
    description: str
    schema: Json
    use: Callable[[Json], str]


def takes(*required: str, **optional: Json) -> Json:
    """The schema of a tool's arguments. The required ones are text."""
    properties = {name: {"type": "string"} for name in required} | optional
    return {"type": "object", "properties": properties, "required": list(required)}


def text_argument(arguments: Json, name: str) -> str:
    if not isinstance(value := arguments.get(name), str):
        raise ToolError(f'the argument "{name}" must be given, as text')
    return value.encode(errors="replace").decode()


def ask_tool(conversation: Conversation) -> Tool:
    def use(arguments: Json) -> str:
        return conversation.ask(text_argument(arguments, "question")) or NO_ANSWER

    return Tool("Ask the user a question, and wait for the answer.", takes("question"), use)


class Check:
    """Scores the agent's present tree. The journal keeps the count, so a new attempt gains no checks."""

    def __init__(
        self,
        settings: AgentSettings,
        request: ProposeRequest,
        context: Context,
        conversation: Conversation,
        draft: Callable[[], Draft],
    ) -> None:
        self._settings, self._request, self._context = settings, request, context
        self._checkpoints, self._draft = conversation.checkpoints, draft
        self._replies = {one["tree"]: one["reply"] for one in self._checkpoints.recorded("check")}
        self._lock = threading.Lock()

    @property
    def tool(self) -> Tool:
        gives = "its score" if self._settings.check_feedback == "full" else "whether it passes"
        description = (
            f"Run the real evaluator on your files as they are now, and learn {gives}. You can check "
            f"{self._settings.checks} different versions at most."
        )
        return Tool(description, takes(), self._use)

    def _use(self, arguments: Json) -> str:
        with self._lock:
            context = replace(self._context, attachments={}, limits_reached=set())
            value = candidate(self._draft(), self._request, context)
            if value.get("decision") == "invalid":
                raise ToolError(f"The tree was not checked, and would not be measured: {value['why']}")
            changes = value.get("changes", self._request.changes)
            if (tree := tree_option(changes).id) not in self._replies:
                if len(self._replies) >= self._settings.checks:
                    raise ToolError(f"All {self._settings.checks} checks have been used.")
                assert context.check
                blobs = {digest(data): data for data in context.attachments.values()}
                outcome = context.check(changes, blobs, derive_seed(self._request.seed, "check", tree))
                self._replies[tree] = self._reply(outcome)
                self._checkpoints.record("check", {"tree": tree, "reply": self._replies[tree]})
                context.observed["checks"] = len(self._replies)
            reply = {"checks_left": self._settings.checks - len(self._replies), **self._replies[tree]}
            return clipped(json.dumps(reply, ensure_ascii=False), MAX_RESULT_CHARACTERS)

    def _reply(self, outcome: Outcome) -> Json:
        """Text from the evaluator can quote hidden files, so it needs `[design] notes`, as in the history."""
        reply: Json = {"passed": outcome.feasible(self._request.metrics)}
        if self._settings.check_feedback == "pass":
            return reply
        reply |= {"status": outcome.status, "metrics": outcome.metrics}
        if not self._context.data["check_notes"]:
            return reply
        said = replace(outcome, reason=outcome.cause, steps=()).to_json()
        return reply | {name: said[name] for name in ("reason", "notes", "cases") if name in said}
