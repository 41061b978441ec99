"""The `function` evaluator: a Python function that is called in the process that coordinates the run."""

import asyncio
import inspect
import json
import os
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Real
from typing import Any

from trialfleet_core.errors import BadInput, Fault, FaultKind
from trialfleet_core.protocol.outcomes import WALL_SECONDS, Outcome
from trialfleet_core.protocol.plan import Traits
from trialfleet_workers.evaluators.python_child import call_function, to_builtin
from trialfleet_workers.plugins.context import Context
from trialfleet_workers.plugins.interfaces import EvaluateRequest, Evaluator
from trialfleet_workers.plugins.pinning import Pinning
from trialfleet_workers.sandboxes.excerpts import MAX_HEADLINE_LENGTH, shortened
from trialfleet_workers.sandboxes.output import Mask, Output

Function = Callable[..., Any]

FUNCTION_UNAVAILABLE = (
    "the evaluator is a function inside a Python program, and no other process can call it; "
    "continue with trialfleet.run(study) in that program, with no broker"
)
_FRAMES_SHOWN = 3
_registered: dict[object, tuple[str, Function]] = {}


@contextmanager
def registered_function(code: str, function: Function) -> Iterator[None]:
    """Let this process's workers call `function`, whose fingerprint is `code`, until the block ends."""
    _registered[token := object()] = code, function
    try:
        yield
    finally:
        del _registered[token]


class FunctionEvaluator(Evaluator):
    version = "1"

    code: str = ""
    """The fingerprint of the function. Only the Python API can give it."""

    def bind(self, pinning: Pinning) -> Traits:
        if self._function() is None:
            raise BadInput(
                f'[{pinning.place}] kind = "function" is for trialfleet.Study(evaluator=a_function) in '
                'Python; in a study file, write kind = "python" and function = "module:name"'
            )
        return Traits()

    def evaluate(self, request: EvaluateRequest, context: Context) -> Outcome:
        if (function := self._function()) is None:
            raise Fault(FUNCTION_UNAVAILABLE, FaultKind.FATAL)
        mask = Mask(os.environ.get(name, "") for name in context.secrets)
        started = time.perf_counter()
        try:
            returned = call_function(function, {"params": dict(request.option.params), "seed": request.seed})
            if inspect.iscoroutine(returned):
                returned = asyncio.run(returned)
            return _outcome(returned, request.metrics, time.perf_counter() - started, mask)
        except Fault:
            raise
        except KeyboardInterrupt:
            raise Fault("interrupted; run the study again to continue", FaultKind.FATAL) from None
        except BaseException as error:
            return _failure(error, context, mask)

    def _function(self) -> Function | None:
        return dict(_registered.copy().values()).get(self.code)


def _outcome(returned: Any, metrics: Sequence[str], seconds: float, mask: Mask) -> Outcome:
    """Convert the return value through JSON, to read it exactly as the `python` evaluator does."""
    if hasattr(returned, "keys"):
        # Of the other keys, only numbers are kept. Their other values may be huge.
        keys, wanted = [key for key in returned.keys() if isinstance(key, str)], (*metrics, "notes")  # noqa: SIM118
        numbers = {mask.text(key): returned[key] if isinstance(returned[key], Real) else None for key in keys}
        returned = numbers | {k: returned[k] for k in keys if k in wanted}
    values = json.loads(json.dumps(returned, default=to_builtin, skipkeys=True))
    if not isinstance(values, dict):
        listed = values if isinstance(values, list) else [values]
        names = [name for name in metrics if name != WALL_SECONDS]
        if len(listed) > len(names) > 0:
            reason = f"the function returned {len(listed):,} values for {', '.join(names)}"
            return Outcome("failed", reason=reason)
        values = dict(zip(names, listed, strict=False))
    notes = values.get("notes")
    if not isinstance(notes, str | None):
        notes = json.dumps(notes, ensure_ascii=False)
    values |= {key: mask.text(value) for key, value in values.items() if isinstance(value, str)}
    return Outcome.measured(values | {WALL_SECONDS: seconds}, metrics, notes and mask.text(notes))


def _failure(error: BaseException, context: Context, mask: Mask) -> Outcome:
    if isinstance(error, SystemExit) and error.code == os.EX_TEMPFAIL:
        raise Fault(f"the function exited with {os.EX_TEMPFAIL}, to be tried again")
    report = traceback.TracebackException.from_exception(error)
    ours = (__file__, call_function.__code__.co_filename)
    report.stack[:] = [frame for frame in report.stack if frame.filename not in ours]
    context.attachments["stderr"] = _captured(report.format(), mask).kept()
    lines = [f"the function raised {_describe(report, mask)}"]
    for frame in report.stack[-_FRAMES_SHOWN:]:
        lines.append(f"  in {frame.name:.80}, {os.path.basename(frame.filename):.80}, line {frame.lineno}")
    if cause := report.__cause__ or (None if report.__suppress_context__ else report.__context__):
        lines.append(f"caused by {_describe(cause, mask)}")
    return Outcome("failed", reason="\n".join(lines))


def _describe(report: traceback.TracebackException, mask: Mask) -> str:
    """The exception's type and message, on one line."""
    text = _captured(report.format_exception_only(), mask).text()
    return shortened(" ".join(text.split()), MAX_HEADLINE_LENGTH)


def _captured(lines: Iterable[str], mask: Mask) -> Output:
    output = Output(mask)
    output.feed("".join(lines).encode(errors="replace"))
    return output
