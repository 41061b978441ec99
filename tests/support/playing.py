"""Playing the real protocol and the real plug-ins in one thread, with no ledger and no broker."""

import json
import random
import threading
from collections import ChainMap
from dataclasses import dataclass, field
from pathlib import Path

from trialfleet.planning.planner import plan_study
from trialfleet_core.designs.registry import design_of
from trialfleet_core.digests import encode
from trialfleet_core.protocol.machine import Protocol
from trialfleet_core.protocol.messages import AttemptMessage, TaskMessage
from trialfleet_core.protocol.tasks import Result
from trialfleet_core.study.spec import StudySpec
from trialfleet_workers.plugins.context import Slot
from trialfleet_workers.runtime.blobs import BlobCache
from trialfleet_workers.runtime.runner import Runner


def small_design(keys):
    return keys if keys.get("kind") == "async" else {"sample": 4, "batch": 2, "rounds": 2, **keys}


def planned(folder=Path(), **tables):
    study = {
        "name": "played",
        "options": {"grid": {"x": list(range(8)), "y": list(range(6))}},
        "metrics": {"score": "max"},
        "forecaster": {"kind": "random"},
        "evaluator": {"kind": "command", "command": ["never-run"]},
        **tables,
        "design": small_design(tables.get("design", {})),
    }
    return plan_study(StudySpec.parse({k: v for k, v in study.items() if v is not None}), folder)


def ok(score, **others):
    return {"status": "ok", "metrics": {"score": score, **others}}


def noise(task):
    return random.Random(task.args["seed"]).gauss(0, 1)


@dataclass
class Played:
    blobs: dict
    tasks: list = field(default_factory=list)
    entries: list = field(default_factory=list)
    results: dict = field(default_factory=dict)

    def load(self, digest):
        return json.loads(self.blobs[digest])

    def outputs(self, phase):
        return [self.load(entry.output) for entry in self.entries if entry.phase == phase]

    def of(self, action):
        return [task for task in self.tasks if task.job.action == action]

    @property
    def findings(self):
        return self.outputs("verdict")[0]


def play(plan, blobs, order=None, **scripted):
    """`scripted` gives the results of an action's tasks, as in `evaluate=`. `order` shuffles arrivals."""
    played, runner, pending = Played(dict(blobs)), Runner("test", BlobCache(None)), []
    protocol = Protocol(design_of(plan).steps(played.blobs.__getitem__), [], [])
    while pending or not protocol.idle:
        due = protocol.take()
        played.blobs |= due.payloads
        played.entries += due.entries
        played.tasks += due.tasks
        for task in due.tasks:
            played.blobs |= task.derived
        pending += due.tasks
        protocol.committed()
        if pending:
            task = pending.pop(order.randrange(len(pending)) if order else 0)
            script = scripted.get(task.job.action)
            body = encode(script(task)) if script else run_task(runner, task, played.blobs)
            played.results[task.key] = result = Result.of(task.key, body)
            protocol.record(result)
    runner.close()
    return played


def run_task(runner, task, blobs):
    order = AttemptMessage(
        "ledger",
        "run",
        1,
        task.job.digest,
        task.phase,
        None,
        1,
        [TaskMessage(task.key, task.args, task.needs)],
    )
    report = runner.run(order, ChainMap(blobs, task.derived).get, Slot(Path()), threading.Event())
    assert not report.task_errors, report.task_errors
    blobs |= report.blobs
    return report.results[task.key].encode()
