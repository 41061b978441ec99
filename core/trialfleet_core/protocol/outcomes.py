"""What measuring an option gave, and how outcomes compare."""

import json
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from itertools import islice
from numbers import Real
from typing import Any, Literal, Self

from trialfleet_core.digests import Json
from trialfleet_core.protocol.cases import CASES, MAX_CASES, Case, clipped, is_case_table, read_cases
from trialfleet_core.protocol.steps import Step
from trialfleet_core.space.options import Option
from trialfleet_core.study.spec import Metric

Status = Literal["ok", "failed", "timeout", "pruned"]
MAX_NOTES = 4000
"""The most characters of an outcome's notes that a forecaster is shown."""
MAX_KEPT_NOTES = 100_000
WALL_SECONDS = "wall_seconds"
"""The metric that the worker measures itself, so that no program returns it."""
MAX_OTHER_VALUES = 256
MAX_OTHER_TEXT = 1000
_MAX_KEYS_SHOWN = 20


@dataclass(frozen=True)
class Outcome:
    """Only an `ok` outcome has metrics: a failure never becomes a number. See also `is_complete`."""

    status: Status | Literal["running"]
    """Only evidence can be "running"."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    notes: str | None = None
    reason: str | None = None
    other_values: Mapping[str, float | str] = field(default_factory=dict, compare=False, repr=False)
    """What else the evaluator returned. A later run that makes one of the numbers a metric inherits it."""
    steps: Sequence[Step] = field(default=(), repr=False)
    """What the evaluation reported on its way. The worker fills it in from `Context.report_step`."""
    cases: Mapping[str, Case] = field(default_factory=dict, repr=False)
    """Its score and notes on each case, if the evaluator gave them. A forecaster is not shown them."""

    @classmethod
    def measured(cls, values: Mapping[str, object], names: Sequence[str], notes: str | None = None) -> Self:
        """`ok` if `values` has a finite number for every name, and otherwise `failed`, with the reason."""
        notes = notes and clipped(notes, MAX_KEPT_NOTES)
        table: Any = values.get(CASES)
        if table is None or CASES in names or not is_case_table(table):
            return cls._of_metrics(values, names, notes)
        if len(table) > MAX_CASES:
            reason = f"it has {len(table):,} cases, and the most is {MAX_CASES:,}; return them in groups"
            return cls("failed", notes=notes, reason=reason)
        rest = {k: v for k, v in values.items() if k in names or str(k).partition(".")[0] != CASES}
        return replace(cls._of_metrics(rest, names, notes), cases=read_cases(table))

    @classmethod
    def _of_metrics(cls, values: Mapping[str, object], names: Sequence[str], notes: str | None) -> Self:
        metrics = {}
        for name in names:
            metric = f'the metric "{name}"'
            if name not in values:
                keys = (str(key) for key in values if key != WALL_SECONDS)
                return cls("failed", notes=notes, reason=missing_key(metric, name, keys, names))
            if (value := values[name]) is None:
                return cls("failed", notes=notes, reason=f"{metric} is missing: its value is null or None")
            if (number := _finite(value)) is None:
                return cls("failed", notes=notes, reason=f"{metric} is {value!r:.60}, not a finite number")
            metrics[name] = number
        if len(values) == len(metrics):
            return cls("ok", metrics, notes)
        rest = (
            (key, _other(value)) for key, value in values.items() if key not in metrics and key != "notes"
        )
        others = ((key, value) for key, value in rest if value is not None and len(str(key)) <= 100)
        return cls(
            "ok", metrics, notes, other_values={str(k): v for k, v in islice(others, MAX_OTHER_VALUES)}
        )

    @property
    def returned(self) -> dict[str, object]:
        """The values from which `measured` gives this outcome again."""
        return {**self.other_values, **({CASES: self.cases} if self.cases else {}), **self.metrics}

    @property
    def case_scores(self) -> dict[str, float]:
        """The cases that have a score. Higher is better."""
        return {name: case.score for name, case in self.cases.items() if case.score is not None}

    @property
    def is_failure(self) -> bool:
        """A pruned evaluation has no metrics either, but nothing went wrong in it."""
        return self.status in ("failed", "timeout")

    @property
    def cause(self) -> str | None:
        """The first line of the reason. The lines after it quote the program's output."""
        return self.reason and self.reason.partition("\n")[0]

    def is_complete(self, metrics: Sequence[Metric]) -> bool:
        """False for a success that was inherited from a run which did not measure one of the metrics."""
        return self.status != "ok" or all(metric.name in self.metrics for metric in metrics)

    def feasible(self, metrics: Sequence[Metric]) -> bool:
        """Whether it succeeded, has the first metric, and is known to meet every limit."""
        if self.status != "ok" or metrics[0].name not in self.metrics:
            return False
        for metric in metrics:  # noqa: SIM110 - a conclusion asks this several times of every outcome
            if not metric.allows(self.metrics.get(metric.name)):
                return False
        return True

    def standing(self, metrics: Sequence[Metric]) -> tuple[int, float]:
        """A sort key where higher is better.

        Failures come lowest, then outcomes that break a limit, then the rest. The first metric orders each
        group.
        """
        if self.status != "ok" or metrics[0].name not in self.metrics:
            return 0, 0.0
        return 2 if self.feasible(metrics) else 1, metrics[0].score(self.metrics[metrics[0].name])

    def to_json(self) -> Json:
        if self.notes is None and self.reason is None and not (self.steps or self.cases):
            return {"status": self.status, "metrics": self.metrics}
        optional = {"notes": self.notes, "reason": self.reason, "steps": list(self.steps) or None}
        stored = {"status": self.status, "metrics": self.metrics} | {
            k: v for k, v in optional.items() if v is not None
        }
        if self.cases:
            return stored | {CASES: {name: case.to_json() for name, case in self.cases.items()}}
        return stored

    @classmethod
    def from_json(cls, data: Json) -> Self:
        cases = data.get(CASES)
        return cls(
            data["status"],
            data["metrics"],
            data.get("notes"),
            data.get("reason"),
            steps=data.get("steps", ()),
            # The export line of a confirmation has "search" or "sealed" under the same key.
            cases={name: Case(**case) for name, case in cases.items()} if isinstance(cases, dict) else {},
        )


