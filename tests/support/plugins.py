"""Binding and calling one plug-in with no run around it."""

import os
from pathlib import Path

from trialfleet_core.study.spec import StudySpec
from trialfleet_workers.plugins.context import Context, Slot
from trialfleet_workers.plugins.pinning import Pinning
from trialfleet_workers.programs.confinement import secret_variables

SHARED = Path(os.environ.get("SHARED_DATA", Path(__file__).parents[3] / "shared"))


class DictBlobs(dict):
    def read(self, digest):
        return self[digest]

    def parsed(self, digest, parse):
        return parse(self[digest])


def pinning_for(folder, listed=None, place="evaluator", **tables):
    defaults = {
        "name": "test",
        "options": {"grid": {"x": [1, 2]}},
        "metrics": {"score": "max"},
        "evaluator": {},
    }
    return Pinning(
        StudySpec.parse(defaults | tables), folder, place, listed.columns if listed else (), listed
    )


def context_for(scratch, pinning=None, traits=None, **fields):
    blobs = DictBlobs(pinning.blobs if pinning else {})
    if fields.get("sealed"):
        blobs |= pinning.sealed_blobs
    fields.setdefault("secrets", secret_variables(pinning.study) if pinning else {})
    fields.setdefault("slot", Slot(scratch))
    return Context(blobs, set(blobs), data=traits.data if traits else {}, **fields)
