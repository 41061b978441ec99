"""The study keys that the `acp` and `tools` proposers share."""

import re
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from trialfleet_core.study.sections import Section
from trialfleet_workers.programs.program import Command

OWN_SERVER = "trialfleet"
"""The name of the MCP server that has the tools `check` and `ask`."""


class McpServer(Section):
    command: Command | None = None
    url: str | None = Field(None, pattern=r"^https?://[^\s@]+$")

    @model_validator(mode="after")
    def _one_way_to_reach_it(self) -> Self:
        if (self.command is None) == (self.url is None):
            raise ValueError('needs either "command" or "url"')
        return self


class AgentSettings(Section):
    turns: int = Field(200, ge=1, le=10_000)
    repeats: int = Field(5, ge=2, le=10_000)
    permissions: Literal["allow", "refuse", "ask"] = "allow"
    questions: Literal["refuse", "ask"] = "refuse"
    answer_timeout: float = Field(600, gt=0, le=7 * 86400)
    checks: int = Field(0, ge=0, le=1000)
    check_feedback: Literal["full", "pass"] = "full"
    mcp: dict[str, McpServer] = {}
    checkpoints: bool = True

    @field_validator("mcp")
    @classmethod
    def _usable_names(cls, servers: dict[str, McpServer]) -> dict[str, McpServer]:
        for name in servers:
            if name == OWN_SERVER or not re.fullmatch(r"[A-Za-z0-9_-]{1,24}", name):
                raise ValueError(
                    f'has a server "{name:.80}", but a name is 1 to 24 letters, digits, "_" or "-", and not '
                    f'"{OWN_SERVER}"'
                )
        return servers