def missing_key(what: str, key: str, returned: Iterable[str], expected: Collection[str] = ()) -> str:
    """Say that a program's reply lacks `key`, which keys it has, and which of them may have been meant."""
    keys = sorted(returned)
    if not keys:
        return f"{what} is missing; no keys were returned"
    listed = ", ".join(map(_quoted, keys[:_MAX_KEYS_SHOWN]))
    listed += f" and {len(keys) - _MAX_KEYS_SHOWN:,} more" if len(keys) > _MAX_KEYS_SHOWN else ""
    spare = {other[:100].casefold(): other for other in keys[:1000] if other not in expected}
    wanted = key.casefold()
    near = get_close_matches(wanted, spare, n=1) or [one for one in spare if wanted in one]
    hint = f"; did you mean {_quoted(spare[near[0]])}?" if near else ""
    return f"{what} is missing; the keys returned were {listed}{hint}"


def _quoted(key: str) -> str:
    return json.dumps(key if len(key) <= 50 else f"{key[:47]}...", ensure_ascii=False)


def _other(value: object) -> float | str | None:
    """A value that is no metric, as it is kept: a finite number, a boolean, or the start of a text."""
    if isinstance(value, str):
        return value if len(value) <= MAX_OTHER_TEXT else f"{value[: MAX_OTHER_TEXT - 3]}..."
    return value if isinstance(value, int) and abs(value) < 2**63 else _finite(value)


def _finite(value: object) -> float | None:
    if type(value) is not float and (isinstance(value, bool) or not isinstance(value, Real)):
        return None
    try:
        return float(value) if math.isfinite(value) else None
    except OverflowError:
        return None


@dataclass(frozen=True)
class Observation:
    """One piece of evidence: an option and an outcome."""

    option: Option
    outcome: Outcome

    def to_json(self) -> Json:
        return {"option": self.option.id, "params": self.option.params, **self.outcome.to_json()}

    @classmethod
    def from_json(cls, data: Json) -> Self:
        return cls(Option(data["option"], data["params"]), Outcome.from_json(data))
