"""Resuming an evaluation from its checkpoint, and saving one after its steps."""

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from trialfleet_core.digests import Json
from trialfleet_core.errors import Unreachable
from trialfleet_workers.artifacts.checkpointer import Checkpointer
from trialfleet_workers.evaluators.step_reader import StepReader
from trialfleet_workers.plugins.context import Context
from trialfleet_workers.programs.program import RetryRequested


@dataclass(frozen=True)
class Resumed:
    """How far earlier attempts had come when the checkpoint was saved."""

    step: float = 0
    seconds: float = 0


@contextmanager
def checkpointed(
    patterns: Sequence[str], out: Path, reader: StepReader, context: Context
) -> Iterator[Resumed]:
    """Put back the last checkpoint, and save new ones while the block runs the program.

    A checkpoint also holds the best values so far, so that `reduce` covers the steps of earlier attempts.
    """
    if not patterns or (storage := context.storage) is None:
        yield Resumed()
        return
    reductions = {"steps": reader.steps, **reader.matches}
    resumed = Resumed()
    if saved := storage.restore_checkpoint(out):
        resumed = Resumed(saved["step"], saved["seconds"])
        context.observed["resumed_at_step"] = resumed.step
        reduced, reader.resumed_values = json.loads(saved["values"])
        for name, values in reduced.items():
            reductions[name].values = values
    began, last_step = time.monotonic(), resumed.step

    def state() -> Json:
        reduced = {name: dict(reduction.values) for name, reduction in reductions.items()}
        last = {
            k: v for k, v in (reader.resumed_values or reader.last_values).items() if type(v) in (int, float)
        }
        # As text, because a value may be NaN, which canonical JSON does not allow.
        values = json.dumps([reduced, last])
        return {"step": last_step, "seconds": resumed.seconds + time.monotonic() - began, "values": values}

    def at_step(step: float) -> None:
        nonlocal last_step
        last_step = step if abs(step) < 2**53 else last_step
        checkpointer.step()

    checkpointer = Checkpointer(storage, out, patterns, context.slot.scratch, state, context.stop)
    reader.listeners.append(at_step)
    context.channel.save_work = checkpointer.flush
    try:
        with checkpointer:
            yield resumed
    except RetryRequested:  # the program chose to end, so its files are whole
        with suppress(Unreachable):
            storage.save_checkpoint(out, patterns, state())
        raise
    finally:
        if note := checkpointer.problem():
            context.observed["checkpoint"] = note
