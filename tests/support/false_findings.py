"""Async searches in which evidence cannot help, for counting how often the verdict says that it does.

Each is run by the real protocol and pacing in virtual time, and is looked at after every result.
"""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from random import Random
from unittest import mock

import numpy as np

from support.playing import ok, planned
from support.virtual_time import VirtualSearch
from trialfleet_core.designs.asynchronous.comparisons import Comparisons
from trialfleet_core.space.options import Option
from trialfleet_core.stats.betting import THRESHOLD

SIDE = 32
"""The options are a square grid. One value of `x` is a cluster."""
_X, _Y = np.divmod(np.arange(SIDE**2), SIDE)
_OPTIONS = [Option.of({"x": x, "y": y}) for x in range(SIDE) for y in range(SIDE)]
_ROWS = {option.id: row for row, option in enumerate(_OPTIONS)}
_FAILED = -3.0


class _ScriptedSearch(VirtualSearch):
    """It answers forecast and allocate tasks itself, from their views, at a tenth of the cost of plug-ins."""

    def __init__(self, rule, *arguments):
        super().__init__(*arguments)
        self._rule, self._rankings = rule, {}

    def guide(self, task):
        if task.job.action == "allocate":
            rows = self._rankings[task.args["forecast"][0]["blob"]][: task.args["batch"]]
            return {"picks": [[_OPTIONS[row].id, _OPTIONS[row].params] for row in rows]}
        view = json.loads(task.derived[task.args["view"]])
        evidence, taken = (
            [item for name in view[part] for item in json.loads(task.derived[name])]
            for part in ("evidence", "taken")
        )
        known = sorted((_ROWS[one["option"]], _last_score(one)) for one in evidence)
        guess = _guess(self._rule, known, task.args["seed"])
        guess[[_ROWS[option] for option in taken]] = -np.inf
        self._rankings[task.key] = np.argsort(-guess)
        return {"blobs": {"forecast": task.key}, "covers": {}}


def _last_score(seen):
    """A pruned or running evaluation has only its steps."""
    return (seen["steps"][-1] if seen["status"] in ("pruned", "running") else seen["metrics"]).get(
        "score", _FAILED
    )


def _guess(rule, known, seed):
    """A number for each option, of which the highest are picked. `known` pairs rows with their scores."""
    of_evidence = hash(tuple(known)) % 2**32
    jitter = np.random.default_rng([seed, of_evidence]).random(SIDE**2)
    if rule == "means":  # of the outcomes that share the option's `x`, and of those that share its `y`
        rows, values = [row for row, _ in known], [value for _, value in known]
        return _means(_X[rows], values)[_X] + _means(_Y[rows], values)[_Y] + jitter / 10
    if rule == "prior":
        return _slope(_X, _Y)
    if rule == "sampled prior":
        return _slope(_X, _Y) + jitter
    cluster_seed = {"seed": [seed], "evidence": [of_evidence], "seed and evidence": [of_evidence, seed]}[rule]
    return np.random.default_rng(cluster_seed).permutation(SIDE)[_X] + jitter


def _means(levels, values):
    return np.bincount(levels, values, SIDE) / (np.bincount(levels, minlength=SIDE) + 1)


def _slope(x, y):
    return (x + y * math.sqrt(2)) / 8


@dataclass(frozen=True)
class Measurement:
    """What an outcome can depend on."""

    x: int
    y: int
    now: float
    noise: float
    """A standard normal draw of its own."""
    cluster: float
    """One that it shares with its cluster, throughout the search."""


@dataclass(frozen=True)
class Scenario:
    rule: str
    """How the forecaster picks: "gp", or one of the rules of `_guess`."""
    score: Callable[[Measurement], float | None]
    """`None` is a failure."""
    good_ones_are_quick: bool = False
    sample: int = 0
    controls: int = 30
    task_seconds: float = 0.2
    """What a forecast or an allocation takes with an odd seed. With an even one it takes no time."""
    prunes: bool = False


def _clustered(one):
    return one.cluster + one.noise / 3


def _sloped(one):
    return _slope(one.x, one.y) + one.noise / 10


