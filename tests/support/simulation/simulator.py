"""What many simulated runs share: a ledger, a few studies, and their results without faults."""

from contextlib import ExitStack
from dataclasses import replace
from random import Random

import sqlalchemy as sa

from support.desk import Desk
from support.simulation.plugins import simulated_plugins
from support.simulation.simulation import FAULTS, Simulation
from trialfleet.ledger import schema
from trialfleet.ledger.database import Database
from trialfleet.ledger.store import Ledger
from trialfleet.planning.planner import plan_file
from trialfleet_workers.plugins.registry import registered

_SMALL = {"sample": 3, "batch": 1, "rounds": 1}
# Each is a study's tables, and the traits that its evaluator is given.
_ROUNDS = [
    ({"design": {"sample": 6, "batch": 2, "rounds": 1, "replicates": 2}}, {}),
    ({"design": {**_SMALL, "rounds": 2}}, {"cheap": False}),
    ({"design": {**_SMALL, "sample": 12, "replicates": 2, "reuse": "per-run", "arms": ["memory"]}}, {}),
    ({"design": {**_SMALL, "arms": ["memory"], "confirm": {"top": 2, "repeats": 2}}}, {"cheap": False}),
    ({"design": {**_SMALL, "sample": 12}, "budget": {"evaluations": 7}}, {}),
    ({"design": _SMALL, "budget": {"evaluations": 9, "usd": 0.1}}, {"cheap": False, "metered": True}),
]
_RANGES = {"grid": {"x": {"min": 0, "max": 7}, "y": {"min": 0, "max": 5, "integer": True}}}
_CONFIRM = {"top": 2, "repeats": 2}
_PRUNED = {"evaluator": {"kind": "training"}, "prune": {"grace": 2, "factor": 2}}


def _async(design, traits=None, paid=False, **tables):
    design = {"kind": "async", "sample": 3, "evaluations": 14, "controls": 4, "candidates": 20, **design}
    plugins = {"evaluator": {"kind": "bowl"}, "forecaster": {"kind": "guess", "paid": paid}}
    return {"design": design, **plugins, **tables}, traits or {}


_ASYNC = [
    _async({"parallel": 1, "evaluations": 10, "confirm": _CONFIRM}, {"cheap": True}),
    _async(
        {"parallel": 1, "stop_at": -0.3}, paid=True, options=_RANGES, budget={"evaluations": 6, "usd": 0.1}
    ),
    _async({"parallel": 1, "patience": 5, "failures": 2}, paid=True),
    _async({"parallel": 3, "confirm": _CONFIRM}, {"metered": True}, budget={"evaluations": 8, "usd": 0.2}),
    _async({"parallel": 2, "sample": 8, "evaluations": 20}, {"cheap": True}, budget={"evaluations": 10}),
    _async({"patience": 3, "evaluations": 30, "controls": 10}, options=_RANGES),
    _async({"parallel": 4, "stop_at": -2, "evaluations": 30, "confirm": _CONFIRM}, paid=True),
    _async({"sample": 0, "minutes": 1}, options={"grid": {"x": [1, 2, 3, 4], "y": [1, 2, 3]}}),
    _async({"parallel": 1, "confirm": _CONFIRM}, paid=True, **_PRUNED),
    _async({"parallel": 3, "patience": 9}, **_PRUNED, budget={"evaluations": 9}),
]
STUDIES = _ROUNDS + _ASYNC
ASYNC_STUDIES = range(len(_ROUNDS), len(STUDIES))


class Simulator:
    def __init__(self, folder):
        self._desk, self._stack = Desk(folder), ExitStack()
        self.current = None

    def __enter__(self):
        url = self._desk.env["TRIALFLEET_LEDGER"]
        self.ledger = self._stack.enter_context(Ledger(url))
        self.ledger.db.engine.dispose()
        self.ledger.db = RepeatingDatabase(
            url, lambda: self.current and self.current.injects("unacknowledged")
        )
        sa.event.listen(self.ledger.db.engine, "connect", lambda db, _: db.execute("PRAGMA synchronous=OFF"))
        self.ledger.db.engine.dispose()
        for plugin in simulated_plugins(self):
            self._stack.enter_context(registered(*plugin))
        self.studies = [self._plan(*study) for study in STUDIES]
        self.digests = [self.simulation(0, study, ()).simulate() for study in range(len(STUDIES))]
        return self

    def __exit__(self, *_):
        self._stack.close()

    def simulation(self, seed, study, faults, **settings):
        with self.ledger.db.writing() as connection:
            for table in set(schema.metadata.tables.values()) - {schema.meta}:
                connection.execute(sa.delete(table))
        self.current = Simulation(self.ledger, self.studies[study], seed, faults, **settings)
        return self.current

    def simulate(self, seed, study=None, faults=None, **settings):
        """Each seed injects only some kinds of fault. With all at once, the commonest would hide the rest."""
        study, random = seed % len(STUDIES) if study is None else study, Random(f"faults {seed}")
        faults = random.sample(FAULTS, random.randint(2, len(FAULTS))) if faults is None else faults
        try:
            sim = self.simulation(seed, study, faults, **settings)
            assert sim.simulate() == self.digests[study] or sim.depends_on_timing, (
                "digest: it differs from that of the run without faults"
            )
        except Exception as error:
            error.add_note(
                f"Repeat it with SIMULATION_SEED={seed}. Faults: {' '.join(self.current.injected)}"
            )
            raise
        return sim

    def _plan(self, tables, traits):
        planned = plan_file(self._desk.folder / self._desk.study(**tables))
        evaluator = planned.plan.evaluator
        evaluator = evaluator.model_copy(update={"traits": evaluator.traits.model_copy(update=traits)})
        return replace(planned, plan=planned.plan.model_copy(update={"evaluator": evaluator}))


class RepeatingDatabase(Database):
    """It sometimes runs a transaction twice, as `Database` does when the answer to a commit is lost."""

    def __init__(self, url, repeats):
        self._repeats = repeats
        super().__init__(url, create=True)

    def write(self, work):
        if self._repeats():
            super().write(work)
        return super().write(work)
