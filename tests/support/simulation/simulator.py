"""What many simulated runs share: a ledger, a few studies, and their results without faults."""

from contextlib import ExitStack
from dataclasses import replace
from decimal import Decimal
from random import Random

import sqlalchemy as sa

from support.desk import Desk
from support.simulation.simulation import FAULTS, Simulation
from trialfleet.ledger import schema
from trialfleet.ledger.database import Database
from trialfleet.ledger.store import Ledger
from trialfleet.planning.planner import plan_file
from trialfleet_core.errors import Fault, FaultKind
from trialfleet_core.protocol.usage import Usage
from trialfleet_workers.evaluators.table import TableEvaluator
from trialfleet_workers.plugins.registry import registered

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
        self._stack.enter_context(registered("evaluator", "table", self._priced_table()))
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
            assert sim.simulate() == self.digests[study], (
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

    def _priced_table(self):
        simulator = self

        class PricedTable(TableEvaluator):
            def worst_case(self, request, context):
                return Usage(usd=Decimal("0.03"))

            def evaluate(self, request, context):
                sim = simulator.current
                context.spent += Usage(usd=Decimal(sim.random.randint(1, 3)) / 100)
                if sim.injects("plugin", 3):
                    raise Fault("an injected fault", sim.random.choice(list(FaultKind)))
                return super().evaluate(request, context)

        return PricedTable


class RepeatingDatabase(Database):
    """It sometimes runs a transaction twice, as `Database` does when the answer to a commit is lost."""

    def __init__(self, url, repeats):
        self._repeats = repeats
        super().__init__(url, create=True)

    def write(self, work):
        if self._repeats():
            super().write(work)
        return super().write(work)
