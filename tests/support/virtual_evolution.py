"""An async search of a repository in virtual time, whose proposer and evaluator are plain functions."""

import json
import random
from pathlib import Path

from support.virtual_time import VirtualSearch
from trialfleet_core.designs.evolve.candidates import candidates_in
from trialfleet_core.designs.registry import design_of
from trialfleet_core.digests import digest
from trialfleet_core.protocol.messages import TaskMessage
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.protocol.trees import changed
from trialfleet_workers.plugins.context import Slot
from trialfleet_workers.proposers.interface import Draft
from trialfleet_workers.runtime.actions import TaskCall
from trialfleet_workers.runtime.blobs import BlobCache, RunBlobs
from trialfleet_workers.sandboxes.workspace import File


class VirtualEvolution(VirtualSearch):
    """The worker's own code builds each request, merges parents and makes the patch.

    `mutate(text, told, seed)` gives a hypothesis and the new text of the one editable `file`, and
    `score(text, seed)` what the evaluator returns. A task takes 1 to 3 seconds, drawn with `timing`.
    """

    takes_unknown_metrics = False
    evaluation_seconds = 1, 3

    def __init__(self, planned, mutate, score, slots=1, timing=0, file="knobs.txt"):
        self._mutate, self._score, self._file = mutate, score, file
        self._clock, self._cache, self.told = random.Random(timing), BlobCache(None), {}
        self._tree = json.loads(planned.blobs[planned.plan.evolve.tree])
        super().__init__(planned, self._measure, slots)

    def text(self, changes):
        return self.played.blobs[changed(self._tree, changes)[self._file]["digest"]].decode()

    def _measure(self, task, now):
        values = self._score(self.text(task.args.get("changes", {})), task.args["seed"])
        outcome = Outcome.measured(values, task.job.metric_names, values.get("notes"))
        return outcome.to_json(), self._clock.uniform(*self.evaluation_seconds)

    def guide(self, task):
        self._task_seconds, blobs = self._clock.uniform(1, 3), self.played.blobs
        message = TaskMessage(task.key, task.args, task.needs)
        call = TaskCall(task.job, message, RunBlobs(self._cache, blobs.get), Slot(Path()), plugin=self)
        self._asking = task.key[:12]
        value = call.run()
        made = {name: digest(data) for name, data in call.context.attachments.items()}
        blobs |= {made[name]: data for name, data in call.context.attachments.items()}
        return value | {"blobs": made}

    def propose(self, request, context):
        told = self.told[self._asking] = request.briefing()
        text = context.blob(request.files[self._file]["digest"]).decode()
        hypothesis, text = self._mutate(text, told, request.seed)
        return Draft(hypothesis, {self._file: File(text.encode())})

    @property
    def read_picks(self):
        """The picks as a reader of the receipts finds them."""
        design, played = design_of(self.plan), self.played
        outputs = [
            (one, played.load(one.output)) for one in self.receipts if one.phase in design.picking_phases
        ]
        picks = design.read_picks(outputs, played.blobs.__getitem__)
        for one in picks:
            if result := played.results.get(one.key):
                one.outcome = Outcome.from_json(result.value)
        return picks

    @property
    def candidates(self):
        return candidates_in(self.read_picks)
