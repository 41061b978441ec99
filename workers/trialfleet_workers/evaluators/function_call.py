"""One call of a function evaluator. All that comes of it is JSON, so that it can be in another process."""

import asyncio
import inspect
import json
import os
import time
import traceback
from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from contextlib import suppress
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

from trialfleet_core.digests import Json
from trialfleet_core.errors import Fault, FaultKind
from trialfleet_core.protocol.cases import CASES, is_case_table
from trialfleet_workers.evaluators.python_child import call_function, to_builtin
from trialfleet_workers.evaluators.values import flattened

Function = Callable[..., Any]
OnStep = Callable[[Any], bool]
"""It is given what a generator has yielded, and says whether the generator is to go on."""

_FRAMES_SHOWN = 3


def call(function: Function, request: Json, on_step: OnStep) -> Json:
    """The reply has "returned" and "seconds", or one of "closed", "fault" and "raised".

    The time that `on_step` takes is not counted.
    """
    started, metrics = time.perf_counter(), request["metrics"]
    try:
        returned = call_function(
            partial(function, out=Path(request["out"])) if "out" in request else function, request
        )
        if inspect.iscoroutine(returned):
            returned = asyncio.run(returned)
        if inspect.isasyncgen(returned):
            returned = _blocking(returned)
        if not inspect.isgenerator(returned):
            return {"returned": plain(returned, metrics), "seconds": time.perf_counter() - started}
        return _steps(returned, metrics, on_step, started)
    except Fault as fault:
        return {"fault": [str(fault), fault.kind, fault.retry_seconds]}
    except KeyboardInterrupt:
        return {"fault": ["interrupted; run the study again to continue", FaultKind.FATAL, 0]}
    except BaseException as error:
        if isinstance(error, SystemExit) and error.code == os.EX_TEMPFAIL:
            message = f"the function exited with {os.EX_TEMPFAIL}, to be tried again"
            return {"fault": [message, FaultKind.TRANSIENT, 0]}
        return {"raised": described(error)}


def _steps(
    generator: Generator[Any, Any, Any], metrics: Sequence[str], on_step: OnStep, started: float
) -> Json:
    last = None
    try:
        while True:
            try:
                last = plain(next(generator), metrics)
            except StopIteration as end:
                returned = last if end.value is None else plain(end.value, metrics)
                return {"returned": returned, "seconds": time.perf_counter() - started}
            paused = time.perf_counter()
            if not on_step(last):
                return {"closed": True}
            started += time.perf_counter() - paused
    finally:
        with suppress(Exception):  # It has been stopped, whatever its own `finally` blocks raise.
            generator.close()


def _blocking(generator: AsyncGenerator[Any, Any]) -> Generator[Any]:
    """Closing the event loop closes the async generator too."""

    async def step() -> Any:
        return await anext(generator)

    with asyncio.Runner() as runner, suppress(StopAsyncIteration):
        while True:
            yield runner.run(step())


def plain(value: Any, metrics: Sequence[str]) -> Any:
    """Convert through JSON, to read a value exactly as the `python` evaluator does."""
    if hasattr(value, "keys"):
        flat = flattened({key: value[key] for key in value.keys() if isinstance(key, str)})  # noqa: SIM118
        # Of the other keys, only single values are kept. The rest, such as a model, may be huge.
        whole = {*metrics, "notes", *([CASES] if is_case_table(flat.get(CASES)) else [])}
        value = {key: one if key in whole or _is_single(one) else None for key, one in flat.items()}
    elif getattr(value, "ndim", 0) == 1:
        value = value.tolist()
    return json.loads(json.dumps(value, default=to_builtin, skipkeys=True))


def _is_single(value: object) -> bool:
    return isinstance(value, Real | str) or getattr(value, "ndim", None) == 0


def described(error: BaseException) -> Json:
    """An exception's traceback, its message, its innermost frames and its cause, all still to be masked."""
    report = traceback.TracebackException.from_exception(error)
    ours = (__file__, call_function.__code__.co_filename)
    report.stack[:] = [frame for frame in report.stack if frame.filename not in ours]
    cause = report.__cause__ or (None if report.__suppress_context__ else report.__context__)
    return {
        "traceback": "".join(report.format()),
        "message": "".join(report.format_exception_only()),
        "frames": [
            f"in {frame.name:.80}, {os.path.basename(frame.filename):.80}, line {frame.lineno}"
            for frame in report.stack[-_FRAMES_SHOWN:]
        ],
        "cause": cause and "".join(cause.format_exception_only()),
    }
