"""The planning that the async designs share: their keys, what they inherit, and when they end."""

from abc import abstractmethod

from trialfleet.planning.earlier import Flags
from trialfleet.planning.inheritance import Inherited, Source, inherit
from trialfleet.planning.interface import DesignPlanner
from trialfleet.results.history import History
from trialfleet.results.text import count
from trialfleet_core.designs.asynchronous.comparisons import COMPARED_PICKS, CONTROL_ARMS
from trialfleet_core.digests import Json
from trialfleet_core.errors import BadInput
from trialfleet_core.protocol.plan import Plan
from trialfleet_core.study.spec import DesignSpec

_FEWEST_COMPARISONS = 6
"""With fewer, no e-value can reach 20, even if memory wins them all."""


class PacedPlanner(DesignPlanner):
    unit = "evaluation"
    """What `design.evaluations` counts."""
    _inherited: Inherited

    def bind(self) -> Json:
        version = self.study.evaluator.get("version")
        if isinstance(version, bool) or not isinstance(version, str | int | float | None):
            raise BadInput(f"[evaluator] version is {version!r:.60}, but should be text or a number")
        evaluator = {key: value for key, value in self.study.evaluator.items() if key != "version"}
        self._keys, self.study = self.study.design, self.study.model_copy(update={"evaluator": evaluator})
        return self.bind_plugins() | {"evaluator_version": None if version is None else str(version)}

    @abstractmethod
    def bind_plugins(self) -> Json:
        """As `bind`, for a study without `evaluator.version`."""

    @abstractmethod
    def source(self, run: History, plan: Plan, flags: Flags) -> Source: ...

    @abstractmethod
    def to_pay(self, plan: Plan) -> str:
        """A sentence on what a run that inherits has left to pay for, given that it has a limit."""

    def plan_keys(self) -> DesignSpec:
        outside_id = {key: DesignSpec.model_fields[key].default for key in ("parallel", "failures")}
        return self._keys.model_copy(update=outside_id)

    def config(self) -> Json:
        return super().config() | {"parallel": self._keys.parallel, "failures": self._keys.failures}

    def follow(self, plan: Plan, flags: Flags) -> Plan:
        runs = self.earlier.named(plan.name)
        self._inherited = found = inherit(plan, lambda run: self.source(run, plan, flags), runs, flags)
        self.supersedes, self.inherited = found.supersedes, found.kept
        followed = plan.model_copy(update={"inheritance": found.inheritance})
        self.notices += found.notices
        if found.notices and not found.continues:
            endless = f"It goes on until it is stopped, and every further {self.unit} will be paid for."
            self.notices.append(self.to_pay(followed) if plan.design.evaluations else endless)
        return followed

    def ending_warnings(self, plan: Plan, runs_out: bool) -> list[str]:
        """`runs_out` says whether the search ends by itself when it has tried everything."""
        keys, first, warnings = plan.design, plan.metrics[0], []
        if not (keys.evaluations or keys.patience or keys.minutes or keys.stop_at is not None or runs_out):
            warnings.append(
                "[design] has none of evaluations, patience, minutes and stop_at, so the search goes on "
                "until `trialfleet finish` ends it"
            )
        if first.target and keys.stop_at is not None and abs(keys.stop_at) < first.quantity(keys.stop_at):
            warnings.append(
                f"[design] stop_at is a value of {first.name}, so the search ends within "
                f"{first.quantity(keys.stop_at):g} of its target; to end within {abs(keys.stop_at):g}, "
                f"write {first.target + keys.stop_at:.12g}"
            )
        needed = _FEWEST_COMPARISONS * len(CONTROL_ARMS)
        room = keys.sample + _FEWEST_COMPARISONS * COMPARED_PICKS + needed
        if 0 < keys.control_budget < needed or (keys.control_budget and (keys.evaluations or room) < room):
            warnings.append(
                f"a verdict needs [design] controls of at least {needed} and evaluations of at least {room}, "
                "and usually 30 and 100; set controls = 0 to spend nothing on it"
            )
        return warnings

    def pace_rows(self, plan: Plan) -> list[tuple[str, str]]:
        parallel, controls = self.config()["parallel"], plan.design.control_budget
        return [
            ("at once", f"at most {parallel:,}" if parallel else "as many as there are slots"),
            ("controls", f"at most {count(controls, self.unit)}" if controls else "none, so no verdict"),
        ]

    def endings(self, plan: Plan) -> str:
        """In words, or empty if the study sets none."""
        keys, first = plan.design, plan.metrics[0]
        ends = [
            keys.evaluations and f"after {count(keys.evaluations, self.unit)}",
            keys.stop_at is not None and f"when {first.label} reaches {first.quantity(keys.stop_at):g}",
            keys.patience and f"after {count(keys.patience, self.unit)} without a new best",
            keys.minutes and f"after {keys.minutes:g} minutes",
        ]
        return ", or ".join(end for end in ends if isinstance(end, str))
