"""What an async run takes over from the last run of its study."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from trialfleet.ledger.records import ACTIVE
from trialfleet.planning.binding import Binder
from trialfleet.planning.differences import differences
from trialfleet.planning.earlier import Flags
from trialfleet.planning.evaluator_changes import EvaluatorChange
from trialfleet.results.history import History
from trialfleet.results.text import count
from trialfleet_core.designs.asynchronous.comparisons import CONTROL_ARMS, Comparisons
from trialfleet_core.designs.asynchronous.picks import InheritedPick, Pick, read_inherited
from trialfleet_core.designs.asynchronous.row_book import option_as_run
from trialfleet_core.digests import Json, encode
from trialfleet_core.errors import BadInput
from trialfleet_core.protocol.evaluations import Evaluation
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.protocol.plan import Inheritance, Plan
from trialfleet_core.space.conditions import is_active, parents_first
from trialfleet_core.space.grid import grid_defaults
from trialfleet_core.space.options import Option, Params, fold
from trialfleet_core.space.space import Space

HOW_TO_KEEP = (
    "If it still measures the same thing, run once with --keep-results. With [evaluator] version set, "
    "results are kept until that changes."
)
_GIVE_DEFAULT = (
    "give that value as its default in [options.grid], as in { min = 1, max = 9, default = 4 } or "
    "{ values = [1, 2], default = 1 }, or "
)


@dataclass(frozen=True)
class Inherited:
    inheritance: Inheritance | None = None
    kept: int = 0
    """How many outcomes the run starts with."""
    notices: list[str] = field(default_factory=list)
    supersedes: str | None = None
    """The run that it follows, if that is still active."""
    continues: bool = False
    """Whether the study is unchanged, so that there is no new run."""


def inherit(
    plan: Plan, source_of: Callable[[History], "Source"], runs: Sequence[History], flags: Flags
) -> Inherited:
    """`plan` has no inheritance yet. `runs` are those of its name, the one last run first."""
    alike = [run for run in runs if bool(run.plan.evolve) == bool(plan.evolve)]
    if not (same_seed := [run for run in alike if run.plan.seed == plan.seed]):
        other_kind = "evolved no repository" if plan.evolve else "evolved a repository"
        other = "has another seed" if alike and alike[0] is runs[0] else other_kind
        return Inherited(
            notices=[f"{runs[0].row.id} {other}, so none of its evaluations are kept."] if runs else []
        )
    last = same_seed[0]
    if not flags and last.plan.model_copy(update={"inheritance": None}).run_id == plan.run_id:
        kept = source_of(last).began_with()
        state = f"{last.row.id}, which is {last.row.state} with {count(last.row.evaluations, 'evaluation')}"
        return Inherited(last.plan.inheritance, kept, [f"The study is that of {state}."], continues=True)
    if flags.fresh:
        dropped = count(len(last.observations()), "evaluation")
        notice = f"This is a new run. Kept 0 evaluations. Dropped {dropped} of {last.row.id}, for --fresh."
        return Inherited(Inheritance(after=last.row.id, fresh=True), notices=[notice])
    # If the last run had another evaluator and the user has gone back, the results before it are good again.
    sources = map(source_of, _since_fresh_start(same_seed))
    first = next(sources)
    source = first if first.usable else next((one for one in sources if one.usable), first)
    return replace(
        source.inherited(after=last.row.id), supersedes=last.row.id if last.row.state in ACTIVE else None
    )


def _since_fresh_start(runs: Sequence[History]) -> Iterator[History]:
    for run in runs:
        yield run
        if run.plan.inheritance and run.plan.inheritance.fresh:
            return


class Source(ABC):
    """An earlier run, as seen from the new plan."""

    _evaluator: EvaluatorChange
    usable: bool
    """Whether its outcomes still hold."""

    def __init__(self, run: History, plan: Plan, binder: Binder, flags: Flags) -> None:
        self._run, self._plan, self._binder, self._flags = run, plan, binder, flags
        self._dropped: Counter[str] = Counter()

    @abstractmethod
    def began_with(self) -> int:
        """How much of `design.evaluations` the earlier run itself inherited."""

    @abstractmethod
    def inherited(self, after: str) -> Inherited: ...

    def _read(self, digest: str) -> bytes:
        return self._binder.blobs.get(digest) or self._run.payload(digest)

    def _what_changed(self) -> str:
        changed = differences(self._run.plan, self._plan, self._read)
        return (
            f"The study has changed since {self._run.row.id}: {changed}. " * bool(changed)
            + "This is a new run."
        )

    def _record_of(self, one: Evaluation) -> InheritedPick:
        """A copy of a pick, with all that a later run needs to know of its measurement."""
        if isinstance(one, InheritedPick):
            return InheritedPick(**{each.name: getattr(one, each.name) for each in fields(InheritedPick)})
        run = self._run
        pick = InheritedPick("evaluate", 0, 0, one.arm, one.option, one.key, one.outcome, run=run.row.id)
        pick.comparison, pick.times = (
            one.comparison if isinstance(one, Pick) else None,
            list(run.times(one.key)),
        )
        if artifacts := run.artifacts(one):
            pick.artifacts = artifacts.model_copy(update={"store": None}).to_json()
        if result := run.results.get(one.key):  # an outcome from a lab sheet is in a receipt instead
            pick.other_values = result.value.get("other_values", {})
        pick.amended, pick.earlier_outcomes = one.amended, one.earlier_outcomes
        pick.beside = one.beside if isinstance(one, Pick) else None
        pick.first_key = one.public_key if run.plan.evaluator.traits.manual else None
        return pick

    def _sort_values(self, pick: InheritedPick, outcome: Outcome) -> None:
        """Divide what an evaluation returned into the new metrics and the other values."""
        metrics = self._plan.metrics
        # A value that was no metric is the last one, which is not what `min` or `max` would have given.
        reduced = {fold(metric.name) for metric in metrics if metric.reduce in ("min", "max")}
        others = {name: value for name, value in pick.other_values.items() if fold(name) not in reduced}
        returned = others | dict(outcome.metrics)
        known = {fold(name): value for name, value in returned.items() if not isinstance(value, str | bool)}
        known = self._evaluator.looked_up(pick.option, known) | known
        found = {
            metric.name: float(known[fold(metric.name)]) for metric in metrics if fold(metric.name) in known
        }
        pick.outcome = Outcome("ok", found, outcome.notes, steps=outcome.steps, cases=outcome.cases)
        names = {fold(metric.name) for metric in metrics}
        pick.other_values = {name: value for name, value in returned.items() if fold(name) not in names}

    def _verdict(self) -> tuple[Json, list[str]]:
        """The fields of `Inheritance` that continue the earlier verdict or mark this one as a second look."""
        old, new = self._run.plan, self._plan
        before = Comparisons.among(old, self._run.picks)
        if not (before.count or self._run.row.tested):
            return {"exploratory": before.exploratory}, []
        same = (
            before.count
            and self.usable
            and (old.metrics[0].label, old.metrics[0].sign) == (new.metrics[0].label, new.metrics[0].sign)
            and _guidance(old) == _guidance(new)
        )
        if not same:
            notice = "The evidence for a verdict starts again, so this second verdict will be exploratory."
            return {"exploratory": True}, [notice] if new.design.control_budget else []
        scores = {arm: before.test(arm, final=True).values for arm in CONTROL_ARMS}
        spent = {"comparisons": before.count, "control_evaluations": before.control_evaluations}
        return {"scores": scores, "exploratory": before.exploratory, **spent}, []


class SpaceSource(Source):
    def __init__(self, run: History, plan: Plan, binder: Binder, space: Space, flags: Flags) -> None:
        super().__init__(run, plan, binder, flags)
        self._space = space
        self._parents_first = [space.columns[index] for index in parents_first(space.columns)]
        self._before = before = {
            fold(column.name) for column in run.design.read_space(run.payload)[0].columns
        }
        self._defaults = grid_defaults(binder.study.options.grid or {})
        added = {
            column.name: self._defaults.get(column.name)
            for column in space.columns
            if fold(column.name) not in before
        }
        self._evaluator = EvaluatorChange(run.plan, plan, added, self._read)
        self._changes = [] if flags.keep_results else self._evaluator.differences()
        self.usable = not self._changes

    def began_with(self) -> int:
        return sum(bool(one.outcome) for one in read_inherited(self._run.plan, self._run.payload))

    def inherited(self, after: str) -> Inherited:
        earlier = list({one.key: one for one in self._run.picks if one.phase == "evaluate"}.values())
        verdict, verdict_notice = self._verdict()
        picks = self._picks(earlier, keeps_comparisons="scores" in verdict) if self.usable else []
        if not self.usable:
            self._dropped[f"the evaluator has changed: {', '.join(self._changes[:5])}"] = sum(
                bool(one.outcome) for one in earlier
            )
        stored = self._binder.keep(encode([one.to_stored() for one in picks])) if picks else None
        kept = [one for one in picks if one.outcome]
        notices = [*self._notices(kept, sum(not one.closed for one in picks)), *verdict_notice]
        return Inherited(Inheritance(after=after, picks=stored, **verdict), len(kept), notices)

    def _picks(self, earlier: Sequence[Evaluation], keeps_comparisons: bool) -> list[InheritedPick]:
        manual = self._plan.evaluator.traits.manual and self._run.plan.evaluator.traits.manual
        picks = [pick for one in earlier if (one.outcome or manual) and (pick := self._converted(one))]
        kept = []
        for pick, inside in zip(picks, self._space.contains([one.option for one in picks]), strict=True):
            pick.outside = not inside or pick.measured_params is not None
            pick.comparison = pick.comparison if keeps_comparisons else None
            if pick.measured_params is not None:  # it must not stand for the option that lacks the parameter
                pick.option = Option(Option.of(pick.measured_params).id, pick.option.params)
            if (outcome := pick.outcome) and outcome.is_failure and not pick.outside:
                if self._flags.retry_failed:
                    self._dropped["they did not succeed, and --retry-failed measures them again"] += 1
                    pick.outcome = None
                elif self._evaluator.stopped_by_old_limit(outcome):
                    self._dropped["a limit that is now higher stopped them, so they can be picked again"] += 1
                    continue
                elif self._evaluator.failed_on_removed_metric(outcome):
                    self._dropped["they lacked a metric that is now gone, so they can be picked again"] += 1
                    continue
            if pick.closed or not pick.outside:
                kept.append(pick)
        return kept

    def _converted(self, one: Evaluation) -> InheritedPick | None:
        """The pick in terms of the new parameters and metrics, or `None` if its values no longer fit."""
        pick = self._record_of(one)
        measured = pick.measured_params or pick.option.params
        params = self._params(measured)
        try:
            pick.option = (
                option_as_run(self._space, params, "") if pick.amended else self._space.option(params, "")
            )
        except BadInput:
            self._dropped["a parameter now has values of another type"] += bool(one.outcome)
            return None
        pick.measured_params = None if set(map(fold, measured)) <= set(map(fold, params)) else measured
        if pick.outcome and pick.outcome.status == "ok":
            self._sort_values(pick, pick.outcome)
        return pick

    def _params(self, measured: Params) -> Json:
        given, params = {fold(name): value for name, value in measured.items()}, dict[str, Any]()
        for column in self._parents_first:
            if not is_active(column, params):
                continue
            if fold(name := column.name) not in given and name not in self._defaults:
                way = _GIVE_DEFAULT if self._binder.study.options.grid else ""
                what = "active where it was not" if fold(name) in self._before else "a new parameter"
                raise BadInput(
                    f'"{name}" is {what}, and its value in {self._run.row.id} is not known; '
                    f"{way}run with --fresh to keep no results"
                )
            params[name] = given.get(fold(name), self._defaults.get(name))
        return params

    def _notices(self, kept: Sequence[InheritedPick], unmeasured: int) -> Iterator[str]:
        run, metrics = self._run, self._plan.metrics
        yield self._what_changed()
        remarks = {
            "outside the space now, and only evidence": sum(one.outside for one in kept),
            "without a value for a new metric": sum(
                not one.outcome.is_complete(metrics) for one in kept if one.outcome
            ),
        }
        details = "; ".join(f"{number:,} {remark}" for remark, number in remarks.items() if number)
        yield f"Kept {count(len(kept), 'evaluation')} of {run.row.id}{f' ({details})' if details else ''}."
        for cause, dropped in (+self._dropped).items():
            yield f"Dropped {count(dropped, 'evaluation')}, because {cause}."
        if not self.usable and any(one.outcome and one.outcome.status == "ok" for one in run.picks):
            yield HOW_TO_KEEP
        if kept and self._evaluator.reorders_values:
            yield (
                "[metrics] is in another order. If the function returns a tuple, the kept values have their "
                "names from the earlier order; run with --fresh if that was wrong."
            )
        if unmeasured and not self._flags.retry_failed:
            yield f"Carried over {count(unmeasured, 'unanswered row')}."


def _guidance(plan: Plan) -> list[tuple[object, ...]]:
    """What decides the picks. A plug-in's limits and other traits only say how its tasks are sized."""
    plugins = [plan.evolve.proposer] if plan.evolve else [plan.arms[0].forecaster, plan.allocator]
    return [
        (one.kind, one.version, one.needs, one.identity or (one.settings, one.traits.data)) for one in plugins
    ]