SCENARIOS = {
    "fresh noise": Scenario("means", lambda one: one.noise),
    "frozen noise": Scenario("means", lambda one: Random(one.x * SIDE + one.y).gauss(0, 1)),
    "heavy ties": Scenario("means", lambda one: int(one.noise > 0.85)),
    "failures": Scenario("means", lambda one: one.noise if one.noise > -0.25 else None),
    "drift in time": Scenario("means", lambda one: one.now + one.noise / 10),
    "duration follows the outcome": Scenario("seed and evidence", _clustered, good_ones_are_quick=True),
    "good prior": Scenario("prior", _sloped),
    "good prior, sampled": Scenario("sampled prior", _sloped),
    "clusters by the seed": Scenario("seed", _clustered),
    "clusters by the evidence": Scenario("evidence", _clustered, sample=2),
}
WITH_GP = {name: replace(SCENARIOS[name], rule="gp") for name in ("frozen noise", "drift in time")}
WITH_PRUNING = {name: replace(scenario, prunes=True) for name, scenario in SCENARIOS.items()}
REAL_EFFECT = Scenario("means", _clustered)


@dataclass
class Counts:
    """Totals over `searches`. `placebo` and `neutral` count those in which that control was ever beaten."""

    searches: int = 0
    helps: int = 0
    placebo: int = 0
    neutral: int = 0
    comparisons: int = 0
    control_evaluations: int = 0
    evaluations: int = 0
    pruned: int = 0


def count_findings(scenario, slots, seeds):
    counts = Counts()
    for seed in seeds:
        findings, beaten = _search(scenario, slots, seed)
        verdict = findings["verdict"]
        counts.evaluations += findings["evaluations"]
        counts.pruned += findings["outcomes"]["pruned"]
        counts.searches += 1
        counts.helps += len(beaten) == 2 or verdict["result"] == "helps"
        counts.placebo += "placebo" in beaten
        counts.neutral += "neutral" in beaten
        counts.comparisons += max(row["n"] for row in verdict["comparisons"])
        counts.control_evaluations += verdict["control_evaluations"]
    return counts


@cache
def _study(sample, controls, prunes):
    return planned(
        options={"grid": {"x": list(range(SIDE)), "y": list(range(SIDE))}},
        design={"kind": "async", "sample": sample, "controls": controls},
        forecaster={"kind": "gp"},
        prune={"grace": 2} if prunes else None,
    )


def _steps(score, random):
    """Ten steps that come nearer and nearer to the score. A failure ends at any step, or has none."""
    last, score = (random.randrange(10), random.gauss(0, 1)) if score is None else (10, score)
    start = random.choice([-1, 0, 0, 1])
    return [{"step": step, "score": score + start * (10 - step) / 10} for step in range(1, last + 1)]


def _search(scenario, slots, seed):
    """Return the findings, and the controls that were beaten at any look."""
    random, study = Random(f"{seed} {slots}"), _study(scenario.sample, scenario.controls, scenario.prunes)
    clusters, started = [random.gauss(0, 1) for _ in range(SIDE)], set()

    def evaluate(task, now):
        started.add(task.key)
        x, y = task.args["params"]["x"], task.args["params"]["y"]
        score = scenario.score(Measurement(x, y, now, random.gauss(0, 1), clusters[x]))
        seconds = 2 * math.exp(-score if scenario.good_ones_are_quick else random.gauss(0, 0.8))
        value = {"status": "failed", "metrics": {}} if score is None else ok(score)
        return value | ({"steps": _steps(score, random)} if scenario.prunes else {}), seconds

    study = replace(study, plan=study.plan.model_copy(update={"seed": 100 * seed + slots}))
    watcher = _Watcher(started)
    with watcher.noticing_spent_controls():
        search = VirtualSearch if scenario.rule == "gp" else partial(_ScriptedSearch, scenario.rule)
        run = search(study, evaluate, slots, scenario.task_seconds * (seed % 2)).run(watcher.look)
    verdict = run.findings["verdict"]
    return run.findings, watcher.beaten | {
        row["against"] for row in verdict["comparisons"] if row["decided"] == "helps"
    }


class _Watcher:
    """A user who reads the e-values after every step, and finishes once the last comparison is running."""

    def __init__(self, started):
        self.beaten, self._started, self._read, self._compared = set(), started, 0, []
        self._spent = False

    def noticing_spent_controls(self):
        real = Comparisons.next_controls

        def next_controls(comparisons, room):
            arms = real(comparisons, room)
            self._spent = not arms
            return arms

        return mock.patch.object(Comparisons, "next_controls", next_controls)

    def look(self, run):
        e_values = run.protocol.progress.get("e_values", {})
        self.beaten |= {arm for arm, value in e_values.items() if value >= THRESHOLD}
        for receipt in run.receipts[self._read :]:
            if receipt.phase == "allocate":
                picks = run.played.load(receipt.output)["picks"]
                self._compared += [pick["key"] for pick in picks if pick.get("extra")]
        self._read = len(run.receipts)
        if not run.config.finish and self._spent and self._started.issuperset(self._compared):
            run.config = run.config.model_copy(update={"finish": True})
