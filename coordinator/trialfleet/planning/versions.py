"""The versions of the protocol and the plug-ins with which a study is planned."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from trialfleet_core.protocol.plan import Plan
from trialfleet_core.versions import newest_protocol


@dataclass(frozen=True)
class Versions:
    protocol: int = field(default_factory=newest_protocol)
    plugins: Mapping[tuple[str, str], str] = field(default_factory=dict)
    """By role and kind. A plug-in that is not named has its newest version."""

    @classmethod
    def of(cls, plan: Plan) -> Self:
        return cls(plan.protocol, {(role, plugin.kind): plugin.version for role, plugin in plan.plugins})

    def agrees_with(self, other: "Versions") -> bool:
        shared = self.plugins.keys() & other.plugins.keys()
        return self.protocol == other.protocol and all(
            self.plugins[key] == other.plugins[key] for key in shared
        )
