"""A package of plug-ins written against release 0.1.0. It must keep working, so it is never edited."""

import json
import os
import subprocess
import time

import numpy as np

from trialfleet.plugins import (
    Allocator,
    BadInput,
    Context,
    EvaluateRequest,
    Evaluator,
    Fault,
    FaultKind,
    Forecast,
    Forecaster,
    Outcome,
    Pinning,
    Traits,
)
from trialfleet_workers.sandboxes.faults import Unavailable
from trialfleet_workers.sandboxes.interface import Cause, Ending, Launch, Limits, Sandbox


class Nearest(Forecaster):
    """Expects each option to do as well as the nearest that was measured."""

    version = "1"

    spread: float = 1.0
    shortlist: int | None = None

    def bind(self, pinning):
        chunk = self.shortlist and self.shortlist // 2
        return Traits(reflects=True, shortlist=self.shortlist, chunk=chunk)

    def reflect(self, request, context):
        assert request.metrics and isinstance(request.seed, int) and len(request.evidence) >= 0
        return super().reflect(request, context)

    def forecast(self, request, context):
        assert not request.cards
        measured = [seen for seen in request.evidence if seen.outcome.status == "ok"]
        medians = np.zeros((len(request.options), len(request.metrics)))
        for row, option in enumerate(request.options if measured else ()):
            nearest = min(measured, key=lambda seen: _distance(option.params, seen.option.params))
            medians[row] = [nearest.outcome.metrics[metric.name] for metric in request.metrics]
        return Forecast(np.ones(len(medians)), medians[:, :, None] + [-self.spread, 0, self.spread])


def _distance(these, those):
    pairs = [(value, those[name]) for name, value in these.items()]
    return sum(abs(a - b) if {type(a), type(b)} <= {int, float} else a != b for a, b in pairs)


class Greedy(Allocator):
    version = "1"

    def bind(self, pinning):
        return Traits(cheap=True)

    def allocate(self, request, context):
        assert request.forecast.success.shape == (len(request.options),) and len(request.evidence) >= 0
        medians = request.metrics[0].sign * request.forecast.quantiles[:, 0, 1]
        return np.lexsort((request.options.lots(request.seed), -medians))[: request.batch].tolist()


class Formula(Evaluator):
    """Scores x by its distance from the number in a pinned file."""

    version = "1"

    target: str
    sealed: tuple[str, ...] = ()
    faults: int = 0
    broken_by: str = "THIRD_PARTY_IS_BROKEN"

    def bind(self, pinning: Pinning) -> Traits:
        if not (path := pinning.folder / self.target).exists():
            raise BadInput(f"[{pinning.place}] there is no {self.target}")
        assert "x" in [column.name for column in pinning.columns] and len(pinning.listed) > 0
        assert pinning.study.name and pinning.study.design.sample and "score" in pinning.study.metrics
        assert pinning.start is None and pinning.starting_tree() == {} and pinning.study_file != path
        assert list(pinning.seal(self.sealed)) == list(pinning.sealed) == list(self.sealed)
        assert len(pinning.sealed_blobs) == len(self.sealed)
        digest = pinning.keep(path.read_bytes())
        assert pinning.files([self.target], "target")[self.target]["digest"] == digest
        assert pinning.blobs[digest] == path.read_bytes()
        pinning.answers.add(path)
        pinning.warnings.append("a formula measures nothing")
        return Traits(data={"target": digest}, prepares=True, metered=True)

    def prepare(self, context: Context):
        return {"peak": 100}

    def estimate(self, traits, pinning):
        return super().estimate(traits, pinning)

    def worst_case(self, request, context):
        return type(super().worst_case(request, context))(model_calls=1)

    def evaluate(self, request: EvaluateRequest, context: Context) -> Outcome:
        if context.stop.is_set():
            raise Fault("stopped", FaultKind.STOPPED)
        if self.broken_by in os.environ:
            raise Fault("the formula is broken", kind=FaultKind.FATAL)
        if context.attempt < self.faults:
            raise Fault("try again", FaultKind.INVALID, retry_seconds=0.01)
        digest = context.data["target"]
        assert digest in context.needs and context.blob(digest) == context.blobs.read(digest)
        assert context.slot.scratch.is_absolute() and context.slot.gpu is None is context.slot.allow
        assert context.earlier is None and not context.secrets and request.changes is None
        assert bool(context.sealed) == (request.cases == "sealed") and isinstance(request.seed, int)
        context.observed["formula"] = "distance"
        context.attachments["stdout"] = f"measured {request.option.id}\n".encode()
        context.spent += type(context.spent)(model_calls=1)
        if (x := request.option.params["x"]) == 0:
            return Outcome("failed", reason="x is 0")
        score = context.prepared["peak"] - abs(x - context.parsed(digest, json.loads))
        return Outcome.measured({"score": score, "cost": x}, request.metrics, "by formula")


class Plain(Sandbox):
    """Starts a program with `subprocess`, and confines nothing."""

    confines = False
    uses_image = True
    shows = ()

    def prepare(self, image, stop):
        if image == "missing":
            raise Unavailable("there is no such image", "name another")
        return {"image": image, "stopped": stop.is_set()}

    def run(self, launch: Launch) -> Ending:
        limits = launch.limits
        assert limits == Limits(30, 2**30, 2**31, 50, 1.5) and launch.workspace.tmp.is_dir()
        assert (limits.memory_bytes, limits.disk_bytes, limits.processes, limits.cpus) == (
            2**30,
            2**31,
            50,
            1.5,
        )
        assert not (launch.sockets or launch.mounts or launch.network or launch.gpu or launch.stop.is_set())
        passed = {name: os.environ[name] for name in launch.passed if name not in launch.withheld}
        env = {**passed, **launch.env, "IMAGE": launch.prepared["image"]}
        how = {"input": launch.stdin, "cwd": launch.workspace.work, "env": env, "capture_output": True}
        started = time.monotonic()
        try:
            done = subprocess.run(launch.command, timeout=limits.seconds, **how)
        except subprocess.TimeoutExpired:
            return Ending(Cause.TIME, limits.seconds)
        for output, data in (launch.stdout, done.stdout), (launch.stderr, done.stderr):
            output.feed(data)
            output.close()
        cause = Cause.SIGNAL if done.returncode < 0 else Cause.EXIT
        return Ending(cause, time.monotonic() - started, abs(done.returncode))

    def examine(self):
        return "starts programs plainly"
