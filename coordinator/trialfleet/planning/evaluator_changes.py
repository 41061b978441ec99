"""Whether two evaluators measure the same thing, so that outcomes of one can stand for the other's."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property

from trialfleet.planning.differences import plugin_changes
from trialfleet.planning.limits import pop_caps
from trialfleet_core.digests import Json
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.protocol.plan import Binding, Plan
from trialfleet_core.space.options import Option, Params, fold
from trialfleet_workers.evaluators.reporting import SCORER
from trialfleet_workers.programs import local_paths, placeholders
from trialfleet_workers.programs.confinement import Confinement
from trialfleet_workers.programs.results import OVER_LIMIT

_LIMITS = ("timeout", "memory", "disk", "cpus", "max_processes")
_SANDBOX_KEYS = (*_LIMITS, "isolation", "network", "terminal", "sealed", "artifacts", "checkpoint")
"""Keys that decide whether a program may finish and which files are kept, and not what it measures."""
_OVER_LIMITS = (OVER_LIMIT, OVER_LIMIT.replace("program", SCORER))
_DERIVED_DATA = (local_paths.DATA_KEY, placeholders.CONDITIONAL)
"""These follow from where the project lies and from its options, and not from the evaluator."""

_FAILED_METRIC = re.compile(r'(?:the metric|no line of output matches the pattern for) "(.+?)"')


@dataclass(frozen=True)
class EvaluatorChange:
    old: Plan
    new: Plan
    defaults: Params
    """The value that each new parameter had in the old run."""
    read: Callable[[str], bytes]

    def differences(self) -> list[str]:
        """What has changed in what is measured, in the study's terms."""
        before = {metric.name: metric.reduce or "last" for metric in self.old.metrics}
        if reduced := [
            f"metrics.{metric.name}.reduce ({before[metric.name]} to {now})"
            for metric in self.new.metrics
            if (now := metric.reduce or "last") != before.get(metric.name, now)
        ]:
            return reduced
        versions = self.old.evaluator_version, self.new.evaluator_version
        if None not in versions:
            return (
                [] if versions[0] == versions[1] else [f"evaluator.version ({versions[0]} to {versions[1]})"]
            )
        old, new = self.old.evaluator, self.new.evaluator
        if old.identity and (old.identity, old.needs) == (new.identity, new.needs):
            return []
        if old.kind == new.kind == "table":
            return [] if self._tables_agree() else ["the values in the evaluator's table"]
        old, new = self._essential(old), self._essential(new)
        if (command := list(old.settings.get("command", ()))) in self._without_new_placeholders(
            new.settings.get("command", ())
        ):
            new = new.model_copy(update={"settings": {**new.settings, "command": command}})
        # The pattern can give the result, so another pattern may measure something else.
        patterns = {plan.prune.pattern for plan in (self.old, self.new) if plan.prune and plan.prune.pattern}
        return [*plugin_changes("evaluator", old, new, self.read), *["prune.pattern"] * (len(patterns) > 1)]

    def _essential(self, evaluator: Binding) -> Binding:
        settings = {key: value for key, value in evaluator.settings.items() if key not in _SANDBOX_KEYS}
        if "patterns" in settings:
            shared = {m.name for m in self.old.metrics} & {m.name for m in self.new.metrics}
            patterns = {name: text for name, text in settings.pop("patterns").items() if name in shared}
            settings |= {"patterns": patterns} if patterns else {}
        data = {key: value for key, value in evaluator.traits.data.items() if key not in _DERIVED_DATA}
        if scorer := data.get(SCORER):
            kept = {key: value for key, value in scorer["settings"].items() if key not in _SANDBOX_KEYS}
            data[SCORER] = {"files": scorer["files"], "settings": kept}
        if evaluator.identity:
            pop_caps(data := deepcopy(data), "evaluator")
            evaluator = evaluator.model_copy(update={"identity": None, "limits": {}})
        traits = type(evaluator.traits)(data=data)
        return Binding(
            kind=evaluator.kind, version="", settings=settings, traits=traits, needs=evaluator.needs
        )

    def _without_new_placeholders(self, command: Sequence[str]) -> Iterator[list[str]]:
        """The commands that may have become this one by gaining the new parameters' placeholders."""
        if not (self.defaults and command):
            return
        yield placeholders.fill_only(command, self.defaults)
        names = "|".join(re.escape(name) for name in self.defaults)
        for flag in ("", r"(?:-[\w.-]+[\0 ])?"):
            gained = re.compile(rf"[\0 ]{flag}[^\0 ]*\{{(?:each:)?(?:{names})\}}[^\0 ]*", re.IGNORECASE)
            yield gained.sub("", "\0".join(command)).split("\0")

    def stopped_by_old_limit(self, outcome: Outcome) -> bool:
        """Whether a limit ended the program, and some limit is higher now."""
        if outcome.status != "timeout" and not (outcome.reason or "").startswith(_OVER_LIMITS):
            return False
        before, now = (_limits(plan.evaluator) for plan in (self.old, self.new))
        return any(
            now[key] != before[key] and (now[key] is None or before[key] is None or now[key] > before[key])
            for key in now.keys() & before.keys()
        )

    def failed_on_removed_metric(self, outcome: Outcome) -> bool:
        """Whether it failed for want of a metric that the study no longer has, such as a misspelt one."""
        named = _FAILED_METRIC.match(outcome.reason or "")
        return named is not None and named[1] not in {metric.name for metric in self.new.metrics}

    @property
    def reorders_values(self) -> bool:
        """Whether values that a function returns as a tuple now go to other metrics than before."""
        old, new = (plan.as_written([one.name for one in plan.metrics]) for plan in (self.old, self.new))
        return self.new.evaluator.kind in ("python", "function") and old != new and set(old) == set(new)

    def _tables_agree(self) -> bool:
        """Only the rows and metrics that a study uses are pinned, so only those of both are compared."""
        (old_names, old_rows), (new_names, new_rows) = self._table(self.old), self._new_table
        shared = [name for name in old_names if name in new_names]

        def project(names: list[str], rows: list[list[float | None]]) -> list[str]:
            return sorted(repr([row[names.index(name)] for name in shared]) for row in rows)

        return all(
            project(old_names, old_rows[key]) == project(new_names, new_rows[key])
            for key in old_rows.keys() & new_rows.keys()
        )

    def looked_up(self, option: Option, known: Json) -> Json:
        """The values, by folded name, in the row of the new table that gave the `known` ones."""
        if self.new.evaluator.kind != "table":
            return {}
        names, rows = self._new_table
        for row in rows.get(option.id, ()):
            values = {fold(name): value for name, value in zip(names, row, strict=True) if value is not None}
            if all(values.get(name, value) == value for name, value in known.items()):
                return values
        return {}

    @cached_property
    def _new_table(self) -> tuple[list[str], Json]:
        return self._table(self.new)

    def _table(self, plan: Plan) -> tuple[list[str], Json]:
        names, rows = json.loads(self.read(plan.evaluator.traits.data["table"]))
        return names, rows


def _limits(evaluator: Binding) -> Json:
    tables = {
        "evaluator": evaluator.settings,
        SCORER: evaluator.traits.data.get(SCORER, {}).get("settings", {}),
    }
    return {
        f"{place}.{key}": settings.get(key, Confinement.model_fields[key].default)
        for place, settings in tables.items()
        for key in _LIMITS
    }
