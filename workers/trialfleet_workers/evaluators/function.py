"""The `function` evaluator: a Python function that belongs to the process that coordinates the run."""

import inspect
import json
import os
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from trialfleet_core.digests import Json
from trialfleet_core.errors import BadInput, Fault, FaultKind
from trialfleet_core.protocol.cases import CASES, is_case_table, read_cases
from trialfleet_core.protocol.outcomes import WALL_SECONDS, Outcome
from trialfleet_core.protocol.plan import Traits
from trialfleet_core.space.options import fold
from trialfleet_core.study.artifacts import OutputPatterns
from trialfleet_workers.evaluators.function_call import Function, call
from trialfleet_workers.evaluators.function_processes import FunctionProcesses
from trialfleet_workers.evaluators.values import Reduction
from trialfleet_workers.plugins.context import Context
from trialfleet_workers.plugins.interfaces import EvaluateRequest, Evaluator
from trialfleet_workers.plugins.pinning import Pinning
from trialfleet_workers.sandboxes.excerpts import MAX_HEADLINE_LENGTH, shortened
from trialfleet_workers.sandboxes.output import Mask, Output

FUNCTION_UNAVAILABLE = (
    "the evaluator is a function inside a Python program, and no other process can call it; "
    "continue with trialfleet.run(study) in that program, with no broker"
)


@dataclass(frozen=True)
class _Registered:
    code: str
    function: Function
    processes: FunctionProcesses | None


_registered: dict[object, _Registered] = {}


@contextmanager
def registered_function(
    code: str, function: Function, processes: FunctionProcesses | None = None
) -> Iterator[None]:
    """Let this process's workers call `function`, for which `code` stands, until the block ends."""
    _registered[token := object()] = _Registered(code, function, processes)
    try:
        yield
    finally:
        del _registered[token]


class FunctionEvaluator(Evaluator):
    version = "1"

    code: str = ""
    """The digest of the function, or of its version. Only the Python API can give it."""
    artifacts: OutputPatterns = ()
    """Files to keep from the folder that the function gets as its argument `out`."""

    def bind(self, pinning: Pinning) -> Traits:
        if (found := self._registered()) is None:
            raise BadInput(
                f'[{pinning.place}] kind = "function" is for trialfleet.Study(evaluator=a_function) in '
                'Python; in a study file, write kind = "python" and function = "module:name"'
            )
        if pinning.study.prune and pinning.study.prune.pattern:
            raise BadInput("[prune] pattern reads a program's output; a function yields its steps instead")
        if self.artifacts and "out" not in inspect.signature(found.function).parameters:
            raise BadInput(
                f"[{pinning.place}] artifacts needs a function with the argument out, which is the folder "
                "to write them in"
            )
        if self.artifacts and any(fold(column.name) == "out" for column in pinning.columns):
            raise BadInput(f'[{pinning.place}] artifacts needs the argument out; rename the parameter "out"')
        return Traits(stores_files=bool(self.artifacts))

    def evaluate(self, request: EvaluateRequest, context: Context) -> Outcome:
        if (found := self._registered()) is None:
            raise Fault(FUNCTION_UNAVAILABLE, FaultKind.FATAL)
        asked = {
            "params": deepcopy(dict(request.option.params)),
            "seed": request.seed,
            "metrics": list(request.metrics),
        }
        if not self.artifacts:
            return _call(found, asked, context)
        with TemporaryDirectory(dir=context.slot.scratch) as out:
            outcome = _call(found, asked | {"out": out}, context)
            if context.storage and (notes := context.storage.keep_artifacts(Path(out), self.artifacts)):
                context.observed["artifacts"] = shortened("; ".join(notes), MAX_HEADLINE_LENGTH)
        return outcome

    def _registered(self) -> _Registered | None:
        return {one.code: one for one in _registered.copy().values()}.get(self.code)


def _call(found: _Registered, request: Json, context: Context) -> Outcome:
    reader = _Reader(request["metrics"], context)
    if found.processes:
        return reader.outcome(found.processes.call(request, reader.on_step, context.stop))
    return reader.outcome(call(found.function, request, reader.on_step))


class _Reader:
    """Turns what a function yields and returns into steps and an outcome, with secrets masked."""

    def __init__(self, metrics: Sequence[str], context: Context) -> None:
        self._metrics, self._context = metrics, context
        self._names = context.as_written([name for name in metrics if name != WALL_SECONDS])
        self._mask = Mask(os.environ.get(name, "") for name in context.secrets)
        self._reduction = Reduction(context.reduce)
        self._step = 0

    def on_step(self, yielded: Any) -> bool:
        self._step += 1
        self._reduction.add(values := self._named(yielded))
        self._context.report_step(self._step, values)
        return not (self._context.should_prune() or self._context.stop.is_set())

    def outcome(self, reply: Json) -> Outcome:
        if self._context.pruned.is_set():
            return Outcome("pruned")
        if "closed" in reply:
            raise Fault("the function was stopped after a step", FaultKind.STOPPED)
        if "fault" in reply:
            message, kind, retry_seconds = reply["fault"]
            raise Fault(self._mask.text(message), FaultKind(kind), retry_seconds)
        if "exit" in reply:
            return _ended(reply["exit"])
        if "raised" in reply:
            return self._failure(reply["raised"])
        if isinstance(returned := reply["returned"], list) and len(returned) > len(self._names) > 0:
            reason = f"the function returned {len(returned):,} values for {', '.join(self._names)}"
            return Outcome("failed", reason=reason)
        values = self._reduction.applied_to(self._named(returned))
        notes = values.get("notes")
        if not isinstance(notes, str | None):
            notes = self._mask.text(json.dumps(notes, ensure_ascii=False))
        if is_case_table(values.get(CASES)):
            values[CASES] = read_cases(values[CASES], self._mask.text)
        return Outcome.measured(values | {WALL_SECONDS: reply["seconds"]}, self._metrics, notes)

    def _named(self, value: Any) -> Json:
        """A number or a list of numbers is in the order of the metrics."""
        if not isinstance(value, dict):
            value = dict(zip(self._names, value if isinstance(value, list) else [value], strict=False))
        masked = self._mask.text
        return {
            key if key in self._metrics else masked(key): masked(one) if isinstance(one, str) else one
            for key, one in value.items()
        }

    def _failure(self, error: Json) -> Outcome:
        self._context.attachments["stderr"] = self._captured(error["traceback"]).kept()
        lines = [f"the function raised {self._one_line(error['message'])}"]
        lines += [f"  {frame}" for frame in error["frames"]]
        if error["cause"]:
            lines.append(f"caused by {self._one_line(error['cause'])}")
        return Outcome("failed", reason="\n".join(lines))

    def _one_line(self, text: str) -> str:
        return shortened(" ".join(self._captured(text).text().split()), MAX_HEADLINE_LENGTH)

    def _captured(self, text: str) -> Output:
        output = Output(self._mask)
        output.feed(text.encode(errors="replace"))
        return output


def _ended(code: int) -> Outcome:
    """The function's process has died. As with a program, a kill from outside is not the option's failure."""
    if code in (-signal.SIGKILL, -signal.SIGTERM):
        raise Fault(
            f"the program was ended from outside by {signal.Signals(-code).name}; if the machine ran out of "
            "RAM, use fewer workers"
        )
    how = f"exited with {code}" if code >= 0 else f"was ended by signal {-code} ({signal.strsignal(-code)})"
    return Outcome("failed", reason=f"the function's process {how}")
