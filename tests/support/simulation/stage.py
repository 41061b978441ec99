"""What many simulated runs share: a ledger, a few studies, and their undisturbed results."""

from contextlib import ExitStack
from dataclasses import replace
from decimal import Decimal
from random import Random
from unittest import mock

import sqlalchemy as sa

from support.desk import Desk
from support.simulation.world import FAULTS, World
from trialfleet.ledger import schema
from trialfleet.ledger.store import Ledger
from trialfleet.planning.planner import plan_file
from trialfleet_core.errors import Fault, FaultKind
from trialfleet_core.protocol.usage import Usage
from trialfleet_workers.evaluators.table import TableEvaluator
from trialfleet_workers.runtime import actions

_SMALL = {"sample": 3, "batch": 1, "rounds": 1}
# Each is a study's tables, and the traits that its evaluator is given.
STUDIES = [
    ({"design": {"sample": 6, "batch": 2, "rounds": 1, "replicates": 2}}, {}),
    ({"design": {**_SMALL, "rounds": 2}}, {"cheap": False}),
    ({"design": {**_SMALL, "sample": 12, "replicates": 2, "reuse": "per-run", "arms": ["memory"]}}, {}),
    ({"design": {**_SMALL, "arms": ["memory"], "confirm": {"top": 2, "repeats": 2}}}, {"cheap": False}),
    ({"design": {**_SMALL, "sample": 12}, "budget": {"evaluations": 7}}, {}),
    ({"design": _SMALL, "budget": {"evaluations": 9, "usd": 0.1}}, {"cheap": False, "metered": True}),
]


class Stage:
    def __init__(self, folder):
        self._desk, self._stack = Desk(folder), ExitStack()

    def __enter__(self):
        self.ledger = self._stack.enter_context(Ledger(self._desk.env["TRIALFLEET_LEDGER"]))
        sa.event.listen(self.ledger.db.engine, "connect", lambda db, _: db.execute("PRAGMA synchronous=OFF"))
        self.ledger.db.engine.dispose()
        self._install()
        self.studies = [self._plan(*study) for study in STUDIES]
        self.digests = [self.world(0, study, ()).play() for study in range(len(STUDIES))]
        return self

    def __exit__(self, *_):
        self._stack.close()

    def world(self, seed, study, faults, **settings):
        with self.ledger.db.writing() as connection:
            for table in set(schema.metadata.tables.values()) - {schema.meta}:
                connection.execute(sa.delete(table))
        self.current = World(self.ledger, self.studies[study], seed, faults, **settings)
        return self.current

    def play(self, seed, study=None, faults=None, **settings):
        """Each seed has its own few kinds of fault, which reaches deeper than all of them at once."""
        study, chance = seed % len(STUDIES) if study is None else study, Random(f"faults {seed}")
        faults = chance.sample(FAULTS, chance.randint(2, len(FAULTS))) if faults is None else faults
        try:
            world = self.world(seed, study, faults, **settings)
            assert world.play() == self.digests[study], "digest: it is not the undisturbed run's"
        except Exception as error:
            error.add_note(f"Replay it with SIMULATION_SEED={seed}. Faults: {' '.join(self.current.struck)}")
            raise
        return world

    def _plan(self, tables, traits):
        planned = plan_file(self._desk.folder / self._desk.study(**tables), recall=None)
        evaluator = planned.plan.evaluator
        evaluator = evaluator.model_copy(update={"traits": evaluator.traits.model_copy(update=traits)})
        return replace(planned, plan=planned.plan.model_copy(update={"evaluator": evaluator}))

    def _install(self):
        stage, find, write = self, actions.find, self.ledger.db.write

        class Priced(TableEvaluator):
            def worst_case(self, request, context):
                return Usage(usd=Decimal("0.03"))

            def evaluate(self, request, context):
                context.spent += Usage(usd=Decimal(stage.current.random.randint(1, 3)) / 100)
                if stage.current.strikes("flake", 3):
                    raise Fault("it flaked", stage.current.random.choice(list(FaultKind)))
                return super().evaluate(request, context)

        def write_perhaps_twice(work):
            if self.current and self.current.strikes("unacknowledged"):
                write(work)
            return write(work)

        self.current = None
        for patch in (
            mock.patch.object(actions, "find", lambda *key: Priced if key[1] == "table" else find(*key)),
            mock.patch.object(self.ledger.db, "write", write_perhaps_twice),
            mock.patch("trialfleet.scheduler.run_loop.time", mock.Mock(time=lambda: self.current.now)),
            mock.patch("trialfleet_workers.runtime.runner.threadpool_limits"),
        ):
            self._stack.enter_context(patch)
